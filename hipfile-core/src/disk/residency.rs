//! Asks whether a part of a file is in the page cache, without bringing it in.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::IoSliceMut;
use std::ops::Range;
use std::ptr;

use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::File;

/// How many pages from the middle of a range speak for all of it.
const SAMPLE: usize = 16;

/// A mapping for `mincore`. It is never touched, so it cannot fault.
#[derive(Debug)]
pub(super) struct Window {
    address: usize,
    pages: Range<u64>,
}

impl Window {
    fn map(file: &File, range: Range<u64>) -> Option<Self> {
        let page = page_size() as u64;
        let pages = range.start / page..range.end.div_ceil(page);
        let len = ((pages.end - pages.start) * page) as usize;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let address = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                ProtFlags::READ,
                MapFlags::SHARED,
                file.buffered(),
                pages.start * page,
            )
        };
        Some(Self { address: address.ok()? as usize, pages })
    }

    /// A window on `range`, unless `mincore` would lie. For a file that we may not write, it
    /// calls every page resident, even one far past the end.
    pub(super) fn new(file: &File, range: Range<u64>) -> Option<Self> {
        let honest = file.shows_residency.get_or_init(|| {
            let beyond = file.current_len().unwrap_or(0) + (1 << 30);
            Self::map(file, beyond..beyond + 1).and_then(|window| window.holds(beyond))
                == Some(false)
        });
        honest.then(|| Self::map(file, range))?
    }

    fn holds(&self, offset: u64) -> Option<bool> {
        let first = (offset / page_size() as u64).checked_sub(self.pages.start)? as usize;
        let count = ((self.pages.end - self.pages.start) as usize).checked_sub(first)?.min(SAMPLE);
        let mut states = [0u8; SAMPLE];
        let start = (self.address + first * page_size()) as *mut c_void;
        // SAFETY: the pages are inside the mapping, and `states` has a byte for each.
        let status = unsafe { libc::mincore(start, count * page_size(), states.as_mut_ptr()) };
        (status == 0).then(|| 2 * states.iter().filter(|state| *state & 1 != 0).count() > count)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let len = (self.pages.end - self.pages.start) as usize * page_size();
        // SAFETY: the mapping is ours, and nothing points into it.
        let _ = unsafe { mm::munmap(self.address as *mut c_void, len) };
    }
}

/// Whether `range` seems to be cached. A wrong answer costs only speed.
pub(super) fn is_cached(file: &File, window: Option<&Window>, range: Range<u64>) -> bool {
    let middle = range.start.midpoint(range.end);
    window.and_then(|window| window.holds(middle)).unwrap_or_else(|| {
        // This can start a little readahead, so it is the second choice.
        let mut byte = [0];
        let buffers = &mut [IoSliceMut::new(&mut byte)];
        preadv2(file.buffered(), buffers, middle, ReadWriteFlags::NOWAIT) != Err(Errno::AGAIN)
    })
}
