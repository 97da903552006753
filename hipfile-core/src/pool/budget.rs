//! Divides the pinned limit into fixed shares, so that no kind of request can starve another.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The limit that the shares below are stated for. They leave 2 MiB of it for the words.
pub(crate) const DEFAULT_PINNED_LIMIT: usize = 256 * MIB;

/// Below this, some share would have under two blocks.
pub const MIN_PINNED_LIMIT: usize = 8 * MIB;

/// Blocks are not scaled below this.
const SMALLEST: usize = 64 * KIB;

/// How many sizes of ring there are.
pub(crate) const RING_CLASSES: usize = 4;

/// Each of a stream's two words has a cache line of its own: the device writes one, and the CPU
/// the other.
pub(crate) const WORD_LINE: usize = 64;

/// How many streams can have unfinished requests at once.
const LANES: usize = 512;

/// A copy of eight slots comes within 2 % of the link's rate, where one of a single slot loses 10 %.
const SLOTS_PER_SLAB: usize = 8;

/// Up to `count` blocks of `size` bytes, which are mapped and pinned `per_slab` at a time.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    pub(crate) size: usize,
    pub(crate) count: usize,
    pub(super) per_slab: usize,
    /// The bytes that all of the budget's shares hold.
    pub(super) held: Arc<AtomicUsize>,
}

#[derive(Debug)]
pub(crate) struct Budget {
    /// For stream-ordered requests, smallest first. A 64 MiB ring reaches the link's rate, and
    /// keeps 4 GiB within a hardware queue's depth.
    pub(crate) rings: [Share; RING_CLASSES],
    /// For blocking and background requests. A 2 MiB piece stays in a CPU's cache until it is
    /// copied, and there are two for every worker and some to spare.
    pub(crate) slots: Share,
    /// For small blocking requests, which run on the caller's thread.
    pub(crate) scratch: Share,
    /// For the words by which streams and workers signal each other.
    pub(crate) words: Share,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        let held = Arc::<AtomicUsize>::default();
        let shrink = DEFAULT_PINNED_LIMIT.div_ceil(limit).next_power_of_two();
        let share = |size: usize, count: usize| {
            let bytes = (size * count) as u128 * limit as u128 / DEFAULT_PINNED_LIMIT as u128;
            let size = (size / shrink).max(SMALLEST);
            Share {
                size,
                count: (bytes / size as u128) as usize,
                per_slab: 1,
                held: Arc::clone(&held),
            }
        };
        Self {
            rings: [share(64 * KIB, 64), share(MIB, 14), share(8 * MIB, 3), share(64 * MIB, 2)],
            slots: Share { per_slab: SLOTS_PER_SLAB, ..share(2 * MIB, 40) },
            scratch: share(256 * KIB, 16),
            words: Share { size: 2 * WORD_LINE, count: LANES, per_slab: LANES, held },
        }
    }

    /// The bytes mapped so far. Slabs are kept until the engine ends.
    pub(crate) fn held(&self) -> usize {
        self.words.held.load(Relaxed)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn shares_fit_the_limit_and_none_is_empty(limit in MIN_PINNED_LIMIT..2 * DEFAULT_PINNED_LIMIT) {
        let Budget { rings, slots, scratch, words } = Budget::new(limit);
        let shares = rings.into_iter().chain([slots, scratch, words]);
        assert!(shares.clone().all(|share| share.count >= 2));
        assert!(shares.map(|share| share.size * share.count).sum::<usize>() <= limit);
    }
}
