//! Clocks and medians. Every rate is in GB/s.

use std::time::Instant;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// What `work` returns, and the seconds that it takes.
pub fn timed<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, f64)> {
    let start = Instant::now();
    let value = work().map_err(Into::into)?;
    Ok((value, start.elapsed().as_secs_f64()))
}

/// The seconds that `work` takes. What it returns is dropped off the clock.
pub fn time<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    Ok(timed(work)?.1)
}

pub fn gigabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e9
}

/// The CPU time of all this process's threads so far.
pub fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// There must be at least one value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// The median of each of `round`'s figures. They take turns, so that all meet the same noise.
pub fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let all = (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| median(all.iter().map(|figures| figures[index]))))
}

/// One timed transfer, ours or a peer's.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Run {
    pub bytes: usize,
    pub seconds: f64,
    /// That of the whole process, which includes what it does after the data has arrived.
    pub cpu_seconds: f64,
    #[serde(default)]
    pub lent_bytes: u64,
    /// The bytes that the process had the disk read.
    #[serde(default)]
    pub disk_bytes: usize,
}

impl Run {
    pub fn rate(&self) -> f64 {
        gigabytes(self.bytes) / self.seconds
    }

    pub fn cpu_ms_per_gb(&self) -> f64 {
        self.cpu_seconds * 1e3 / gigabytes(self.bytes)
    }
}

pub fn median_of(runs: &[Run], figure: impl Fn(&Run) -> f64) -> f64 {
    median(runs.iter().map(figure))
}
