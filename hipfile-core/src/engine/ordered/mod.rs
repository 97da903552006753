//! Stream-ordered requests. All of a request's copies go on the user's own stream when it is
//! submitted, between waits that the workers release. No side stream is involved, so a stream only
//! ever waits for the disk.

mod assigner;
mod call;
mod entries;
pub mod handover;
mod inbox;
mod job;
mod lane;
mod payload;
pub mod protocol;
mod rings;
mod turn;
mod watcher;

use std::mem;
use std::sync::{Arc, OnceLock, Weak};

use self::job::OrderedJob;
pub(super) use self::lane::Lane;
use self::payload::Payload;
use self::rings::Rings;
pub use self::turn::Resolver;
use self::turn::Turn;
use self::watcher::Watcher;
pub(super) use self::watcher::WatcherWaker;
use super::transfer::{Hook, Part, Ties, Transfer};
use super::{Common, Handle, Stream};
use crate::backend::{DirectMode, Queued};
use crate::base::Direction;
use crate::base::backoff::Backoff;
use crate::base::error::{Error, Result};
use crate::base::thread::contain;
use crate::device::{EventHandle, Place};
use crate::order::Footprint;
use crate::plan::{Detail, Request, RouteMode, total_len};
use crate::pool::{Blocks, Budget};
use crate::store::supply::SUPPLIED_PIECE;

/// Runs one device's stream-ordered requests.
#[derive(Debug)]
pub struct Ordered {
    common: Common,
    words: Blocks,
    rings: Arc<Rings>,
    watcher: Watcher,
    /// The most bytes in a piece.
    largest_piece: usize,
    direct_mode: DirectMode,
    /// Recorded behind direct reads. Nothing ever waits for it.
    acquire_event: OnceLock<EventHandle>,
}

impl Ordered {
    pub(super) fn new(common: Common, budget: &Budget, direct_mode: DirectMode) -> Self {
        Self {
            words: Blocks::new(&common.gpu, &budget.words),
            rings: Rings::new(&common.gpu, budget, common.workers.cap()),
            watcher: Watcher::default(),
            largest_piece: budget.slots.size,
            direct_mode,
            acquire_event: OnceLock::new(),
            common,
        }
    }

    pub(super) fn waker(&self) -> WatcherWaker {
        self.watcher.waker()
    }

    /// Makes the ring that a request of `len` bytes would want.
    pub(super) fn prepare(&self, len: usize) -> Result<()> {
        self.rings.lease(&self.lane(&mut Weak::new())?, len).map(drop)
    }

    /// Puts a request on a stream. It blocks only when the stream's queue, or every ring, is full.
    pub fn enqueue(
        &self,
        request: Request,
        stream: &Arc<Stream>,
        hook: Option<Hook>,
    ) -> Result<Handle> {
        self.submit(request, stream, hook, None)
    }

    /// Whether a late request can use memory in `place`. Device memory takes the copy kernel,
    /// which this loads, and staging, which strict mode forbids.
    pub fn takes_late(&self, place: Place) -> bool {
        let may_stage = self.direct_mode != DirectMode::Strict;
        place == Place::Host || (may_stage && self.common.copier.load_kernel_for_movable())
    }

    /// Puts a request of one plain range on a stream, to be placed by `resolver` at its turn. Ask
    /// [`takes_late`](Self::takes_late) first.
    pub fn enqueue_late(
        &self,
        mut request: Request,
        stream: &Arc<Stream>,
        hook: Hook,
        resolver: Resolver,
    ) -> Result<Handle> {
        request.unplace();
        let is_on_device = request.entries[0].place != Place::Host;
        let Some(test) = self.common.copier.pending_test().filter(|_| is_on_device) else {
            return self.submit(request, stream, Some(hook), Some(resolver));
        };
        // The request's own stream is the only one that is sure to run the test before its turn.
        let queued = admit(&request, stream).and_then(|()| {
            let _queueing = stream.gpu().queueing();
            test.enqueue(stream.open.live())
        });
        queued.map_err(|cause| request.refusal(cause))?;
        let failed = || Error::Internal("the copy kernel has failed its self-test".into());
        let tested = move || if test.conclude() { resolver() } else { Err(failed()) };
        self.submit(request, stream, Some(hook), Some(Box::new(tested)))
    }

    fn submit(
        &self,
        request: Request,
        stream: &Arc<Stream>,
        hook: Option<Hook>,
        resolver: Option<Resolver>,
    ) -> Result<Handle> {
        admit(&request, stream).map_err(|cause| request.refusal(cause))?;
        let mut claims = request.footprints(Detail::Exact);
        claims.extend([self.common.pending.footprint(), Footprint::whole(&stream.ledger)]);
        let ties = Ties {
            claims,
            faults: Some(Arc::clone(&stream.faults)),
            hook,
            permit: None,
            queued: self.common.backends.queue_counter(&request).map(Queued::begin),
            engine: self.common.pending.keep_engine(),
        };
        let mode = if resolver.is_some() { RouteMode::Late } else { RouteMode::Ordered };
        let work = self.common.work(request, mode);

        // The serial is taken under this lock, so that serials follow the stream's order. Our own
        // part ends under it too, so that the next request finds a failure of this one.
        let mut tail = stream.tail.lock();
        let turn = Arc::new(Turn::new(&work.request, stream, resolver));
        let part = Transfer::begin(work, ties);
        if let Some(ahead) =
            mem::replace(&mut tail.last_request, Arc::downgrade(&part.completion)).upgrade()
        {
            part.completion.precedence.wait_behind(&ahead);
        }
        let queued = contain(|| self.enqueue_jobs(&part, &turn, stream, &mut tail.lane)).flatten();
        let result = match queued {
            Ok(()) => Ok(Handle::new(&part, None)),
            Err(cause) => {
                part.void(&cause);
                Err(part.work.request.refusal(cause))
            }
        };
        drop(turn);
        part.finish();
        result
    }

    /// Routes the request, and queues one job for each backend.
    fn enqueue_jobs(
        &self,
        part: &Part,
        turn: &Arc<Turn>,
        stream: &Stream,
        lane: &mut Weak<Lane>,
    ) -> Result<()> {
        let backends = &self.common.backends;
        let work = &part.work;
        let routes = backends.route(work, &turn.lengths);
        backends.commit(work, &routes);
        if routes.parts().next().is_none() {
            return Ok(());
        }
        // All of the jobs share one lane, even if the first has ended before the next is queued.
        let lane = self.lane(lane)?;
        let enqueue = |payload, supplier| {
            self.enqueue_job(&OrderedJob::new(self, part, turn, &lane, payload, supplier), stream)
        };
        for (backend, spans) in routes.parts() {
            let carrier = backends.get(backend);
            carrier.workers().start()?;
            let is_staged = carrier.needs_staging();
            // A staged write starts with a copy, which must know its place by then.
            if is_staged
                && work.mode == RouteMode::Late
                && work.request.direction == Direction::Write
            {
                enqueue(None, None)?;
            }
            let ring = is_staged.then(|| self.rings.lease(&lane, total_len(spans))).transpose()?;
            let supplier = work.supplier_for(spans);
            let largest = self.largest_piece.min(supplier.map_or(usize::MAX, |_| SUPPLIED_PIECE));
            enqueue(Some(Payload::new(carrier, &work.request, spans, ring, largest)), supplier)?;
        }
        Ok(())
    }

    /// The lane of a stream's unfinished jobs, or a new one. Waits if too many streams have one.
    fn lane(&self, current: &mut Weak<Lane>) -> Result<Arc<Lane>> {
        if let Some(lane) = current.upgrade() {
            return Ok(lane);
        }
        self.common.pump.start()?;
        self.watcher.start(&self.common.pump)?;
        let backoff = Backoff::new();
        loop {
            if let Some(words) = self.words.lease()? {
                let lane = Arc::new(Lane::new(words)?);
                *current = Arc::downgrade(&lane);
                return Ok(lane);
            }
            backoff.pause();
        }
    }
}

fn admit(request: &Request, stream: &Stream) -> Result<()> {
    stream.check_device(&request.gpu, "stream and buffer")?;
    if request.has_bytes() {
        stream.refuse_capture()?;
    }
    request.refuse_overlap()
}
