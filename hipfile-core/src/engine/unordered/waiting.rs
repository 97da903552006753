//! Waiting without a thread: an action that is deferred until the work that it depends on has ended.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Unordered;
use crate::base::error::{Error, Result};
use crate::engine::pump::Awaited;
use crate::engine::transfer::Part;
use crate::order::{Completion, Earlier, Footprint, Precedence};
use crate::plan::Plan;
use crate::pool::{Job, Offer};

/// With more ranges than this, a request is planned and ended by a planner.
pub(super) const LARGE_REQUEST: usize = 1024;

/// Is given `Ok` once the way is clear, or else why it never will be.
pub(super) type Action = Box<dyn FnOnce(Result<()>) + Send>;

/// What is in a request's way.
pub(super) struct Obstacles {
    /// Points on streams.
    pub(super) awaited: Vec<Awaited>,
    /// The bytes on which it waits for earlier requests.
    pub(super) footprints: Vec<Footprint>,
    pub(super) earlier: Earlier,
}

impl Obstacles {
    /// These points on streams, and no request.
    pub(super) fn only(awaited: Vec<Awaited>) -> Self {
        Self { awaited, footprints: Vec::new(), earlier: Earlier::than(0) }
    }
}

struct Unstarted {
    obstacles: Obstacles,
    action: Action,
}

pub(super) struct Waiting {
    unordered: Arc<Unordered>,
    completion: Arc<Completion>,
    /// Taken by whoever starts the request, or fails it first.
    unstarted: Mutex<Option<Unstarted>>,
}

impl Waiting {
    pub(super) fn new(
        unordered: &Arc<Unordered>,
        completion: &Arc<Completion>,
        obstacles: Obstacles,
        action: Action,
    ) -> Arc<Self> {
        Arc::new(Self {
            unordered: Arc::clone(unordered),
            completion: Arc::clone(completion),
            unstarted: Mutex::new(Some(Unstarted { obstacles, action })),
        })
    }

    /// Acts now if the way is clear. Otherwise arranges for a planner to look again.
    pub(super) fn advance(self: Arc<Self>) {
        let mut unstarted = self.unstarted.lock();
        let Some(Unstarted { obstacles, .. }) = &mut *unstarted else { return };
        // Requests come first, so that they inherit the priority while a stream catches up too.
        if let Some(blocker) = next_blocker(obstacles) {
            drop(unstarted);
            self.completion.precedence.wait_behind(&blocker);
            return blocker.then(move || self.advance_on_planner());
        }
        let awaited = std::mem::take(&mut obstacles.awaited);
        if !awaited.is_empty() {
            drop(unstarted);
            return Arc::clone(&self.unordered.common.pump).after(awaited, move |reached| {
                match reached {
                    Ok(()) => self.advance_on_planner(),
                    Err(cause) => self.fail(cause),
                }
            });
        }
        let taken = unstarted.take();
        drop(unstarted);
        taken.into_iter().for_each(|unstarted| (unstarted.action)(Ok(())));
    }

    /// Planning a large batch takes up to a second, so neither the pump nor a disk worker does it.
    pub(super) fn advance_on_planner(self: Arc<Self>) {
        let planners = Arc::clone(&self.unordered.planners);
        match planners.start() {
            Ok(()) => planners.submit(self),
            Err(cause) => self.fail(cause),
        }
    }

    /// Fails the request whole, unless it has been started.
    pub(super) fn fail(&self, cause: Error) {
        let taken = self.unstarted.lock().take();
        if let Some(unstarted) = taken {
            (unstarted.action)(Err(cause));
        }
    }
}

/// No earlier request can appear later, so a footprint that is clear is never searched again.
fn next_blocker(obstacles: &mut Obstacles) -> Option<Arc<Completion>> {
    loop {
        if let Some(blocker) = obstacles.footprints.last()?.blocker(obstacles.earlier) {
            return Some(blocker);
        }
        obstacles.footprints.pop();
    }
}

impl Job for Waiting {
    fn request(&self) -> &Precedence {
        &self.completion.precedence
    }

    fn offer(self: Arc<Self>, _: usize) -> Offer {
        Offer::Last(Box::new(move || self.advance()))
    }

    fn abandon(&self) {
        self.fail(Error::Cancelled);
    }
}

impl Unordered {
    /// Ends the part of a job whose pieces have all ended.
    ///
    /// Adding up and freeing a large request takes milliseconds, and its last job mostly ends on
    /// the pump. So a planner does that.
    pub(super) fn finish(self: &Arc<Self>, part: Part, plan: Plan) {
        if part.work.request.range_count() <= LARGE_REQUEST {
            return part.finish();
        }
        let completion = Arc::clone(&part.completion);
        let obstacles = Obstacles::only(Vec::new());
        let action = move |_| {
            part.finish();
            drop(plan);
        };
        Waiting::new(self, &completion, obstacles, Box::new(action)).advance_on_planner();
    }
}
