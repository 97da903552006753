//! Our own threads. None is ever joined: each ends when its work has no owner left.

use std::num::NonZero;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, Thread};

use parking_lot::Mutex;

use super::{cpus, signals};
use crate::base::error::{self, Error, Result};

/// How many workers start with a device, and its requests are cut for: one for each CPU. Four keep a
/// disk busy until more have started, and sixteen fill a PCIe 5 link from the page cache.
pub(crate) fn default_workers() -> usize {
    cpus::available().clamp(4, 16)
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let body = || {
        // The default slack of 50 µs would triple a polling thread's shortest sleep.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1_000));
        body();
    };
    let builder = thread::Builder::new().name(format!("hipfile-{name}"));
    match signals::blocked_during(|| builder.spawn(body)) {
        Ok(handle) => Ok(handle.thread().clone()),
        Err(cause) => Err(error::os("starting a thread", cause)),
    }
}

/// Turns a panic into an error, so that a stream that waits for this work is still released.
#[inline]
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Error::Internal(format!("a worker panicked: {text}"))
    })
}

/// Work for another thread.
pub type Task = Box<dyn FnOnce() + Send>;

/// A thread that starts with its first task, and runs tasks in order.
#[derive(Debug)]
pub(crate) struct Serial {
    name: &'static str,
    tasks: Mutex<Option<Sender<Task>>>,
}

impl Serial {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, tasks: Mutex::new(None) }
    }

    /// Queues `task`, or hands it back if the thread cannot be started.
    pub(crate) fn run(&self, task: Task) -> Result<(), Task> {
        let mut tasks = self.tasks.lock();
        if tasks.is_none() {
            let (sender, receiver) = mpsc::channel::<Task>();
            let body = || receiver.into_iter().for_each(|task| _ = contain(task));
            *tasks = spawn(self.name, body).ok().map(|_| sender);
        }
        match &*tasks {
            Some(sender) => sender.send(task).map_err(|unsent| unsent.0),
            None => Err(task),
        }
    }
}
