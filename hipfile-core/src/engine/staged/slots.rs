//! The slots of blocking and background requests.
//!
//! Slots lie side by side in slabs. Which one a piece gets depends on what is behind:
//!
//! - While the CPUs are, each worker keeps to two slots of its own. It fills those about a third
//!   faster than slots that pass from CPU to CPU.
//! - Once filled slots queue for the link, a piece gets the slot after its request's last, so that
//!   the pump can copy several at once.
//!
//! A new slab is only mapped. Its first `pread`s fault it in, on as many threads as there are
//! workers, and the pump pins it afterwards.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::base::error::Result;
use crate::base::region::Region;
use crate::device::gpu::{Gpu, Staging};
use crate::engine::budget::Budget;
use crate::plan::request::Priority;

/// A copy of eight slots comes within 2 % of the link's rate, where one of a single slot loses 10 %.
const SLAB_SLOTS: usize = 8;

/// The link is behind once this many more slots are taken than there are workers to fill them.
const BACKLOG: usize = 10;

#[derive(Debug)]
struct Slab {
    address: usize,
    /// Workers need only the address, so this lock may be held across a driver call.
    staging: Mutex<Staging>,
}

#[derive(Debug, Default)]
struct Pool {
    slabs: Vec<Arc<Slab>>,
    /// One for each slot of those slabs.
    free: Vec<bool>,
    taken: usize,
}

#[derive(Debug)]
pub(in crate::engine) struct Slots {
    gpu: Arc<Gpu>,
    budget: Budget,
    workers: usize,
    pool: Arc<Mutex<Pool>>,
}

/// Goes back to the pool when dropped. Whoever drops it then prods the scheduler.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) number: usize,
    /// Where it starts in its slab.
    pub(super) offset: usize,
    slab: Arc<Slab>,
    pool: Arc<Mutex<Pool>>,
}

impl Pool {
    /// A free slot, made or not, that is `worker`'s own or nobody's, unless the link is behind.
    fn home(&self, worker: usize, workers: usize, count: usize) -> Option<usize> {
        if self.taken > workers + BACKLOG {
            return None;
        }
        let mut numbers = [worker, workers + worker].into_iter().chain(2 * workers..count);
        numbers.find(|number| *number < count && self.free.get(*number) != Some(&false))
    }
}

impl Slots {
    pub(in crate::engine) fn new(gpu: &Arc<Gpu>, budget: &Budget, workers: usize) -> Self {
        Self { gpu: Arc::clone(gpu), budget: budget.clone(), workers, pool: Arc::default() }
    }

    fn grow(&self, pool: &mut Pool) -> Result<()> {
        let share = self.budget.slots;
        let count = SLAB_SLOTS.min(share.count - pool.free.len());
        let staging = Staging::unpinned(&self.gpu, Region::new(count * share.size)?);
        pool.slabs
            .push(Arc::new(Slab { address: staging.address(), staging: Mutex::new(staging) }));
        pool.free.extend((0..count).map(|_| true));
        self.budget.spend(count * share.size);
        Ok(())
    }

    /// A slot, or `None` until one comes back. It is an error if none ever will. `filler` is the
    /// worker that will fill it, if one will, and `next` is the slot after the request's last.
    pub(super) fn take(
        &self,
        priority: Priority,
        filler: Option<usize>,
        next: usize,
    ) -> Result<Option<Slot>> {
        let (mut pool, share) = (self.pool.lock(), self.budget.slots);
        let reserved = if priority == Priority::High { 0 } else { share.count / 10 };
        if pool.taken + reserved >= share.count {
            return Ok(None);
        }
        let home = filler.and_then(|worker| pool.home(worker, self.workers, share.count));
        // With no home, any slot will do, and one is free if there are more than are taken.
        while pool.free.len() <= home.unwrap_or(pool.taken) {
            match self.grow(&mut pool) {
                Ok(()) => {}
                Err(cause) if pool.free.is_empty() => return Err(cause),
                Err(_) => break,
            }
        }
        let mut numbers = (home.unwrap_or(next)..pool.free.len()).chain(0..pool.free.len());
        Ok(numbers.find(|number| pool.free[*number]).map(|number| {
            pool.free[number] = false;
            pool.taken += 1;
            let slab = Arc::clone(&pool.slabs[number / SLAB_SLOTS]);
            Slot {
                number,
                offset: number % SLAB_SLOTS * share.size,
                slab,
                pool: Arc::clone(&self.pool),
            }
        }))
    }

    /// Pins enough slots for a transfer of `len` bytes.
    pub(in crate::engine) fn prepare(&self, len: usize) -> Result<()> {
        let (mut pool, share) = (self.pool.lock(), self.budget.slots);
        while pool.free.len() < share.count.min(len.div_ceil(share.size / 8)) {
            self.grow(&mut pool)?;
        }
        let slabs = pool.slabs.clone();
        drop(pool);
        slabs.iter().try_for_each(|slab| slab.staging.lock().pin())
    }
}

impl Slot {
    /// The memory of the slot's whole slab.
    pub(super) fn slab(&self) -> MutexGuard<'_, Staging> {
        self.slab.staging.lock()
    }

    pub(super) fn address(&self) -> usize {
        self.slab.address + self.offset
    }

    pub(super) fn is_followed_by(&self, next: &Self) -> bool {
        self.number + 1 == next.number && Arc::ptr_eq(&self.slab, &next.slab)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut pool = self.pool.lock();
        pool.free[self.number] = true;
        pool.taken -= 1;
    }
}

#[cfg(test)]
#[test]
fn a_worker_keeps_to_its_own_slots_until_the_link_is_behind() {
    let home = |taken: &[usize], count| {
        let free = (0..24).map(|number| !taken.contains(&number)).collect();
        Pool { slabs: Vec::new(), free, taken: taken.len() }.home(1, 4, count)
    };
    assert_eq!(home(&[], 16), Some(1));
    assert_eq!(home(&[1], 16), Some(5));
    assert_eq!(home(&[1, 5], 16), Some(8));
    assert_eq!(home(&[1], 4), None);
    assert_eq!(home(&Vec::from_iter(2..3 + 4 + BACKLOG), 24), None);
}
