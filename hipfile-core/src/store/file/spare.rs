//! Extra buffered descriptors, for threads that make many small reads of one file.
//!
//! Each `pread` writes to its open file's reference count and readahead state. With a dozen threads
//! on one descriptor, fighting over those takes several times as long as copying a page.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;

use super::File;
use crate::base::descriptors::{Allowance, Permit};

/// Sixty-four let the most workers of the default each have a spare of four files.
static SPARES: Allowance = Allowance::new(|limit| (limit / 16).min(64));

/// A descriptor that counts against the allowance while it is open.
#[derive(Debug)]
struct Counted {
    fd: OwnedFd,
    _permit: Permit,
}

impl Counted {
    fn open(file: &File) -> Option<Self> {
        let permit = SPARES.take()?;
        Some(Self { fd: file.reopen_buffered().ok()?, _permit: permit })
    }
}

/// A file's spares. They close with the file and no sooner, because closing any descriptor of a
/// file ends the process's POSIX locks on it.
#[derive(Debug, Default)]
pub(super) struct Spares(Mutex<Vec<Counted>>);

/// One thread's use of a spare.
#[derive(Debug)]
pub(super) struct Spare<'a> {
    file: &'a File,
    held: Option<Counted>,
}

impl<'a> Spare<'a> {
    pub(super) fn take(file: &'a File) -> Self {
        let idle = file.spares.0.lock().pop();
        Self { file, held: idle.or_else(|| Counted::open(file)) }
    }

    /// The spare, or the file's own buffered descriptor if there was none to be had.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.held.as_ref().map_or(self.file.buffered(), |spare| spare.fd.as_fd())
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        self.file.spares.0.lock().extend(self.held.take());
    }
}
