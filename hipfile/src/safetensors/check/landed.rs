//! A slice that is being read: where each of its bytes is in its tensor, and in its destination.

use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::crc::BLOCK;
use hipfile_core::device::Place;
use hipfile_core::engine::Part;
use hipfile_core::order::{Operand, ViewMut};
use hipfile_core::plan::Request;

use crate::safetensors::TensorInfo;
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::slice::{self, Grid, Run};
use crate::{CachePolicy, RegisteredFile};

/// How a slice's bytes lie in a destination where they are not packed.
#[derive(Clone, Copy)]
pub(in crate::safetensors) struct Layout {
    pub(in crate::safetensors) row_bytes: usize,
    pub(in crate::safetensors) pitch: usize,
}

pub(in crate::safetensors) struct Landed {
    pub(super) info: TensorInfo,
    pub(super) checksums: Arc<[u32]>,
    pub(super) file: RegisteredFile,
    /// They are all of one size.
    grids: Vec<Grid>,
    destination: OwnedDestination,
    layout: Option<Layout>,
}

impl Landed {
    pub(in crate::safetensors) fn new(
        info: &TensorInfo,
        checksums: &Arc<[u32]>,
        file: &RegisteredFile,
        grids: Vec<Grid>,
        destination: OwnedDestination,
        layout: Option<Layout>,
    ) -> Self {
        Self {
            info: info.clone(),
            checksums: Arc::clone(checksums),
            file: file.clone(),
            grids,
            destination,
            layout,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.grids.len() * self.grids[0].bytes()
    }

    pub(super) fn place(&self) -> Place {
        self.destination.bytes().place()
    }

    /// The runs of these bytes of the slice in order, each with its range of the tensor's bytes.
    pub(super) fn runs(&self, bytes: Range<usize>) -> impl Iterator<Item = (Run, Range<usize>)> {
        slice::runs(&self.grids, bytes).map(|run| {
            let start = (run.offset - self.info.offset()) as usize;
            (run, start..start + run.len)
        })
    }

    /// Each range of the slice's bytes that is whole blocks of its tensor, with the first one's number.
    pub(super) fn whole_blocks(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        // Millions of short rows would take long to look through.
        let first_row = self.grids[0].row_bytes;
        let searched = if first_row < BLOCK && first_row < self.bytes() { 0 } else { self.bytes() };
        self.runs(0..searched).filter_map(|(run, in_tensor)| {
            let (start, end) = (in_tensor.start.next_multiple_of(BLOCK), in_tensor.end);
            let end = if end == self.info.bytes() { end } else { end - end % BLOCK };
            let in_slice = |at: usize| run.in_slice + (at - in_tensor.start);
            (start < end).then(|| (in_slice(start)..in_slice(end), start / BLOCK))
        })
    }

    /// Where these bytes of the slice are in its destination, each part with its place in the slice.
    fn places(&self, bytes: Range<usize>) -> impl Iterator<Item = (usize, ViewMut<'_>)> {
        let packed = Layout { row_bytes: self.bytes(), pitch: 0 };
        let Layout { row_bytes, pitch } = self.layout.unwrap_or(packed);
        let destination = self.destination.bytes();
        slice::cut_at(row_bytes, bytes).map(move |part| {
            let start = part.start / row_bytes * pitch + part.start % row_bytes;
            (part.start, destination.part(start..start + part.len()))
        })
    }

    /// These bytes of the slice as parts to be summed, of which the first has `position`.
    pub(super) fn parts(
        &self,
        bytes: Range<usize>,
        position: u64,
    ) -> impl Iterator<Item = Part<'_>> {
        let first = bytes.start;
        self.places(bytes).map(move |(start, place)| Part {
            bytes: *place,
            position: position + (start - first) as u64,
        })
    }

    /// Adds the entries that read these bytes of the slice again. The page cache may be at fault, so
    /// they go around it.
    pub(super) fn add_reads(&self, bytes: Range<usize>, request: &mut Request) {
        let file = self.file.with_cache_policy(CachePolicy::Bypass);
        for Run { offset, in_slice, len } in slice::runs(&self.grids, bytes) {
            for (start, place) in self.places(in_slice..in_slice + len) {
                let offset = offset + (start - in_slice) as u64;
                request.push(file.exact_item(Operand::Destination(place), offset));
            }
        }
    }
}
