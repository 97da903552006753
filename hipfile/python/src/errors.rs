//! Our errors as the exceptions that Python's own I/O raises.

use std::io::ErrorKind;

use hipfile::Error;
use pyo3::exceptions::{PyEOFError, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, PyResult, import_exception};

import_exception!(concurrent.futures, CancelledError);

pub(crate) fn exception(error: Error) -> PyErr {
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
