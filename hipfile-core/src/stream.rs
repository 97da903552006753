//! A stream, and what we know of the work on it.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::engine::ordered::Lane;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::order::faults::Faults;
use crate::order::ledger::Ledger;
use crate::order::marks::Timeline;
use crate::runtime::RawStream;
use crate::util::process;

/// No request owns this, so it drops on a user's thread, where calling the driver is allowed.
#[derive(Debug)]
pub struct Stream {
    gpu: Arc<Gpu>,
    raw: RawStream,
    owned: bool,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) faults: Arc<Faults>,
    /// The unfinished file operations.
    pub(crate) ledger: Arc<Ledger>,
    /// Held while an operation's entries are queued. No worker ever needs it.
    pub(crate) lane: Mutex<Weak<Lane>>,
}

impl Stream {
    /// # Safety
    /// The handle is this device's, and stays live until the result is dropped.
    pub(crate) unsafe fn new(gpu: &Arc<Gpu>, raw: RawStream, owned: bool) -> Self {
        let (faults, ledger, lane) = Default::default();
        Self {
            gpu: Arc::clone(gpu),
            raw,
            owned,
            timeline: Timeline::new(gpu, raw),
            faults,
            ledger,
            lane,
        }
    }

    /// The runtime's handle.
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// Refuses `what` if it is not from the same device as this stream.
    #[inline]
    pub(crate) fn check_device(&self, gpu: &Arc<Gpu>, what: &'static str) -> Result<()> {
        process::check()?;
        if Arc::ptr_eq(&self.gpu, gpu) { Ok(()) } else { Err(Error::DeviceMismatch(what)) }
    }

    pub(crate) fn refuse_capture(&self) -> Result<()> {
        // SAFETY: the handle is live while `self` is.
        if unsafe { self.gpu.driver().is_capturing(self.raw) }? {
            Err(Error::Capturing)
        } else {
            Ok(())
        }
    }

    /// Waits for the stream, and reports nothing.
    pub fn wait_for_driver(&self) -> Result<()> {
        self.refuse_capture().and_then(|()| self.drain())
    }

    /// Waits for the driver to finish the stream's work.
    pub(crate) fn drain(&self) -> Result<()> {
        // SAFETY: the handle is live while `self` is.
        self.timeline.settle_by(|| unsafe { self.gpu.driver().synchronize_stream(self.raw) })
    }

    /// Whether all of the stream's work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        process::check()?;
        self.refuse_capture()?;
        // SAFETY: the handle is live while `self` is.
        unsafe { self.gpu.driver().query_stream(self.raw) }
    }

    /// Whether any file operation on it is unfinished.
    pub fn has_requests(&self) -> bool {
        !self.ledger.is_empty()
    }

    /// Takes the first failure that has not been reported.
    pub fn take_error(&self) -> Option<Error> {
        process::check().err().or_else(|| self.faults.report())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // With no mark on its timeline, a borrowed handle is not touched again.
        let unused = !self.owned && Arc::strong_count(&self.timeline) == 1;
        if unused || self.raw == RawStream::DEFAULT || process::check().is_err() {
            return;
        }
        let (end, raw, owned) = (self.timeline.close(), self.raw, self.owned);
        self.gpu.reap(move |driver| {
            let _ = end.wait();
            if owned {
                // SAFETY: the stream is ours and idle, and its timeline no longer uses the handle.
                let _ = unsafe { driver.destroy_stream(raw) };
            }
        });
    }
}
