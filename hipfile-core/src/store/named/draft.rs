//! A file that is being written under a temporary name, in the folder of its final one.
#![allow(unsafe_code)]

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::base::error::{self, Error, Result};
use crate::base::next_serial;
use crate::store::file::File;

/// The draft's path, while there is a draft. Dropping this removes it.
#[derive(Debug, Default)]
pub(super) struct Draft(Option<PathBuf>);

impl Draft {
    /// Opens the draft of `target`. The first call makes it, and any folders that are missing.
    pub(super) fn open(&mut self, target: &Path) -> Result<File> {
        if let Some(path) = &self.0 {
            return File::open(path, OFlags::WRONLY | OFlags::NOFOLLOW);
        }
        let folder = target.parent().filter(|_| target.file_name().is_some());
        let folder = folder.ok_or_else(|| error::invalid("path", "it has no file name"))?;
        let path = folder.join(unique_name());
        let create = || File::open(&path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
        let file = match create() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(folder).map_err(|cause| error::os("mkdir", cause))?;
                create()
            }
            other => other,
        }?;
        self.0 = Some(path);
        Ok(file)
    }

    /// Gives the draft, which is open as `file`, the name `target` in place of any file there.
    pub(super) fn publish(&mut self, file: &File, target: &Path) -> Result<()> {
        let path = self.0.as_ref().ok_or_else(|| Error::Internal("the draft is gone".into()))?;
        flush(file)?;
        fs::rename(path, target).map_err(|cause| error::os("rename", cause))?;
        self.0 = None;
        Ok(())
    }

    /// Removes the draft, if there is one.
    pub(super) fn discard(&mut self) {
        if let Some(path) = self.0.take() {
            // The write has failed already, and its own cause is the one to report.
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.discard();
    }
}

/// The name is random, because processes on several machines may share a folder.
fn unique_name() -> String {
    format!(".hipfile-{:016x}.tmp", RandomState::new().hash_one(next_serial()))
}

/// A network file system sends its last writes when a descriptor is closed, and only then reports
/// a full disk. Closing a duplicate brings that about while other workers still hold the file.
fn flush(file: &File) -> Result<()> {
    let duplicate = file.original().try_clone_to_owned();
    let duplicate = duplicate.map_err(|cause| error::os("dup", cause))?;
    // SAFETY: the descriptor is ours alone, and is not used again.
    let status = unsafe { libc::close(duplicate.into_raw_fd()) };
    if status == 0 { Ok(()) } else { Err(error::os("close", io::Error::last_os_error())) }
}
