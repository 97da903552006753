//! Fork and exit: a forked child touches nothing of ours, and our threads leave the driver alone
//! while it shuts down.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use super::Runtime;
use super::backoff::Backoff;
use crate::base::error::{Error, Result};

/// How long exit waits for a driver call. Freeing can wait for a stream that never moves.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
static IN_DRIVER: AtomicUsize = AtomicUsize::new(0);

/// Installs the handlers. Call it after a driver has started, so that ours run before its own.
pub(crate) fn watch(runtime: Runtime) {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        let backoff = Backoff::new();
        while !forked() && IN_DRIVER.load(SeqCst) > 0 && backoff.stalled_for() < EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    static FORK: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which is safe in a forked child.
    FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    static EXIT: [Once; Runtime::ALL.len()] = [const { Once::new() }; _];
    // SAFETY: the handler is a plain function that may run more than once.
    EXIT[runtime as usize].call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

/// Whether this process is a fork of one that had opened a device.
#[inline]
pub fn forked() -> bool {
    FORKED.load(Relaxed)
}

/// Refuses in a forked child, where our locks may be held by threads that no longer exist, and
/// during exit.
#[inline]
pub fn check() -> Result<()> {
    if forked() {
        return Err(Error::Forked);
    }
    if EXITING.load(Relaxed) { Err(Error::Exiting) } else { Ok(()) }
}

/// Runs driver calls on one of our own threads, unless the process has begun to exit.
pub(crate) fn unless_exiting<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Inside;
    impl Drop for Inside {
        fn drop(&mut self) {
            IN_DRIVER.fetch_sub(1, SeqCst);
        }
    }
    IN_DRIVER.fetch_add(1, SeqCst);
    let _inside = Inside;
    if EXITING.load(SeqCst) { Err(Error::Exiting) } else { calls() }
}
