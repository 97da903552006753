//! Anonymous memory, zeroed and page-aligned, in huge pages where the kernel has them.
//!
//! A forked child does not inherit it. Otherwise a fork would make its pages copy-on-write. AMD's
//! driver then stops the GPU's queues and copies the pages, while a disk's DMA lands in the old ones.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::{ptr, thread};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{HostAddress, Writable, signals};
use crate::base::error::{self, Result};

const HUGE_PAGE: usize = 2 << 20;

/// An owned mapping. While a device or a worker uses it, it is handled by address alone.
#[derive(Debug)]
pub struct Region {
    mapping: usize,
    mapped: usize,
    address: usize,
    len: usize,
}

impl Region {
    /// Maps at least `len` bytes. No page is touched yet.
    pub fn new(len: usize) -> Result<Self> {
        let refuse =
            |reason: &dyn ToString| error::out_of_memory("host", len as u128, reason.to_string());
        if len > isize::MAX as usize {
            return Err(refuse(&"no address space is that large"));
        }
        let len = Self::size_for(len);
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = len + align - 1;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice replaces nothing.
        let mapping =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), mapped, access, MapFlags::PRIVATE) }
                .map_err(|errno| refuse(&errno))? as usize;
        let address = mapping.next_multiple_of(align);
        if len >= HUGE_PAGE {
            // SAFETY: the range is ours, and this advice changes no content. Failure costs speed.
            let _ = unsafe { mm::madvise(address as *mut c_void, len, Advice::LinuxHugepage) };
        }
        let region = Self { mapping, mapped, address, len };
        // SAFETY: the range is ours, and this advice changes no content.
        unsafe { mm::madvise(mapping as *mut c_void, mapped, Advice::LinuxDontFork) }
            .map_err(|errno| refuse(&errno))?;
        Ok(region)
    }

    /// The size of a region that is asked to hold `len` bytes.
    pub(crate) fn size_for(len: usize) -> usize {
        len.max(1).checked_next_multiple_of(rustix::param::page_size()).unwrap_or(usize::MAX)
    }

    /// The first byte's address.
    pub fn address(&self) -> HostAddress {
        HostAddress(self.address)
    }

    /// The size in bytes, rounded up to whole pages.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The bytes. A device that was given the address must have finished with it.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and initialised, and `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }

    /// The bytes, for threads that share them.
    pub fn shared_bytes(&self) -> Writable<'_> {
        // SAFETY: the range is mapped, and a reference to it needs `&mut self`.
        unsafe { Writable::new(self.address(), self.len) }
    }

    /// The word at `offset`, for a region whose users only access it atomically.
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.len, "a word is out of bounds");
        // SAFETY: the word is aligned and mapped, and a plain reference to it needs `&mut self`.
        unsafe { AtomicU64::from_ptr((self.address + offset) as *mut u64) }
    }

    /// Faults every page in, on up to `threads` threads. A driver would do it on one, which takes
    /// ten times as long as the pinning itself. Before Linux 5.14 it is left to the driver.
    pub(crate) fn populate(&self, threads: usize) {
        let share = self.len.div_ceil(threads).next_multiple_of(HUGE_PAGE);
        let populate_from = |start: usize| {
            let first = (self.address + start) as *mut c_void;
            // SAFETY: the range is ours, and this advice changes no content.
            let _ = unsafe {
                mm::madvise(first, share.min(self.len - start), Advice::LinuxPopulateWrite)
            };
        };
        thread::scope(|scope| {
            for start in (share..self.len).step_by(share) {
                let body = move || populate_from(start);
                // With no thread to be had, the driver faults this share in.
                let _ =
                    signals::blocked_during(|| thread::Builder::new().spawn_scoped(scope, body));
            }
            populate_from(0);
        });
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // In a forked child the addresses were left free, and may be another mapping's by now.
        if super::process::forked() {
            return;
        }
        // SAFETY: the mapping is ours, and its users have ended.
        let _ = unsafe { mm::munmap(self.mapping as *mut c_void, self.mapped) };
    }
}

/// A region that nobody else is using. Unlike a large `Vec`, it leaves the process when it is dropped,
/// whichever thread made it.
#[derive(Debug)]
pub struct Pages(Region);

impl Pages {
    /// At least `len` zeros.
    pub fn new(len: usize) -> Result<Self> {
        Region::new(len).map(Self)
    }
}

impl From<Region> for Pages {
    fn from(region: Region) -> Self {
        Self(region)
    }
}

impl From<Pages> for Region {
    fn from(pages: Pages) -> Self {
        pages.0
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and only `as_mut` can change it.
        unsafe { std::slice::from_raw_parts(self.0.address as *const u8, self.0.len) }
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}
