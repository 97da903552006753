//! The file that a read found at its path. If the read has to open the path again, it must find
//! the same file there, or it would join the halves of two.

use std::path::Path;

use rustix::fs::{OFlags, fstat};
use rustix::io::Errno;

use crate::base::error::{self, Result};
use crate::store::file::File;
use crate::store::{Store, StoreId};

/// Tells a file from its replacement, which may have been given the same inode number.
#[derive(Debug, PartialEq)]
struct Version {
    id: StoreId,
    len: i64,
    modified_seconds: i64,
    modified_nanoseconds: u64,
}

impl Version {
    // The widths of these fields differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn of(file: &File) -> Result<Self> {
        let status = fstat(file.original()).map_err(|errno| error::os("fstat", errno))?;
        Ok(Self {
            id: file.id(),
            len: status.st_size as i64,
            modified_seconds: status.st_mtime as i64,
            modified_nanoseconds: status.st_mtime_nsec as u64,
        })
    }
}

/// What the first open found, once there has been one.
#[derive(Debug, Default)]
pub(super) struct Original(Option<Version>);

impl Original {
    /// Opens `path` for reading. It fails if that is no longer the file that it was the first time.
    pub(super) fn open(&mut self, path: &Path) -> Result<File> {
        let file = File::open(path, OFlags::RDONLY)?;
        let found = Version::of(&file)?;
        match &self.0 {
            None => self.0 = Some(found),
            Some(first) if *first == found => {}
            Some(_) => return Err(error::os("reopening the replaced file", Errno::STALE)),
        }
        Ok(file)
    }
}
