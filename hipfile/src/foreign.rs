//! Borrowing other libraries' memory, streams and events. We use the device's primary context and
//! the runtime that the process has already loaded, as they do.
#![allow(unsafe_code)]

use std::ffi::c_void;

use hipfile_core::error;
use hipfile_core::memory::Memory;
use hipfile_core::runtime::{RawEvent, RawStream};

use crate::{Device, DeviceBuffer, Event, Pod, Result, Stream, operand};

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
        // SAFETY: passed on from the caller.
        unsafe { Memory::foreign(self.engine.gpu(), pointer as usize, bytes) }
            .map(|memory| DeviceBuffer::new(self, memory))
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
        // SAFETY: passed on from the caller.
        let inner = unsafe { self.engine.borrow_stream(RawStream(raw as usize)) }?;
        Ok(Stream { inner, device: self.clone() })
    }

    /// Borrows another library's `hipEvent_t` or `CUevent`.
    ///
    /// # Errors
    /// The handle is null.
    ///
    /// # Safety
    /// The handle is an event of this device, and is not destroyed before the result is dropped.
    pub unsafe fn borrow_event(&self, raw: *mut c_void) -> Result<Event> {
        // SAFETY: passed on from the caller.
        unsafe { hipfile_core::event::Event::borrow(&self.engine, RawEvent(raw as usize)) }
            .map(|inner| Event { inner })
    }
}
