//! Many reads in flight from one thread, where the kernel allows io_uring.
//!
//! This only ever speeds up the usual case. A read that does not end whole here is left undone,
//! and `pread` then makes it, or finds out why it cannot be made.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};

use super::Scattered;
use crate::base::backoff::Backoff;

/// With a dozen workers, this is several times the depth at which a disk peaks.
const DEPTH: usize = 32;

thread_local! {
    /// `None` where io_uring is blocked or has failed.
    static RING: RefCell<Option<IoUring>> = RefCell::new(IoUring::new(DEPTH as u32).ok());
}

/// Makes as many of the reads as it can, all at once.
///
/// # Safety
/// Each read's memory is mapped, and no Rust reference forbids writing it.
pub(crate) unsafe fn read_scattered(reads: &mut [Scattered<'_>]) {
    RING.with_borrow_mut(|ring| {
        // SAFETY: passed on from the caller.
        ring.take_if(|ring| !unsafe { run(ring, reads) });
    });
}

/// Returns, once the kernel has no read left in hand, whether the ring can be used again.
unsafe fn run(ring: &mut IoUring, reads: &mut [Scattered<'_>]) -> bool {
    let (mut queued, mut ended, mut healthy) = (0, 0, true);
    let backoff = Backoff::new();
    loop {
        while healthy && queued < reads.len() && queued - ended < DEPTH {
            let Scattered { fd, address, len, offset, .. } = reads[queued];
            let entry =
                opcode::Read::new(types::Fd(fd.as_raw_fd()), address as *mut u8, len as u32)
                    .offset(offset);
            // SAFETY: the memory and the descriptor outlive this call, and it outlasts the read.
            match unsafe { ring.submission().push(&entry.build().user_data(queued as u64)) } {
                Ok(()) => queued += 1,
                Err(_) => break,
            }
        }
        // A ring that has failed is never entered again, so what it had not submitted stays so.
        let unsubmitted = if healthy { 0 } else { ring.submission().len() };
        if ended + unsubmitted == queued {
            return healthy;
        }
        if healthy {
            healthy = ring
                .submit_and_wait(1)
                .err()
                .is_none_or(|error| error.kind() == std::io::ErrorKind::Interrupted);
        } else {
            backoff.pause();
        }
        for completion in ring.completion() {
            let read = &mut reads[completion.user_data() as usize];
            read.done = usize::try_from(completion.result()) == Ok(read.len);
            ended += 1;
        }
    }
}
