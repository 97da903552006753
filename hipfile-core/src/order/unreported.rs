//! A device's failures that nobody has been told of. `synchronize` reports them one at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Faults, Outcome};
use crate::base::error::Error;

/// How many failures of dropped streams are kept, and how many of detached requests. Further
/// ones are only counted.
pub const MAX_UNREPORTED: usize = 1024;

#[derive(Debug, Default)]
struct State {
    /// The streams that may hold such a failure, oldest first.
    streams: VecDeque<Arc<Faults>>,
    /// The length at which that list is next weeded.
    weed_at: usize,
    /// The failures of background requests whose completions were dropped unread, oldest first.
    detached: VecDeque<Error>,
    /// How many more there have been.
    overflow: u64,
}

impl State {
    /// Forgets the streams that have reported, and the newest of the dropped ones past the limit.
    fn weed(&mut self) {
        let mut orphans = 0;
        self.streams.retain(|faults| {
            let is_kept = faults.stays_listed();
            let is_orphan = is_kept && Arc::strong_count(faults) == 1;
            orphans += usize::from(is_orphan);
            is_kept && !(is_orphan && orphans > MAX_UNREPORTED)
        });
        self.overflow += orphans.saturating_sub(MAX_UNREPORTED) as u64;
        // Doubling keeps the cost of weeding in proportion to the failures.
        self.weed_at = 2 * self.streams.len();
    }
}

#[derive(Debug, Default)]
pub(crate) struct Unreported(Mutex<State>);

impl Unreported {
    /// Lists a stream that has just taken a failure, and is not listed yet.
    pub(super) fn add_stream(&self, faults: &Arc<Faults>) {
        let mut state = self.0.lock();
        if state.streams.len() >= state.weed_at {
            state.weed();
        }
        state.streams.push_back(Arc::clone(faults));
    }

    /// Keeps the failure, if any, of a request whose caller will not look at its outcome.
    pub(crate) fn add_detached(&self, outcome: &Outcome) {
        let is_unwanted = |error: &&Error| !matches!(error.root_cause(), Error::Cancelled);
        let Some(error) = outcome.errors.values().find(is_unwanted) else { return };
        let mut state = self.0.lock();
        if state.detached.len() < MAX_UNREPORTED {
            state.detached.push_back(error.clone());
        } else {
            state.overflow += 1;
        }
    }

    /// Takes one failure, and leaves any others for later calls. The count comes last.
    pub(crate) fn report(&self) -> Option<Error> {
        let mut state = self.0.lock();
        while let Some(faults) = state.streams.pop_front() {
            if let Some(failure) = faults.unlist_and_report() {
                return Some(failure);
            }
        }
        state.detached.pop_front().or_else(|| {
            let count = std::mem::take(&mut state.overflow);
            (count > 0).then_some(Error::MoreFailures { count })
        })
    }
}
