//! Many reads in flight from one thread, where the kernel allows io_uring.
//!
//! This only ever speeds up the usual case. A read that does not end whole here is left undone,
//! and `pread` then makes it, or finds out why it cannot be made.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types};

use crate::base::Writable;
use crate::base::backoff::Backoff;

/// With a dozen workers, this is several times the depth at which a disk peaks.
const DEPTH: usize = 32;

thread_local! {
    /// `None` where io_uring is blocked or has failed.
    static RING: RefCell<Option<IoUring>> = RefCell::new(IoUring::new(DEPTH as u32).ok());
}

/// One of many small reads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Read<'a> {
    pub(super) fd: BorrowedFd<'a>,
    pub(super) offset: u64,
    pub(super) bytes: Writable<'a>,
}

/// Makes as many of the reads as it can, all at once. Returns how many bytes each one gave.
pub(super) fn read_all(reads: &[Read<'_>]) -> Vec<usize> {
    let mut counts = vec![0; reads.len()];
    RING.with_borrow_mut(|ring| {
        ring.take_if(|ring| !run(ring, reads, &mut counts));
    });
    counts
}

/// Returns, once the kernel has no read left in hand, whether the ring can be used again.
fn run(ring: &mut IoUring, reads: &[Read<'_>], counts: &mut [usize]) -> bool {
    let mut queued = 0;
    let mut ended = 0;
    let mut is_healthy = true;
    let backoff = Backoff::new();
    loop {
        while is_healthy && queued < reads.len() && queued - ended < DEPTH {
            let Read { fd, offset, bytes } = reads[queued];
            let to = bytes.address().0 as *mut u8;
            let read = opcode::Read::new(types::Fd(fd.as_raw_fd()), to, bytes.size() as u32);
            let entry = read.offset(offset).build().user_data(queued as u64);
            // SAFETY: the memory and the descriptor outlive this call, and it outlasts the read.
            match unsafe { ring.submission().push(&entry) } {
                Ok(()) => queued += 1,
                Err(_) => break,
            }
        }
        // A ring that has failed is never entered again, so what it had not submitted stays so.
        let unsubmitted = if is_healthy { 0 } else { ring.submission().len() };
        if ended + unsubmitted == queued {
            return is_healthy;
        }
        if is_healthy {
            let failure = ring.submit_and_wait(1).err();
            is_healthy =
                failure.is_none_or(|error| error.kind() == std::io::ErrorKind::Interrupted);
        } else {
            backoff.pause();
        }
        for completion in ring.completion() {
            counts[completion.user_data() as usize] = completion.result().max(0) as usize;
            ended += 1;
        }
    }
}
