//! Counts of requests by priority: how many are unfinished, how many failed, and how long they took.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crate::base::Priority;
use crate::base::error::Error;

/// The last bucket starts at about 18 minutes, and has no end.
const BUCKETS: usize = 32;

/// How long requests took, from their submission to their outcome, in buckets that double.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Histogram([u64; BUCKETS]);

impl Histogram {
    /// How many requests it counts.
    pub fn count(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Each bucket's bound and count, the shortest first. A bucket counts the requests that took
    /// less than its bound, and no less than the bound before. The last bound is `Duration::MAX`.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> + use<> {
        let bounds = (0..BUCKETS - 1).map(|bucket| Duration::from_micros(1 << bucket));
        bounds.chain([Duration::MAX]).zip(self.0)
    }

    /// The lowest bound under which `share` of the requests ended, such as 0.99 of them. It is up to
    /// twice the true figure, and `None` with no requests or a share that is not from 0 to 1.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let needed =
            (0.0..=1.0).contains(&share).then(|| (self.count() as f64 * share).ceil().max(1.0))?;
        let mut seen = 0;
        let mut buckets = self.buckets();
        let found = buckets.find(|(_, count)| {
            seen += count;
            seen as f64 >= needed
        });
        found.map(|(bound, _)| bound)
    }
}

/// The requests of one priority, as their callers gave it. A batch is one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// How many are unfinished now.
    pub depth: u64,
    /// How many have ended with an error other than being cancelled.
    pub errors: u64,
    /// How many have been cancelled.
    pub cancelled: u64,
    /// How long those that have ended took, whatever their outcome.
    pub latency: Histogram,
}

#[derive(Debug, Default)]
pub(crate) struct QueueCounter {
    begun: AtomicU64,
    errors: AtomicU64,
    cancelled: AtomicU64,
    ended: [AtomicU64; BUCKETS],
}

impl QueueCounter {
    /// Counts a request in. The result is for [`end`](Self::end).
    #[inline]
    pub(crate) fn begin(&self) -> Instant {
        self.begun.fetch_add(1, Relaxed);
        Instant::now()
    }

    /// Counts a request out, with its first error.
    #[inline]
    pub(crate) fn end(&self, begun: Instant, error: Option<&Error>) {
        match error.map(Error::root_cause) {
            None => {}
            Some(Error::Cancelled) => _ = self.cancelled.fetch_add(1, Relaxed),
            Some(_) => _ = self.errors.fetch_add(1, Relaxed),
        }
        let micros = begun.elapsed().as_micros() as u64;
        let bucket = (u64::BITS - micros.leading_zeros()) as usize;
        self.ended[bucket.min(BUCKETS - 1)].fetch_add(1, Release);
    }

    pub(super) fn snapshot(&self) -> QueueStats {
        // Reading the ends first means that each one's beginning is seen too.
        let latency = Histogram(self.ended.each_ref().map(|count| count.load(Acquire)));
        QueueStats {
            depth: self.begun.load(Relaxed) - latency.count(),
            errors: self.errors.load(Relaxed),
            cancelled: self.cancelled.load(Relaxed),
            latency,
        }
    }
}

/// One counter for each priority.
pub(super) type QueueCounters = [Arc<QueueCounter>; Priority::ALL.len()];

/// A request that has been counted in, and that ends on another thread.
#[derive(Debug)]
pub(crate) struct Queued {
    counter: Arc<QueueCounter>,
    begun: Instant,
}

impl Queued {
    pub(crate) fn begin(counter: &Arc<QueueCounter>) -> Self {
        Self { begun: counter.begin(), counter: Arc::clone(counter) }
    }

    pub(crate) fn end(self, error: Option<&Error>) {
        self.counter.end(self.begun, error);
    }
}

#[test]
fn a_quantile_is_the_bound_of_the_bucket_that_holds_it() {
    let mut counts = [0; BUCKETS];
    counts[3] = 98;
    counts[10] = 2;
    let micros = |share| Histogram(counts).quantile(share).map(|bound| bound.as_micros());
    assert_eq!([0.0, 0.98, 0.99, 1.0].map(micros), [8, 8, 1024, 1024].map(Some));
    assert_eq!([micros(1.5), micros(f64::NAN)], [None; 2]);
    assert_eq!(Histogram::default().quantile(0.5), None);
}
