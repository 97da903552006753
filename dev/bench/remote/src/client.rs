//! A client's process: it prepares, and then runs and checks its loader when it is told to.
//!
//! Checking is an order of its own, so that neither the clock nor the server's counts include it.
//! `remote.py` obeys the same orders.

use std::time::Instant;

use anyhow::{Context, Result};
use hipfile::Device;
use serde::{Deserialize, Serialize};

use crate::child;
use crate::layout::Layout;
use crate::loads::{Load, Plan, Share, Upload};
use crate::memory::{Growth, Watched};
use crate::plain::{Destination, Plain, Tuning};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Work {
    Load,
    Plan,
    Http,
    Rank,
    Upload,
    Memory,
    Plain(Destination),
    Runai,
    Kvikio,
}

/// The first order. Its answer is the device's name.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) work: Work,
    pub(crate) endpoint: String,
    /// `bucket/prefix`.
    pub(crate) folder: String,
    pub(crate) layout: Layout,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Changes the plain downloader's settings, which a sweep does without a new process.
    Tune(Tuning),
    Run,
    Check,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
}

/// What a check found, besides the right bytes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Checked {
    pub(crate) bytes: usize,
    /// The part of the run that passed before any tensor was asked for.
    pub(crate) opening_seconds: Option<f64>,
    pub(crate) memory: Option<Growth>,
}

pub(crate) trait Loader {
    /// Does the timed work, and returns when all of it is done.
    fn run(&mut self) -> Result<()>;

    /// Checks every byte of the last run's result, and leaves nothing that the next could reuse.
    fn check(&mut self) -> Result<Checked>;

    fn tune(&mut self, _: Tuning) -> Result<()> {
        anyhow::bail!("this loader has no settings")
    }
}

pub(crate) fn serve() -> Result<()> {
    let job: Job = child::next_order()?.context("the client was given no job")?;
    let prepared = open_device().and_then(|device| Ok((prepare(&job, &device)?, device)));
    let (mut loader, device) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return child::answer(Err::<(), _>(error)),
    };
    child::answer(Ok(device.name()))?;
    while let Some(order) = child::next_order()? {
        match order {
            Order::Tune(tuning) => child::answer(loader.tune(tuning))?,
            Order::Run => child::answer(time(&mut *loader))?,
            Order::Check => child::answer(loader.check())?,
        }
    }
    Ok(())
}

/// The driver does a part of its own start at the first allocation and copy.
fn open_device() -> Result<Device> {
    let device = Device::auto()?;
    device.alloc_from(&[0_u8])?.fill(0)?;
    device.synchronize()?;
    Ok(device)
}

fn prepare<'a>(job: &'a Job, device: &Device) -> Result<Box<dyn Loader + 'a>> {
    let layout = &job.layout;
    let s3 = format!("s3://{}", job.folder);
    Ok(match job.work {
        Work::Load => Box::new(Load::new(device, layout, s3, Share::Whole)),
        Work::Rank => Box::new(Load::new(device, layout, s3, Share::OneRank)),
        Work::Http => {
            let index = format!("{}/{}/{}", job.endpoint, job.folder, crate::layout::INDEX);
            Box::new(Load::new(device, layout, index, Share::Whole))
        }
        Work::Plan => Box::new(Plan::new(device, layout, s3)?),
        Work::Upload => Box::new(Upload::new(device, layout, &s3)?),
        Work::Memory => {
            Box::new(Watched::new(device, Load::new(device, layout, s3, Share::Whole))?)
        }
        Work::Plain(destination) => Box::new(Plain::new(device, job, destination)?),
        Work::Runai | Work::Kvikio => anyhow::bail!("the peers run in Python"),
    })
}

fn time(loader: &mut dyn Loader) -> Result<Timing> {
    let cpu_before = child::cpu_seconds();
    let began = Instant::now();
    loader.run()?;
    let seconds = began.elapsed().as_secs_f64();
    Ok(Timing { seconds, cpu_seconds: child::cpu_seconds() - cpu_before })
}
