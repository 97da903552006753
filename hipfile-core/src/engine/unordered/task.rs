//! Things other than transfers that a caller can await: an event, a call such as a file's sync,
//! or a whole save.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::Unordered;
use super::waiting::{Action, Obstacles, Waiting};
use crate::base::error::{Error, Result};
use crate::base::thread::{self, contain};
use crate::base::{Priority, process};
use crate::device::Gpu;
use crate::engine::Handle;
use crate::engine::pending::KeepAlive;
use crate::engine::pump::Awaited;
use crate::order::{
    Completion, Earlier, Footprint, Outcome, Precedence, Record, SharedStore, Waiter,
};
use crate::pool::{Job, Offer};

type Call = Box<dyn FnOnce() -> Result<()> + Send>;

/// Publishes its result when it is dropped.
struct BackgroundTask {
    gpu: Arc<Gpu>,
    completion: Arc<Completion>,
    result: Mutex<Result<()>>,
    /// It lists the task as pending, if the device's `synchronize` should wait for it.
    claim: Option<Footprint>,
    /// What a disk worker is to do.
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
        self.claim.iter().for_each(|claim| claim.release(&self.completion));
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

impl Unordered {
    fn task(
        &self,
        priority: Priority,
        claim: Option<Footprint>,
        call: Option<Call>,
    ) -> Arc<BackgroundTask> {
        let completion = Completion::new(priority, Waiter::NoStream);
        claim.iter().for_each(|claim| claim.claim(&completion));
        Arc::new(BackgroundTask {
            gpu: Arc::clone(&self.common.gpu),
            completion,
            // This result stays only if the task is withdrawn before it runs.
            result: Mutex::new(Err(Error::Cancelled)),
            claim,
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
        let handle = Handle::of_task(completion, self.background(&waiting));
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
        let task = self.task(priority, Some(self.common.pending.footprint()), Some(Box::new(call)));
        let completion = Arc::clone(&task.completion);
        let obstacles = Obstacles {
            awaited: Vec::new(),
            footprints: vec![Footprint::whole(&store.ledger)],
            earlier: Earlier::than(completion.precedence.serial),
        };
        let workers = Arc::clone(&self.common.workers);
        let action = move |clear: Result<()>| match clear {
            Ok(()) => workers.submit(task),
            failed => *task.result.lock() = failed,
        };
        Ok(self.start_task(completion, obstacles, Box::new(action)))
    }

    /// Makes `call` on a new thread, where it may wait for other requests. Cancelling only sets the
    /// flag that it is given.
    pub fn call_on_thread(
        self: &Arc<Self>,
        name: &'static str,
        call: impl FnOnce(&AtomicBool) -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        process::check()?;
        let task = self.task(Priority::Normal, Some(self.common.pending.footprint()), None);
        let completion = Arc::clone(&task.completion);
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_cancelled);
        thread::spawn(name, move || {
            let result = contain(|| call(&flag)).flatten();
            *task.result.lock() = result;
        })?;
        let handle = self.start_task(completion, Obstacles::only(Vec::new()), Box::new(drop));
        Ok(handle.cancelling_by(is_cancelled))
    }

    /// Ends once `record` has been reached.
    pub fn watch(self: &Arc<Self>, record: Record) -> Result<Handle> {
        process::check()?;
        let obstacles = Obstacles::only(Awaited::before(&Arc::new(record))?);
        self.common.pump.start()?;
        let task = self.task(Priority::High, None, None);
        let completion = Arc::clone(&task.completion);
        let action = move |reached| *task.result.lock() = reached;
        Ok(self.start_task(completion, obstacles, Box::new(action)))
    }
}
