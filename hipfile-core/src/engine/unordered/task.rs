//! Things other than transfers that a caller can await: an event, a call such as a file's sync,
//! the check of a read, a fill through scratch memory, a whole save, or several requests as one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::io::Errno;

use super::Unordered;
use super::waiting::{Action, Obstacles, Waiting};
use crate::base::error::{self, Error, Result};
use crate::base::thread::{self, Task, contain};
use crate::base::{Priority, cancel, process};
use crate::device::Gpu;
use crate::engine::pending::KeepAlive;
use crate::engine::pump::Awaited;
use crate::engine::{Handle, Stream};
use crate::order::{
    Completion, Earlier, Footprint, Outcome, Precedence, Record, SharedStore, Waiter,
};
use crate::pool::{Job, Offer, Workers};

type Call = Box<dyn FnOnce() -> Result<()> + Send>;

/// Publishes its result when it is dropped.
struct BackgroundTask {
    gpu: Arc<Gpu>,
    completion: Arc<Completion>,
    result: Mutex<Result<()>>,
    /// One of them lists the task as pending, if the device's `synchronize` should wait for it.
    claims: Vec<Footprint>,
    /// What a disk worker or a queue is to do.
    call: Mutex<Option<Call>>,
    _engine: Option<KeepAlive>,
}

impl Drop for BackgroundTask {
    fn drop(&mut self) {
        // The call may own a file, which must be closed by the time that anyone sees the outcome.
        self.call.get_mut().take();
        let errors = self.result.get_mut().clone().err().map(|error| (0, error));
        let outcome = Outcome { counts: [0].into(), errors: errors.into_iter().collect() };
        self.completion.publish(outcome, &self.gpu);
        self.claims.iter().for_each(|claim| claim.release(&self.completion));
    }
}

impl Job for BackgroundTask {
    fn request(&self) -> &Precedence {
        &self.completion.precedence
    }

    fn offer(self: Arc<Self>, _: usize) -> Offer {
        Offer::Last(Box::new(move || {
            let call = self.call.lock().take();
            *self.result.lock() = call.map_or(Ok(()), |call| contain(call).flatten());
        }))
    }
}

/// A call that waits in a queue of the caller's, and so has no thread yet.
pub(in crate::engine) struct Deferred {
    /// Whoever takes this makes the call.
    task: Mutex<Option<Arc<BackgroundTask>>>,
    is_cancelled: AtomicBool,
}

impl Deferred {
    /// One with no task of its own, which only passes a cancellation on to the call that comes with it.
    fn passing_to(call: Call) -> (Arc<Self>, Call) {
        let deferred = Arc::new(Self { task: Mutex::new(None), is_cancelled: false.into() });
        let cancellation = Arc::clone(&deferred);
        let is_cancelled = move || cancellation.is_cancelled.load(Relaxed);
        let call = move || cancel::during(is_cancelled, || cancel::check().and_then(|()| call()));
        (deferred, Box::new(call))
    }

    fn run(self: Arc<Self>) {
        let Some(task) = self.task.lock().take() else { return };
        let Some(call) = task.call.lock().take() else { return };
        let is_cancelled = move || self.is_cancelled.load(Relaxed);
        *task.result.lock() = contain(|| cancel::during(is_cancelled, call)).flatten();
    }

    pub(in crate::engine) fn cancel(self: Arc<Self>) {
        if !self.is_cancelled.swap(true, Relaxed) && self.task.lock().is_some() {
            // With no thread to be had, it gives up at its turn.
            let _ = thread::spawn("cancel", move || self.run());
        }
    }
}

fn submit_if_clear(task: Arc<BackgroundTask>, workers: &Arc<Workers>) -> Action {
    let workers = Arc::clone(workers);
    Box::new(move |clear| match clear {
        Ok(()) => workers.submit(task),
        failed => *task.result.lock() = failed,
    })
}

impl Unordered {
    fn task(
        &self,
        priority: Priority,
        claims: Vec<Footprint>,
        call: Option<Call>,
    ) -> Arc<BackgroundTask> {
        let completion = Completion::new(priority, Waiter::NoStream);
        claims.iter().for_each(|claim| claim.claim(&completion));
        Arc::new(BackgroundTask {
            gpu: Arc::clone(&self.common.gpu),
            completion,
            // This result stays only if the task is withdrawn before it runs.
            result: Mutex::new(Err(Error::Cancelled)),
            claims,
            call: Mutex::new(call),
            _engine: self.common.pending.keep_engine(),
        })
    }

    /// Runs `action` once the way is clear, and gives the task's handle.
    fn start_task(
        self: &Arc<Self>,
        completion: Arc<Completion>,
        obstacles: Obstacles,
        action: Action,
    ) -> Handle {
        let waiting = Waiting::new(self, &completion, obstacles, action);
        let handle = Handle::of_task(completion, Some(self.background(Arc::downgrade(&waiting))));
        waiting.advance();
        handle
    }

    /// Has a disk worker make `call` once the writes so far to `store` have ended.
    pub fn call_after_writes(
        self: &Arc<Self>,
        store: &SharedStore,
        priority: Priority,
        call: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        process::check()?;
        self.common.workers.start()?;
        let task = self.task(priority, vec![self.common.pending.footprint()], Some(Box::new(call)));
        let completion = Arc::clone(&task.completion);
        let obstacles = Obstacles {
            awaited: Vec::new(),
            footprints: vec![Footprint::whole(&store.ledger)],
            earlier: Earlier::than(completion.precedence.serial),
        };
        Ok(self.start_task(completion, obstacles, submit_if_clear(task, &self.common.workers)))
    }

    /// Gives a handle for `call`, which may wait for other requests, and the task that makes it. A
    /// call that is cancelled before then is made at once, on a thread of its own, and must give up.
    pub fn defer(
        self: &Arc<Self>,
        call: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<(Handle, Task)> {
        process::check()?;
        let claims = vec![self.common.pending.footprint()];
        let task = self.task(Priority::Normal, claims, Some(Box::new(call)));
        *task.result.lock() = Err(error::os("starting a thread", Errno::AGAIN));
        let completion = Arc::clone(&task.completion);
        let deferred =
            Arc::new(Deferred { task: Mutex::new(Some(task)), is_cancelled: false.into() });
        let handle = self.start_task(completion, Obstacles::only(Vec::new()), Box::new(drop));
        Ok((handle.cancelling(&deferred), Box::new(move || deferred.run())))
    }

    /// Has a checker make `call` once `earlier` has succeeded, and holds `claims` until then.
    pub(super) fn follow(&self, earlier: Handle, mut claims: Vec<Footprint>, call: Call) -> Handle {
        let (deferred, call) = Deferred::passing_to(call);
        let first = Arc::clone(earlier.completion());
        claims.retain(|claim| !claim.ranges.is_empty());
        claims.push(self.common.pending.footprint());
        let task = self.task(first.precedence.priority(), claims, Some(call));
        task.completion.precedence.wait_behind(&first);
        let handle =
            Handle::of_task(Arc::clone(&task.completion), Some(self.background(Weak::new())));
        let checkers = Arc::clone(&self.checkers);
        earlier.completion().then(move || match first.wait().total() {
            Ok(_) => checkers.submit(task),
            Err(cause) => *task.result.lock() = Err(cause),
        });
        handle.cancelling(&deferred).after(vec![earlier])
    }

    /// Has a filler make `call` once `awaited` and the earlier requests on `footprints` have ended, and
    /// claims those until it has returned.
    pub(super) fn fill_when_clear(
        self: &Arc<Self>,
        priority: Priority,
        footprints: Vec<Footprint>,
        awaited: Vec<Awaited>,
        after: Option<&Record>,
        call: Call,
    ) -> Handle {
        let (deferred, call) = Deferred::passing_to(call);
        let claims = footprints.iter().cloned().chain([self.common.pending.footprint()]).collect();
        let task = self.task(priority, claims, Some(call));
        let completion = Arc::clone(&task.completion);
        let earlier = super::earlier(completion.precedence.serial, after);
        let obstacles = Obstacles { awaited, footprints, earlier };
        let action = submit_if_clear(task, &self.fillers);
        self.start_task(completion, obstacles, action).cancelling(&deferred)
    }

    /// One handle for `requests`, with the failure of the first that has one. They are all in the
    /// background, or all on `stream`.
    pub fn join(&self, requests: Vec<Handle>, stream: Option<&Stream>) -> Handle {
        let mut claims = vec![self.common.pending.footprint()];
        claims.extend(stream.map(|stream| Footprint::whole(&stream.ledger)));
        let task = self.task(Priority::Low, claims, None);
        *task.result.lock() = Ok(());
        let lowest_failed = Arc::new(Mutex::new(usize::MAX));
        for (index, request) in requests.iter().enumerate() {
            let (task, lowest_failed) = (Arc::clone(&task), Arc::clone(&lowest_failed));
            let completion = Arc::clone(request.completion());
            request.completion().then(move || {
                let mut lowest = lowest_failed.lock();
                if let Some(cause) = completion.wait().first_error().filter(|_| index < *lowest) {
                    *lowest = index;
                    *task.result.lock() = Err(cause.clone());
                }
            });
        }
        // A stream hears of its requests' failures itself.
        let background = stream.is_none().then(|| self.background(Weak::new()));
        Handle::of_task(Arc::clone(&task.completion), background).after(requests)
    }

    /// Ends once `record` has been reached.
    pub fn watch(self: &Arc<Self>, record: Record) -> Result<Handle> {
        process::check()?;
        let obstacles = Obstacles::only(Awaited::before(&Arc::new(record))?);
        self.common.pump.start()?;
        let task = self.task(Priority::High, Vec::new(), None);
        let completion = Arc::clone(&task.completion);
        let action = move |reached| *task.result.lock() = reached;
        Ok(self.start_task(completion, obstacles, Box::new(action)))
    }
}
