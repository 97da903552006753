//! How many CPUs the process has.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

/// With no more CPUs than this, the workers need them all, and a thread that spins takes one.
const SCARCE: usize = 4;

/// The CPUs that affinity and cgroup quotas left the process when it first asked.
#[inline]
pub fn available() -> usize {
    static COUNT: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    *COUNT
}

/// Ordinary work leaves one worker, and one CPU, in this many to urgent requests.
pub(crate) const ONE_KEPT_IN: usize = 8;

/// How many of `cpus` ordinary work may keep busy.
pub(crate) fn less_those_kept(cpus: usize) -> usize {
    cpus - cpus / ONE_KEPT_IN
}

/// Whether a thread that waits should sleep at once.
#[inline]
pub fn are_scarce() -> bool {
    available() <= SCARCE
}
