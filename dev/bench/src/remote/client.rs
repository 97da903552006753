//! A client's process: it prepares, and then runs and checks its loader when it is asked to.
//!
//! Checking is a question of its own, so that neither the clock nor the server's counts include it.
//! dev/bench/peers/remote.py answers the same questions.

use anyhow::Result;
use hipfile::{Device, DeviceSlice};
use hipfile_cli::harness::{Input, Run, Tuning, child, cpu_seconds, timed};
use serde::{Deserialize, Serialize};

use super::Work;
use super::loads::Hipfile;
use super::memory::{self, Growth};
use super::plain::Downloader;
use super::plain_upload::Uploader;

/// A client's setup. Its answer is the device's name.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(super) work: Work,
    pub(super) endpoint: String,
    /// `bucket/prefix`.
    pub(super) folder: String,
    pub(super) shards: Vec<Input>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub(super) enum Question {
    /// The answer is null, once the run has ended. The tuning is for the plain clients.
    Run { tuning: Option<Tuning> },
    /// The answer is the last run's [`Outcome`], if its bytes were right.
    Check,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) run: Run,
    /// The part of the run that passed before any tensor was asked for.
    pub(super) opening_seconds: Option<f64>,
    pub(super) memory: Option<Growth>,
}

pub(super) trait Loader {
    fn tune(&mut self, _: Tuning) {}

    /// Does the timed work. Returns the seconds that it spent on opening the model, if it did so.
    fn run(&mut self) -> Result<Option<f64>>;

    /// Checks the last run's bytes and counts them. It leaves nothing that the next could reuse.
    fn check(&mut self) -> Result<usize>;
}

/// Checks every byte and then erases it, since a later load may be given the same memory.
pub(super) fn check_and_erase(
    shard: &Input,
    data: DeviceSlice<'_, u8>,
    offset: usize,
) -> Result<()> {
    // The blocks are small, so that checking does not show in the memory row.
    shard.check_in_blocks(data, offset, 512 << 10)?;
    Ok(data.fill(0)?)
}

pub(crate) fn main(job: Job) -> Result<()> {
    let device = Device::auto()?;
    // The driver does a part of its own start at the first allocation and copy.
    device.alloc_from(&[0_u8])?.fill(0)?;
    device.synchronize()?;
    let mut loader: Box<dyn Loader> = match job.work {
        Work::Plain | Work::PlainGpu => Box::new(Downloader::new(&device, &job)?),
        Work::PlainUpload => Box::new(Uploader::new(&device, &job)?),
        _ => Box::new(Hipfile::new(&device, &job)?),
    };
    let growth = (job.work == Work::Memory).then(|| memory::watch(&device)).transpose()?;
    let mut last = Outcome::default();
    child::serve(device.name(), |question| match question {
        Question::Run { tuning } => {
            if let Some(tuning) = tuning {
                loader.tune(tuning);
            }
            let cpu_before = cpu_seconds();
            (last.opening_seconds, last.run.seconds) = timed(|| loader.run())?;
            last.run.cpu_seconds = cpu_seconds() - cpu_before;
            Ok(None)
        }
        Question::Check => {
            last.memory = growth.as_ref().map(|growth| growth());
            last.run.bytes = loader.check()?;
            Ok(Some(last))
        }
    })
}
