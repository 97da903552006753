//! A job whose pieces are [supplied](crate::store::supply), and run in the order that they arrive.
//!
//! A piece that finds a free slot is copied there at once. The job is in the workers' queue only
//! while it has other pieces to run. So thousands of requests can wait
//! for the network at once, and keep no local one waiting in line.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::job::UnorderedJob;
use crate::base::Priority;
use crate::base::error::Result;
use crate::device::{Segments, Way};
use crate::engine::pump::Load;
use crate::order::Precedence;
use crate::pool::{Block, Job, Offer, Workers};
use crate::store::supply::{Consumer, Delivery, PieceOrder, Supplier};

struct Arrival {
    piece: usize,
    delivery: Delivery,
}

pub(super) struct SuppliedJob {
    job: Arc<UnorderedJob>,
    workers: Arc<Workers>,
    piece_bytes: usize,
    /// Whether each piece is only a copy to a slot, which is brief enough for the supplier's thread.
    only_copies: bool,
    /// The job is queued exactly while there are any.
    arrivals: Mutex<VecDeque<Arrival>>,
}

impl SuppliedJob {
    /// The job has been cut into pieces of up to `piece_bytes`.
    pub(super) fn start(
        job: UnorderedJob,
        piece_bytes: usize,
        workers: &Arc<Workers>,
        supplier: &'static dyn Supplier,
    ) {
        let job = Arc::new(job);
        let consumer = Arc::new(Self {
            job: Arc::clone(&job),
            workers: Arc::clone(workers),
            piece_bytes,
            only_copies: job.needs_staging && job.work().request.has_only_remote_stores(),
            arrivals: Mutex::default(),
        });
        job.work().start_supply(supplier, &job.plan, PieceOrder::AnyOrder, job.request(), consumer);
    }

    /// Runs pieces that need no slot.
    fn run_in_place(&self, arrivals: Vec<Arrival>) {
        for Arrival { piece, delivery } in arrivals {
            self.job.run_with(piece, None, Some(&delivery));
            self.job.end_pieces(1);
        }
    }

    /// Lays pieces side by side in a slot, and has the pump copy them to the device.
    fn run_staged(&self, arrivals: Vec<Arrival>, slot: Block) {
        let job = Arc::clone(&self.job);
        let pieces: Vec<_> = arrivals.iter().map(|arrival| arrival.piece).collect();
        let mut segments = Segments::default();
        for (place, Arrival { piece, delivery }) in arrivals.into_iter().enumerate() {
            let start = place * self.piece_bytes;
            job.run_with(
                piece,
                Some(slot.bytes().slice(start..start + self.piece_bytes)),
                Some(&delivery),
            );
            for extent in job.plan.piece(piece) {
                let work = job.work();
                work.add_segment(&mut segments, slot.offset() + start, extent, work.wanted(extent));
            }
        }
        let priority = job.work_priority();
        let pump = Arc::clone(&job.unordered.common.pump);
        let done = Box::new(move |slot, result: Result<()>| {
            drop(slot);
            if let Err(cause) = result {
                pieces.iter().for_each(|piece| job.work().fail_all(job.plan.piece(*piece), &cause));
            }
            job.end_pieces(pieces.len());
        });
        // Nobody knows when the next piece will come.
        pump.copy(Load { way: Way::ToDevice, priority, slot, segments, is_followed: false, done });
    }

    /// Ends pieces of a request that has been stopped.
    fn fail(&self, arrivals: impl IntoIterator<Item = Arrival>) {
        for Arrival { piece, .. } in arrivals {
            self.job.fail_unstarted(piece..piece + 1);
        }
    }
}

impl Consumer for SuppliedJob {
    fn priority(&self) -> Priority {
        self.job.work_priority()
    }

    fn deliver(self: Arc<Self>, piece: usize, delivery: Delivery) {
        let arrival = Arrival { piece, delivery };
        if self.job.work().stopped().is_some() {
            return self.fail([arrival]);
        }
        // The bytes are still in this CPU's cache. Low priority waits until a worker has nothing better.
        if self.only_copies
            && self.priority() != Priority::Low
            && self.arrivals.lock().is_empty()
            && let Some(slot) = self.job.lease_slot(Some(rustix::thread::sched_getcpu()))
        {
            return self.run_staged(vec![arrival], slot);
        }
        let mut arrivals = self.arrivals.lock();
        arrivals.push_back(arrival);
        let is_first = arrivals.len() == 1;
        drop(arrivals);
        if is_first {
            self.workers.submit(Arc::clone(&self) as _);
        }
    }
}

impl Job for SuppliedJob {
    fn request(&self) -> &Precedence {
        self.job.request()
    }

    fn abandon(&self) {
        let arrivals = mem::take(&mut *self.arrivals.lock());
        self.fail(arrivals);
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
                self.fail(rest);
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
        let task = Box::new(move || match slot {
            Some(slot) => self.run_staged(taken, slot),
            None => self.run_in_place(taken),
        });
        if is_last { Offer::Last(task) } else { Offer::Piece(task) }
    }
}
