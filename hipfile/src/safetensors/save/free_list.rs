//! Free ranges of one allocation.

use std::collections::VecDeque;
use std::ops::Range;

use super::image::DATA_ALIGN;

/// Sorted ranges, none of which is empty or touches another.
#[derive(Debug, Default)]
pub(super) struct FreeList(VecDeque<Range<usize>>);

impl FreeList {
    pub(super) fn of(size: usize) -> Self {
        let mut free = Self::default();
        free.add(0..size);
        free
    }

    pub(super) fn size(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// Takes the first bytes, up to `most` of them, that lie in a row.
    pub(super) fn take(&mut self, most: usize) -> Option<Range<usize>> {
        let first = self.0.front_mut().filter(|_| most > 0)?;
        let taken = first.start..first.start + most.min(first.len());
        first.start = taken.end;
        if first.start == first.end {
            self.0.pop_front();
        }
        Some(taken)
    }

    /// How many bytes to leave out, so that the next lies in its page as `offset` does in its own.
    pub(super) fn padding_for(&self, offset: usize) -> usize {
        self.0.front().map_or(0, |first| offset.wrapping_sub(first.start) % DATA_ALIGN)
    }

    /// Adds bytes that it does not have.
    pub(super) fn add(&mut self, mut range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let mut index = self.0.partition_point(|free| free.start < range.start);
        if let Some(next) = self.0.get(index).filter(|next| next.start == range.end) {
            range.end = next.end;
            self.0.remove(index);
        }
        if index > 0 && self.0[index - 1].end == range.start {
            index -= 1;
            range.start = self.0[index].start;
            self.0.remove(index);
        }
        self.0.insert(index, range);
    }

    /// Moves all of `other` here.
    pub(super) fn absorb(&mut self, other: &mut Self) {
        other.0.drain(..).for_each(|range| self.add(range));
    }
}

#[test]
fn ranges_that_come_back_in_any_order_are_one_again() {
    for order in [[0, 1, 2], [2, 0, 1], [1, 2, 0], [2, 1, 0]] {
        let mut free = FreeList::of(30);
        let taken = [10, 10, 99].map(|most| free.take(most).unwrap());
        assert_eq!(free.take(1), None);
        order.into_iter().for_each(|index| free.add(taken[index].clone()));
        assert_eq!(free.take(99), Some(0..30));
    }
}
