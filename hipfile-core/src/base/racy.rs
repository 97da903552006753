//! CPU access to memory that users may race on.
//!
//! On a GPU, two streams that touch the same bytes give unspecified values. A CPU doing the same
//! would be a data race, so each access here first locks its ranges.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use parking_lot::{Condvar, Mutex};

#[derive(Clone, PartialEq)]
struct Access {
    read: Range<usize>,
    written: Range<usize>,
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        overlap(&self.written, &other.written)
            || overlap(&self.written, &other.read)
            || overlap(&self.read, &other.written)
    }

    fn exclusively(self, work: impl FnOnce()) {
        static ACTIVE: Mutex<Vec<Access>> = Mutex::new(Vec::new());
        static ENDED: Condvar = Condvar::new();

        let mut active = ACTIVE.lock();
        ENDED.wait_while(&mut active, |all| all.iter().any(|other| self.conflicts_with(other)));
        active.push(self.clone());
        drop(active);
        work();
        ACTIVE.lock().retain(|other| *other != self);
        ENDED.notify_all();
    }
}

/// Copies `len` bytes. The ranges may overlap.
///
/// # Safety
/// Both ranges are mapped, and no Rust reference forbids the access.
pub(crate) unsafe fn copy(to: usize, from: usize, len: usize) {
    // SAFETY: the caller vouches for the ranges, and the lock excludes our other threads.
    let work = || unsafe { ptr::copy(from as *const u8, to as *mut u8, len) };
    Access { read: from..from + len, written: to..to + len }.exclusively(work);
}

/// Repeats the bytes of `pattern` over `len` bytes.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn fill(to: usize, pattern: [u8; 4], len: usize) {
    Access { read: 0..0, written: to..to + len }.exclusively(|| {
        // SAFETY: the caller vouches for the range, and the lock excludes our other threads.
        let bytes = unsafe { std::slice::from_raw_parts_mut(to as *mut u8, len) };
        let mut filled = len.min(4);
        bytes[..filled].copy_from_slice(&pattern[..filled]);
        while filled < len {
            let more = filled.min(len - filled).min(1 << 16);
            bytes.copy_within(..more, filled);
            filled += more;
        }
    });
}
