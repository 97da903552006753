//! A `cudarc` stream, and single transfers on it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ::cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use hipfile_core::base::error;
use hipfile_core::device::RawStream;

use super::loans::Loans;
use crate::{Completion, Device, Pod, RegisteredFile, Result, Runtime, Stream};

/// A `cudarc` stream on which files can be read and written, in order with its other work.
///
/// A slice may be dropped on any thread while its transfer is pending. Where it was allocated on
/// another stream, that has a cost: that stream waits for a write from the slice, and dropping the
/// `SharedStream` waits for a read into it.
#[derive(Debug)]
pub struct SharedStream {
    // Dropped first, while the others still keep the handle live.
    pub(super) ours: Stream,
    /// The stream that `ours` borrows. It is `given`, unless that is the per-thread one.
    pub(super) theirs: Arc<CudaStream>,
    pub(super) given: Arc<CudaStream>,
    /// Whether a slice's release has been left to `cudarc`'s events to order.
    pub(super) relies_on_events: AtomicBool,
}

/// A stream whose work is in order with that of `stream`, whichever thread uses either.
///
/// The per-thread handle names another stream on each thread, and `cudarc` frees a slice on that of
/// the thread that drops it. CUDA orders the default stream with all of them.
pub(super) fn for_all_threads(stream: &Arc<CudaStream>) -> Arc<CudaStream> {
    match RawStream(stream.cu_stream() as usize) {
        RawStream::PER_THREAD => stream.context().default_stream(),
        _ => Arc::clone(stream),
    }
}

impl SharedStream {
    /// Shares `stream`, on the [`Device`] that has its GPU and the default settings.
    ///
    /// Transfers for the per-thread stream, which candle uses, run on the default stream. They are
    /// therefore in order with every thread's stream, and hold them all while the disk works.
    ///
    /// # Errors
    /// The stream's context is not the device's primary one.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        if !stream.context().is_primary() {
            return Err(error::invalid("stream", "its context is not the device's primary one"));
        }
        let device =
            Device::builder().runtime(Runtime::Cuda).index(stream.context().ordinal()).open()?;
        let theirs = for_all_threads(stream);
        // SAFETY: we keep the stream, and give out no clone of the borrow.
        let ours = unsafe { device.borrow_stream(theirs.cu_stream().cast()) }?;
        let relies_on_events = AtomicBool::new(false);
        Ok(Self { ours, theirs, given: Arc::clone(stream), relies_on_events })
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
        self.read_view_exact_at(file, slice.as_view_mut(), offset)
    }

    /// As [`read_exact_at`](Self::read_exact_at), into part of a slice.
    ///
    /// # Errors
    /// The same.
    pub fn read_view_exact_at<T: Pod>(
        &self,
        file: &RegisteredFile,
        view: CudaViewMut<'_, T>,
        offset: u64,
    ) -> Result<Completion> {
        let mut loans = Loans::new(self);
        // SAFETY: the buffer's only use is queued inside `enqueue`.
        let buffer = unsafe { loans.add(view)?.buffer() }?;
        loans.enqueue(|stream| file.read_exact_at_async(&buffer, offset, stream))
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
        self.write_view_at(file, slice.as_view(), offset)
    }

    /// As [`write_at`](Self::write_at), from part of a slice.
    ///
    /// # Errors
    /// The same.
    pub fn write_view_at<T: Pod>(
        &self,
        file: &RegisteredFile,
        view: CudaView<'_, T>,
        offset: u64,
    ) -> Result<Completion> {
        let mut loans = Loans::new(self);
        // SAFETY: the buffer's only use is queued inside `enqueue`, and only reads it.
        let buffer = unsafe { loans.add(view)?.buffer() }?;
        loans.enqueue(|stream| file.write_at_async(&buffer, offset, stream))
    }

    /// As [`Stream::synchronize`].
    ///
    /// # Errors
    /// The first failed transfer that has not been reported yet.
    pub fn synchronize(&self) -> Result<()> {
        self.ours.synchronize()
    }
}

impl Drop for SharedStream {
    /// `cudarc` heeds a slice's events only while some stream that it has created is alive. Ours may
    /// be the last, so the reads that those events stand for must end before it goes.
    fn drop(&mut self) {
        if self.relies_on_events.load(Relaxed) {
            // A driver that cannot wait has lost the context, and the work with it.
            let _ = self.theirs.synchronize();
        }
    }
}
