//! Counts of what each backend has carried, and of why the direct one has not.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::base::error::Direction;
use crate::plan::score::{Backend, Reason, Reasons};

/// What one backend has done in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The bytes that it moved to or from files.
    pub bytes: u64,
    /// The requests that it had a part in.
    pub operations: u64,
    /// The time in its calls to the disk, summed over threads.
    pub time: Duration,
}

/// A device's counters at one moment. They are all zero if `HIPFILE_STATS_LEVEL` is 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stats {
    totals: [[Totals; 2]; Backend::ALL.len()],
    fallbacks: [[u64; Reason::ALL.len()]; 2],
}

impl Stats {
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

#[derive(Debug, Default)]
pub(crate) struct Counters {
    enabled: bool,
    cells: [[Cell; 2]; Backend::ALL.len()],
    fallbacks: [[AtomicU64; Reason::ALL.len()]; 2],
}

impl Counters {
    pub(crate) fn new(enabled: bool) -> Self {
        Self { enabled, ..Self::default() }
    }

    pub(crate) fn operation(&self, backend: Backend, direction: Direction) {
        if self.enabled {
            self.cells[backend as usize][direction as usize].operations.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn fallback(&self, direction: Direction, reasons: Reasons) {
        for reason in reasons.iter().filter(|_| self.enabled) {
            self.fallbacks[direction as usize][reason as usize].fetch_add(1, Relaxed);
        }
    }

    /// Times `work`, which adds the bytes that it moves to its argument.
    pub(crate) fn measure<T>(
        &self,
        backend: Backend,
        direction: Direction,
        work: impl FnOnce(&mut usize) -> T,
    ) -> T {
        let (start, mut bytes) = (self.enabled.then(Instant::now), 0);
        let result = work(&mut bytes);
        if let Some(start) = start {
            let cell = &self.cells[backend as usize][direction as usize];
            cell.bytes.fetch_add(bytes as u64, Relaxed);
            cell.nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        }
        result
    }

    pub(crate) fn snapshot(&self) -> Stats {
        let totals = |cell: &Cell| Totals {
            bytes: cell.bytes.load(Relaxed),
            operations: cell.operations.load(Relaxed),
            time: Duration::from_nanos(cell.nanoseconds.load(Relaxed)),
        };
        Stats {
            totals: self.cells.each_ref().map(|cells| cells.each_ref().map(totals)),
            fallbacks: self
                .fallbacks
                .each_ref()
                .map(|counts| counts.each_ref().map(|count| count.load(Relaxed))),
        }
    }
}
