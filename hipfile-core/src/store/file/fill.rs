//! Brings parts of a file into the page cache, in the largest folios that its file system has.
//!
//! Plain reads from many threads look random to the kernel, which then caches small pages. That takes
//! up to ten times the CPU, and later reads of them are half as fast. A fault on a mapping that asks
//! for huge pages reads a whole block instead. The kernel takes the fault for us, so a file that has
//! shrunk gives an error and not SIGBUS.

use std::ops::Range;

use rustix::mm::{Advice, ProtFlags};

use super::fill_cost::Metered;
use super::interceptor::Method;
use super::residency::Residency;
use super::{File, FileSession};
use crate::base::mapping::Mapping;
use crate::store::Caching;

/// What one fault reads. It is the size of a huge page.
const BLOCK: u64 = 2 << 20;

/// A mapping whose faults read whole blocks.
#[derive(Debug)]
pub(super) struct Filler(Mapping);

impl Filler {
    fn new(file: &File, range: Range<u64>) -> Option<Self> {
        let mapping = Mapping::new(file.buffered(), range.clone(), ProtFlags::READ).ok()?;
        mapping.advise(range, Advice::LinuxHugepage);
        Some(Self(mapping))
    }

    /// Waits until the cache has the blocks that these ranges touch. If this fails, the read that
    /// follows brings in the bytes, or finds out why it cannot.
    fn fetch(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let mut last_block = None;
        for range in ranges {
            for block in range.start / BLOCK..range.end.div_ceil(BLOCK) {
                if last_block.replace(block) != Some(block) {
                    let offset = range.start.max(block * BLOCK);
                    self.0.advise(offset..offset + 1, Advice::LinuxPopulateRead);
                }
            }
        }
    }
}

impl FileSession {
    /// Fetches the blocks of these ranges.
    pub(super) fn fill(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let map = || Filler::new(&self.file, self.demand.hull.clone());
        let filler = self.file.takes_short_cuts().then(|| self.filler.get_or_init(map).as_ref());
        if let Some(filler) = filler.flatten() {
            let note = |range: &Range<u64>| {
                self.file.note_moved(Method::Fill, (range.end - range.start) as usize);
            };
            filler.fetch(ranges.inspect(note));
        }
    }

    /// Fetches the blocks of a run that is about to be read through the cache, if the cache lacks it.
    /// The caller keeps the result until it has read the run.
    #[inline]
    pub(super) fn fill_for(&self, range: Range<u64>, caching: Caching) -> Option<Metered> {
        let needs_fetch = match caching {
            Caching::Fits => self.fills(),
            Caching::UseRequested | Caching::NoDirectDescriptor => {
                let is_large = range.end - range.start >= super::choice::LARGE_RUN;
                let is_cached = || self.seen_residency(range.clone()) == Some(Residency::Cached);
                is_large && self.fills() && !is_cached()
            }
            _ => false,
        };
        // Once filling has begun, a run that is found cached was most likely read ahead by it.
        let is_metered = needs_fetch || (caching == Caching::Cached && self.filler.get().is_some());
        let len = range.end - range.start;
        let metered =
            is_metered.then(|| Metered::begin(self.file.id.device, len, self.demand.threads));
        if needs_fetch {
            self.fill(std::iter::once(range));
        }
        metered
    }
}
