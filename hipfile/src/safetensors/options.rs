//! Which of a model's tensors to load, and which share of each.

use std::collections::BTreeSet;
use std::fmt;

use hipfile_core::base::error;

use super::{Checking, Dtype, LoadPlan, Model, TensorInfo, TensorSlice};
use crate::{CachePolicy, Device, Error, Priority, Result};

/// Chooses something, or nothing, for each tensor.
type Choice<'a, T> = Box<dyn Fn(&TensorInfo) -> Option<T> + Send + Sync + 'a>;

/// What to load, and how.
#[derive(Default)]
#[must_use]
pub struct LoadOptions<'a> {
    names: Option<BTreeSet<String>>,
    split: Option<(usize, usize, Choice<'a, usize>)>,
    cast: Option<Choice<'a, Dtype>>,
    pub(super) one_allocation: bool,
    pub(super) policy: CachePolicy,
    priority: Priority,
    checking: Checking,
}

impl<'a> LoadOptions<'a> {
    /// Every tensor, whole, each in an allocation of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loads only these tensors. A name that the model lacks is an error.
    pub fn only(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Loads only share `rank` of `ranks`, along the axis that `axis` gives for each tensor, or the
    /// whole tensor where it gives none. If the ranks do not divide an axis, the first ones each
    /// get one more, as with NumPy's `array_split`. For any other rule, use a [`LoadPlan`].
    pub fn split(
        self,
        rank: usize,
        ranks: usize,
        axis: impl Fn(&TensorInfo) -> Option<usize> + Send + Sync + 'a,
    ) -> Self {
        Self { split: Some((rank, ranks, Box::new(axis))), ..self }
    }

    /// Loads each tensor as the type that `dtype` gives for it, or as its own where it gives none.
    /// [`TensorSlice::cast`] says which types convert, and how.
    pub fn cast(self, dtype: impl Fn(&TensorInfo) -> Option<Dtype> + Send + Sync + 'a) -> Self {
        Self { cast: Some(Box::new(dtype)), ..self }
    }

    /// Whether all the tensors share one allocation, which lives as long as any of them.
    pub fn one_allocation(self, one_allocation: bool) -> Self {
        Self { one_allocation, ..self }
    }

    /// How to treat the page cache.
    pub fn cache_policy(self, policy: CachePolicy) -> Self {
        Self { policy, ..self }
    }

    /// The reads' priority.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Which bytes are compared with their checksums.
    pub fn checking(self, checking: Checking) -> Self {
        Self { checking, ..self }
    }

    /// What they choose of `model`, in the order in which it lies on disk.
    pub(super) fn slices<'m>(&self, model: &'m Model) -> Result<Vec<TensorSlice<'m>>> {
        if let Some((rank, ranks, _)) = self.split.as_ref().filter(|(rank, ranks, _)| rank >= ranks)
        {
            let reason = format!("there is no rank {rank} among {ranks}; they count from 0");
            return Err(error::invalid("split", reason));
        }
        let Some(names) = &self.names else {
            return model.tensors().iter().map(|info| self.share_of(info)).collect();
        };
        let find = |name: &String| model.get(name).ok_or_else(|| absence(model, name));
        let mut chosen = names.iter().map(find).collect::<Result<Vec<_>>>()?;
        chosen.sort_by_key(|info| (info.shard, info.offset()));
        chosen.into_iter().map(|info| self.share_of(info)).collect()
    }

    fn share_of<'m>(&self, info: &'m TensorInfo) -> Result<TensorSlice<'m>> {
        let dtype = self.cast.as_ref().and_then(|dtype_of| dtype_of(info));
        let whole = info.cast(dtype.unwrap_or(info.dtype()))?;
        let Some((rank, ranks, axis_of)) = &self.split else { return Ok(whole) };
        let Some(axis) = axis_of(info) else { return Ok(whole) };
        let side = whole.side(axis)?;
        let start_of = |rank: usize| rank * (side / ranks) + rank.min(side % ranks);
        whole.narrow(axis, start_of(*rank)..start_of(rank + 1))
    }

    /// An empty plan that reads as they say.
    pub(super) fn plan<'m>(&self, model: &'m Model, device: &Device) -> LoadPlan<'m> {
        let mut plan = LoadPlan::new(model, device);
        plan.set_cache_policy(self.policy);
        plan.set_priority(self.priority);
        plan.set_checking(self.checking);
        plan
    }
}

/// Why `model` has no tensor with this name.
pub(super) fn absence(model: &Model, name: &str) -> Error {
    let reason = if model.missing().iter().any(|missing| missing == name) {
        format!("{name:?} is in a shard that is missing")
    } else if let Some(info) = model.unindexed().iter().find(|info| info.name() == name) {
        format!("the model's index omits {name:?}, which is in {:?}", info.path())
    } else {
        format!("the model has none called {name:?}")
    };
    error::invalid("tensor name", reason)
}

impl fmt::Debug for LoadOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let split = self.split.as_ref().map(|(rank, ranks, _)| (rank, ranks));
        f.debug_struct("LoadOptions")
            .field("names", &self.names)
            .field("split", &split)
            .finish_non_exhaustive()
    }
}
