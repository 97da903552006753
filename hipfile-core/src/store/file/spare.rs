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

#[derive(Debug)]
struct Counted(Option<OwnedFd>);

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
pub(crate) struct Spare<'a> {
    file: &'a File,
    held: Option<Counted>,
}

impl<'a> Spare<'a> {
    pub(crate) fn take(file: &'a File) -> Self {
        let idle = file.spares.0.lock().pop();
        let open = || {
            let (allowed, mut counted) = (OPEN.fetch_add(1, Relaxed) < MAX_SPARES, Counted(None));
            counted.0 = Some(allowed.then(|| file.reopen(false).ok())??);
            Some(counted)
        };
        Self { file, held: idle.or_else(open) }
    }

    /// The descriptor, if there is one and it is `file`'s.
    pub(super) fn of(&self, file: &File) -> Option<BorrowedFd<'_>> {
        self.held.as_ref().filter(|_| std::ptr::eq(self.file, file))?.0.as_ref().map(AsFd::as_fd)
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        self.file.spares.0.lock().extend(self.held.take());
    }
}
