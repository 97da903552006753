//! Divides the pinned limit into fixed shares, so that no kind of request can starve another.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The limit that the shares below are stated for. They leave 2 MiB of it for the words.
const NOMINAL: usize = 256 * MIB;

/// Blocks are not scaled below this.
const SMALLEST: usize = 64 * KIB;

/// The memory for streams' words.
pub(super) const WORDS_BYTES: usize = 64 * KIB;

/// Up to `count` blocks of `size` bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub(super) size: usize,
    pub(super) count: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Budget {
    /// For stream-ordered requests, smallest first. A 64 MiB ring reaches the link's rate, and
    /// keeps 4 GiB within a hardware queue's depth.
    pub(super) rings: [Share; 4],
    /// For blocking and background requests. A 2 MiB piece stays in a CPU's cache until it is
    /// copied, and there are two for every worker and some to spare.
    pub(super) slots: Share,
    /// For small blocking requests, which run on the caller's thread.
    pub(super) scratch: Share,
    used: Arc<AtomicUsize>,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        let shrink = NOMINAL.div_ceil(limit).next_power_of_two();
        let share = |size: usize, count: usize| {
            let bytes = (size * count) as u128 * limit as u128 / NOMINAL as u128;
            let size = (size / shrink).max(SMALLEST);
            Share { size, count: (bytes / size as u128) as usize }
        };
        Self {
            rings: [share(64 * KIB, 64), share(MIB, 14), share(8 * MIB, 3), share(64 * MIB, 2)],
            slots: share(2 * MIB, 40),
            scratch: share(256 * KIB, 16),
            used: Arc::default(),
        }
    }

    /// Notes a block that is now held. Blocks are kept until the engine ends.
    pub(super) fn spend(&self, bytes: usize) {
        self.used.fetch_add(bytes, Relaxed);
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn shares_fit_the_limit_and_none_is_empty(limit in crate::engine::config::MIN_PINNED_LIMIT..2 * NOMINAL) {
        let Budget { rings, slots, scratch, .. } = Budget::new(limit);
        let shares = rings.into_iter().chain([slots, scratch]);
        assert!(shares.clone().all(|share| share.count >= 2));
        assert!(shares.map(|share| share.size * share.count).sum::<usize>() + WORDS_BYTES <= limit);
    }
}
