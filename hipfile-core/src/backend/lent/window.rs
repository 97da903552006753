//! Pieces in a row that are lent together.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustix::mm::ProtFlags;

use crate::backend::Work;
use crate::base::DeviceAddress;
use crate::base::mapping::Mapping;
use crate::device::{LentCopy, Loan};
use crate::plan::{Extent, Plan};
use crate::store::file::FileSession;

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
    pub(crate) mapping: FileMapping,
}

/// The mapping that a job's windows on one file share. Making or removing a mapping waits for the
/// driver's pinning, and meanwhile stalls the workers that stage, so it must be rare.
#[derive(Clone, Debug, Default)]
pub(crate) struct FileMapping(Arc<OnceLock<Option<Arc<Mapping>>>>);

impl FileMapping {
    /// Maps all that the request wants of the file, unless that has been done or is refused.
    pub(crate) fn get(&self, session: &FileSession) -> Option<Arc<Mapping>> {
        let hull = session.demand.hull.clone();
        let map = || Mapping::new(session.file.buffered(), hull, ProtFlags::READ).ok();
        self.0.get_or_init(|| map().inspect(Mapping::keep_from_children).map(Arc::new)).clone()
    }
}

/// How far a job's windows have come.
#[derive(Debug, Default)]
pub(crate) struct Frontier {
    store: u32,
    /// The offset past the last page that has been lent of that store.
    lent_to: u64,
    mapping: Option<FileMapping>,
}

impl Frontier {
    /// Whether `shape` starts on a page that has been lent. A driver pins an address only once.
    pub(super) fn has_passed(&self, shape: &Shape) -> bool {
        shape.store == self.store && shape.pages().start < self.lent_to
    }

    /// Moves past `shape`, and gives the mapping of its file.
    pub(super) fn pass(&mut self, shape: &Shape) -> FileMapping {
        if shape.store != self.store {
            *self = Self { store: shape.store, ..Self::default() };
        }
        self.lent_to = shape.pages().end;
        self.mapping.get_or_insert_default().clone()
    }
}

/// What a window covers.
#[derive(Debug)]
pub(crate) struct Shape {
    /// Indexes of its job's plan.
    pub(crate) pieces: Range<usize>,
    /// An index of the request's stores.
    pub(crate) store: u32,
    pub(crate) hull: Range<u64>,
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

    /// The whole pages of the file that it touches.
    pub(super) fn pages(&self) -> Range<u64> {
        let page = rustix::param::page_size() as u64;
        self.hull.start / page * page..self.hull.end.next_multiple_of(page)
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
