//! Requests that hold no stream. A blocking one waits for the work in its way, is routed, and is
//! handed to the workers as one job for each backend.

mod background;
mod job;
mod lending;
mod series;
mod shared_slot;
mod small;
mod supplied;
mod task;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub(super) use self::background::Background;
pub use self::background::MAX_BACKGROUND;
use self::series::OpenSeries;
use self::shared_slot::SharedSlots;
use self::supplied::SuppliedJob;
pub(super) use self::task::Deferred;
use super::transfer::{Part, Ties, Transfer};
use super::{Common, Handle};
use crate::base::error::{Error, Result};
use crate::base::thread::contain;
use crate::base::{ByBackend, Direction, next_serial, process};
use crate::device::{Fence, SideStreams};
use crate::order::{Buffer, Earlier, Footprint, Outcome, Record};
use crate::plan::{Cut, Detail, Lengths, Request, RouteMode, Routes, Span};
use crate::pool::{Blocks, Budget, Pool, Slots, Workers};
use crate::store::supply::SUPPLIED_PIECE;

/// At least one planner is kept for urgent requests, and two let a small plan pass a huge one.
const PLANNERS: usize = 4;

/// As with planners, one is kept for urgent requests, and the rest let a small check pass a huge one.
const CHECKERS: usize = 4;

/// One is kept for urgent requests. The other takes one fill after another, so that they have scratch
/// memory only one at a time.
const FILLERS: usize = 2;

/// Runs one device's blocking and background requests.
#[derive(Debug)]
pub struct Unordered {
    common: Common,
    /// They start the background requests that had to wait, or are large.
    planners: Arc<Workers>,
    /// They check what background reads have brought. They may wait for any other thread.
    checkers: Arc<Workers>,
    /// They fill buffers through scratch memory. They may wait for any thread but their own kind.
    fillers: Arc<Workers>,
    slots: Slots,
    shared_slots: SharedSlots,
    scratch: Blocks,
    side_streams: Arc<SideStreams>,
    /// How many background requests are unfinished.
    background_count: Arc<AtomicUsize>,
}

impl Unordered {
    pub(super) fn new(common: Common, budget: &Budget, side_streams: &Arc<SideStreams>) -> Self {
        Self {
            planners: Workers::new(Pool::new("plan"), PLANNERS),
            checkers: Workers::new(Pool::new("check"), CHECKERS),
            fillers: Workers::new(Pool::new("fill"), FILLERS),
            slots: Slots::new(&common.gpu, budget, common.workers.cap()),
            shared_slots: SharedSlots::default(),
            scratch: Blocks::new(&common.gpu, &budget.scratch),
            side_streams: Arc::clone(side_streams),
            background_count: Arc::default(),
            common,
        }
    }

    /// Runs a request to its end, after the work we know of that conflicts with it. With a record
    /// to start `after`, it waits for that in place of the copies and kernels on its bytes.
    #[inline]
    pub fn run(self: &Arc<Self>, request: Request, after: Option<&Record>) -> Result<Outcome> {
        let clear_way = |request: &Request| wait_for_conflicts(request, after);
        self.run_counted(request, clear_way, |handle| handle.completion().wait().clone())
    }

    /// Runs a request that waits for no other work, since its caller has seen to that. It is cancelled
    /// with [this thread's work](crate::base::cancel).
    pub fn run_at_once(self: &Arc<Self>, request: Request) -> Result<Outcome> {
        let clear_way = |request: &Request| process::check().and(request.refuse_overlap());
        self.run_counted(request, clear_way, Handle::wait)
    }

    /// As [`run`](Self::run), but cancels the request once `is_interrupted` says so.
    pub fn run_unless(
        self: &Arc<Self>,
        request: Request,
        after: Option<Arc<Record>>,
        is_interrupted: impl FnMut() -> bool,
    ) -> Result<Outcome> {
        process::check()?;
        let wait = |handle: Handle| handle.wait_unless(is_interrupted);
        // Only a background request can be cancelled while other work is in its way.
        if after.is_some() || request.is_contended() {
            return self.spawn(request, after).map(wait);
        }
        self.run_counted(request, |request| wait_for_conflicts(request, None), wait)
    }

    #[inline]
    fn run_counted(
        self: &Arc<Self>,
        request: Request,
        clear_way: impl FnOnce(&Request) -> Result<()>,
        wait: impl FnOnce(Handle) -> Outcome,
    ) -> Result<Outcome> {
        let counter = self.common.backends.queue_counter(&request);
        let begun = counter.map(|counter| counter.begin());
        let result = self.run_uncounted(request, clear_way, wait);
        if let Some((counter, begun)) = counter.zip(begun) {
            counter.end(begun, result.as_ref().map_or_else(Some, Outcome::first_error));
        }
        result
    }

    fn run_uncounted(
        self: &Arc<Self>,
        request: Request,
        clear_way: impl FnOnce(&Request) -> Result<()>,
        wait: impl FnOnce(Handle) -> Outcome,
    ) -> Result<Outcome> {
        clear_way(&request).map_err(|cause| request.refusal(cause))?;
        let work = self.common.work(request, RouteMode::Unordered);
        if !work.request.has_bytes() || self.run_if_small(&work) {
            return Ok(work.outcome());
        }
        self.start_threads().map_err(|cause| work.request.refusal(cause))?;
        let part = Transfer::begin(work, Ties::default());
        let handle = Handle::new(&part, None);
        self.launch(part);
        Ok(wait(handle))
    }

    /// Starts the threads and pins the slots that a transfer of `len` bytes would use.
    pub(super) fn prepare(&self, len: usize) -> Result<()> {
        self.start_threads()?;
        self.slots.prepare(len)
    }

    fn start_threads(&self) -> Result<()> {
        self.common.workers.start()?;
        self.common.pump.start()
    }

    /// Routes a request whose way is clear, and starts its jobs. `part` is the submitter's.
    fn launch(self: &Arc<Self>, part: Part) {
        let start = || {
            let lengths = part.work.request.lengths();
            part.work.measure(&lengths, &lengths);
            if part.work.request.suits_stretches() {
                return self.start_by_stretches(&part, &lengths);
            }
            let routes = self.common.backends.route(&part.work, &lengths);
            self.common.backends.commit(&part.work, &routes);
            self.start_jobs(&part, &routes)
        };
        if let Err(cause) = contain(start).flatten() {
            part.void(&cause);
        }
        part.finish();
    }

    /// Hands each backend's spans to its workers, as another part of the request.
    fn start_jobs(self: &Arc<Self>, part: &Part, routes: &Routes) -> Result<()> {
        let work = &part.work;
        for (backend, spans) in routes.parts() {
            let carrier = self.common.backends.get(backend);
            let workers = carrier.workers();
            workers.start()?;
            let new_job = |spans: &[Span], largest: usize| {
                let cut = Cut::shared_by(workers.cap(), spans, largest, work.request.alignment());
                let plan = carrier.plan(spans, cut);
                (Arc::new(job::UnorderedJob::new(self, part.split(), backend, plan)), cut)
            };
            let Some(supplier) = work.supplier_for(spans) else {
                workers.submit(new_job(spans, self.slots.size()).0);
                continue;
            };
            let (remote, local): (Vec<_>, Vec<_>) =
                spans.iter().partition(|it| work.is_supplied(it));
            if !local.is_empty() {
                workers.submit(new_job(&local, self.slots.size()).0);
            }
            let (job, cut) = new_job(&remote, self.slots.size().min(SUPPLIED_PIECE));
            SuppliedJob::start(job, cut.piece_bytes, workers, supplier);
        }
        withdraw_if_stopped(part);
        Ok(())
    }

    /// Routes and starts one stretch of the request after another. The workers move the first
    /// while this thread plans the rest.
    fn start_by_stretches(self: &Arc<Self>, part: &Part, lengths: &Lengths) -> Result<()> {
        let backends = &self.common.backends;
        let mut all_series = ByBackend::<Option<OpenSeries>>::default();
        backends.route_by_stretches(&part.work, lengths, |routes| {
            backends.commit(&part.work, routes);
            for (backend, spans) in routes.parts() {
                let carrier = backends.get(backend);
                let workers = carrier.workers();
                workers.start()?;
                let cut = Cut::for_request(workers.cap(), &part.work.request, self.slots.size());
                let job =
                    job::UnorderedJob::new(self, part.split(), backend, carrier.plan(spans, cut));
                let submit = || OpenSeries::submit(workers, &part.completion);
                all_series[backend].get_or_insert_with(submit).add(Arc::new(job));
            }
            withdraw_if_stopped(part);
            Ok(())
        })?;
        part.work.prepare_outcome();
        Ok(())
    }
}

/// A cancellation that came while a request was planned found no jobs to withdraw.
fn withdraw_if_stopped(part: &Part) {
    if part.work.stopped().is_some() {
        part.completion.precedence.withdraw();
    }
}

/// Refuses a request that cannot run, and waits for the earlier work on its bytes.
#[inline]
fn wait_for_conflicts(request: &Request, after: Option<&Record>) -> Result<()> {
    process::check()?;
    request.refuse_overlap()?;
    if after.is_none() && !request.is_contended() {
        return Ok(());
    }
    let earlier = earlier(next_serial(), after);
    let has_marks = request.buffers.iter().any(|buffer| buffer.memory.marks.any_pending());
    let mut footprints = request.footprints(Detail::Hull);
    if has_marks || footprints.iter().any(|footprint| footprint.blocker(earlier).is_some()) {
        footprints = request.footprints(Detail::Exact);
    }
    let fences = if after.is_none() { fences(buffers(request), &footprints)? } else { Vec::new() };
    footprints.iter().for_each(|footprint| footprint.wait(earlier, request.priority));
    fences.iter().try_for_each(Fence::wait)?;
    after.map_or(Ok(()), Record::wait)?;
    check_upstream(request, after)
}

/// The requests that one with this serial waits for. None of them was queued after its record.
fn earlier(serial: u64, after: Option<&Record>) -> Earlier {
    Earlier { than: serial, on_streams_than: after.map_or(serial, |record| record.serial) }
}

/// Refuses a write whose record is behind a failed read, as a stream would.
fn check_upstream(request: &Request, after: Option<&Record>) -> Result<()> {
    let record = after.filter(|_| request.direction == Direction::Write);
    let failure = record.and_then(|record| record.upstream.failure());
    failure.map_or(Ok(()), |cause| Err(Error::Poisoned(Arc::new(cause))))
}

/// The allocations of a request, in the order of its footprints.
fn buffers(request: &Request) -> impl Iterator<Item = &Buffer> {
    request.buffers.iter().map(|held| &**held)
}

/// Fences behind the copies and kernels on each buffer's footprint.
fn fences<'a>(
    buffers: impl Iterator<Item = &'a Buffer>,
    footprints: &[Footprint],
) -> Result<Vec<Fence>> {
    let mut fences = Vec::new();
    for (buffer, footprint) in buffers.zip(footprints) {
        buffer.memory.marks.fence(&footprint.ranges, footprint.kind, &mut fences)?;
    }
    Ok(fences)
}
