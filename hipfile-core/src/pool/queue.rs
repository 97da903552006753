//! One device's jobs, and which of them a free worker serves.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::Priority;
use crate::base::thread::Task;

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

    /// Whether a stream is waiting for this job.
    fn holds_stream(&self) -> bool {
        false
    }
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
    /// One worker in eight is kept for urgent requests. A lone worker cannot be.
    pub(super) fn has_room(&self, priority: Priority) -> bool {
        let reserved = self.limit.div_ceil(8).min(self.limit.saturating_sub(1));
        self.busy < self.limit
            && (priority == Priority::High || self.ordinary + reserved < self.limit)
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

struct Active {
    job: Arc<dyn Job>,
    workers: Arc<AtomicUsize>,
}

/// The jobs of one priority.
#[derive(Default)]
struct Class {
    active: Vec<Active>,
    waiting: VecDeque<Arc<dyn Job>>,
}

impl Class {
    fn admit(&mut self) {
        let sharing = self.active.iter().filter(|active| !active.job.holds_stream()).count();
        let admitted = self.waiting.drain(..WINDOW.saturating_sub(sharing).min(self.waiting.len()));
        self.active.extend(admitted.map(|job| Active { job, workers: Arc::default() }));
    }
}

/// One device's jobs.
pub(super) struct Queue {
    pub(super) id: u64,
    /// Its limit is the device's cap.
    pub(super) load: Load,
    classes: [Class; Priority::ALL.len()],
}

impl Queue {
    pub(super) fn new(id: u64, cap: usize) -> Self {
        Self { id, load: Load { limit: cap, ..Load::default() }, classes: Default::default() }
    }

    pub(super) fn add(&mut self, job: Arc<dyn Job>, priority: Priority) {
        let class = &mut self.classes[priority as usize];
        if job.holds_stream() {
            class.active.push(Active { job, workers: Arc::default() });
        } else {
            class.waiting.push_back(job);
            class.admit();
        }
    }

    /// A piece from the job with the fewest workers that has one. A job that has given its last
    /// piece goes to `retired`, to be dropped once the scheduler is unlocked.
    pub(super) fn pick(
        &mut self,
        priority: Priority,
        worker: usize,
        retired: &mut Vec<Arc<dyn Job>>,
    ) -> Option<Picked> {
        if !self.load.has_room(priority) {
            return None;
        }
        let class = &mut self.classes[priority as usize];
        // Counts only change under the lock, and the sort is stable, so equals go oldest first.
        class.active.sort_by_key(|active| active.workers.load(Relaxed));
        for index in 0..class.active.len() {
            let Active { job, workers } = &class.active[index];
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
