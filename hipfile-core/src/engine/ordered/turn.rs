//! What a stream-ordered request finds out when its turn comes.
//!
//! Its copies are queued long before that. So the file may have changed its length, a read ahead
//! of it may have failed, and a *late* request only now learns its offsets and size. That one was
//! planned for the most bytes that it may move. Workers then shift their offsets, and the copy
//! kernel reads from the lane how far to shift its addresses and where to stop.

use std::sync::{Arc, Once};

use super::Lane;
use crate::backend::{Placement, Work};
use crate::base::Direction;
use crate::base::error::{Error, Result};
use crate::base::thread::contain;
use crate::device::{Busy, Ownership};
use crate::engine::Stream;
use crate::order::Upstream;
use crate::plan::{Extent, Lengths, Request};

/// Gives a late request's placement. It runs on a worker, so it must not block.
pub type Resolver = Box<dyn Fn() -> Result<Placement> + Send + Sync>;

/// Shared by all the jobs of one request.
pub(super) struct Turn {
    /// Each store's length when the request was queued.
    pub(super) lengths: Lengths,
    upstream: Upstream,
    resolver: Option<Resolver>,
    has_begun: Once,
    /// The stream has our work on it, even if its handle is one that we may not ask about.
    _busy: Busy,
    /// A stream that is borrowed call by call has no other owner meanwhile. Keeping it lets the
    /// next borrow of its handle find its lane and its failures.
    _stream: Option<Arc<Stream>>,
}

impl Turn {
    pub(super) fn new(request: &Request, stream: &Arc<Stream>, resolver: Option<Resolver>) -> Self {
        let is_stored = request.direction == Direction::Write && !request.is_copy();
        Self {
            _busy: stream.gpu().hold_busy(),
            _stream: (stream.open.ownership() == Ownership::PerCall).then(|| Arc::clone(stream)),
            lengths: request.lengths(),
            upstream: if is_stored { stream.faults.upstream() } else { Upstream::default() },
            resolver,
            has_begun: Once::new(),
        }
    }

    pub(super) fn is_late(&self) -> bool {
        self.resolver.is_some()
    }

    /// Whether a read's extent passes the length that its store had when the read was queued. The
    /// copy of such an extent must change nothing if the store still lacks it at the turn.
    pub(super) fn is_uncertain(&self, extent: &Extent) -> bool {
        let is_inside =
            self.lengths[extent.store as usize].as_ref().is_ok_and(|len| extent.end() <= *len);
        !is_inside && !self.is_late()
    }

    /// Called before each piece. The first call does the work, and the others wait for it.
    pub(super) fn begin(&self, work: &Work, lane: &Lane) {
        self.has_begun.call_once(|| {
            if let Err(cause) = contain(|| self.look(work)).flatten() {
                work.void(&cause);
            }
            if self.is_late() {
                lane.set_placement(
                    work.shift().address,
                    work.request.entries[0].address + work.limit(0),
                );
            }
        });
    }

    fn look(&self, work: &Work) -> Result<()> {
        if let Some(cause) = self.upstream.failure() {
            work.stop(Error::Poisoned(Arc::new(cause)));
        }
        match &self.resolver {
            Some(resolver) => work.place(resolver()?)?,
            None => work.measure(&self.lengths, &work.request.lengths()),
        }
        Ok(())
    }
}
