//! Calls that wait for a server or a lock, made so that Ctrl-C does not have to wait with them.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use hipfile::internals::core::base::cancel;
use hipfile::{Direction, Error};
use parking_lot::Mutex;
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Runs signals' handlers during a call, and keeps what they raise until the call has ended.
///
/// Any exception stops a read. Only Ctrl-C stops a write, since a job that is pre-empted calls
/// `sys.exit` and still wants its checkpoint.
#[derive(Clone)]
pub(crate) struct Signals {
    direction: Direction,
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl Signals {
    pub(crate) fn during(direction: Direction) -> Self {
        Self { direction, raised: Arc::default() }
    }

    pub(crate) fn should_stop(&self) -> bool {
        Python::attach(|py| {
            let Err(exception) = py.check_signals() else { return false };
            let is_ctrl_c = exception.is_instance_of::<PyKeyboardInterrupt>(py);
            *self.raised.lock() = Some(exception);
            is_ctrl_c || self.direction == Direction::Read
        })
    }

    /// Runs `call` on this thread, with the GIL released. Its waits are cancelled to stop it.
    pub(crate) fn run<T: Send>(&self, py: Python<'_>, call: impl FnOnce() -> T + Send) -> T {
        let signals = self.clone();
        py.detach(|| cancel::during(move || signals.should_stop(), call))
    }

    /// The call's result, unless a handler has raised. A write's failure is then reported.
    pub(crate) fn finish<T>(self, py: Python<'_>, result: hipfile::Result<T>) -> PyResult<T> {
        let Some(exception) = self.raised.lock().take() else { return result.or_raise() };
        if let (Direction::Write, Err(failure)) = (self.direction, &result) {
            report_lost(py, failure);
        }
        Err(exception)
    }
}

/// Reports the failure of a write that has no caller to raise it to.
pub(crate) fn report_lost(py: Python<'_>, failure: &Error) {
    if !matches!(failure.root_cause(), Error::Cancelled) {
        let message = format!("a write has failed while a signal was being handled: {failure}");
        let _ = py.import("hipfile_rs._exit").and_then(|it| it.call_method1("report", (message,)));
    }
}

/// Runs a part of a save on this thread, as [`Signals`] says.
pub(crate) fn cancellably<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> hipfile::Result<T> + Send,
) -> PyResult<T> {
    let signals = Signals::during(Direction::Write);
    let result = signals.run(py, call);
    signals.finish(py, result)
}

/// Runs `call` on another thread, and waits for it with the GIL released.
///
/// If a signal's handler raises, the call is left to end by itself and its result is dropped. That
/// is safe because it borrows nothing, and so cannot touch a tensor.
pub(crate) fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> hipfile::Result<T> + Send + 'static,
) -> PyResult<T> {
    on_another_thread(py, Signals::during(Direction::Read), call)
}

/// The same, for a call that is left only when `signals` says so.
pub(crate) fn on_another_thread<T: Send + 'static>(
    py: Python<'_>,
    signals: Signals,
    call: impl FnOnce() -> hipfile::Result<T> + Send + 'static,
) -> PyResult<T> {
    hipfile::check_process().or_raise()?;
    let (sender, receiver) = mpsc::channel();
    let run = move || _ = sender.send(call());
    thread::Builder::new().name("hipfile-call".into()).spawn(run)?;
    // Only what threads can share may be lent to `detach`.
    let receiver = Mutex::new(receiver);
    let result = loop {
        match py.detach(|| receiver.lock().recv_timeout(cancel::PERIOD)) {
            Ok(result) => break result,
            Err(RecvTimeoutError::Timeout) if signals.should_stop() => break Err(Error::Cancelled),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("a call to the server has panicked"));
            }
        }
    };
    signals.finish(py, result)
}
