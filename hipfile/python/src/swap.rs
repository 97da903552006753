//! A file for the contents of memory that is about to be given up. Each call blocks.
#![allow(unsafe_code)]

use std::path::PathBuf;

use hipfile::Device;
use hipfile::internals::{self, view, writable};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::devices::{self, Gpu};
use crate::errors::OrRaise;
use crate::memory::{Borrowed, Memory};

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Swap {
    device: Device,
    swap: Mutex<internals::Swap>,
}

#[pymethods]
impl Swap {
    /// The file has no name, so the system frees it however the process ends.
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, gpu: Option<Gpu>) -> PyResult<Self> {
        let file = tempfile::tempfile_in(&folder)?;
        let device = py.detach(|| devices::open(gpu)).or_raise()?;
        let swap = internals::Swap::new(&device, file, &folder).or_raise()?;
        Ok(Self { device, swap: Mutex::new(swap) })
    }

    /// Gives the count of bytes that had changed.
    fn write(&self, py: Python<'_>, memories: Vec<Py<Memory>>) -> PyResult<usize> {
        let write = || {
            // SAFETY: each is kept, and the write blocks until no byte can move.
            let borrow = |memory: &Py<Memory>| unsafe { memory.get().borrow(&self.device) };
            let borrowed = memories.iter().map(borrow).collect::<hipfile::Result<Vec<_>>>()?;
            let views = borrowed.iter().map(|borrowed| match borrowed {
                Borrowed::Device(buffer) => view(buffer),
                Borrowed::Host(buffer) => view(buffer),
            });
            self.swap.lock().write(&views.collect::<Vec<_>>())
        };
        py.detach(write).or_raise()
    }

    /// Each memory comes with its index in the last write.
    fn read(&self, py: Python<'_>, memories: Vec<(usize, Py<Memory>)>) -> PyResult<()> {
        memories.iter().try_for_each(|(_, memory)| memory.get().check_writable())?;
        let read = || {
            // SAFETY: each is writable and is kept, and the read blocks until no byte can move.
            let borrow =
                |(_, memory): &(_, Py<Memory>)| unsafe { memory.get().borrow(&self.device) };
            let borrowed = memories.iter().map(borrow).collect::<hipfile::Result<Vec<_>>>()?;
            let views = borrowed.iter().map(|borrowed| match borrowed {
                Borrowed::Device(buffer) => writable(buffer),
                Borrowed::Host(buffer) => writable(buffer),
            });
            let indexes = memories.iter().map(|(index, _)| *index);
            self.swap.lock().read(&indexes.zip(views).collect::<Vec<_>>())
        };
        py.detach(read).or_raise()
    }
}
