//! Reads and writes of an open file.
#![allow(unsafe_code)]

use std::ops::Range;

use hipfile::{ReadBatch, RegisteredFile, WriteBatch};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::devices;
use crate::errors::OrRaise;
use crate::memory::{Memory, with_bytes};
use crate::request::{Request, duplicate};

/// A batch's ranges, as three arrays. One size alone is that of every range.
#[derive(FromPyObject)]
pub(crate) struct Ranges {
    buffer_offsets: PyBuffer<i64>,
    file_offsets: PyBuffer<i64>,
    sizes: PyBuffer<i64>,
}

impl Ranges {
    /// Shows `visit` each range of a buffer of `len` bytes, with its offset in the file.
    fn each(
        &self,
        py: Python<'_>,
        len: usize,
        mut visit: impl FnMut(Range<usize>, u64) -> hipfile::Result<()>,
    ) -> PyResult<()> {
        let starts = self.buffer_offsets.to_vec(py)?;
        let offsets = self.file_offsets.to_vec(py)?;
        let sizes = self.sizes.to_vec(py)?;
        if starts.len() != offsets.len() || ![1, starts.len()].contains(&sizes.len()) {
            let lengths = [starts.len(), offsets.len(), sizes.len()];
            return Err(PyValueError::new_err(format!("the arrays' lengths differ: {lengths:?}")));
        }
        let all = starts.into_iter().zip(offsets).zip(sizes.into_iter().cycle());
        for (index, ((start, offset), size)) in all.enumerate() {
            if start < 0 || offset < 0 || size < 0 || start as u64 + size as u64 > len as u64 {
                return Err(PyValueError::new_err(format!(
                    "range {index} is out of bounds: {size} bytes at offset {offset} of the file, \
                     and at {start} of a buffer of {len}"
                )));
            }
            visit(start as usize..start as usize + size as usize, offset as u64).or_raise()?;
        }
        Ok(())
    }
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct File(RegisteredFile);

#[pymethods]
impl File {
    #[new]
    fn new(descriptor: i32) -> PyResult<Self> {
        RegisteredFile::from_fd(duplicate(descriptor)?).map(Self).or_raise()
    }

    /// Starts reads, after the work on `stream`. Unless they are `exact`, the file's end ends them.
    fn read(
        &self,
        py: Python<'_>,
        memory: Py<Memory>,
        ranges: Ranges,
        stream: usize,
        exact: bool,
    ) -> PyResult<Request> {
        let target = memory.get();
        target.check_writable()?;
        let device = py.detach(|| devices::open(target.gpu)).or_raise()?;
        // SAFETY: it is writable, and the request keeps it.
        let mut borrowed = unsafe { target.borrow(&device) }.or_raise()?;
        let mut batch = ReadBatch::new(&device);
        with_bytes!(&mut borrowed, |bytes| ranges.each(py, target.nbytes, |range, offset| {
            if exact {
                batch.read_exact_at(&self.0, bytes.slice(range)?, offset);
            } else {
                batch.read_at(&self.0, bytes.slice(range)?, offset);
            }
            Ok(())
        }))?;
        let start = || {
            let event = devices::event_behind(&device, stream)?;
            event.iter().try_for_each(|event| batch.start_after(event))?;
            Ok((batch.run_background()?, event))
        };
        let (completion, event) = py.detach(start).or_raise()?;
        Ok(Request::new(completion, event, vec![memory]))
    }

    /// Starts writes, after the work on `stream`.
    fn write(
        &self,
        py: Python<'_>,
        memory: Py<Memory>,
        ranges: Ranges,
        stream: usize,
    ) -> PyResult<Request> {
        let source = memory.get();
        let device = py.detach(|| devices::open(source.gpu)).or_raise()?;
        // SAFETY: it is only read, and the request keeps it.
        let mut borrowed = unsafe { source.borrow(&device) }.or_raise()?;
        let mut batch = WriteBatch::new(&device);
        with_bytes!(&mut borrowed, |bytes| ranges.each(py, source.nbytes, |range, offset| {
            batch.write_at(&self.0, bytes.slice(range)?, offset);
            Ok(())
        }))?;
        let start = || {
            let event = devices::event_behind(&device, stream)?;
            event.iter().try_for_each(|event| batch.start_after(event))?;
            Ok((batch.run_background()?, event))
        };
        let (completion, event) = py.detach(start).or_raise()?;
        Ok(Request::new(completion, event, vec![memory]))
    }

    /// Starts making the writes so far durable.
    fn sync(&self, py: Python<'_>) -> PyResult<Request> {
        let completion = py.detach(|| self.0.sync_data_background(&devices::open(None)?));
        Ok(Request::new(completion.or_raise()?, None, Vec::new()))
    }
}
