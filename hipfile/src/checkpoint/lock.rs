//! The lock of a folder or a file. It ends when it is dropped or its process dies, even after a fork.

use std::fs::{File, Metadata, OpenOptions, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hipfile_core::base::{NotInherited, Use, error};

use super::local::unless_absent;
use crate::Result;

#[derive(Debug)]
pub struct Lock {
    /// Some network file systems have no locks. Only one saver at a time is safe there.
    pub(super) is_enforced: bool,
    // This comes before the descriptor, so that it is dropped before that is closed.
    _private: NotInherited,
    handle: File,
}

impl Lock {
    /// Takes the lock of `path`, unless another has it or the path is gone.
    pub(super) fn try_take(path: &Path, open: &OpenOptions, kind: Use) -> Result<Option<Self>> {
        let opened = unless_absent(open.open(path)).map_err(|cause| error::os("locking", cause))?;
        let Some(handle) = opened else { return Ok(None) };
        let private = NotInherited::new(handle.as_fd());
        let taken = match kind {
            Use::Shared => handle.try_lock_shared(),
            Use::Exclusive => handle.try_lock(),
        };
        let lock = Self { is_enforced: taken.is_ok(), _private: private, handle };
        let is_busy = matches!(taken, Err(TryLockError::WouldBlock));
        // The last holder may have removed it, or put another in its place.
        let inode = |status: io::Result<Metadata>| status.map(|status| status.ino()).ok();
        let is_current = inode(lock.handle.metadata()) == inode(path.metadata());
        Ok((!is_busy && is_current).then_some(lock))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child is between its `vfork` and its `exec`.
        let _ = self.handle.unlock();
    }
}
