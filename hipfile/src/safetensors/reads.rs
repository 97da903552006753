//! A load's reads: how its slices are grouped into plans, and those that are under way.

use std::collections::VecDeque;

use super::{Model, TensorSlice};
use crate::{Completion, Result};

/// What an allocation has, and kernels therefore count on.
pub(super) const TENSOR_ALIGN: usize = 256;

/// The bytes that a slice takes up among others in one allocation.
pub(super) fn room_for(slice: &TensorSlice<'_>) -> usize {
    slice.bytes().next_multiple_of(TENSOR_ALIGN)
}

/// Slices that are read by one plan.
pub(super) struct Group<'a> {
    pub(super) slices: &'a [TensorSlice<'a>],
    /// How many closed shards it opens.
    pub(super) reopened: usize,
}

impl<'a> Group<'a> {
    /// The first of `slices`, and more until it has `enough` bytes or would open too many shards.
    /// The slices of a shard are neighbours.
    pub(super) fn first(
        model: &Model,
        slices: &'a [TensorSlice<'a>],
        enough: usize,
        most_reopened: usize,
    ) -> Self {
        let mut bytes = 0;
        let mut reopened = 0;
        let mut previous_shard = None;
        for (index, slice) in slices.iter().enumerate() {
            let shard = slice.info().shard;
            let reopens = previous_shard != Some(shard) && model.shards[shard].is_closed();
            if (index > 0 && bytes >= enough) || (reopens && reopened == most_reopened) {
                return Self { slices: &slices[..index], reopened };
            }
            bytes += slice.bytes();
            reopened += usize::from(reopens);
            previous_shard = Some(shard);
        }
        Self { slices, reopened }
    }
}

#[derive(Debug)]
struct Read {
    completion: Completion,
    slices: usize,
    reopened: usize,
}

/// Reads under way, the oldest first. Those still unfinished when this is dropped are cancelled.
#[derive(Debug, Default)]
pub(super) struct Reads {
    reads: VecDeque<Read>,
    reopened: usize,
}

impl Reads {
    pub(super) fn add(&mut self, completion: Completion, group: &Group<'_>) {
        let Group { slices, reopened } = *group;
        self.reopened += reopened;
        self.reads.push_back(Read { completion, slices: slices.len(), reopened });
    }

    /// How many closed shards they have open.
    pub(super) fn reopened(&self) -> usize {
        self.reopened
    }

    /// Waits for the oldest, if there is one, and says how many slices it has read.
    pub(super) fn finish_oldest(&mut self) -> Result<Option<usize>> {
        let Some(Read { completion, slices, reopened }) = self.reads.pop_front() else {
            return Ok(None);
        };
        self.reopened -= reopened;
        completion.wait().map(|_| Some(slices))
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        self.reads.iter().for_each(|read| read.completion.cancel());
        self.reads.drain(..).for_each(|read| drop(read.completion.wait()));
    }
}
