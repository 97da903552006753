//! How far each entry of a request has come. Pieces end in any order, so an entry's count is the
//! lowest position at which any of them stopped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use parking_lot::Mutex;

use crate::base::error::Error;
use crate::order::completion::Outcome;
use crate::plan::request::Request;

#[derive(Debug)]
pub(super) struct Tally {
    limits: Vec<AtomicUsize>,
    /// For each entry that failed, the lowest position at which it did, and why.
    failures: Mutex<BTreeMap<usize, (usize, Error)>>,
}

impl Tally {
    pub(super) fn new(request: &Request) -> Self {
        let limits = request.entries.iter().map(|entry| entry.len.into()).collect();
        let tally = Self { limits, failures: Mutex::default() };
        for (entry, cause) in &request.rejections {
            tally.fail(*entry, 0, cause);
        }
        tally
    }

    /// The position from which an entry's bytes no longer count.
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
        if failures.get(&entry).is_none_or(|(earlier, _)| position < *earlier) {
            failures.insert(entry, (position, cause.clone()));
        }
    }

    pub(super) fn outcome(&self, request: &Request) -> Outcome {
        let counts: Vec<_> = self.limits.iter().map(|limit| limit.load(Acquire)).collect();
        let failures = self.failures.lock();
        let describe = |(&entry, (_, cause)): (&usize, &(_, Error))| {
            (entry, request.failure(entry, counts[entry], cause.clone()))
        };
        Outcome { errors: failures.iter().map(describe).collect(), counts }
    }
}
