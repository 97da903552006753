//! What the engine would do, and what it has done, as plain Python values.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use hipfile::{Backend, CheckStats, Device, Direction, QueueStats};
use pyo3::prelude::*;

use crate::devices;
use crate::errors::OrRaise;
use crate::hints::PRIORITIES;
use crate::memory::{Borrowed, Memory};

const BACKENDS: [Backend; 4] = [Backend::Direct, Backend::InPlace, Backend::Lent, Backend::Staged];

/// The fields of `hipfile_rs.Explanation`.
#[derive(IntoPyObject)]
pub(crate) struct Explanation {
    backend: Option<String>,
    uses_cache: bool,
    caching: Option<String>,
    text: String,
}

/// Has `explain` describe a transfer of `memory`.
pub(crate) fn explain(
    memory: &Memory,
    explain: impl FnOnce(&mut Borrowed) -> hipfile::Result<hipfile::Explanation>,
) -> PyResult<Explanation> {
    let device = devices::open(memory.gpu).or_raise()?;
    // SAFETY: an explanation starts no work.
    let mut borrowed = unsafe { memory.borrow(&device) }.or_raise()?;
    let explanation = explain(&mut borrowed).or_raise()?;
    let caching = explanation.caching();
    Ok(Explanation {
        backend: explanation.chosen().map(|backend| backend.to_string()),
        uses_cache: caching.is_some_and(|caching| caching.uses_cache()),
        caching: caching.map(|caching| format!("{caching:?}")),
        text: explanation.to_string(),
    })
}

#[derive(IntoPyObject)]
struct Totals {
    bytes: u64,
    operations: u64,
    seconds: f64,
}

#[derive(IntoPyObject)]
struct Transfers {
    backends: BTreeMap<String, Totals>,
    /// How many requests left the direct path for each reason.
    fallbacks: BTreeMap<String, u64>,
}

#[derive(IntoPyObject)]
struct Queue {
    depth: u64,
    ended: u64,
    errors: u64,
    cancelled: u64,
    p50_seconds: Option<f64>,
    p99_seconds: Option<f64>,
}

impl From<QueueStats> for Queue {
    fn from(stats: QueueStats) -> Self {
        let seconds = |share| stats.latency.quantile(share).map(|time| time.as_secs_f64());
        Self {
            depth: stats.depth,
            ended: stats.latency.count(),
            errors: stats.errors,
            cancelled: stats.cancelled,
            p50_seconds: seconds(0.5),
            p99_seconds: seconds(0.99),
        }
    }
}

#[derive(IntoPyObject)]
struct Checks {
    bytes: u64,
    rereads: u64,
    failures: u64,
}

#[derive(IntoPyObject)]
pub(crate) struct Stats {
    read: Transfers,
    write: Transfers,
    queues: BTreeMap<&'static str, Queue>,
    checks: Checks,
    pinned_bytes: usize,
    lent_bytes: usize,
}

impl Stats {
    fn of(device: &Device) -> Self {
        let stats = device.stats();
        let transfers = |direction| {
            let of_backend = |backend: Backend| {
                let hipfile::Totals { bytes, operations, time, .. } =
                    stats.totals(backend, direction);
                (backend.to_string(), Totals { bytes, operations, seconds: time.as_secs_f64() })
            };
            let fallbacks = stats.fallbacks(direction);
            Transfers {
                backends: BACKENDS.map(of_backend).into(),
                fallbacks: fallbacks
                    .map(|(reason, count)| (format!("{reason:?}"), count))
                    .collect(),
            }
        };
        let CheckStats { bytes, rereads, failures, .. } = stats.checks();
        Self {
            checks: Checks { bytes, rereads, failures },
            read: transfers(Direction::Read),
            write: transfers(Direction::Write),
            queues: PRIORITIES.map(|(name, priority)| (name, stats.queue(priority).into())).into(),
            pinned_bytes: device.pinned_bytes(),
            lent_bytes: device.lent_bytes(),
        }
    }
}

/// The counters of each device that has been used, by its name, such as "cuda:0" or "cpu".
///
/// Each has "read" and "write", with the totals of each backend and the reasons for leaving the
/// direct path. It also has "queues" by priority, "checks", "pinned_bytes" and "lent_bytes".
#[pyfunction]
pub(crate) fn stats() -> PyResult<BTreeMap<String, Stats>> {
    let name = |gpu: Option<devices::Gpu>| gpu.map_or_else(|| "cpu".into(), |gpu| gpu.__repr__());
    Ok(devices::opened()?.iter().map(|(gpu, device)| (name(*gpu), Stats::of(device))).collect())
}

/// The bytes that each backend has read and written, on all devices.
#[pyfunction]
pub(crate) fn bytes_moved() -> PyResult<BTreeMap<String, (u64, u64)>> {
    let all: Vec<_> = devices::opened()?.iter().map(|(_, device)| device.stats()).collect();
    let sum = |backend, way| all.iter().map(|stats| stats.totals(backend, way).bytes).sum();
    let of = |backend: Backend| {
        (backend.to_string(), (sum(backend, Direction::Read), sum(backend, Direction::Write)))
    };
    Ok(BACKENDS.map(of).into())
}
