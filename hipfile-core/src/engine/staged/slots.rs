//! The slots of blocking and background requests.
//!
//! A new slot is only mapped. Its first `pread` faults it in, on as many threads as there are
//! workers, and the pump pins it afterwards, so a first call spends no time apart on start-up.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::budget::Budget;
use crate::error::Result;
use crate::gpu::{Gpu, Staging};
use crate::request::Priority;
use crate::util::region::Region;

#[derive(Debug, Default)]
struct Pool {
    /// The most recently used is last, and goes first.
    free: Vec<Staging>,
    made: usize,
}

#[derive(Debug)]
pub(in crate::engine) struct Slots {
    gpu: Arc<Gpu>,
    budget: Budget,
    pool: Arc<Mutex<Pool>>,
}

/// Goes back to the pool when dropped. Whoever drops it then prods the scheduler.
#[derive(Debug)]
pub(super) struct Slot {
    staging: Option<Staging>,
    pool: Arc<Mutex<Pool>>,
}

impl Slots {
    pub(in crate::engine) fn new(gpu: &Arc<Gpu>, budget: &Budget) -> Self {
        Self { gpu: Arc::clone(gpu), budget: budget.clone(), pool: Arc::default() }
    }

    /// A slot, or `None` until one comes back. It is an error if none ever will.
    pub(super) fn take(&self, priority: Priority) -> Result<Option<Slot>> {
        let (mut pool, share) = (self.pool.lock(), self.budget.slots);
        let reserved = if priority == Priority::High { 0 } else { share.count / 8 };
        if pool.made - pool.free.len() + reserved >= share.count {
            return Ok(None);
        }
        if pool.free.is_empty() {
            match Region::new(share.size) {
                Ok(region) => pool.free.push(Staging::unpinned(&self.gpu, region)),
                Err(cause) if pool.made == 0 => return Err(cause),
                Err(_) => return Ok(None),
            }
            pool.made += 1;
            self.budget.spend(share.size);
        }
        Ok(Some(Slot { staging: pool.free.pop(), pool: Arc::clone(&self.pool) }))
    }

    /// Pins enough slots for a transfer of `len` bytes.
    pub(in crate::engine) fn prepare(&self, len: usize) -> Result<()> {
        let share = self.budget.slots;
        let wanted = share.count.min(len.div_ceil(share.size / 8));
        while self.pool.lock().made < wanted {
            let staging = Staging::pinned(&self.gpu, share.size, 1)?;
            let mut pool = self.pool.lock();
            if pool.made < share.count {
                pool.free.push(staging);
                pool.made += 1;
                self.budget.spend(share.size);
            }
        }
        Ok(())
    }
}

impl Slot {
    pub(super) fn staging(&mut self) -> &mut Staging {
        self.staging.as_mut().expect("only drop empties a slot")
    }

    pub(super) fn address(&self) -> usize {
        self.staging.as_ref().expect("only drop empties a slot").address()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.lock().free.extend(self.staging.take());
    }
}
