//! Contiguous bytes that a Python object owns.
#![allow(unsafe_code)]

use dlpark::DlpackFlags;
use dlpark::ffi::DLDeviceType;
use dlpark::python::{ImportedDlpack, from_dlpack};
use hipfile::{Device, DeviceBuffer, HostBuffer, Runtime};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

use crate::devices::Gpu;

const NOT_CONTIGUOUS: &str = "the tensor is not contiguous in row-major order";

/// Memory of this size holds a whole huge page, wherever it starts.
const HUGE_PAGES_FROM: usize = 4 << 20;

/// What keeps the bytes where they are.
#[expect(dead_code, reason = "each is only kept")]
enum Owner {
    Object(Py<PyAny>),
    Buffer(PyUntypedBuffer),
    Dlpack(ImportedDlpack),
}

/// Contiguous bytes, and their owner.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Memory {
    #[pyo3(get)]
    pub(crate) address: usize,
    #[pyo3(get)]
    pub(crate) nbytes: usize,
    /// It is `None` for host memory.
    #[pyo3(get)]
    pub(crate) gpu: Option<Gpu>,
    is_writable: bool,
    _owner: Owner,
}

#[pymethods]
impl Memory {
    /// Bytes that `owner` keeps valid. Nothing here can check that of host memory.
    #[new]
    fn new(address: usize, nbytes: usize, gpu: Option<Gpu>, owner: Py<PyAny>) -> Self {
        Self { address, nbytes, gpu, is_writable: true, _owner: Owner::Object(owner) }
    }

    /// The same for a new tensor, all of which is about to be filled. Most of the time that a read into
    /// new host memory takes goes to page faults, so a large tensor asks for huge pages.
    #[staticmethod]
    fn of_new(address: usize, nbytes: usize, gpu: Option<Gpu>, owner: Py<PyAny>) -> Self {
        if gpu.is_none() && nbytes >= HUGE_PAGES_FROM {
            let start = address - address % page_size();
            // SAFETY: this advice changes no content. Failure only costs speed.
            let _ = unsafe { madvise(start as _, address + nbytes - start, Advice::LinuxHugepage) };
        }
        Self::new(address, nbytes, gpu, owner)
    }

    #[staticmethod]
    fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(object)?;
        if !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err(NOT_CONTIGUOUS));
        }
        if holds_objects(buffer.format().to_bytes()) {
            return Err(PyValueError::new_err("the array holds Python objects, and not bytes"));
        }
        Ok(Self {
            address: buffer.buf_ptr() as usize,
            nbytes: buffer.len_bytes(),
            gpu: None,
            is_writable: !buffer.readonly(),
            _owner: Owner::Buffer(buffer),
        })
    }

    #[staticmethod]
    fn of_dlpack(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        let refuse = |cause: &dyn ToString| PyValueError::new_err(cause.to_string());
        let imported = from_dlpack(capsule.as_borrowed(), None, None)?;
        let tensor = imported.validate().map_err(|cause| refuse(&cause))?;
        if !tensor.is_compact().map_err(|cause| refuse(&cause))? {
            return Err(refuse(&NOT_CONTIGUOUS));
        }
        let device = tensor.device();
        let on = |runtime| Some(Gpu { runtime, index: device.device_id as usize });
        let gpu = match device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => None,
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => on(Runtime::Cuda),
            DLDeviceType::ROCM => on(Runtime::Hip),
            DLDeviceType(other) => {
                return Err(refuse(&format!("DLPack's device type {other} is not supported")));
            }
        };
        let address = (tensor.data_ptr() as usize).wrapping_add(tensor.byte_offset() as usize);
        let nbytes = tensor.num_bytes();
        // Filling a copy would change nothing that the caller has.
        let is_writable =
            !imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
        Ok(Self { address, nbytes, gpu, is_writable, _owner: Owner::Dlpack(imported) })
    }
}

/// Whether a buffer's format has the code for an object. A field's name stands between colons.
fn holds_objects(format: &[u8]) -> bool {
    format.split(|byte| *byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}

impl Memory {
    /// Refuses memory that must not be filled.
    pub(crate) fn check_writable(&self) -> PyResult<()> {
        if self.is_writable {
            Ok(())
        } else {
            Err(PyValueError::new_err("the tensor is read-only"))
        }
    }

    /// # Safety
    /// This is kept until all work on the result has ended, and is only filled if it is writable.
    pub(crate) unsafe fn borrow(&self, device: &Device) -> hipfile::Result<Borrowed> {
        let pointer = self.address as *mut u8;
        // SAFETY: the owner keeps the bytes valid, the caller keeps the owner, and no reference to
        // them is made.
        unsafe {
            Ok(match self.gpu {
                _ if self.nbytes == 0 => Borrowed::Device(device.alloc(0)?),
                Some(_) => Borrowed::Device(device.borrow_buffer(pointer, self.nbytes)?),
                None => Borrowed::Host(device.borrow_host_buffer(pointer, self.nbytes)?),
            })
        }
    }
}

/// The one GPU that has some of `memories`, if any does.
pub(crate) fn gpu_of<'a>(memories: impl Iterator<Item = &'a Memory>) -> PyResult<Option<Gpu>> {
    let mut gpus = memories.filter_map(|memory| memory.gpu);
    let Some(first) = gpus.next() else { return Ok(None) };
    match gpus.find(|gpu| *gpu != first) {
        None => Ok(Some(first)),
        Some(other) => {
            let (first, other) = (first.__repr__(), other.__repr__());
            Err(PyValueError::new_err(format!("the tensors are on two GPUs, {first} and {other}")))
        }
    }
}

/// A [`Memory`], lent to one device.
pub(crate) enum Borrowed {
    Device(DeviceBuffer<u8>),
    Host(HostBuffer<u8>),
}

/// Evaluates `$body` with `$bytes` bound to a slice of all that `$borrowed` holds, of either kind.
macro_rules! with_bytes {
    ($borrowed:expr, |$bytes:ident| $body:expr) => {
        match $borrowed {
            $crate::memory::Borrowed::Device(buffer) => {
                let $bytes = buffer.as_bytes();
                $body
            }
            $crate::memory::Borrowed::Host(buffer) => {
                let $bytes = buffer.slice_mut(..).expect("a buffer holds all of itself");
                $body
            }
        }
    };
}

pub(crate) use with_bytes;
