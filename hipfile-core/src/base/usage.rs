//! What the kernel has counted for one of our threads.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::time::Duration;

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

fn of_this_thread() -> Option<libc::rusage> {
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the call fills in one `rusage`, which is only read if it has.
    unsafe {
        let status = libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        (status == 0).then(|| usage.assume_init())
    }
}

/// How often the calling thread has given up its CPU to wait for something, if the kernel will say.
/// Being preempted does not count.
pub(crate) fn sleeps() -> Option<u64> {
    of_this_thread().map(|usage| usage.ru_nvcsw as u64)
}

/// How many bytes the calling thread has asked of storage. What the page cache had does not count.
pub(crate) fn bytes_fetched() -> u64 {
    const UNIT: u64 = 512;
    of_this_thread().map_or(0, |usage| usage.ru_inblock as u64 * UNIT)
}

/// How long the calling thread has been on a CPU.
pub(crate) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Whether a thread of this process is on a CPU or in line for one. It is false if `/proc` will
/// not say.
pub(crate) fn is_runnable(thread: Pid) -> bool {
    let status = std::fs::read(format!("/proc/self/task/{thread}/stat")).unwrap_or_default();
    // The state follows the thread's name, which is in brackets and may contain any byte.
    status.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" R"))
}

#[test]
fn a_thread_that_waits_is_told_from_one_that_runs() {
    let this_thread = rustix::thread::gettid();
    assert!(is_runnable(this_thread));
    let before = sleeps();
    std::thread::spawn(move || super::backoff::poll(|| !is_runnable(this_thread))).join().unwrap();
    assert!(sleeps() > before);
}
