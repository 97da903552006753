//! Dependences on other streams' reads, as events pass them from stream to stream.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::base::error::Error;

#[derive(Clone, Debug)]
struct FailedRead {
    serial: u64,
    error: Error,
}

/// The time from one of a stream's reports to the next.
#[derive(Debug, Default)]
struct Period {
    /// The read with the lowest serial that failed in it.
    failure: Mutex<Option<FailedRead>>,
    next: OnceLock<Arc<Period>>,
}

impl Period {
    /// The error of a read with a serial up to `last_read` that failed in this period or since.
    fn failure_since(&self, last_read: u64) -> Option<Error> {
        std::iter::successors(Some(self), |period| period.next.get().map(|next| &**next))
            .find_map(|period| {
                period.failure.lock().clone().filter(|read| read.serial <= last_read)
            })
            .map(|read| read.error)
    }
}

/// One stream's reads.
#[derive(Debug, Default)]
pub(super) struct Reads {
    period: Mutex<Arc<Period>>,
    unfinished: Mutex<BTreeSet<u64>>,
}

impl Reads {
    pub(super) fn begin(&self, serial: u64) {
        self.unfinished.lock().insert(serial);
    }

    pub(super) fn end(&self, serial: u64, error: Option<&Error>) {
        if let Some(error) = error {
            let period = self.period.lock();
            let mut failure = period.failure.lock();
            if failure.as_ref().is_none_or(|lowest| serial < lowest.serial) {
                *failure = Some(FailedRead { serial, error: error.clone() });
            }
        }
        self.unfinished.lock().remove(&serial);
    }

    /// The failures so far have been reported, and stop no write that is queued from now on.
    pub(super) fn excuse(&self) {
        let mut period = self.period.lock();
        if period.failure.lock().is_some() {
            *period = Arc::clone(period.next.get_or_init(Arc::default));
        }
    }
}

/// A dependence on one stream's reads, up to a serial.
#[derive(Clone, Debug)]
pub(super) struct OnStream {
    pub(super) reads: Arc<Reads>,
    pub(super) up_to: u64,
    /// If set, failures count from this period on, whatever the stream has reported since.
    since: Option<Arc<Period>>,
}

impl OnStream {
    fn period(&self) -> Arc<Period> {
        self.since.clone().unwrap_or_else(|| Arc::clone(&self.reads.period.lock()))
    }
}

/// Many dependences as one, so that passing them on costs the same however many there are.
#[derive(Debug)]
pub(super) struct Bundle {
    /// Those that may not have ended, the oldest first.
    unended: Vec<Watch>,
    /// The failure of one that has.
    failure: Option<Error>,
}

impl Bundle {
    /// Takes in the dependences that have ended, and says whether that is all of them.
    fn advance(&mut self) -> bool {
        while let Some(ended) = self.unended.pop_if(|watch| watch.has_ended()) {
            self.failure = ended.failure().or(self.failure.take());
        }
        self.unended.is_empty()
    }
}

#[derive(Clone, Debug)]
pub(super) enum Watch {
    Stream(OnStream),
    Bundle(Arc<Mutex<Bundle>>),
}

impl Watch {
    pub(super) fn on(reads: &Arc<Reads>, up_to: u64) -> Self {
        Self::Stream(OnStream { reads: Arc::clone(reads), up_to, since: None })
    }

    /// All of `watches` as one. Their own streams' reports no longer excuse their failures.
    pub(super) fn bundle(watches: &[Self]) -> Self {
        let unended = watches.iter().map(Self::frozen).collect();
        Self::Bundle(Arc::new(Mutex::new(Bundle { unended, failure: None })))
    }

    /// The same dependence, which no later report excuses.
    pub(super) fn frozen(&self) -> Self {
        match self {
            Self::Stream(on) => Self::Stream(OnStream { since: Some(on.period()), ..on.clone() }),
            Self::Bundle(_) => self.clone(),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        match self {
            Self::Stream(on) => {
                on.reads.unfinished.lock().first().is_none_or(|first| *first > on.up_to)
            }
            Self::Bundle(bundle) => bundle.lock().advance(),
        }
    }

    /// A failure among the reads. It is only final once they have ended.
    pub(super) fn failure(&self) -> Option<Error> {
        match self {
            Self::Stream(on) => on.period().failure_since(on.up_to),
            Self::Bundle(bundle) => {
                let mut bundle = bundle.lock();
                bundle.advance();
                bundle.failure.clone()
            }
        }
    }

    pub(super) fn matters(&self) -> bool {
        !self.has_ended() || self.failure().is_some()
    }

    /// Takes `other` in, if it is on the same reads. Says whether it has.
    pub(super) fn absorb(&mut self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stream(own), Self::Stream(other)) if Arc::ptr_eq(&own.reads, &other.reads) => {
                own.up_to = own.up_to.max(other.up_to);
                true
            }
            (Self::Bundle(own), Self::Bundle(other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }
}
