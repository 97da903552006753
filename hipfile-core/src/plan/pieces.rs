//! Cuts ranges into pieces, each one worker's job and at most one slot's worth. Pure.

use std::ops::Range;

/// A range of this size or more keeps its file alignment in the slot, so that it can go direct.
/// The padding is at most a sixteenth of it.
const LARGE_SPAN: usize = 64 << 10;

/// The usual alignment of a direct read, which a small range keeps if it has it.
const SECTOR: usize = 512;

/// The widest load of the copy kernel.
const VECTOR: usize = 16;

/// A range that is contiguous both in its file and in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The entry that it is a part of.
    pub entry: u32,
    /// That entry's file.
    pub store: u32,
    /// Where it starts in the file.
    pub offset: u64,
    /// Where it starts in the buffer.
    pub address: usize,
    /// Its size in bytes.
    pub len: usize,
}

/// The part of a span that lies in one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// As in the span.
    pub entry: u32,
    /// As in the span.
    pub store: u32,
    /// Where it starts in the file.
    pub offset: u64,
    /// Where it starts in the buffer.
    pub address: usize,
    /// Its size in bytes.
    pub len: u32,
    /// Where it is staged, from the start of its piece.
    pub staged_at: u32,
}

/// How to cut.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// The most bytes in a piece, padding included: a multiple of `align`, under 4 GiB.
    pub piece_bytes: usize,
    /// The most extents in a piece.
    pub piece_extents: usize,
    /// A power of two. Large spans are staged, and so cut, in step with this alignment of the file.
    pub align: usize,
}

/// Extents, grouped into pieces.
#[derive(Debug, Default)]
pub struct Plan {
    extents: Vec<Extent>,
    /// The index past each piece's last extent.
    ends: Vec<usize>,
}

impl Plan {
    /// Packs `spans` in the order given. Neighbours in a file stay neighbours in a slot, so that
    /// one system call moves them.
    pub fn new(spans: &[Span], cut: Cut) -> Self {
        let mut plan =
            Self { extents: Vec::with_capacity(spans.len() + spans.len() / 8), ends: Vec::new() };
        let (mut first, mut used) = (0, 0);
        for &(mut span) in spans {
            let large = span.len >= LARGE_SPAN;
            while span.len > 0 {
                let previous = plan.extents[first..].last();
                let follows = previous.is_some_and(|previous| {
                    previous.store == span.store
                        && previous.offset + u64::from(previous.len) == span.offset
                });
                let in_step =
                    |with: usize, align: usize| used + (with.wrapping_sub(used) & (align - 1));
                let at = match previous {
                    None => in_step(span.offset as usize, cut.align),
                    Some(_) if large => in_step(span.offset as usize, cut.align),
                    Some(_) if follows => used,
                    Some(_) if (span.offset as usize | span.len).is_multiple_of(SECTOR) => {
                        in_step(0, SECTOR)
                    }
                    Some(previous) if previous.address + previous.len as usize == span.address => {
                        used
                    }
                    Some(_) => in_step(span.address, VECTOR),
                };
                let room = cut.piece_bytes.saturating_sub(at);
                // Splitting a small range that stands alone would double its system calls.
                let fits = if large || follows { room > 0 } else { room >= span.len };
                if previous.is_some() && (!fits || plan.extents.len() - first >= cut.piece_extents)
                {
                    (first, used) = (plan.extents.len(), 0);
                    plan.ends.push(first);
                    continue;
                }
                let Span { entry, store, offset, address, .. } = span;
                let len = span.len.min(room);
                plan.extents.push(Extent {
                    entry,
                    store,
                    offset,
                    address,
                    len: len as u32,
                    staged_at: at as u32,
                });
                used = at + len;
                span = Span {
                    offset: offset + len as u64,
                    address: address + len,
                    len: span.len - len,
                    ..span
                };
            }
        }
        if plan.extents.len() > first {
            plan.ends.push(plan.extents.len());
        }
        plan
    }

    /// Makes each span, all of which are under 4 GiB, a piece of its own.
    pub fn one_each(spans: &[Span]) -> Self {
        let extent = |&Span { entry, store, offset, address, len }: &Span| Extent {
            entry,
            store,
            offset,
            address,
            len: len as u32,
            staged_at: 0,
        };
        Self { extents: spans.iter().map(extent).collect(), ends: (1..=spans.len()).collect() }
    }

    /// How many pieces there are.
    pub fn piece_count(&self) -> usize {
        self.ends.len()
    }

    /// The extents of one piece.
    pub fn piece(&self, index: usize) -> &[Extent] {
        self.pieces(index..index + 1)
    }

    /// The extents of several pieces in a row.
    pub fn pieces(&self, pieces: Range<usize>) -> &[Extent] {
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
