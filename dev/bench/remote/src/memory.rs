//! Measures how far a loader makes the resident memory of its process grow.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use hipfile::Device;
use serde::{Deserialize, Serialize};

use crate::client::{Checked, Loader};

/// gVisor's kernel keeps no high-water mark, so the resident size is also sampled this often.
const SAMPLE_PERIOD: Duration = Duration::from_millis(2);

/// Growth since the device was opened and prepared.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Growth {
    pub(crate) resident_bytes: usize,
    pub(crate) pinned_bytes: usize,
}

pub(crate) struct Watched<L> {
    loader: L,
    device: Device,
    resident_before: usize,
    pinned_before: usize,
    resident_peak: usize,
}

impl<L: Loader> Watched<L> {
    pub(crate) fn new(device: &Device, loader: L) -> Result<Self> {
        device.load_copy_kernel();
        let resident_before = status_bytes("VmRSS:").context("cannot read the resident size")?;
        Ok(Self {
            loader,
            device: device.clone(),
            resident_before,
            pinned_before: device.pinned_bytes(),
            resident_peak: resident_before,
        })
    }
}

impl<L: Loader> Loader for Watched<L> {
    fn run(&mut self) -> Result<()> {
        let peak = &mut self.resident_peak;
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    *peak = status_bytes("VmRSS:").unwrap_or(0).max(*peak);
                }
            });
            self.loader.run()
        })
    }

    fn check(&mut self) -> Result<Checked> {
        let peak = status_bytes("VmHWM:").unwrap_or(0).max(self.resident_peak);
        let growth = Growth {
            resident_bytes: peak - self.resident_before,
            pinned_bytes: self.device.pinned_bytes().saturating_sub(self.pinned_before),
        };
        Ok(Checked { memory: Some(growth), ..self.loader.check()? })
    }
}

fn status_bytes(field: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    let kib: usize = value.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}
