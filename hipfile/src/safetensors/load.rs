//! Loading a model's tensors, or one rank's share of them, into device memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::error;

use super::{Dtype, Model, TensorInfo, shard};
use crate::{
    BatchResults, CachePolicy, Completion, Device, DeviceBuffer, DeviceSlice, Priority, ReadBatch,
    Result,
};

/// What an allocation has, and kernels therefore count on.
const TENSOR_ALIGN: usize = 256;

/// Reading starts each time this much has been allocated, so that the two overlap.
const GROUP_BYTES: usize = 128 << 20;

type Axis<'a> = Box<dyn Fn(&TensorInfo) -> Option<usize> + Send + Sync + 'a>;

/// What to load, and how.
#[derive(Default)]
#[must_use]
pub struct LoadOptions<'a> {
    names: Option<BTreeSet<String>>,
    split: Option<(usize, usize, Axis<'a>)>,
    one_allocation: bool,
    policy: CachePolicy,
    priority: Priority,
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
    /// get one more, as with NumPy's `array_split`.
    pub fn split(
        self,
        rank: usize,
        ranks: usize,
        axis: impl Fn(&TensorInfo) -> Option<usize> + Send + Sync + 'a,
    ) -> Self {
        Self { split: Some((rank, ranks, Box::new(axis))), ..self }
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

/// A tensor in device memory, in row-major order, at an address that is a multiple of 256.
#[derive(Clone, Debug)]
pub struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    buffer: Arc<DeviceBuffer<u8>>,
    range: Range<usize>,
}

impl Tensor {
    /// Its element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its size along each axis, after any split.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its bytes.
    pub fn data(&self) -> DeviceSlice<'_, u8> {
        self.buffer.slice(self.range.clone()).expect("a tensor is placed inside its buffer")
    }
}

/// The part of a tensor to read: rows of `row_bytes`, `pitch` apart.
struct Share<'a> {
    info: &'a TensorInfo,
    shape: Vec<usize>,
    offset: u64,
    bytes: usize,
    row_bytes: usize,
    pitch: usize,
}

impl<'a> Share<'a> {
    fn new(info: &'a TensorInfo, options: &LoadOptions<'_>) -> Result<Self> {
        let (mut shape, bytes) = (info.shape().to_vec(), info.bytes());
        let split = options
            .split
            .as_ref()
            .and_then(|(rank, ranks, axis)| Some((*rank, *ranks, axis(info)?)));
        let Some((rank, ranks, axis)) = split else {
            return Ok(Self {
                info,
                shape,
                offset: info.offset,
                bytes,
                row_bytes: bytes,
                pitch: bytes,
            });
        };
        let refuse = |why: &str| {
            error::invalid(
                "split",
                format!("{:?} has the shape {:?}, {why} {axis}", info.name(), info.shape()),
            )
        };
        let side = *shape.get(axis).ok_or_else(|| refuse("with no axis"))?;
        let first = rank * (side / ranks) + rank.min(side % ranks);
        shape[axis] = side / ranks + usize::from(rank < side % ranks);
        if bytes == 0 {
            return Ok(Self { info, shape, offset: info.offset, bytes, row_bytes: 0, pitch: 0 });
        }
        // No axis is zero, so each product is at most the tensor's bits, which the header bounds.
        let step_bits = shape[axis + 1..].iter().product::<usize>() * info.dtype().bits();
        let bits = [first, shape[axis], side].map(|steps| steps * step_bits);
        if bits.iter().any(|bits| bits % 8 != 0) {
            return Err(refuse("and would be cut inside a byte along axis"));
        }
        let [start, row_bytes, pitch] = bits.map(|bits| bits / 8);
        Ok(Self {
            info,
            shape,
            offset: info.offset + start as u64,
            bytes: bytes / pitch * row_bytes,
            row_bytes,
            pitch,
        })
    }
}

/// Reads under way. Those still unfinished when this is dropped are cancelled.
#[derive(Default)]
struct Reads(Vec<Completion<BatchResults>>);

impl Reads {
    /// Waits for each read in turn, and stops at the first failure.
    fn finish(&mut self) -> Result<()> {
        self.0.reverse();
        while let Some(read) = self.0.pop() {
            read.wait()?.total()?;
        }
        Ok(())
    }
}

/// Shares that are read in one batch.
struct Group<'a> {
    shares: &'a [Share<'a>],
    /// How many closed shards it opens.
    reopened: usize,
}

impl Drop for Reads {
    fn drop(&mut self) {
        self.0.iter().for_each(Completion::cancel);
        self.0.drain(..).for_each(|read| drop(read.wait()));
    }
}

impl Model {
    /// Loads every tensor, each into an allocation of its own.
    ///
    /// # Errors
    /// As for [`load_with`](Self::load_with).
    pub fn load(&self, device: &Device) -> Result<BTreeMap<String, Tensor>> {
        self.load_with(device, &LoadOptions::new())
    }

    fn shares(&self, options: &LoadOptions<'_>) -> Result<Vec<Share<'_>>> {
        if let Some((rank, ranks, _)) =
            options.split.as_ref().filter(|(rank, ranks, _)| rank >= ranks)
        {
            return Err(error::invalid(
                "split",
                format!("there is no rank {rank} among {ranks}; they count from 0"),
            ));
        }
        let mut missing = options.names.clone();
        let chosen = self
            .tensors()
            .iter()
            .filter(|info| missing.as_mut().is_none_or(|names| names.remove(info.name())));
        let shares = chosen.map(|info| Share::new(info, options)).collect::<Result<_>>()?;
        match missing.iter().flatten().next() {
            Some(name) => {
                Err(error::invalid("tensor name", format!("the model has none called {name:?}")))
            }
            None => Ok(shares),
        }
    }

    /// The first of `shares`, and as many more as suit one batch. Those of a shard are neighbours.
    fn first_group<'a>(&self, shares: &'a [Share<'a>], most_reopened: usize) -> Group<'a> {
        let mut bytes = 0;
        let mut reopened = 0;
        let mut previous_shard = None;
        for (index, share) in shares.iter().enumerate() {
            let shard = share.info.shard;
            let reopens = previous_shard != Some(shard) && self.shards[shard].is_closed();
            if bytes >= GROUP_BYTES || (reopens && reopened == most_reopened) {
                return Group { shares: &shares[..index], reopened };
            }
            bytes += share.bytes;
            reopened += usize::from(reopens);
            previous_shard = Some(shard);
        }
        Group { shares, reopened }
    }

    /// Loads tensors as `options` says, and returns them by name.
    ///
    /// # Errors
    /// Before anything is read: a name or a split does not fit the model, or the tensors need more
    /// device memory than is free. After that, a read failed, or a shard that was not kept open
    /// has changed.
    pub fn load_with(
        &self,
        device: &Device,
        options: &LoadOptions<'_>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let shares = self.shares(options)?;
        let total: u128 =
            shares.iter().map(|share| share.bytes.next_multiple_of(TENSOR_ALIGN) as u128).sum();
        if total > device.free_bytes()? as u128 {
            device.release_dropped_memory()?;
            let free = device.free_bytes()?;
            if total > free as u128 {
                return Err(error::out_of_memory(
                    "device",
                    total,
                    format!("the model needs that much, and only {free} bytes are free"),
                ));
            }
        }
        let shared = options
            .one_allocation
            .then(|| device.alloc_unfilled(total as usize).map(Arc::new))
            .transpose()?;

        let mut tensors = BTreeMap::new();
        let mut reads = Reads::default();
        let mut used = 0;
        let most_reopened = shard::most_reopened();
        let mut reopened_by_reads = 0;
        let mut rest = &shares[..];
        while !rest.is_empty() {
            let Group { shares: group, reopened } = self.first_group(rest, most_reopened);
            rest = &rest[group.len()..];
            if reopened_by_reads + reopened > most_reopened {
                reads.finish()?;
                reopened_by_reads = 0;
            }
            reopened_by_reads += reopened;
            let mut place = |share: &Share<'_>| {
                let (buffer, start) = match &shared {
                    Some(buffer) => (Arc::clone(buffer), used),
                    None => (Arc::new(device.alloc_unfilled(share.bytes)?), 0),
                };
                used += share.bytes.next_multiple_of(TENSOR_ALIGN);
                Ok(Tensor {
                    dtype: share.info.dtype(),
                    shape: share.shape.clone(),
                    buffer,
                    range: start..start + share.bytes,
                })
            };
            let placed = group.iter().map(&mut place).collect::<Result<Vec<_>>>()?;
            let mut batch = ReadBatch::new(device);
            batch.set_priority(options.priority);
            let mut destinations = placed.iter();
            for of_one_shard in group.chunk_by(|a, b| a.info.shard == b.info.shard) {
                let shard = &self.shards[of_one_shard[0].info.shard];
                let file = shard.file()?.with_cache_policy(options.policy);
                for (share, tensor) in of_one_shard.iter().zip(&mut destinations) {
                    let Share { offset, row_bytes, pitch, .. } = *share;
                    batch.read_strided_at(&file, tensor.data(), offset, row_bytes, pitch as u64);
                }
            }
            reads.0.push(batch.run_background()?);
            tensors.extend(group.iter().map(|share| share.info.name().to_owned()).zip(placed));
        }
        reads.finish()?;
        Ok(tensors)
    }
}
