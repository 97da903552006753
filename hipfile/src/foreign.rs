//! Borrowing other libraries' memory, streams and events. We use the device's primary context and
//! the runtime that the process has already loaded, as they do.
#![allow(unsafe_code)]

use std::ffi::c_void;

use hipfile_core::base::{error, process};
use hipfile_core::device::{
    EventHandle, Memory, OpenStream, Ownership, Place, RawEvent, RawStream,
};
use hipfile_core::order;

use crate::{Device, DeviceBuffer, Event, Pod, PointerInfo, Result, Stream, operand};

/// # Other libraries' memory, streams and events
impl Device {
    /// Borrows `len` elements of another library's device memory. Dropping the result frees
    /// nothing. Work that the library has queued on it is unknown to us, so order it with a stream.
    ///
    /// # Errors
    /// The range is not aligned memory inside one allocation on this device.
    ///
    /// # Safety
    /// The memory stays allocated while the result lives, and until the work queued on it has
    /// ended. Its owner accepts that any bytes may be written there.
    pub unsafe fn borrow_buffer<T: Pod>(
        &self,
        pointer: *mut T,
        len: usize,
    ) -> Result<DeviceBuffer<T>> {
        if !pointer.is_aligned() {
            return Err(error::invalid(
                "device pointer",
                format!("{pointer:p} is not aligned for its type"),
            ));
        }
        let bytes = operand::bytes_for::<T>("device", len)?;
        // SAFETY: the caller keeps the memory allocated until the work on it has ended.
        let memory = unsafe { Memory::foreign(self.engine.gpu(), pointer as usize, bytes) }?;
        Ok(DeviceBuffer::new(self, memory).forbid_sharing())
    }

    /// Borrows another library's `hipStream_t` or `CUstream`. Null is the default stream.
    ///
    /// # Errors
    /// The stream is on another device, or the handle is the per-thread one.
    ///
    /// # Safety
    /// The handle is a stream of this device's runtime, and is not destroyed before the result and
    /// its clones are dropped.
    pub unsafe fn borrow_stream(&self, raw: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller keeps the stream live until the last clone of the result is dropped.
        let open = unsafe {
            OpenStream::borrow(self.engine.gpu(), RawStream(raw as usize), Ownership::Borrowed)
        }?;
        Ok(Stream { inner: self.engine.streams.adopt(open), device: self.clone() })
    }

    /// Borrows another library's `hipEvent_t` or `CUevent`.
    ///
    /// # Errors
    /// The handle is null.
    ///
    /// # Safety
    /// The handle is an event of this device, and is not destroyed before the result is dropped.
    pub unsafe fn borrow_event(&self, raw: *mut c_void) -> Result<Event> {
        // SAFETY: the caller keeps this device's event live until the result is dropped.
        let event = unsafe { EventHandle::borrow(self.engine.gpu(), RawEvent(raw as usize)) }?;
        Ok(Event { inner: order::Event::borrowed(event), device: self.clone() })
    }
}

/// # For bindings
impl Device {
    /// Borrows `len` bytes from the pointer that `info` describes, without asking the runtime about
    /// it again. Otherwise this is [`borrow_buffer`](Self::borrow_buffer), except that the result
    /// can be [shared](DeviceBuffer::share).
    ///
    /// # Errors
    /// The pointer is not on this device, or fewer than `len` bytes follow it.
    ///
    /// # Safety
    /// The memory has stayed allocated since `info` was made. Each byte that is given to a
    /// transfer, a copy or a kernel stays so until that work has ended. Its owner accepts that any
    /// bytes may be written there.
    pub unsafe fn borrow_located(
        &self,
        info: &PointerInfo,
        len: usize,
    ) -> Result<DeviceBuffer<u8>> {
        let address = info.address;
        let refuse = |why| Err(error::invalid("device pointer", format!("{address:#x} {why}")));
        if info.runtime() != Some(self.runtime()) || info.device_index() != Some(self.index()) {
            return refuse("is not on this device");
        }
        if info.bytes_following().is_none_or(|following| following < len) {
            return refuse("is not followed by that many bytes of its allocation");
        }
        let place = if info.is_managed() { Place::Managed } else { Place::Device };
        // SAFETY: the runtime has said where the range is, and the caller keeps it there.
        let memory = unsafe { Memory::borrowed(self.engine.gpu(), address, len, place) };
        Ok(DeviceBuffer::new(self, memory))
    }

    /// Borrows a stream that its owner may destroy between calls, as a C caller may. The handle is
    /// used only during the calls that are given the result.
    ///
    /// # Errors
    /// The stream is on another device.
    ///
    /// # Safety
    /// The handle is a stream of this device's runtime. It is live during this call, and during
    /// each call that is given the result or a clone. If it is the per-thread handle, which names
    /// another stream on each thread, the result is only synchronized or queried.
    pub unsafe fn borrow_stream_per_call(&self, raw: *mut c_void) -> Result<Stream> {
        // SAFETY: the caller keeps the stream live during each call that is given the result.
        let open = unsafe {
            OpenStream::borrow(self.engine.gpu(), RawStream(raw as usize), Ownership::PerCall)
        }?;
        Ok(Stream { inner: self.engine.streams.adopt(open), device: self.clone() })
    }

    /// Loads now the kernel that copies many small ranges, which is otherwise loaded once it has
    /// proved worth it. Loading may wait for every stream. Returns whether the device has one.
    pub fn load_copy_kernel(&self) -> bool {
        process::check().is_ok() && self.engine.load_copy_kernel()
    }
}
