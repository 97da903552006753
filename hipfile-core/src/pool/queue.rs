//! One device's jobs, and which of them a free worker serves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::Priority;
use crate::base::thread::Task;
use crate::order::{Standing, Waiter};

/// How many jobs of one priority share the workers at once. Later ones wait in line, which keeps
/// choosing cheap however many there are. Jobs that hold a stream never wait in line.
const WINDOW: usize = 16;

/// A job's answer when a worker is free.
pub(crate) enum Offer {
    Piece(Task),
    /// The job's last piece. The scheduler lets go of the job.
    Last(Task),
    /// Nothing can start until the workers are prodded again.
    Later,
}

/// One backend's part of a request, as the workers see it. It has at least one piece.
pub(crate) trait Job: Send + Sync {
    /// A piece for the worker with this number. Called with the scheduler locked, so it must not
    /// block, call the driver or end a request.
    fn offer(self: Arc<Self>, worker: usize) -> Offer;

    /// The request that it is a part of.
    fn request(&self) -> &Standing;

    /// Called when the job has been taken off the queue, because its request has been stopped.
    fn abandon(&self) {}
}

/// Whether a pool has served urgent requests lately.
///
/// A free worker is not enough for such a request: it, the pump and the caller each need a free
/// CPU, or they wait milliseconds for the kernel's scheduler. So other work then gets fewer workers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Traffic {
    Ordinary,
    Urgent,
}

/// How many of a limited number of workers are busy.
#[derive(Debug, Default)]
pub(super) struct Load {
    pub(super) limit: usize,
    pub(super) busy: usize,
    /// Those of them whose piece is not of high priority.
    ordinary: usize,
}

impl Load {
    /// Whether another piece of this priority may start.
    pub(super) fn has_room(&self, priority: Priority, traffic: Traffic) -> bool {
        let reserved = match (priority, traffic) {
            (Priority::High, _) => return self.busy < self.limit,
            (_, Traffic::Ordinary) => self.limit.div_ceil(8),
            (Priority::Normal, Traffic::Urgent) => self.limit.div_ceil(4),
            (Priority::Low, Traffic::Urgent) => self.limit.div_ceil(2),
        };
        // A lone worker cannot be kept for urgent requests.
        self.busy < self.limit && self.ordinary < (self.limit - reserved).max(1)
    }

    pub(super) fn begin(&mut self, priority: Priority) {
        self.busy += 1;
        self.ordinary += usize::from(priority != Priority::High);
    }

    pub(super) fn end(&mut self, priority: Priority) {
        self.busy -= 1;
        self.ordinary -= usize::from(priority != Priority::High);
    }
}

/// Counts a worker as busy with a job, until it is dropped under the scheduler's lock.
pub(super) struct OnJob(Arc<AtomicUsize>);

impl Drop for OnJob {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A piece, and the job that it counts against.
pub(super) struct Picked {
    pub(super) task: Task,
    pub(super) on_job: OnJob,
}

/// Finds a job in a queue, and orders those that wait in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket {
    /// Its request's serial.
    request: u64,
    /// Tells it from the request's other jobs.
    number: u64,
}

struct Active {
    ticket: Ticket,
    job: Arc<dyn Job>,
    workers: Arc<AtomicUsize>,
}

/// The jobs of one priority.
#[derive(Default)]
struct Class {
    active: Vec<Active>,
    waiting: BTreeMap<Ticket, Arc<dyn Job>>,
}

impl Class {
    fn add(&mut self, ticket: Ticket, job: Arc<dyn Job>) {
        if job.request().waiter == Waiter::Stream {
            self.active.push(Active { ticket, job, workers: Arc::default() });
        } else {
            self.waiting.insert(ticket, job);
            self.admit();
        }
    }

    fn admit(&mut self) {
        let sharing =
            self.active.iter().filter(|active| active.job.request().waiter != Waiter::Stream);
        for _ in sharing.count()..WINDOW {
            let Some((ticket, job)) = self.waiting.pop_first() else { break };
            self.active.push(Active { ticket, job, workers: Arc::default() });
        }
    }

    /// Moves all the jobs of the request with this serial to `removed`.
    fn remove(&mut self, request: u64, removed: &mut Vec<Arc<dyn Job>>) {
        let tickets = Ticket { request, number: 0 }..=Ticket { request, number: u64::MAX };
        removed.extend(self.waiting.extract_if(tickets, |_, _| true).map(|(_, job)| job));
        let active = self.active.extract_if(.., |active| active.ticket.request == request);
        removed.extend(active.map(|active| active.job));
        self.admit();
    }
}

/// One device's jobs.
pub(super) struct Queue {
    pub(super) id: u64,
    /// Its limit is the device's cap.
    pub(super) load: Load,
    classes: [Class; Priority::ALL.len()],
    jobs_added: u64,
}

impl Queue {
    pub(super) fn new(id: u64, cap: usize) -> Self {
        let load = Load { limit: cap, ..Load::default() };
        Self { id, load, classes: Default::default(), jobs_added: 0 }
    }

    /// Adds a job at its request's present priority.
    pub(super) fn add(&mut self, job: Arc<dyn Job>) {
        self.jobs_added += 1;
        let ticket = Ticket { request: job.request().serial, number: self.jobs_added };
        self.classes[job.request().priority() as usize].add(ticket, job);
    }

    /// Takes out all of a request's jobs.
    pub(super) fn remove(&mut self, request: &Standing) -> Vec<Arc<dyn Job>> {
        let mut removed = Vec::new();
        self.classes.iter_mut().for_each(|class| class.remove(request.serial, &mut removed));
        removed
    }

    /// A piece from the job with the fewest workers that has one. A job that has given its last
    /// piece goes to `retired`, to be dropped once the scheduler is unlocked.
    pub(super) fn pick(
        &mut self,
        priority: Priority,
        worker: usize,
        retired: &mut Vec<Arc<dyn Job>>,
    ) -> Option<Picked> {
        let class = &mut self.classes[priority as usize];
        // Counts only change under the lock, and the sort is stable, so equals go oldest first.
        class.active.sort_by_key(|active| active.workers.load(Relaxed));
        for index in 0..class.active.len() {
            let Active { job, workers, .. } = &class.active[index];
            let workers = Arc::clone(workers);
            let task = match Arc::clone(job).offer(worker) {
                Offer::Later => continue,
                Offer::Piece(task) => task,
                Offer::Last(task) => {
                    retired.push(class.active.remove(index).job);
                    class.admit();
                    task
                }
            };
            workers.fetch_add(1, Relaxed);
            self.load.begin(priority);
            return Some(Picked { task, on_job: OnJob(workers) });
        }
        None
    }
}

#[test]
fn other_work_leaves_more_workers_free_while_urgent_requests_come() {
    let most = |limit, priority, traffic| {
        let mut load = Load { limit, ..Load::default() };
        while load.has_room(priority, traffic) {
            load.begin(priority);
        }
        load.busy
    };
    assert_eq!(Priority::ALL.map(|priority| most(16, priority, Traffic::Ordinary)), [16, 14, 14]);
    assert_eq!(Priority::ALL.map(|priority| most(16, priority, Traffic::Urgent)), [16, 12, 8]);
    assert_eq!(Priority::ALL.map(|priority| most(1, priority, Traffic::Urgent)), [1; 3]);
}
