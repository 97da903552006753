//! What the direct backend needs of a vendor's library.

use std::fmt;
use std::sync::Arc;

use crate::base::Direction;
use crate::base::error::Error;
use crate::device::{DeviceBytes, Gpu};
use crate::store::file::{DirectFd, File};

/// One aligned range that is not empty, and is short enough for one call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call<'a> {
    pub(super) direction: Direction,
    pub(super) file: &'a File,
    /// Where the range starts in the file.
    pub(super) offset: u64,
    pub(super) bytes: DeviceBytes<'a>,
}

/// Why a direct call moved nothing that can be relied on.
#[derive(Debug)]
pub(super) enum DirectError {
    /// This system has no direct path after all.
    Unsupported,
    /// This file and this device have none between them.
    FileRefused,
    /// It cannot take this kind of memory.
    BufferRefused,
    /// The transfer itself failed.
    Failed(Error),
}

/// A vendor's direct storage calls. Any thread may make them, with the device current.
pub(super) trait Vendor: fmt::Debug + Send + Sync {
    /// Makes one blocking transfer through the file's `O_DIRECT` descriptor. Returns the bytes moved.
    fn transfer(&self, call: Call<'_>, fd: &Arc<DirectFd>) -> Result<usize, DirectError>;

    /// Whether the kernel's driver could announce a direct path, and does not. It may still have one.
    fn is_unannounced(&self) -> bool {
        false
    }

    /// Whether to try the files on this one's file system.
    fn takes_file_system(&self, file: &File) -> bool;

    /// Whether a transfer queues work on streams of its own. A stream must never wait for such a
    /// one, which could be queued behind that very wait.
    fn uses_streams(&self) -> bool {
        false
    }
}

/// Runs `work` with the device current on this thread.
pub(super) fn while_current<T>(gpu: &Gpu, work: impl FnOnce() -> T) -> Result<T, DirectError> {
    let mut work = Some(work);
    let mut result = None;
    let mut run_once = || result = work.take().map(|work| work());
    gpu.driver().while_current(&mut run_once).map_err(DirectError::Failed)?;
    result.ok_or(DirectError::Unsupported)
}
