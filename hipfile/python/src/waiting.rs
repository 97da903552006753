//! Calls that wait for a server or a lock, made so that Ctrl-C does not have to wait with them.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use hipfile::internals::core::base::cancel;
use parking_lot::Mutex;
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Runs `call` on another thread, and waits for it with the GIL released.
///
/// If a signal's handler raises, the call is left to end by itself and its result is dropped. That
/// is safe because it borrows nothing, and so cannot touch a tensor.
pub(crate) fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> hipfile::Result<T> + Send + 'static,
) -> PyResult<T> {
    hipfile::check_process().or_raise()?;
    let (sender, receiver) = mpsc::channel();
    let run = move || _ = sender.send(call());
    thread::Builder::new().name("hipfile-call".into()).spawn(run)?;
    // Only what threads can share may be lent to `detach`.
    let receiver = Mutex::new(receiver);
    loop {
        match py.detach(|| receiver.lock().recv_timeout(cancel::PERIOD)) {
            Ok(result) => return result.or_raise(),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("a call to the server has panicked"));
            }
        }
    }
}

/// Runs a part of a save on this thread, with the GIL released. Ctrl-C cancels it. Any other
/// exception from a signal's handler is given back, since it is no reason to lose a checkpoint.
pub(crate) fn deferring_signals<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> T + Send,
) -> (T, Option<PyErr>) {
    let raised = Arc::new(Mutex::new(None));
    let kept = Arc::clone(&raised);
    let is_interrupted = move || {
        Python::attach(|py| {
            let Err(exception) = py.check_signals() else { return false };
            kept.lock().insert(exception).is_instance_of::<PyKeyboardInterrupt>(py)
        })
    };
    let result = py.detach(|| cancel::during(is_interrupted, call));
    (result, raised.lock().take())
}

/// The same, for a call that leaves no work under way.
pub(crate) fn cancellably<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> hipfile::Result<T> + Send,
) -> PyResult<T> {
    let (result, raised) = deferring_signals(py, call);
    raised.map_or_else(|| result.or_raise(), Err)
}
