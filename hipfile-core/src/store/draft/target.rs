//! The path that a draft is to take, and what is there now.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, Path};
use std::sync::Arc;

use rustix::io::Errno;

use super::access::Access;
use crate::base::error::{self, Error, Result};

/// An absolute path that ends in a file's name.
#[derive(Debug)]
pub(super) struct Target(Arc<Path>);

/// What has a target's name.
#[derive(Debug)]
pub(super) enum Occupant {
    Nothing,
    File(Access),
    /// It has no access if it points at nothing.
    Link(Option<Access>),
}

impl Occupant {
    pub(super) fn access(&self) -> Option<&Access> {
        match self {
            Self::Nothing => None,
            Self::File(access) => Some(access),
            Self::Link(access) => access.as_ref(),
        }
    }

    pub(super) fn into_access(self) -> Option<Access> {
        match self {
            Self::Nothing => None,
            Self::File(access) => Some(access),
            Self::Link(access) => access,
        }
    }
}

impl Target {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let name = path.file_name().ok_or_else(|| error::invalid("path", "it has no file name"))?;
        if !path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes()) {
            // It ends in `/` or `/.`, as only a folder's path can.
            return Err(error::os("open", Errno::NOTDIR));
        }
        if path.is_absolute() {
            return Ok(Self(path.into()));
        }
        // The working directory may change before the draft is finished.
        let absolute = path::absolute(path).map_err(|cause| error::os("getcwd", cause))?;
        Ok(Self(absolute.into()))
    }

    pub(super) fn path(&self) -> &Arc<Path> {
        &self.0
    }

    pub(super) fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub(super) fn name(&self) -> &OsStr {
        self.0.file_name().unwrap_or_default()
    }

    /// Moves on to what a link here points at, if that exists.
    pub(super) fn follow_link(&mut self) -> Result<()> {
        // `stat` comes first, since it obeys the kernel's rules on whose links may be followed.
        match fs::metadata(&self.0).and_then(|_| fs::canonicalize(&self.0)) {
            Ok(real) => self.0 = real.into(),
            Err(cause) if points_at_nothing(&cause) => {}
            Err(cause) => return Err(error::os("stat", cause)),
        }
        Ok(())
    }

    /// What is there now. It is an error if that is nothing for a file to replace.
    pub(super) fn occupant(&self) -> Result<Occupant> {
        let status = match fs::symlink_metadata(&self.0) {
            Ok(status) => status,
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Occupant::Nothing),
            Err(cause) => return Err(error::os("lstat", cause)),
        };
        if !status.is_symlink() {
            require_regular(&status)?;
            return Ok(Occupant::File(Access::of_file(&self.0, &status)));
        }
        // A link's own mode lets everyone write, and means nothing.
        let access = match fs::metadata(&self.0) {
            Ok(status) => {
                require_regular(&status)?;
                Some(Access::through_link(&self.0, &status))
            }
            Err(cause) if points_at_nothing(&cause) => None,
            Err(_) => Some(Access::private()),
        };
        Ok(Occupant::Link(access))
    }
}

fn points_at_nothing(cause: &std::io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

fn require_regular(status: &Metadata) -> Result<()> {
    let kind = match status.file_type() {
        kind if kind.is_file() => return Ok(()),
        kind if kind.is_block_device() => {
            return Err(error::invalid("path", "a block device cannot be replaced by a file"));
        }
        kind if kind.is_dir() => "a directory",
        kind if kind.is_fifo() => "a pipe",
        kind if kind.is_socket() => "a socket",
        _ => "a character device",
    };
    Err(Error::NotAFile { kind })
}
