//! Which streams may still have copies or kernels that use a buffer or module.
//!
//! An event for each launch would double its cost. So a launch only notes its bytes and its
//! stream's epoch. Whoever must wait records an event then, which also waits for the stream's later
//! work, unless an event of the user's has shown by then that the epoch has ended.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use parking_lot::Mutex;

use super::reaper::Condition;
use super::timeline::{Fence, Timeline};
use crate::base::error::Result;
use crate::base::{Use, intersect};

/// The most ranges in a mark. To stay within it, the older ones become one range that covers them.
const MAX_TOUCHES: usize = 4096;

/// Bytes, and the epoch of the latest work on them.
#[derive(Debug)]
struct Touch {
    bytes: Range<u64>,
    epoch: u64,
}

/// One stream's work of one kind on a buffer or module.
#[derive(Debug)]
struct Mark {
    timeline: Arc<Timeline>,
    kind: Use,
    /// The oldest is first, and there is at least one.
    touches: Vec<Touch>,
}

impl Mark {
    fn last_epoch(&self) -> u64 {
        self.touches.last().map_or(0, |touch| touch.epoch)
    }

    fn is_pending(&self) -> bool {
        !self.timeline.is_settled(self.last_epoch())
    }

    #[inline]
    fn add(&mut self, next: Touch) {
        match self.touches.last_mut() {
            Some(last) if last.bytes == next.bytes => last.epoch = next.epoch,
            Some(last) if last.epoch == next.epoch && last.bytes.end == next.bytes.start => {
                last.bytes.end = next.bytes.end
            }
            _ => {
                if self.touches.len() == self.touches.capacity() {
                    self.make_room();
                }
                self.touches.push(next);
            }
        }
    }

    fn make_room(&mut self) {
        self.touches.retain(|touch| !self.timeline.is_settled(touch.epoch));
        if self.touches.len() > MAX_TOUCHES / 2 {
            let older = self.touches.len() - MAX_TOUCHES / 2 + 1;
            let merged = self.touches.drain(..older).reduce(|all, next| Touch {
                bytes: all.bytes.start.min(next.bytes.start)..all.bytes.end.max(next.bytes.end),
                epoch: next.epoch,
            });
            self.touches.splice(..0, merged);
        }
        // Leaving as much room again keeps the cost of this in proportion to the launches.
        self.touches.reserve_exact(self.touches.len());
    }

    /// The latest epoch in which any of `ranges` was used, if it may not have ended.
    fn pending_on(&self, ranges: &[Range<u64>]) -> Option<u64> {
        let pending =
            self.touches.iter().rev().take_while(|touch| !self.timeline.is_settled(touch.epoch));
        let mut on_ranges =
            pending.filter(|touch| intersect(slice::from_ref(&touch.bytes), ranges));
        on_ranges.next().map(|touch| touch.epoch)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Marks(Mutex<Vec<Mark>>);

impl Marks {
    /// Notes work that has just been queued.
    #[inline]
    pub(crate) fn add(&self, timeline: &Arc<Timeline>, bytes: Range<u64>, kind: Use) {
        let mut marks = self.0.lock();
        let touch = Touch { bytes, epoch: timeline.mark() };
        match marks
            .iter_mut()
            .find(|mark| Arc::ptr_eq(&mark.timeline, timeline) && mark.kind == kind)
        {
            Some(mark) => mark.add(touch),
            None => {
                marks.retain(Mark::is_pending);
                marks.push(Mark { timeline: Arc::clone(timeline), kind, touches: vec![touch] });
            }
        }
    }

    /// Whether any marked work may not have ended.
    #[inline]
    pub(crate) fn any_pending(&self) -> bool {
        self.0.lock().iter().any(Mark::is_pending)
    }

    /// Adds to `fences` one for each stream whose work may conflict with this use of `ranges`,
    /// which are sorted and disjoint.
    pub(crate) fn fence(
        &self,
        ranges: &[Range<u64>],
        kind: Use,
        fences: &mut Vec<Fence>,
    ) -> Result<()> {
        let marks = self.0.lock();
        let rivals = marks.iter().filter(|mark| kind.conflicts_with(mark.kind));
        let pending: Vec<_> = rivals
            .filter_map(|mark| Some((Arc::clone(&mark.timeline), mark.pending_on(ranges)?)))
            .collect();
        drop(marks);
        for (timeline, epoch) in pending {
            let is_fenced = fences.iter().any(|fence| fence.is_on(&timeline));
            if !is_fenced && !timeline.is_settled_by_user_event(epoch) {
                fences.push(timeline.fence()?);
            }
        }
        Ok(())
    }

    /// Waits for the work that may conflict with this use.
    pub(crate) fn wait(&self, range: Range<u64>, kind: Use) -> Result<()> {
        let mut fences = Vec::new();
        self.fence(&[range], kind, &mut fences)?;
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
            marks.retain(|mark| !mark.timeline.poll(mark.last_epoch()));
            marks.is_empty()
        }))
    }
}

#[cfg(test)]
#[test]
fn a_mark_stays_small_and_forgets_no_pending_bytes() {
    use super::host::{Host, Limits};
    use super::{Gpu, OpenStream};

    let gpu = Gpu::new(Arc::new(Host::new(Limits::NONE)));
    let timeline = Timeline::new(&OpenStream::default_of(&gpu));
    let marks = Marks::default();
    let touched = |number: u64| 4 * number..4 * number + 2;
    let count = 3 * MAX_TOUCHES as u64;
    (0..count).for_each(|number| marks.add(&timeline, touched(number), Use::Exclusive));

    let mark = &marks.0.lock()[0];
    let is_pending = |bytes| mark.pending_on(&[bytes]).is_some();
    assert!(mark.touches.len() <= MAX_TOUCHES);
    assert!((0..count).step_by(7).all(|number| is_pending(touched(number))));
    assert!(!is_pending(4 * count - 6..4 * count - 4), "the latest ranges are kept apart");
    timeline.settle_by(|| Ok(())).unwrap();
    assert!(!is_pending(touched(0)));
}
