//! Keeps the program's signals away from our threads.
//!
//! The kernel gives a signal to any thread that does not block it. If that were one of ours, a
//! program that waits for `SIGTERM` with `sigwait` or a `signalfd` would be killed instead.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::{mem, ptr};

/// The signals that a thread brings on itself, and the one by which a profiler samples it.
const LEFT_ALONE: [c_int; 10] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGPIPE,
    libc::SIGPROF,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGXFSZ,
];

/// A thread's earlier mask, which is put back when this is dropped.
struct SavedMask(libc::sigset_t);

impl Drop for SavedMask {
    fn drop(&mut self) {
        // SAFETY: the set is initialised, and the old mask is not asked for.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// Runs `spawn` with signals blocked. A new thread inherits the mask, and so has no moment without.
pub fn blocked_during<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: a signal set is plain integers, and each call is given live sets and valid signals.
    let _saved = unsafe {
        let mut blocked: libc::sigset_t = mem::zeroed();
        let mut earlier: libc::sigset_t = mem::zeroed();
        libc::sigfillset(&mut blocked);
        for signal in LEFT_ALONE {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut earlier);
        SavedMask(earlier)
    };
    spawn()
}

/// Makes this thread's writes to a closed socket fail, even if the program lets `SIGPIPE` kill it.
pub fn block_broken_pipes() {
    // SAFETY: a signal set is plain integers, and each call is given a live set and a valid signal.
    unsafe {
        let mut blocked: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut blocked);
        libc::sigaddset(&mut blocked, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, ptr::null_mut());
    }
}
