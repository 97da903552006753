//! Deltas and feeds. Each call blocks, and first waits for the work on the framework's stream.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::PathBuf;

use hipfile::safetensors::{self, Applied, Checkpoint, Version, Weights};
use hipfile::{Device, Direction};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::devices::{self, Gpu};
use crate::errors::OrRaise;
use crate::memory::{Memory, gpu_of, with_bytes};
use crate::model::Model;
use crate::save::{Tensor, with_checkpoint};
use crate::waiting::{Signals, cancellably};

/// Tensors of the host and of one GPU, as they are after the work on `stream`.
#[derive(FromPyObject)]
pub(crate) struct State {
    tensors: Vec<Tensor>,
    metadata: BTreeMap<String, String>,
    gpu: Option<Gpu>,
    stream: usize,
}

impl State {
    fn with<T>(
        &self,
        gpu: Option<Gpu>,
        call: impl FnOnce(&Checkpoint<'_>) -> hipfile::Result<T>,
    ) -> hipfile::Result<T> {
        after(self.gpu, self.stream)?;
        // SAFETY: this keeps the tensors' owners, and `call` blocks until it has read them.
        unsafe { with_checkpoint(&devices::open(gpu)?, &self.tensors, &self.metadata, call) }
    }
}

/// A GPU's device, once its stream has done the work that it has now.
fn after(gpu: Option<Gpu>, stream: usize) -> hipfile::Result<Device> {
    let device = devices::open(gpu)?;
    devices::event_behind(&device, stream)?.map_or(Ok(()), |event| event.synchronize())?;
    Ok(device)
}

/// Runs a call that any signal's exception stops.
fn reading<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> hipfile::Result<T> + Send,
) -> PyResult<T> {
    let signals = Signals::during(Direction::Read);
    let result = signals.run(py, call);
    signals.finish(py, result)
}

#[pyfunction]
pub(crate) fn version_of(py: Python<'_>, state: State) -> PyResult<String> {
    reading(py, || state.with(state.gpu, |it| it.version())).map(|version| version.to_string())
}

/// A tensor to be changed in place.
#[derive(FromPyObject)]
pub(crate) struct Target {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    /// Its first index on each axis, if it is a slice.
    starts: Option<Vec<usize>>,
    memory: Py<Memory>,
}

/// The version of some weights, if that is known. Whatever changes them keeps it true, even if it fails.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Held(Mutex<Option<Version>>);

#[pymethods]
impl Held {
    #[new]
    fn new(version: Option<&str>) -> PyResult<Self> {
        Ok(Self(Mutex::new(version.map(str::parse).transpose().or_raise()?)))
    }

    fn set(&self, version: Option<&str>) -> PyResult<()> {
        *self.0.lock() = Self::new(version)?.0.into_inner();
        Ok(())
    }

    fn get(&self) -> Option<String> {
        self.0.lock().map(|version| version.to_string())
    }
}

impl Held {
    /// Has `change` change the targets, with the device of their GPU, or else of `own_gpu`.
    fn change<T: Send>(
        &self,
        py: Python<'_>,
        (targets, stream): (Vec<Target>, usize),
        own_gpu: Option<Gpu>,
        change: impl FnOnce(&mut Weights<'_>) -> hipfile::Result<T> + Send,
    ) -> PyResult<T> {
        let memories = || targets.iter().map(|target| target.memory.get());
        memories().try_for_each(Memory::check_writable)?;
        let gpu = gpu_of(memories())?.or(own_gpu);
        reading(py, || {
            let device = after(gpu, stream)?;
            // SAFETY: each is writable and is kept, and `change` blocks until no byte can move.
            let borrowed = memories().map(|memory| unsafe { memory.borrow(&device) });
            let mut borrowed = borrowed.collect::<hipfile::Result<Vec<_>>>()?;
            let mut weights = Weights::new(&device);
            for (Target { name, dtype, shape, starts, .. }, data) in
                targets.iter().zip(&mut borrowed)
            {
                let range = |(start, side): (&usize, &usize)| *start..start + side;
                let ranges =
                    starts.as_ref().map(|it| it.iter().zip(shape).map(range).collect::<Vec<_>>());
                with_bytes!(data, |bytes| match &ranges {
                    Some(ranges) => weights.add_slice(name, dtype.parse()?, ranges, bytes),
                    None => weights.add(name, dtype.parse()?, shape, bytes),
                })?;
            }
            weights.set_version(*self.0.lock());
            let result = change(&mut weights);
            *self.0.lock() = weights.version();
            result
        })
    }
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Delta {
    delta: safetensors::Delta,
    gpu: Option<Gpu>,
}

#[pymethods]
impl Delta {
    #[staticmethod]
    fn between(py: Python<'_>, old: State, new: State) -> PyResult<Self> {
        let gpu = new.gpu.or(old.gpu);
        let make =
            || old.with(gpu, |old| new.with(gpu, |new| safetensors::Delta::between(old, new)));
        Ok(Self { delta: reading(py, make)?, gpu })
    }

    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf, gpu: Option<Gpu>) -> PyResult<Self> {
        Ok(Self {
            delta: reading(py, || safetensors::Delta::open(path, &devices::open(gpu)?))?,
            gpu,
        })
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        cancellably(py, || self.delta.save(path))
    }

    fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.delta.get(name).map(|info| info.shape())
    }

    fn apply(&self, py: Python<'_>, targets: (Vec<Target>, usize), held: &Held) -> PyResult<()> {
        held.change(py, targets, self.gpu, |weights| self.delta.apply(weights))
    }

    /// Its base, its result and its size.
    fn describe(&self) -> (String, String, usize) {
        (self.delta.base().to_string(), self.delta.result().to_string(), self.delta.bytes())
    }
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Tracker {
    tracker: Mutex<safetensors::Tracker>,
    gpu: Option<Gpu>,
}

#[pymethods]
impl Tracker {
    #[new]
    fn new(py: Python<'_>, gpu: Option<Gpu>, is_pinned: bool) -> PyResult<Self> {
        let device = py.detach(|| devices::open(gpu)).or_raise()?;
        // The host device's own memory would only be reached through copies.
        let is_on_host = is_pinned || gpu.is_none();
        let new = if is_on_host { safetensors::Tracker::pinned } else { safetensors::Tracker::new };
        Ok(Self { tracker: Mutex::new(new(&device)), gpu })
    }

    fn update(&self, py: Python<'_>, state: State) -> PyResult<Option<Delta>> {
        let delta = reading(py, || state.with(self.gpu, |it| self.tracker.lock().update(it)))?;
        Ok(delta.map(|delta| Delta { delta, gpu: self.gpu }))
    }
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Feed(safetensors::Feed);

#[pymethods]
impl Feed {
    #[new]
    fn new(path: PathBuf, whole_every: Option<u64>, keep: Option<usize>) -> PyResult<Self> {
        let feed = safetensors::Feed::new(path);
        let feed = whole_every.into_iter().fold(feed, |feed, count| feed?.whole_every(count));
        keep.into_iter().fold(feed, |feed, count| feed?.keep(count)).map(Self).or_raise()
    }

    fn publish(&self, py: Python<'_>, tracker: &Tracker, state: State) -> PyResult<u64> {
        cancellably(py, || {
            state.with(tracker.gpu, |it| self.0.publish(&mut tracker.tracker.lock(), it))
        })
    }

    fn fetch(&self, py: Python<'_>, gpu: Option<Gpu>, held: &Held) -> PyResult<Option<Update>> {
        let held = *held.0.lock();
        let update = reading(py, || self.0.fetch(&devices::open(gpu)?, held))?;
        Ok(update.map(|update| Update { update, gpu }))
    }
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Update {
    update: safetensors::Update,
    gpu: Option<Gpu>,
}

#[pymethods]
impl Update {
    /// Its number and its version.
    fn describe(&self) -> (u64, String) {
        (self.update.number(), self.update.version().to_string())
    }

    fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.update.get(name).map(|info| info.shape())
    }

    fn model(&self, py: Python<'_>) -> PyResult<Model> {
        reading(py, || self.update.model()).map(Model)
    }

    /// Says whether that was in place.
    fn apply(&self, py: Python<'_>, targets: (Vec<Target>, usize), held: &Held) -> PyResult<bool> {
        let applied = held.change(py, targets, self.gpu, |weights| self.update.apply(weights))?;
        Ok(applied == Applied::InPlace)
    }
}
