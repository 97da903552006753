//! One step in a file's life, taken by new processes: a load or a save, as a user's program makes it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Dtype, Model};
use serde::{Deserialize, Serialize};

use super::child::{self, Answer, Child};
use super::data::Data;
use super::{Bench, affinity, time};

/// A step that takes this long has hung.
const LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Load,
    /// The input's tensors are made on the device, off the clock, and saved durably.
    Save,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) action: Action,
    pub(super) path: PathBuf,
    pub(super) cpus: Vec<usize>,
    /// How many processes take it at once.
    pub(super) processes: usize,
}

/// What one process reports.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Taken {
    pub(super) seconds: f64,
    /// The bytes that it had the disk read.
    pub(super) disk_bytes: u64,
}

fn disk_bytes() -> Result<u64> {
    let counts = std::fs::read_to_string("/proc/self/io")?;
    let count = counts.lines().find_map(|line| line.strip_prefix("read_bytes: "));
    Ok(count.context("the kernel does not count reads")?.parse()?)
}

fn load(gpu: &Device, data: &Data, step: &Step) -> Result<f64> {
    let mut tensors = Default::default();
    let seconds = time(|| Model::open(&step.path)?.load(gpu).map(|loaded| tensors = loaded))?;
    for tensor in &data.tensors {
        data.check_samples(tensors[&tensor.name].data(), tensor.offset)?;
    }
    super::model::discard(gpu, tensors).map(|()| seconds)
}

fn save(gpu: &Device, data: &Data, step: &Step) -> Result<f64> {
    let mut checkpoint = Checkpoint::new(gpu);
    for tensor in &data.tensors {
        let buffer = gpu.alloc::<u8>(tensor.bytes())?;
        data.upload(buffer.as_bytes(), tensor.offset)?;
        checkpoint.add(&tensor.name, Dtype::BF16, &tensor.shape, buffer)?;
    }
    time(|| checkpoint.save(&step.path))
}

/// The child's side. It opens the device at its first question, and takes the step at its second.
pub(super) fn serve(index: usize, data: &Data) -> Result<()> {
    let mut opened = None;
    child::serve(|step: Step| {
        let Some(gpu) = &opened else {
            affinity::keep_to(&step.cpus)?;
            opened = Some(Device::builder().index(index).allow_host(true).open()?);
            return Ok(None);
        };
        let before = disk_bytes()?;
        let seconds = match step.action {
            Action::Load => load(gpu, data, &step),
            Action::Save => save(gpu, data, &step),
        }?;
        Ok(Some(Taken { seconds, disk_bytes: disk_bytes()? - before }))
    })
}

impl Bench<'_> {
    /// Takes `step` through the Rust API. Its processes start together, once all have a device.
    pub(super) fn take(&self, step: &Step) -> Result<Vec<Taken>> {
        let ready = std::sync::Barrier::new(step.processes);
        let ask = |child: &mut Child| match child.ask::<Option<Taken>>(step, LIMIT)? {
            Answer::Ok(taken) => Ok(taken),
            Answer::Error(error) => bail!(error),
        };
        let start = || {
            let mut child = Child::start(self.command()?.arg("--step"))?;
            ask(&mut child).map(|_| child)
        };
        let take = || {
            let child = start();
            ready.wait();
            ask(&mut child?)?.context("the process took no step")
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..step.processes).map(|_| scope.spawn(take)).collect();
            let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(join).collect()
        })
    }
}
