//! A stream, and what we know of the work on it.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Faults, Ledger, Unreported, ViewMut};
use crate::base::error::{Error, Result};
use crate::base::{Use, process};
use crate::device::{Function, Gpu, LiveStream, OpenStream, RawStream, Shape, Timeline};

/// A stream, its progress, its failures and its unfinished requests.
#[derive(Debug)]
pub struct Stream {
    pub(crate) open: OpenStream,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) faults: Arc<Faults>,
    pub(crate) ledger: Arc<Ledger>,
}

impl Stream {
    pub(crate) fn new(open: OpenStream, unreported: &Arc<Unreported>) -> Self {
        let timeline = Timeline::new(&open);
        Self { open, timeline, faults: Faults::new(unreported), ledger: Arc::default() }
    }

    /// The runtime's handle.
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.live().raw()
    }

    #[inline]
    pub(crate) fn live(&self) -> LiveStream<'_> {
        self.open.live()
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        self.open.gpu()
    }

    /// Refuses a thing that is not from this stream's device. `pair` names both, for the error.
    #[inline]
    pub(crate) fn check_device(&self, gpu: &Arc<Gpu>, pair: &'static str) -> Result<()> {
        process::check()?;
        if Arc::ptr_eq(self.gpu(), gpu) { Ok(()) } else { Err(Error::DeviceMismatch(pair)) }
    }

    /// Refuses a stream that is under graph capture.
    pub fn refuse_capture(&self) -> Result<()> {
        if self.live().is_capturing()? { Err(Error::Capturing) } else { Ok(()) }
    }

    /// Waits for the driver to finish the stream's work, and reports no failed request.
    pub fn wait_for_driver(&self) -> Result<()> {
        process::check()?;
        self.refuse_capture()?;
        self.drain()
    }

    /// The same for a stream that is known not to be under capture.
    pub(crate) fn drain(&self) -> Result<()> {
        self.timeline.settle_by(|| self.live().synchronize())
    }

    /// Whether all of the stream's work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        process::check()?;
        self.refuse_capture()?;
        self.live().is_idle()
    }

    /// Takes the first failure that has not been reported.
    pub fn take_error(&self) -> Option<Error> {
        process::check().err().or_else(|| self.faults.report())
    }

    /// Queues a kernel. `buffers` stay allocated until it has ended.
    ///
    /// # Safety
    /// The arguments are what the kernel expects, and it touches no memory that it should not.
    #[inline]
    pub unsafe fn launch(
        &self,
        function: &Function,
        shape: Shape,
        arguments: &[u8],
        buffers: &[ViewMut<'_>],
    ) -> Result<()> {
        self.check_device(function.gpu(), "kernel and stream")?;
        buffers.iter().try_for_each(|view| self.check_device(view.gpu(), "stream and buffer"))?;
        let _queueing = self.gpu().queueing();
        // SAFETY: the devices agree, the marks keep the buffers, and the caller vouches for the rest.
        unsafe { function.launch(self.live(), &self.timeline, shape, arguments) }?;
        buffers.iter().for_each(|view| view.mark(self, Use::Exclusive));
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.raw() != RawStream::DEFAULT && process::check().is_ok() {
            self.timeline.close(&self.open);
        }
    }
}
