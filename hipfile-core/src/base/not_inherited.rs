//! Descriptors that a forked child does not get. It would keep their locks, and a nameless draft's
//! space, after its parent has been killed.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bit for each descriptor under Linux's default maximum. The child reads them with no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

/// How many of those words have been used.
static WORDS: AtomicUsize = AtomicUsize::new(0);

/// Keeps a descriptor from children. Drop this before the descriptor is closed.
#[derive(Debug)]
pub struct NotInherited(usize);

impl NotInherited {
    /// In a child that is forked from now on, the number stands for nothing that can be used.
    pub fn new(fd: BorrowedFd<'_>) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only uses atomics and system calls, which are safe in a forked child.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let fd = fd.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(fd / 64) {
            WORDS.fetch_max(fd / 64 + 1, SeqCst);
            word.fetch_or(1 << (fd % 64), SeqCst);
        }
        Self(fd)
    }
}

impl Drop for NotInherited {
    fn drop(&mut self) {
        MARKED.get(self.0 / 64).inspect(|word| _ = word.fetch_and(!(1 << (self.0 % 64)), SeqCst));
    }
}

/// The numbers stay taken, since their owners may still close them.
extern "C" fn in_child() {
    for (index, word) in MARKED[..WORDS.load(SeqCst)].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for fd in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| 64 * index as i32 + bit) {
            // SAFETY: the path is C text. The marked descriptor is ours, and stays a valid one.
            unsafe {
                let stand_in = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
                libc::dup3(stand_in, fd, libc::O_CLOEXEC);
                libc::close(stand_in);
            }
        }
    }
}
