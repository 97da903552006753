//! Our errors as the exceptions that Python's own I/O raises.

use std::io::ErrorKind;

use hipfile::Error;
use hipfile::internals::is_damage;
use pyo3::exceptions::{PyEOFError, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{create_exception, import_exception};

import_exception!(concurrent.futures, CancelledError);

create_exception!(
    hipfile_rs,
    ChecksumError,
    PyValueError,
    "Bytes that were read are not those that were saved.\n\nIts `path`, `tensor` and `block` say \
     where. A block has 256 KiB. A file of `transfer_raw` is one block, and its `tensor` is `None`."
);

pub(crate) fn exception(error: Error) -> PyErr {
    let exception = by_kind(&error);
    if is_damage(&error) {
        // It has its message even if it cannot be given more.
        let _ = Python::attach(|py| describe_damage(exception.value(py), &error));
    }
    exception
}

/// `_is_damage` tells a run that an older step may do, which no class of exception would.
fn describe_damage(exception: &Bound<'_, PyAny>, error: &Error) -> PyResult<()> {
    if let Error::Checksum { path, tensor, block, .. } = error.root_cause() {
        exception.setattr("path", path.as_os_str())?;
        exception.setattr("tensor", tensor.as_deref())?;
        exception.setattr("block", block)?;
    }
    exception.setattr("_is_damage", true)
}

fn by_kind(error: &Error) -> PyErr {
    let message = error.to_string();
    // Given an errno, `OSError` becomes the subclass for it, such as `FileNotFoundError`.
    let os_error = |errno: i32| PyOSError::new_err((errno, error.to_string()));
    if let Some(errno) = error.raw_os_error() {
        return os_error(errno);
    }
    match (error.root_cause(), error.kind()) {
        (Error::Cancelled, _) => CancelledError::new_err(message),
        (Error::Forked, _) => PyRuntimeError::new_err(
            "this process was forked after a transfer, so it can only make blocking reads of local \
             files into CPU memory; start it with 'spawn' for more",
        ),
        (Error::ReadOnly | Error::WriteOnly, _) => os_error(libc::EBADF),
        (Error::Remote { .. }, kind) => os_error(errno_of_remote(kind)),
        (Error::Checksum { .. }, _) => ChecksumError::new_err(message),
        (Error::Replaced, _) => os_error(libc::ESTALE),
        (_, ErrorKind::InvalidInput | ErrorKind::InvalidData) => PyValueError::new_err(message),
        (_, ErrorKind::UnexpectedEof) => PyEOFError::new_err(message),
        (_, ErrorKind::OutOfMemory) => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// The errno that a network file system would give for the same failure.
fn errno_of_remote(kind: ErrorKind) -> i32 {
    match kind {
        ErrorKind::NotFound => libc::ENOENT,
        ErrorKind::AlreadyExists => libc::EEXIST,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::ConnectionAborted => libc::ECONNABORTED,
        ErrorKind::Unsupported => libc::ENOTSUP,
        _ => libc::EIO,
    }
}

/// Lets `?` raise our errors.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for hipfile::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}
