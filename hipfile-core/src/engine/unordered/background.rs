//! Background requests. They wait for the work in their way as blocking ones do, but without
//! their caller.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Unordered, fences};
use crate::backend::Work;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::device::Fence;
use crate::engine::Handle;
use crate::engine::transfer::{Part, Ties, Transfer};
use crate::order::Completion;
use crate::plan::{Detail, Occasion, Request};

/// The most unfinished background requests on a device. Each costs about a kilobyte.
pub const MAX_BACKGROUND: usize = 1 << 16;

/// Counts a request against that limit until it is dropped.
struct Ticket(Arc<AtomicUsize>);

impl Ticket {
    fn take(count: &Arc<AtomicUsize>) -> Result<Self> {
        let one_more = |count| (count < MAX_BACKGROUND).then_some(count + 1);
        count.fetch_update(Relaxed, Relaxed, one_more).map_err(|limit| Error::Busy { limit })?;
        Ok(Self(Arc::clone(count)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A request whose way may not be clear yet.
struct Waiting {
    unordered: Arc<Unordered>,
    /// Taken by whoever starts the request, or cancels it first.
    part: Mutex<Option<Part>>,
}

impl Waiting {
    fn launch_when_clear(self: Arc<Self>, fences: Vec<Fence>) {
        let blocker = self.part.lock().as_ref().and_then(|part| part.blocker());
        if blocker.is_none() && fences.is_empty() {
            let part = self.part.lock().take();
            return part.into_iter().for_each(|part| self.unordered.launch(part));
        }
        // The pump carries on, not the worker that ends the blocker: a long chain would use up its
        // stack.
        let pump = Arc::clone(&self.unordered.common.pump);
        let resume = move || {
            pump.after(fences, |reached| match reached {
                Ok(()) => self.launch_when_clear(Vec::new()),
                Err(cause) => self.fail(&cause),
            });
        };
        match blocker {
            Some(blocker) => blocker.then(resume),
            None => resume(),
        }
    }

    /// Fails the request whole, unless it has been started.
    fn fail(&self, cause: &Error) {
        let part = self.part.lock().take();
        if let Some(part) = part {
            part.void(cause);
            part.finish();
        }
    }
}

/// What a background request's handle can reach.
pub(in crate::engine) struct Background {
    unordered: Weak<Unordered>,
    waiting: Weak<Waiting>,
}

impl Background {
    /// Ends a cancelled request now, even if it is waiting for its turn or for a slot.
    pub(in crate::engine) fn hasten(&self) {
        if let Some(waiting) = self.waiting.upgrade() {
            waiting.fail(&Error::Cancelled);
        }
        if let Some(unordered) = self.unordered.upgrade() {
            unordered.common.workers.prod();
        }
    }

    pub(in crate::engine) fn detach(self, completion: Arc<Completion>) {
        if let Some(unordered) = self.unordered.upgrade() {
            unordered.common.pending.unreported.add_detached(completion);
        }
    }
}

impl Unordered {
    /// Starts a request in the background.
    pub fn spawn(self: &Arc<Self>, request: Request) -> Result<Handle> {
        let (ties, fences) = self.admit(&request).map_err(|cause| request.refusal(cause))?;
        let work = Work::new(request, Occasion::Unordered, self.common.workers.cap());
        let part = Transfer::begin(work, ties);
        let transfer = Arc::clone(&part);
        let waiting =
            Arc::new(Waiting { unordered: Arc::clone(self), part: Mutex::new(Some(part)) });
        let background =
            Background { unordered: Arc::downgrade(self), waiting: Arc::downgrade(&waiting) };
        let handle = Handle::new(&transfer, Some(background));
        drop(transfer);
        waiting.launch_when_clear(fences);
        Ok(handle)
    }

    /// The request's ties, and the fences that it must wait for, unless it is refused.
    fn admit(&self, request: &Request) -> Result<(Ties, Vec<Fence>)> {
        process::check()?;
        request.refuse_overlap()?;
        if request.has_bytes() {
            self.start_threads()?;
        }
        let mut claims = request.footprints(Detail::Exact);
        let fences = fences(request, &claims)?;
        claims.push(self.common.pending.footprint());
        let ties = Ties {
            claims,
            ticket: Some(Box::new(Ticket::take(&self.background_count)?)),
            engine: self.common.pending.keep_engine(),
            ..Ties::default()
        };
        Ok((ties, fences))
    }
}
