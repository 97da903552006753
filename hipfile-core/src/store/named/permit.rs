//! The bound on named files that stay open while no worker is using them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A batch runs in file order, so each of 16 workers leaves at most two files half done.
pub(super) const MAX_KEPT_OPEN: usize = 32;

static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// Lets one file stay open between its pieces. They are counted for the whole process.
#[derive(Debug)]
pub(super) struct Permit(());

impl Permit {
    /// A permit, unless all are taken. Nobody waits for one: the file is opened again instead.
    pub(super) fn take() -> Option<Self> {
        let one_more = |taken| (taken < MAX_KEPT_OPEN).then_some(taken + 1);
        TAKEN.fetch_update(Relaxed, Relaxed, one_more).ok().map(|_| Self(()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        TAKEN.fetch_sub(1, Relaxed);
    }
}
