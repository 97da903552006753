//! A pool of workers, and who gets them. It hands out pieces, never whole requests, so that an
//! urgent request overtakes a huge one and a cancelled one stops soon.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use parking_lot::Mutex;

use crate::base::backoff::Backoff;
use crate::base::error::Result;
use crate::base::thread::{self, Task};
use crate::plan::request::Priority;

/// How many jobs of one priority share the workers at once. Later ones wait in line, which keeps
/// choosing cheap however many there are. Jobs that hold a stream never wait in line.
const WINDOW: usize = 16;

/// A job's answer when a worker is free.
pub(super) enum Offer {
    Piece(Task),
    /// Nothing can start until [`Scheduler::dispatch`] is called again.
    Later,
    /// Every piece has been handed out.
    Exhausted,
}

pub(super) trait Job: Send + Sync {
    /// A piece for the worker with this number. Called with the scheduler locked, so it must not
    /// block, call the driver or end a request.
    fn offer(self: Arc<Self>, worker: usize) -> Offer;

    /// Whether a stream is waiting for this job.
    fn holds_stream(&self) -> bool {
        false
    }
}

struct Active {
    job: Arc<dyn Job>,
    running: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Class {
    active: Vec<Active>,
    waiting: VecDeque<Arc<dyn Job>>,
}

struct Work {
    task: Task,
    job_running: Arc<AtomicUsize>,
    urgent: bool,
}

#[derive(Default)]
struct State {
    /// Indexed by [`Priority`], the highest first.
    classes: [Class; 3],
    /// The most recently busy worker is last, and goes first: it may still be awake.
    idle: Vec<(usize, Sender<Work>)>,
    threads: usize,
    /// Workers on pieces that are not of high priority.
    ordinary: usize,
    closed: bool,
}

/// What is left to do once the lock is released.
#[derive(Default)]
struct Deferred {
    wake: Vec<(Sender<Work>, Work)>,
    /// Dropping a job can end the engine, and this scheduler with it.
    retired: Vec<Active>,
}

impl Drop for Deferred {
    fn drop(&mut self) {
        for (worker, work) in self.wake.drain(..) {
            // A worker keeps its receiver for as long as it is listed as idle.
            let _ = worker.send(work);
        }
    }
}

impl Class {
    fn admit(&mut self) {
        let sharing = self.active.iter().filter(|active| !active.job.holds_stream()).count();
        let admitted = self.waiting.drain(..WINDOW.saturating_sub(sharing).min(self.waiting.len()));
        self.active.extend(admitted.map(|job| Active { job, running: Arc::default() }));
    }

    /// A piece from the job with the fewest workers that has one.
    fn pick(
        &mut self,
        worker: usize,
        retired: &mut Vec<Active>,
    ) -> Option<(Task, Arc<AtomicUsize>)> {
        // Counts only change under the lock, and the sort is stable, so equals go oldest first.
        self.active.sort_by_key(|active| active.running.load(Relaxed));
        let mut index = 0;
        while let Some(active) = self.active.get(index) {
            match Arc::clone(&active.job).offer(worker) {
                Offer::Piece(task) => return Some((task, Arc::clone(&active.running))),
                Offer::Later => index += 1,
                Offer::Exhausted => {
                    retired.push(self.active.remove(index));
                    self.admit();
                }
            }
        }
        None
    }
}

impl State {
    fn pick(&mut self, worker: usize, retired: &mut Vec<Active>) -> Option<Work> {
        // One worker in eight is kept for urgent requests. A lone worker cannot be.
        let reserved = self.threads.div_ceil(8).min(self.threads - 1);
        let open = if self.ordinary + reserved < self.threads { self.classes.len() } else { 1 };
        let (rank, (task, job_running)) = (0..open)
            .find_map(|rank| self.classes[rank].pick(worker, retired).map(|found| (rank, found)))?;
        job_running.fetch_add(1, Relaxed);
        self.ordinary += usize::from(rank > 0);
        Some(Work { task, job_running, urgent: rank == 0 })
    }

    fn assign(&mut self, deferred: &mut Deferred) {
        while let Some((worker, sender)) = self.idle.pop() {
            match self.pick(worker, &mut deferred.retired) {
                Some(work) => deferred.wake.push((sender, work)),
                None => return self.idle.push((worker, sender)),
            }
        }
    }
}

/// Lets another thread of ours prod a scheduler without keeping its workers alive.
#[derive(Clone, Default)]
pub(super) struct Dispatcher(Arc<Mutex<State>>);

impl Dispatcher {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut deferred = Deferred::default();
        let mut state = self.0.lock();
        change(&mut state);
        state.assign(&mut deferred);
        drop(state);
    }

    pub(super) fn dispatch(&self) {
        self.change(|_| {});
    }

    fn serve(&self, worker: usize, mut inbox: Receiver<Work>) {
        while let Some(Work { task, job_running, urgent }) = receive(&inbox) {
            let _ = thread::contain(task);
            // A new channel each time: dropping the only sender is what ends an idle worker.
            let (sender, receiver) = mpsc::channel();
            inbox = receiver;
            self.change(|state| {
                job_running.fetch_sub(1, Relaxed);
                state.ordinary -= usize::from(!urgent);
                state.idle.extend((!state.closed).then_some((worker, sender)));
            });
        }
    }
}

/// Waits for work, at first without sleeping: the next piece often comes sooner than a wake-up.
fn receive(inbox: &Receiver<Work>) -> Option<Work> {
    let backoff = Backoff::new();
    loop {
        match inbox.try_recv() {
            Err(TryRecvError::Empty) if backoff.sleep_time().is_none() => std::thread::yield_now(),
            Err(_) => return inbox.recv().ok(),
            Ok(work) => return Some(work),
        }
    }
}

pub(super) struct Scheduler {
    name: &'static str,
    size: usize,
    dispatcher: Dispatcher,
}

impl Scheduler {
    pub(super) fn new(name: &'static str, size: usize) -> Self {
        Self { name, size, dispatcher: Dispatcher::default() }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn dispatcher(&self) -> Dispatcher {
        self.dispatcher.clone()
    }

    /// Starts the workers, unless that has been done. Fewer than asked for will do, but not none.
    pub(super) fn start(&self) -> Result<()> {
        let mut state = self.dispatcher.0.lock();
        let wanted = if state.threads == 0 { self.size } else { 0 };
        for worker in 0..wanted {
            let ((sender, inbox), dispatcher) = (mpsc::channel(), self.dispatcher.clone());
            match thread::spawn(self.name, move || dispatcher.serve(worker, inbox)) {
                Ok(_) => state.idle.insert(0, (worker, sender)),
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => break,
            }
            state.threads += 1;
        }
        Ok(())
    }

    /// Adds a job. [`start`](Self::start) must have succeeded.
    pub(super) fn submit(&self, job: Arc<dyn Job>, priority: Priority) {
        self.dispatcher.change(|state| {
            let class = &mut state.classes[priority as usize];
            if job.holds_stream() {
                class.active.push(Active { job, running: Arc::default() });
            } else {
                class.waiting.push_back(job);
                class.admit();
            }
        });
    }

    /// Gives idle workers whatever has become possible.
    pub(super) fn dispatch(&self) {
        self.dispatcher.dispatch();
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        // Each job keeps the engine alive, so none is left.
        let mut state = self.dispatcher.0.lock();
        state.closed = true;
        state.idle.clear();
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").field("size", &self.size).finish_non_exhaustive()
    }
}
