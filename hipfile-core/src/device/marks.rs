//! Which streams may still have copies or kernels that use a buffer or module.
//!
//! An event for each launch would double its cost. So a launch only notes its stream's epoch, and
//! whoever must wait records an event then. That also waits for the stream's later work.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::reaper::Condition;
use super::timeline::{Fence, Timeline};
use crate::base::Use;
use crate::base::error::Result;

/// One stream's latest work of one kind on a buffer or module.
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
        !self.timeline.is_settled(self.epoch)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Marks(Mutex<Vec<Mark>>);

impl Marks {
    /// Notes work that has just been queued.
    #[inline]
    pub(crate) fn add(&self, timeline: &Arc<Timeline>, range: Range<u64>, kind: Use) {
        let mut marks = self.0.lock();
        let epoch = timeline.mark();
        match marks
            .iter_mut()
            .find(|mark| Arc::ptr_eq(&mark.timeline, timeline) && mark.kind == kind)
        {
            Some(mark) if mark.is_pending() => {
                mark.hull = mark.hull.start.min(range.start)..mark.hull.end.max(range.end);
                mark.epoch = epoch;
            }
            Some(mark) => {
                mark.hull = range;
                mark.epoch = epoch;
            }
            None => {
                marks.retain(Mark::is_pending);
                marks.push(Mark { timeline: Arc::clone(timeline), kind, epoch, hull: range });
            }
        }
    }

    /// Whether any marked work may not have ended.
    #[inline]
    pub(crate) fn any_pending(&self) -> bool {
        self.0.lock().iter().any(Mark::is_pending)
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
                && kind.conflicts_with(mark.kind)
                && mark.hull.start < range.end
                && range.start < mark.hull.end
        };
        let timelines: Vec<_> =
            self.0.lock().iter().filter(conflicts).map(|mark| Arc::clone(&mark.timeline)).collect();
        for timeline in timelines {
            if !fences.iter().any(|fence| fence.is_on(&timeline)) {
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

    /// For an owner that is being dropped: a test of whether all marked work has ended, or `None`
    /// if that is known already.
    pub(super) fn into_condition(self) -> Option<Condition> {
        let mut marks = self.0.into_inner();
        marks.retain(Mark::is_pending);
        if marks.is_empty() {
            return None;
        }
        Some(Box::new(move || {
            marks.retain(|mark| !mark.timeline.poll(mark.epoch));
            marks.is_empty()
        }))
    }
}
