//! Errors in each of the ABI's forms, and the wall that stops panics.

use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use hipfile::Error;

use crate::abi::hipFileOpError_t::{self as Code, *};
use crate::abi::{AnyOpError, hipFileError_t};
use crate::stats::{self, Call};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Failure {
    Code(Code),
    Errno(i32),
    /// The GPU runtime's own code.
    Runtime(u32),
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) const INVALID: Failure = Failure::Code(hipFileInvalidValue);

pub(crate) fn require(holds: bool, otherwise: Code) -> Result<()> {
    if holds { Ok(()) } else { Err(Failure::Code(otherwise)) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match *error.root_cause() {
            Error::Os { errno, .. } => Self::Errno(errno),
            Error::Driver { code, .. } => Self::Runtime(code),
            Error::ReadOnly | Error::WriteOnly => Self::Errno(libc::EBADF),
            Error::Append | Error::OffsetOverflow => Self::Errno(libc::EINVAL),
            Error::FileShrank => Self::Errno(libc::EIO),
            Error::Cancelled | Error::Poisoned(_) => Self::Errno(libc::ECANCELED),
            Error::Invalid { .. } | Error::OutOfRange { .. } | Error::DeviceMismatch(_) => INVALID,
            Error::OutOfMemory { .. } => Self::Code(hipFileGPUMemoryPinningFailed),
            Error::NotAFile { .. } => Self::Code(hipFileInvalidFileType),
            Error::NoGpu { .. } | Error::NoSuchDevice { .. } => Self::Code(hipFileDeviceNotFound),
            Error::Capturing => Self::Code(hipFileAsyncNotSupported),
            Error::Busy { .. } => Self::Code(hipFileBatchFull),
            Error::Forked | Error::Exiting => Self::Code(hipFileDriverClosing),
            _ => Self::Code(hipFileInternalError),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl Failure {
    /// As a transfer's result. A runtime's code is never given negated: 1 would look like -1.
    pub(crate) fn negated(self) -> isize {
        match self {
            Self::Code(code) => -(code as isize),
            Self::Errno(_) => -1,
            Self::Runtime(_) => -(hipFileHipDriverError as isize),
        }
    }
}

/// Runs a call's body. In a forked child it does not, since our locks may be held there for good.
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    hipfile::check_process()?;
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Failure::Code(hipFileInternalError)))
}

/// Runs the body of a call that returns a `hipFileError_t`.
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> hipFileError_t {
    let (err, hip_drv_err) = match guard(body) {
        Ok(()) => (hipFileSuccess, 0),
        Err(Failure::Code(code)) => (code, 0),
        Err(Failure::Runtime(code)) => (hipFileHipDriverError, code),
        Err(Failure::Errno(libc::EMFILE | libc::ENFILE)) => (hipFileGetNewFDFailed, 0),
        Err(Failure::Errno(libc::EACCES | libc::EPERM)) => (hipFilePermissionDenied, 0),
        Err(Failure::Errno(libc::EINVAL)) => (hipFileInvalidValue, 0),
        Err(Failure::Errno(_)) => (hipFileInternalError, 0),
    };
    hipFileError_t { err, hip_drv_err }
}

/// The same for a call that the statistics count.
pub(crate) fn counted_status(call: Call, body: impl FnOnce() -> Result<()>) -> hipFileError_t {
    status(|| stats::counted(call, body))
}

const TEXTS: [(Code, &CStr); 38] = [
    (hipFileSuccess, c"success"),
    (hipFileDriverNotInitialized, c"the driver is not open"),
    (hipFileDriverInvalidProps, c"a driver property is invalid"),
    (hipFileDriverUnsupportedLimit, c"a limit is out of range"),
    (hipFileDriverVersionMismatch, c"the driver's version does not match"),
    (hipFileDriverVersionReadError, c"the driver's version cannot be read"),
    (hipFileDriverClosing, c"the driver is closed or closing"),
    (hipFilePlatformNotSupported, c"this platform is not supported"),
    (hipFileIONotSupported, c"this kind of file handle is not supported"),
    (hipFileDeviceNotSupported, c"this GPU is not supported"),
    (hipFileDriverError, c"the storage driver failed"),
    (hipFileHipDriverError, c"the GPU runtime failed"),
    (hipFileHipPointerInvalid, c"the pointer is not valid"),
    (hipFileHipMemoryTypeInvalid, c"this kind of memory is not allowed"),
    (hipFileHipPointerRangeError, c"the range passes the end of its allocation"),
    (hipFileHipContextMismatch, c"the pointer belongs to another context"),
    (hipFileInvalidMappingSize, c"the size passes what can be mapped"),
    (hipFileInvalidMappingRange, c"the range passes what is mapped"),
    (hipFileInvalidFileType, c"it is not a regular file or a block device"),
    (hipFileInvalidFileOpenFlag, c"the file's open flags are not supported"),
    (hipFileDIONotSet, c"the file is not open with O_DIRECT"),
    (hipFileInvalidValue, c"an argument is invalid"),
    (hipFileMemoryAlreadyRegistered, c"the buffer is already registered"),
    (hipFileMemoryNotRegistered, c"the buffer is not registered"),
    (hipFilePermissionDenied, c"permission is denied"),
    (hipFileDriverAlreadyOpen, c"the driver is already open"),
    (hipFileHandleNotRegistered, c"the file handle is not registered"),
    (hipFileHandleAlreadyRegistered, c"the descriptor is already registered"),
    (hipFileDeviceNotFound, c"no such GPU was found"),
    (hipFileInternalError, c"no path is allowed, or an internal error"),
    (hipFileGetNewFDFailed, c"no file descriptor is to be had"),
    (hipFileDriverSetupError, c"the driver cannot be set up; check the HIPFILE_ variables"),
    (hipFileIODisabled, c"direct storage is turned off"),
    (hipFileBatchSubmitFailed, c"the batch cannot be submitted"),
    (hipFileGPUMemoryPinningFailed, c"memory cannot be pinned, or too much is registered"),
    (hipFileBatchFull, c"the batch has too few free entries"),
    (hipFileAsyncNotSupported, c"this stream cannot take a transfer"),
    (hipFileIOMaxError, c"the end of the error codes"),
];

/// Describes a code. The text is static, and never null.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileGetOpErrorString(code: AnyOpError) -> *const c_char {
    TEXTS
        .iter()
        .find(|(known, _)| *known as AnyOpError == code)
        .map_or(c"an unknown error code", |(_, text)| text)
        .as_ptr()
}
