//! Transfers between files that are named by path, and memory that is named by address.
#![allow(unsafe_code)]

use std::path::PathBuf;

use hipfile::internals::counted;
use hipfile::{
    BatchResults, Completion, Destination, Device, DeviceBuffer, Direction, Event, PointerInfo,
    ReadBatch, Source, WriteBatch,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::devices::{self, Gpu};
use crate::errors::OrRaise;
use crate::hints::Hints;
use crate::memory::Memory;
use crate::request::Request;

/// One transfer, as Python describes it.
#[derive(FromPyObject)]
pub(crate) struct Description {
    /// Each path has an address, a size and a file offset, as packed `i64`, for each of its ranges.
    files: Vec<(PathBuf, PyBackedBytes)>,
    is_write: bool,
    /// The GPU that has the memory or the event, if one does.
    gpu: Option<Gpu>,
    is_host_memory: bool,
    /// The handle of the event to start after. Without one, the transfer starts after `stream`.
    event: Option<usize>,
    stream: usize,
    /// It has no bytes, and its owner keeps the event alive.
    keeper: Py<Memory>,
    hints: Hints,
    checksums: bool,
}

/// Some bytes of memory, and their place in a file. It is never empty.
#[derive(Clone, Copy)]
struct Range {
    start: usize,
    end: usize,
    file_offset: u64,
}

struct NamedFile {
    path: PathBuf,
    ranges: Vec<Range>,
}

impl NamedFile {
    fn new(path: PathBuf, packed: &[u8], is_write: bool) -> PyResult<Self> {
        let (triples, _) = packed.as_chunks().0.as_chunks::<3>();
        let mut ranges = Vec::with_capacity(triples.len());
        for (index, triple) in triples.iter().enumerate() {
            let [address, size, offset] = triple.map(i64::from_ne_bytes);
            let is_null = address == 0 && size > 0;
            let overflows = address.max(offset).checked_add(size).is_none();
            if address < 0 || size < 0 || offset < 0 || is_null || overflows {
                return Err(PyValueError::new_err(format!(
                    "range {index} of {path:?} is out of bounds: {size} bytes at address \
                     {address:#x}, and at offset {offset} of the file"
                )));
            }
            if size > 0 {
                let start = address as usize;
                ranges.push(Range {
                    start,
                    end: start + size as usize,
                    file_offset: offset as u64,
                });
            }
        }
        if is_write && ranges.is_empty() {
            return Err(PyValueError::new_err(format!("there are no bytes to write to {path:?}")));
        }
        Ok(Self { path, ranges })
    }
}

/// The device memory that a transfer uses, in order of address. The driver is asked about each
/// allocation, and not about each range.
struct Allocations(Vec<(usize, DeviceBuffer<u8>)>);

impl Allocations {
    /// # Safety
    /// Each range stays allocated until the work on it has ended.
    unsafe fn borrow(device: &Device, mut ranges: Vec<Range>) -> hipfile::Result<Self> {
        ranges.sort_unstable_by_key(|range| range.start);
        let mut buffers = Vec::new();
        let mut borrowed_end = 0;
        for range in ranges {
            if range.end <= borrowed_end {
                continue;
            }
            let pointer = range.start as *mut u8;
            let size = range.end - range.start;
            let following = PointerInfo::of(pointer, size)?.bytes_following();
            // Borrowing refuses a range that is not inside an allocation of this device.
            let len = following.unwrap_or(0).max(size);
            // SAFETY: only the ranges are used, and the caller keeps them allocated.
            buffers.push((range.start, unsafe { device.borrow_buffer(pointer, len) }?));
            borrowed_end = range.start + len;
        }
        Ok(Self(buffers))
    }

    /// The buffer that holds one of the ranges that were borrowed, and its address.
    fn holder_of(&self, range: Range) -> &(usize, DeviceBuffer<u8>) {
        &self.0[self.0.partition_point(|(address, _)| *address <= range.start) - 1]
    }
}

struct Transfer {
    device: Device,
    files: Vec<NamedFile>,
    is_write: bool,
    after: Option<Event>,
    hints: Hints,
    checksums: bool,
}

impl Transfer {
    fn ranges(&self) -> impl Iterator<Item = Range> {
        self.files.iter().flat_map(|file| &file.ranges).copied()
    }

    /// # Safety
    /// Each range is host memory that stays valid until the work has ended, and writable for a read.
    unsafe fn start_on_host(&self) -> hipfile::Result<Completion<BatchResults>> {
        let Some(lowest) = self.ranges().map(|range| range.start).min() else {
            return ReadBatch::new(&self.device).run_background();
        };
        let highest = self.ranges().map(|range| range.end).fold(lowest, usize::max);
        // SAFETY: only the ranges are used, and the caller keeps them valid.
        let mut span =
            unsafe { self.device.borrow_host_buffer(lowest as *mut u8, highest - lowest) }?;
        let bytes = span.slice_mut(..)?;
        self.start(|range| bytes.slice(range.start - lowest..range.end - lowest))
    }

    /// # Safety
    /// Each range stays allocated until the work has ended.
    unsafe fn start_on_gpu(&self) -> hipfile::Result<Completion<BatchResults>> {
        // SAFETY: the caller keeps the ranges allocated.
        let allocations = unsafe { Allocations::borrow(&self.device, self.ranges().collect()) }?;
        self.start(|range| {
            let (address, buffer) = allocations.holder_of(range);
            buffer.slice(range.start - address..range.end - address)
        })
    }

    fn start<'a, Slice: Source<'a> + Destination<'a>>(
        &self,
        slice_of: impl Fn(Range) -> hipfile::Result<Slice>,
    ) -> hipfile::Result<Completion<BatchResults>> {
        let entries = |file: &NamedFile| -> hipfile::Result<Vec<_>> {
            file.ranges.iter().map(|range| Ok((slice_of(*range)?, range.file_offset))).collect()
        };
        if self.is_write {
            let mut batch = WriteBatch::new(&self.device);
            batch.set_priority(self.hints.priority);
            batch.set_checksums(self.checksums);
            self.hints.cache.into_iter().for_each(|policy| batch.set_cache_policy(policy));
            for file in &self.files {
                batch.write_file(&file.path, entries(file)?);
            }
            self.after.iter().try_for_each(|event| batch.start_after(event))?;
            batch.run_background()
        } else {
            let mut batch = ReadBatch::new(&self.device);
            batch.set_priority(self.hints.priority);
            batch.set_checksums(self.checksums);
            self.hints.cache.into_iter().for_each(|policy| batch.set_cache_policy(policy));
            for file in &self.files {
                batch.read_file(&file.path, entries(file)?);
            }
            self.after.iter().try_for_each(|event| batch.start_after(event))?;
            batch.run_background()
        }
    }
}

/// Starts the transfer. Its caller has promised that the addresses stay valid until it ends.
#[pyfunction]
pub(crate) fn transfer_raw(py: Python<'_>, description: Description) -> PyResult<Request> {
    let Description {
        files,
        is_write,
        gpu,
        is_host_memory,
        event,
        stream,
        keeper,
        hints,
        checksums,
    } = description;
    let files = files
        .into_iter()
        .map(|(path, packed)| NamedFile::new(path, &packed, is_write))
        .collect::<PyResult<_>>()?;
    let start = || {
        let device = devices::open(gpu)?;
        let after = match event {
            // SAFETY: it is an event of this GPU, and the request keeps its owner for longer.
            Some(handle) => Some(unsafe { device.borrow_event(handle as *mut _) }?),
            None => devices::event_behind(&device, stream)?,
        };
        let transfer = Transfer { device, files, is_write, after, hints, checksums };
        // SAFETY: that the addresses stay valid is the contract of `hipfile_rs.transfer_raw`.
        let completion = unsafe {
            if is_host_memory { transfer.start_on_host() } else { transfer.start_on_gpu() }
        }?;
        Ok((completion, transfer.after))
    };
    let (completion, after) = py.detach(start).or_raise()?;
    let direction = if is_write { Direction::Write } else { Direction::Read };
    Ok(Request::new(counted(completion), direction, after, vec![keeper]))
}
