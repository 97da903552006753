//! Streams.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use hipfile_core::device::StreamKind;
use hipfile_core::engine;

use crate::{Device, Error, Event, Priority, Result};

/// A queue of work that runs in order: file transfers, copies and kernels alike.
///
/// A transfer holds its stream while the disk works. Drivers run many streams on a few hardware
/// queues, so that can delay other streams too; a background request never does. About 1,000
/// entries fit in a queue, which is 5 GiB of one transfer or 250 small ones, and queueing more
/// blocks until earlier entries have ended.
///
/// A failed read fails the file writes queued behind it, on this stream or through an [`Event`],
/// until [`synchronize`](Self::synchronize) or [`take_error`](Self::take_error) has reported it.
///
/// Clones are the same stream. Dropping the last one does not stop its work, or wait for it.
///
/// ```
/// let gpu = hipfile::Device::auto()?;
/// let (buffer, stream) = (gpu.alloc::<u16>(2)?, gpu.stream()?);
/// buffer.fill_async(9, &stream)?;
/// let download = buffer.to_vec_async(&stream)?;
/// stream.synchronize()?;
/// assert_eq!(download.wait()?, [9, 9]);
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    pub(crate) inner: Arc<engine::Stream>,
    pub(crate) device: Device,
}

/// # Streams
impl Device {
    /// Creates a stream. It does not synchronise with the default stream.
    ///
    /// # Errors
    /// The driver failed.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_builder().create()
    }

    /// Starts on a stream with other than the default settings.
    pub fn stream_builder(&self) -> StreamBuilder {
        StreamBuilder { device: self.clone(), kind: StreamKind::default() }
    }

    /// The runtime's default (null) stream.
    pub fn default_stream(&self) -> Stream {
        Stream { inner: Arc::clone(self.engine.streams.default_stream()), device: self.clone() }
    }
}

/// Settings for a [`Stream`].
///
/// ```
/// let gpu = hipfile::Device::auto()?;
/// // As `hipStreamCreate` makes it.
/// let stream = gpu.stream_builder().synchronize_with_default(true).create()?;
/// let buffer = gpu.alloc::<u8>(2)?;
/// buffer.fill_async(3, &gpu.default_stream())?;
/// assert_eq!(buffer.to_vec_async(&stream)?.wait()?, [3, 3]);
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamBuilder {
    device: Device,
    kind: StreamKind,
}

impl StreamBuilder {
    /// Whether its work waits for the default stream's earlier work, and the default stream's for
    /// its own. The default is false.
    pub fn synchronize_with_default(mut self, synchronize: bool) -> Self {
        self.kind.synchronizes_with_default = synchronize;
        self
    }

    /// Which stream's kernels the GPU prefers. The priority of a file transfer is its file's or its
    /// batch's. CUDA has nothing below `Normal`, and the host device has no priorities.
    ///
    /// `High` streams share hardware queues with the copies of blocking and background requests,
    /// which may therefore wait while such a stream is held.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.kind.priority = priority;
        self
    }

    /// Creates the stream.
    ///
    /// # Errors
    /// The driver failed.
    pub fn create(self) -> Result<Stream> {
        Ok(Stream { inner: self.device.engine.streams.create(self.kind)?, device: self.device })
    }
}

impl Stream {
    /// Waits for all the work queued so far. Its completions then have their results.
    ///
    /// # Errors
    /// The first failure on this stream that has not been reported yet.
    pub fn synchronize(&self) -> Result<()> {
        self.device.engine.streams.synchronize(&self.inner)
    }

    /// Reports what [`synchronize`](Self::synchronize) would, of the work that has ended, without
    /// waiting for the rest.
    #[must_use]
    pub fn take_error(&self) -> Option<Error> {
        self.inner.take_error()
    }

    /// Whether all the work queued so far has ended.
    ///
    /// # Errors
    /// The stream is under graph capture, or the driver failed.
    pub fn is_idle(&self) -> Result<bool> {
        self.inner.is_idle()
    }

    /// Holds later work until the event's latest record, if it has one, has been reached.
    ///
    /// # Errors
    /// The devices differ, the event's exporter is gone, or the driver failed.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        event.inner.hold(&self.inner)
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its `hipStream_t` or `CUstream`, to lend to another library while this stream lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.inner.raw().0 as *mut c_void
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("raw", &self.as_raw()).field("device", &self.device).finish()
    }
}
