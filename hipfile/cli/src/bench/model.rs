//! Loading the input as a model.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use hipfile::Device;
use hipfile::safetensors::{Model, Tensor};

use super::subprocess::Job;
use super::{Bench, await_release};
use crate::harness::Target::AtLeast;
use crate::harness::{Input, Row, gigabytes, medians, timed};

pub(super) type Tensors = BTreeMap<String, Tensor>;

pub(super) fn check(input: &Input, found: &Tensors) -> Result<()> {
    input.tensors.iter().try_for_each(|each| input.check(found[&each.name].data(), each.offset))
}

pub(super) fn check_samples(input: &Input, found: &Tensors) -> Result<()> {
    let mut tensors = input.tensors.iter();
    tensors.try_for_each(|each| input.check_samples(found[&each.name].data(), each.offset))
}

/// The tensors, and the seconds from the path to one allocation for each.
pub(super) fn timed_load(gpu: &Device, path: &Path) -> Result<(Tensors, f64)> {
    timed(|| Model::open(path)?.load(gpu))
}

/// The seconds of a load, whose tensors are given to `check` and then discarded.
pub(super) fn load(
    gpu: &Device,
    input: &Input,
    check: fn(&Input, &Tensors) -> Result<()>,
) -> Result<f64> {
    let (tensors, seconds) = timed_load(gpu, &input.path)?;
    await_release(gpu)?;
    check(input, &tensors)?;
    discard(gpu, tensors).map(|()| seconds)
}

/// Clears and frees `tensors`.
pub(super) fn discard(gpu: &Device, tensors: Tensors) -> Result<()> {
    // Freed memory keeps its bytes, which a later load that did nothing would pass for its own.
    tensors.into_values().try_for_each(|tensor| tensor.data().fill(0))?;
    Ok(gpu.release_dropped_memory()?)
}

impl Bench<'_> {
    pub(super) fn cached_model(&self) -> Result<Vec<Row>> {
        let size = gigabytes(self.input.len);
        load(&self.gpu, &self.input, check)?;
        let mut race = self.peers.race("model");
        let [later, link] = self.cached_medians(&mut race, || {
            Ok([size / load(&self.gpu, &self.input, |_, _| Ok(()))?, self.link.rate()?])
        })?;
        let [first] = medians(self.rounds, || Ok([size / self.first(&Job::FirstLoad)?]))?;
        Ok(vec![
            Row::rate("model", "Cached model, one allocation for each tensor", later)
                .against("link", link, AtLeast(0.93))
                .against_peers(&race.standings(), AtLeast(1.0)),
            Row::rate("model_first", "The same, as a process's first load", first)
                .against_peers(&race.firsts(), AtLeast(1.0)),
        ])
    }
}
