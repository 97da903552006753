//! A request that is under way, with the memory that it must keep.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hipfile::safetensors::Progress;
use hipfile::{Completion, Direction, Event};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::errors::OrRaise;
use crate::memory::Memory;
use crate::waiting::report_lost;

/// Dropping it waits, since its memory is then let go. A read is cancelled first.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Request {
    completion: Completion,
    #[pyo3(get)]
    is_write: bool,
    /// Whether Python has taken its outcome.
    is_seen: AtomicBool,
    progress: Option<Progress>,
    /// What the request starts after. Dropping it sooner would cost a stream.
    _event: Option<Event>,
    _memories: Vec<Py<Memory>>,
}

impl Request {
    pub(crate) fn new(
        completion: Completion,
        direction: Direction,
        event: Option<Event>,
        memories: Vec<Py<Memory>>,
    ) -> Self {
        Self {
            completion,
            is_write: direction == Direction::Write,
            is_seen: false.into(),
            progress: None,
            _event: event,
            _memories: memories,
        }
    }

    /// For a plan, which says how far it has come.
    pub(crate) fn with_progress(mut self, progress: Progress) -> Self {
        self.progress = Some(progress);
        self
    }
}

#[pymethods]
impl Request {
    /// Whether the request has ended in time.
    fn wait(&self, py: Python<'_>, timeout_ms: u64) -> bool {
        let timeout = Duration::from_millis(timeout_ms);
        self.is_finished() || py.detach(|| self.completion.wait_timeout(timeout).is_some())
    }

    /// The count of bytes of a request that has ended.
    fn outcome(&self) -> PyResult<usize> {
        let unfinished = || PyRuntimeError::new_err("the request has not ended");
        let outcome = self.completion.try_wait().ok_or_else(unfinished)?;
        self.is_seen.store(true, Relaxed);
        outcome.or_raise()
    }

    fn is_finished(&self) -> bool {
        self.completion.is_finished()
    }

    fn cancel(&self) {
        if hipfile::check_process().is_ok() {
            self.completion.cancel();
        }
    }

    /// The bytes that a load has read so far.
    fn bytes_done(&self) -> usize {
        self.progress.as_ref().map_or(0, Progress::done)
    }

    /// Puts `key` in the inbox when the request ends. No thread of ours ever enters Python.
    fn announce(&self, inbox: &Inbox, key: u64) {
        let keys = Arc::clone(&inbox.0);
        self.completion.on_finish(move || keys.push(key));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_write && !self.completion.is_finished() {
            self.completion.cancel();
        }
        let outcome = loop {
            if let Some(outcome) = self.completion.wait_timeout(Duration::from_secs(1)) {
                break outcome;
            }
        };
        // A signal's handler can raise before a write has been given its future.
        let is_orphan = self.is_write && !*self.is_seen.get_mut();
        if let Err(failure) = outcome
            && is_orphan
            && hipfile::check_process().is_ok()
        {
            Python::try_attach(|py| report_lost(py, &failure));
        }
    }
}

struct Keys {
    ended: Mutex<Vec<u64>>,
    /// It is readable while there are any.
    eventfd: OwnedFd,
}

impl Keys {
    fn push(&self, key: u64) {
        let mut ended = self.ended.lock();
        if ended.is_empty() {
            let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
        }
        ended.push(key);
    }
}

/// The keys of the requests that have ended. One descriptor serves any number of them.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Inbox(Arc<Keys>);

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> std::io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
        Ok(Self(Arc::new(Keys { ended: Mutex::default(), eventfd })))
    }

    fn fileno(&self) -> i32 {
        self.0.eventfd.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut ended = self.0.ended.lock();
        let _ = rustix::io::read(&self.0.eventfd, &mut [0; 8]);
        std::mem::take(&mut ended)
    }
}
