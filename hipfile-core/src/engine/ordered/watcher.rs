//! The one thread that polls the streams' words. It starts each job at its turn, prods the workers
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
use crate::base::backoff::Backoff;
use crate::base::error::{Error, Result};
use crate::base::thread;

/// How long the words may stand still before the device is asked whether it is alive.
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

/// One lane's jobs. Only the first can be running, so thousands behind it cost nothing.
struct Line {
    jobs: VecDeque<Arc<OrderedJob>>,
    first_started: bool,
    last_seen: u64,
}

#[derive(Default)]
struct Shared {
    lines: Mutex<Vec<Line>>,
    poked: AtomicBool,
    closed: AtomicBool,
}

#[derive(Default)]
pub(super) struct Watcher {
    shared: Arc<Shared>,
    thread: OnceLock<Thread>,
    starting: Mutex<()>,
}

impl Watcher {
    pub(super) fn start(&self) -> Result<()> {
        let _one_at_a_time = self.starting.lock();
        if self.thread.get().is_none() {
            let shared = Arc::clone(&self.shared);
            let _ = self.thread.set(thread::spawn("watch", move || shared.run())?);
        }
        Ok(())
    }

    /// Adds a job, before any of its entries is queued: queueing may block until it runs.
    pub(super) fn watch(&self, job: Arc<OrderedJob>) {
        let mut lines = self.shared.lines.lock();
        match lines.iter_mut().find(|line| Arc::ptr_eq(&line.jobs[0].lane, &job.lane)) {
            Some(line) => line.jobs.push_back(job),
            None => {
                lines.push(Line { jobs: [job].into(), first_started: false, last_seen: 0 });
                drop(lines);
                self.poke();
            }
        }
    }

    /// Says that a word is about to change.
    pub(super) fn poke(&self) {
        if let Some(thread) = self.thread.get() {
            self.shared.poked.store(true, Release);
            thread.unpark();
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        self.poke();
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}

enum Duty {
    Start,
    Prod,
    Retire,
}

impl Shared {
    fn run(self: Arc<Self>) {
        let (mut backoff, mut checked) = (Backoff::new(), Instant::now());
        while !self.closed.load(Acquire) {
            let poked = self.poked.swap(false, AcqRel);
            let duties = self.scan();
            if poked || !duties.is_empty() {
                (backoff, checked) = (Backoff::new(), Instant::now());
            }
            for (duty, job) in duties {
                let scheduler = job.transfer.engine().scheduler(job.backend);
                let _ = thread::contain(|| match duty {
                    Duty::Start => scheduler.submit(job.clone(), job.transfer.request.priority),
                    Duty::Prod => scheduler.dispatch(),
                    Duty::Retire => job.retire(),
                });
            }
            let waiting = self.lines.lock().first().map(|line| Arc::clone(&line.jobs[0].transfer));
            let Some(transfer) = waiting else {
                std::thread::park();
                continue;
            };
            if checked.elapsed() > HEALTH_INTERVAL {
                checked = Instant::now();
                let shared = Arc::clone(&self);
                transfer.engine().pump.check_health(move |cause| shared.abandon(&cause));
            }
            drop(transfer);
            backoff.pause();
        }
    }

    fn scan(&self) -> Vec<(Duty, Arc<OrderedJob>)> {
        let mut duties = Vec::new();
        self.lines.lock().retain_mut(|line| {
            let reached = line.jobs[0].lane.reached();
            while let Some(ended) = line.jobs.pop_front_if(|job| job.has_ended(reached)) {
                duties.push((Duty::Retire, ended));
                line.first_started = false;
            }
            let Some(first) = line.jobs.front() else { return false };
            if !line.first_started && reached >= first.protocol.opens(0) {
                duties.push((Duty::Start, Arc::clone(first)));
                line.first_started = true;
            } else if reached != line.last_seen {
                duties.push((Duty::Prod, Arc::clone(first)));
            }
            line.last_seen = reached;
            true
        });
        duties
    }

    /// Fails every job. The device is lost, so none of their entries will run.
    fn abandon(&self, cause: &Error) {
        let jobs: Vec<_> = self.lines.lock().iter().flat_map(|line| line.jobs.clone()).collect();
        jobs.iter().for_each(|job| job.transfer.void(cause));
        jobs.iter().for_each(|job| job.lane.skip_to(job.protocol.end()));
    }
}
