//! Which streams may still have copies or kernels that use a buffer or module.
//!
//! An event for each launch would double its cost. So a launch only notes its stream's epoch, and
//! whoever must wait records an event then. That also waits for the stream's later work.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, RwLock};

use super::ledger::Use;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, OwnedEvent};
use crate::runtime::{EventKind, RawStream};

#[derive(Debug)]
enum Handle {
    Open(RawStream),
    /// The stream may be gone. The event, if one could be recorded, follows its last work.
    Closed(Option<Arc<OwnedEvent>>),
}

/// A stream's progress, as far as we know it. It outlives the stream.
#[derive(Debug)]
pub(crate) struct Timeline {
    gpu: Arc<Gpu>,
    handle: RwLock<Handle>,
    /// The epoch of work that is queued now.
    epoch: AtomicU64,
    /// Work of this epoch or an earlier one has ended.
    settled: AtomicU64,
}

/// The end of an epoch.
#[derive(Debug)]
pub(crate) struct Fence {
    timeline: Arc<Timeline>,
    epoch: u64,
    /// With no event, only waiting for the whole device will do.
    event: Option<Arc<OwnedEvent>>,
}

impl Timeline {
    pub(crate) fn new(gpu: &Arc<Gpu>, stream: RawStream) -> Arc<Self> {
        let handle = RwLock::new(Handle::Open(stream));
        Arc::new(Self { gpu: Arc::clone(gpu), handle, epoch: 1.into(), settled: 0.into() })
    }

    /// Runs `drain`, which waits for the stream, and notes that its work so far has ended.
    pub(crate) fn settle_by(&self, drain: impl FnOnce() -> Result<()>) -> Result<()> {
        let epoch = self.epoch.fetch_add(1, SeqCst);
        drain().map(|()| _ = self.settled.fetch_max(epoch, SeqCst))
    }

    /// Stops using the stream's handle, and gives a fence behind all of its work.
    pub(crate) fn close(self: &Arc<Self>) -> Fence {
        let mut handle = self.handle.write();
        let event = self.event(&handle).ok().flatten();
        *handle = Handle::Closed(event.clone());
        Fence { timeline: Arc::clone(self), epoch: u64::MAX, event }
    }

    fn fence(self: &Arc<Self>) -> Result<Fence> {
        let epoch = self.epoch.fetch_add(1, SeqCst);
        Ok(Fence { timeline: Arc::clone(self), epoch, event: self.event(&self.handle.read())? })
    }

    fn event(&self, handle: &Handle) -> Result<Option<Arc<OwnedEvent>>> {
        let stream = match handle {
            Handle::Open(stream) => *stream,
            Handle::Closed(event) => return Ok(event.clone()),
        };
        // SAFETY: an open handle is live, and the caller's lock keeps it open.
        if unsafe { self.gpu.driver().is_capturing(stream) }? {
            return Err(Error::Capturing);
        }
        let event = OwnedEvent::new(&self.gpu, EventKind::default())?;
        // SAFETY: as above, and the event is new.
        unsafe { self.gpu.driver().record_event(event.raw, stream) }?;
        Ok(Some(Arc::new(event)))
    }
}

impl Fence {
    pub(crate) fn wait(&self) -> Result<()> {
        match &self.event {
            Some(event) => event.wait()?,
            None => self.timeline.gpu.driver().synchronize()?,
        }
        self.timeline.settled.fetch_max(self.epoch, SeqCst);
        Ok(())
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        match &self.event {
            Some(event) if !event.is_reached()? => Ok(false),
            _ => self.wait().map(|()| true),
        }
    }
}

#[derive(Debug)]
struct Mark {
    timeline: Arc<Timeline>,
    kind: Use,
    epoch: u64,
    /// Covers every range that was used.
    hull: Range<u64>,
}

impl Mark {
    fn is_pending(&self) -> bool {
        self.epoch > self.timeline.settled.load(SeqCst)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Marks(Mutex<Vec<Mark>>);

impl Marks {
    /// Notes work that has just been queued.
    #[inline]
    pub(crate) fn add(&self, timeline: &Arc<Timeline>, range: Range<u64>, kind: Use) {
        let mut marks = self.0.lock();
        let epoch = timeline.epoch.load(SeqCst);
        match marks
            .iter_mut()
            .find(|mark| Arc::ptr_eq(&mark.timeline, timeline) && mark.kind == kind)
        {
            Some(mark) if mark.is_pending() => {
                mark.hull = mark.hull.start.min(range.start)..mark.hull.end.max(range.end);
                mark.epoch = epoch;
            }
            Some(mark) => (mark.hull, mark.epoch) = (range, epoch),
            None => {
                marks.retain(Mark::is_pending);
                marks.push(Mark { timeline: Arc::clone(timeline), kind, epoch, hull: range });
            }
        }
    }

    /// Adds to `fences` one for each stream whose work may conflict with this use.
    pub(crate) fn fence(
        &self,
        range: Range<u64>,
        kind: Use,
        fences: &mut Vec<Fence>,
    ) -> Result<()> {
        let conflicts = |mark: &&Mark| {
            mark.is_pending()
                && (kind == Use::Exclusive || mark.kind == Use::Exclusive)
                && mark.hull.start < range.end
                && range.start < mark.hull.end
        };
        let timelines: Vec<_> =
            self.0.lock().iter().filter(conflicts).map(|mark| Arc::clone(&mark.timeline)).collect();
        for timeline in timelines {
            if !fences.iter().any(|fence| Arc::ptr_eq(&fence.timeline, &timeline)) {
                fences.push(timeline.fence()?);
            }
        }
        Ok(())
    }

    /// Waits for the work that may conflict with this use.
    pub(crate) fn wait(&self, range: Range<u64>, kind: Use) -> Result<()> {
        let mut fences = Vec::new();
        self.fence(range, kind, &mut fences)?;
        fences.iter().try_for_each(Fence::wait)
    }

    /// Waits for all marked work, for an owner that is about to free what it uses.
    pub(crate) fn drain(&self, gpu: &Gpu) {
        if self.wait(super::ledger::EVERYTHING, Use::Exclusive).is_err() {
            // If this fails too, the device is lost and runs nothing more.
            let _ = gpu.driver().synchronize();
        }
    }
}
