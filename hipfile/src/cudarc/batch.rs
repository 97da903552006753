//! Many ranges of `cudarc`'s slices as one request.
#![allow(unsafe_code)]

use ::cudarc::driver::{CudaView, CudaViewMut};

use super::SharedStream;
use super::loans::Loans;
use crate::{BatchResults, Completion, Pod, ReadBatch, RegisteredFile, Result, WriteBatch};

/// A [`ReadBatch`] into `cudarc`'s views, which it borrows until it is run.
///
/// ```no_run
/// # let theirs = cudarc::driver::CudaContext::new(0)?.default_stream();
/// # let file = hipfile::RegisteredFile::open("pages.bin")?;
/// let stream = hipfile::cudarc::SharedStream::new(&theirs)?;
/// let mut pages = theirs.alloc_zeros::<u8>(8192)?;
/// let (first, second) = pages.split_at_mut(4096);
/// let mut batch = stream.read_batch();
/// batch.read_exact_at(&file, first, 1 << 20)?;
/// batch.read_exact_at(&file, second, 0)?;
/// batch.run_async()?.wait()?.total()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
/// A slice cannot go before its batch has been run:
/// ```compile_fail,E0505
/// # let theirs = cudarc::driver::CudaContext::new(0)?.default_stream();
/// # let file = hipfile::RegisteredFile::open("pages.bin")?;
/// # let stream = hipfile::cudarc::SharedStream::new(&theirs)?;
/// # let mut pages = theirs.alloc_zeros::<u8>(8192)?;
/// let mut batch = stream.read_batch();
/// batch.read_exact_at(&file, pages.as_view_mut(), 0)?;
/// drop(pages);
/// batch.run_async()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "a batch does nothing until it is run"]
pub struct SharedReadBatch<'a> {
    batch: ReadBatch<'a>,
    loans: Loans<'a>,
}

/// A [`WriteBatch`] from `cudarc`'s views, which it borrows until it is run.
#[derive(Debug)]
#[must_use = "a batch does nothing until it is run"]
pub struct SharedWriteBatch<'a> {
    batch: WriteBatch<'a>,
    loans: Loans<'a>,
}

impl SharedStream {
    /// An empty batch of reads for this stream.
    pub fn read_batch(&self) -> SharedReadBatch<'_> {
        SharedReadBatch { batch: ReadBatch::new(self.ours.device()), loans: Loans::new(self) }
    }

    /// An empty batch of writes for this stream.
    pub fn write_batch(&self) -> SharedWriteBatch<'_> {
        SharedWriteBatch { batch: WriteBatch::new(self.ours.device()), loans: Loans::new(self) }
    }
}

impl<'a> SharedReadBatch<'a> {
    /// As [`ReadBatch::read_exact_at`].
    ///
    /// # Errors
    /// The view is from another `CudaContext` object than the stream.
    pub fn read_exact_at<T: Pod>(
        &mut self,
        file: &RegisteredFile,
        view: CudaViewMut<'a, T>,
        offset: u64,
    ) -> Result<usize> {
        // SAFETY: the batch takes the buffer, and is only run inside `enqueue`.
        let buffer = unsafe { self.loans.add(view)?.buffer() }?;
        Ok(self.batch.read_exact_at(file, buffer, offset))
    }

    /// As [`ReadBatch::read_strided_at`].
    ///
    /// # Errors
    /// The view is from another `CudaContext` object than the stream.
    pub fn read_strided_at<T: Pod>(
        &mut self,
        file: &RegisteredFile,
        view: CudaViewMut<'a, T>,
        offset: u64,
        row_bytes: usize,
        pitch: u64,
    ) -> Result<usize> {
        // SAFETY: the batch takes the buffer, and is only run inside `enqueue`.
        let buffer = unsafe { self.loans.add(view)?.buffer() }?;
        Ok(self.batch.read_strided_at(file, buffer, offset, row_bytes, pitch))
    }

    /// Runs it in order on its stream.
    ///
    /// # Errors
    /// As for [`ReadBatch::run_async`].
    pub fn run_async(self) -> Result<Completion<BatchResults>> {
        self.loans.enqueue(|stream| self.batch.run_async(stream))
    }
}

impl<'a> SharedWriteBatch<'a> {
    /// As [`WriteBatch::write_at`].
    ///
    /// # Errors
    /// The view is from another `CudaContext` object than the stream.
    pub fn write_at<T: Pod>(
        &mut self,
        file: &RegisteredFile,
        view: CudaView<'a, T>,
        offset: u64,
    ) -> Result<usize> {
        // SAFETY: the batch takes the buffer, only reads it, and is only run inside `enqueue`.
        let buffer = unsafe { self.loans.add(view)?.buffer() }?;
        Ok(self.batch.write_at(file, buffer, offset))
    }

    /// Runs it in order on its stream.
    ///
    /// # Errors
    /// As for [`WriteBatch::run_async`].
    pub fn run_async(self) -> Result<Completion<BatchResults>> {
        self.loans.enqueue(|stream| self.batch.run_async(stream))
    }
}
