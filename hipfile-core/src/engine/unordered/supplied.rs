//! A job whose bytes are [supplied](crate::store::supply), and moved in the order that they arrive.
//!
//! The supplier's thread copies them once: to their host buffer, or to the [shared
//! slot](super::shared_slot). Only bytes that find no slot, or have low priority, wait in their piece for a
//! worker. So thousands of requests can wait for the network at once, and keep no local one in line.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::time::Instant;

use parking_lot::Mutex;

use super::job::UnorderedJob;
use super::shared_slot::{Staged, ship};
use crate::base::{HostBytes, Priority};
use crate::order::Precedence;
use crate::plan::Extent;
use crate::pool::{Block, Job, Offer, Workers};
use crate::store::supply::{Consumer, Delivery, PieceOrder, Supplier, Wanted};

/// Bytes that were left for a worker.
struct Left {
    extent: Extent,
    /// Where they are in their piece's delivery.
    position: usize,
}

/// A piece that has such bytes.
struct Arrival {
    piece: usize,
    left: Vec<Left>,
    delivery: Delivery,
}

pub(super) struct SuppliedJob {
    job: Arc<UnorderedJob>,
    workers: Arc<Workers>,
    piece_bytes: usize,
    /// Of the pieces that have not been delivered.
    left: Mutex<HashMap<usize, Vec<Left>>>,
    undelivered: AtomicUsize,
    /// The job is queued exactly while there are any.
    arrivals: Mutex<VecDeque<Arrival>>,
}

impl SuppliedJob {
    /// The job has only remote stores, and has been cut into pieces of up to `piece_bytes`.
    pub(super) fn start(
        job: Arc<UnorderedJob>,
        piece_bytes: usize,
        workers: &Arc<Workers>,
        supplier: &'static dyn Supplier,
    ) {
        let consumer = Arc::new(Self {
            job: Arc::clone(&job),
            workers: Arc::clone(workers),
            piece_bytes,
            left: Mutex::default(),
            undelivered: job.plan.piece_count().into(),
            arrivals: Mutex::default(),
        });
        job.work().start_supply(supplier, &job.plan, PieceOrder::AnyOrder, job.request(), consumer);
    }

    fn count(&self, bytes: usize, since: Instant) {
        let job = &self.job;
        job.unordered.common.backends.count_moved(job.backend, job.work(), bytes, since.elapsed());
    }

    fn copy_to_host(&self, extent: &Extent, bytes: &[u8]) {
        let buffer = self.job.work().request.buffer_of(extent.entry);
        if let HostBytes::Destination(place) =
            buffer.host_bytes(extent.address..extent.address + bytes.len())
        {
            place.copy_from_slice(bytes);
        }
    }

    /// Moves an extent's bytes on this thread, unless they must wait.
    fn pass_on(&self, extent: Extent, bytes: &[u8]) -> bool {
        let job = &self.job;
        // Low priority waits until a worker has nothing better to do.
        if job.work_priority() == Priority::Low {
            return false;
        }
        if job.needs_staging {
            return job.unordered.shared_slots.stage(job, extent, bytes);
        }
        self.copy_to_host(&extent, bytes);
        true
    }

    /// Moves what was left of these pieces. In a slot, they lie side by side.
    fn run(&self, arrivals: Vec<Arrival>, slot: Option<Block>) {
        let (job, began_at) = (&self.job, Instant::now());
        let mut contents = Vec::new();
        let mut moved = 0;
        for (place, Arrival { left, delivery, .. }) in arrivals.iter().enumerate() {
            for &Left { extent, position } in left {
                let len = job.work().wanted(&extent);
                let Some(bytes) = (*delivery.bytes).as_ref().get(position..position + len) else {
                    // The piece has failed, for want of memory to keep its bytes in.
                    continue;
                };
                moved += len;
                let Some(slot) = &slot else {
                    self.copy_to_host(&extent, bytes);
                    continue;
                };
                let start = place * self.piece_bytes + extent.staged_at as usize;
                slot.bytes().slice(start..start + len).copy_from_slice(bytes);
                contents.push(Staged::new(job, extent, start));
            }
        }
        self.count(moved, began_at);
        job.end_pieces(arrivals.len());
        if let Some(slot) = slot {
            ship(&job.unordered.common.pump, job.work_priority(), slot, contents);
        }
    }

    /// Ends pieces of a request that has been stopped.
    fn fail(&self, pieces: impl IntoIterator<Item = usize>) {
        pieces.into_iter().for_each(|piece| self.job.fail_unstarted(piece..piece + 1));
    }

    fn queue(self: &Arc<Self>, arrival: Arrival) {
        let mut arrivals = self.arrivals.lock();
        arrivals.push_back(arrival);
        let is_first = arrivals.len() == 1;
        drop(arrivals);
        if is_first {
            self.workers.submit(Arc::clone(self) as _);
        }
    }
}

impl Consumer for SuppliedJob {
    fn priority(&self) -> Priority {
        self.job.work_priority()
    }

    fn take(&self, range: &Wanted, offset: u64, bytes: &[u8]) -> bool {
        let (work, began_at) = (self.job.work(), Instant::now());
        // Such a piece fails when it is delivered.
        if work.stopped().is_some() {
            return true;
        }
        let extents = &self.job.plan.piece(range.piece as usize)[range.first_extent as usize..];
        let mut left = Vec::new();
        let mut moved = 0;
        for whole in &extents[..range.extent_count as usize] {
            let start = whole.offset.max(offset);
            let end = (whole.offset + work.wanted(whole) as u64).min(offset + bytes.len() as u64);
            if start >= end {
                continue;
            }
            let extent = whole.part((start - whole.offset) as usize..(end - whole.offset) as usize);
            if self.pass_on(extent, &bytes[(start - offset) as usize..(end - offset) as usize]) {
                moved += extent.len as usize;
            } else {
                let position = range.position as usize + (start - range.offset) as usize;
                left.push(Left { extent, position });
            }
        }
        self.count(moved, began_at);
        if left.is_empty() {
            return true;
        }
        self.left.lock().entry(range.piece as usize).or_default().append(&mut left);
        false
    }

    fn deliver(self: Arc<Self>, piece: usize, delivery: Delivery) {
        let job = &self.job;
        for failure in &delivery.failures {
            let failed = job.plan.piece(piece).iter().filter(|it| it.store == failure.store);
            let cause = job.work().stopped().unwrap_or(&failure.cause);
            failed.for_each(|extent| job.work().fail(extent, 0, cause));
        }
        let left = self.left.lock().remove(&piece);
        match left {
            _ if job.work().stopped().is_some() => self.fail([piece]),
            Some(left) => self.queue(Arrival { piece, left, delivery }),
            None => job.end_pieces(1),
        }
        if self.undelivered.fetch_sub(1, AcqRel) == 1 && job.needs_staging {
            job.unordered.shared_slots.flush();
        }
    }
}

impl Job for SuppliedJob {
    fn request(&self) -> &Precedence {
        self.job.request()
    }

    fn abandon(&self) {
        let arrivals = mem::take(&mut *self.arrivals.lock());
        self.fail(arrivals.into_iter().map(|arrival| arrival.piece));
    }

    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let job = &self.job;
        let slot = if job.needs_staging { job.lease_slot(Some(worker)) } else { None };
        let mut arrivals = self.arrivals.lock();
        if job.work().stopped().is_some() {
            let rest = mem::take(&mut *arrivals);
            drop(arrivals);
            return Offer::Last(Box::new(move || {
                drop(slot);
                self.fail(rest.into_iter().map(|arrival| arrival.piece));
            }));
        }
        if job.needs_staging && slot.is_none() {
            return Offer::Later;
        }
        // Pieces wait when the slots come back too slowly, so each slot then takes all that it can.
        let fitting = slot.as_ref().map_or(1, |slot| slot.size() / self.piece_bytes);
        let count = fitting.min(arrivals.len());
        let taken = arrivals.drain(..count).collect();
        let is_last = arrivals.is_empty();
        drop(arrivals);
        let task = Box::new(move || self.run(taken, slot));
        if is_last { Offer::Last(task) } else { Offer::Piece(task) }
    }
}
