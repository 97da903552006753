//! Stream-ordered requests. All of a request's copies go on the user's own stream when it is
//! submitted, between waits that the workers release. No side stream is involved, so a stream only
//! ever waits for the disk.
#![allow(unsafe_code)]

mod dealer;
mod job;
mod lane;
pub mod late;
pub mod protocol;
mod rings;
mod watcher;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::job::OrderedJob;
pub(crate) use self::lane::Lane;
use self::lane::{Signals, Words};
use self::late::{Late, Resolver};
use self::protocol::{Flow, Step};
use super::route::Routes;
use super::transfer::{self, Hook, Transfer, Turn};
use super::{Engine, Handle, budget};
use crate::base::backoff::Backoff;
use crate::base::error::{Direction, Result};
use crate::device::Way;
use crate::device::gpu::Busy;
use crate::device::memory::Place;
use crate::engine::config::{Config, DirectMode};
use crate::order::faults::Upstream;
use crate::order::ledger::{EVERYTHING, Footprint};
use crate::order::stream::Stream;
use crate::plan::pieces::Span;
use crate::plan::request::{Request, Store};
use crate::plan::score::Backend;

#[derive(Debug)]
pub(super) struct Ordered {
    signals: Signals,
    words: Mutex<Option<Arc<Words>>>,
    rings: rings::Rings,
    watcher: watcher::Watcher,
}

impl Ordered {
    pub(super) fn new(config: &Config) -> Self {
        let (words, rings, watcher) = Default::default();
        Self { signals: Signals::new(config.force_callbacks), words, rings, watcher }
    }

    pub(super) fn poke(&self) {
        self.watcher.poke();
    }

    /// The lane of a stream's unfinished jobs, or a new one. Waits if too many streams have one.
    fn lane(&self, engine: &Engine, current: &mut Weak<Lane>) -> Result<Arc<Lane>> {
        if let Some(lane) = current.upgrade() {
            return Ok(lane);
        }
        self.watcher.start()?;
        engine.pump.start(engine)?;
        let words = match &mut *self.words.lock() {
            Some(words) => Arc::clone(words),
            none => Arc::clone(none.insert(
                Words::new(&engine.gpu).inspect(|_| engine.budget.spend(budget::WORDS_BYTES))?,
            )),
        };
        let backoff = Backoff::new();
        loop {
            if let Some(lane) = words.lane() {
                *current = Arc::downgrade(&lane);
                return Ok(lane);
            }
            backoff.pause();
        }
    }

    /// Makes the ring that a job of `len` bytes would want.
    pub(super) fn prepare(&self, engine: &Engine, len: usize) -> Result<()> {
        let lane = self.lane(engine, &mut Weak::new())?;
        self.rings.lease(engine, &lane, len).map(|lease| self.rings.end(&lease))
    }
}

impl Engine {
    /// Whether waits hold the driver's one callback thread.
    pub(crate) fn waits_by_callback(&self) -> bool {
        self.ordered.signals.use_callbacks()
    }

    /// Puts a request on a stream. It blocks only when the stream's queue, or every ring, is full.
    pub fn enqueue(&self, request: Request, stream: &Stream, hook: Option<Hook>) -> Result<Handle> {
        self.enqueue_with(request, stream, hook, None)
    }

    /// Whether a late request can use memory in `place`. Device memory takes the copy kernel,
    /// which this loads, and staging, which strict mode forbids.
    pub fn takes_late(&self, place: Place) -> bool {
        place == Place::Host
            || (self.config.direct != DirectMode::Strict && self.load_copy_kernel())
    }

    /// Puts a request of one entry on a stream, to be placed by `resolver` at its turn. Ask
    /// [`takes_late`](Self::takes_late) first.
    ///
    /// # Safety
    /// Each placement is memory of the entry's kind, that stays valid until the request has ended.
    pub unsafe fn enqueue_late(
        &self,
        mut request: Request,
        stream: &Stream,
        hook: Hook,
        resolver: Resolver,
    ) -> Result<Handle> {
        if let [Store::File(access)] = &mut request.stores[..] {
            access.forget_range();
        }
        self.enqueue_with(request, stream, Some(hook), Some(Late::new(resolver)))
    }

    fn enqueue_with(
        &self,
        request: Request,
        stream: &Stream,
        hook: Option<Hook>,
        late: Option<Late>,
    ) -> Result<Handle> {
        let live = request.live().next().is_some();
        let admit = || {
            stream.check_device(&self.gpu, "stream and buffer")?;
            if live {
                stream.refuse_capture()?;
            }
            request.refuse_overlap()
        };
        admit().map_err(|cause| request.refusal(cause))?;
        let busy = Busy::new(Arc::clone(self.gpu.activity()));
        let mut footprints = request.footprints(true);
        if late.is_some() && live {
            // It may be placed anywhere in its one buffer, whose footprint comes first.
            footprints[0].ranges = Arc::new([EVERYTHING]);
        }
        footprints.extend([&self.ledger, &stream.ledger].map(Footprint::whole));

        // The serial is taken under this lock, so that serials follow the stream's order.
        let mut lane = stream.lane.lock();
        let writes_files = request.direction == Direction::Write
            && !matches!(request.stores[..], [Store::Pageable]);
        let upstream = if writes_files { stream.faults.upstream() } else { Upstream::default() };
        let turn = Turn {
            faults: Arc::clone(&stream.faults),
            upstream,
            lengths: transfer::lengths(&request),
            late,
            _busy: busy,
        };
        let transfer = Transfer::new(request, Some(turn), false);
        transfer.held.lock().hook = hook;
        transfer.claim(footprints);
        if transfer.direction() == Direction::Read {
            stream.faults.read_queued(transfer.serial);
        }
        let queued = self.enqueue_parts(&transfer, stream, &mut lane);
        if let Err(cause) = &queued {
            transfer.void(cause);
        }
        transfer.end_part();
        queued.map_err(|cause| transfer.request.refusal(cause)).map(|()| Handle::new(&transfer))
    }

    fn enqueue_parts(
        &self,
        transfer: &Arc<Transfer>,
        stream: &Stream,
        lane: &mut Weak<Lane>,
    ) -> Result<()> {
        let lengths = transfer.turn.as_ref().map_or(&[][..], |turn| &turn.lengths);
        let routes = Routes::of(transfer, lengths)?;
        let Some((first, _)) = routes.parts().next() else { return Ok(()) };
        let prelude = (first == Backend::Staged && transfer.late().is_some())
            .then_some((Backend::InPlace, &[][..]));
        // All of the parts share one lane, even if the first has ended before the next is queued.
        let lane = self.ordered.lane(self, lane)?;
        for (backend, spans) in prelude.into_iter().chain(routes.parts()) {
            let bytes = spans.iter().map(|span: &Span| span.len).sum();
            let lease = (backend == Backend::Staged)
                .then(|| self.ordered.rings.lease(self, &lane, bytes))
                .transpose()?;
            let job = OrderedJob::new(transfer, &lane, backend, spans, lease);
            self.ordered.watcher.watch(Arc::clone(&job));
            // SAFETY: the caller borrows the stream. The job keeps the ring, the words and the
            // buffers until the stream has run its last entry, or has been drained below.
            if let Err(cause) = unsafe { self.enqueue_steps(&job, stream) } {
                // The entries that did get queued run as a failure's would. Nothing will signal
                // the job's end, so wait for them here and stand in for it.
                transfer.void(&cause);
                let _ = stream.drain().or_else(|_| stream.drain());
                if let Some(lease) = &job.lease {
                    let last_owner = lease.ring.event.as_ref().filter(|_| lease.handed_over);
                    let _ = last_owner.map(|event| event.wait());
                    self.ordered.rings.quarantine(lease);
                }
                lane.skip_to(job.protocol.end());
                self.ordered.poke();
                return Err(cause);
            }
        }
        Ok(())
    }

    unsafe fn enqueue_steps(&self, job: &OrderedJob, stream: &Stream) -> Result<()> {
        let handle = &stream.handle;
        let stream = handle.raw;
        let (gpu, signals, lane, protocol) =
            (&self.gpu, &self.ordered.signals, &job.lane, &job.protocol);
        let handover =
            job.lease.as_ref().and_then(|lease| Some((lease, lease.ring.event.as_ref()?)));
        let late = job.transfer.late().map(|_| lane.late_view());
        let copy = |way, segments: &dyn Fn() -> _| match &job.lease {
            // SAFETY: passed on from the caller.
            Some(lease) => unsafe {
                self.copier.enqueue(stream, way, &lease.ring.staging, &segments(), late)
            },
            None => Ok(()),
        };
        let is_direct_read =
            job.backend == Backend::Direct && job.transfer.direction() == Direction::Read;
        let way = if protocol.flow == Flow::Read { Way::ToDevice } else { Way::ToHost };
        // SAFETY: passed on from the caller, and the ring keeps its event.
        unsafe {
            if let Some((_, event)) = handover.filter(|(lease, _)| lease.handed_over) {
                signals.store(gpu, stream, lane.reached, protocol.arrival())?;
                gpu.driver().wait_event(stream, event.raw)?;
            }
            for step in protocol.steps() {
                match step {
                    Step::Signal(value) => signals.store(gpu, stream, lane.reached, value),
                    Step::Wait(value) if is_direct_read => {
                        signals.wait(gpu, stream, lane.released, value).and_then(|()| {
                            gpu.driver().record_event(self.acquire_event()?.raw, stream)
                        })
                    }
                    Step::Wait(value) => signals.wait(gpu, stream, lane.released, value),
                    Step::Copy(chunk) => copy(way, &|| job.segments(chunk, |_| true)),
                    Step::Prime(chunk) => copy(Way::ToHost, &|| {
                        job.segments(chunk, |extent| job.is_uncertain(extent))
                    }),
                }?;
            }
            // Without the event, the ring only passes on once it is idle.
            if let Some((lease, _)) = handover.filter(|(_, event)| event.record(handle).is_ok()) {
                self.ordered.rings.offer(lease, lane, protocol.arrival());
            }
        }
        Ok(())
    }
}
