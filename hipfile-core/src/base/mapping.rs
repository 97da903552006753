//! A shared mapping of a part of a file. Touching it raises SIGBUS if the file has shrunk, so
//! only system calls may use it, unless the file is sealed against that.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

#[derive(Debug)]
pub(crate) struct Mapping {
    address: usize,
    /// Whole pages of the file.
    range: Range<u64>,
}

impl Mapping {
    pub(crate) fn new(
        fd: BorrowedFd<'_>,
        range: Range<u64>,
        access: ProtFlags,
    ) -> rustix::io::Result<Self> {
        let page = rustix::param::page_size() as u64;
        let range = range.start / page * page..range.end.next_multiple_of(page);
        let len = (range.end - range.start) as usize;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let address =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, range.start) };
        Ok(Self { address: address? as usize, range })
    }

    /// Gives the kernel advice on the pages that a range of the file touches. Advice is only ever
    /// about speed, so a refusal is ignored.
    pub(crate) fn advise(&self, range: Range<u64>, advice: Advice) {
        let start = range.start - range.start % rustix::param::page_size() as u64;
        let Some(address) = self.address_of(start..range.end) else { return };
        // SAFETY: the range lies in our shared mapping of a file. The advice that we give, dropping
        // pages included, changes none of its content.
        let _ =
            unsafe { mm::madvise(address as *mut c_void, (range.end - start) as usize, advice) };
    }

    /// Keeps it from a forked child, which would otherwise keep the file mapped.
    pub(crate) fn keep_from_children(&self) {
        self.advise(self.range.clone(), Advice::LinuxDontFork);
    }

    /// Where its first page is mapped.
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    /// Where `range` is mapped, if all of it is.
    pub(crate) fn address_of(&self, range: Range<u64>) -> Option<usize> {
        (self.range.start <= range.start && range.end <= self.range.end)
            .then(|| self.address + (range.start - self.range.start) as usize)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it.
        let _ = unsafe {
            mm::munmap(self.address as *mut c_void, (self.range.end - self.range.start) as usize)
        };
    }
}
