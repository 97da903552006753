//! One device's jobs, and which of them a free worker serves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::load::{Capacity, LoadByNeed, WorkerLoad};
use super::pace::{Need, Pace};
use crate::base::Priority;
use crate::base::numa::Node;
use crate::base::thread::Task;
use crate::order::{Precedence, Waiter};

/// How many jobs of one priority share the workers at once. Later ones wait in line, which keeps
/// choosing cheap however many there are. Jobs that hold a stream never wait in line.
const WINDOW: usize = 16;

/// A job's answer when a worker is free.
pub(crate) enum Offer {
    Piece(Task),
    /// The job's last piece. The scheduler lets go of the job.
    Last(Task),
    /// Nothing can start until the workers are woken again.
    Later,
}

/// One backend's part of a request, as the workers see it. It has at least one piece.
pub(crate) trait Job: Send + Sync {
    /// A piece for the worker with this number. Called with the scheduler locked, so it must not
    /// block, call the driver or end a request.
    fn offer(self: Arc<Self>, worker: usize) -> Offer;

    /// The request that it is a part of.
    fn request(&self) -> &Precedence;

    /// The sequence that it belongs to. The jobs of one get a single job's share of the workers, and
    /// the oldest goes first.
    fn sequence(&self) -> Option<u64> {
        None
    }

    /// Called when the job has been taken off the queue, because its request has been stopped.
    fn abandon(&self) {}
}

/// What the scheduler knows of a job that has workers. It only changes under the scheduler's lock.
#[derive(Debug, Default)]
pub(super) struct Progress {
    /// How many workers are busy with the job.
    pub(super) workers: AtomicUsize,
    pub(super) pace: Mutex<Pace>,
}

/// A piece, and what it counts against.
pub(super) struct Picked {
    pub(super) task: Task,
    pub(super) job: Arc<Progress>,
    pub(super) need: Need,
}

/// How many of a pool's workers one device may have.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Quota {
    /// How many its requests are cut for. Their threads start with the device.
    pub(super) usual: usize,
    /// The most at once.
    pub(super) most: usize,
}

/// Finds a job in a queue, and orders those that wait in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct JobKey {
    /// Its request's serial.
    request: u64,
    /// Tells it from the request's other jobs.
    number: u64,
}

/// The NUMA node that a device's workers keep to.
#[derive(Clone, Debug)]
pub(super) struct Home {
    pub(super) node: Arc<Node>,
    /// How many of its CPUs the process is allowed.
    pub(super) cpus: usize,
}

struct Active {
    key: JobKey,
    job: Arc<dyn Job>,
    progress: Arc<Progress>,
    sequence: Option<u64>,
    /// The workers that it has, with the rest of its sequence, as of the last pick.
    share: usize,
}

impl Active {
    fn new(key: JobKey, job: Arc<dyn Job>) -> Self {
        Self { key, sequence: job.sequence(), job, progress: Arc::default(), share: 0 }
    }

    fn workers(&self) -> usize {
        self.progress.workers.load(Relaxed)
    }
}

/// The jobs of one priority.
#[derive(Default)]
struct Class {
    active: Vec<Active>,
    waiting: BTreeMap<JobKey, Arc<dyn Job>>,
}

impl Class {
    fn add(&mut self, key: JobKey, job: Arc<dyn Job>) {
        if job.request().waiter == Waiter::Stream {
            self.active.push(Active::new(key, job));
        } else {
            self.waiting.insert(key, job);
            self.admit();
        }
    }

    fn admit(&mut self) {
        let sharing =
            self.active.iter().filter(|active| active.job.request().waiter != Waiter::Stream);
        for _ in sharing.count()..WINDOW {
            let Some((key, job)) = self.waiting.pop_first() else { break };
            self.active.push(Active::new(key, job));
        }
    }

    /// Puts those with the fewest workers first. The sort is stable, so equals keep their order, and
    /// that of a sequence's jobs never changes.
    fn rank(&mut self) {
        for index in 0..self.active.len() {
            let own = &self.active[index];
            let together = self.active.iter().filter(|other| other.sequence == own.sequence);
            self.active[index].share = match own.sequence {
                Some(_) => together.map(Active::workers).sum(),
                None => own.workers(),
            };
        }
        self.active.sort_by_key(|active| active.share);
    }

    /// Moves all the jobs of the request with this serial to `removed`.
    fn remove(&mut self, request: u64, removed: &mut Vec<Arc<dyn Job>>) {
        let keys = JobKey { request, number: 0 }..=JobKey { request, number: u64::MAX };
        removed.extend(self.waiting.extract_if(keys, |_, _| true).map(|(_, job)| job));
        let active = self.active.extract_if(.., |active| active.key.request == request);
        removed.extend(active.map(|active| active.job));
        self.admit();
    }
}

/// One device's jobs.
#[derive(Default)]
pub(super) struct Queue {
    pub(super) id: u64,
    pub(super) quota: Quota,
    pub(super) home: Option<Home>,
    pub(super) load: WorkerLoad,
    pub(super) load_by_need: LoadByNeed,
    /// The pace of all its jobs together. It is the estimate for a job that has not run a piece yet.
    pub(super) pace: Pace,
    classes: [Class; Priority::ALL.len()],
    jobs_added: u64,
}

impl Queue {
    pub(super) fn new(id: u64, quota: Quota, home: Option<Home>) -> Self {
        Self { id, quota, home, ..Self::default() }
    }

    /// Adds a job at its request's present priority.
    pub(super) fn add(&mut self, job: Arc<dyn Job>) {
        self.jobs_added += 1;
        let key = JobKey { request: job.request().serial, number: self.jobs_added };
        self.classes[job.request().priority() as usize].add(key, job);
    }

    /// Takes out all of a request's jobs.
    pub(super) fn remove(&mut self, request: &Precedence) -> Vec<Arc<dyn Job>> {
        let mut removed = Vec::new();
        self.classes.iter_mut().for_each(|class| class.remove(request.serial, &mut removed));
        removed
    }

    /// A piece from the job with the fewest workers that has one, and for whose need there is room.
    /// A job that has given its last piece goes to `retired`, to be dropped once the scheduler is
    /// unlocked.
    pub(super) fn pick(
        &mut self,
        priority: Priority,
        worker: usize,
        capacity: &mut Capacity<'_>,
        retired: &mut Vec<Arc<dyn Job>>,
    ) -> Option<Picked> {
        let cpus = self.home.as_ref().map_or(capacity.cpus, |home| home.cpus.min(capacity.cpus));
        let mut admits = |need| capacity.admits(need, priority, &self.load_by_need, cpus);
        let class = &mut self.classes[priority as usize];
        class.rank();
        for index in 0..class.active.len() {
            let Active { job, progress, .. } = &class.active[index];
            let known = progress.pace.lock().need(cpus);
            let need = match known {
                Some(need) => admits(need).then_some(need),
                // Other jobs may be for other files. So their pace is trusted for a few workers only,
                // and never keeps this job from a free CPU.
                None => {
                    let has_few_workers = progress.workers.load(Relaxed) < self.quota.usual;
                    let guess = self.pace.need(cpus).filter(|_| has_few_workers);
                    guess.into_iter().chain([Need::Cpu]).find(|need| admits(*need))
                }
            };
            let Some(need) = need else { continue };
            let progress = Arc::clone(progress);
            let task = match Arc::clone(job).offer(worker) {
                Offer::Later => continue,
                Offer::Piece(task) => task,
                Offer::Last(task) => {
                    retired.push(class.active.remove(index).job);
                    class.admit();
                    task
                }
            };
            progress.workers.fetch_add(1, Relaxed);
            self.load.begin(priority);
            self.load_by_need.of(need).begin(priority);
            return Some(Picked { task, job: progress, need });
        }
        None
    }
}
