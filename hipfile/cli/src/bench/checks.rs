//! What checksums cost: loads of one file that has them, with checking on and off in turn.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hipfile::Device;
use hipfile::internals::Catalog;
use hipfile::safetensors::{Checking, LoadOptions, LoadPlan, Model};
use serde::{Deserialize, Serialize};

use super::cpus::{FEW, on_cpus};
use super::subprocess::{Action, Job, Step};
use super::{Bench, await_release, model};
use crate::harness::Target::AtLeast;
use crate::harness::{
    Child, Input, Row, TIMEOUT, Values, allowed_cpus, gigabytes, medians, time, timed,
};

/// The share of an unchecked load's rate that a checked one should reach.
const SHARE: f64 = 0.97;

/// The GB/s at which one CPU should check a cached file.
const ON_ONE_CPU: f64 = 5.0;

/// A child that reads the file with checksums, on these CPUs.
#[derive(Serialize, Deserialize)]
pub(super) struct Checker {
    pub(super) path: PathBuf,
    pub(super) cpus: Vec<usize>,
    pub(super) values: Values,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Work {
    /// With one allocation for each tensor.
    Load { is_checked: bool },
    /// One plan into existing buffers. None of its check overlaps its read.
    Plan { is_checked: bool },
    /// As `hipfile verify` does.
    Verify,
}

impl Checker {
    /// The child's side. It gives the seconds from the path.
    pub(super) fn take(&self, gpu: &Device, input: &Input, work: Work) -> Result<f64> {
        let input = &input.with(self.values);
        let (is_checked, existing) = match work {
            Work::Load { is_checked } => (is_checked, None),
            Work::Plan { is_checked } => {
                let buffers = input.tensors.iter().map(|tensor| gpu.alloc::<u8>(tensor.bytes()));
                (is_checked, Some(buffers.collect::<Result<Vec<_>, _>>()?))
            }
            Work::Verify => return self.verify(input),
        };
        let checking = if is_checked { Checking::Auto } else { Checking::Off };
        let before = gpu.stats().checks().bytes;
        let seconds = match existing {
            None => {
                let options = LoadOptions::new().checking(checking);
                let (tensors, seconds) =
                    timed(|| Model::open(&self.path)?.load_with(gpu, &options))?;
                await_release(gpu)?;
                model::check_samples(input, &tensors)?;
                model::discard(gpu, tensors).map(|()| seconds)?
            }
            Some(buffers) => {
                let seconds = time(|| {
                    let model = Model::open(&self.path)?;
                    let mut plan = LoadPlan::new(&model, gpu);
                    plan.set_checking(checking);
                    for (tensor, buffer) in input.tensors.iter().zip(&buffers) {
                        plan.read(model.get(&tensor.name).expect("it was saved"), buffer)?;
                    }
                    plan.run()
                })?;
                await_release(gpu)?;
                for (tensor, buffer) in input.tensors.iter().zip(buffers) {
                    input.check_samples(buffer.as_bytes(), tensor.offset)?;
                    buffer.fill(0)?;
                }
                gpu.release_dropped_memory().map(|()| seconds)?
            }
        };
        let checked = gpu.stats().checks().bytes - before;
        ensure!(
            checked == u64::from(is_checked) * data_bytes(input),
            "{checked} bytes were checked"
        );
        Ok(seconds)
    }

    fn verify(&self, input: &Input) -> Result<f64> {
        let (verdict, seconds) =
            timed(|| Catalog::open(&self.path)?.verify(&Device::host()?, drop))?;
        ensure!(verdict.checked_bytes == data_bytes(input), "{verdict:?}");
        Ok(seconds)
    }
}

fn data_bytes(input: &Input) -> u64 {
    input.tensors.iter().map(|tensor| tensor.bytes() as u64).sum()
}

impl Bench<'_> {
    pub(super) fn checks(&self, mut publish: impl FnMut(Vec<Row>) -> Result<()>) -> Result<()> {
        let cpus = allowed_cpus()?;
        self.to_new_file(|path| {
            self.take(&Step {
                action: Action::Save,
                path: path.into(),
                cpus: cpus.clone(),
                processes: 1,
            })?;
            let mut saved = self.input.clone();
            (saved.path, saved.len) = (path.into(), path.metadata()?.len() as usize);
            saved.warm()?;
            publish(vec![self.verifying(path, &cpus[..1])?])?;
            if cpus.len() > FEW {
                publish(self.checked_loads(&saved, &cpus)?)?;
            }
            publish(self.checked_loads(&saved, &cpus[..FEW.min(cpus.len())])?)
        })
    }

    pub(super) fn checker(&self, checker: Checker) -> Result<Child> {
        let mut child = self.start(&Job::Checks(checker))?;
        child.receive::<()>(TIMEOUT).map(|()| child)
    }

    fn plain_checker(&self, path: &Path, cpus: &[usize]) -> Result<Child> {
        self.checker(Checker { path: path.into(), cpus: cpus.into(), values: Values::Noise })
    }

    pub(super) fn rate_of(&self, child: &mut Child, work: Work) -> Result<f64> {
        Ok(gigabytes(self.input.len) / child.ask::<f64>(&work)?)
    }

    fn verifying(&self, path: &Path, cpus: &[usize]) -> Result<Row> {
        let mut child = self.plain_checker(path, cpus)?;
        let [rate] = medians(self.rounds, || Ok([self.rate_of(&mut child, Work::Verify)?]))?;
        let workload = on_cpus(cpus.len(), "Verifying a cached model, with no GPU");
        Ok(Row::rate("checks_verify", &workload, rate).against("wanted", ON_ONE_CPU, AtLeast(1.0)))
    }

    /// The file is cached before and after.
    fn checked_loads(&self, saved: &Input, cpus: &[usize]) -> Result<Vec<Row>> {
        let both = |rounds, rate: &mut dyn FnMut(bool) -> Result<f64>| {
            medians(rounds, || Ok([rate(true)?, rate(false)?]))
        };
        let load = |child: &mut Child, is_checked| self.rate_of(child, Work::Load { is_checked });
        let first =
            both(self.rounds, &mut |it| load(&mut self.plain_checker(&saved.path, cpus)?, it))?;
        let mut child = self.plain_checker(&saved.path, cpus)?;
        load(&mut child, true)?;
        let cached = both(self.cached_rounds(), &mut |is_checked| load(&mut child, is_checked))?;
        let plan = both(self.cached_rounds(), &mut |is_checked| {
            self.rate_of(&mut child, Work::Plan { is_checked })
        })?;
        let cold = both(self.rounds, &mut |it| saved.evict().and_then(|()| load(&mut child, it)))?;
        saved.warm()?;

        let row = |id, workload, [checked, unchecked]: [f64; 2]| {
            let row = Row::rate(id, &on_cpus(cpus.len(), workload), checked);
            row.against("unchecked", unchecked, AtLeast(SHARE))
        };
        Ok(vec![
            row("checks_cached", "Checked load, cached", cached),
            row("checks_plan", "The same, into existing buffers", plan),
            row("checks_first", "The same, as a process's first load", first),
            row("checks_cold", "Checked load, cold", cold),
        ])
    }
}
