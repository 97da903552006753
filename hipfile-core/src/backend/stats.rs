//! Counts of what each backend has carried, and of why the direct one has not.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::Work;
use super::carrier::Carried;
use super::queues::{QueueCounter, QueueCounters, QueueStats};
use crate::base::crc::CheckStats;
use crate::base::{Backend, ByBackend, Direction, Priority, Reason, Reasons};
use crate::plan::{Request, Routes};

/// What one backend has done in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The bytes that it moved to or from files.
    pub bytes: u64,
    /// The requests that it had a part in.
    pub operations: u64,
    /// The time in its calls to the disk, summed over threads. For lending, the time in mapping
    /// and pinning.
    pub time: Duration,
}

/// A device's counters at one moment. They are all zero if `HIPFILE_STATS_LEVEL` is 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stats {
    totals: [[Totals; 2]; Backend::ALL.len()],
    fallbacks: [[u64; Reason::ALL.len()]; 2],
    queues: [QueueStats; Priority::ALL.len()],
    pub(crate) checks: CheckStats,
}

impl Stats {
    /// How many bytes have been checked against their checksums, and how many blocks did not match.
    pub fn checks(&self) -> CheckStats {
        self.checks
    }

    /// The queue depth, errors and latency of the file requests that were given this priority.
    pub fn queue(&self, priority: Priority) -> QueueStats {
        self.queues[priority as usize]
    }

    /// What `backend` has done in `direction`.
    pub fn totals(&self, backend: Backend, direction: Direction) -> Totals {
        self.totals[backend as usize][direction as usize]
    }

    /// For each reason that has kept bytes off the direct path, in how many requests it did.
    pub fn fallbacks(&self, direction: Direction) -> impl Iterator<Item = (Reason, u64)> + use<> {
        let counts = self.fallbacks[direction as usize];
        Reason::ALL.iter().copied().zip(counts).filter(|(_, count)| *count > 0)
    }
}

#[derive(Debug, Default)]
struct Cell {
    bytes: AtomicU64,
    operations: AtomicU64,
    nanoseconds: AtomicU64,
}

/// What has been counted of one request, so that nothing is counted twice.
#[derive(Debug, Default)]
pub(super) struct Counted {
    backends: ByBackend<AtomicBool>,
    reasons: AtomicU64,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    is_off: bool,
    cells: [[Cell; 2]; Backend::ALL.len()],
    fallbacks: [[AtomicU64; Reason::ALL.len()]; 2],
    queues: QueueCounters,
}

/// Whether all that is routed to it may be staged in the end. It then has had no part in the request.
fn may_hand_back(backend: Backend) -> bool {
    matches!(backend, Backend::Direct | Backend::Lent)
}

impl Counters {
    /// Counters that stay at zero.
    pub(crate) fn off() -> Self {
        Self { is_off: true, ..Self::default() }
    }

    #[inline]
    fn covers(&self, work: &Work) -> bool {
        !self.is_off && !work.request.is_copy()
    }

    /// Where to count `request` in and out, if it is counted.
    #[inline]
    pub(super) fn queue(&self, request: &Request) -> Option<&Arc<QueueCounter>> {
        (!self.is_off && !request.is_copy()).then(|| &self.queues[request.priority as usize])
    }

    /// Counts the backends that have a part in a request, and what kept it off the direct path.
    #[inline]
    pub(super) fn count_routes(&self, work: &Work, routes: &Routes) {
        if !self.covers(work) {
            return;
        }
        let direction = work.request.direction as usize;
        for (backend, _) in routes.parts().filter(|(backend, _)| !may_hand_back(*backend)) {
            self.count_part(backend, work);
        }
        // A host buffer needs no direct path, so it has not fallen back from one.
        if routes.unrouted.is_empty()
            && routes.parts().all(|(backend, _)| backend == Backend::InPlace)
        {
            return;
        }
        let Reasons(reasons) = routes.declined[Backend::Direct];
        let known = work.counted.reasons.fetch_or(reasons, Relaxed);
        for reason in Reasons(reasons & !known).iter() {
            self.fallbacks[direction][reason as usize].fetch_add(1, Relaxed);
        }
    }

    /// Counts the time that `carry` takes, and the bytes that it moves.
    #[inline]
    pub(super) fn time(
        &self,
        backend: Backend,
        work: &Work,
        carry: impl FnOnce() -> Carried,
    ) -> Carried {
        let start = self.covers(work).then(Instant::now);
        let carried = carry();
        if let Some(start) = start {
            self.add(backend, work, carried.bytes, start.elapsed());
        }
        carried
    }

    /// Counts bytes that `backend` has moved in this much time.
    #[inline]
    pub(super) fn add(&self, backend: Backend, work: &Work, bytes: usize, time: Duration) {
        if self.covers(work) {
            if bytes > 0 || !may_hand_back(backend) {
                self.count_part(backend, work);
            }
            let cell = &self.cells[backend as usize][work.request.direction as usize];
            cell.bytes.fetch_add(bytes as u64, Relaxed);
            cell.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
        }
    }

    /// Counts the request as one that `backend` has a part in, unless that has been done.
    #[inline]
    fn count_part(&self, backend: Backend, work: &Work) {
        let is_counted = &work.counted.backends[backend];
        if !is_counted.load(Relaxed) && !is_counted.swap(true, Relaxed) {
            let cell = &self.cells[backend as usize][work.request.direction as usize];
            cell.operations.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn snapshot(&self) -> Stats {
        let totals = |cell: &Cell| Totals {
            bytes: cell.bytes.load(Relaxed),
            operations: cell.operations.load(Relaxed),
            time: Duration::from_nanos(cell.nanoseconds.load(Relaxed)),
        };
        Stats {
            checks: CheckStats::default(),
            queues: self.queues.each_ref().map(|counter| counter.snapshot()),
            totals: self.cells.each_ref().map(|cells| cells.each_ref().map(totals)),
            fallbacks: self
                .fallbacks
                .each_ref()
                .map(|counts| counts.each_ref().map(|count| count.load(Relaxed))),
        }
    }
}
