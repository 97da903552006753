//! Asks whether a part of a file is in the page cache, and leaves the cache as it was.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, pread, preadv2, retry_on_intr};
use rustix::mm::ProtFlags;

use super::File;
use crate::base::mapping::Mapping;
use crate::base::usage;
use crate::store::Store;

/// The most pages from the middle of a range that are sampled to judge all of it.
const SAMPLE: usize = 16;

/// How many probes must hit for a range to count as cached. One can hit a cold page, if the disk
/// fills it before the call has returned.
const PROBES: u64 = 3;

/// A probe that waits for storage is slow, so this many bytes after its miss count as cold too.
const MISS_REACH: u64 = 1 << 30;

/// That goes only for ranges of this size or more. Smaller ones are taken to be scattered.
const SEQUENTIAL: u64 = 64 << 10;

/// A mapping for `mincore`.
#[derive(Debug)]
pub(super) struct Window(Arc<Mapping>);

impl Window {
    fn map(file: &File, range: Range<u64>) -> Option<Self> {
        Mapping::new(file.buffered(), range, ProtFlags::READ).ok().map(Arc::new).map(Self)
    }

    /// Whether `mincore` tells the truth. For a file that we may not write, it calls every page
    /// resident, even one far past the end.
    fn is_honest(file: &File) -> bool {
        *file.shows_residency.get_or_init(|| {
            let beyond = file.current_len().unwrap_or(0) + (1 << 30);
            Self::map(file, beyond..beyond + 1).and_then(|window| window.holds(beyond..beyond + 1))
                == Some(false)
        })
    }

    /// A window on `range`, unless `mincore` would lie.
    pub(super) fn new(file: &File, range: Range<u64>) -> Option<Self> {
        Self::is_honest(file).then(|| Self::map(file, range))?
    }

    /// The same through a mapping that the file has already.
    pub(super) fn through(file: &File, mapping: &Arc<Mapping>) -> Option<Self> {
        Self::is_honest(file).then(|| Self(Arc::clone(mapping)))
    }

    /// What the pages from the middle of `range` say of it, if they are in the window.
    pub(super) fn residency(&self, range: Range<u64>) -> Option<Residency> {
        let is_cached = self.holds(range.start.midpoint(range.end)..range.end)?;
        Some(if is_cached { Residency::Cached } else { Residency::Cold })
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

/// What is known of a range. A wrong answer costs only speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Residency {
    Cached,
    Cold,
    /// The kernel will not say: `mincore` would lie, and no probe works.
    Unknown,
}

/// Tells whether ranges are cached by reading single bytes. A miss makes the kernel fetch that page,
/// which a later probe would take for a cached range. So the pages are chosen at random, and those
/// that were missed are dropped from the cache with the prober.
#[derive(Debug)]
pub(super) struct Prober {
    file: Arc<File>,
    /// The offset of each page that only a probe has asked for. None can be dropped at once,
    /// because the kernel keeps a page until the disk has filled it.
    missed: Mutex<BTreeSet<u64>>,
    /// Whether the file system has refused `RWF_NOWAIT`, as overlays and most network ones do.
    must_wait: AtomicBool,
    /// The range that the last slow probe is assumed to hold for.
    presumed_cold: Mutex<Range<u64>>,
}

/// The offsets of a random page from each of a few equal parts of `range`.
fn pages_to_probe(range: &Range<u64>) -> Vec<u64> {
    let page = rustix::param::page_size() as u64;
    let first = range.start / page;
    let pages = (range.end.div_ceil(page) - first).max(1);
    let parts = PROBES.min(pages);
    let part_pages = pages / parts;
    let random = RandomState::new();
    let choose = |part| (first + part * part_pages + random.hash_one(part) % part_pages) * page;
    (0..parts).map(choose).collect()
}

impl Prober {
    pub(super) fn new(file: &Arc<File>) -> Self {
        Self {
            file: Arc::clone(file),
            missed: Mutex::default(),
            must_wait: AtomicBool::new(false),
            presumed_cold: Mutex::default(),
        }
    }

    pub(super) fn residency(&self, range: Range<u64>) -> Residency {
        if !self.must_wait.load(Relaxed) {
            match self.probe_without_waiting(&range) {
                Some(residency) => return residency,
                None => self.must_wait.store(true, Relaxed),
            }
        }
        let is_sequential = range.end - range.start >= SEQUENTIAL;
        if is_sequential && self.presumed_cold.lock().contains(&range.start) {
            return Residency::Cold;
        }
        let residency = self.probe_by_waiting(&range).unwrap_or(Residency::Unknown);
        if is_sequential && residency == Residency::Cold {
            *self.presumed_cold.lock() = range.start..range.start + MISS_REACH;
        }
        residency
    }

    /// Has the kernel refuse each read that would wait, until one is refused.
    fn probe_without_waiting(&self, range: &Range<u64>) -> Option<Residency> {
        for offset in pages_to_probe(range) {
            let mut byte = [0];
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            match preadv2(self.file.buffered(), buffers, offset, ReadWriteFlags::NOWAIT) {
                Ok(_) => {}
                Err(Errno::AGAIN) => {
                    self.missed.lock().insert(offset);
                    return Some(Residency::Cold);
                }
                Err(_) => return None,
            }
        }
        Some(Residency::Cached)
    }

    /// Makes plain reads, and sees whether most of them put the thread to sleep. One may do so for
    /// a cached page, as when the file's attributes have expired.
    fn probe_by_waiting(&self, range: &Range<u64>) -> Option<Residency> {
        let pages = pages_to_probe(range);
        let mut misses = 0;
        for &offset in &pages {
            let sleeps = usage::sleeps()?;
            retry_on_intr(|| pread(self.file.buffered(), &mut [0], offset)).ok()?;
            if usage::sleeps()? > sleeps {
                self.missed.lock().insert(offset);
                misses += 1;
            }
            if 2 * misses > pages.len() {
                return Some(Residency::Cold);
            }
        }
        Some(Residency::Cached)
    }

    /// Leaves the pages of `range` in the cache, since the request itself reads them through it.
    pub(super) fn keep(&self, range: Range<u64>) {
        let start = range.start - range.start % rustix::param::page_size() as u64;
        self.missed.lock().extract_if(start..range.end, |_| true).for_each(drop);
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        let page = NonZeroU64::new(rustix::param::page_size() as u64);
        for &offset in self.missed.get_mut().iter() {
            let _ = fadvise(self.file.buffered(), offset, page, Advice::DontNeed);
        }
    }
}

#[test]
fn a_file_that_refuses_probes_is_not_taken_for_cached() {
    let named = tempfile::NamedTempFile::new().unwrap();
    let file = File::open(named.path(), rustix::fs::OFlags::WRONLY).unwrap();
    assert_eq!(Prober::new(&Arc::new(file)).residency(0..1 << 20), Residency::Unknown);
}
