//! Events: a point in a stream's work that threads, streams and other processes can wait for.

mod shared;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::shared::HANDLE_BYTES;
use self::shared::{Exporter, Importer};
use super::Stream;
use super::faults::Watch;
use crate::base::error::{self, Error, Result};
use crate::base::process;
use crate::device::{EventHandle, EventKind, Gpu, RawEvent};

/// Who may wait for an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Only this process may.
    Private,
    /// Other processes may too.
    Interprocess,
}

#[derive(Debug)]
enum Origin {
    Own { event: EventHandle, timed: bool, exporter: Option<Exporter> },
    Borrowed(EventHandle),
    Imported(Importer),
}

/// An event of ours, of another library, or of another process.
#[derive(Debug)]
pub struct Event {
    gpu: Arc<Gpu>,
    origin: Origin,
    /// The reads before our latest record, or `None` if we have made none.
    recorded: Mutex<Option<Vec<Watch>>>,
}

impl Event {
    fn with(gpu: &Arc<Gpu>, origin: Origin) -> Self {
        Self { gpu: Arc::clone(gpu), origin, recorded: Mutex::default() }
    }

    /// Creates an event.
    pub fn new(gpu: &Arc<Gpu>, kind: EventKind, sharing: Sharing) -> Result<Self> {
        process::check()?;
        let event = EventHandle::create(gpu, kind)?;
        let exporter = (sharing == Sharing::Interprocess).then(Exporter::new).transpose()?;
        Ok(Self::with(gpu, Origin::Own { event, timed: kind.timed, exporter }))
    }

    /// Wraps another library's event.
    pub fn borrowed(event: EventHandle) -> Self {
        Self::with(&Arc::clone(event.gpu()), Origin::Borrowed(event))
    }

    /// Opens another process's event.
    pub fn import(gpu: &Arc<Gpu>, handle: &[u8; HANDLE_BYTES]) -> Result<Self> {
        process::check()?;
        Ok(Self::with(gpu, Origin::Imported(Importer::open(gpu, handle)?)))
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
        self.native().ok().map(EventHandle::raw)
    }

    fn native(&self) -> Result<&EventHandle, &Importer> {
        match &self.origin {
            Origin::Own { event, .. } | Origin::Borrowed(event) => Ok(event),
            Origin::Imported(importer) => Err(importer),
        }
    }

    /// Makes the event stand for the stream's work so far.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.gpu, "event and stream")?;
        let event = self.native().map_err(|_| {
            error::invalid("event", "only the process that exported it can record it")
        })?;
        let _queueing = stream.gpu().queueing();
        let mut recorded = self.recorded.lock();
        if let Origin::Own { exporter: Some(exporter), .. } = &self.origin {
            exporter.record(stream)?;
        }
        event.record(stream.live())?;
        *recorded = Some(stream.faults.export());
        Ok(())
    }

    /// Holds `stream` until the latest record.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.gpu, "event and stream")?;
        let _queueing = stream.gpu().queueing();
        let event = match self.native() {
            Ok(event) => event,
            Err(importer) => return importer.hold(stream),
        };
        let recorded = self.recorded.lock();
        event.hold(stream.live())?;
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

    fn timed(&self) -> Result<&EventHandle> {
        match &self.origin {
            Origin::Own { timed: false, .. } | Origin::Imported(_) => {
                Err(Error::NoTiming("has timing turned off"))
            }
            Origin::Own { .. } if self.recorded.lock().is_none() => {
                Err(Error::NoTiming("has never been recorded"))
            }
            Origin::Own { event, .. } | Origin::Borrowed(event) => Ok(event),
        }
    }

    /// The time from `start`'s record to this one's, or zero if that came later.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        process::check()?;
        if !Arc::ptr_eq(&self.gpu, &start.gpu) {
            return Err(Error::DeviceMismatch("two events"));
        }
        let from = start.timed()?;
        let to = self.timed()?;
        if !(start.query()? && self.query()?) {
            return Err(Error::NotReady);
        }
        let ms = to.milliseconds_since(from)?;
        Ok(Duration::try_from_secs_f64(f64::from(ms) / 1e3).unwrap_or_default())
    }
}
