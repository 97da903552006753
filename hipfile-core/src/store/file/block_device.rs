//! The length of a block device, which `fstat` gives as zero.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use rustix::ioctl::{Getter, Opcode, ioctl, opcode};

use crate::base::error::{self, Result};

const BLKGETSIZE64: Opcode = opcode::read::<usize>(0x12, 114);

/// Unlike seeking to the end, this leaves the position alone, which the caller may share.
pub(super) fn len(device: BorrowedFd<'_>) -> Result<u64> {
    // SAFETY: on a block device, this request writes one `u64` and does nothing else.
    let len = unsafe { ioctl(device, Getter::<BLKGETSIZE64, u64>::new()) };
    len.map_err(|errno| error::os("BLKGETSIZE64", errno))
}
