//! A pool's state, all under one lock: its devices' queues, its workers, and who runs what.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::Pid;

use super::depth::{Depth, FIRST_DEPTH, MOST_DEPTH};
use super::load::{Capacity, LoadByNeed, Traffic, WorkerLoad};
use super::pace::{Need, Timing};
use super::queue::{Job, Picked, Progress, Queue, Quota};
use crate::base::Priority;
use crate::base::numa::Node;
use crate::base::thread::{self, Task};

/// How long after an urgent piece a pool still expects more.
const URGENT_MEMORY: Duration = Duration::from_secs(1);

/// What decides how many of a pool's pieces run at once, besides its devices' caps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Sizing {
    #[default]
    Fixed,
    /// What they need, in a process with this many CPUs.
    ByNeed { cpus: usize },
}

/// What a worker is sent.
pub(super) struct Assignment {
    pub(super) task: Task,
    /// Where to run it.
    pub(super) node: Option<Arc<Node>>,
}

/// A piece that a worker has been given.
struct Running {
    job: Arc<Progress>,
    queue: u64,
    priority: Priority,
    need: Need,
    since: Instant,
    /// How many pieces were waiting for storage when it began.
    ahead: usize,
}

#[derive(Default)]
struct Worker {
    /// It is known once the thread has started.
    thread: Option<Pid>,
    running: Option<Running>,
}

/// A worker with nothing to do. Dropping this ends its thread.
struct Idle {
    number: usize,
    inbox: Sender<Assignment>,
}

/// A piece that counts as keeping a CPU busy, and has taken long for that.
#[derive(Clone, Copy)]
pub(super) struct Overdue {
    pub(super) thread: Pid,
    worker: usize,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Roster {
    pub(super) name: &'static str,
    pub(super) sizing: Sizing,
    /// One for each device that has started its workers.
    queues: Vec<Queue>,
    /// The devices' quotas together.
    quota: Quota,
    /// One for each thread, by its number.
    workers: Vec<Worker>,
    /// The last goes first.
    idle: Vec<Idle>,
    load: WorkerLoad,
    load_by_need: LoadByNeed,
    depth: Depth,
    /// When an urgent piece last started, if that was lately.
    last_urgent: Option<Instant>,
    /// Whether the last search for a piece found none, and passed over a job for want of a CPU.
    pub(super) lacks_a_cpu: bool,
    /// The thread that adds workers and finds stalled ones, if the pool has one.
    pub(super) overseer: Option<Thread>,
    /// Whether that thread will look for stalled workers without being woken.
    pub(super) is_watched: bool,
    pub(super) is_closed: bool,
}

impl Roster {
    pub(super) fn new(name: &'static str, sizing: Sizing) -> Self {
        Self { name, sizing, ..Self::default() }
    }

    pub(super) fn queue(&mut self, id: u64) -> Option<&mut Queue> {
        self.queues.iter_mut().find(|queue| queue.id == id)
    }

    /// Adds a device. The pool may then have as many threads as the devices can use, but no more
    /// than one has by default, unless one of them alone asks for more.
    pub(super) fn add_queue(&mut self, queue: Queue) {
        self.queues.push(queue);
        let together = |count: fn(&Queue) -> usize, default: usize| {
            let ceiling = self.queues.iter().map(count).fold(default, usize::max);
            self.queues.iter().map(count).sum::<usize>().min(ceiling)
        };
        let usual = together(|queue| queue.quota.usual, thread::default_workers());
        let most = match self.sizing {
            Sizing::Fixed => usual,
            Sizing::ByNeed { .. } => together(|queue| queue.quota.most, MOST_DEPTH),
        };
        self.quota = Quota { usual, most };
    }

    pub(super) fn remove_queue(&mut self, id: u64) {
        self.queues.retain(|queue| queue.id != id);
    }

    /// Ends each thread as soon as it is idle.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.idle.clear();
        self.overseer.iter().for_each(Thread::unpark);
    }

    pub(super) fn thread_count(&self) -> usize {
        self.workers.len()
    }

    /// Whether some of the threads that start with the devices are missing.
    pub(super) fn lacks_usual_threads(&self) -> bool {
        self.thread_count() < self.quota.usual
    }

    /// Whether every thread is busy, and there may be more.
    pub(super) fn wants_another_thread(&self) -> bool {
        self.idle.is_empty() && self.thread_count() < self.quota.most && !self.is_closed
    }

    /// Makes do with the threads that there are, until another device starts.
    pub(super) fn stop_growing(&mut self) {
        self.quota.most = self.thread_count();
    }

    /// Lists a new thread, whose number was the count of threads before it.
    pub(super) fn add_worker(&mut self, inbox: Sender<Assignment>) {
        self.idle.insert(0, Idle { number: self.thread_count(), inbox });
        self.workers.push(Worker::default());
    }

    pub(super) fn identify(&mut self, worker: usize, thread: Pid) {
        self.workers[worker].thread = Some(thread);
    }

    /// How many pieces may keep a CPU busy. More than sixteen gain nothing unless they are asked for.
    fn cpus(&self) -> usize {
        match self.sizing {
            Sizing::Fixed => self.quota.most,
            Sizing::ByNeed { cpus } => cpus.min(self.quota.usual.max(FIRST_DEPTH)),
        }
    }

    /// Finds a piece for an idle worker, and records it as running.
    fn pick(&mut self, worker: usize, retired: &mut Vec<Arc<dyn Job>>) -> Option<Assignment> {
        self.queues.sort_by_key(|queue| queue.load.busy);
        self.last_urgent.take_if(|last| last.elapsed() > URGENT_MEMORY);
        let traffic = self.last_urgent.map_or(Traffic::Ordinary, |_| Traffic::Urgent);
        let mut capacity = Capacity {
            load: (self.sizing != Sizing::Fixed).then_some(&self.load_by_need),
            cpus: self.cpus(),
            // Workers that the user has asked for run whatever depth has been measured.
            depth: self.depth.get().max(self.quota.usual),
            traffic,
            lacked_a_cpu: false,
        };
        let limit = self.quota.most.max(self.thread_count());
        for priority in Priority::ALL {
            if !self.load.has_room(limit, priority, traffic) {
                continue;
            }
            for queue in &mut self.queues {
                if queue.load.has_room(queue.quota.most, priority, traffic)
                    && let Some(picked) = queue.pick(priority, worker, &mut capacity, retired)
                {
                    let Picked { task, job, need } = picked;
                    let since = Instant::now();
                    let ahead = self.load_by_need.waiting();
                    let running = Running { job, queue: queue.id, priority, need, since, ahead };
                    let node = queue.home.as_ref().map(|home| Arc::clone(&home.node));
                    self.begin(worker, running);
                    return Some(Assignment { task, node });
                }
            }
        }
        self.lacks_a_cpu = capacity.lacked_a_cpu;
        None
    }

    fn begin(&mut self, worker: usize, running: Running) {
        self.load.begin(running.priority);
        self.load_by_need.of(running.need).begin(running.priority);
        if running.priority == Priority::High {
            self.last_urgent = Some(running.since);
        }
        self.workers[worker].running = Some(running);
    }

    /// Notes that a worker's piece has ended, and how it went if it was timed.
    pub(super) fn end(&mut self, worker: usize, timing: Option<Timing>) {
        let Some(Running { job, queue, priority, need, ahead, .. }) =
            self.workers[worker].running.take()
        else {
            return;
        };
        job.workers.fetch_sub(1, Relaxed);
        self.load.end(priority);
        self.load_by_need.of(need).end(priority);
        if self.load.busy == 0 {
            // The next request may be for other storage.
            self.depth = Depth::default();
        } else if let Some(timing) = timing.filter(|timing| timing.mostly_waits()) {
            self.depth.note(timing.waiting, ahead);
        }
        let Some(queue) = self.queue(queue) else { return };
        queue.load.end(priority);
        queue.load_by_need.of(need).end(priority);
        if let Some(timing) = timing {
            job.pace.lock().note(timing);
            queue.pace.note(timing);
        }
    }

    /// Lists a worker as idle. It goes first, since it may still be awake. But one that was added
    /// for slow storage goes after the usual ones, which have slots of their own.
    pub(super) fn rest(&mut self, number: usize, inbox: Sender<Assignment>) {
        if self.is_closed {
            return;
        }
        let is_added = |number: usize| number >= self.quota.usual;
        let place = if is_added(number) {
            self.idle.iter().take_while(|idle| is_added(idle.number)).count()
        } else {
            self.idle.len()
        };
        self.idle.insert(place, Idle { number, inbox });
    }

    /// The pieces that have counted as keeping a CPU busy for longer than `time`.
    pub(super) fn overdue(&self, time: Duration) -> Vec<Overdue> {
        let overdue = |(number, worker): (usize, &Worker)| {
            let Running { need, since, .. } = *worker.running.as_ref()?;
            let thread = worker.thread?;
            let is_overdue = need == Need::Cpu && since.elapsed() > time;
            is_overdue.then_some(Overdue { thread, worker: number, since })
        };
        self.workers.iter().enumerate().filter_map(overdue).collect()
    }

    /// Counts a piece as waiting for storage from now on, unless it has ended meanwhile.
    pub(super) fn note_stall(&mut self, piece: Overdue) {
        let running = self.workers[piece.worker].running.as_mut();
        let Some(running) = running.filter(|running| running.since == piece.since) else { return };
        let Running { queue, priority, .. } = *running;
        running.need = Need::Storage { depth: FIRST_DEPTH };
        self.load_by_need.note_stall(priority);
        let so_far = Timing { working: Duration::ZERO, waiting: running.since.elapsed() };
        running.job.pace.lock().note(so_far);
        if let Some(queue) = self.queue(queue) {
            queue.load_by_need.note_stall(priority);
            queue.pace.note(so_far);
        }
    }

    /// The overseer, if there is something for it to do that it does not know of.
    fn overseer_to_wake(&mut self) -> Option<Thread> {
        let starts_watching = self.lacks_a_cpu && !self.is_watched;
        self.is_watched |= starts_watching;
        let is_needed = starts_watching || self.wants_another_thread();
        self.overseer.as_ref().filter(|_| is_needed).cloned()
    }
}

/// Makes a change, and then gives idle workers whatever has become possible.
pub(super) fn change(roster: &Mutex<Roster>, change: impl FnOnce(&mut Roster)) {
    // Dropping a job can end a request or an engine, so it waits until the lock is released.
    let mut retired = Vec::new();
    let mut assigned = Vec::new();
    let mut roster = roster.lock();
    change(&mut roster);
    while let Some(worker) = roster.idle.pop() {
        let Some(assignment) = roster.pick(worker.number, &mut retired) else {
            roster.idle.push(worker);
            break;
        };
        assigned.push((worker, assignment));
    }
    let overseer = roster.overseer_to_wake();
    drop(roster);
    for (worker, assignment) in assigned {
        // A worker keeps its receiver for as long as it is listed as idle.
        let _ = worker.inbox.send(assignment);
    }
    overseer.iter().for_each(Thread::unpark);
}
