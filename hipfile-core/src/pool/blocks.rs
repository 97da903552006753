//! The one way to lease pinned memory. Slots, scratch memory, rings and words are all [`Block`]s.
//!
//! Blocks of one size lie side by side in slabs. A new slab is only mapped, which calls no driver.
//! Whoever may call the driver pins it later, by when its first reads may have faulted it in.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::budget::Share;
use crate::base::Writable;
use crate::base::error::Result;
use crate::device::{Gpu, Staging, Word};

#[derive(Debug)]
struct Slab {
    staging: Staging,
    was_refused: AtomicBool,
}

/// Which blocks exist, and which of those are leased.
#[derive(Debug, Default)]
pub(super) struct Stock {
    slabs: Vec<Arc<Slab>>,
    /// One for each block of those slabs.
    is_leased: Vec<bool>,
    leased: usize,
}

impl Stock {
    pub(super) fn leased(&self) -> usize {
        self.leased
    }

    pub(super) fn is_leased(&self, number: usize) -> bool {
        self.is_leased.get(number) == Some(&true)
    }
}

/// Which block a lease should get.
#[derive(Clone, Copy, Debug)]
pub(super) enum BlockChoice {
    /// This free one, which is made if it does not exist yet.
    Exactly(usize),
    /// The first free one from this number on, in a circle. One is only made if none is free.
    From(usize),
}

/// The blocks of one share of the budget.
#[derive(Debug)]
pub(crate) struct Blocks {
    gpu: Arc<Gpu>,
    share: Share,
    stock: Arc<Mutex<Stock>>,
}

impl Blocks {
    pub(crate) fn new(gpu: &Arc<Gpu>, share: &Share) -> Self {
        Self { gpu: Arc::clone(gpu), share: share.clone(), stock: Arc::default() }
    }

    /// The size of each block.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.share.size
    }

    /// The most blocks that there can be.
    pub(super) fn count(&self) -> usize {
        self.share.count
    }

    /// A block, or `None` until one comes back. It is an error if none can be mapped at all.
    #[inline]
    pub(crate) fn lease(&self) -> Result<Option<Block>> {
        self.lease_by(|_| Some(BlockChoice::From(0)))
    }

    /// The same, where `choose` says which block, or that there is none for this caller.
    pub(super) fn lease_by(
        &self,
        choose: impl FnOnce(&Stock) -> Option<BlockChoice>,
    ) -> Result<Option<Block>> {
        let mut stock = self.stock.lock();
        let choice = choose(&stock).filter(|_| stock.leased < self.share.count);
        let (first, needed) = match choice {
            None => return Ok(None),
            Some(BlockChoice::Exactly(number)) => (number, number + 1),
            Some(BlockChoice::From(number)) => (number, stock.leased + 1),
        };
        // With no more memory to be had, the blocks that exist must do.
        if let Err(cause) = self.grow_to(&mut stock, needed)
            && stock.slabs.is_empty()
        {
            return Err(cause);
        }
        let made = stock.is_leased.len();
        let Some(number) = (first..made).chain(0..made).find(|number| !stock.is_leased[*number])
        else {
            return Ok(None);
        };
        stock.is_leased[number] = true;
        stock.leased += 1;
        let Share { size, per_slab, .. } = self.share;
        let slab = Arc::clone(&stock.slabs[number / per_slab]);
        Ok(Some(Block {
            number,
            offset: number % per_slab * size,
            size,
            slab,
            stock: Arc::clone(&self.stock),
        }))
    }

    /// Maps slabs until there are `count` blocks, or as many as there can be.
    fn grow_to(&self, stock: &mut Stock, count: usize) -> Result<()> {
        let share = &self.share;
        while stock.is_leased.len() < count.min(share.count) {
            let more = share.per_slab.min(share.count - stock.is_leased.len());
            let staging = Staging::unpinned(&self.gpu, more * share.size)?;
            stock.slabs.push(Arc::new(Slab { staging, was_refused: AtomicBool::new(false) }));
            stock.is_leased.extend(std::iter::repeat_n(false, more));
            share.held.fetch_add(more * share.size, Relaxed);
        }
        Ok(())
    }

    /// Maps and pins the first `count` blocks now, on up to `threads` threads.
    pub(super) fn prepare(&self, count: usize, threads: usize) -> Result<()> {
        let mut stock = self.stock.lock();
        self.grow_to(&mut stock, count)?;
        let slabs = stock.slabs.clone();
        // Workers need this lock, so it is never held across a driver call.
        drop(stock);
        slabs.iter().try_for_each(|slab| slab.staging.pin(threads))
    }
}

/// A lease of one block, which ends when it is dropped. By then the device has finished with it.
#[derive(Debug)]
pub(crate) struct Block {
    pub(super) number: usize,
    offset: usize,
    size: usize,
    slab: Arc<Slab>,
    stock: Arc<Mutex<Stock>>,
}

impl Block {
    #[inline]
    pub(crate) fn bytes(&self) -> Writable<'_> {
        self.slab.staging.region().shared_bytes().slice(self.offset..self.offset + self.size)
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// The memory of the block's whole slab.
    #[inline]
    pub(crate) fn slab(&self) -> &Staging {
        &self.slab.staging
    }

    /// Where the block starts in its slab.
    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    /// The word at `offset` in the block, which is pinned.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> Word<'_> {
        assert!(offset < self.size, "a word is out of bounds");
        self.slab.staging.word(self.offset + offset)
    }

    /// Pins the slab, unless the driver has refused that before. A copy works either way, but is
    /// slower from memory that is not pinned.
    #[inline]
    pub(crate) fn pin_if_possible(&self) {
        if !self.slab.was_refused.load(Relaxed) && self.slab.staging.pin(1).is_err() {
            self.slab.was_refused.store(true, Relaxed);
        }
    }

    /// Whether one copy can cover this block and then `next`.
    pub(crate) fn is_followed_by(&self, next: &Self) -> bool {
        self.number + 1 == next.number && Arc::ptr_eq(&self.slab, &next.slab)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut stock = self.stock.lock();
        stock.is_leased[self.number] = false;
        stock.leased -= 1;
    }
}

#[cfg(test)]
#[test]
fn leases_never_overlap_and_stay_within_their_share() {
    use crate::device::host::{Host, Limits};

    let gpu = Gpu::new(Arc::new(Host::new(Limits::NONE)));
    let share = Share { size: 4096, count: 5, per_slab: 2, held: Arc::default() };
    let blocks = Blocks::new(&gpu, &share);
    let mut leases: Vec<_> = std::iter::from_fn(|| blocks.lease().unwrap()).collect();
    assert_eq!(share.held.load(Relaxed), 5 * 4096);

    let mut starts: Vec<_> = leases.iter().map(|block| block.bytes().address().0).collect();
    starts.sort_unstable();
    assert_eq!(starts.len(), 5);
    assert!(starts.array_windows().all(|[first, second]| first + 4096 <= *second));
    assert!(leases[0].is_followed_by(&leases[1]) && !leases[1].is_followed_by(&leases[2]));

    drop(leases.remove(3));
    assert_eq!(blocks.lease().unwrap().map(|block| block.number), Some(3));
}
