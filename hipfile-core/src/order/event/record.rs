//! One record of an event, which can be waited for whatever becomes of the event afterwards.

use std::sync::Arc;

use parking_lot::Mutex;

use super::shared::SharedRecord;
use crate::base::error::{Error, Result};
use crate::base::{Priority, backoff};
use crate::device::{EventHandle, EventKind, OpenStream, StreamKind};
use crate::order::Upstream;

#[derive(Debug)]
enum State {
    /// This event stands for the record.
    Pending(Arc<EventHandle>),
    Reached,
    /// The event had to be let go while the driver could not say whether it had been reached.
    Unknown(Error),
}

/// Follows one record of a driver's event.
#[derive(Debug)]
pub(super) struct Proxy(Mutex<State>);

impl Proxy {
    pub(super) fn new(event: &Arc<EventHandle>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State::Pending(Arc::clone(event)))))
    }

    fn is_reached(&self) -> Result<bool> {
        // The event is not recorded again, or given back, while this lock is held.
        let mut state = self.0.lock();
        let is_reached = match &*state {
            State::Pending(event) => match event.is_reached() {
                // The event can be asked again when the capture is over.
                Err(Error::Capturing) => false,
                answer => answer?,
            },
            State::Reached => true,
            State::Unknown(cause) => return Err(cause.clone()),
        };
        if is_reached {
            *state = State::Reached;
        }
        Ok(is_reached)
    }

    fn wait(&self) -> Result<()> {
        backoff::try_poll(|| self.is_reached())
    }

    /// Lets go of the event, which is about to be recorded again or given back to its owner.
    ///
    /// If the record has not been reached, a new stream waits for it and then records an event of
    /// our own. That stream has low priority, whose hardware queues ordinary streams do not use.
    fn let_go(&self) -> Result<()> {
        if self.is_reached()? {
            return Ok(());
        }
        let mut state = self.0.lock();
        let State::Pending(original) = &*state else { return Ok(()) };
        let gpu = original.gpu();
        let stream = OpenStream::create(
            gpu,
            StreamKind { priority: Priority::Low, ..StreamKind::default() },
        )?;
        let copy = EventHandle::create(gpu, EventKind::default())?;
        let queued = original.hold(stream.live()).and_then(|()| copy.record(stream.live()));
        stream.drop_when_idle();
        queued.map(|()| *state = State::Pending(Arc::new(copy)))
    }

    /// The same for a caller that cannot fail. At worst it waits for the record.
    pub(super) fn let_go_or_wait(&self) {
        if let Err(cause) = self.let_go().or_else(|_| self.wait()) {
            *self.0.lock() = State::Unknown(cause);
        }
    }
}

#[derive(Debug)]
pub(super) enum Recorder {
    Driver(Arc<Proxy>),
    OtherProcess(SharedRecord),
}

/// What an event stood for at one moment.
#[derive(Debug)]
pub struct Record {
    pub(super) recorder: Recorder,
    /// A request on a stream that has this serial or a higher one was queued after the record.
    pub(crate) serial: u64,
    /// The reads ahead of the record.
    pub(crate) upstream: Upstream,
}

impl Record {
    pub(crate) fn is_reached(&self) -> Result<bool> {
        match &self.recorder {
            Recorder::Driver(proxy) => proxy.is_reached(),
            Recorder::OtherProcess(record) => record.is_reached(),
        }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        backoff::try_poll(|| self.is_reached())
    }

    /// Waits for the record, and fails as a write does if it is behind a failed read.
    pub fn wait_to_write(&self) -> Result<()> {
        self.wait()?;
        self.upstream.failure().map_or(Ok(()), |cause| Err(Error::Poisoned(Arc::new(cause))))
    }
}
