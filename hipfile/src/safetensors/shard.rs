//! One file of a model. It stays open if descriptors allow, and is opened for each load otherwise.

use std::path::{Path, PathBuf};

use hipfile_core::base::descriptors::{self, Allowance, Permit};
use hipfile_core::base::error;
use rustix::fs::Stat;

use super::header::malformed;
use crate::{RegisteredFile, Result};

/// The shards that all models keep open, beyond the first of each.
static KEPT_OPEN: Allowance = Allowance::new(|limit| limit / 4);

/// The most closed shards that one load has open at once. Thirty-two keep the workers busy.
pub(super) fn most_reopened() -> usize {
    (descriptors::limit() / 16).clamp(1, 32)
}

/// Tells a file from one that has taken its place, and from itself after a write.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Version {
    device: u64,
    inode: u64,
    len: i64,
    modified_nanoseconds: i128,
}

impl Version {
    fn of(file: &RegisteredFile) -> Result<Self> {
        let status = rustix::fs::fstat(file).map_err(|errno| error::os("fstat", errno))?;
        Ok(Self::from_status(&status))
    }

    fn from_status(status: &Stat) -> Self {
        Self {
            device: status.st_dev,
            inode: status.st_ino,
            len: status.st_size,
            modified_nanoseconds: i128::from(status.st_mtime) * 1_000_000_000
                + i128::from(status.st_mtime_nsec),
        }
    }
}

/// Whether `path` no longer leads to `file`, which was opened by it.
pub(super) fn is_replaced(file: &RegisteredFile, path: &Path) -> bool {
    match (Version::of(file), rustix::fs::stat(path)) {
        (Ok(opened), Ok(status)) => opened != Version::from_status(&status),
        // The name is gone, or a network file system has dropped the file.
        _ => true,
    }
}

#[derive(Debug)]
pub(super) enum Shard {
    Open { file: RegisteredFile, _permit: Option<Permit> },
    Closed { path: PathBuf, version: Version },
}

impl Shard {
    /// A model's first file, which always stays open.
    pub(super) fn first(file: RegisteredFile) -> Self {
        Self::Open { file, _permit: None }
    }

    /// A later file, which was opened as `path`. An object takes no descriptor.
    pub(super) fn later(file: RegisteredFile, path: &Path) -> Result<Self> {
        if file.remote_store().is_some() {
            return Ok(Self::Open { file, _permit: None });
        }
        if let Some(permit) = KEPT_OPEN.take() {
            return Ok(Self::Open { file, _permit: Some(permit) });
        }
        // The working directory may change before the model is loaded.
        let path = std::path::absolute(path).map_err(|cause| error::os("getcwd", cause))?;
        Ok(Self::Closed { path, version: Version::of(&file)? })
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self, Self::Closed { .. })
    }

    /// The file whose header was read.
    pub(super) fn file(&self) -> Result<RegisteredFile> {
        match self {
            Self::Open { file, .. } => Ok(file.clone()),
            Self::Closed { path, version } => {
                let file = RegisteredFile::open(path)?;
                let fail = |cause| error::file("load", &**path, cause);
                if Version::of(&file).map_err(fail)? != *version {
                    return Err(fail(malformed("it has changed since the model was opened")));
                }
                Ok(file)
            }
        }
    }
}
