//! Events: a point in a stream's work that threads, streams and other processes can wait for.
#![allow(unsafe_code)]

mod shared;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::shared::HANDLE_BYTES;
use self::shared::{Exporter, Importer};
use crate::base::error::{self, Error, Result};
use crate::base::process;
use crate::device::gpu::EventHandle;
use crate::device::{EventKind, RawEvent};
use crate::engine::Engine;
use crate::order::faults::Watch;
use crate::order::stream::Stream;

#[derive(Debug)]
enum Origin {
    Own { event: EventHandle, timed: bool, exporter: Option<Exporter> },
    Borrowed(EventHandle),
    Imported(Importer),
}

/// An event of ours, of another library, or of another process.
#[derive(Debug)]
pub struct Event {
    engine: Arc<Engine>,
    origin: Origin,
    /// The reads before our latest record, or `None` if we have made none.
    recorded: Mutex<Option<Vec<Watch>>>,
}

impl Event {
    fn with(engine: &Arc<Engine>, origin: Origin) -> Self {
        Self { engine: Arc::clone(engine), origin, recorded: Mutex::default() }
    }

    /// Creates an event.
    pub fn new(engine: &Arc<Engine>, kind: EventKind, interprocess: bool) -> Result<Self> {
        process::check()?;
        let (event, exporter) = (
            EventHandle::create(engine.gpu(), kind)?,
            interprocess.then(Exporter::new).transpose()?,
        );
        Ok(Self::with(engine, Origin::Own { event, timed: kind.timed, exporter }))
    }

    /// Wraps another library's event.
    ///
    /// # Safety
    /// The handle is an event of this device, and stays live until the result is dropped.
    pub unsafe fn borrow(engine: &Arc<Engine>, raw: RawEvent) -> Result<Self> {
        if raw.0 == 0 {
            return Err(error::invalid("event", "the handle is null"));
        }
        // SAFETY: the caller keeps the event.
        let event = unsafe { EventHandle::borrow(engine.gpu(), raw) };
        Ok(Self::with(engine, Origin::Borrowed(event)))
    }

    /// Opens another process's event.
    pub fn import(engine: &Arc<Engine>, handle: &[u8; HANDLE_BYTES]) -> Result<Self> {
        process::check()?;
        Ok(Self::with(engine, Origin::Imported(Importer::open(engine, handle)?)))
    }

    /// A handle that another process can open.
    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        process::check()?;
        match &self.origin {
            Origin::Own { exporter: Some(exporter), .. } => Ok(exporter.handle()),
            _ => Err(error::invalid(
                "event",
                "only one created with the INTERPROCESS flag can be exported",
            )),
        }
    }

    /// The runtime's handle. An imported event has none.
    pub fn raw(&self) -> Option<RawEvent> {
        self.native().ok().map(|event| event.raw)
    }

    fn native(&self) -> Result<&EventHandle, &Importer> {
        match &self.origin {
            Origin::Own { event, .. } | Origin::Borrowed(event) => Ok(event),
            Origin::Imported(importer) => Err(importer),
        }
    }

    /// Makes the event stand for the stream's work so far.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.check_device(self.engine.gpu(), "event and stream")?;
        let event = self.native().map_err(|_| {
            error::invalid("event", "only the process that exported it can record it")
        })?;
        let _queueing = stream.gpu().queueing();
        let mut recorded = self.recorded.lock();
        if let Origin::Own { exporter: Some(exporter), .. } = &self.origin {
            exporter.record(stream)?;
        }
        // SAFETY: both handles are live, and of one device.
        unsafe { event.record(&stream.handle) }?;
        *recorded = Some(stream.faults.export());
        Ok(())
    }

    /// Holds `stream` until the latest record.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        stream.check_device(self.engine.gpu(), "event and stream")?;
        let _queueing = stream.gpu().queueing();
        let raw = match self.native() {
            Ok(event) => event.raw,
            Err(importer) => return importer.hold(&self.engine, stream),
        };
        let recorded = self.recorded.lock();
        // SAFETY: both handles are live, and of one device.
        unsafe { stream.gpu().driver().wait_event(stream.raw(), raw) }?;
        stream.faults.import(recorded.as_deref().unwrap_or_default());
        Ok(())
    }

    /// Whether the latest record, if any, has been reached.
    pub fn query(&self) -> Result<bool> {
        process::check()?;
        self.native().map_or_else(Importer::query, EventHandle::is_reached)
    }

    /// Waits for the latest record, if any.
    pub fn synchronize(&self) -> Result<()> {
        process::check()?;
        self.native().map_or_else(Importer::wait, EventHandle::wait)
    }

    fn timed(&self) -> Result<RawEvent> {
        match &self.origin {
            Origin::Own { timed: false, .. } | Origin::Imported(_) => {
                Err(Error::NoTiming("has timing turned off"))
            }
            Origin::Own { .. } if self.recorded.lock().is_none() => {
                Err(Error::NoTiming("has never been recorded"))
            }
            Origin::Own { event, .. } | Origin::Borrowed(event) => Ok(event.raw),
        }
    }

    /// The time from `start`'s record to this one's, or zero if that came later.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        process::check()?;
        if !Arc::ptr_eq(&self.engine, &start.engine) {
            return Err(Error::DeviceMismatch("two events"));
        }
        let (from, to) = (start.timed()?, self.timed()?);
        if !(start.query()? && self.query()?) {
            return Err(Error::NotReady);
        }
        // SAFETY: both handles are live, and of one device.
        let ms = unsafe { self.engine.gpu().driver().elapsed_ms(from, to) }?;
        Ok(Duration::try_from_secs_f64(f64::from(ms) / 1e3).unwrap_or_default())
    }
}
