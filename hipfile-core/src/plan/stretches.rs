//! Divides a request of many small ranges into stretches of its stores, so that the first can be
//! moved while the others are planned.
//!
//! Every entry of a stretch starts before every entry of the next. So the stretches, each sorted
//! by itself, are in the order that sorting the whole request would give.

use super::pieces::LARGE_SPAN;
use super::{Entry, Request};

/// About this many entries are in a stretch. Planning it takes a fraction of a millisecond, all in
/// a CPU's cache, and gives sixteen workers a piece each.
const STRETCH_ENTRIES: usize = 8192;

/// Each entry is compared with the stretches' bounds, and each stretch has a list being filled.
const MAX_STRETCHES: usize = 256;

/// With this many samples for each, few stretches are off their size by over a quarter.
const SAMPLES_PER_STRETCH: usize = 32;

/// Orders entries by store and then by offset, in one word, which compares without a branch. With
/// many stores, close offsets get the same key.
#[derive(Clone, Copy)]
struct Keys {
    store_bits: u32,
}

impl Keys {
    fn new(stores: usize) -> Self {
        Self { store_bits: stores.ilog2() + 1 }
    }

    #[inline]
    fn of(self, entry: &Entry) -> u64 {
        u64::from(entry.store).rotate_right(self.store_bits) | entry.offset >> self.store_bits
    }
}

impl Request {
    /// Whether planning is a large part of the request's time, and can be done by stretches. The
    /// rows of strided entries may interleave, so they find their neighbours only in one sort.
    /// Beside a network's time, planning takes none.
    #[inline]
    pub(crate) fn suits_stretches(&self) -> bool {
        let ranges = self.range_count();
        let has_many_small = ranges >= 2 * STRETCH_ENTRIES && self.bytes() / ranges < LARGE_SPAN;
        has_many_small && !self.has_strides && !self.has_remote_store()
    }

    /// The indexes of the live entries, by stretch, and rising within each. A stretch may be empty.
    pub(super) fn stretches(&self) -> Vec<Vec<u32>> {
        let count = (self.range_count() / STRETCH_ENTRIES).clamp(1, MAX_STRETCHES);
        let keys = Keys::new(self.stores.len());
        let bounds = self.bounds(keys, count);
        let usual_len = self.range_count() / count;
        let with_room = |_| Vec::with_capacity(usual_len + usual_len / 2);
        let mut stretches: Vec<_> = (0..=bounds.len()).map(with_room).collect();
        for (index, entry) in self.live() {
            let key = keys.of(entry);
            let stretch = bounds.partition_point(|bound| *bound <= key);
            stretches[stretch].push(index as u32);
        }
        stretches
    }

    /// Where each of about `count` stretches but the first starts. The bounds come from a sample,
    /// so the stretches are of one size however the entries cluster.
    fn bounds(&self, keys: Keys, count: usize) -> Vec<u64> {
        let step = (self.entries.len() / (count * SAMPLES_PER_STRETCH)).max(1);
        // An odd step does not fall in with entries that cycle through a power of two of places.
        let mut samples: Vec<_> =
            self.entries.iter().step_by(step | 1).map(|entry| keys.of(entry)).collect();
        samples.sort_unstable();
        (1..count).map(|stretch| samples[stretch * samples.len() / count]).collect()
    }
}
