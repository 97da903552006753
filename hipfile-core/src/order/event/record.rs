//! One record of an event, which can be waited for whatever becomes of the event afterwards.

use std::sync::Arc;

use parking_lot::Mutex;

use super::shared::SharedRecord;
use crate::base::error::{Error, Result};
use crate::base::{Priority, backoff};
use crate::device::{EventHandle, EventKind, OpenStream, StreamKind};
use crate::order::Upstream;

/// The driver's event that stands for a record, or `None` once that has been reached.
#[derive(Debug)]
pub(super) struct Proxy(Mutex<Option<Arc<EventHandle>>>);

impl Proxy {
    pub(super) fn new(event: &Arc<EventHandle>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(Arc::clone(event)))))
    }

    fn is_reached(&self) -> Result<bool> {
        // The event is not recorded again, or given back, while this lock is held.
        let mut event = self.0.lock();
        match event.as_ref().map_or(Ok(true), |event| event.is_reached()) {
            Ok(true) => *event = None,
            // The event can be asked again when the capture is over.
            Ok(false) | Err(Error::Capturing) => {}
            Err(cause) => return Err(cause),
        }
        Ok(event.is_none())
    }

    /// Lets go of the event, which is about to be recorded again or given back to its owner.
    ///
    /// If the record has not been reached, a new stream waits for it and then records an event of
    /// our own. That stream has low priority, whose hardware queues ordinary streams do not use.
    fn let_go(&self) -> Result<()> {
        if self.is_reached()? {
            return Ok(());
        }
        let mut event = self.0.lock();
        let Some(original) = &*event else { return Ok(()) };
        let gpu = original.gpu();
        let stream = OpenStream::create(
            gpu,
            StreamKind { priority: Priority::Low, ..StreamKind::default() },
        )?;
        let copy = EventHandle::create(gpu, EventKind::default())?;
        let queued = original.hold(stream.live()).and_then(|()| copy.record(stream.live()));
        stream.drop_when_idle();
        queued.map(|()| *event = Some(Arc::new(copy)))
    }

    /// The same for a caller that cannot fail. At worst it waits for the record.
    pub(super) fn let_go_or_wait(&self) {
        if self.let_go().is_err() {
            backoff::poll(|| !matches!(self.is_reached(), Ok(false)));
            *self.0.lock() = None;
        }
    }
}

#[derive(Debug)]
pub(super) enum Source {
    Driver(Arc<Proxy>),
    OtherProcess(SharedRecord),
}

/// What an event stood for at one moment.
#[derive(Debug)]
pub struct Record {
    pub(super) source: Source,
    /// A request on a stream that has this serial or a higher one was queued after the record.
    pub(crate) serial: u64,
    /// The reads ahead of the record.
    pub(crate) upstream: Upstream,
}

impl Record {
    pub(crate) fn is_reached(&self) -> Result<bool> {
        match &self.source {
            Source::Driver(proxy) => proxy.is_reached(),
            Source::OtherProcess(record) => record.is_reached(),
        }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let backoff = backoff::Backoff::new();
        while !self.is_reached()? {
            backoff.pause();
        }
        Ok(())
    }
}
