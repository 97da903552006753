//! The slot that supplied bytes are copied to as they arrive, whichever job they are for.
//!
//! It goes to the pump when it is full, or when a job has had all of its bytes. So any number of requests
//! that wait for servers hold one slot between them, and urgent ones another.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::job::UnorderedJob;
use crate::base::Priority;
use crate::base::error::{Error, Result};
use crate::device::{Segments, Way};
use crate::engine::pump::{Load, Pump};
use crate::plan::{Extent, MAX_EXTENTS};
use crate::pool::Block;

/// Bytes lie in the slot in step with their destination, by a cache line. The copy kernel is fastest so.
const ALIGNMENT: usize = 64;

/// Bytes of a job that lie in a slot, from `extent.staged_at` on. They fail unless they reach the device.
pub(super) struct Staged {
    job: Arc<UnorderedJob>,
    extent: Extent,
    /// Of their copy, once that has ended.
    result: Option<Result<()>>,
}

impl Staged {
    pub(super) fn new(job: &Arc<UnorderedJob>, extent: Extent, staged_at: usize) -> Self {
        let extent = Extent { staged_at: staged_at as u32, ..extent };
        Self { job: Arc::clone(job), extent, result: None }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let abandoned = || Err(Error::Internal("a copy to the device was abandoned".into()));
        if let Err(cause) = self.result.take().unwrap_or_else(abandoned) {
            self.job.work().fail(&self.extent, 0, &cause);
        }
    }
}

/// Has the pump copy a slot's contents to the device. Their jobs last until it has.
pub(super) fn ship(pump: &Pump, priority: Priority, slot: Block, contents: Vec<Staged>) {
    let mut segments = Segments::with_capacity(contents.len());
    for Staged { job, extent, .. } in &contents {
        job.work().add_segment(&mut segments, slot.offset(), extent, job.work().wanted(extent));
    }
    let done = Box::new(move |slot, result: Result<()>| {
        drop(slot);
        contents.into_iter().for_each(|mut staged| staged.result = Some(result.clone()));
    });
    // Nobody knows when the next bytes will come.
    pump.copy(Load { way: Way::ToDevice, priority, slot, segments, is_followed: false, done });
}

/// It is shipped when it is dropped, which is after the last copy into it.
struct OpenSlot {
    /// It is only `None` during the drop.
    slot: Option<Block>,
    pump: Arc<Pump>,
    priority: Priority,
    contents: Mutex<Vec<Staged>>,
}

impl OpenSlot {
    fn slot(&self) -> &Block {
        self.slot.as_ref().expect("the slot has not been dropped")
    }

    /// Finds a place for an extent, if there is room.
    fn reserve(&self, job: &Arc<UnorderedJob>, extent: Extent) -> Option<usize> {
        let mut contents = self.contents.lock();
        let used =
            contents.last().map_or(0, |last| last.extent.staged_at + last.extent.len) as usize;
        let start = used + extent.address.wrapping_sub(used) % ALIGNMENT;
        if start + extent.len as usize > self.slot().size() || contents.len() == MAX_EXTENTS {
            return None;
        }
        contents.push(Staged::new(job, extent, start));
        Some(start)
    }
}

impl Drop for OpenSlot {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            ship(&self.pump, self.priority, slot, mem::take(self.contents.get_mut()));
        }
    }
}

/// The open slot of ordinary requests, and that of urgent ones.
#[derive(Default)]
pub(super) struct SharedSlots([Mutex<Option<Arc<OpenSlot>>>; 2]);

impl SharedSlots {
    /// Copies an extent's bytes to a slot, unless none is free.
    pub(super) fn stage(&self, job: &Arc<UnorderedJob>, extent: Extent, bytes: &[u8]) -> bool {
        let priority = job.work_priority();
        let mut current = self.0[usize::from(priority == Priority::High)].lock();
        let reserve = |open: &Arc<OpenSlot>| Some((open.reserve(job, extent)?, Arc::clone(open)));
        let mut place = current.as_ref().and_then(reserve);
        let mut full = None;
        if place.is_none() {
            let open = job.lease_slot(None).map(|slot| OpenSlot {
                slot: Some(slot),
                pump: Arc::clone(&job.unordered.common.pump),
                priority,
                contents: Mutex::default(),
            });
            full = mem::replace(&mut *current, open.map(Arc::new));
            place = current.as_ref().and_then(reserve);
        }
        drop(current);
        drop(full);
        let Some((start, open)) = place else { return false };
        open.slot().bytes().slice(start..start + bytes.len()).copy_from_slice(bytes);
        true
    }

    /// Ships what has been staged so far.
    pub(super) fn flush(&self) {
        for current in &self.0 {
            let open = current.lock().take();
            drop(open);
        }
    }
}

impl std::fmt::Debug for SharedSlots {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedSlots").finish_non_exhaustive()
    }
}
