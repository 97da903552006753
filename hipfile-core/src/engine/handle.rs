//! The caller's side of a request that runs without it.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};

use super::transfer::Transfer;
use super::unordered::{Background, Deferred};
use crate::base::error::Error;
use crate::base::{Priority, cancel, process};
use crate::order::{Completion, Outcome};

/// Lets a caller wait for a request, cancel it, or leave it.
pub struct Handle {
    completion: Arc<Completion>,
    transfer: Weak<Transfer>,
    /// It is `None` for a blocking request, and for one on a stream.
    background: Option<Background>,
    /// The call, if the request is one that the caller's own queue makes.
    deferred: Weak<Deferred>,
    /// The requests that this one follows and stands for.
    earlier: Vec<Handle>,
}

impl Handle {
    pub(super) fn new(transfer: &Arc<Transfer>, background: Option<Background>) -> Self {
        let completion = Arc::clone(&transfer.completion);
        let transfer = Arc::downgrade(transfer);
        Self { completion, transfer, background, deferred: Weak::new(), earlier: Vec::new() }
    }

    /// For something that moves no bytes.
    pub(super) fn of_task(completion: Arc<Completion>, background: Option<Background>) -> Self {
        Self {
            completion,
            transfer: Weak::new(),
            background,
            deferred: Weak::new(),
            earlier: Vec::new(),
        }
    }

    /// Has [`cancel`](Self::cancel) reach `deferred` too.
    pub(super) fn cancelling(self, deferred: &Arc<Deferred>) -> Self {
        Self { deferred: Arc::downgrade(deferred), ..self }
    }

    /// Has [`cancel`](Self::cancel) reach `earlier` too, which end before this does.
    pub(super) fn after(self, earlier: Vec<Self>) -> Self {
        Self { earlier, ..self }
    }

    /// Where the outcome appears.
    pub fn completion(&self) -> &Arc<Completion> {
        &self.completion
    }

    /// Fails each piece that has not started, whatever its priority.
    pub fn cancel(&self) {
        if process::forked() || self.completion.outcome().is_some() {
            return;
        }
        self.earlier.iter().for_each(|earlier| earlier.cancel());
        if let Some(deferred) = self.deferred.upgrade() {
            deferred.cancel();
        }
        if let Some(transfer) = self.transfer.upgrade() {
            transfer.work.stop(Error::Cancelled);
        }
        let precedence = &self.completion.precedence;
        match &self.background {
            Some(background) => {
                background.fail_if_waiting();
                precedence.withdraw();
            }
            // A stream, or the caller, waits for each piece. They do nothing now, so they can go first.
            None => _ = precedence.raise_alone(Priority::High),
        }
    }

    /// Cancels the request, and waits until none of its bytes can move.
    pub fn abandon(self) {
        self.cancel();
        self.completion.wait();
    }

    /// Waits for the outcome, and cancels the request with [this thread's work](cancel).
    pub fn wait(self) -> Outcome {
        self.wait_unless(|| cancel::check().is_err())
    }

    /// Waits for the outcome, and cancels the request if `is_interrupted` says so or panics.
    pub(super) fn wait_unless(self, mut is_interrupted: impl FnMut() -> bool) -> Outcome {
        let mut answer = Ok(false);
        while matches!(answer, Ok(false)) {
            if let Some(outcome) = self.completion.wait_timeout(cancel::PERIOD) {
                return outcome.clone();
            }
            answer = panic::catch_unwind(AssertUnwindSafe(&mut is_interrupted));
        }
        self.cancel();
        // A blocking request has no claims, so nothing else would keep its caller from its buffers.
        let outcome = self.completion.wait().clone();
        answer.map_or_else(|panic| panic::resume_unwind(panic), |_| outcome)
    }

    /// Leaves a failure for the device's `synchronize` to report. A stream hears of its own.
    pub fn detach(&mut self) {
        if let Some(background) = self.background.take().filter(|_| !process::forked()) {
            background.detach(&self.completion);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.completion.fmt(f)
    }
}
