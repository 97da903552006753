//! Events: a point in a stream's work that threads, streams and other processes can wait for.

mod record;
mod shared;

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::record::Record;
use self::record::{Proxy, Recorder};
pub use self::shared::HANDLE_BYTES;
use self::shared::{Exporter, Importer};
use super::watch::Watch;
use super::{Stream, Upstream};
use crate::base::error::{self, Error, Result};
use crate::base::{next_serial, process};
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
    Own { event: Arc<EventHandle>, timed: bool, exporter: Option<Exporter> },
    Borrowed(Arc<EventHandle>),
    Imported(Importer),
}

/// What we know of an event's latest record.
#[derive(Debug, Default)]
struct Latest {
    /// It is `None` if we have made no record.
    serial: Option<u64>,
    /// The reads before it.
    watches: Vec<Watch>,
    /// One for each [`Record`] that has been taken of it.
    proxies: Vec<Weak<Proxy>>,
}

impl Latest {
    fn add_proxy(&mut self, event: &Arc<EventHandle>) -> Arc<Proxy> {
        if self.proxies.len() == self.proxies.capacity() {
            self.proxies.retain(|proxy| proxy.strong_count() > 0);
        }
        let proxy = Proxy::new(event);
        self.proxies.push(Arc::downgrade(&proxy));
        proxy
    }

    /// Called before the event is recorded again, or given back to its owner.
    fn let_go(&mut self) {
        self.proxies
            .drain(..)
            .filter_map(|proxy| proxy.upgrade())
            .for_each(|proxy| proxy.let_go_or_wait());
    }
}

/// An event of ours, of another library, or of another process.
#[derive(Debug)]
pub struct Event {
    gpu: Arc<Gpu>,
    origin: Origin,
    latest: Mutex<Latest>,
}

impl Event {
    fn with(gpu: &Arc<Gpu>, origin: Origin) -> Self {
        Self { gpu: Arc::clone(gpu), origin, latest: Mutex::default() }
    }

    /// Creates an event.
    pub fn new(gpu: &Arc<Gpu>, kind: EventKind, sharing: Sharing) -> Result<Self> {
        process::check()?;
        let event = Arc::new(EventHandle::create(gpu, kind)?);
        let exporter = (sharing == Sharing::Interprocess).then(Exporter::new).transpose()?;
        Ok(Self::with(gpu, Origin::Own { event, timed: kind.timed, exporter }))
    }

    /// Wraps another library's event.
    pub fn borrowed(event: EventHandle) -> Self {
        Self::with(&Arc::clone(event.gpu()), Origin::Borrowed(Arc::new(event)))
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
        self.native().ok().map(|event| event.lend())
    }

    fn native(&self) -> Result<&Arc<EventHandle>, &Importer> {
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
        let mut latest = self.latest.lock();
        latest.let_go();
        if let Origin::Own { exporter: Some(exporter), .. } = &self.origin {
            exporter.record(stream)?;
        }
        stream.timeline.record_user_event(event, stream.live())?;
        latest.serial = Some(next_serial());
        latest.watches = stream.faults.export();
        Ok(())
    }

    /// What the event stands for now. `gpu` is the device that will wait for it.
    pub fn latest_record(&self, gpu: &Arc<Gpu>) -> Result<Record> {
        process::check()?;
        if !Arc::ptr_eq(gpu, &self.gpu) {
            return Err(Error::DeviceMismatch("event and batch"));
        }
        let mut latest = self.latest.lock();
        let (recorder, serial) = match self.native() {
            Err(importer) => (Recorder::OtherProcess(importer.latest_record()), None),
            // We cannot know when someone else last recorded an event that they have.
            Ok(event) => (
                Recorder::Driver(latest.add_proxy(event)),
                latest.serial.filter(|_| !event.is_lent()),
            ),
        };
        let serial = serial.unwrap_or_else(next_serial);
        Ok(Record { recorder, serial, upstream: Upstream::of(&latest.watches) })
    }

    /// Holds `stream` until the latest record.
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.gpu, "event and stream")?;
        let _queueing = stream.gpu().queueing();
        let event = match self.native() {
            Ok(event) => event,
            Err(importer) => return importer.hold(stream),
        };
        let latest = self.latest.lock();
        event.hold(stream.live())?;
        stream.faults.import(&latest.watches);
        Ok(())
    }

    /// Whether the latest record, if any, has been reached.
    pub fn query(&self) -> Result<bool> {
        process::check()?;
        self.native().map_or_else(Importer::query, |event| event.is_reached())
    }

    /// Waits for the latest record, if any.
    pub fn synchronize(&self) -> Result<()> {
        process::check()?;
        self.native().map_or_else(Importer::wait, |event| event.wait())
    }

    fn timed(&self) -> Result<&EventHandle> {
        match &self.origin {
            Origin::Own { timed: false, .. } | Origin::Imported(_) => {
                Err(Error::NoTiming("has timing turned off"))
            }
            Origin::Own { .. } if self.latest.lock().serial.is_none() => {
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

impl Drop for Event {
    fn drop(&mut self) {
        if matches!(self.origin, Origin::Borrowed(_)) && process::check().is_ok() {
            self.latest.get_mut().let_go();
        }
    }
}
