//! Pieces in a row that are lent together.

use std::ops::Range;

use crate::backend::Work;
use crate::base::DeviceAddress;
use crate::device::{LentCopy, Loan};
use crate::plan::{Extent, Plan};
use crate::store::file::File;

/// A larger window is no cheaper for each byte, and holds up other threads' driver calls for
/// longer than this one's millisecond.
pub(super) const LARGEST: usize = 32 << 20;

/// A smaller window costs as much as staging it.
pub(super) const SMALLEST: usize = 2 << 20;

/// A window may span a gap of this size between ranges, such as a small tensor.
const LARGEST_GAP: u64 = 256 << 10;

/// A driver may make a smaller copy with the CPU, which must never touch the mapping.
const SMALLEST_COPY: usize = 128 << 10;

/// A window that is about to be lent.
#[derive(Debug)]
pub(crate) struct Window {
    pub(crate) shape: Shape,
    pub(crate) loan: Loan,
}

/// What a window covers.
#[derive(Debug)]
pub(crate) struct Shape {
    /// Indexes of its job's plan.
    pub(crate) pieces: Range<usize>,
    /// An index of the request's stores.
    pub(crate) store: u32,
    pub(super) hull: Range<u64>,
    pub(crate) copies: Vec<LentCopy>,
}

impl Shape {
    /// As many of the first of `pieces` as lie close together in one file, if they are worth
    /// lending. Several such windows fit in `limit`.
    pub(super) fn of_first(
        work: &Work,
        plan: &Plan,
        pieces: Range<usize>,
        limit: usize,
    ) -> Option<Self> {
        let largest = (limit / 4).clamp(SMALLEST, LARGEST) as u64;
        let Extent { store, offset: start, .. } = *plan.piece(pieces.clone().next()?).first()?;
        let mut end = start;
        let mut taken = pieces.start..pieces.start;
        for index in pieces {
            // Extents are in the file's order, but may overlap there.
            let reach = plan.piece(index).iter().try_fold(end, |end, extent| {
                let is_near =
                    extent.store == store && (start..=end + LARGEST_GAP).contains(&extent.offset);
                let counts = work.wanted(extent) == extent.len as usize;
                (is_near && counts).then(|| end.max(extent.end()))
            });
            let Some(reach) = reach.filter(|reach| reach - start <= largest) else { break };
            end = reach;
            taken.end += 1;
        }
        let copies = join(work, plan.pieces(taken.clone()));
        let is_worth_it = end - start >= SMALLEST as u64;
        (is_worth_it && copies.iter().all(|copy| copy.len >= SMALLEST_COPY)).then_some(Self {
            pieces: taken,
            store,
            hull: start..end,
            copies,
        })
    }

    /// The bytes that it moves.
    pub(crate) fn bytes(&self) -> usize {
        self.copies.iter().map(|copy| copy.len).sum()
    }
}

/// One copy for each stretch that is contiguous in the file and in one buffer.
fn join(work: &Work, extents: &[Extent]) -> Vec<LentCopy> {
    let buffer = |extent: &Extent| work.request.entries[extent.entry as usize].buffer;
    let are_neighbours = |first: &Extent, second: &Extent| {
        first.end() == second.offset
            && first.address + first.len as usize == second.address
            && buffer(first) == buffer(second)
    };
    let copy = |stretch: &[Extent]| LentCopy {
        offset: stretch[0].offset,
        address: DeviceAddress(stretch[0].address),
        len: stretch.iter().map(|extent| extent.len as usize).sum(),
    };
    extents.chunk_by(are_neighbours).map(copy).collect()
}

/// Tells whether a file has changed. A cut can zero pages that are lent, and the copy then reports
/// no failure. So a window's bytes only count if the file is the same before and after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    len: u64,
    changed_seconds: i64,
    changed_nanoseconds: u64,
}

impl Stamp {
    /// The file's stamp now, unless it no longer holds all of the window.
    pub(crate) fn of(file: &File, shape: &Shape) -> Option<Self> {
        let status = rustix::fs::fstat(file.buffered()).ok()?;
        let stamp = Self {
            len: status.st_size as u64,
            changed_seconds: status.st_ctime,
            changed_nanoseconds: status.st_ctime_nsec,
        };
        (shape.hull.end <= stamp.len).then_some(stamp)
    }
}
