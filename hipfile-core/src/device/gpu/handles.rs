//! A driver's streams and events, owned or borrowed.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{Gpu, Resource};
use crate::base::backoff::Backoff;
use crate::base::error::{Error, Result};
use crate::device::{Driver, EventKind, RawEvent, RawStream, StreamKind};
use crate::plan::request::Priority;

/// Who keeps a stream alive, and so when we may use its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// We do, and we destroy it.
    Owned,
    /// Its owner does, until our borrow ends.
    Borrowed,
    /// Its owner does, but only during each call that names it.
    PerCall,
}

/// A stream's handle. An owned one is destroyed with the last reference, by when it is idle.
#[derive(Debug)]
pub(crate) struct StreamHandle {
    gpu: Arc<Gpu>,
    pub(crate) raw: RawStream,
    pub(crate) tenure: Tenure,
    /// Whether the handle may be used outside a call that names the stream.
    is_live: RwLock<bool>,
}

impl StreamHandle {
    pub(crate) fn create(gpu: &Arc<Gpu>, kind: StreamKind) -> Result<Arc<Self>> {
        let raw = gpu.driver().create_stream(kind)?;
        // SAFETY: the stream is new, and the result destroys it.
        Ok(unsafe { Self::wrap(gpu, raw, Tenure::Owned) })
    }

    /// # Safety
    /// The stream is this device's, and is kept alive as `tenure` says.
    pub(crate) unsafe fn wrap(gpu: &Arc<Gpu>, raw: RawStream, tenure: Tenure) -> Arc<Self> {
        let is_live = RwLock::new(tenure != Tenure::PerCall);
        Arc::new(Self { gpu: Arc::clone(gpu), raw, tenure, is_live })
    }

    /// Stops all use of a borrowed handle, once any use that is under way has ended.
    pub(crate) fn end_borrow(&self) {
        *self.is_live.write() = false;
    }

    /// Runs `call` while the handle is certain to be live, or gives `None` if it is not.
    pub(crate) fn if_live<T>(&self, call: impl FnOnce(&dyn Driver) -> T) -> Option<T> {
        let is_live = self.is_live.read_recursive();
        is_live.then(|| call(self.gpu.driver()))
    }

    /// Whether the stream is live and under graph capture.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        self.if_live(|driver| unsafe { driver.is_capturing(self.raw) }).unwrap_or(Ok(false))
    }

    /// Whether the stream is live and has unfinished work. One under capture counts as busy, since
    /// asking would end the capture. A lost device runs nothing, so a failure counts as idle.
    pub(crate) fn is_busy(&self) -> bool {
        // SAFETY: the handle is live.
        let ask = |driver: &dyn Driver| unsafe {
            Ok::<_, Error>(driver.is_capturing(self.raw)? || !driver.query_stream(self.raw)?)
        };
        matches!(self.if_live(ask), Some(Ok(true)))
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        if self.tenure == Tenure::Owned {
            self.gpu.reap(Resource::Stream(self.raw));
        }
    }
}

/// A high-priority stream for our own copies. Drivers give those their own hardware queues, where
/// users' ordinary streams do not hold them up.
#[derive(Debug)]
pub(crate) struct SideStream(pub(crate) Arc<StreamHandle>);

impl SideStream {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let kind = StreamKind { priority: Priority::High, ..StreamKind::default() };
        StreamHandle::create(gpu, kind).map(Self)
    }

    /// Queues work and waits for it. What was queued has ended even if this fails: `enqueue` may
    /// have failed halfway, and a wait that fails is tried again.
    pub(crate) fn run(&self, enqueue: impl FnOnce(RawStream) -> Result<()>) -> Result<()> {
        let queued = enqueue(self.0.raw);
        // SAFETY: the stream is ours.
        let wait = || unsafe { self.0.gpu.driver().synchronize_stream(self.0.raw) };
        queued.and(wait().inspect_err(|_| _ = wait()))
    }
}

/// An event's handle.
#[derive(Debug)]
pub(crate) struct EventHandle {
    gpu: Arc<Gpu>,
    pub(crate) raw: RawEvent,
    is_owned: bool,
    /// The stream of the latest record. HIP reads it whenever the event is used, so it is kept.
    recorded_on: Mutex<Option<Arc<StreamHandle>>>,
}

impl EventHandle {
    pub(crate) fn create(gpu: &Arc<Gpu>, kind: EventKind) -> Result<Self> {
        let raw = gpu.driver().create_event(kind)?;
        Ok(Self { gpu: Arc::clone(gpu), raw, is_owned: true, recorded_on: Mutex::default() })
    }

    /// # Safety
    /// The event is this device's, and stays live until the result is dropped.
    pub(crate) unsafe fn borrow(gpu: &Arc<Gpu>, raw: RawEvent) -> Self {
        Self { gpu: Arc::clone(gpu), raw, is_owned: false, recorded_on: Mutex::default() }
    }

    /// # Safety
    /// The stream is this device's, and is live during the call.
    pub(crate) unsafe fn record(&self, stream: &Arc<StreamHandle>) -> Result<()> {
        // SAFETY: the event is live, and the caller vouches for the stream.
        unsafe { self.gpu.driver().record_event(self.raw, stream.raw) }?;
        *self.recorded_on.lock() = Some(Arc::clone(stream));
        Ok(())
    }

    /// Whether the latest record has been reached. Where asking would end a capture of the
    /// record's stream, this is [`Error::Capturing`].
    pub(crate) fn is_reached(&self) -> Result<bool> {
        let driver = self.gpu.driver();
        let stream = self.recorded_on.lock().clone();
        if let Some(stream) = &stream
            && driver.identity().quirks.event_queries_end_captures
            && stream.is_capturing()?
        {
            return Err(Error::Capturing);
        }
        // SAFETY: the event is live.
        unsafe { driver.query_event(self.raw) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let driver = self.gpu.driver();
        if !driver.identity().quirks.event_waits_block_queries {
            // SAFETY: the event is live.
            return unsafe { driver.synchronize_event(self.raw) };
        }
        let backoff = Backoff::new();
        while !self.is_reached()? {
            backoff.pause();
        }
        Ok(())
    }
}

impl Drop for EventHandle {
    fn drop(&mut self) {
        if self.is_owned {
            self.gpu.reap(Resource::Event(self.raw));
        }
    }
}
