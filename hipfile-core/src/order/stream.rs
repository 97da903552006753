//! A stream, and what we know of the work on it.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::base::error::{Error, Result};
use crate::base::process;
use crate::device::RawStream;
use crate::device::gpu::{Gpu, StreamHandle};
use crate::device::timeline::Timeline;
use crate::engine::ordered::Lane;
use crate::order::faults::Faults;
use crate::order::ledger::Ledger;

/// No request owns this, so it drops on a user's thread, where calling the driver is allowed.
#[derive(Debug)]
pub struct Stream {
    gpu: Arc<Gpu>,
    pub(crate) handle: Arc<StreamHandle>,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) faults: Arc<Faults>,
    /// The unfinished file operations.
    pub(crate) ledger: Arc<Ledger>,
    /// Held while an operation's entries are queued. No worker ever needs it.
    pub(crate) lane: Mutex<Weak<Lane>>,
}

impl Stream {
    pub(crate) fn new(gpu: &Arc<Gpu>, handle: Arc<StreamHandle>) -> Self {
        Self {
            gpu: Arc::clone(gpu),
            timeline: Timeline::new(gpu, &handle),
            handle,
            faults: Arc::default(),
            ledger: Arc::default(),
            lane: Mutex::default(),
        }
    }

    /// The runtime's handle.
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.handle.raw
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
        if unsafe { self.gpu.driver().is_capturing(self.raw()) }? {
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
        self.timeline.settle_by(|| unsafe { self.gpu.driver().synchronize_stream(self.raw()) })
    }

    /// Whether all of the stream's work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        process::check()?;
        self.refuse_capture()?;
        // SAFETY: the handle is live while `self` is.
        unsafe { self.gpu.driver().query_stream(self.raw()) }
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
        if self.raw() != RawStream::DEFAULT && process::check().is_ok() {
            self.timeline.close(&self.handle);
        }
    }
}
