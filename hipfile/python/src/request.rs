//! A request that is under way, with the memory that it must keep.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use hipfile::safetensors::Progress;
use hipfile::{Completion, Event, internals};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::memory::Memory;

/// Dropping it cancels the request and waits, since its memory is then let go.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Request {
    completion: Completion,
    progress: Option<Progress>,
    /// What the request starts after. Dropping it sooner would cost a stream.
    _event: Option<Event>,
    _memories: Vec<Py<Memory>>,
}

impl Request {
    pub(crate) fn new<T>(
        completion: Completion<T>,
        event: Option<Event>,
        memories: Vec<Py<Memory>>,
    ) -> Self {
        let completion = internals::counted(completion);
        Self { completion, progress: None, _event: event, _memories: memories }
    }

    /// For a plan, which counts its own bytes.
    pub(crate) fn of_plan(
        completion: Completion,
        progress: Progress,
        event: Option<Event>,
        memories: Vec<Py<Memory>>,
    ) -> Self {
        Self { completion, progress: Some(progress), _event: event, _memories: memories }
    }
}

#[pymethods]
impl Request {
    /// The count of bytes, or `None` if the request has not ended in time.
    fn wait(&self, py: Python<'_>, timeout_ms: u64) -> PyResult<Option<usize>> {
        let timeout = Duration::from_millis(timeout_ms);
        py.detach(|| self.completion.wait_timeout(timeout)).transpose().or_raise()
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

    /// Adds one to an eventfd when the request ends. No thread of ours ever enters Python.
    fn signal(&self, eventfd: i32) -> PyResult<()> {
        let eventfd = std::fs::File::from(duplicate(eventfd)?);
        let add_one = move || _ = std::io::Write::write(&mut &eventfd, &1u64.to_ne_bytes());
        self.completion.on_finish(add_one);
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
        if !self.completion.is_finished() {
            self.completion.cancel();
        }
        while self.completion.wait_timeout(Duration::from_secs(1)).is_none() {}
    }
}
