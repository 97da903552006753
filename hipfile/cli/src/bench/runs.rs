//! Timed transfers, with what they cost the CPUs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hipfile::Device;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{gigabytes, median};

/// One timed transfer, ours or a peer's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) bytes: usize,
    pub(super) seconds: f64,
    /// That of the whole process, which includes what it does after the data has arrived.
    pub(super) cpu_seconds: f64,
    #[serde(default)]
    pub(super) lent_bytes: u64,
}

impl Run {
    /// In GB/s.
    pub(super) fn rate(&self) -> f64 {
        gigabytes(self.bytes) / self.seconds
    }
}

/// Several runs of one workload. Each figure needs at least one.
#[derive(Default)]
pub(super) struct Runs(pub(super) Vec<Run>);

impl Runs {
    fn median(&self, figure: impl Fn(&Run) -> f64) -> f64 {
        median(self.0.iter().map(figure).collect())
    }

    /// In GB/s.
    pub(super) fn rate(&self) -> f64 {
        self.median(Run::rate)
    }

    pub(super) fn cpu_ms_per_gb(&self) -> f64 {
        self.median(|run| run.cpu_seconds * 1e3 / gigabytes(run.bytes))
    }

    pub(super) fn lent_share(&self) -> f64 {
        self.median(|run| run.lent_bytes as f64 / run.bytes as f64)
    }
}

/// The CPU time of all this process's threads so far.
pub(super) fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

/// Waits until nothing is lent. Releasing slows other copies, and lent pages cannot be evicted.
pub(super) fn await_release(gpu: &Device) -> Result<()> {
    const LIMIT: Duration = Duration::from_secs(10);
    let start = Instant::now();
    while gpu.lent_bytes() > 0 {
        ensure!(start.elapsed() < LIMIT, "{} bytes are lent after {LIMIT:?}", gpu.lent_bytes());
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
