//! Finds where an allocation ends, at a cost that does not grow with its number of mappings.
//!
//! HIP tells of one mapping at a time, and one of PyTorch's expandable segments has thousands. So we
//! remember which addresses have been found to continue each other. The mappings that a transfer uses
//! are always asked about again, since a segment can shrink.

use std::collections::BTreeMap;
use std::ops::Range;

use hipfile::{PointerInfo, internals};
use parking_lot::Mutex;

use crate::failure::Result;

/// Past this many, all segments are forgotten. Each takes one walk to find again.
const MOST_SEGMENTS: usize = 1024;

/// The lowest known address of each segment, by the highest known end.
static SEGMENTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Where `base` is. Its allocation is followed to the end of `wanted`, which counts bytes from `base`.
pub(crate) fn locate(base: usize, wanted: Range<usize>) -> Result<PointerInfo> {
    let follow = |from: usize, len: usize| PointerInfo::of((base + from) as *const u8, len);
    let first = follow(0, 1)?;
    let Some(first_len) = first.bytes_following().filter(|len| *len < wanted.end) else {
        return Ok(first);
    };
    if follow(0, first_len + 1)?.bytes_following() == Some(first_len) {
        return Ok(first);
    }

    let known = known_around(base).unwrap_or(base..base + first_len);
    let mut from = wanted.start.min(wanted.end - 1).min(known.end - base - 1);
    let mut rest = follow(from, wanted.end - from)?;
    if rest.device_index() != first.device_index() {
        // The segment has shrunk.
        from = 0;
        rest = follow(0, wanted.end)?;
    }
    let len = from + rest.bytes_following().unwrap_or(0);
    let is_the_end = len < wanted.end;
    remember(&known, if is_the_end { base + len } else { known.end.max(base + len) });
    Ok(internals::followed_for(first, len))
}

fn known_around(address: usize) -> Option<Range<usize>> {
    let segments = SEGMENTS.lock();
    let (&end, &start) = segments.range(address + 1..).next()?;
    (start <= address).then_some(start..end)
}

/// Notes that the segment that was known as `known` goes on to `end`.
fn remember(known: &Range<usize>, end: usize) {
    let mut segments = SEGMENTS.lock();
    if segments.len() >= MOST_SEGMENTS {
        segments.clear();
    }
    segments.remove(&known.end);
    let start = segments.entry(end).or_insert(known.start);
    *start = known.start.min(*start);
}
