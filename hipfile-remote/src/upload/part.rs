//! How an object is cut into parts, and the memory that those are filled in.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use hipfile_core::base::error::Result;
use hipfile_core::base::region::{Pages, Region};
use parking_lot::Mutex;

const MIB: u64 = 1 << 20;

/// S3 takes no part under 5 MiB but the last, none over 5 GiB, and no more than 10,000.
const SMALLEST_PART: u64 = 8 * MIB;
const LARGEST_PART: u64 = 5 << 30;
const MOST_PARTS: u64 = 10_000;

pub(super) const LARGEST_OBJECT: u64 = MOST_PARTS * LARGEST_PART;

/// The expected length takes up to this many parts, which leaves some for an object that goes on.
const EXPECTED_PARTS: u64 = 8000;

/// However short an object was expected to be, this many parts are equal.
const FEWEST_EQUAL_PARTS: u64 = 4000;

/// The parts after the equal ones double in size this many times.
const DOUBLINGS: u64 = 6;

/// The size of the part with this index. Some stores want all parts equal, which they are up to the
/// `expected` length.
pub(super) fn part_size(expected: u64, index: u64) -> usize {
    let first = expected.div_ceil(EXPECTED_PARTS).next_multiple_of(MIB);
    let first = first.clamp(SMALLEST_PART, LARGEST_PART);
    let equal_parts = expected.div_ceil(first).max(FEWEST_EQUAL_PARTS);
    let parts_of_a_size = (MOST_PARTS.saturating_sub(equal_parts) / DOUBLINGS).max(1);
    let doublings = index.checked_sub(equal_parts).map_or(0, |later| later / parts_of_a_size + 1);
    (first << doublings.min(DOUBLINGS)).min(LARGEST_PART) as usize
}

/// The memory of parts that have been sent. Faulting new pages in takes longer than filling them.
///
/// Uploads that run side by side share it, so it never exceeds what they have used at once. It is freed
/// with the last of them.
#[derive(Default)]
pub(super) struct Spares(Arc<Mutex<Vec<Pages>>>);

/// Where a new upload finds the spares of those that are running.
#[derive(Default)]
pub(crate) struct SharedSpares(Mutex<Weak<Mutex<Vec<Pages>>>>);

impl SharedSpares {
    pub(super) fn join(&self) -> Spares {
        let mut shared = self.0.lock();
        let spares = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&spares);
        Spares(spares)
    }
}

impl Spares {
    /// Room for `size` bytes, a whole number of pages.
    pub(super) fn take(&self, size: usize) -> Result<Region> {
        let spare = self.0.lock().pop().filter(|pages| pages.as_ref().len() == size);
        spare.map_or_else(|| Region::new(size), |pages| Ok(pages.into()))
    }

    /// The first `len` bytes of `memory`, which comes back here once they have been sent.
    pub(super) fn lend(&self, memory: Region, len: usize) -> Bytes {
        let lent = Lent { pages: Some(memory.into()), spares: Arc::downgrade(&self.0) };
        Bytes::from_owner(lent).slice(..len)
    }
}

struct Lent {
    /// It is only `None` during the drop.
    pages: Option<Pages>,
    spares: Weak<Mutex<Vec<Pages>>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.pages.as_ref().map_or(&[], AsRef::as_ref)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(spares) = self.spares.upgrade() {
            spares.lock().extend(self.pages.take());
        }
    }
}

#[test]
fn parts_are_equal_up_to_the_expected_length_and_hold_more() {
    for expected in [0, 31 << 30, (32 << 30) + 1, 300 << 30, 5 << 40, LARGEST_OBJECT] {
        let sizes: Vec<_> = (0..MOST_PARTS).map(|it| part_size(expected, it) as u64).collect();
        let equal: u64 = sizes.iter().take_while(|size| **size == sizes[0]).sum();
        assert!(equal >= expected.max(31 << 30), "{expected}");
        assert!(sizes.iter().sum::<u64>() >= (2 * expected).clamp(1000 << 30, LARGEST_OBJECT));
        assert!(sizes.iter().all(|size| (SMALLEST_PART..=LARGEST_PART).contains(size)));
    }
}

#[test]
fn running_uploads_reuse_each_others_memory_and_the_last_frees_it() -> Result<()> {
    let shared = SharedSpares::default();
    let [first, second] = [shared.join(), shared.join()];
    let send = |spares: &Spares| Ok(spares.lend(spares.take(SMALLEST_PART as usize)?, 1));
    let wave: Vec<_> = (0..100).map(|_| send(&first)).collect::<Result<_>>()?;
    drop((wave, first));
    let _sent = send(&second)?;
    assert_eq!(second.0.lock().len(), 99);
    drop(second);
    assert!(shared.join().0.lock().is_empty());
    Ok(())
}
