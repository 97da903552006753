//! What must wait for what: completions, claims on buffers and files, and failures that later
//! writes must not ignore.

pub mod completion;
pub mod event;
pub(crate) mod faults;
pub(crate) mod ledger;
pub mod stream;

use std::sync::atomic::{AtomicU64, Ordering};

/// A number above every one given out before. Work only ever waits for work with a lower one, so
/// waits cannot form a cycle.
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
