//! What is behind a [`RegisteredFile`](crate::RegisteredFile), for the calls that are no transfers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use hipfile_core::base::error;
use hipfile_core::store::Store;
use hipfile_core::store::file::File;
use rustix::fs::{Mode, OFlags};

use crate::Result;

#[derive(Clone)]
pub(crate) enum Backing {
    Local(Arc<File>),
    Remote { store: Arc<dyn Store>, stand_in: BorrowedFd<'static> },
}

impl Backing {
    pub(crate) fn remote(store: Arc<dyn Store>) -> Result<Self> {
        Ok(Self::Remote { store, stand_in: stand_in()? })
    }

    pub(crate) fn store(&self) -> &dyn Store {
        match self {
            Self::Local(file) => &**file,
            Self::Remote { store, .. } => &**store,
        }
    }

    /// Its name in errors.
    pub(crate) fn name(&self) -> Arc<Path> {
        self.store().name().cloned().unwrap_or_else(|| Path::new("").into())
    }

    /// An upload is durable once it has been committed, and not at all before.
    pub(crate) fn sync_data(&self) -> Result<()> {
        match self {
            Self::Local(file) => file.sync_data(),
            Self::Remote { .. } => Ok(()),
        }
    }

    pub(crate) fn set_len(&self, len: u64) -> Result<()> {
        match self {
            Self::Local(file) => file.set_len(len),
            Self::Remote { .. } => Err(error::invalid("length", "an object's cannot be set")),
        }
    }
}

/// The descriptor that every object gives for its own. Reads and writes of it fail with `EBADF`.
fn stand_in() -> Result<BorrowedFd<'static>> {
    static STAND_IN: OnceLock<OwnedFd> = OnceLock::new();
    if let Some(fd) = STAND_IN.get() {
        return Ok(fd.as_fd());
    }
    let opened = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let fd = opened.map_err(|errno| error::os("open", errno))?;
    Ok(STAND_IN.get_or_init(|| fd).as_fd())
}
