//! Loading and saving the file as a model.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Model, Tensor};

use super::data::Data;
use super::report::Row;
use super::report::Target::AtLeast;
use super::runs::await_release;
use super::{Bench, CACHED_FACTOR, First, gigabytes, medians, time};

pub(super) type Tensors = BTreeMap<String, Tensor>;

fn check(data: &Data, tensors: &Tensors) -> Result<()> {
    data.tensors
        .iter()
        .try_for_each(|tensor| data.check(tensors[&tensor.name].data(), tensor.offset))
}

/// The seconds from the path to one allocation for each tensor.
pub(super) fn load_and_check(gpu: &Device, data: &Data, checked: bool) -> Result<f64> {
    let mut tensors = Tensors::new();
    let seconds = time(|| Model::open(data.path())?.load(gpu).map(|loaded| tensors = loaded))?;
    await_release(gpu)?;
    checked.then(|| check(data, &tensors)).transpose()?;
    discard(gpu, tensors).map(|()| seconds)
}

/// Clears and frees `tensors`.
pub(super) fn discard(gpu: &Device, tensors: Tensors) -> Result<()> {
    // Freed memory keeps its bytes, which a later load that did nothing would pass for its own.
    tensors.into_values().try_for_each(|tensor| tensor.data().fill(0))?;
    Ok(gpu.release_dropped_memory()?)
}

/// The seconds to save `tensors` durably.
pub(super) fn save(
    bench: &Bench<'_>,
    tensors: &Tensors,
    path: &Path,
    checked: bool,
) -> Result<f64> {
    let seconds = time(|| {
        let mut checkpoint = Checkpoint::new(&bench.gpu);
        tensors.iter().try_for_each(|(name, tensor)| {
            checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())
        })?;
        checkpoint.save(path)
    })?;
    checked.then(|| check(&bench.data, &Model::open(path)?.load(&bench.gpu)?)).transpose()?;
    await_release(&bench.gpu)?;
    bench.gpu.release_dropped_memory()?;
    Ok(seconds)
}

impl Bench<'_> {
    pub(super) fn cached_model(&self) -> Result<Vec<Row>> {
        let size = gigabytes(self.data.len);
        load_and_check(&self.gpu, &self.data, true)?;
        let mut race = self.peers.race("model").every(CACHED_FACTOR);
        let [later, link] = medians(self.cached_rounds(), || {
            race.round();
            Ok([size / load_and_check(&self.gpu, &self.data, false)?, self.link.rate()?])
        })?;
        let [first] = medians(self.rounds, || Ok([size / self.first(First::Model)?]))?;
        Ok(vec![
            Row::new("model", "Cached model, one allocation for each tensor", later, "GB/s")
                .against("link", link, AtLeast(0.93))
                .against_peers(&race.standings(), AtLeast(1.0)),
            Row::new("model_first", "The same, as a process's first load", first, "GB/s")
                .against_peers(&race.firsts(), AtLeast(1.0)),
        ])
    }
}
