//! The one error type. Each message is a sentence that names the cause.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use super::{Direction, Reason, Runtime, url};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong.
///
/// [`Transfer`](Self::Transfer) and [`File`](Self::File) say what was being done and wrap the
/// reason. Match on [`root_cause`](Self::root_cause) to see through them.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A read or write failed.
    #[error("cannot {direction} {len} bytes at offset {offset} of {path:?}: {cause}{}", After(*done))]
    #[non_exhaustive]
    Transfer {
        /// Whether it was a read or a write.
        direction: Direction,
        /// The file.
        path: Arc<Path>,
        /// Where in the file the request began.
        offset: u64,
        /// How many bytes it asked for.
        len: usize,
        /// How many bytes from the start of the request are known to have arrived.
        done: usize,
        /// Why it stopped.
        #[source]
        cause: Arc<Error>,
    },
    /// Something other than a transfer failed on a file.
    #[error("cannot {action} {path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// What was tried, such as "open".
        action: &'static str,
        /// The file.
        path: Arc<Path>,
        /// Why it failed.
        #[source]
        cause: Arc<Error>,
    },
    /// A system call failed.
    #[error("{call} failed: {}", io::Error::from_raw_os_error(*errno))]
    #[non_exhaustive]
    Os {
        /// The system call.
        call: &'static str,
        /// Its error number.
        errno: i32,
    },
    /// A call to the GPU runtime failed.
    #[error("{call} failed: {name} ({runtime} error {code})")]
    #[non_exhaustive]
    Driver {
        /// Whose code this is.
        runtime: Runtime,
        /// The C function.
        call: &'static str,
        /// Its status.
        code: u32,
        /// The runtime's name for the status.
        name: &'static str,
    },
    /// No runtime with a GPU was found.
    #[error("no GPU is available: {tried}")]
    #[non_exhaustive]
    NoGpu {
        /// What each runtime answered.
        tried: String,
    },
    /// The runtime has no device with that index.
    #[error("there is no device {index}: the {runtime} runtime has {count}")]
    #[non_exhaustive]
    NoSuchDevice {
        /// The runtime that was asked.
        runtime: Runtime,
        /// The index asked for.
        index: usize,
        /// How many devices it has.
        count: usize,
    },
    /// A setting, an environment variable or an argument has a value that cannot be used.
    #[error("invalid {name}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// What has the value.
        name: &'static str,
        /// What is wrong with it.
        reason: String,
        /// Whether the value is a file's content. [`Error::kind`] tells it.
        #[doc(hidden)]
        is_file_content: bool,
    },
    /// Memory could not be allocated or pinned.
    #[error("cannot allocate {bytes} bytes of {kind} memory: {reason}")]
    #[non_exhaustive]
    OutOfMemory {
        /// "device", "pinned" or "host".
        kind: &'static str,
        /// The size asked for.
        bytes: u128,
        /// What the system said.
        reason: String,
    },
    /// A range does not lie inside its buffer. All three numbers count elements.
    #[error("the range {start}..{end} is outside a buffer of {len} elements")]
    #[non_exhaustive]
    OutOfRange {
        /// The range's start.
        start: u128,
        /// The range's end.
        end: u128,
        /// The buffer's length.
        len: usize,
    },
    /// An offset plus a length passes the largest file offset, `i64::MAX`.
    #[error("the range overflows the largest file offset, 2^63 - 1")]
    OffsetOverflow,
    /// The path or descriptor is neither a regular file nor a block device.
    #[error("it is {kind}, not a regular file or a block device")]
    #[non_exhaustive]
    NotAFile {
        /// What it is, such as "a directory".
        kind: &'static str,
    },
    /// The file is not open for writing.
    #[error("the file is open read-only")]
    ReadOnly,
    /// The file is not open for reading.
    #[error("the file is open write-only")]
    WriteOnly,
    /// The file is open with `O_APPEND`.
    #[error("the file is open with O_APPEND, which would put the bytes at its end")]
    Append,
    /// A read that had to fill its buffer met the end of the file.
    #[error("the file ends before the range does")]
    UnexpectedEof,
    /// The file became shorter while it was being read.
    #[error("the file was cut short during the read")]
    FileShrank,
    /// The stream is being captured into a graph, which could replay the operation.
    #[error("the stream is under graph capture")]
    Capturing,
    /// Two arguments come from different devices.
    #[error("the {0} belong to different devices")]
    DeviceMismatch(&'static str),
    /// Two entries of a batch would put bytes in the same place.
    #[error("the destinations of entries {first} and {second} overlap")]
    #[non_exhaustive]
    Overlap {
        /// The lower index.
        first: usize,
        /// The higher index.
        second: usize,
    },
    /// The request cannot take the direct path, and may not fall back: the device is in strict
    /// mode, or the driver refused when a stream was already waiting.
    #[error("it must go direct, but {0} (remedy: {remedy})", remedy = .0.remedy())]
    NotDirect(Reason),
    /// The request was cancelled before it finished.
    #[error("the request was cancelled")]
    Cancelled,
    /// A write was not made, because it was queued behind a failure that may have left garbage in
    /// its buffer.
    #[error("it was queued behind a failure ({0})")]
    Poisoned(#[source] Arc<Error>),
    /// Too many background requests are unfinished. Wait for some, and try again.
    #[error("{limit} background requests are unfinished, which is the limit")]
    #[non_exhaustive]
    Busy {
        /// The most that a device accepts.
        limit: usize,
    },
    /// Two events have no elapsed time: one is untimed, or has never been recorded.
    #[error("the events have no elapsed time: one {0}")]
    NoTiming(&'static str),
    /// An event's stream has not reached it yet.
    #[error("the event has not been reached yet")]
    NotReady,
    /// The process that exported an event has ended, or dropped it before it could be opened.
    #[error("the process that exported the event is gone")]
    ExporterGone,
    /// A module has no kernel of that name.
    #[error("the module has no kernel named {0:?}")]
    NoSuchKernel(String),
    /// The process was forked after it had opened a device. Neither our threads nor a GPU driver
    /// survive that.
    #[error("this process was forked after a device was opened; exec, or fork earlier")]
    Forked,
    /// The process is exiting, and the GPU driver may be gone.
    #[error("the process is exiting")]
    Exiting,
    /// A fault in this library stopped the request.
    #[error("internal error: {0}")]
    Internal(String),
    /// More requests failed unseen than a device keeps the errors of.
    #[error("{count} more requests failed, whose errors were not kept")]
    #[non_exhaustive]
    MoreFailures {
        /// How many.
        count: u64,
    },
    /// A server refused a request or answered it wrongly, or could not be reached in time.
    #[error("{reason}")]
    #[non_exhaustive]
    Remote {
        /// The HTTP status, if the last attempt got one.
        status: Option<u16>,
        /// What happened. It has no key or signature in it.
        reason: String,
        /// [`Error::kind`] tells it.
        #[doc(hidden)]
        kind: io::ErrorKind,
    },
    /// An object on a server is no longer the version that was opened. Open it again.
    #[error("the object has been replaced since it was opened")]
    Replaced,
    /// Bytes that were read are not those that were saved. The destination holds the wrong ones.
    #[error("{} does not match its checksum ({len} bytes at offset {offset} of {path:?})", Block(tensor, *block))]
    #[non_exhaustive]
    Checksum {
        /// The file.
        path: Arc<Path>,
        /// The tensor's name. A file by path has none.
        tensor: Option<Arc<str>>,
        /// Which of the tensor's blocks of 256 KiB it is, from 0. A file by path is one block.
        block: u64,
        /// Where the block starts in the file.
        offset: u64,
        /// The block's size there, in bytes.
        len: u64,
    },
    /// A delta was made for other weights than those that it was given. They have not been changed.
    #[error("the delta is for other weights: {0}")]
    WrongBase(String),
}

struct Block<'a>(&'a Option<Arc<str>>, u64);

impl fmt::Display for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(Some(tensor), number) => write!(f, "block {number} of the tensor {tensor:?}"),
            Self(None, _) => f.write_str("the file"),
        }
    }
}

struct After(usize);

impl fmt::Display for After {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { Ok(()) } else { write!(f, ", after {} bytes", self.0) }
    }
}

impl Error {
    /// The reason, without the [`Transfer`](Self::Transfer) or [`File`](Self::File) around it.
    pub fn root_cause(&self) -> &Self {
        match self {
            Self::Transfer { cause, .. } | Self::File { cause, .. } => cause.root_cause(),
            other => other,
        }
    }

    /// How many bytes from the start of a failed transfer are known to have arrived.
    pub fn bytes_done(&self) -> usize {
        if let Self::Transfer { done, .. } = self { *done } else { 0 }
    }

    /// The error number, if a system call was the cause.
    pub fn raw_os_error(&self) -> Option<i32> {
        if let Self::Os { errno, .. } = self.root_cause() { Some(*errno) } else { None }
    }

    /// The kind of the [root cause](Self::root_cause), which a conversion to [`io::Error`] keeps.
    /// A corrupt model file or index, or a checksum's mismatch, is [`InvalidData`](io::ErrorKind::InvalidData).
    pub fn kind(&self) -> io::ErrorKind {
        use io::ErrorKind as Kind;
        match self.root_cause() {
            Self::Os { errno, .. } => io::Error::from_raw_os_error(*errno).kind(),
            Self::NoGpu { .. } | Self::NoSuchDevice { .. } | Self::NoSuchKernel(_) => {
                Kind::NotFound
            }
            Self::Remote { kind, .. } => *kind,
            Self::NotReady => Kind::WouldBlock,
            Self::OutOfMemory { .. } => Kind::OutOfMemory,
            Self::ReadOnly | Self::WriteOnly => Kind::PermissionDenied,
            Self::UnexpectedEof | Self::FileShrank => Kind::UnexpectedEof,
            Self::NotDirect(_) => Kind::Unsupported,
            Self::Busy { .. } => Kind::ResourceBusy,
            Self::Invalid { is_file_content: true, .. } | Self::Checksum { .. } => {
                Kind::InvalidData
            }
            Self::Invalid { .. }
            | Self::OutOfRange { .. }
            | Self::OffsetOverflow
            | Self::NotAFile { .. }
            | Self::Append
            | Self::Capturing
            | Self::Overlap { .. }
            | Self::WrongBase(_)
            | Self::DeviceMismatch(_) => Kind::InvalidInput,
            _ => Kind::Other,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

// Constructors are free functions, so that the crates above can use them and their users cannot.

/// An [`Error::Os`].
pub fn os(call: &'static str, error: impl Into<io::Error>) -> Error {
    Error::Os { call, errno: error.into().raw_os_error().unwrap_or(libc::EINVAL) }
}

/// An [`Error::File`]. A URL is redacted.
pub fn file(action: &'static str, path: impl Into<Arc<Path>>, cause: Error) -> Error {
    Error::File { action, path: url::redact(path.into()), cause: Arc::new(cause) }
}

/// An [`Error::Invalid`].
pub fn invalid(name: &'static str, reason: impl Into<String>) -> Error {
    Error::Invalid { name, reason: reason.into(), is_file_content: false }
}

/// An [`Error::Invalid`] about what a file holds.
pub fn corrupt(name: &'static str, reason: impl Into<String>) -> Error {
    Error::Invalid { name, reason: reason.into(), is_file_content: true }
}

/// An [`Error::Checksum`] for a block of a tensor, which is `stored` in these bytes of its file.
pub fn checksum(path: &Path, tensor: &str, block: usize, stored: Range<u64>) -> Error {
    Error::Checksum {
        path: url::redact(path.into()),
        tensor: Some(tensor.into()),
        block: block as u64,
        offset: stored.start,
        len: stored.end - stored.start,
    }
}

/// An [`Error::Remote`].
pub fn remote(kind: io::ErrorKind, status: Option<u16>, reason: impl Into<String>) -> Error {
    Error::Remote { status, reason: reason.into(), kind }
}

/// An [`Error::OutOfMemory`].
pub fn out_of_memory(kind: &'static str, bytes: u128, reason: impl ToString) -> Error {
    Error::OutOfMemory { kind, bytes, reason: reason.to_string() }
}

/// An [`Error::OutOfRange`].
pub fn out_of_range(start: u128, end: u128, len: usize) -> Error {
    Error::OutOfRange { start, end, len }
}

/// An [`Error::Driver`].
pub fn driver(
    runtime: Runtime,
    call: &'static str,
    code: u32,
    name: Option<&'static str>,
) -> Error {
    Error::Driver { runtime, call, code, name: name.unwrap_or("unknown error") }
}
