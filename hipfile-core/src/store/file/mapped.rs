//! Fills a new part of a file's page cache from many threads at once.
//!
//! Buffered writes to one file take turns on its lock, and page faults on a mapping do not. We
//! never touch the mapping ourselves: the kernel copies into it, so a full disk or a truncated file
//! gives an error, not SIGBUS, and `pwrite` then takes over.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;

use rustix::mm::{Advice, ProtFlags};

use super::File;
use crate::base::Readable;
use crate::base::mapping::Mapping;
use crate::store::Store;

/// File systems on which allocated blocks and mapped writes are as dependable as `pwrite`.
const EXT4_AND_XFS: [u64; 2] = [0xef53, 0x5846_5342];

/// The part of a write that lies past the file's old end. A fault on older bytes would first read
/// them from the disk.
#[derive(Debug)]
pub(super) struct Extension(Mapping);

impl Extension {
    pub(super) fn new(file: &File, range: Range<u64>) -> Option<Self> {
        let kind = rustix::fs::fstatfs(file.buffered()).ok()?.f_type as u64;
        let start = range
            .start
            .max(file.current_len().ok()?)
            .next_multiple_of(rustix::param::page_size() as u64);
        let suits = EXT4_AND_XFS.contains(&kind) && !file.is_synchronous() && start < range.end;
        let mapping = Mapping::new(
            file.buffered(),
            suits.then_some(start..range.end)?,
            ProtFlags::READ | ProtFlags::WRITE,
        )
        .ok()?;
        // Each fault then brings in 2 MiB where the file system can, which is three times as fast.
        mapping.advise(start..range.end, Advice::LinuxHugepage);
        Some(Self(mapping))
    }

    /// Copies as many of the bytes as it can, from the start. The file has been extended over them.
    pub(super) fn fill(&self, offset: u64, bytes: Readable<'_>) -> usize {
        let len = bytes.size();
        let range = offset..offset + len as u64;
        let Some(to) = self.0.address_of(range.clone()) else { return 0 };
        let thread = rustix::thread::gettid().as_raw_pid();
        let vector = |base: usize| libc::iovec { iov_base: base as *mut c_void, iov_len: len };
        // One call faults them all in. It is only missing before Linux 5.14.
        self.0.advise(range.clone(), Advice::LinuxPopulateWrite);
        // SAFETY: both ranges are mapped, and only the kernel accesses them.
        let copied = unsafe {
            libc::process_vm_readv(thread, &vector(to), 1, &vector(bytes.address().0), 1, 0)
        };
        // Done here, on every worker, it does not fall to one thread at the end.
        self.0.advise(range, Advice::LinuxDontNeed);
        usize::try_from(copied).unwrap_or(0)
    }
}
