//! Which tiles a slice needs, and where their bytes go in its destination.

use std::ops::Range;

use hipfile_core::tiles::TILE_BYTES;

use super::{bytes_of, tiles_of};
use crate::safetensors::TensorInfo;
use crate::safetensors::check::Layout;
use crate::safetensors::slice::{self, Grid, cut_at};

/// No span has more of a tensor.
pub(in crate::safetensors) const SPAN_BYTES: usize = 16 << 20;

/// Bytes of a tensor that are contiguous in a destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::safetensors) struct Share {
    pub(in crate::safetensors) bytes: Range<usize>,
    /// Where they start there.
    pub(in crate::safetensors) at: usize,
}

impl Share {
    pub(in crate::safetensors) fn in_destination(&self) -> Range<usize> {
        self.at..self.at + self.bytes.len()
    }

    fn part(&self, bytes: Range<usize>) -> Self {
        Self { at: self.at + (bytes.start - self.bytes.start), bytes }
    }
}

/// Tiles in a row that are decoded in scratch memory, and what the slice has of them.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::safetensors) struct Scattered {
    pub(in crate::safetensors) bytes: Range<usize>,
    pub(in crate::safetensors) shares: Vec<Share>,
}

impl Scattered {
    pub(in crate::safetensors) fn in_scratch(&self, share: &Share) -> Range<usize> {
        share.bytes.start - self.bytes.start..share.bytes.end - self.bytes.start
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::safetensors) struct Spans {
    /// Whole tiles, which can be decoded in the destination itself.
    pub(in crate::safetensors) whole: Vec<Share>,
    pub(in crate::safetensors) scattered: Vec<Scattered>,
}

/// How a slice's bytes become its destination's.
#[derive(Clone, Copy)]
pub(in crate::safetensors) enum Placing {
    AsTheyAre,
    Pitched(Layout),
    /// All go through scratch memory. Their places count as if their type were kept.
    Converted,
}

impl Spans {
    pub(in crate::safetensors) fn of(info: &TensorInfo, grids: &[Grid], placing: Placing) -> Self {
        let mut spans = Self::default();
        let Some(total) = grids.first().map(|first| grids.len() * first.bytes()) else {
            return spans;
        };
        let Layout { row_bytes, pitch } = match placing {
            Placing::Pitched(layout) => layout,
            _ => Layout { row_bytes: total, pitch: 0 },
        };
        let rows = cut_at(row_bytes, 0..total);
        for run in rows.flat_map(|row| slice::runs(grids, row)) {
            let start = (run.offset - info.offset()) as usize;
            let at = run.in_slice / row_bytes * pitch + run.in_slice % row_bytes;
            let share = Share { bytes: start..start + run.len, at };
            for bytes in cut_at(SPAN_BYTES, share.bytes.clone()) {
                match placing {
                    Placing::Converted => spans.scatter(share.part(bytes), info.bytes()),
                    _ => spans.add(share.part(bytes), info.bytes()),
                }
            }
        }
        spans
    }

    fn add(&mut self, share: Share, len: usize) {
        let Range { start, end } = share.bytes;
        let whole_end = if end == len { end } else { end - end % TILE_BYTES };
        let whole = start.next_multiple_of(TILE_BYTES)..whole_end;
        if whole.is_empty() {
            return self.scatter(share, len);
        }
        self.scatter(share.part(start..whole.start), len);
        self.scatter(share.part(whole.end..end), len);
        self.whole.push(share.part(whole));
    }

    fn scatter(&mut self, share: Share, len: usize) {
        if share.bytes.is_empty() {
            return;
        }
        let bytes = bytes_of(tiles_of(&share.bytes), len);
        let goes_on = |last: &&mut Scattered| {
            last.bytes.end >= bytes.start
                && last.bytes.start / SPAN_BYTES == bytes.start / SPAN_BYTES
        };
        match self.scattered.last_mut().filter(goes_on) {
            Some(last) => {
                last.bytes.end = bytes.end;
                last.shares.push(share);
            }
            None => self.scattered.push(Scattered { bytes, shares: vec![share] }),
        }
    }
}
