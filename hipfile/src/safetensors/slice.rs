//! A part of a tensor on disk, and where its bytes lie.

use std::ops::Range;

use hipfile_core::base::cast::Cast;
use hipfile_core::base::error;

use super::{Dtype, TensorInfo};
use crate::{Error, Result};

/// A range of a tensor on each of its axes. Its elements are read in row-major order.
#[derive(Clone, Debug)]
pub struct TensorSlice<'a> {
    info: &'a TensorInfo,
    /// The first index on each axis.
    starts: Vec<usize>,
    shape: Vec<usize>,
    /// The type that it is loaded as.
    dtype: Dtype,
}

impl<'a> From<&'a TensorInfo> for TensorSlice<'a> {
    fn from(info: &'a TensorInfo) -> Self {
        let shape = info.shape().to_vec();
        Self { info, starts: vec![0; shape.len()], shape, dtype: info.dtype() }
    }
}

impl TensorInfo {
    /// The part of it that lies in `range` along `axis`.
    ///
    /// # Errors
    /// As for [`TensorSlice::narrow`].
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<TensorSlice<'_>> {
        TensorSlice::from(self).narrow(axis, range)
    }

    /// All of it, to be loaded as `dtype`.
    ///
    /// # Errors
    /// As for [`TensorSlice::cast`].
    pub fn cast(&self, dtype: Dtype) -> Result<TensorSlice<'_>> {
        TensorSlice::from(self).cast(dtype)
    }
}

/// Rows of a slice that are evenly spaced in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Grid {
    pub(super) offset: u64,
    pub(super) rows: usize,
    pub(super) row_bytes: usize,
    pub(super) pitch: usize,
}

impl Grid {
    /// One row, with these bytes of the tensor that starts at `tensor_offset`.
    pub(super) fn of_bytes(tensor_offset: u64, bytes: Range<usize>) -> Self {
        let offset = tensor_offset + bytes.start as u64;
        Self { offset, rows: 1, row_bytes: bytes.len(), pitch: bytes.len() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.rows * self.row_bytes
    }
}

/// Bytes of a slice that are contiguous in its file.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) offset: u64,
    /// Where they start among the slice's bytes.
    pub(super) in_slice: usize,
    pub(super) len: usize,
}

/// The runs of some of the bytes of a slice that has these grids, in order.
pub(super) fn runs(grids: &[Grid], bytes: Range<usize>) -> impl Iterator<Item = Run> {
    let Grid { rows, row_bytes, pitch, .. } = grids[0];
    cut_at(row_bytes, bytes).map(move |part| {
        let row = part.start / row_bytes;
        let in_grid = row % rows * pitch + part.start % row_bytes;
        Run {
            offset: grids[row / rows].offset + in_grid as u64,
            in_slice: part.start,
            len: part.len(),
        }
    })
}

/// Cuts the grids of a slice into parts of at most `most` bytes, each of which is grids of one size.
/// A long row is cut at multiples of that size from `tensor_offset`, where its tensor starts.
pub(super) fn cut_grids(grids: &[Grid], tensor_offset: u64, most: usize) -> Vec<Vec<Grid>> {
    let Grid { rows, row_bytes, pitch, .. } = grids[0];
    if grids[0].bytes() <= most {
        return grids.chunks(most / grids[0].bytes()).map(Vec::from).collect();
    }
    let rows_at_once = (most / row_bytes).max(1);
    let mut parts = Vec::new();
    for grid in grids {
        for row in (0..rows).step_by(rows_at_once) {
            let offset = grid.offset + (row * pitch) as u64;
            if row_bytes <= most {
                parts.push(vec![Grid { offset, rows: rows_at_once.min(rows - row), ..*grid }]);
                continue;
            }
            let start = (offset - tensor_offset) as usize;
            let pieces = cut_at(most, start..start + row_bytes);
            parts.extend(pieces.map(|bytes| vec![Grid::of_bytes(tensor_offset, bytes)]));
        }
    }
    parts
}

/// Cuts `bytes` at each multiple of `size`.
pub(super) fn cut_at(size: usize, bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let units = bytes.start / size..bytes.end.div_ceil(size);
    let parts =
        units.map(move |unit| bytes.start.max(unit * size)..bytes.end.min((unit + 1) * size));
    parts.filter(|part| !part.is_empty())
}

impl<'a> TensorSlice<'a> {
    /// The part of this slice that lies in `range` along `axis`. The range counts from the slice's
    /// own start.
    ///
    /// # Errors
    /// There is no such axis, the range does not lie on it, or it would cut a byte in two.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        let side = self.side(axis)?;
        if range.start > range.end || range.end > side {
            return Err(self.refusal(format!("so {range:?} does not lie on axis {axis}")));
        }
        let before = self.clone();
        self.starts[axis] += range.start;
        self.shape[axis] = range.len();
        if !self.is_whole_bytes() {
            return Err(before.refusal(format!("and would be cut inside a byte along axis {axis}")));
        }
        Ok(self)
    }

    /// This slice, to be loaded as `dtype`. Values round to the nearest and ties to even, as in
    /// PyTorch. They are converted on the GPU, through at most 160 MiB of its memory, or else by the CPUs.
    /// On a stream, each plan takes up to 80 MiB of its own.
    ///
    /// # Errors
    /// It is not the tensor's own type, and one of the two is none of `F16`, `BF16` and `F32`.
    pub fn cast(self, dtype: Dtype) -> Result<Self> {
        let slice = Self { dtype, ..self };
        let (name, stored) = (slice.info.name(), slice.info.dtype());
        if dtype != stored && slice.conversion().is_none() {
            let reason = format!(
                "{name:?} is {stored}, and cannot become {dtype}; only F16, BF16 and F32 convert"
            );
            return Err(error::invalid("cast", reason));
        }
        Ok(slice)
    }

    /// The type that it is loaded as.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its change of type, if it has one.
    pub(super) fn conversion(&self) -> Option<Cast> {
        let (from, to) = (self.info.dtype().as_float()?, self.dtype.as_float()?);
        (from != to).then_some(Cast { from, to })
    }

    /// The tensor that it is a part of.
    pub fn info(&self) -> &'a TensorInfo {
        self.info
    }

    /// Its size along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size in bytes, once it has been loaded.
    pub fn bytes(&self) -> usize {
        let stored = self.stored_bytes();
        self.conversion().map_or(stored, |cast| cast.converted_len(stored))
    }

    /// Its size in its file.
    pub(super) fn stored_bytes(&self) -> usize {
        if self.is_empty() { 0 } else { self.bits_of(&self.shape) / 8 }
    }

    /// Its size along `axis`, which it must have.
    pub(super) fn side(&self, axis: usize) -> Result<usize> {
        self.shape.get(axis).copied().ok_or_else(|| self.refusal(format!("with no axis {axis}")))
    }

    /// The bits in one row along its last axis.
    pub(super) fn row_bits(&self) -> usize {
        self.bits_of(self.shape.last_chunk::<1>().map_or(&[], |last| last))
    }

    pub(super) fn refusal(&self, why: String) -> Error {
        let name = self.info.name();
        error::invalid("slice", format!("{name:?} has the shape {:?}, {why}", self.shape))
    }

    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The bits in a block with these sides. In a slice that is not empty, that is at most the
    /// tensor's bits, which the header bounds.
    fn bits_of(&self, sides: &[usize]) -> usize {
        sides.iter().product::<usize>() * self.info.dtype().bits()
    }

    /// The bits from one index to the next along `axis`, in the file.
    fn step_bits(&self, axis: usize) -> usize {
        self.bits_of(&self.info.shape()[axis + 1..])
    }

    /// The last axis that has been narrowed. From there on, the slice is contiguous in the file.
    fn last_cut(&self) -> Option<usize> {
        (0..self.shape.len()).rev().find(|axis| self.shape[*axis] != self.info.shape()[*axis])
    }

    fn start_bits(&self) -> usize {
        self.starts.iter().enumerate().map(|(axis, start)| start * self.step_bits(axis)).sum()
    }

    fn is_whole_bytes(&self) -> bool {
        let Some(cut) = self.last_cut().filter(|_| !self.is_empty()) else { return true };
        let steps = (0..cut).filter(|axis| self.shape[*axis] > 1).map(|axis| self.step_bits(axis));
        let mut bits = steps.chain([self.start_bits(), self.bits_of(&self.shape[cut..])]);
        bits.all(|bits| bits % 8 == 0)
    }

    /// Where its bytes lie, in their order.
    pub(super) fn grids(&self) -> impl Iterator<Item = Grid> + use<> {
        let mut first = Grid { offset: self.info.offset(), rows: 1, row_bytes: 0, pitch: 0 };
        // The side and the step of each axis that one grid cannot cover, the last axis first.
        let mut outer: Vec<(usize, usize)> = Vec::new();
        if !self.is_empty() {
            let cut = self.last_cut().unwrap_or(0);
            first.offset += (self.start_bits() / 8) as u64;
            first.row_bytes = self.bits_of(&self.shape[cut..]) / 8;
            first.pitch = first.row_bytes;
            for axis in (0..cut).rev().filter(|axis| self.shape[*axis] > 1) {
                let (side, step) = (self.shape[axis], self.step_bits(axis) / 8);
                if first.rows == 1 {
                    first = Grid { rows: side, pitch: step, ..first };
                } else if outer.is_empty() && step == first.rows * first.pitch {
                    first.rows *= side;
                } else {
                    outer.push((side, step));
                }
            }
        }
        let count = if self.is_empty() { 0 } else { outer.iter().map(|(side, _)| side).product() };
        (0..count).map(move |mut number: usize| {
            let mut offset = first.offset;
            for (side, step) in &outer {
                offset += (number % side * step) as u64;
                number /= side;
            }
            Grid { offset, ..first }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets<'a>(grids: impl IntoIterator<Item = &'a Grid>) -> Vec<u64> {
        let row = |grid: &Grid, row: usize| {
            let start = grid.offset + (row * grid.pitch) as u64;
            start..start + grid.row_bytes as u64
        };
        grids
            .into_iter()
            .flat_map(|grid| (0..grid.rows).flat_map(move |it| row(grid, it)))
            .collect()
    }

    #[test]
    fn cut_grids_have_the_same_bytes_in_order() {
        let grid = |offset| Grid { offset, rows: 5, row_bytes: 12, pitch: 20 };
        let grids = [grid(104), grid(304), grid(504)];
        for most in [4, 8, 12, 28, 60, 130, 1000] {
            let parts = cut_grids(&grids, 100, most);
            assert_eq!(offsets(parts.iter().flatten()), offsets(&grids));
            assert!(parts.iter().all(|part| offsets(part).len() <= most));
        }
    }
}
