//! Asks whether a part of a file is in the page cache, without bringing it in.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::IoSliceMut;
use std::ops::Range;

use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::ProtFlags;

use super::File;
use crate::util::mapping::Mapping;

/// The most pages from the middle of a range that speak for all of it.
const SAMPLE: usize = 16;

/// A mapping for `mincore`.
#[derive(Debug)]
pub(super) struct Window(Mapping);

impl Window {
    fn map(file: &File, range: Range<u64>) -> Option<Self> {
        Mapping::new(file.buffered(), range, ProtFlags::READ).ok().map(Self)
    }

    /// A window on `range`, unless `mincore` would lie. For a file that we may not write, it
    /// calls every page resident, even one far past the end.
    pub(super) fn new(file: &File, range: Range<u64>) -> Option<Self> {
        let honest = file.shows_residency.get_or_init(|| {
            let beyond = file.current_len().unwrap_or(0) + (1 << 30);
            Self::map(file, beyond..beyond + 1).and_then(|window| window.holds(beyond..beyond + 1))
                == Some(false)
        });
        honest.then(|| Self::map(file, range))?
    }

    /// Whether most of the first pages of `range` are resident.
    fn holds(&self, range: Range<u64>) -> Option<bool> {
        let page = rustix::param::page_size();
        let count = ((range.end - range.start) as usize).div_ceil(page).clamp(1, SAMPLE);
        let start = range.start - range.start % page as u64;
        let address = self.0.address_of(start..start + (count * page) as u64)?;
        let mut states = [0u8; SAMPLE];
        // SAFETY: the pages are inside the mapping, and `states` has a byte for each.
        let status =
            unsafe { libc::mincore(address as *mut c_void, count * page, states.as_mut_ptr()) };
        (status == 0).then(|| 2 * states.iter().filter(|state| *state & 1 != 0).count() > count)
    }
}

/// Whether `range` seems to be cached. A wrong answer costs only speed.
pub(super) fn is_cached(file: &File, window: Option<&Window>, range: Range<u64>) -> bool {
    let middle = range.start.midpoint(range.end);
    window.and_then(|window| window.holds(middle..range.end)).unwrap_or_else(|| {
        // This can start a little readahead, so it is the second choice.
        let mut byte = [0];
        let buffers = &mut [IoSliceMut::new(&mut byte)];
        preadv2(file.buffered(), buffers, middle, ReadWriteFlags::NOWAIT) != Err(Errno::AGAIN)
    })
}
