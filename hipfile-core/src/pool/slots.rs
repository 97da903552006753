//! Which block a piece of a blocking or background request is staged in. Such a block is a slot.
//!
//! The choice depends on what is behind:
//!
//! - While the CPUs are, each worker keeps to two slots of its own. It fills those about a third
//!   faster than slots that pass from CPU to CPU.
//! - Once filled slots queue for the link, a piece gets the slot after its request's last, so that
//!   the pump can copy several at once.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::blocks::{BlockChoice, Stock};
use super::{Block, Blocks, Budget};
use crate::base::Priority;
use crate::base::error::Result;
use crate::device::Gpu;

/// The link is behind once this many more slots are leased than there are workers to fill them.
const BACKLOG: usize = 10;

/// One slot in this many is kept for urgent requests.
const RESERVED_SHARE: usize = 10;

#[derive(Debug)]
pub(crate) struct Slots {
    blocks: Blocks,
    workers: usize,
}

impl Slots {
    pub(crate) fn new(gpu: &Arc<Gpu>, budget: &Budget, workers: usize) -> Self {
        Self { blocks: Blocks::new(gpu, &budget.slots), workers }
    }

    /// The size of each slot.
    pub(crate) fn size(&self) -> usize {
        self.blocks.size()
    }

    /// A slot, or `None` until one comes back. Whoever drops it then wakes the workers.
    ///
    /// `filler` is the worker that will fill it, if one will. `cursor` belongs to the request, and is
    /// kept at the number after its last slot.
    pub(crate) fn lease(
        &self,
        priority: Priority,
        filler: Option<usize>,
        cursor: &AtomicUsize,
    ) -> Result<Option<Block>> {
        let count = self.blocks.count();
        let reserved = if priority == Priority::High { 0 } else { count / RESERVED_SHARE };
        let slot = self.blocks.lease_by(|stock| {
            let home = filler.and_then(|worker| self.home(worker, stock));
            let choice = home.map_or(BlockChoice::From(cursor.load(Relaxed)), BlockChoice::Exactly);
            (stock.leased() + reserved < count).then_some(choice)
        })?;
        Ok(slot.inspect(|slot| cursor.store(slot.number + 1, Relaxed)))
    }

    /// A free slot that is `worker`'s own or nobody's, unless the link is behind.
    fn home(&self, worker: usize, stock: &Stock) -> Option<usize> {
        if stock.leased() > self.workers + BACKLOG {
            return None;
        }
        // The process may have more workers than this device uses at once.
        let first = worker % self.workers;
        let count = self.blocks.count();
        let mut numbers = [first, self.workers + first].into_iter().chain(2 * self.workers..count);
        numbers.find(|number| *number < count && !stock.is_leased(*number))
    }

    /// Pins enough slots for a transfer of `len` bytes, whose pieces may be an eighth of a slot.
    pub(crate) fn prepare(&self, len: usize) -> Result<()> {
        self.blocks.prepare(len.div_ceil(self.size() / 8), self.workers)
    }
}

#[cfg(test)]
#[test]
fn a_worker_keeps_to_its_own_slots_until_the_link_is_behind() {
    use crate::device::host::{Host, Limits};

    let gpu = Gpu::new(Arc::new(Host::new(Limits::NONE)));
    let slots = Slots::new(&gpu, &Budget::new(super::DEFAULT_PINNED_LIMIT), 4);
    let cursor = AtomicUsize::new(0);
    let lease = |worker| slots.lease(Priority::Normal, Some(worker), &cursor).unwrap().unwrap();
    let leases: Vec<_> = (0..5 + BACKLOG).map(|_| lease(1)).collect();
    assert_eq!([0, 1, 2].map(|index| leases[index].number), [1, 5, 8]);

    let last = leases[leases.len() - 1].number;
    assert_eq!(lease(0).number, last + 1, "worker 0's own slot is free, but the link is behind");
    drop(leases);
    assert_eq!(lease(0).number, 0);
}
