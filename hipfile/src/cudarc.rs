//! Reading straight into `cudarc`'s slices, and writing from them, with no `unsafe`. Needs the
//! `cudarc` feature.
//!
//! ```no_run
//! let context = cudarc::driver::CudaContext::new(0)?;
//! let theirs = context.default_stream();
//! let mut weights = theirs.alloc_zeros::<f32>(1024)?;
//!
//! let stream = hipfile::cudarc::SharedStream::new(&theirs)?;
//! let file = hipfile::RegisteredFile::open("weights.bin")?;
//! stream.read_exact_at(&file, &mut weights, 0)?;
//! // Kernels that are launched on `theirs` from here on see the file's bytes.
//! stream.synchronize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![allow(unsafe_code)]

use std::sync::Arc;

use ::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use hipfile_core::base::error;

use crate::{Completion, Device, Pod, RegisteredFile, Result, Runtime, Stream};

/// A `cudarc` stream on which files can be read and written, in order with its other work.
#[derive(Debug)]
pub struct SharedStream {
    // Dropped first, while the other still keeps the handle live.
    ours: Stream,
    theirs: Arc<CudaStream>,
}

impl SharedStream {
    /// Shares `stream`, on the [`Device`] that has its GPU and the default settings.
    ///
    /// # Errors
    /// The stream is the per-thread one, or its context is not the device's primary one.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        if !stream.context().is_primary() {
            return Err(error::invalid("stream", "its context is not the device's primary one"));
        }
        let device =
            Device::builder().runtime(Runtime::Cuda).index(stream.context().ordinal()).open()?;
        // SAFETY: we keep the stream, and give out no clone of the borrow.
        let ours = unsafe { device.borrow_stream(stream.cu_stream().cast()) }?;
        Ok(Self { ours, theirs: Arc::clone(stream) })
    }

    /// `cudarc` orders a slice's release after other streams only if the slice's own context object
    /// knows that it has several. Two objects for one GPU know nothing of each other's streams.
    fn check_context(&self, of_slice: &Arc<CudaContext>) -> Result<()> {
        if Arc::ptr_eq(of_slice, self.theirs.context()) {
            return Ok(());
        }
        Err(error::invalid("slice", "it is from another CudaContext object than the stream"))
    }

    /// As [`RegisteredFile::read_exact_at_async`].
    ///
    /// # Errors
    /// The same, or the slice is from another `CudaContext` object than the stream.
    pub fn read_exact_at<T: Pod>(
        &self,
        file: &RegisteredFile,
        slice: &mut CudaSlice<T>,
        offset: u64,
    ) -> Result<Completion> {
        self.check_context(slice.context())?;
        let len = slice.len();
        let (address, _marks_the_write) = slice.device_ptr_mut(&self.theirs);
        // SAFETY: the slice and the stream share a context, within which `cudarc` frees a slice only
        // after the work that its guard has marked. The read is queued before the guard drops.
        let buffer = unsafe { self.ours.device().borrow_buffer(address as *mut T, len) }?;
        file.read_exact_at_async(&buffer, offset, &self.ours)
    }

    /// As [`RegisteredFile::write_at_async`].
    ///
    /// # Errors
    /// The same, or the slice is from another `CudaContext` object than the stream.
    pub fn write_at<T: Pod>(
        &self,
        file: &RegisteredFile,
        slice: &CudaSlice<T>,
        offset: u64,
    ) -> Result<Completion> {
        self.check_context(slice.context())?;
        let (address, _marks_the_read) = slice.device_ptr(&self.theirs);
        // SAFETY: as in `read_exact_at`, and the memory is only read.
        let buffer = unsafe { self.ours.device().borrow_buffer(address as *mut T, slice.len()) }?;
        file.write_at_async(&buffer, offset, &self.ours)
    }

    /// As [`Stream::synchronize`].
    ///
    /// # Errors
    /// The first failed transfer that has not been reported yet.
    pub fn synchronize(&self) -> Result<()> {
        self.ours.synchronize()
    }
}
