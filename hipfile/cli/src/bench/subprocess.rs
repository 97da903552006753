//! The workloads that need a new process, which is this program again.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hipfile::safetensors::{Checkpoint, Dtype};
use hipfile::{Device, RegisteredFile};
use serde::{Deserialize, Serialize};

use super::checks::Checker;
use super::confined::Confined;
use super::{Bench, model};
use crate::harness::{Child, Input, Run, TIMEOUT, child, set_affinity, time};

#[derive(Serialize, Deserialize)]
pub(super) enum Job {
    /// Answers with the seconds of its first read, for which the engine must start.
    FirstRead,
    /// The same for its first load of the model.
    FirstLoad,
    /// Takes the turns that it is asked for, on these CPUs.
    Turns(Vec<usize>),
    /// Takes the step when it is asked to.
    Step(Step),
    /// Does the work that it is asked for.
    Checks(Checker),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Load,
    /// The input's tensors are made on the device, off the clock, and saved durably.
    Save,
}

/// One step in a model's life, as a user's program takes it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) action: Action,
    pub(super) path: PathBuf,
    pub(super) cpus: Vec<usize>,
    /// How many processes take it at once.
    pub(super) processes: usize,
}

impl Step {
    fn take(&self, gpu: &Device, input: &Input) -> Result<Run> {
        let before = disk_bytes()?;
        let seconds = match self.action {
            Action::Load => {
                let (tensors, seconds) = model::timed_load(gpu, &self.path)?;
                model::check_samples(input, &tensors)?;
                model::discard(gpu, tensors).map(|()| seconds)?
            }
            Action::Save => {
                let mut checkpoint = Checkpoint::new(gpu);
                for tensor in &input.tensors {
                    let buffer = gpu.alloc::<u8>(tensor.bytes())?;
                    input.upload(buffer.as_bytes(), tensor.offset)?;
                    checkpoint.add(&tensor.name, Dtype::BF16, &tensor.shape, buffer)?;
                }
                time(|| checkpoint.save(&self.path))?
            }
        };
        Ok(Run { bytes: input.len, seconds, disk_bytes: disk_bytes()? - before, ..Run::default() })
    }
}

fn disk_bytes() -> Result<usize> {
    let counts = std::fs::read_to_string("/proc/self/io")?;
    let count = counts.lines().find_map(|line| line.strip_prefix("read_bytes: "));
    Ok(count.context("the kernel does not count reads")?.parse()?)
}

fn first_read(gpu: &Device, input: &Input, size: usize) -> Result<f64> {
    let buffer = gpu.alloc::<u8>(size)?;
    let seconds = time(|| RegisteredFile::open(&input.path)?.read_exact_at(&buffer, 0))?;
    input.check(buffer.as_bytes(), 0).map(|()| seconds)
}

/// The child's side. It keeps to its CPUs before it opens the device, so that the engine finds
/// them as it would in a small container.
pub(super) fn main(index: usize, input: &Input, size: usize, job: Job) -> Result<()> {
    if let Job::Turns(cpus) | Job::Step(Step { cpus, .. }) | Job::Checks(Checker { cpus, .. }) =
        &job
    {
        set_affinity(cpus)?;
    }
    let gpu = Device::builder().index(index).allow_host(true).open()?;
    match job {
        Job::FirstRead => child::reply(first_read(&gpu, input, size)),
        Job::FirstLoad => child::reply(model::load(&gpu, input, model::check)),
        Job::Step(step) => child::serve((), |()| step.take(&gpu, input)),
        Job::Checks(checker) => child::serve((), |work| checker.take(&gpu, input, work)),
        Job::Turns(_) => {
            let confined = Confined::new(gpu, input, size)?;
            child::serve((), |turn| confined.take(turn))
        }
    }
}

impl Bench<'_> {
    /// Starts a child on the same device and input.
    pub(super) fn start(&self, job: &Job) -> Result<Child> {
        let mut command = child::own_command("bench")?;
        command.arg("--child").arg(&self.input.path);
        command.args(["--size", &self.size.to_string(), "--device", &self.gpu.index().to_string()]);
        Child::start(&mut command, job)
    }

    /// The seconds of a first transfer, in a new process that has only opened the device.
    pub(super) fn first(&self, job: &Job) -> Result<f64> {
        let mut child = self.start(job)?;
        let seconds = child.receive(TIMEOUT)?;
        child.finish().map(|()| seconds)
    }

    /// Takes `step` through the Rust API. Its processes start together, once all have a device.
    pub(super) fn take(&self, step: &Step) -> Result<Vec<Run>> {
        let job = Job::Step(step.clone());
        let children = (0..step.processes).map(|_| self.start(&job));
        let mut children = children.collect::<Result<Vec<_>>>()?;
        children.iter_mut().try_for_each(|child| child.receive::<()>(TIMEOUT))?;
        children.iter_mut().try_for_each(|child| child.send(&()))?;
        children.iter_mut().map(|child| child.receive(TIMEOUT)).collect()
    }
}
