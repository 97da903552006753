//! How far a stream has come, as far as we know.
//!
//! A stream's work is numbered in epochs. Whoever wants to know that an epoch's work has ended
//! starts the next epoch, and records an event.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::activity::Watched;
use super::stream::StreamHandle;
use super::{EventHandle, EventKind, Gpu, LiveStream, OpenStream, Ownership};
use crate::base::backoff::Backoff;
use crate::base::error::{Error, Result};

/// The epoch that covers all of a dropped stream's work.
const LAST_EPOCH: u64 = u64::MAX;

/// How many of the user's latest events on a stream are asked before a new one is recorded.
const RECENT_EVENTS: usize = 16;

/// The work that an event follows.
#[derive(Clone, Debug)]
pub(super) struct Coverage {
    timeline: Weak<Timeline>,
    epoch: u64,
}

impl Coverage {
    pub(super) fn settle(&self) {
        if let Some(timeline) = self.timeline.upgrade() {
            timeline.settle(self.epoch);
        }
    }
}

impl PartialEq for Coverage {
    fn eq(&self, other: &Self) -> bool {
        self.epoch == other.epoch && self.timeline.ptr_eq(&other.timeline)
    }
}

/// An event that the user has recorded behind the work of an epoch.
#[derive(Clone, Debug)]
struct UserEvent {
    epoch: u64,
    event: Weak<EventHandle>,
}

/// How the end of the work so far can be found out.
#[derive(Clone, Debug)]
enum Tracking {
    /// By recording an event on the stream.
    Stream(Arc<StreamHandle>),
    /// The borrow has ended, and this event follows the stream's last work.
    LastEvent(Arc<EventHandle>),
    /// The borrow ended when no event could be recorded. Only the wait for the whole device that
    /// has this number will tell.
    Untracked(u64),
    /// The stream is gone, and all of its work has ended.
    Ended,
}

/// A stream's progress. It outlives the stream.
#[derive(Debug)]
pub(crate) struct Timeline {
    gpu: Arc<Gpu>,
    tracking: Mutex<Tracking>,
    /// The epoch of work that is queued now.
    epoch: AtomicU64,
    /// Work of this epoch or an earlier one has ended.
    settled: AtomicU64,
    /// The epoch of the latest work that a buffer or a module has noted.
    marked: AtomicU64,
    /// The point that the reaper is polling. It has one at a time, so that dropping a thousand
    /// buffers does not fill a held stream's queue with events.
    polled: Mutex<Option<Point>>,
    /// The oldest is first.
    user_events: Mutex<VecDeque<UserEvent>>,
}

/// The end of an epoch, and the event that follows it.
#[derive(Debug)]
struct Point {
    epoch: u64,
    /// `None` if the epoch has ended already.
    event: Option<Arc<EventHandle>>,
}

impl Point {
    fn is_reached(&self) -> Result<bool> {
        match self.event.as_ref().map_or(Ok(true), |event| event.is_reached()) {
            // The event can be asked again when the capture is over.
            Err(Error::Capturing) => Ok(false),
            answer => answer,
        }
    }
}

/// A point on a timeline that a request waits for.
#[derive(Debug)]
pub(crate) struct Fence {
    timeline: Arc<Timeline>,
    point: Point,
}

impl Timeline {
    pub(crate) fn new(stream: &OpenStream) -> Arc<Self> {
        let gpu = stream.gpu();
        let timeline = Arc::new(Self {
            gpu: Arc::clone(gpu),
            tracking: Mutex::new(Tracking::Stream(Arc::clone(stream.handle()))),
            epoch: 1.into(),
            settled: 0.into(),
            marked: 0.into(),
            polled: Mutex::default(),
            user_events: Mutex::default(),
        });
        gpu.activity().watch(Arc::downgrade(&timeline) as _);
        timeline
    }

    /// The epoch of work that has just been queued, for a mark.
    #[inline]
    pub(super) fn mark(&self) -> u64 {
        let epoch = self.epoch.load(SeqCst);
        if self.marked.load(SeqCst) < epoch {
            self.marked.fetch_max(epoch, SeqCst);
        }
        epoch
    }

    /// Whether the work of `epoch` is known to have ended.
    #[inline]
    pub(super) fn is_settled(&self, epoch: u64) -> bool {
        epoch <= self.settled.load(SeqCst)
    }

    fn settle(&self, epoch: u64) {
        self.settled.fetch_max(epoch, SeqCst);
    }

    /// Runs `drain`, which waits for the stream, and notes that its work so far has ended.
    pub(crate) fn settle_by(&self, drain: impl FnOnce() -> Result<()>) -> Result<()> {
        let epoch = self.epoch.fetch_add(1, SeqCst);
        drain().map(|()| self.settle(epoch))
    }

    /// Records a user's event on the stream. Whoever finds it reached then settles the work so far.
    pub(crate) fn record_user_event(
        self: &Arc<Self>,
        event: &Arc<EventHandle>,
        stream: LiveStream<'_>,
    ) -> Result<()> {
        event.set_coverage(None);
        let has_marks = !self.is_settled(self.marked.load(SeqCst));
        let epoch = self.epoch.fetch_add(1, SeqCst);
        event.record(stream)?;
        // A record that is captured into a graph follows none of the work that is really queued.
        if has_marks && !event.is_lent() && matches!(stream.is_capturing(), Ok(false)) {
            event.set_coverage(Some(Coverage { timeline: Arc::downgrade(self), epoch }));
            let mut events = self.user_events.lock();
            if events.len() == RECENT_EVENTS {
                events.pop_front();
            }
            events.push_back(UserEvent { epoch, event: Arc::downgrade(event) });
        }
        Ok(())
    }

    /// Whether the work of `epoch` has ended, as far as the first of the user's events behind it
    /// can tell.
    pub(super) fn is_settled_by_user_event(&self, epoch: u64) -> bool {
        let events = self.user_events.lock();
        let first =
            events.iter().filter(|user| user.epoch >= epoch).find_map(|user| user.event.upgrade());
        drop(events);
        let _ = first.map(|event| event.is_reached());
        self.is_settled(epoch)
    }

    /// Called when the stream is dropped. An owned stream is kept until its work has ended. A
    /// borrowed one is not touched after this returns.
    pub(crate) fn close(self: &Arc<Self>, stream: &OpenStream) {
        let stream = stream.handle();
        if stream.ownership != Ownership::Owned {
            // With no pending mark, nobody will ask about its work.
            let has_marks = !self.is_settled(self.marked.load(SeqCst));
            let tracking = match has_marks.then(|| self.record(stream)) {
                None => Tracking::Ended,
                Some(Ok(Some(event))) => Tracking::LastEvent(event),
                Some(_) => Tracking::Untracked(self.gpu.note_untracked_work()),
            };
            let has_event = matches!(tracking, Tracking::LastEvent(_));
            *self.tracking.lock() = tracking;
            if !has_event {
                return;
            }
        }
        let timeline = Arc::clone(self);
        let epoch = self.epoch.load(SeqCst);
        let has_ended = move || {
            let has_ended = timeline.poll(epoch);
            if has_ended {
                timeline.settle(LAST_EPOCH);
                *timeline.tracking.lock() = Tracking::Ended;
                *timeline.polled.lock() = None;
            }
            has_ended
        };
        self.gpu.reap_after(None, Some(Box::new(has_ended)));
    }

    /// Records a new event on `stream`, or gives `None` if its borrow has just ended.
    fn record(&self, stream: &Arc<StreamHandle>) -> Result<Option<Arc<EventHandle>>> {
        let record = |stream: LiveStream<'_>| {
            if stream.is_capturing()? {
                return Err(Error::Capturing);
            }
            let event = EventHandle::create(&self.gpu, EventKind::default())?;
            event.record(stream)?;
            // If a capture began meanwhile, the record may be a part of it.
            if stream.is_capturing()? { Err(Error::Capturing) } else { Ok(Arc::new(event)) }
        };
        stream.if_live(record).transpose()
    }

    /// The end of the work so far, or `None` if only a wait for the whole device will tell.
    fn point(&self) -> Result<Option<Point>> {
        let epoch = self.epoch.fetch_add(1, SeqCst);
        let tracking = self.tracking.lock().clone();
        let event = match tracking {
            Tracking::Stream(stream) => match self.record(&stream)? {
                Some(event) => Some(event),
                None if matches!(*self.tracking.lock(), Tracking::Stream(_)) => return Ok(None),
                // The borrow has just ended, which has changed how the stream is tracked.
                None => return self.point(),
            },
            Tracking::LastEvent(event) => Some(event),
            Tracking::Untracked(number) if !self.gpu.has_synchronized(number) => return Ok(None),
            Tracking::Untracked(_) | Tracking::Ended => None,
        };
        Ok(Some(Point { epoch, event }))
    }

    /// A fence behind the work so far.
    pub(crate) fn fence(self: &Arc<Self>) -> Result<Fence> {
        let point = match self.point()? {
            Some(point) => point,
            None => {
                self.settle_by(|| self.gpu.synchronize())?;
                Point { epoch: 0, event: None }
            }
        };
        Ok(Fence { timeline: Arc::clone(self), point })
    }

    /// For the reaper: whether the work of `epoch` has ended. It waits only if the driver fails.
    pub(super) fn poll(&self, epoch: u64) -> bool {
        let mut polled = self.polled.lock();
        let mut advance = || {
            while !self.is_settled(epoch) {
                if polled.is_none() {
                    *polled = self.point()?;
                }
                match &*polled {
                    Some(point) if point.is_reached()? => self.settle(point.epoch),
                    _ => return Ok(false),
                }
                *polled = None;
            }
            Ok(true)
        };
        match advance() {
            Ok(has_ended) => has_ended,
            Err(Error::Capturing) => false,
            Err(_) => {
                // If this fails too, the device is lost and runs nothing more.
                let _ = self.settle_by(|| self.gpu.synchronize());
                true
            }
        }
    }
}

impl Watched for Timeline {
    fn is_busy(&self) -> bool {
        let tracking = self.tracking.lock().clone();
        match tracking {
            Tracking::Stream(stream) => stream.is_busy(),
            Tracking::LastEvent(event) => matches!(event.is_reached(), Ok(false)),
            Tracking::Untracked(_) | Tracking::Ended => false,
        }
    }
}

impl Fence {
    pub(super) fn is_on(&self, timeline: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.timeline, timeline)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let backoff = Backoff::new();
        while let Some(event) = &self.point.event {
            match event.wait() {
                Ok(()) => break,
                Err(Error::Capturing) => backoff.pause(),
                Err(cause) => return Err(cause),
            }
        }
        self.timeline.settle(self.point.epoch);
        Ok(())
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        let is_reached = self.point.is_reached()?;
        if is_reached {
            self.timeline.settle(self.point.epoch);
        }
        Ok(is_reached)
    }
}
