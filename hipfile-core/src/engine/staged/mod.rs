//! The staged backend, for requests that hold no stream. Workers fill or drain slots, and the pump
//! queues a piece's copies only once they can run.
#![allow(unsafe_code)]

mod pump;
mod slots;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use self::pump::Load;
pub(super) use self::pump::Pump;
use self::slots::Slot;
pub(super) use self::slots::Slots;
use super::copier::Segments;
use super::piece::{self, Host};
use super::scheduler::{Job, Offer};
use super::transfer::{Countdown, Transfer};
use crate::base::error::{Direction, Result};
use crate::device::Way;
use crate::plan::pieces::Plan;
use crate::plan::request::Priority;

/// How many of a write's pieces are fetched ahead of the workers. Fetching is several times as
/// fast as any file takes bytes, so a few hide it and leave the other slots free.
const FETCH_AHEAD: usize = 6;

/// A write's pieces that have a slot and no worker yet.
#[derive(Default)]
struct Ahead {
    count: usize,
    fetched: VecDeque<(usize, Slot)>,
}

struct Staged {
    transfer: Arc<Transfer>,
    plan: Plan,
    pieces: Countdown,
    ahead: Mutex<Ahead>,
    /// The slot after the one taken last.
    next_slot: AtomicUsize,
}

/// Starts a part of `transfer`. The workers and the pump are running.
pub(super) fn start(transfer: &Arc<Transfer>, plan: Plan) {
    transfer.add_part();
    let pieces = Countdown::new(plan.piece_count());
    let job = Staged {
        transfer: Arc::clone(transfer),
        plan,
        pieces,
        ahead: Mutex::default(),
        next_slot: 0.into(),
    };
    transfer.engine().workers.submit(Arc::new(job), transfer.request.priority);
}

impl Staged {
    fn finish(&self, count: usize) {
        if self.pieces.finish(count) {
            self.transfer.end_part();
        }
    }

    /// The next piece and a slot for it. With no slot ever to be had, the request is stopped.
    fn take(&self, filler: Option<usize>) -> Option<(usize, Slot)> {
        self.pieces.next().filter(|_| self.transfer.stopped().is_none())?;
        let slot = self.transfer.engine().slots.take(
            self.transfer.request.priority,
            filler,
            self.next_slot.load(Relaxed),
        );
        let slot = slot.map_err(|cause| self.transfer.stop(cause)).ok().flatten()?;
        self.next_slot.store(slot.number + 1, Relaxed);
        Some((self.pieces.take_one(), slot))
    }

    /// Has the pump copy the bytes of a piece that still count, and then call `next`.
    fn copy(self: Arc<Self>, way: Way, index: usize, slot: Slot, next: fn(&Self, usize, Slot)) {
        let mut segments = Segments::default();
        for extent in self.plan.piece(index) {
            segments.push(
                &self.transfer.request,
                slot.offset,
                extent,
                self.transfer.wanted(extent),
            );
        }
        let transfer = Arc::clone(&self.transfer);
        let done = Box::new(move |slot, result: Result<()>| {
            if let Err(cause) = result {
                self.transfer.fail_all(self.plan.piece(index), &cause);
            }
            next(&self, index, slot);
        });
        let urgent = transfer.request.priority == Priority::High;
        transfer.engine().pump.copy(Load { way, urgent, slot, segments, done });
    }

    fn read(self: Arc<Self>, index: usize, slot: Slot) {
        // SAFETY: the slot is ours, and the plan was cut to its size.
        unsafe { piece::run(&self.transfer, self.plan.piece(index), Host::Staged(slot.address())) };
        self.copy(Way::ToDevice, index, slot, |job, _, slot| {
            drop(slot);
            job.finish(1);
        });
    }

    fn write(&self, index: usize, slot: Slot) {
        // SAFETY: as in `read`. Extents whose copy failed no longer count, and are not written.
        unsafe { piece::run(&self.transfer, self.plan.piece(index), Host::Staged(slot.address())) };
        drop(slot);
        self.finish(1);
    }
}

impl Job for Staged {
    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let mut ahead = self.ahead.lock();
        let job = Arc::clone(&self);
        if self.transfer.direction() == Direction::Read {
            if let Some((index, slot)) = self.take(Some(worker)) {
                return Offer::Piece(Box::new(move || job.read(index, slot)));
            }
        } else {
            let fetched = ahead.fetched.pop_front().inspect(|_| ahead.count -= 1);
            while ahead.count < FETCH_AHEAD
                && let Some((index, slot)) = self.take(None)
            {
                ahead.count += 1;
                Arc::clone(&self).copy(Way::ToHost, index, slot, |job, index, slot| {
                    job.ahead.lock().fetched.push_back((index, slot));
                });
            }
            if let Some((index, slot)) = fetched {
                return Offer::Piece(Box::new(move || job.write(index, slot)));
            }
        }
        match (self.pieces.next(), self.transfer.stopped().cloned()) {
            (Some(_), Some(cause)) => {
                let rest = self.pieces.take_rest();
                Offer::Piece(Box::new(move || {
                    job.transfer.fail_all(job.plan.pieces(rest.clone()), &cause);
                    job.finish(rest.len());
                }))
            }
            (None, _) if ahead.count == 0 => Offer::Exhausted,
            _ => Offer::Later,
        }
    }
}
