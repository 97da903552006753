//! A shared mapping of a part of a file. Only system calls use it, so it never raises SIGBUS.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::File;

#[derive(Debug)]
pub(super) struct Mapping {
    address: usize,
    /// Whole pages of the file.
    range: Range<u64>,
}

impl Mapping {
    pub(super) fn new(file: &File, range: Range<u64>, access: ProtFlags) -> Option<Self> {
        let page = rustix::param::page_size() as u64;
        let range = range.start / page * page..range.end.next_multiple_of(page);
        let len = (range.end - range.start) as usize;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let address = unsafe {
            mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file.buffered(), range.start)
        };
        Some(Self { address: address.ok()? as usize, range })
    }

    /// Where `range` is mapped, if all of it is.
    pub(super) fn address_of(&self, range: Range<u64>) -> Option<usize> {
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
