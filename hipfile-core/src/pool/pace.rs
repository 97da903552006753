//! Learns from a job's pieces whether they need a CPU or wait for storage.
//!
//! It goes by what the pieces did and not by what they are, so it holds for any store: a read that
//! misses the cache, a throttled write and a slow `open` all look the same.

use std::time::{Duration, Instant};

use crate::base::usage;

/// The newest piece makes up one part in this many of an average.
const MEMORY: u32 = 8;

/// What limits how many pieces are worth running at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// They keep a CPU busy, as a copy from the page cache does.
    Cpu,
    /// They mostly wait, and more than `depth` of them would gain nothing.
    Storage { depth: usize },
}

/// Where a piece's time went. Time in line for a CPU is left out, unless the piece also slept.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub(super) working: Duration,
    pub(super) waiting: Duration,
}

impl Timing {
    /// Runs a piece on this thread.
    pub(super) fn of(piece: impl FnOnce()) -> Self {
        let sleeps = usage::sleeps();
        let cpu_time = usage::cpu_time();
        let start = Instant::now();
        piece();
        let elapsed = start.elapsed();
        let working = usage::cpu_time().saturating_sub(cpu_time);
        let has_slept = usage::sleeps() > sleeps;
        let waiting = if has_slept { elapsed.saturating_sub(working) } else { Duration::ZERO };
        Self { working, waiting }
    }

    pub(super) fn mostly_waits(self) -> bool {
        self.waiting > self.working
    }
}

/// An average that has taken in a new value.
pub(super) fn blend(average: Duration, new: Duration) -> Duration {
    (average * (MEMORY - 1) + new) / MEMORY
}

/// How some pieces have gone lately.
#[derive(Debug, Default)]
pub(super) struct Pace {
    average: Option<Timing>,
}

impl Pace {
    pub(super) fn note(&mut self, piece: Timing) {
        let old = self.average.unwrap_or(piece);
        self.average = Some(Timing {
            working: blend(old.working, piece.working),
            waiting: blend(old.waiting, piece.waiting),
        });
    }

    /// What the next piece is likely to need, if any has been noted.
    pub(super) fn need(&self, cpus: usize) -> Option<Need> {
        let average = self.average?;
        if !average.mostly_waits() {
            return Some(Need::Cpu);
        }
        // With this many, the part of each piece that does not wait keeps every CPU busy.
        let whole = (average.working + average.waiting).as_nanos();
        let depth = (cpus as u128 * whole).div_ceil(average.working.as_nanos().max(1));
        Some(Need::Storage { depth: depth.try_into().unwrap_or(usize::MAX) })
    }
}

#[test]
fn the_need_follows_a_file_that_is_cached_in_part() {
    let mut pace = Pace::default();
    assert_eq!(pace.need(2), None);
    let mut need_after = |count, working_micros, waiting_micros| {
        let working = Duration::from_micros(working_micros);
        let waiting = Duration::from_micros(waiting_micros);
        (0..count).for_each(|_| pace.note(Timing { working, waiting }));
        pace.need(2).unwrap()
    };
    assert_eq!(need_after(1, 250, 750), Need::Storage { depth: 8 });
    assert_eq!(need_after(100, 250, 100), Need::Cpu);
    assert!(matches!(need_after(1, 50, 5_000), Need::Storage { .. }));
    assert_eq!(need_after(16, 250, 0), Need::Cpu);
}
