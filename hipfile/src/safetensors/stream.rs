//! Going through a model tensor by tensor, in a fixed amount of device memory.

use std::collections::VecDeque;
use std::ops::Range;

use hipfile_core::base::error;

use super::reads::{Group, Reads, TENSOR_ALIGN, padded_bytes};
use super::{Dtype, LoadOptions, Model, TensorInfo, TensorSlice, shard};
use crate::{Device, DeviceBuffer, DeviceSlice, Error, Result};

/// One read takes about this share of the budget, so that others are under way while it is used.
const READS_IN_BUDGET: usize = 4;

/// A longer read would only delay the first tensor.
const LONGEST_READ: usize = 64 << 20;

/// The places of the tensors that are in one buffer, which is used in a circle.
#[derive(Debug)]
struct Ring {
    size: usize,
    /// The oldest is first. None is empty.
    places: VecDeque<Range<usize>>,
}

impl Ring {
    /// The bytes from the end of the newest place, round to the start of the oldest.
    fn free(&self) -> usize {
        match self.places.front().zip(self.places.back()) {
            Some((oldest, newest)) if newest.end <= oldest.start => oldest.start - newest.end,
            Some((oldest, newest)) => self.size - (newest.end - oldest.start),
            None => self.size,
        }
    }

    /// Takes `len` bytes after the newest place, if they are free.
    fn take(&mut self, len: usize) -> Option<usize> {
        let start = match (self.places.front(), self.places.back()) {
            (Some(oldest), Some(newest)) if newest.end <= oldest.start => {
                Some(newest.end).filter(|start| start + len <= oldest.start)
            }
            (_, Some(newest)) if newest.end + len <= self.size => Some(newest.end),
            (Some(oldest), _) => (len <= oldest.start).then_some(0),
            (None, _) => Some(0),
        }?;
        self.places.push_back(start..start + len);
        Some(start)
    }
}

/// An empty tensor takes some bytes too, so that each has a place of its own.
fn bytes_in_ring(slice: &TensorSlice<'_>) -> usize {
    if slice.bytes() == 0 { TENSOR_ALIGN } else { padded_bytes(slice) }
}

/// A model's tensors, one after another in the order of its files, from [`Model::stream`]. Later
/// ones are read while you use this one. Dropping it cancels those reads.
#[derive(Debug)]
pub struct TensorStream<'a> {
    model: &'a Model,
    options: &'a LoadOptions<'a>,
    slices: Vec<TensorSlice<'a>>,
    buffer: DeviceBuffer<u8>,
    ring: Ring,
    reads: Reads,
    /// Each of these counts the slices, from the first on, that have come so far.
    started: usize,
    arrived: usize,
    given: usize,
    failure: Option<Error>,
}

/// A tensor of a [`TensorStream`], in row-major order, at an address that is a multiple of 256.
#[derive(Clone, Copy, Debug)]
pub struct StreamedTensor<'a> {
    slice: &'a TensorSlice<'a>,
    data: DeviceSlice<'a, u8>,
}

impl<'a> StreamedTensor<'a> {
    /// The tensor on disk, with its name and its type.
    pub fn info(&self) -> &'a TensorInfo {
        self.slice.info()
    }

    /// Its element type, after any cast.
    pub fn dtype(&self) -> Dtype {
        self.slice.dtype()
    }

    /// Its size along each axis, after any split.
    pub fn shape(&self) -> &'a [usize] {
        self.slice.shape()
    }

    /// Its bytes. Their memory is filled again after the copies and kernels that you have queued on
    /// them through this library. Another library's must end before the next tensor is asked for.
    pub fn data(&self) -> DeviceSlice<'a, u8> {
        self.data
    }
}

impl Model {
    /// Goes through the tensors that `options` chooses, in at most `budget` bytes of device memory.
    /// If that holds several of the largest, reading never stops for you. A [cast](LoadOptions::cast) takes
    /// its scratch memory besides.
    ///
    /// ```
    /// use hipfile::safetensors::{Checkpoint, Dtype, LoadOptions, Model};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.safetensors");
    /// let gpu = hipfile::Device::auto()?;
    /// # let weight = gpu.alloc_from(&[1u8, 2])?;
    /// # let mut checkpoint = Checkpoint::new(&gpu);
    /// # checkpoint.add("weight", Dtype::U8, &[2], &weight)?;
    /// # checkpoint.save(&path)?;
    /// let (model, options) = (Model::open(&path)?, LoadOptions::new());
    /// let mut tensors = model.stream(&gpu, &options, 1 << 30)?;
    /// while let Some(tensor) = tensors.next_tensor()? {
    ///     println!("{} has {} bytes", tensor.info().name(), tensor.data().len());
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// A name, a split or a cast does not fit the model, a tensor does not fit the budget, or the device
    /// has not that much memory.
    pub fn stream<'a>(
        &'a self,
        device: &Device,
        options: &'a LoadOptions<'a>,
        budget: usize,
    ) -> Result<TensorStream<'a>> {
        let slices = options.slices(self)?;
        let largest = slices.iter().max_by_key(|slice| slice.bytes());
        if let Some(slice) = largest.filter(|slice| bytes_in_ring(slice) > budget) {
            let (name, needed) = (slice.info().name(), bytes_in_ring(slice));
            let reason = format!("it is {budget} bytes, and {name:?} alone needs {needed}");
            return Err(error::invalid("budget", reason));
        }
        let size = slices.iter().map(bytes_in_ring).fold(0, usize::saturating_add).min(budget);
        let mut stream = TensorStream {
            model: self,
            options,
            slices,
            buffer: device.alloc_unfilled(size)?,
            ring: Ring { size, places: VecDeque::new() },
            reads: Reads::default(),
            started: 0,
            arrived: 0,
            given: 0,
            failure: None,
        };
        stream.read_ahead()?;
        Ok(stream)
    }
}

impl TensorStream<'_> {
    /// Waits for the next tensor, or gives `None` after the last. The one before gives up its memory.
    ///
    /// # Errors
    /// A read failed, a block does not match its checksum, or a shard that was not kept open has
    /// changed. Each later call says the same.
    pub fn next_tensor(&mut self) -> Result<Option<StreamedTensor<'_>>> {
        if self.failure.is_none() {
            self.failure = self.advance().err();
        }
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let Some(slice) = self.slices.get(self.given) else { return Ok(None) };
        self.given += 1;
        let start = self.ring.places[0].start;
        Ok(Some(StreamedTensor { slice, data: self.buffer.slice(start..start + slice.bytes())? }))
    }

    /// Frees the place of the tensor that was given last, and waits until the next has arrived.
    fn advance(&mut self) -> Result<()> {
        if self.given > 0 {
            self.ring.places.pop_front();
        }
        self.read_ahead()?;
        if self.arrived == self.given {
            self.arrived += self.reads.finish_oldest()?.map_or(0, |group| group.slices);
        }
        Ok(())
    }

    /// Starts reads for as long as a group fits in the ring, so that tiny tensors are not read
    /// one by one.
    fn read_ahead(&mut self) -> Result<()> {
        let enough = (self.ring.size / READS_IN_BUDGET).min(LONGEST_READ);
        let most_reopened = shard::most_reopened();
        while self.started < self.slices.len() && self.ring.free() >= enough {
            let may_reopen = most_reopened.saturating_sub(self.reads.reopened());
            let mut plan = self.options.plan(self.model, &self.buffer.device());
            let mut group = Group::default();
            for slice in &self.slices[self.started..] {
                let larger = group.with(self.model, slice);
                if group.bytes >= enough || larger.reopened > may_reopen {
                    break;
                }
                let Some(start) = self.ring.take(bytes_in_ring(slice)) else { break };
                plan.read(slice.clone(), self.buffer.slice(start..start + slice.bytes())?)?;
                group = larger;
            }
            if group.slices == 0 {
                break;
            }
            self.reads.add(plan.run_background()?, group);
            self.started += group.slices;
        }
        Ok(())
    }
}
