//! Measures how far a loader makes the resident memory of its process grow.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use hipfile::Device;
use serde::{Deserialize, Serialize};

/// gVisor's kernel keeps no high-water mark, so the resident size is also sampled this often.
const SAMPLE_PERIOD: Duration = Duration::from_millis(2);

/// Growth since the device was opened and prepared.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Growth {
    pub(super) resident_bytes: usize,
    pub(super) pinned_bytes: usize,
}

/// Watches this process for the rest of its life. The function gives the most growth so far.
pub(super) fn watch(device: &Device) -> Result<impl Fn() -> Growth> {
    static PEAK: AtomicUsize = AtomicUsize::new(0);
    device.load_copy_kernel();
    let resident_before = status_bytes("VmRSS:").context("cannot read the resident size")?;
    let pinned_before = device.pinned_bytes();
    thread::spawn(|| {
        while let Some(resident) = status_bytes("VmRSS:") {
            PEAK.fetch_max(resident, Relaxed);
            thread::sleep(SAMPLE_PERIOD);
        }
    });
    Ok(move || {
        let peak = status_bytes("VmHWM:").unwrap_or(0).max(PEAK.load(Relaxed));
        Growth {
            resident_bytes: peak.saturating_sub(resident_before),
            pinned_bytes: device.pinned_bytes().saturating_sub(pinned_before),
        }
    })
}

fn status_bytes(field: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    let kib: usize = value.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}
