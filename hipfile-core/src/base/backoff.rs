//! Pacing for loops that poll: quick while things move, cheap once they have stalled.

use std::thread;
use std::time::{Duration, Instant};

use super::cpus;

/// A sleep and its wake-up cost about this much, so a shorter stall is not worth one.
const SPIN: Duration = Duration::from_micros(100);

/// The shortest sleep.
const SHORTEST: Duration = Duration::from_micros(12);

/// The longest sleep. It keeps a stream that is held for minutes under 1 % of a CPU.
pub(crate) const LONGEST: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct Backoff(Instant);

impl Backoff {
    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn stalled_for(&self) -> Duration {
        self.0.elapsed()
    }

    /// How long to sleep now, if at all: an eighth of the stall so far, which bounds the delay
    /// that polling adds to the same share. Where CPUs are scarce, nothing spins.
    pub(crate) fn sleep_time(&self) -> Option<Duration> {
        let stalled = self.stalled_for();
        (stalled > SPIN || cpus::are_scarce()).then(|| (stalled / 8).clamp(SHORTEST, LONGEST))
    }

    /// Waits a little. Unparking the thread cuts it short.
    pub(crate) fn pause(&self) {
        self.sleep_time().map_or_else(thread::yield_now, thread::park_timeout);
    }
}

/// Returns once `ready` is true.
pub(crate) fn poll(mut ready: impl FnMut() -> bool) {
    let backoff = Backoff::new();
    while !ready() {
        backoff.pause();
    }
}

/// The same for a question that can fail.
pub(crate) fn try_poll<E>(mut ready: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    let backoff = Backoff::new();
    while !ready()? {
        backoff.pause();
    }
    Ok(())
}
