//! Reads and writes of an open file.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use hipfile::internals::core::base::{HostAddress, Writable, error};
use hipfile::internals::counted;
use hipfile::{
    BatchResults, Completion, Device, Direction, Error, Event, Priority, ReadBatch, RegisteredFile,
    WriteBatch, internals,
};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::devices;
use crate::errors::OrRaise;
use crate::hints::Hints;
use crate::memory::{Memory, with_bytes};
use crate::reports::{self, Explanation};
use crate::request::Request;
use crate::table::Table;
use crate::waiting::{Signals, interruptibly};

/// A batch's ranges, as three arrays. One size alone is that of every range.
#[derive(FromPyObject)]
pub(crate) struct Ranges {
    buffer_offsets: PyBuffer<i64>,
    file_offsets: PyBuffer<i64>,
    sizes: PyBuffer<i64>,
}

/// An array's items. Each is read once, so what is checked is what is used.
pub(crate) fn integers(
    array: &PyBuffer<i64>,
) -> PyResult<impl ExactSizeIterator<Item = i64> + Clone> {
    let refusal = || PyValueError::new_err("the arrays of a batch must be contiguous");
    let items = array.as_slice_ptr().ok_or_else(refusal)?;
    // SAFETY: the buffer keeps this many aligned items for as long as it is borrowed.
    Ok((0..items.len()).map(move |index| unsafe { items.cast::<i64>().add(index).read_volatile() }))
}

impl Ranges {
    /// Shows `visit` each range of a buffer of `len` bytes, with its offset in the file.
    #[inline]
    fn each(
        &self,
        len: usize,
        mut visit: impl FnMut(Range<usize>, u64) -> hipfile::Result<()>,
    ) -> PyResult<()> {
        let starts = integers(&self.buffer_offsets)?;
        let offsets = integers(&self.file_offsets)?;
        let sizes = integers(&self.sizes)?;
        if starts.len() != offsets.len() || ![1, starts.len()].contains(&sizes.len()) {
            let lengths = [starts.len(), offsets.len(), sizes.len()];
            return Err(PyValueError::new_err(format!("the arrays' lengths differ: {lengths:?}")));
        }
        for (index, ((start, offset), size)) in starts.zip(offsets).zip(sizes.cycle()).enumerate() {
            if start < 0 || offset < 0 || size < 0 || start as u64 + size as u64 > len as u64 {
                return Err(out_of_bounds(index, [start, offset, size], len));
            }
            visit(start as usize..start as usize + size as usize, offset as u64).or_raise()?;
        }
        Ok(())
    }
}

#[cold]
fn out_of_bounds(index: usize, [start, offset, size]: [i64; 3], len: usize) -> PyErr {
    PyValueError::new_err(format!(
        "range {index} is out of bounds: {size} bytes at offset {offset} of the file, and at \
         {start} of a buffer of {len}"
    ))
}

/// What reads and writes have in common.
pub(crate) trait Batch: Send {
    const DIRECTION: Direction;

    fn set_priority(&mut self, priority: Priority);
    fn start_after(&mut self, event: &Event) -> hipfile::Result<()>;
    fn run_unless(self, is_interrupted: impl FnMut() -> bool) -> hipfile::Result<BatchResults>;
    fn run_background(self) -> hipfile::Result<Completion<BatchResults>>;
}

macro_rules! batch {
    ($type:ty, $direction:expr) => {
        impl Batch for $type {
            const DIRECTION: Direction = $direction;

            fn set_priority(&mut self, priority: Priority) {
                self.set_priority(priority);
            }

            fn start_after(&mut self, event: &Event) -> hipfile::Result<()> {
                self.start_after(event)
            }

            fn run_unless(
                self,
                is_interrupted: impl FnMut() -> bool,
            ) -> hipfile::Result<BatchResults> {
                self.run_unless(is_interrupted)
            }

            fn run_background(self) -> hipfile::Result<Completion<BatchResults>> {
                self.run_background()
            }
        }
    };
}

batch!(ReadBatch<'_>, Direction::Read);
batch!(WriteBatch<'_>, Direction::Write);

/// When a batch starts, who waits for it, and what its caller has chosen.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Order {
    /// It starts after this stream's work.
    stream: usize,
    is_blocking: bool,
    pub(crate) hints: Hints,
}

/// The count of bytes that a blocking batch has moved, or a request for another.
#[derive(IntoPyObject)]
pub(crate) enum Submitted {
    Count(usize),
    Request(Py<Request>),
}

/// Runs or starts a batch, all of whose bytes are in `memory`.
pub(crate) fn submit<B: Batch>(
    py: Python<'_>,
    mut batch: B,
    device: &Device,
    memory: Py<Memory>,
    order: Order,
) -> PyResult<Submitted> {
    batch.set_priority(order.hints.priority);
    let event = py.detach(|| devices::event_behind(device, order.stream)).or_raise()?;
    event.iter().try_for_each(|event| batch.start_after(event)).or_raise()?;
    if !order.is_blocking {
        let completion = py.detach(|| batch.run_background()).or_raise()?;
        let request = Request::new(counted(completion), B::DIRECTION, event, vec![memory]);
        return Py::new(py, request).map(Submitted::Request);
    }
    let signals = Signals::during(B::DIRECTION);
    let count = py.detach(|| batch.run_unless(|| signals.should_stop())?.total());
    signals.finish(py, count).map(Submitted::Count)
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct File(pub(crate) RegisteredFile);

#[pymethods]
impl File {
    #[new]
    fn new(descriptor: i32) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(std::io::Error::from_raw_os_error(libc::EBADF).into());
        }
        // SAFETY: the caller has it open for the length of this call.
        let own = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
        RegisteredFile::from_fd(own).map(Self).or_raise()
    }

    /// Opens an object for reading, as it is now.
    #[staticmethod]
    fn of_url(py: Python<'_>, url: PathBuf) -> PyResult<Self> {
        interruptibly(py, || RegisteredFile::open(url)).map(Self)
    }

    /// Unless the reads are `exact`, the file's end ends them.
    fn read(
        &self,
        py: Python<'_>,
        memory: Py<Memory>,
        ranges: Ranges,
        order: Order,
        exact: bool,
    ) -> PyResult<Submitted> {
        let target = memory.get();
        target.check_writable()?;
        let device = py.detach(|| devices::open(target.gpu)).or_raise()?;
        // SAFETY: it is writable, and `submit` keeps it until the batch has ended.
        let mut borrowed = unsafe { target.borrow(&device) }.or_raise()?;
        let file = order.hints.for_file(&self.0);
        let mut batch = ReadBatch::new(&device);
        // No byte moves during this loop, which is faster with only one kind of read in it.
        with_bytes!(&mut borrowed, |bytes| if exact {
            ranges.each(target.nbytes, |range, offset| {
                batch.read_exact_at(&file, bytes.slice(range)?, offset);
                Ok(())
            })
        } else {
            ranges.each(target.nbytes, |range, offset| {
                batch.read_at(&file, bytes.slice(range)?, offset);
                Ok(())
            })
        })?;
        submit(py, batch, &device, memory, order)
    }

    /// A blocking `read` into host memory that uses no engine, as a forked process must.
    fn read_plain(
        &self,
        py: Python<'_>,
        memory: &Memory,
        ranges: Ranges,
        exact: bool,
    ) -> PyResult<usize> {
        memory.check_writable()?;
        let file = internals::local(&self.0).filter(|_| memory.gpu.is_none());
        let file = file.ok_or(Error::Forked).or_raise()?;
        let fail = |cause| error::file("read", file.path().clone(), cause);
        let mut total = 0;
        let read = |range: Range<usize>, offset| {
            let address = HostAddress(memory.address + range.start);
            // SAFETY: the range lies in host memory that its owner keeps, and nothing refers to it.
            let bytes = unsafe { Writable::new(address, range.len()) };
            let count = file.read_plain(bytes, offset).map_err(fail)?;
            total += count;
            if exact && count < range.len() { Err(fail(Error::UnexpectedEof)) } else { Ok(()) }
        };
        py.detach(|| ranges.each(memory.nbytes, read))?;
        Ok(total)
    }

    fn write(
        &self,
        py: Python<'_>,
        memory: Py<Memory>,
        ranges: Ranges,
        order: Order,
    ) -> PyResult<Submitted> {
        let source = memory.get();
        let device = py.detach(|| devices::open(source.gpu)).or_raise()?;
        // SAFETY: it is only read, and `submit` keeps it until the batch has ended.
        let mut borrowed = unsafe { source.borrow(&device) }.or_raise()?;
        let file = order.hints.for_file(&self.0);
        let mut batch = WriteBatch::new(&device);
        with_bytes!(&mut borrowed, |bytes| ranges.each(source.nbytes, |range, offset| {
            batch.write_at(&file, bytes.slice(range)?, offset);
            Ok(())
        }))?;
        submit(py, batch, &device, memory, order)
    }

    fn table(&self, offset: u64, rows: u64, row_bytes: usize) -> PyResult<Table> {
        hipfile::Table::new(&self.0, offset, rows, row_bytes).map(Table).or_raise()
    }

    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        py.detach(|| self.0.len()).or_raise()
    }

    fn explain(
        &self,
        py: Python<'_>,
        memory: &Memory,
        offset: u64,
        is_write: bool,
        hints: Hints,
    ) -> PyResult<Explanation> {
        let file = hints.for_file(&self.0);
        let direction = if is_write { Direction::Write } else { Direction::Read };
        py.detach(|| {
            reports::explain(memory, |borrowed| {
                with_bytes!(borrowed, |bytes| file.explain(direction, bytes, offset))
            })
        })
    }

    /// Starts making the writes so far durable.
    fn sync(&self, py: Python<'_>) -> PyResult<Request> {
        let completion = py.detach(|| self.0.sync_data_background(&devices::open(None)?));
        Ok(Request::new(counted(completion.or_raise()?), Direction::Write, None, Vec::new()))
    }
}
