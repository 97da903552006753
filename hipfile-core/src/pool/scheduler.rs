//! A pool of workers, and who gets them. It hands out pieces, never whole requests, so that an
//! urgent request overtakes a huge one and a cancelled one stops soon.
//!
//! Several devices share a pool. Each has a cap, and the one with the fewest workers goes first.

use std::fmt;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::queue::{Job, Load, Picked, Queue, Traffic};
use crate::base::backoff::Backoff;
use crate::base::error::Result;
use crate::base::{Priority, next_serial, process, thread};
use crate::order::{Runner, Standing};

/// How long after an urgent piece a pool still expects more.
const URGENT_MEMORY: Duration = Duration::from_secs(1);

/// What a worker is sent.
struct Assignment {
    picked: Picked,
    queue: u64,
    priority: Priority,
}

/// A worker with nothing to do. Dropping this ends its thread.
struct Idle {
    number: usize,
    inbox: Sender<Assignment>,
}

#[derive(Default)]
struct State {
    /// One for each device that has started its workers.
    queues: Vec<Queue>,
    /// The most recently busy worker is last, and goes first: it may still be awake.
    idle: Vec<Idle>,
    /// Its limit is the number of threads.
    load: Load,
    /// When an urgent piece last started, if that was lately.
    last_urgent: Option<Instant>,
    is_closed: bool,
}

impl State {
    fn queue(&mut self, id: u64) -> Option<&mut Queue> {
        self.queues.iter_mut().find(|queue| queue.id == id)
    }

    fn pick(&mut self, worker: usize, retired: &mut Vec<Arc<dyn Job>>) -> Option<Assignment> {
        self.queues.sort_by_key(|queue| queue.load.busy);
        self.last_urgent.take_if(|last| last.elapsed() > URGENT_MEMORY);
        let traffic = self.last_urgent.map_or(Traffic::Ordinary, |_| Traffic::Urgent);
        for priority in
            Priority::ALL.into_iter().filter(|priority| self.load.has_room(*priority, traffic))
        {
            for queue in
                self.queues.iter_mut().filter(|queue| queue.load.has_room(priority, traffic))
            {
                let Some(picked) = queue.pick(priority, worker, retired) else { continue };
                self.load.begin(priority);
                if priority == Priority::High {
                    self.last_urgent = Some(Instant::now());
                }
                return Some(Assignment { picked, queue: queue.id, priority });
            }
        }
        None
    }

    /// As many threads as the devices can use, but no more than suit the CPUs unless one of the
    /// devices alone asks for more.
    fn threads_wanted(&self) -> usize {
        let caps = || self.queues.iter().map(|queue| queue.load.limit);
        let ceiling = caps().fold(thread::default_workers(), usize::max);
        caps().sum::<usize>().min(ceiling)
    }
}

/// Makes a change, and then gives idle workers whatever has become possible.
fn change(state: &Mutex<State>, change: impl FnOnce(&mut State)) {
    // Dropping a job can end a request or an engine, so it waits until the lock is released.
    let mut retired = Vec::new();
    let mut assigned = Vec::new();
    let mut state = state.lock();
    change(&mut state);
    while let Some(worker) = state.idle.pop() {
        let Some(assignment) = state.pick(worker.number, &mut retired) else {
            state.idle.push(worker);
            break;
        };
        assigned.push((worker, assignment));
    }
    drop(state);
    for (worker, assignment) in assigned {
        // A worker keeps its receiver for as long as it is listed as idle.
        let _ = worker.inbox.send(assignment);
    }
}

/// A worker's whole life.
fn serve(state: &Mutex<State>, number: usize, mut inbox: Receiver<Assignment>) {
    while let Some(Assignment { picked, queue, priority }) = receive(&inbox) {
        let _ = thread::contain(picked.task);
        // A new channel each time: dropping the only sender is what ends an idle worker.
        let (sender, receiver) = mpsc::channel();
        inbox = receiver;
        change(state, |state| {
            drop(picked.on_job);
            state.load.end(priority);
            if let Some(queue) = state.queue(queue) {
                queue.load.end(priority);
            }
            if !state.is_closed {
                state.idle.push(Idle { number, inbox: sender });
            }
        });
    }
}

/// Waits for work, at first without sleeping: the next piece often comes sooner than a wake-up.
fn receive(inbox: &Receiver<Assignment>) -> Option<Assignment> {
    let backoff = Backoff::new();
    loop {
        match inbox.try_recv() {
            Err(TryRecvError::Empty) if backoff.sleep_time().is_none() => std::thread::yield_now(),
            Err(_) => return inbox.recv().ok(),
            Ok(assignment) => return Some(assignment),
        }
    }
}

/// Threads, which start when a device first needs them and end with the last device.
pub(crate) struct Pool {
    name: &'static str,
    state: Arc<Mutex<State>>,
}

impl Pool {
    pub(crate) fn new(name: &'static str) -> Arc<Self> {
        Arc::new(Self { name, state: Arc::default() })
    }

    /// The disk workers of every device that a user opens.
    pub(crate) fn of_process() -> Arc<Self> {
        static POOL: Mutex<Weak<Pool>> = Mutex::new(Weak::new());
        let mut current = POOL.lock();
        current.upgrade().unwrap_or_else(|| {
            let pool = Self::new("disk");
            *current = Arc::downgrade(&pool);
            pool
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !process::forked() {
            let mut state = self.state.lock();
            state.is_closed = true;
            state.idle.clear();
        }
    }
}

/// One device's use of a pool.
pub(crate) struct Workers {
    pool: Arc<Pool>,
    id: u64,
    cap: usize,
}

impl Workers {
    /// At most `cap` of the pool's threads will work for this device at once.
    pub(crate) fn new(pool: Arc<Pool>, cap: usize) -> Arc<Self> {
        Arc::new(Self { pool, id: next_serial(), cap })
    }

    pub(crate) fn cap(&self) -> usize {
        self.cap
    }

    /// Starts the threads, unless that has been done. Fewer than asked for will do, but not none.
    pub(crate) fn start(&self) -> Result<()> {
        let mut state = self.pool.state.lock();
        if state.queue(self.id).is_some() {
            return Ok(());
        }
        state.queues.push(Queue::new(self.id, self.cap));
        for number in state.load.limit..state.threads_wanted() {
            let (sender, inbox) = mpsc::channel();
            let shared = Arc::clone(&self.pool.state);
            match thread::spawn(self.pool.name, move || serve(&shared, number, inbox)) {
                Ok(_) => state.idle.insert(0, Idle { number, inbox: sender }),
                Err(cause) if number == 0 => {
                    state.queues.pop();
                    return Err(cause);
                }
                Err(_) => break,
            }
            state.load.limit += 1;
        }
        Ok(())
    }

    /// Adds a job. [`start`](Self::start) must have succeeded.
    pub(crate) fn submit(self: &Arc<Self>, job: Arc<dyn Job>) {
        job.request().add_runner(Arc::downgrade(self) as _);
        change(&self.pool.state, |state| {
            if let Some(queue) = state.queue(self.id) {
                queue.add(Arc::clone(&job));
            }
        });
    }

    /// Says that a job which had nothing to offer may have something now.
    pub(crate) fn prod(&self) {
        change(&self.pool.state, |_| {});
    }
}

impl Runner for Workers {
    fn promote(&self, request: &Standing) {
        change(&self.pool.state, |state| {
            if let Some(queue) = state.queue(self.id) {
                queue.remove(request).into_iter().for_each(|job| queue.add(job));
            }
        });
    }

    fn withdraw(&self, request: &Standing) {
        let removed = self.pool.state.lock().queue(self.id).map(|queue| queue.remove(request));
        removed.into_iter().flatten().for_each(|job| job.abandon());
        // Other jobs may have moved up in line, or may now have a slot.
        self.prod();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // Each job keeps its device's workers, so the queue is empty.
        if !process::forked() {
            self.pool.state.lock().queues.retain(|queue| queue.id != self.id);
        }
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").field("cap", &self.cap).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::RwLock;

    use super::*;
    use crate::order::{Completion, Waiter};
    use crate::pool::Offer;

    /// A job of one piece, which waits until the lock can be read.
    struct Held {
        gate: Arc<RwLock<()>>,
        completion: Arc<Completion>,
    }

    impl Job for Held {
        fn request(&self) -> &Standing {
            &self.completion.standing
        }

        fn offer(self: Arc<Self>, _: usize) -> Offer {
            Offer::Last(Box::new(move || drop(self.gate.read())))
        }
    }

    #[test]
    fn devices_share_the_threads_and_each_keeps_to_its_cap() {
        let pool = Pool::new("test");
        let devices = [1, 2].map(|cap| Workers::new(Arc::clone(&pool), cap));
        let gate = Arc::new(RwLock::new(()));
        let _closed = gate.write();
        for device in &devices {
            device.start().unwrap();
            for _ in 0..40 {
                let completion = Completion::new(Priority::High, Waiter::NoStream);
                device.submit(Arc::new(Held { gate: Arc::clone(&gate), completion }));
            }
        }
        let busy = |device: &Arc<Workers>| pool.state.lock().queue(device.id).unwrap().load.busy;
        assert_eq!(devices.each_ref().map(busy), [1, 2]);

        let more = [(); 8].map(|()| Workers::new(Arc::clone(&pool), thread::default_workers()));
        more.iter().for_each(|device| device.start().unwrap());
        assert_eq!(pool.state.lock().load.limit, thread::default_workers());
    }
}
