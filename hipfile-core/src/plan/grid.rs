//! Finds overlaps among many ranges, and puts them in order, without sorting.
//!
//! The ranges of a batch are mostly whole blocks of some size. One bit for each such block then
//! says what is used, and all the bits fit in a CPU's cache.

use std::ops::Range;

const WORD_BITS: u64 = u64::BITS as u64;

/// With more cells than this for each range, the bits outgrow the cache, and a sort is faster.
const CELLS_PER_RANGE: u128 = 64;

/// The largest power of two that divides each of some numbers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Grain {
    /// The bits that are set in any of them.
    bits: u64,
}

impl Grain {
    #[inline]
    pub(super) fn include(&mut self, number: u64) {
        self.bits |= number;
    }

    fn log2(self) -> u32 {
        self.bits.trailing_zeros().min(u64::BITS - 1)
    }
}

/// Which cells of one buffer or store are used.
#[derive(Debug)]
pub(super) struct Grid {
    /// Where the first cell starts.
    origin: u64,
    cell_log2: u32,
    words: Vec<u64>,
}

impl Grid {
    /// An empty grid for each of `spaces`, unless they have too many cells for `range_count` ranges.
    /// Each range must start and end a multiple of `grain` from the start of its space.
    pub(super) fn for_each(
        spaces: impl Iterator<Item = Range<u64>> + Clone,
        grain: Grain,
        range_count: usize,
    ) -> Option<Vec<Self>> {
        let cell_log2 = grain.log2();
        let cells = |space: &Range<u64>| (space.end - space.start) >> cell_log2;
        let all_cells: u128 = spaces.clone().map(|space| u128::from(cells(&space))).sum();
        let empty = |space: Range<u64>| Self {
            origin: space.start,
            cell_log2,
            words: vec![0; cells(&space).div_ceil(WORD_BITS) as usize],
        };
        (all_cells <= range_count as u128 * CELLS_PER_RANGE).then(|| spaces.map(empty).collect())
    }

    /// Marks `range` as used, and says whether all of it was free. If not, the grid is of no more use.
    #[inline]
    pub(super) fn occupy(&mut self, range: Range<u64>) -> bool {
        let mut cell = (range.start - self.origin) >> self.cell_log2;
        let end = (range.end - self.origin) >> self.cell_log2;
        while cell < end {
            let first_bit = cell % WORD_BITS;
            let count = (end - cell).min(WORD_BITS - first_bit);
            let mask = u64::MAX >> (WORD_BITS - count) << first_bit;
            let word = &mut self.words[(cell / WORD_BITS) as usize];
            if *word & mask != 0 {
                return false;
            }
            *word |= mask;
            cell += count;
        }
        true
    }

    /// Adds the used bytes to `ranges`, in order, and with ranges that touch joined.
    pub(super) fn list(&self, ranges: &mut Vec<Range<u64>>) {
        // The start of the range that has not ended yet.
        let mut open = None;
        // A last, empty word ends a range that reaches the end of the grid.
        for (index, word) in (0..).zip(self.words.iter().chain([&0])) {
            let cells_before = word << 1 | u64::from(open.is_some());
            let mut edges = word ^ cells_before;
            while edges != 0 {
                let cell = index * WORD_BITS + u64::from(edges.trailing_zeros());
                let position = self.origin + (cell << self.cell_log2);
                match open.take() {
                    Some(start) => ranges.push(start..position),
                    None => open = Some(position),
                }
                edges &= edges - 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::once;

    use proptest::prelude::*;

    use super::*;
    use crate::order::normalize;

    #[test]
    fn a_few_ranges_in_a_large_space_get_no_grid() {
        let mut grain = Grain::default();
        grain.include(4096);
        assert!(Grid::for_each(once(0..1 << 32), grain, 16_384).is_some());
        assert!(Grid::for_each(once(0..1 << 32), grain, 16_383).is_none());
    }

    proptest! {
        #[test]
        fn a_grid_agrees_with_comparing_and_sorting(
            origin in 0..5000u64,
            block in 1..20u64,
            blocks in prop::collection::vec((0..400u64, prop_oneof![1..4u64, 1..150u64]), 1..12),
            slack in prop_oneof![Just(0), 0..100u64],
        ) {
            let mut grain = Grain::default();
            let mut ranges = Vec::new();
            for (first, count) in blocks {
                grain.include(first * block);
                grain.include(count * block);
                ranges.push(origin + first * block..origin + (first + count) * block);
            }
            let end = ranges.iter().map(|range| range.end).max().unwrap() + slack;
            let mut grid = Grid::for_each(once(origin..end), grain, 10_000).unwrap().remove(0);
            for (index, range) in ranges.iter().enumerate() {
                let is_apart = |other: &Range<u64>| other.end <= range.start || range.end <= other.start;
                let is_free = ranges[..index].iter().all(is_apart);
                prop_assert_eq!(grid.occupy(range.clone()), is_free);
                if !is_free {
                    return Ok(());
                }
                let mut listed = Vec::new();
                grid.list(&mut listed);
                prop_assert_eq!(&listed[..], &normalize(ranges[..=index].to_vec())[..]);
            }
        }
    }
}
