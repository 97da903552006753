//! Cuts ranges into pieces, each one worker's job and at most one slot's worth.

use std::ops::Range;

use super::Request;
use crate::base::error::Result;
use crate::base::heap;
use crate::device::table::Table;

/// A range of this size or more keeps its file alignment in the slot, so that it can go direct.
/// The padding is at most a sixteenth of it.
pub(super) const LARGE_SPAN: usize = 64 << 10;

/// The usual alignment of a direct read, which a small range keeps if it has it.
const SECTOR: usize = 512;

/// The widest load of the copy kernel.
const VECTOR: usize = 16;

/// A piece is not made smaller than this to find work for more threads: waking one costs as much
/// as reading that much from the cache.
pub(crate) const MIN_PIECE: usize = 256 << 10;

/// The most extents in a piece. At a few microseconds each, that is about a full piece's time.
/// They fill two launches of the copy kernel, and one more would take a third.
pub(crate) const MAX_EXTENTS: usize = 2 * Table::ROWS;

/// A piece is not closed with fewer extents than this to find work for more threads.
const MIN_EXTENTS: usize = 16;

/// A range that is contiguous both in its store and in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// The entry that it is a part of.
    pub(crate) entry: u32,
    /// That entry's store.
    pub(crate) store: u32,
    /// Where it starts in the store.
    pub(crate) offset: u64,
    /// Where it starts in the buffer.
    pub(crate) address: usize,
    pub(crate) len: usize,
}

impl Span {
    /// The bytes in `part`, which counts from the span's start.
    #[inline]
    pub(crate) fn part(self, part: Range<usize>) -> Self {
        let offset = self.offset + part.start as u64;
        Self { offset, address: self.address + part.start, len: part.len(), ..self }
    }
}

/// The part of a span that lies in one piece. The first five fields are as in a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) entry: u32,
    pub(crate) store: u32,
    pub(crate) offset: u64,
    pub(crate) address: usize,
    pub(crate) len: u32,
    /// Where it is staged, from the start of its piece.
    pub(crate) staged_at: u32,
}

impl Extent {
    /// All of a span that is under 4 GiB.
    #[inline]
    pub(crate) fn new(span: Span, staged_at: usize) -> Self {
        let Span { entry, store, offset, address, len } = span;
        Self { entry, store, offset, address, len: len as u32, staged_at: staged_at as u32 }
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        let Self { entry, store, offset, address, len, .. } = *self;
        Span { entry, store, offset, address, len: len as usize }
    }

    /// The bytes in `part`, which counts from the extent's start.
    pub(crate) fn part(&self, part: Range<usize>) -> Self {
        Self::new(self.span().part(part.clone()), self.staged_at as usize + part.start)
    }

    /// The offset past its last byte.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }
}

/// How to cut.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    /// The most bytes in a piece, padding included: a power of two, from `align` to 2 GiB.
    pub(crate) piece_bytes: usize,
    /// The most extents in a piece.
    pub(crate) piece_extents: usize,
    /// A power of two. Large spans are staged, and so cut, in step with this alignment of the store.
    pub(crate) align: usize,
}

/// How much there is to cut.
#[derive(Clone, Copy)]
struct Amount {
    spans: usize,
    bytes: usize,
}

impl Cut {
    /// Cuts `spans` so that each of `workers` has two pieces, of at most `largest` bytes each.
    pub(crate) fn shared_by(workers: usize, spans: &[Span], largest: usize, align: usize) -> Self {
        let amount = Amount { spans: spans.len(), bytes: total_len(spans) };
        Self::for_amount(workers, amount, largest, align)
    }

    /// The same for all of a request, whose spans are not known yet.
    pub(crate) fn for_request(workers: usize, request: &Request, largest: usize) -> Self {
        let amount = Amount { spans: request.range_count(), bytes: request.bytes() };
        Self::for_amount(workers, amount, largest, request.alignment())
    }

    fn for_amount(workers: usize, amount: Amount, largest: usize, align: usize) -> Self {
        let shares = 2 * workers;
        let piece_bytes = (amount.bytes / shares).next_power_of_two().max(MIN_PIECE).min(largest);
        Self {
            piece_bytes,
            piece_extents: (amount.spans / shares).clamp(MIN_EXTENTS, MAX_EXTENTS),
            align: align.min(piece_bytes / 4),
        }
    }
}

/// Asking for a plan's memory costs two system calls, so it is done once in this many ranges.
pub(super) const MEMORY_CHECK_STEP: usize = 1 << 16;

/// Refuses to let a request grow from `ranges` by `more`, if its plan would not fit in memory.
#[inline]
pub(super) fn check_memory_for_plan(ranges: usize, more: usize) -> Result<()> {
    /// A range is a span and an extent, and a list that has grown may be half empty.
    const BYTES_PER_RANGE: usize = 2 * (size_of::<Span>() + size_of::<Extent>());
    let total = ranges + more;
    if total / MEMORY_CHECK_STEP == ranges / MEMORY_CHECK_STEP {
        return Ok(());
    }
    heap::check_room(total * BYTES_PER_RANGE, "plan so many ranges or rows")
}

pub(crate) fn total_len(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// Extents, grouped into pieces.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    extents: Vec<Extent>,
    /// The index past each piece's last extent.
    ends: Vec<usize>,
}

/// Where in its piece to stage `span`, after the `previous` extent. `None` if it needs a new piece.
#[inline]
fn position_after(previous: &Extent, span: &Span, is_large: bool, cut: Cut) -> Option<usize> {
    let used = (previous.staged_at + previous.len) as usize;
    let in_step = |with: usize, align: usize| used + (with.wrapping_sub(used) & (align - 1));
    let follows_in_store = previous.store == span.store && previous.end() == span.offset;
    let follows_in_buffer = previous.address + previous.len as usize == span.address;
    let position = if is_large {
        in_step(span.offset as usize, cut.align)
    } else if follows_in_store {
        used
    } else if (span.offset as usize | span.len).is_multiple_of(SECTOR) {
        in_step(0, SECTOR)
    } else if follows_in_buffer {
        used
    } else {
        in_step(span.address, VECTOR)
    };
    // Splitting a small range that stands alone would double its system calls.
    let needed = if is_large || follows_in_store { 1 } else { span.len };
    (position + needed <= cut.piece_bytes).then_some(position)
}

/// Whether `spans` are best cut at the multiples of a piece's size in their stores. Each piece then has
/// whole folios of the page cache, which two workers would otherwise wait for, or write back, in turn.
/// It costs one short piece for each store.
fn is_long_and_gapless(spans: &[Span]) -> bool {
    const LONG: usize = 32 << 20;
    let is_gapless = |spans: &[Span]| {
        spans.array_windows().all(|[first, next]| first.offset + first.len as u64 == next.offset)
    };
    let mut by_store = spans.chunk_by(|first, next| first.store == next.store);
    by_store.all(|spans| is_gapless(spans) && total_len(spans) >= LONG)
}

impl Plan {
    /// Packs `spans` in the order given. Neighbours in a store stay neighbours in a slot, so that
    /// one system call moves them.
    pub(crate) fn new(spans: &[Span], cut: Cut) -> Self {
        let mut extents: Vec<Extent> = Vec::with_capacity(spans.len() + spans.len() / 8);
        let mut ends = Vec::new();
        // The index of the open piece's first extent.
        let mut first = 0;
        let start_align = if is_long_and_gapless(spans) { cut.piece_bytes } else { cut.align };
        for &(mut span) in spans {
            let is_large = span.len >= LARGE_SPAN;
            while span.len > 0 {
                let previous = extents.last().filter(|_| extents.len() - first < cut.piece_extents);
                let position =
                    previous.and_then(|previous| position_after(previous, &span, is_large, cut));
                if position.is_none() && !extents.is_empty() {
                    first = extents.len();
                    ends.push(first);
                }
                let position = position.unwrap_or(span.offset as usize & (start_align - 1));
                let len = span.len.min(cut.piece_bytes - position);
                extents.push(Extent::new(span.part(0..len), position));
                span = span.part(len..span.len);
            }
        }
        if !extents.is_empty() {
            ends.push(extents.len());
        }
        Self { extents, ends }
    }

    /// Makes each span, all of which are under 4 GiB, a piece of its own.
    pub(crate) fn one_each(spans: &[Span]) -> Self {
        let extents = spans.iter().map(|span| Extent::new(*span, 0)).collect();
        Self { extents, ends: (1..=spans.len()).collect() }
    }

    /// A plan of only these pieces.
    pub(crate) fn copy_of(&self, pieces: Range<usize>) -> Self {
        let first = pieces.start.checked_sub(1).map_or(0, |before| self.ends[before]);
        let ends = self.ends[pieces.clone()].iter().map(|end| end - first).collect();
        Self { extents: self.pieces(pieces).to_vec(), ends }
    }

    pub(crate) fn piece_count(&self) -> usize {
        self.ends.len()
    }

    /// The extents of one piece.
    pub(crate) fn piece(&self, index: usize) -> &[Extent] {
        self.pieces(index..index + 1)
    }

    /// The extents of several pieces in a row.
    pub(crate) fn pieces(&self, pieces: Range<usize>) -> &[Extent] {
        let start_of = |piece: usize| piece.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.extents[start_of(pieces.start)..start_of(pieces.end)]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn span(offset: u64, address: usize, len: usize) -> Span {
        Span { entry: 0, store: 0, offset, address, len }
    }

    const CUT: Cut = Cut { piece_bytes: 2 << 20, piece_extents: 512, align: 4096 };

    #[test]
    fn a_large_unaligned_range_is_cut_at_aligned_offsets() {
        let plan = Plan::new(&[span(4097, 0, 5 << 20)], CUT);
        let starts: Vec<_> =
            plan.pieces(0..3).iter().map(|extent| (extent.offset, extent.staged_at)).collect();
        assert_eq!(starts, [(4097, 1), (4096 + (2 << 20), 0), (4096 + (4 << 20), 0)]);
    }

    #[test]
    fn a_long_run_of_ranges_is_cut_at_multiples_of_a_piece() {
        let plan = Plan::new(&[span(9000, 0, 3 << 20), span(9000 + (3 << 20), 64, 30 << 20)], CUT);
        let starts: Vec<_> = (0..3).map(|index| plan.piece(index)[0].offset).collect();
        assert_eq!(starts, [9000, 2 << 20, 4 << 20]);
    }

    #[test]
    fn neighbours_in_a_file_are_neighbours_in_the_slot() {
        let plan = Plan::new(&[span(10, 9000, 100), span(110, 5, 7), span(117, 300, 1 << 20)], CUT);
        let staged: Vec<_> = plan.piece(0).iter().map(|extent| extent.staged_at).collect();
        assert_eq!(staged, [10, 110, 117]);
    }

    fn spans() -> impl Strategy<Value = Vec<Span>> {
        let len = prop_oneof![0..600usize, (0..20usize).prop_map(|n| n * 512), 0..400_000usize];
        let gap = || prop_oneof![Just(0usize), Just(512), 0..9000usize];
        prop::collection::vec((gap(), gap(), len), 0..24).prop_map(|steps| {
            let (mut offset, mut address) = (0, 0);
            let place = |(entry, (file_gap, memory_gap, len)): (u32, (usize, usize, usize))| {
                let placed =
                    Span { entry, ..span((offset + file_gap) as u64, address + memory_gap, len) };
                (offset, address) = (offset + file_gap + len, address + memory_gap + len);
                placed
            };
            (0..).zip(steps).map(place).collect()
        })
    }

    proptest! {
        #[test]
        fn pieces_cover_each_span_once_and_fit_their_slots(
            spans in spans(), pages in 1..80usize, piece_extents in 1..9usize,
        ) {
            let cut = Cut { piece_bytes: pages * 4096, piece_extents, align: 4096 };
            let plan = Plan::new(&spans, cut);
            for index in 0..plan.piece_count() {
                prop_assert!((1..=piece_extents).contains(&plan.piece(index).len()));
                let mut used = 0;
                for extent in plan.piece(index) {
                    prop_assert!(extent.len > 0 && extent.staged_at >= used);
                    used = extent.staged_at + extent.len;
                    if spans[extent.entry as usize].len >= LARGE_SPAN {
                        prop_assert_eq!(u64::from(extent.staged_at) % 4096, extent.offset % 4096);
                    }
                }
                prop_assert!(used as usize <= cut.piece_bytes);
            }
            let mut joined: Vec<Span> = Vec::new();
            for extent in plan.pieces(0..plan.piece_count()) {
                let len = extent.len as usize;
                match joined.last_mut().filter(|last| last.entry == extent.entry) {
                    Some(last) => {
                        prop_assert_eq!(extent.offset, last.offset + last.len as u64);
                        prop_assert_eq!(extent.address, last.address + last.len);
                        last.len += len;
                    }
                    None => joined.push(Span { entry: extent.entry, ..span(extent.offset, extent.address, len) }),
                }
            }
            prop_assert_eq!(joined, spans.into_iter().filter(|span| span.len > 0).collect::<Vec<_>>());
        }
    }
}
