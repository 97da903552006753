//! How far each entry of a request has come. Pieces end in any order, so an entry's count is the
//! lowest position at which any of them stopped.

use std::collections::BTreeMap;
use std::sync::OnceLock;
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

type Counts = SmallVec<[usize; 1]>;

#[derive(Debug, Default)]
pub(super) struct Tally {
    /// One for each entry, from the first time that any is cut short.
    limits: OnceLock<SmallVec<[AtomicUsize; 1]>>,
    /// Each entry's length, if that has been listed ahead of the outcome.
    prepared: Mutex<Option<Counts>>,
    /// For each entry that failed, the failure at the lowest position.
    failures: Mutex<BTreeMap<usize, Failure>>,
}

impl Tally {
    #[inline]
    pub(super) fn new(request: &Request) -> Self {
        let tally = Self::default();
        for (entry, cause) in &request.rejections {
            tally.fail(request, *entry, 0, cause);
        }
        tally
    }

    /// Whether every byte of every entry still counts.
    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.limits.get().is_none()
    }

    /// The position from which an entry's bytes no longer count.
    #[inline]
    pub(super) fn limit(&self, request: &Request, entry: usize) -> usize {
        match self.limits.get() {
            Some(limits) => limits[entry].load(Acquire),
            None => request.entries[entry].len,
        }
    }

    /// Ends an entry early, with success.
    pub(super) fn end(&self, request: &Request, entry: usize, position: usize) {
        let whole = || request.entries.iter().map(|entry| entry.len.into()).collect();
        self.limits.get_or_init(whole)[entry].fetch_min(position, AcqRel);
    }

    pub(super) fn fail(&self, request: &Request, entry: usize, position: usize, cause: &Error) {
        self.end(request, entry, position);
        let mut failures = self.failures.lock();
        if failures.get(&entry).is_none_or(|earlier| position < earlier.position) {
            failures.insert(entry, Failure { position, cause: cause.clone() });
        }
    }

    /// Shows `visit` each entry that has failed, in order, with its cause.
    pub(super) fn each_failure(&self, mut visit: impl FnMut(usize, &Error)) {
        self.failures.lock().iter().for_each(|(entry, failure)| visit(*entry, &failure.cause));
    }

    /// Lists the counts that the outcome has if no entry is cut short.
    pub(super) fn prepare_outcome(&self, request: &Request) {
        *self.prepared.lock() = self.is_whole().then(|| lengths(request));
    }

    #[inline]
    pub(super) fn outcome(&self, request: &Request) -> Outcome {
        // An entry is cut short before its failure is listed, so a whole tally has no failures.
        let Some(limits) = self.limits.get() else {
            let counts = self.prepared.lock().take().unwrap_or_else(|| lengths(request));
            return Outcome { counts, errors: BTreeMap::new() };
        };
        let counts = limits.iter().map(|limit| limit.load(Acquire)).collect();
        let mut outcome = Outcome { counts, errors: BTreeMap::new() };
        for (&entry, Failure { cause, .. }) in self.failures.lock().iter() {
            outcome
                .errors
                .insert(entry, request.failure(entry, outcome.counts[entry], cause.clone()));
        }
        outcome
    }
}

#[inline]
fn lengths(request: &Request) -> Counts {
    let mut lengths = Counts::with_capacity(request.entries.len());
    request.entries.iter().for_each(|entry| lengths.push(entry.len));
    lengths
}
