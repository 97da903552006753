//! Extra buffered descriptors, for threads that make many small reads of one file.
//!
//! Each `pread` writes to its open file's reference count and readahead state. With a dozen threads
//! on one descriptor, fighting over those takes several times as long as copying a page.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::File;

/// The most that a process holds, so that many open files do not use up its descriptors.
const MAX_SPARES: usize = 64;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that counts against the process's limit while it is open.
#[derive(Debug)]
struct Counted(OwnedFd);

impl Counted {
    fn open(file: &File) -> Option<Self> {
        OPEN.fetch_update(Relaxed, Relaxed, |open| (open < MAX_SPARES).then_some(open + 1)).ok()?;
        let fd = file.reopen_buffered().inspect_err(|_| _ = OPEN.fetch_sub(1, Relaxed));
        fd.ok().map(Self)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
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
        self.held.as_ref().map_or(self.file.buffered(), |spare| spare.0.as_fd())
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        self.file.spares.0.lock().extend(self.held.take());
    }
}
