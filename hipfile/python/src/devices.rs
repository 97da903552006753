//! The devices that requests have used, and the framework's streams on them.
#![allow(unsafe_code)]

use hipfile::{Device, Event, Runtime, Stream};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// One GPU.
#[pyclass(frozen, eq, hash, from_py_object, module = "hipfile_rs._native")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gpu {
    pub(crate) runtime: Runtime,
    #[pyo3(get)]
    pub(crate) index: usize,
}

#[pymethods]
impl Gpu {
    #[new]
    fn new(runtime: &str, index: usize) -> PyResult<Self> {
        match runtime {
            "hip" => Ok(Self { runtime: Runtime::Hip, index }),
            "cuda" => Ok(Self { runtime: Runtime::Cuda, index }),
            _ => Err(PyValueError::new_err(format!("{runtime:?} is not \"hip\" or \"cuda\""))),
        }
    }

    pub(crate) fn __repr__(&self) -> String {
        format!("{}:{}", self.runtime, self.index)
    }
}

/// They stay open, so that their workers and staging memory serve the next request too.
static OPENED: Mutex<Vec<(Option<Gpu>, Device)>> = Mutex::new(Vec::new());

/// The device for a GPU's memory, or with none the one for host memory.
pub(crate) fn open(gpu: Option<Gpu>) -> hipfile::Result<Device> {
    // A fork may have left the lock held.
    hipfile::check_process()?;
    let mut opened = OPENED.lock();
    if let Some((_, device)) = opened.iter().find(|(known, _)| *known == gpu) {
        return Ok(device.clone());
    }
    let device = match gpu {
        Some(Gpu { runtime, index }) => Device::builder().runtime(runtime).index(index).open()?,
        None => Device::host()?,
    };
    opened.push((gpu, device.clone()));
    Ok(device)
}

/// The framework's stream with this handle, for the length of one call from Python.
pub(crate) fn stream(device: &Device, handle: usize) -> hipfile::Result<Stream> {
    if device.runtime() == Runtime::Host {
        return Ok(device.default_stream());
    }
    // SAFETY: the handle is the calling thread's current stream, which its framework keeps alive.
    unsafe { device.borrow_stream_per_call(handle as *mut _) }
}

/// An event behind the work that a stream has now, unless it has none.
pub(crate) fn event_behind(device: &Device, handle: usize) -> hipfile::Result<Option<Event>> {
    let stream = stream(device, handle)?;
    if stream.is_idle()? {
        return Ok(None);
    }
    let event = device.event()?;
    event.record(&stream)?;
    Ok(Some(event))
}

/// The devices that have been opened.
pub(crate) fn opened() -> PyResult<Vec<(Option<Gpu>, Device)>> {
    hipfile::check_process().or_raise()?;
    Ok(OPENED.lock().clone())
}
