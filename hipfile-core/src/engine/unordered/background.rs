//! Background requests. They wait for the work in their way as blocking ones do, but without
//! their caller.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::waiting::{LARGE_REQUEST, Obstacles, Waiting};
use super::{Unordered, buffers, earlier, fences};
use crate::backend::Queued;
use crate::base::error::{Error, Result};
use crate::base::{Priority, Use, process};
use crate::engine::Handle;
use crate::engine::pump::Awaited;
use crate::engine::transfer::{Ties, Transfer};
use crate::order::{Buffer, Completion, Footprint, Record, Unreported, ViewMut};
use crate::plan::{Detail, Request, RouteMode};

/// The most unfinished background requests on a device. Each costs about a kilobyte.
pub const MAX_BACKGROUND: usize = 1 << 16;

/// Counts a request against that limit until it is dropped.
struct BackgroundPermit(Arc<AtomicUsize>);

impl BackgroundPermit {
    fn take(count: &Arc<AtomicUsize>) -> Result<Self> {
        let one_more = |count| (count < MAX_BACKGROUND).then_some(count + 1);
        count.fetch_update(Relaxed, Relaxed, one_more).map_err(|limit| Error::Busy { limit })?;
        Ok(Self(Arc::clone(count)))
    }
}

impl Drop for BackgroundPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// What a background request's handle can reach.
pub(in crate::engine) struct Background {
    unreported: Weak<Unreported>,
    waiting: Weak<Waiting>,
}

impl Background {
    /// Cancels the request, if its way is not clear yet.
    pub(in crate::engine) fn fail_if_waiting(&self) {
        if let Some(waiting) = self.waiting.upgrade() {
            waiting.fail(Error::Cancelled);
        }
    }

    /// Has the device keep the request's failure, if it has one.
    pub(in crate::engine) fn detach(self, completion: &Completion) {
        if let Some(unreported) = self.unreported.upgrade() {
            completion.report_to(unreported);
        }
    }
}

impl Unordered {
    /// Starts a request in the background. With a record to start `after`, it waits for that in
    /// place of the copies and kernels on its bytes.
    pub fn spawn(self: &Arc<Self>, request: Request, after: Option<Arc<Record>>) -> Result<Handle> {
        let admitted =
            self.admit(&request, after.as_ref()).map_err(|cause| request.refusal(cause))?;
        Ok(self.start(request, after, admitted))
    }

    /// The same, followed by `check` if it succeeds. Until that has returned there is no outcome, and
    /// later requests on the buffers wait. So it may [use them at once](Self::run_at_once). That holds
    /// for `filled` too, whose way is cleared as if the request read into it.
    pub fn spawn_checked(
        self: &Arc<Self>,
        request: Request,
        filled: &[ViewMut<'_>],
        after: Option<Arc<Record>>,
        check: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        let mut admitted = self.admit(&request, after.as_ref())?;
        self.checkers.start()?;
        let mut claims: Vec<_> = filled.iter().map(|it| it.footprint(Use::Exclusive)).collect();
        if after.is_none() {
            admitted.awaited.extend(awaited(
                None,
                filled.iter().map(|it| &**it.buffer()),
                &claims,
            )?);
        }
        admitted.footprints.extend_from_slice(&claims);
        claims.extend_from_slice(&admitted.footprints[..request.buffers.len()]);
        Ok(self.follow(self.start(request, after, admitted), claims, Box::new(check)))
    }

    /// Has a thread make `call` once the way to `destinations`, which are apart, is clear as for a read.
    /// Later requests on them wait until it has returned, so it may [use them at once](Self::run_at_once).
    pub fn spawn_fill(
        self: &Arc<Self>,
        destinations: &[ViewMut<'_>],
        after: Option<Arc<Record>>,
        priority: Priority,
        call: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        process::check()?;
        self.start_threads()?;
        self.fillers.start()?;
        let footprints: Vec<_> =
            destinations.iter().map(|it| it.footprint(Use::Exclusive)).collect();
        let buffers = destinations.iter().map(|it| &**it.buffer());
        let awaited = awaited(after.as_ref(), buffers, &footprints)?;
        let permit = BackgroundPermit::take(&self.background_count)?;
        let call = move || {
            let _permit = permit;
            call()
        };
        Ok(self.fill_when_clear(priority, footprints, awaited, after.as_deref(), Box::new(call)))
    }

    fn start(
        self: &Arc<Self>,
        request: Request,
        after: Option<Arc<Record>>,
        Admitted { footprints, awaited, permit }: Admitted,
    ) -> Handle {
        let is_large = request.range_count() > LARGE_REQUEST;
        let ties = Ties {
            claims: footprints.iter().cloned().chain([self.common.pending.footprint()]).collect(),
            permit: Some(Box::new(permit)),
            queued: self.common.backends.queue_counter(&request).map(Queued::begin),
            engine: self.common.pending.keep_engine(),
            ..Ties::default()
        };
        let work = self.common.work(request, RouteMode::Unordered);
        let part = Transfer::begin(work, ties);
        let transfer = Arc::clone(&part);

        let earlier = earlier(transfer.completion.precedence.serial, after.as_deref());
        let unordered = Arc::clone(self);
        let action = move |clear: Result<()>| match clear
            .and_then(|()| super::check_upstream(&part.work.request, after.as_deref()))
        {
            Ok(()) => unordered.launch(part),
            Err(cause) => {
                part.void(&cause);
                part.finish();
            }
        };
        let waiting = Waiting::new(
            self,
            &transfer.completion,
            Obstacles { awaited, footprints, earlier },
            Box::new(action),
        );
        let handle = Handle::new(&transfer, Some(self.background(Arc::downgrade(&waiting))));
        drop(transfer);
        if is_large {
            waiting.advance_on_planner()
        } else {
            waiting.advance()
        }
        handle
    }

    pub(super) fn background(&self, waiting: Weak<Waiting>) -> Background {
        Background { unreported: Arc::downgrade(&self.common.pending.unreported), waiting }
    }

    fn admit(&self, request: &Request, after: Option<&Arc<Record>>) -> Result<Admitted> {
        process::check()?;
        request.refuse_overlap()?;
        if request.has_bytes() || after.is_some() {
            self.start_threads()?;
        }
        let footprints = request.footprints(Detail::Exact);
        let awaited = awaited(after, buffers(request), &footprints)?;
        let permit = BackgroundPermit::take(&self.background_count)?;
        Ok(Admitted { footprints, awaited, permit })
    }
}

/// The points on streams that work waits for: its record, or else the copies and kernels in its way.
fn awaited<'a>(
    after: Option<&Arc<Record>>,
    buffers: impl Iterator<Item = &'a Buffer>,
    footprints: &[Footprint],
) -> Result<Vec<Awaited>> {
    match after {
        Some(record) => Awaited::before(record),
        None => Ok(fences(buffers, footprints)?.into_iter().map(Awaited::Fence).collect()),
    }
}

/// What a request that has not been refused starts with.
struct Admitted {
    footprints: Vec<Footprint>,
    awaited: Vec<Awaited>,
    permit: BackgroundPermit,
}
