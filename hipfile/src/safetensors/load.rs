//! Loading a model's tensors, or one rank's share of them, into new device memory.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hipfile_core::base::error;

use super::conversions::SCRATCH_BYTES;
use super::pack::unpacking::MOST_DEVICE_BYTES;
use super::reads::{Reads, padded_bytes};
use super::schedule::{FIRST_GROUP_BYTES, Schedule};
use super::{Dtype, LoadOptions, Model, TensorSlice};
use crate::{Device, DeviceBuffer, DeviceSlice, Error, Result, Runtime};

/// A driver queues no copy while it allocates, and one allocation after another starves the link. So
/// they are spread out to this many bytes a second, which still keeps a group ahead of any link.
const ALLOCATION_RATE: f64 = 320e9;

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

/// Gives each of a load's slices its memory, in order.
struct Placer<'a> {
    device: &'a Device,
    /// The one allocation, if they share one.
    shared: Option<Arc<DeviceBuffer<u8>>>,
    /// The bytes that the slices so far take up there.
    used: usize,
    /// Allocations for the next slices.
    ready: VecDeque<DeviceBuffer<u8>>,
    /// When the first group's read began.
    reading_since: Option<Instant>,
}

impl<'a> Placer<'a> {
    /// Fails if the slices cannot all be placed.
    fn new(device: &'a Device, slices: &[TensorSlice<'_>], shares_one: bool) -> Result<Self> {
        let needed: u128 = slices.iter().map(|slice| padded_bytes(slice) as u128).sum();
        let mut free = device.free_bytes()?;
        let mut can_fit = true;
        if needed > free as u128 {
            device.release_dropped_memory()?;
            let memory = device.engine.gpu().driver().memory_info()?;
            free = memory.free;
            // With unified memory, a driver does not count the page cache as free, so only
            // allocating can tell. The host device's allocations succeed until they are touched.
            let limit = if device.runtime() == Runtime::Host { memory.free } else { memory.total };
            can_fit = needed <= limit as u128;
        }
        let refusal = || {
            let reason = format!("the model needs that much, and only {free} bytes are free");
            error::out_of_memory("device", needed, reason)
        };
        let or_refuse = |cause| match cause {
            Error::OutOfMemory { .. } => refusal(),
            other => other,
        };
        if !can_fit {
            return Err(refusal());
        }

        let mut placer =
            Self { device, shared: None, used: 0, ready: VecDeque::new(), reading_since: None };
        // Scratch memory must not take the room of a later tensor.
        let has_casts = slices.iter().any(|slice| slice.conversion().is_some());
        let scratch = match slices.iter().any(|slice| slice.info().is_packed()) {
            true => MOST_DEVICE_BYTES,
            false => usize::from(has_casts) * SCRATCH_BYTES,
        };
        if shares_one {
            placer.shared = Some(device.alloc_unfilled(needed as usize).map_err(or_refuse)?.into());
        } else if needed + scratch as u128 > free as u128 {
            let all = slices.iter().map(|slice| device.alloc_unfilled(slice.bytes()));
            placer.ready = all.collect::<Result<_>>().map_err(or_refuse)?;
        }
        Ok(placer)
    }

    /// Waits until the next allocation is due.
    fn pace(&self) {
        let Some(since) = self.reading_since else { return };
        let ahead = self.used.saturating_sub(FIRST_GROUP_BYTES);
        let due = Duration::from_secs_f64(ahead as f64 / ALLOCATION_RATE);
        std::thread::sleep(due.saturating_sub(since.elapsed()));
    }

    fn place(&mut self, slice: &TensorSlice<'_>) -> Result<Tensor> {
        let (buffer, start) = match (&self.shared, self.ready.pop_front()) {
            (Some(shared), _) => (Arc::clone(shared), self.used),
            (None, Some(ready)) => (Arc::new(ready), 0),
            (None, None) => {
                self.pace();
                (Arc::new(self.device.alloc_unfilled(slice.bytes())?), 0)
            }
        };
        self.used += padded_bytes(slice);
        Ok(Tensor {
            dtype: slice.dtype(),
            shape: slice.shape().to_vec(),
            buffer,
            range: start..start + slice.bytes(),
        })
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

    /// Loads tensors as `options` says, and returns them by name.
    ///
    /// # Errors
    /// Before anything is read: a name, a split or a cast does not fit the model, or the tensors do not fit
    /// the device's memory. After that, a read failed, a block does not match its checksum, or a
    /// shard that was not kept open has changed.
    pub fn load_with(
        &self,
        device: &Device,
        options: &LoadOptions<'_>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let slices = options.slices(self)?;
        let mut placer = Placer::new(device, &slices, options.one_allocation)?;
        let mut tensors = BTreeMap::new();
        let mut reads = Reads::default();
        let mut schedule = Schedule::for_driver();
        slices.iter().for_each(|slice| schedule.push(self, slice, slice));
        schedule.flush();
        loop {
            while let Some((group, members)) = schedule.start_next() {
                let mut plan = options.plan(self, device);
                let placed = members.iter().map(|slice| placer.place(slice));
                let placed = placed.collect::<Result<Vec<_>>>()?;
                for (&slice, tensor) in members.iter().zip(&placed) {
                    plan.read(slice.clone(), tensor.data())?;
                }
                reads.add(plan.run_background()?, group);
                placer.reading_since.get_or_insert_with(Instant::now);
                let names = members.iter().map(|slice| slice.info().name().to_owned());
                tensors.extend(names.zip(placed));
            }
            let Some(group) = reads.finish_oldest()? else { return Ok(tensors) };
            schedule.finish(group);
        }
    }
}
