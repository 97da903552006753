//! Takes blocking and background requests: waits for the work in their way, and starts their parts.

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Weak};

use super::route::Routes;
use super::transfer::Transfer;
use super::{Engine, staged, unstaged};
use crate::base::error::{Error, Result};
use crate::base::{process, thread};
use crate::device::timeline::Fence;
use crate::order::completion::{Completion, Outcome};
use crate::order::ledger::{Footprint, hull};
use crate::plan::pieces::{Cut, Plan, Span};
use crate::plan::request::{Request, Store};
use crate::plan::score::Backend;

/// The most unfinished background requests on a device. Each costs about a kilobyte.
pub const MAX_BACKGROUND: usize = 1 << 16;

/// A piece is not made smaller than this to find work for more threads: waking one costs as much
/// as reading that much from the cache.
pub(super) const MIN_PIECE: usize = 256 << 10;

/// The most extents in a piece. At a few microseconds each, that is about a full piece's time.
pub(super) const MAX_EXTENTS: usize = 512;

/// The caller's side of a request that runs without it.
pub struct Handle {
    completion: Arc<Completion>,
    transfer: Weak<Transfer>,
    /// Who hears of a failure if nobody else does. A stream hears of its own.
    engine: Option<Weak<Engine>>,
}

impl Handle {
    pub(super) fn new(transfer: &Arc<Transfer>) -> Self {
        let engine = transfer.background.then(|| Arc::downgrade(&transfer.request.engine));
        Self {
            completion: Arc::clone(&transfer.completion),
            transfer: Arc::downgrade(transfer),
            engine,
        }
    }

    /// Where the outcome appears.
    pub fn completion(&self) -> &Arc<Completion> {
        &self.completion
    }

    /// Fails each piece that has not started.
    pub fn cancel(&self) {
        if let Some(transfer) = self.transfer.upgrade().filter(|_| !process::forked()) {
            transfer.stop(Error::Cancelled);
            launch(&transfer, Err(Error::Cancelled));
            transfer.engine().workers.dispatch();
        }
    }

    /// Leaves a failure for [`Engine::synchronize`] to report.
    pub fn detach(&mut self) {
        let Some(engine) = self.engine.take().filter(|_| !process::forked()) else { return };
        let Some(engine) = engine.upgrade() else { return };
        engine.detached.lock().adopt(Arc::clone(&self.completion));
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.completion.fmt(f)
    }
}

/// Background requests whose completions were dropped unread.
#[derive(Debug, Default)]
pub(super) struct Detached {
    unfinished: Vec<Arc<Completion>>,
    first_failure: Option<Error>,
}

impl Detached {
    fn adopt(&mut self, completion: Arc<Completion>) {
        if self.unfinished.len() == self.unfinished.capacity() {
            self.sweep();
            self.unfinished.reserve(self.unfinished.len());
        }
        self.unfinished.push(completion);
    }

    fn sweep(&mut self) {
        self.unfinished.retain(|completion| {
            let Some(outcome) = completion.outcome() else { return true };
            let mut errors = outcome
                .errors
                .values()
                .filter(|error| !matches!(error.root_cause(), Error::Cancelled));
            self.first_failure = self.first_failure.take().or_else(|| errors.next().cloned());
            false
        });
    }

    pub(super) fn report(&mut self) -> Option<Error> {
        self.sweep();
        self.first_failure.take()
    }
}

/// Fences behind the copies and kernels that are in a request's way.
fn fences(request: &Request, footprints: &[Footprint]) -> Result<Vec<Fence>> {
    let mut fences = Vec::new();
    for (memory, footprint) in request.memories.iter().zip(footprints) {
        memory.marks.fence(hull(&footprint.ranges), footprint.kind, &mut fences)?;
    }
    Ok(fences)
}

impl Engine {
    fn admit(&self, request: &Request) -> Result<()> {
        process::check()?;
        if request.live().next().is_some() {
            self.workers.start()?;
            self.pump.start(self)?;
        }
        request.refuse_overlap()
    }

    /// Runs a request to its end, after the work we know of that conflicts with it.
    pub fn run(&self, request: Request) -> Result<Outcome> {
        let wait = || {
            self.admit(&request)?;
            let (mut footprints, now) = (request.footprints(false), crate::order::next_serial());
            if footprints.iter().any(|footprint| footprint.blocker(now).is_some()) {
                footprints = request.footprints(true);
            }
            for footprint in &footprints {
                while let Some(blocker) = footprint.blocker(now) {
                    blocker.wait();
                }
            }
            fences(&request, &footprints)?.iter().try_for_each(Fence::wait)
        };
        wait().map_err(|cause| request.refusal(cause))?;
        let transfer = Transfer::new(request, None, false);
        launch(&transfer, Ok(()));
        Ok(transfer.completion.wait().clone())
    }

    /// Starts a request that waits, as a blocking one would, without its caller.
    pub fn spawn(&self, request: Request) -> Result<Handle> {
        let admit = || {
            self.admit(&request)?;
            let footprints = request.footprints(true);
            let fences = fences(&request, &footprints)?;
            let one_more = |count| (count < MAX_BACKGROUND).then_some(count + 1);
            self.background_count
                .fetch_update(Relaxed, Relaxed, one_more)
                .map_err(|limit| Error::Busy { limit })?;
            Ok((footprints, fences))
        };
        let (mut footprints, fences) = admit().map_err(|cause| request.refusal(cause))?;
        footprints.push(Footprint::whole(&self.ledger));
        let transfer = Transfer::new(request, None, true);
        transfer.claim(footprints);
        let handle = Handle::new(&transfer);
        launch_when_clear(transfer, fences);
        Ok(handle)
    }

    /// How to cut `spans` so that every worker has a share.
    pub(super) fn cut(&self, request: &Request, spans: &[Span], largest: usize) -> Cut {
        let shares = 2 * self.workers.size();
        let bytes: usize = spans.iter().map(|span| span.len).sum();
        let piece_bytes = (bytes / shares).next_power_of_two().max(MIN_PIECE).min(largest);
        let align = |store: &Store| match store {
            Store::File(access) => access.file.alignment.write,
            Store::Pageable => 64,
        };
        Cut {
            piece_bytes,
            piece_extents: (spans.len() / shares).clamp(16, MAX_EXTENTS),
            align: request.stores.iter().map(align).max().unwrap_or(1).min(piece_bytes / 4),
        }
    }

    /// Starts one backend's part of a request that holds no stream.
    pub(super) fn start_part(&self, transfer: &Arc<Transfer>, backend: Backend, spans: &[Span]) {
        let cut = || self.cut(&transfer.request, spans, self.budget.slots.size);
        match backend {
            Backend::Direct => unstaged::start(transfer, backend, Plan::one_each(spans)),
            Backend::InPlace => unstaged::start(transfer, backend, Plan::new(spans, cut())),
            Backend::Staged => staged::start(transfer, Plan::new(spans, cut())),
        }
    }
}

fn launch_when_clear(transfer: Arc<Transfer>, fences: Vec<Fence>) {
    let blocker =
        transfer.held.lock().claims.iter().find_map(|claim| claim.blocker(transfer.serial));
    if blocker.is_none() && fences.is_empty() {
        return launch(&transfer, Ok(()));
    }
    // The pump carries on, not the worker that ends the blocker: a long chain would use up its
    // stack.
    let resume = move || {
        let engine = Arc::clone(&transfer.request.engine);
        engine.pump.after(fences, |reached| match reached {
            Ok(()) => launch_when_clear(transfer, Vec::new()),
            failed => launch(&transfer, failed),
        });
    };
    match blocker {
        Some(blocker) => blocker.then(resume),
        None => resume(),
    }
}

/// Starts a request, or fails it whole, unless one of those has been done.
fn launch(transfer: &Arc<Transfer>, clear: Result<()>) {
    if transfer.started.swap(true, AcqRel) {
        return;
    }
    let start = || {
        let engine = transfer.engine();
        let routes = Routes::of(transfer, transfer.begin())?;
        routes.parts().for_each(|(backend, spans)| engine.start_part(transfer, backend, spans));
        Ok(())
    };
    if let Err(cause) = clear.and_then(|()| thread::contain(start)?) {
        transfer.void(&cause);
    }
    transfer.end_part();
}
