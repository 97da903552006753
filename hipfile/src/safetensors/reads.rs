//! A load's reads: groups of slices, and those that are under way.

use std::collections::VecDeque;

use super::{Model, TensorSlice};
use crate::{Completion, Result};

/// What an allocation has, and kernels therefore count on.
pub(super) const TENSOR_ALIGN: usize = 256;

/// The bytes that a slice takes up among others in one allocation.
pub(super) fn padded_bytes(slice: &TensorSlice<'_>) -> usize {
    slice.bytes().next_multiple_of(TENSOR_ALIGN)
}

/// The counts of the slices that one plan reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group {
    pub(super) slices: usize,
    pub(super) bytes: usize,
    /// How many closed shards it opens, if the slices of a shard are neighbours.
    pub(super) reopened: usize,
    last_shard: Option<usize>,
}

impl Group {
    /// This group with one more of `model`'s slices.
    pub(super) fn with(self, model: &Model, slice: &TensorSlice<'_>) -> Self {
        let shard = slice.info().shard;
        let reopens = self.last_shard != Some(shard) && model.shards[shard].may_be_closed();
        Self {
            slices: self.slices + 1,
            bytes: self.bytes + slice.bytes(),
            reopened: self.reopened + usize::from(reopens),
            last_shard: Some(shard),
        }
    }
}

/// Reads under way, the oldest first. Those still unfinished when this is dropped are cancelled.
#[derive(Debug, Default)]
pub(super) struct Reads(VecDeque<(Completion, Group)>);

impl Reads {
    pub(super) fn add(&mut self, completion: Completion, group: Group) {
        self.0.push_back((completion, group));
    }

    /// How many closed shards they have open.
    pub(super) fn reopened(&self) -> usize {
        self.0.iter().map(|(_, group)| group.reopened).sum()
    }

    /// Waits for the oldest, if there is one, and returns its group.
    pub(super) fn finish_oldest(&mut self) -> Result<Option<Group>> {
        self.0.pop_front().map(|(completion, group)| completion.wait().map(|_| group)).transpose()
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        self.0.iter().for_each(|(completion, _)| completion.cancel());
        self.0.drain(..).for_each(|(completion, _)| drop(completion.wait()));
    }
}
