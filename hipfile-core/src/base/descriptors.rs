//! Caps on the descriptors that we keep open by choice, so that the program's own `open` works.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

/// The most descriptors that the process may have. It can change at any time.
pub fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// A share of the process's descriptors, for one purpose.
#[derive(Debug)]
pub struct Allowance {
    /// Gives the size of the share from the process's [`limit`].
    share_of: fn(usize) -> usize,
    held: AtomicUsize,
}

impl Allowance {
    /// An allowance of as many descriptors as `share_of` gives for the process's [`limit`].
    pub const fn new(share_of: fn(usize) -> usize) -> Self {
        Self { share_of, held: AtomicUsize::new(0) }
    }

    /// A permit to keep one more descriptor, unless the share is used up.
    pub fn take(&'static self) -> Option<Permit> {
        let share = (self.share_of)(limit());
        self.held.fetch_update(Relaxed, Relaxed, |held| (held < share).then_some(held + 1)).ok()?;
        Some(Permit(self))
    }
}

/// Counts one descriptor against an [`Allowance`] until it is dropped.
#[derive(Debug)]
pub struct Permit(&'static Allowance);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.held.fetch_sub(1, Relaxed);
    }
}
