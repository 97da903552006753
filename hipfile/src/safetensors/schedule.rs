//! How a load into new memory groups its tensors into requests, and how far ahead it starts them.
//! The groups grow, so that each is allocated while the one before is read.

use std::collections::VecDeque;
use std::mem::take;

use super::reads::Group;
use super::{Model, TensorSlice, shard};

/// Reading starts once this much has been allocated. It is enough for the page cache to be lent.
pub(super) const FIRST_GROUP_BYTES: usize = 64 << 20;

/// With this many groups in a budget, two are read while one is used.
const GROUPS_IN_BUDGET: usize = 3;

/// One model's group that can take more tensors.
#[derive(Debug)]
struct Filling<T> {
    model_address: usize,
    enough_bytes: usize,
    group: Group,
    members: Vec<T>,
}

/// Says which tensors to allocate and read next. Its caller does both, and knows each tensor as a `T`.
#[derive(Debug)]
pub struct Schedule<T> {
    /// Each group of a model is this many times as large as the one before.
    growth: usize,
    most_members: usize,
    budget: usize,
    most_reopened: usize,
    filling: Vec<Filling<T>>,
    waiting: VecDeque<(Group, Vec<T>)>,
    /// These two are sums over the groups that have started and not finished.
    bytes: usize,
    reopened: usize,
}

impl<T> Schedule<T> {
    /// For tensors that a framework allocates. Those of unfinished groups take at most `budget`
    /// bytes, except that a larger tensor is read alone.
    pub fn for_framework(budget: usize) -> Self {
        Self {
            growth: 2,
            most_members: usize::MAX,
            budget,
            most_reopened: shard::most_reopened(),
            filling: Vec::new(),
            waiting: VecDeque::new(),
            bytes: 0,
            reopened: 0,
        }
    }

    /// For tensors that the driver allocates. Each group has a mapping of its own, so there should
    /// be few, but small tensors take longer to allocate than to read.
    pub(super) fn for_driver() -> Self {
        Self { growth: 4, most_members: 256, ..Self::for_framework(usize::MAX) }
    }

    /// Adds `member`, which stands for one of `model`'s slices.
    pub fn push(&mut self, model: &Model, slice: &TensorSlice<'_>, member: T) {
        let model_address = std::ptr::from_ref(model).addr();
        let known = self.filling.iter().rposition(|it| it.model_address == model_address);
        let index = known.unwrap_or_else(|| {
            let (enough_bytes, group) = (FIRST_GROUP_BYTES, Group::default());
            self.filling.push(Filling { model_address, enough_bytes, group, members: Vec::new() });
            self.filling.len() - 1
        });
        let larger = self.filling[index].group.with(model, slice);
        if larger.bytes > self.budget / GROUPS_IN_BUDGET || larger.reopened > self.most_reopened {
            self.close(index);
        }
        let Filling { enough_bytes, group, members, .. } = &mut self.filling[index];
        *group = group.with(model, slice);
        members.push(member);
        if group.bytes >= *enough_bytes || members.len() == self.most_members {
            self.close(index);
        }
    }

    /// Lets the groups that are not full start too.
    pub fn flush(&mut self) {
        (0..self.filling.len()).for_each(|index| self.close(index));
        self.filling.clear();
    }

    fn close(&mut self, index: usize) {
        let Filling { enough_bytes, group, members, .. } = &mut self.filling[index];
        if !members.is_empty() {
            self.waiting.push_back((take(group), take(members)));
            *enough_bytes = enough_bytes.saturating_mul(self.growth);
        }
    }

    /// The next group and its members, if the budget and the descriptors let it start now.
    pub fn start_next(&mut self) -> Option<(Group, Vec<T>)> {
        let (next, _) = self.waiting.front()?;
        let (bytes, reopened) = (self.bytes + next.bytes, self.reopened + next.reopened);
        if (self.bytes > 0 && bytes > self.budget) || reopened > self.most_reopened {
            return None;
        }
        (self.bytes, self.reopened) = (bytes, reopened);
        self.waiting.pop_front()
    }

    /// Says that a group which has started has been read.
    pub fn finish(&mut self, group: Group) {
        self.bytes -= group.bytes;
        self.reopened -= group.reopened;
    }
}
