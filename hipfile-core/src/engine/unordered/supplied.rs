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
use crate::order::Standing;
use crate::pool::{Job, Offer, Workers};
use crate::store::supply::{Customer, Delivery, Supplier, Uptake};

struct Arrival {
    piece: usize,
    delivery: Delivery,
}

pub(super) struct SuppliedJob {
    job: Arc<UnorderedJob>,
    workers: Arc<Workers>,
    /// Whether each piece is only a copy to a slot, which is brief enough for the supplier's thread.
    only_copies: bool,
    /// The job is queued exactly while there are any.
    arrivals: Mutex<VecDeque<Arrival>>,
}

impl SuppliedJob {
    pub(super) fn start(
        job: UnorderedJob,
        workers: &Arc<Workers>,
        supplier: &'static dyn Supplier,
    ) {
        // No piece waits in its backlog, so the pump expects none to follow another at once.
        let job = Arc::new(job.without_backlog());
        let customer = Arc::new(Self {
            job: Arc::clone(&job),
            workers: Arc::clone(workers),
            only_copies: job.needs_staging && job.work().request.has_only_remote_stores(),
            arrivals: Mutex::default(),
        });
        job.work().start_supply(supplier, &job.plan, Uptake::AnyOrder, job.request(), customer);
    }

    /// Ends pieces of a request that has been stopped.
    fn fail(&self, arrivals: impl IntoIterator<Item = Arrival>) {
        for Arrival { piece, .. } in arrivals {
            self.job.fail_unstarted(piece..piece + 1);
        }
    }
}

impl Customer for SuppliedJob {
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
            && let Some(slot) = self.job.lease_slot(Some(rustix::thread::sched_getcpu()))
        {
            return Arc::clone(&self.job).run_delivered(piece, Some(slot), arrival.delivery);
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
    fn request(&self) -> &Standing {
        self.job.request()
    }

    fn abandon(&self) {
        let arrivals = mem::take(&mut *self.arrivals.lock());
        self.fail(arrivals);
    }

    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let job = Arc::clone(&self.job);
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
        let Arrival { piece, delivery } = arrivals.pop_front().expect("a queued job has a piece");
        let task = Box::new(move || job.run_delivered(piece, slot, delivery));
        if arrivals.is_empty() { Offer::Last(task) } else { Offer::Piece(task) }
    }
}
