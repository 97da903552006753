//! The one thread that polls the streams' words. It starts each job at its turn, wakes the workers
//! when a slot opens, and retires what has ended. With nothing in flight, it sleeps.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::job::OrderedJob;
use crate::base::backoff::{self, Backoff};
use crate::base::error::{Error, Result};
use crate::base::{cpus, thread};
use crate::engine::pump::Pump;

/// How long the words may stand still before the device is asked whether it is alive.
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

/// One lane's jobs. Only the first can be running, so thousands behind it cost nothing.
struct Line {
    jobs: VecDeque<Arc<OrderedJob>>,
    has_first_started: bool,
    last_seen: u64,
}

#[derive(Default)]
struct Shared {
    lines: Mutex<Vec<Line>>,
    thread: OnceLock<Thread>,
    is_woken: AtomicBool,
    is_closed: AtomicBool,
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").finish_non_exhaustive()
    }
}

/// Wakes the watcher.
#[derive(Clone, Debug)]
pub(in crate::engine) struct WatcherWaker(Arc<Shared>);

impl WatcherWaker {
    /// Says that a word is about to change.
    pub(in crate::engine) fn wake(&self) {
        self.0.wake();
    }
}

/// The handle to the thread, which ends with it.
#[derive(Debug, Default)]
pub(super) struct Watcher {
    shared: Arc<Shared>,
    starting: Mutex<()>,
}

impl Watcher {
    /// Starts the thread, unless that has been done. It asks `pump` whether the device is alive.
    pub(super) fn start(&self, pump: &Arc<Pump>) -> Result<()> {
        let _one_at_a_time = self.starting.lock();
        if self.shared.thread.get().is_none() {
            let shared = Arc::clone(&self.shared);
            let pump = Arc::clone(pump);
            let _ = self.shared.thread.set(thread::spawn("watch", move || shared.run(&pump))?);
        }
        Ok(())
    }

    pub(super) fn waker(&self) -> WatcherWaker {
        WatcherWaker(Arc::clone(&self.shared))
    }

    /// Adds a job, before any of its entries is queued: queueing may block until it runs.
    pub(super) fn watch(&self, job: Arc<OrderedJob>) {
        let mut lines = self.shared.lines.lock();
        match lines.iter_mut().find(|line| Arc::ptr_eq(&line.jobs[0].lane, &job.lane)) {
            Some(line) => line.jobs.push_back(job),
            None => {
                lines.push(Line { jobs: [job].into(), has_first_started: false, last_seen: 0 });
                drop(lines);
                self.shared.wake();
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Each job keeps the engine, so none is left.
        self.shared.is_closed.store(true, Release);
        self.shared.wake();
    }
}

/// What a scan finds to do, once the lines are unlocked.
enum Duty {
    Start(Arc<OrderedJob>),
    Wake(Arc<OrderedJob>),
    Retire(Arc<OrderedJob>),
}

impl Duty {
    fn perform(self) {
        match self {
            Self::Start(job) => job.start(),
            Self::Wake(job) => job.workers.wake(),
            Self::Retire(job) => drop(job),
        }
    }
}

impl Line {
    /// Whether the workers have enough to do until they next wake the watcher.
    fn can_wait(&self) -> bool {
        self.has_first_started && self.jobs[0].handover.has_open_piece(self.last_seen)
    }

    /// Adds what is to be done for this lane, and says whether it has jobs left.
    fn scan(&mut self, duties: &mut Vec<Duty>) -> bool {
        let reached = self.jobs[0].lane.words().progress();
        while let Some(ended) = self.jobs.pop_front_if(|job| job.handover.has_ended(reached)) {
            duties.push(Duty::Retire(ended));
            self.has_first_started = false;
        }
        let Some(first) = self.jobs.front() else { return false };
        if !self.has_first_started && reached >= first.handover.protocol.opens(0) {
            duties.push(Duty::Start(Arc::clone(first)));
            self.has_first_started = true;
        } else if reached != self.last_seen {
            duties.push(Duty::Wake(Arc::clone(first)));
        }
        self.last_seen = reached;
        true
    }
}

impl Shared {
    fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            self.is_woken.store(true, Release);
            thread.unpark();
        }
    }

    fn run(self: Arc<Self>, pump: &Pump) {
        let mut backoff = Backoff::new();
        let mut last_sign_of_life = Instant::now();
        let mut duties = Vec::new();
        while !self.is_closed.load(Acquire) {
            let was_woken = self.is_woken.swap(false, AcqRel);
            self.lines.lock().retain_mut(|line| line.scan(&mut duties));
            if was_woken || !duties.is_empty() {
                backoff = Backoff::new();
                last_sign_of_life = Instant::now();
            }
            duties.drain(..).for_each(|duty| _ = thread::contain(|| duty.perform()));
            if self.lines.lock().is_empty() {
                std::thread::park();
                continue;
            }
            if last_sign_of_life.elapsed() > HEALTH_INTERVAL {
                last_sign_of_life = Instant::now();
                let shared = Arc::clone(&self);
                pump.check_health(move |cause| shared.abandon(&cause));
            }
            // Where CPUs are scarce, each wake-up takes one from a worker.
            if cpus::are_scarce() && self.lines.lock().iter().all(Line::can_wait) {
                std::thread::park_timeout(backoff::LONGEST);
            } else {
                backoff.pause();
            }
        }
    }

    /// Fails every job. The device is lost, so none of their entries will run.
    fn abandon(&self, cause: &Error) {
        let jobs: Vec<_> = self.lines.lock().iter().flat_map(|line| line.jobs.clone()).collect();
        jobs.iter().for_each(|job| job.transfer.void(cause));
        jobs.iter().for_each(|job| job.skip_entries());
    }
}
