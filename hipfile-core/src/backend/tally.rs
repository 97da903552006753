//! How far each entry of a request has come. Pieces end in any order, so an entry's count is the
//! lowest position at which any of them stopped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::base::error::Error;
use crate::order::Outcome;
use crate::plan::Request;

#[derive(Debug)]
struct Failure {
    position: usize,
    cause: Error,
}

#[derive(Debug)]
pub(super) struct Tally {
    limits: SmallVec<[AtomicUsize; 1]>,
    /// For each entry that failed, the failure at the lowest position.
    failures: Mutex<BTreeMap<usize, Failure>>,
}

impl Tally {
    #[inline]
    pub(super) fn new(request: &Request) -> Self {
        let mut limits = SmallVec::with_capacity(request.entries.len());
        request.entries.iter().for_each(|entry| limits.push(entry.len.into()));
        let tally = Self { limits, failures: Mutex::default() };
        for (entry, cause) in &request.rejections {
            tally.fail(*entry, 0, cause);
        }
        tally
    }

    /// The position from which an entry's bytes no longer count.
    #[inline]
    pub(super) fn limit(&self, entry: usize) -> usize {
        self.limits[entry].load(Acquire)
    }

    /// Ends an entry early, with success.
    pub(super) fn end(&self, entry: usize, position: usize) {
        self.limits[entry].fetch_min(position, AcqRel);
    }

    pub(super) fn fail(&self, entry: usize, position: usize, cause: &Error) {
        self.end(entry, position);
        let mut failures = self.failures.lock();
        if failures.get(&entry).is_none_or(|earlier| position < earlier.position) {
            failures.insert(entry, Failure { position, cause: cause.clone() });
        }
    }

    /// Shows `visit` each entry that has failed, in order, with its cause.
    pub(super) fn each_failure(&self, mut visit: impl FnMut(usize, &Error)) {
        self.failures.lock().iter().for_each(|(entry, failure)| visit(*entry, &failure.cause));
    }

    #[inline]
    pub(super) fn outcome(&self, request: &Request) -> Outcome {
        let mut counts = SmallVec::with_capacity(self.limits.len());
        self.limits.iter().for_each(|limit| counts.push(limit.load(Acquire)));
        let mut outcome = Outcome { counts, errors: BTreeMap::new() };
        for (&entry, Failure { cause, .. }) in self.failures.lock().iter() {
            outcome
                .errors
                .insert(entry, request.failure(entry, outcome.counts[entry], cause.clone()));
        }
        outcome
    }
}
