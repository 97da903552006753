//! From a caller's pointer to memory that the `hipfile` crate can use.

use std::ops::Range;

use hipfile::{Device, DeviceBuffer, DeviceSlice, HostBuffer, HostSliceMut, PointerInfo};

use crate::abi::hipFileBoolConfigParameter_t::hipFileParamPropertiesAllowSystemMemory;
use crate::abi::hipFileOpError_t::*;
use crate::abi::hoff_t;
use crate::devices::{self, DeviceId, Options};
use crate::failure::{Failure, INVALID, Result, require};
use crate::{registry, segments};

/// The memory from a base pointer on.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) base: usize,
    /// As registered, or else to the end of the allocation, as far as that has been followed. Where
    /// host memory ends is unknown, so it runs to the end of the address space.
    pub(crate) len: usize,
    info: PointerInfo,
    options: Options,
}

impl Buffer {
    /// The buffer to its very end, wherever that is.
    pub(crate) fn whole(base: usize) -> Result<Self> {
        Self::at(base, usize::MAX..usize::MAX)
    }

    /// The buffer, at least as far as its `wanted` bytes.
    pub(crate) fn at(base: usize, wanted: Range<usize>) -> Result<Self> {
        require(base != 0, hipFileInvalidValue)?;
        let state = registry::read()?;
        let options = state.settings.device_options()?;
        let registered = state.buffers.len_at(base);
        let takes_host = state.settings.flag(hipFileParamPropertiesAllowSystemMemory);
        drop(state);

        let end = wanted.end.min(registered.unwrap_or(usize::MAX));
        let info = segments::locate(base, wanted.start..end)?;
        require(info.device_index().is_some() || takes_host, hipFileHipMemoryTypeInvalid)?;
        let rest = info.bytes_following().unwrap_or((isize::MAX as usize).saturating_sub(base));
        let len = registered.map_or(rest, |len| len.min(rest));
        Ok(Self { base, len, info, options })
    }

    /// The index of the GPU that has the memory.
    pub(crate) fn gpu_index(&self) -> Option<usize> {
        self.info.device_index()
    }

    fn is_on_gpu(&self) -> bool {
        self.gpu_index().is_some()
    }

    /// The GPU whose streams can order its transfers: the one that has the memory, or for host
    /// memory the caller's current one.
    pub(crate) fn stream_gpu(&self) -> Option<DeviceId> {
        let index = self.info.device_index().or(self.info.current_device_index())?;
        Some(DeviceId { runtime: self.info.runtime()?, index })
    }

    /// The device that serves it when no stream is involved. Host memory needs no GPU for that.
    pub(crate) fn home(&self) -> DeviceId {
        self.stream_gpu().filter(|_| self.is_on_gpu()).unwrap_or(DeviceId::HOST)
    }

    /// Opens a device with the parameters that were in force when the buffer was looked up.
    pub(crate) fn open(&self, id: DeviceId) -> Result<Device> {
        devices::open(id, self.options)
    }

    /// The `size` bytes at `offset`, counted from the base, if they are inside.
    pub(crate) fn part(&self, offset: hoff_t, size: usize) -> Result<Range<usize>> {
        let offset = usize::try_from(offset).map_err(|_| Failure::Errno(libc::EINVAL))?;
        let is_inside = offset < self.len && size <= self.len - offset;
        if is_inside { Ok(offset..offset + size) } else { Err(INVALID) }
    }

    /// # Safety
    /// The result is used only for transfers of the parts that the C caller has named, and the
    /// caller leaves each to us until its transfer has ended.
    pub(crate) unsafe fn borrow(&self, device: &Device) -> Result<Borrowed> {
        Ok(if self.is_on_gpu() {
            // SAFETY: the C caller keeps its allocation until its transfers have ended.
            Borrowed::Device(unsafe { device.borrow_located(&self.info, self.len) }?)
        } else {
            // SAFETY: no reference is made, and only the parts that are left to us are used.
            Borrowed::Host(unsafe { device.borrow_host_buffer(self.base as *mut u8, self.len) }?)
        })
    }

    /// Sets up staging for transfers of `len` bytes. If that fails, a transfer will say why.
    pub(crate) fn prepare(&self, len: usize) {
        if !self.is_on_gpu() {
            return;
        }
        let Ok(device) = self.open(self.home()) else { return };
        // SAFETY: no byte is given to any work, since registering looks only at the size.
        let buffer = unsafe { device.borrow_located(&self.info, len) };
        let _ = buffer.and_then(|buffer| buffer.register());
        device.load_copy_kernel();
    }
}

/// All of a [`Buffer`], lent to one device.
pub(crate) enum Borrowed {
    Device(DeviceBuffer<u8>),
    Host(HostBuffer<u8>),
}

impl Borrowed {
    pub(crate) fn whole(&mut self) -> Result<Slice<'_>> {
        Ok(match self {
            Self::Device(buffer) => Slice::Device(buffer.as_bytes()),
            Self::Host(buffer) => Slice::Host(buffer.slice_mut(..)?),
        })
    }
}

/// A part of a [`Borrowed`]. Either kind can be read and filled.
#[derive(Clone, Copy)]
pub(crate) enum Slice<'a> {
    Device(DeviceSlice<'a, u8>),
    Host(HostSliceMut<'a, u8>),
}

impl Slice<'_> {
    pub(crate) fn slice(self, part: Range<usize>) -> Result<Self> {
        Ok(match self {
            Self::Device(slice) => Self::Device(slice.slice(part)?),
            Self::Host(slice) => Self::Host(slice.slice(part)?),
        })
    }
}

/// Evaluates `$body` with `$bytes` bound to whichever kind of slice `$slice` holds.
macro_rules! with_slice {
    ($slice:expr, |$bytes:ident| $body:expr) => {
        match $slice {
            $crate::buffer::Slice::Device($bytes) => $body,
            $crate::buffer::Slice::Host($bytes) => $body,
        }
    };
}

pub(crate) use with_slice;
