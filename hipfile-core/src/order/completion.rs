//! The result of a request, set once, and everyone who waits for it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use super::Unreported;
use super::precedence::{Precedence, Waiter};
use crate::base::Priority;
use crate::base::error::{Error, Result};
use crate::base::thread::{Task, contain};
use crate::device::Gpu;

/// How each entry of a request ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// The bytes that arrived, from the start of each entry.
    pub counts: SmallVec<[usize; 1]>,
    /// The entries that failed, by index.
    pub errors: BTreeMap<usize, Error>,
}

impl Outcome {
    /// The failure of the lowest entry that has one.
    pub fn first_error(&self) -> Option<&Error> {
        self.errors.values().next()
    }

    /// The bytes that all entries moved, unless one failed.
    pub fn total(&self) -> Result<usize> {
        self.first_error().map_or_else(|| Ok(self.counts.iter().sum()), |error| Err(error.clone()))
    }
}

#[derive(Default)]
struct Waiters {
    waker: Option<Waker>,
    continuations: Vec<Task>,
    /// The user's values, which are dropped once there is an outcome.
    held: Vec<Box<dyn Send>>,
    /// Who hears of a failure, if the caller will not look.
    device: Option<Arc<Unreported>>,
}

/// Where a request's outcome appears.
pub struct Completion {
    pub(crate) precedence: Precedence,
    outcome: OnceLock<Outcome>,
    waiters: Mutex<Waiters>,
    finished: Condvar,
}

impl Completion {
    /// For a request that is submitted now.
    pub(crate) fn new(priority: Priority, waiter: Waiter) -> Arc<Self> {
        Arc::new(Self {
            precedence: Precedence::new(priority, waiter),
            outcome: OnceLock::new(),
            waiters: Mutex::default(),
            finished: Condvar::new(),
        })
    }

    /// The outcome, if there is one yet.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.get()
    }

    /// Blocks until there is an outcome.
    pub fn wait(&self) -> &Outcome {
        self.outcome.wait()
    }

    /// Blocks until there is an outcome, for at most `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<&Outcome> {
        let Some(deadline) = Instant::now().checked_add(timeout) else { return Some(self.wait()) };
        self.finished.wait_while_until(
            &mut self.waiters.lock(),
            |_| self.outcome().is_none(),
            deadline,
        );
        self.outcome()
    }

    /// The outcome, or else a promise to wake `waker` in place of any earlier one.
    pub fn poll(&self, waker: &Waker) -> Option<&Outcome> {
        // A waker's clone and drop are the user's code, so both run outside the lock.
        let mut waker = Some(waker.clone());
        let mut waiters = self.waiters.lock();
        let outcome = self.outcome();
        if outcome.is_none() {
            mem::swap(&mut waiters.waker, &mut waker);
        }
        drop(waiters);
        outcome
    }

    /// Runs `next` once there is an outcome. It may run on a worker, so it must not block.
    pub fn then(&self, next: impl FnOnce() + Send + 'static) {
        let mut waiters = self.waiters.lock();
        if self.outcome().is_none() {
            return waiters.continuations.push(Box::new(next));
        }
        drop(waiters);
        next();
    }

    /// Keeps `value` until there is an outcome. If there is one already, it is dropped here.
    pub fn hold(&self, value: Box<dyn Send>) {
        let mut waiters = self.waiters.lock();
        if self.outcome().is_none() {
            return waiters.held.push(value);
        }
        drop(waiters);
        drop(value);
    }

    /// Has `device` keep the request's failure, now or when there is one.
    pub(crate) fn report_to(&self, device: Arc<Unreported>) {
        let mut waiters = self.waiters.lock();
        match self.outcome() {
            Some(outcome) => device.add_detached(outcome),
            None => waiters.device = Some(device),
        }
    }

    pub(crate) fn publish(&self, outcome: Outcome, gpu: &Gpu) {
        let mut waiters = self.waiters.lock();
        let Waiters { waker, continuations, held, device } = mem::take(&mut *waiters);
        // A `synchronize` that has seen the outcome must find the failure.
        if let Some(device) = device {
            device.add_detached(&outcome);
        }
        let _ = self.outcome.set(outcome);
        drop(waiters);
        self.finished.notify_all();
        held.into_iter().for_each(|value| gpu.drop_elsewhere(value));
        if let Some(waker) = waker {
            gpu.notify(Box::new(move || waker.wake()));
        }
        continuations.into_iter().for_each(|next| _ = contain(next));
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").field("finished", &self.outcome().is_some()).finish()
    }
}
