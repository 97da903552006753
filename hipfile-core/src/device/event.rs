//! A driver's events, owned or borrowed.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::reaper::Resource;
use super::stream::StreamHandle;
use super::timeline::Coverage;
use super::{EventKind, Gpu, LiveStream, Ownership, RawEvent};
use crate::base::backoff;
use crate::base::error::{self, Error, Result};

/// A live event. The streams that its methods are given must be of its device.
#[derive(Debug)]
pub struct EventHandle {
    gpu: Arc<Gpu>,
    raw: RawEvent,
    is_owned: bool,
    /// The stream of the latest record. HIP reads it whenever the event is used, so it is kept.
    recorded_on: Mutex<Option<Arc<StreamHandle>>>,
    /// The work that has ended once the latest record is reached, if we know.
    coverage: Mutex<Option<Coverage>>,
    /// Whether someone else has the handle, and so may record it without our knowing.
    is_lent: AtomicBool,
}

impl EventHandle {
    fn new(gpu: &Arc<Gpu>, raw: RawEvent, ownership: Ownership) -> Self {
        let is_owned = ownership == Ownership::Owned;
        Self {
            gpu: Arc::clone(gpu),
            raw,
            is_owned,
            recorded_on: Mutex::default(),
            coverage: Mutex::default(),
            is_lent: AtomicBool::new(!is_owned),
        }
    }

    pub(crate) fn create(gpu: &Arc<Gpu>, kind: EventKind) -> Result<Self> {
        let raw = gpu.driver().create_event(kind)?;
        Ok(Self::new(gpu, raw, Ownership::Owned))
    }

    /// Borrows another library's event.
    ///
    /// # Safety
    /// The handle is null or an event of this device, and stays live until the result is dropped.
    pub unsafe fn borrow(gpu: &Arc<Gpu>, raw: RawEvent) -> Result<Self> {
        if raw.0 == 0 {
            return Err(error::invalid("event", "the handle is null"));
        }
        Ok(Self::new(gpu, raw, Ownership::Borrowed))
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The handle, for someone else to use.
    pub(crate) fn lend(&self) -> RawEvent {
        self.is_lent.store(true, SeqCst);
        self.raw
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.is_lent.load(SeqCst)
    }

    pub(super) fn set_coverage(&self, coverage: Option<Coverage>) {
        *self.coverage.lock() = coverage;
    }

    /// Runs `ask`. If that finds the latest record reached, the work before it is noted as ended.
    fn settle_if(&self, ask: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let before = self.coverage.lock().clone();
        let is_reached = ask()?;
        // A record in between would have changed the coverage, and the answer may be about that one.
        if let Some(coverage) = before
            && is_reached
            && !self.is_lent()
            && self.coverage.lock().as_ref() == Some(&coverage)
        {
            coverage.settle();
        }
        Ok(is_reached)
    }

    /// Makes the event stand for the stream's work so far.
    pub(crate) fn record(&self, stream: LiveStream<'_>) -> Result<()> {
        // SAFETY: both types prove that their handles are live.
        unsafe { self.gpu.driver().record_event(self.raw, stream.raw()) }?;
        *self.recorded_on.lock() = Some(Arc::clone(stream.handle()));
        Ok(())
    }

    /// Holds `stream` until the latest record.
    pub(crate) fn hold(&self, stream: LiveStream<'_>) -> Result<()> {
        // SAFETY: both types prove that their handles are live.
        unsafe { self.gpu.driver().wait_event(stream.raw(), self.raw) }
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
        self.settle_if(|| unsafe { driver.query_event(self.raw) })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let driver = self.gpu.driver();
        if !driver.identity().quirks.event_waits_block_queries {
            // SAFETY: the event is live.
            let wait = || unsafe { driver.synchronize_event(self.raw) }.map(|()| true);
            return self.settle_if(wait).map(drop);
        }
        backoff::try_poll(|| self.is_reached())
    }

    /// The milliseconds from `start`'s record to this one's. Both have been reached.
    pub(crate) fn milliseconds_since(&self, start: &Self) -> Result<f32> {
        // SAFETY: both events are live.
        unsafe { self.gpu.driver().elapsed_ms(start.raw, self.raw) }
    }
}

impl Drop for EventHandle {
    fn drop(&mut self) {
        if self.is_owned {
            self.gpu.reap(Resource::Event(self.raw));
        }
    }
}
