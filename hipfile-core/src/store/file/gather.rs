//! Unaligned reads that must stay out of the page cache, such as the rows of a column slice.
//!
//! Read through the cache, their edges and its readahead would bring in the whole file. So the
//! blocks around them are read directly, and their bytes are picked out of those.

use std::ops::Range;

use super::FileSession;
use crate::base::region::Region;
use crate::base::{Direction, HostBytes};
use crate::store::{CachePolicy, Run, Session, Stopped};

/// A disk reads a gap of this size in about the time that another call would take.
const LARGEST_GAP: u64 = 32 << 10;

/// No run joins a read that would then be longer than this.
const LONGEST_READ: u64 = 1 << 20;

impl FileSession {
    /// Whether a direct read can take `run` as it is.
    pub(super) fn is_aligned(&self, run: Run<'_>) -> bool {
        let alignment = self.file.alignment;
        (run.offset as usize | run.bytes.size()).is_multiple_of(alignment.read)
            && run.bytes.address().0.is_multiple_of(alignment.memory)
    }

    /// Whether `run` is a read that only gathering keeps out of the cache.
    pub(super) fn is_kept_out(&self, run: Run<'_>) -> bool {
        self.demand.policy == CachePolicy::Bypass
            && run.bytes.direction() == Direction::Read
            && !self.is_aligned(run)
            && self.file.direct().is_some()
    }

    pub(super) fn should_gather(&self, runs: &[Run<'_>]) -> bool {
        runs.len() > 1 && runs.iter().any(|run| self.is_kept_out(*run))
    }

    /// Reads the runs, and gives `ended` the index and the result of each.
    pub(super) fn gather(
        &self,
        runs: &[Run<'_>],
        ended: &mut dyn FnMut(usize, Result<usize, Stopped>),
    ) {
        let mut scratch: Option<Region> = None;
        let mut first = 0;
        while first < runs.len() {
            let (count, blocks) = self.cluster(&runs[first..]);
            let len = (blocks.end - blocks.start) as usize;
            if scratch.as_ref().is_none_or(|region| region.size() < len) {
                scratch = Region::new(len).ok();
            }
            let fetched = scratch.as_ref().and_then(|region| {
                let bytes = region.shared_bytes().slice(0..len);
                let run = Run { offset: blocks.start, bytes: HostBytes::Destination(bytes) };
                Some(bytes.slice(0..self.transfer(run).ok()?))
            });
            for (index, run) in runs.iter().enumerate().skip(first).take(count) {
                let start = (run.offset - blocks.start) as usize;
                let end = start + run.bytes.size();
                match (fetched, run.bytes) {
                    (Some(fetched), HostBytes::Destination(to)) if end <= fetched.size() => {
                        to.copy_from(*fetched.slice(start..end));
                        ended(index, Ok(to.size()));
                    }
                    // Read alone, a run finds out whether the failure or the file's end is its own.
                    _ => ended(index, self.transfer(*run)),
                }
            }
            first += count;
        }
    }

    /// How many of the first `runs` one read should cover, and its whole blocks.
    fn cluster(&self, runs: &[Run<'_>]) -> (usize, Range<u64>) {
        let block = self.file.alignment.read as u64;
        let start = runs[0].offset / block * block;
        let mut end = runs[0].range().end;
        let mut count = 1;
        for run in &runs[1..] {
            let is_near = (start..=end + LARGEST_GAP).contains(&run.offset);
            if !is_near || run.range().end - start > LONGEST_READ {
                break;
            }
            end = end.max(run.range().end);
            count += 1;
        }
        (count, start..end.next_multiple_of(block))
    }
}
