//! Saving tensors as safetensors.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::PathBuf;

use hipfile::internals::{Reservation, counted};
use hipfile::safetensors::{self, Checkpoint, Target};
use hipfile::{Device, Direction, PinnedBuffer};
use pyo3::prelude::*;

use crate::devices::{self, Gpu};
use crate::errors::OrRaise;
use crate::hints::Hints;
use crate::memory::{Memory, gpu_of, with_bytes};
use crate::request::Request;
use crate::waiting::Signals;

/// How much more host memory snapshots may pin by default.
#[pyfunction]
pub(crate) fn pinned_budget() -> usize {
    Reservation::budget()
}

/// Raises `MemoryError` unless a snapshot can take this much ordinary memory.
#[pyfunction]
pub(crate) fn check_unpinned(nbytes: usize) -> PyResult<()> {
    Reservation::check_unpinned(nbytes).or_raise()
}

/// Memory that saves take their snapshots in.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct SnapshotPool(safetensors::SnapshotPool);

#[pymethods]
impl SnapshotPool {
    #[new]
    fn new(
        py: Python<'_>,
        gpu: Option<Gpu>,
        device_bytes: usize,
        pinned_bytes: usize,
    ) -> PyResult<Self> {
        let new =
            || safetensors::SnapshotPool::new(&devices::open(gpu)?, device_bytes, pinned_bytes);
        py.detach(new).map(Self).or_raise()
    }
}

/// Pinned memory that the framework takes a snapshot in.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct PinnedMemory {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    _buffer: PinnedBuffer<u8>,
    _reservation: Reservation,
}

#[pymethods]
impl PinnedMemory {
    #[new]
    fn new(py: Python<'_>, gpu: Option<Gpu>, nbytes: usize) -> PyResult<Self> {
        let reservation = Reservation::new(nbytes);
        let new = || -> hipfile::Result<_> {
            let mut buffer = devices::open(gpu)?.alloc_pinned(nbytes)?;
            let address = buffer.as_mut_slice()?.as_mut_ptr() as usize;
            Ok(Self { address, nbytes, _buffer: buffer, _reservation: reservation })
        };
        py.detach(new).or_raise()
    }
}

/// One tensor to save.
#[derive(FromPyObject)]
pub(crate) struct Tensor {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    memory: Py<Memory>,
}

/// Gives `call` the tensors as a checkpoint.
///
/// # Safety
/// Their bytes stay valid for as long as it has them read.
pub(crate) unsafe fn with_checkpoint<T>(
    device: &Device,
    tensors: &[Tensor],
    metadata: &BTreeMap<String, String>,
    call: impl FnOnce(&Checkpoint<'_>) -> hipfile::Result<T>,
) -> hipfile::Result<T> {
    // SAFETY: a checkpoint only reads them, and the caller vouches for the rest.
    let borrow = |tensor: &Tensor| unsafe { tensor.memory.get().borrow(device) };
    let mut sources = tensors.iter().map(borrow).collect::<hipfile::Result<Vec<_>>>()?;
    let mut checkpoint = Checkpoint::new(device);
    for (Tensor { name, dtype, shape, .. }, source) in tensors.iter().zip(&mut sources) {
        with_bytes!(source, |bytes| checkpoint.add(name, dtype.parse()?, shape, bytes))?;
    }
    metadata.iter().for_each(|(key, value)| checkpoint.set_metadata(key, value));
    call(&checkpoint)
}

/// Where to save, and how.
#[derive(FromPyObject)]
pub(crate) struct Destination {
    /// With `shard_bytes`, it is a folder.
    path: PathBuf,
    shard_bytes: Option<u64>,
    hints: Hints,
    checksums: bool,
    /// It is `None` if the path's ending is to decide.
    packed: Option<bool>,
    /// Whether the files are to have the bytes that `safetensors` itself would give them.
    is_like_stock: bool,
}

impl Destination {
    fn target(&self) -> Target {
        let Self { path, shard_bytes, hints, checksums, packed, is_like_stock } = self;
        let target =
            shard_bytes.map_or_else(|| Target::file(path), |bytes| Target::shards(path, bytes));
        let target = target.priority(hints.priority).checksums(*checksums);
        let target = packed.iter().fold(target, |target, packed| target.packed(*packed));
        let target = if *is_like_stock { target.like_stock() } else { target };
        match hints.cache {
            Some(policy) => target.cache_policy(policy),
            None => target,
        }
    }
}

/// Starts saving tensors of the host and of one GPU, as they are after the work on `stream`.
#[pyfunction]
pub(crate) fn save(
    py: Python<'_>,
    tensors: Vec<Tensor>,
    metadata: BTreeMap<String, String>,
    destination: Destination,
    pool: &SnapshotPool,
    stream: usize,
) -> PyResult<Request> {
    let gpu = gpu_of(tensors.iter().map(|tensor| tensor.memory.get()))?;
    let start = || {
        let device = devices::open(gpu)?;
        let stream = devices::stream(&device, stream)?;
        let save = |checkpoint: &Checkpoint<'_>| {
            checkpoint.save_async(&destination.target(), &pool.0, &stream)
        };
        // SAFETY: they are read only until this call has returned and the stream has passed this point.
        // The request keeps their owners, and the caller answers for those with none.
        unsafe { with_checkpoint(&device, &tensors, &metadata, save) }
    };
    let signals = Signals::during(Direction::Write);
    let started = signals.run(py, start);
    let memories = tensors.into_iter().map(|tensor| tensor.memory).collect();
    // If a handler has raised, the caller gets no request, and dropping it waits for the save.
    let request = started.map(|save| Request::new(counted(save), Direction::Write, None, memories));
    signals.finish(py, request)
}
