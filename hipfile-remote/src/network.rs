//! The process's tokio runtime. Callers only ever hand it tasks and wait on a channel, so it makes no
//! difference whether they run on a runtime of their own.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::process;
use std::sync::{Arc, mpsc};

use hipfile_core::base::error::{self, Error, Result};
use hipfile_core::base::{cancel, cpus, signals};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::origin::Origin;
use crate::read::Dispatcher;
use crate::upload::{SharedSpares, upload_budget};

/// Sixteen threads take in more than a link of 200 Gbit/s brings.
const MOST_THREADS: usize = 16;

/// It is never dropped. A forked child has none of its threads, and makes one of its own.
pub(crate) struct Network {
    process: u32,
    runtime: Runtime,
    /// By their names.
    pub(crate) origins: Mutex<HashMap<String, Arc<Origin>>>,
    pub(crate) dispatcher: Dispatcher,
    /// A permit for each byte that uploads may have under way.
    pub(crate) upload_budget: Semaphore,
    pub(crate) spares: SharedSpares,
}

impl Network {
    pub(crate) fn get() -> Result<&'static Self> {
        static CURRENT: Mutex<Option<&'static Network>> = Mutex::new(None);
        hipfile_core::base::process::check()?;
        let mut current = CURRENT.lock();
        if let Some(network) = current.filter(|network| network.check_process().is_ok()) {
            return Ok(network);
        }
        let runtime = start_runtime()?;
        let network = Box::leak(Box::new(Self {
            process: process::id(),
            dispatcher: Dispatcher::new(runtime.handle().clone()),
            runtime,
            origins: Mutex::default(),
            upload_budget: Semaphore::new(upload_budget()),
            spares: SharedSpares::default(),
        }));
        Ok(*current.insert(network))
    }

    /// Refuses in a forked child, where a request would wait for ever.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.process == process::id() {
            return Ok(());
        }
        Err(error::invalid("object", "it was opened before this process was forked; open it again"))
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Pending<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let task = self.runtime.spawn(async move { _ = sender.send(task.await) });
        Pending { receiver, task: task.abort_handle() }
    }

    /// Runs `task` to its end, and blocks meanwhile.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.check_process()?;
        self.spawn(task).wait()
    }
}

/// A task's result, once it has one.
pub(crate) struct Pending<T> {
    receiver: mpsc::Receiver<Result<T>>,
    task: AbortHandle,
}

impl<T> Pending<T> {
    /// If this thread's work is cancelled, the task is ended soon after.
    pub(crate) fn wait(self) -> Result<T> {
        let received = cancel::receive(&self.receiver, cancel::CLEAN_UP_TIME);
        received.inspect_err(|_| self.task.abort())?.unwrap_or_else(|| Err(panicked()))
    }
}

pub(crate) fn panicked() -> Error {
    Error::Internal("a request to the store panicked".into())
}

fn start_runtime() -> Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(cpus::available().clamp(2, MOST_THREADS));
    builder.thread_name("hipfile-net").enable_all();
    builder.on_thread_start(signals::block_broken_pipes);
    // Tokio panics if it cannot start a thread.
    let build = || panic::catch_unwind(AssertUnwindSafe(|| builder.build()));
    let built = signals::blocked_during(build).map_err(|_| panicked())?;
    built.map_err(|cause| error::os("starting the network's threads", cause))
}
