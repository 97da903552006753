//! A request from its submission to its outcome. Ownership alone takes it there.
//!
//! Each backend's share is a [`Part`], and so is the submitter's. With the last part, the request
//! *settles*: its results are final. On a stream that comes before the stream is released, so that
//! later work there sees the outcome. With the last reference to the [`Transfer`], nothing touches
//! the buffers for it any more, and the outcome is published.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use parking_lot::Mutex;

use super::pending::KeepAlive;
use crate::backend::{Queued, Work};
use crate::base::Direction;
use crate::base::error::Error;
use crate::base::thread::contain;
use crate::order::{Completion, Faults, Footprint, Outcome, Waiter};

/// Runs when a request's outcome is final, before its stream moves on. It must not block.
pub type Hook = Box<dyn FnOnce(&Outcome) + Send>;

/// What a request that runs without its caller has besides its work.
#[derive(Default)]
pub(super) struct Ties {
    /// They make later blocking and background work wait for it.
    pub(super) claims: Vec<Footprint>,
    /// The failures of its stream.
    pub(super) faults: Option<Arc<Faults>>,
    pub(super) hook: Option<Hook>,
    /// Dropped just before the outcome is published.
    pub(super) permit: Option<Box<dyn Send + Sync>>,
    pub(super) queued: Option<Queued>,
    pub(super) engine: Option<KeepAlive>,
}

enum Settlement {
    Open(Option<Hook>),
    Settled(Outcome),
}

pub(super) struct Transfer {
    pub(super) work: Work,
    pub(super) completion: Arc<Completion>,
    claims: Vec<Footprint>,
    faults: Option<Arc<Faults>>,
    open_parts: AtomicUsize,
    settlement: Mutex<Settlement>,
    permit: Option<Box<dyn Send + Sync>>,
    queued: Option<Queued>,
    _engine: Option<KeepAlive>,
}

impl Transfer {
    /// Submits `work`, and gives the submitter's part.
    pub(super) fn begin(work: Work, ties: Ties) -> Part {
        let Ties { mut claims, faults, hook, permit, queued, engine } = ties;
        let waiter = if faults.is_some() { Waiter::Stream } else { Waiter::NoStream };
        let completion = Completion::new(work.request.priority, waiter);
        claims.retain(|claim| !claim.ranges.is_empty());
        claims.iter().for_each(|claim| claim.claim(&completion));
        if let Some(faults) = faults.as_ref().filter(|_| work.request.direction == Direction::Read)
        {
            faults.read_queued(completion.precedence.serial);
        }
        let transfer = Self {
            work,
            completion,
            claims,
            faults,
            open_parts: AtomicUsize::new(1),
            settlement: Mutex::new(Settlement::Open(hook)),
            permit,
            queued,
            _engine: engine,
        };
        Part { transfer: Arc::new(transfer), is_finished: false }
    }

    /// Fails the whole request, even if it had settled as a success.
    pub(super) fn void(&self, cause: &Error) {
        let mut settlement = self.settlement.lock();
        self.work.void(cause);
        if let Settlement::Settled(outcome) = &mut *settlement
            && outcome.errors.is_empty()
        {
            *outcome = self.conclude();
        }
    }

    /// Works out the outcome, and tells the stream.
    fn conclude(&self) -> Outcome {
        let outcome = self.work.outcome();
        if let Some(faults) = &self.faults {
            match (self.work.request.direction, outcome.first_error()) {
                (Direction::Read, error) => {
                    faults.read_ended(self.completion.precedence.serial, error)
                }
                (Direction::Write, Some(error)) => faults.write_failed(error),
                (Direction::Write, None) => {}
            }
        }
        outcome
    }

    fn settle(&self) {
        let mut settlement = self.settlement.lock();
        let outcome = self.conclude();
        if let Settlement::Open(hook) = &mut *settlement
            && let Some(hook) = hook.take()
        {
            let _ = contain(|| hook(&outcome));
        }
        *settlement = Settlement::Settled(outcome);
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let outcome = match self.settlement.get_mut() {
            Settlement::Settled(outcome) => std::mem::take(outcome),
            Settlement::Open(_) => {
                unreachable!("each part keeps the transfer, and the last settles it")
            }
        };
        // Whoever sees the outcome and drops a buffer or a file must be its last owner.
        self.work.request.release();
        self.permit = None;
        if let Some(queued) = self.queued.take() {
            queued.end(outcome.first_error());
        }
        self.completion.publish(outcome, &self.work.request.gpu);
        self.claims.iter().for_each(|claim| claim.release(&self.completion));
    }
}

/// A share of a request that has not settled. If it is dropped without
/// [`finish`](Self::finish), as in a panic, the request fails and still ends.
pub(super) struct Part {
    transfer: Arc<Transfer>,
    is_finished: bool,
}

impl Part {
    /// Another part of the same request.
    pub(super) fn split(&self) -> Self {
        self.transfer.open_parts.fetch_add(1, Relaxed);
        Self { transfer: Arc::clone(&self.transfer), is_finished: false }
    }

    /// Ends the part. Each of its bytes has been moved, or has been failed.
    pub(super) fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Deref for Part {
    type Target = Arc<Transfer>;

    fn deref(&self) -> &Arc<Transfer> {
        &self.transfer
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if !self.is_finished {
            self.transfer.void(&Error::Internal("a part of the request was abandoned".into()));
        }
        if self.transfer.open_parts.fetch_sub(1, AcqRel) == 1 {
            self.transfer.settle();
        }
    }
}
