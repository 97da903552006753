//! A request that is under way, with the memory that it must keep.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use hipfile::safetensors::Progress;
use hipfile::{BatchResults, Completion, Event};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::memory::Memory;

/// A result that is a count of bytes.
pub(crate) trait Count: 'static {
    fn count(self) -> hipfile::Result<usize>;
}

impl Count for usize {
    fn count(self) -> hipfile::Result<usize> {
        Ok(self)
    }
}

impl Count for () {
    fn count(self) -> hipfile::Result<usize> {
        Ok(0)
    }
}

impl Count for BatchResults {
    fn count(self) -> hipfile::Result<usize> {
        self.total()
    }
}

/// A completion of any type.
trait Pending: Send + Sync {
    fn wait(&self, timeout: Duration) -> Option<hipfile::Result<usize>>;
    fn is_finished(&self) -> bool;
    fn cancel(&self);
    fn on_finish(&self, notify: Box<dyn FnOnce() + Send>);
}

impl<T: Count> Pending for Completion<T> {
    fn wait(&self, timeout: Duration) -> Option<hipfile::Result<usize>> {
        self.wait_timeout(timeout).map(|result| result?.count())
    }

    fn is_finished(&self) -> bool {
        self.is_finished()
    }

    fn cancel(&self) {
        self.cancel();
    }

    fn on_finish(&self, notify: Box<dyn FnOnce() + Send>) {
        self.on_finish(notify);
    }
}

/// Dropping it cancels the request and waits, since its memory is then let go.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Request {
    pending: Box<dyn Pending>,
    progress: Option<Progress>,
    /// What the request starts after. Dropping it sooner would cost a stream.
    _event: Option<Event>,
    _memories: Vec<Py<Memory>>,
}

impl Request {
    pub(crate) fn new(
        completion: Completion<impl Count>,
        event: Option<Event>,
        memories: Vec<Py<Memory>>,
    ) -> Self {
        Self { pending: Box::new(completion), progress: None, _event: event, _memories: memories }
    }

    pub(crate) fn with_progress(mut self, progress: Progress) -> Self {
        self.progress = Some(progress);
        self
    }
}

#[pymethods]
impl Request {
    /// The count of bytes, or `None` if the request has not ended in time.
    fn wait(&self, py: Python<'_>, timeout_ms: u64) -> PyResult<Option<usize>> {
        let timeout = Duration::from_millis(timeout_ms);
        py.detach(|| self.pending.wait(timeout)).transpose().or_raise()
    }

    fn is_finished(&self) -> bool {
        self.pending.is_finished()
    }

    fn cancel(&self) {
        if hipfile::check_process().is_ok() {
            self.pending.cancel();
        }
    }

    /// The bytes that a load has read so far.
    fn bytes_done(&self) -> usize {
        self.progress.as_ref().map_or(0, Progress::done)
    }

    /// Adds one to an eventfd when the request ends. No thread of ours ever enters Python.
    fn signal(&self, eventfd: i32) -> PyResult<()> {
        let eventfd = std::fs::File::from(duplicate(eventfd)?);
        let add_one = move || _ = std::io::Write::write(&mut &eventfd, &1u64.to_ne_bytes());
        self.pending.on_finish(Box::new(add_one));
        Ok(())
    }
}

/// A descriptor of our own for one that Python has open.
#[allow(unsafe_code)]
pub(crate) fn duplicate(descriptor: i32) -> std::io::Result<OwnedFd> {
    if descriptor < 0 {
        return Err(std::io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: the caller has it open for the length of this call.
    unsafe { BorrowedFd::borrow_raw(descriptor) }.as_fd().try_clone_to_owned()
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.pending.is_finished() {
            self.pending.cancel();
        }
        while self.pending.wait(Duration::from_secs(1)).is_none() {}
    }
}
