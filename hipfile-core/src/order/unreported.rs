//! A device's failures that nobody has been told of. `synchronize` reports them one at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Completion, Faults};
use crate::base::error::Error;

/// How many dropped streams' failures are kept.
const MAX_ORPHANS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Unreported {
    /// The streams that may hold such a failure, oldest first.
    streams: Mutex<VecDeque<Arc<Faults>>>,
    detached: Mutex<Detached>,
}

/// Background requests whose completions were dropped unread.
#[derive(Debug, Default)]
struct Detached {
    unfinished: Vec<Arc<Completion>>,
    first_failure: Option<Error>,
}

impl Detached {
    /// Forgets the requests that have ended, and keeps the first failure among them.
    fn sweep(&mut self) {
        self.unfinished.retain(|completion| {
            let Some(outcome) = completion.outcome() else { return true };
            if self.first_failure.is_none() {
                let is_unwanted = |error: &&Error| !matches!(error.root_cause(), Error::Cancelled);
                self.first_failure = outcome.errors.values().find(is_unwanted).cloned();
            }
            false
        });
    }
}

impl Unreported {
    /// Notes that a stream has just taken a failure.
    pub(super) fn add_stream(&self, faults: &Arc<Faults>) {
        let mut streams = self.streams.lock();
        streams.retain(|known| known.has_unreported());
        if !streams.iter().any(|known| Arc::ptr_eq(known, faults)) {
            streams.push_back(Arc::clone(faults));
        }
        let is_orphan = |known: &Arc<Faults>| Arc::strong_count(known) == 1;
        if streams.len() > MAX_ORPHANS
            && let Some(newest) = streams.iter().rposition(is_orphan)
        {
            streams.remove(newest);
        }
    }

    /// Notes a background request whose caller will not look at its outcome.
    pub(crate) fn add_detached(&self, completion: Arc<Completion>) {
        let mut detached = self.detached.lock();
        if detached.unfinished.len() == detached.unfinished.capacity() {
            detached.sweep();
            // Doubling the room keeps the sweeps' cost in proportion to the requests.
            let left = detached.unfinished.len();
            detached.unfinished.reserve(left);
        }
        detached.unfinished.push(completion);
    }

    /// Takes one failure, and leaves any others for later calls.
    pub(crate) fn report(&self) -> Option<Error> {
        let mut streams = self.streams.lock();
        while let Some(faults) = streams.pop_front() {
            if faults.has_unreported()
                && let Some(failure) = faults.report()
            {
                return Some(failure);
            }
        }
        let mut detached = self.detached.lock();
        detached.sweep();
        detached.first_failure.take()
    }
}
