//! Whether a GPU is idle, as far as we can know.
//!
//! A driver releases memory only after waiting for every stream, and other threads cannot queue
//! work meanwhile. So releases are made while the GPU is idle, and work that is about to be queued
//! first lets a release that has begun end.
//!
//! No driver can be asked about all of its streams without ending graph captures. We therefore see
//! only the default stream, our own streams, and those that we have borrowed.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::backoff;

/// A release that takes longer than this is behind a stream that we cannot see, and nobody waits
/// for it any more.
pub(super) const RELEASE_TIMEOUT: Duration = Duration::from_millis(20);

/// A stream that can say whether it has unfinished work.
pub(crate) trait Watched: Send + Sync {
    fn is_busy(&self) -> bool;
}

/// One physical GPU's activity.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    streams: Mutex<Vec<Weak<dyn Watched>>>,
    /// How many [`Busy`] guards have been made.
    begun: AtomicU64,
    /// How many of them have been dropped.
    ended: AtomicU64,
    /// Odd while a release runs. It rises when one begins and when it ends.
    release_count: AtomicU64,
    release_began: Mutex<Option<Instant>>,
}

/// While this lives, no release begins.
#[derive(Debug)]
pub(crate) struct Busy<A: Deref<Target = Activity> = Arc<Activity>>(A);

impl<A: Deref<Target = Activity>> Busy<A> {
    #[inline]
    pub(crate) fn new(activity: A) -> Self {
        activity.begun.fetch_add(1, SeqCst);
        let count = activity.release_count.load(SeqCst);
        if count % 2 == 1 {
            activity.wait_for_release(count);
        }
        Self(activity)
    }
}

impl<A: Deref<Target = Activity>> Drop for Busy<A> {
    #[inline]
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}

impl Activity {
    /// Counts `stream` from now on, for as long as it lives.
    pub(crate) fn watch(&self, stream: Weak<dyn Watched>) {
        let mut streams = self.streams.lock();
        if streams.len() == streams.capacity() {
            streams.retain(|stream| stream.strong_count() > 0);
        }
        streams.push(stream);
    }

    #[cold]
    fn wait_for_release(&self, count: u64) {
        let began = *self.release_began.lock();
        let is_overdue = || began.is_none_or(|began| began.elapsed() > RELEASE_TIMEOUT);
        backoff::poll(|| self.release_count.load(SeqCst) != count || is_overdue());
    }

    /// If the GPU is idle: how many guards there have been.
    pub(super) fn idle_count(&self) -> Option<u64> {
        let ended = self.ended.load(SeqCst);
        if self.begun.load(SeqCst) != ended {
            return None;
        }
        let streams: Vec<Arc<_>> = self.streams.lock().iter().filter_map(Weak::upgrade).collect();
        streams.iter().all(|stream| !stream.is_busy()).then_some(ended)
    }

    /// Runs `release` if the GPU is idle, and says whether it was. Callers take turns.
    pub(super) fn if_idle(&self, release: impl FnOnce()) -> bool {
        let Some(ended) = self.idle_count() else { return false };
        *self.release_began.lock() = Some(Instant::now());
        self.release_count.fetch_add(1, SeqCst);
        // Either we see a guard that was made meanwhile, or its maker sees the odd count.
        let is_idle = self.begun.load(SeqCst) == ended;
        if is_idle {
            release();
        }
        self.release_count.fetch_add(1, SeqCst);
        is_idle
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixed(bool);

    impl Watched for Fixed {
        fn is_busy(&self) -> bool {
            self.0
        }
    }

    #[test]
    fn nothing_is_released_beside_a_guard_or_a_busy_stream() {
        let activity = Activity::default();
        let guard = Busy::new(&activity);
        assert!(!activity.if_idle(|| panic!("a guard is alive")));
        drop(guard);

        let streams = [Arc::new(Fixed(false)), Arc::new(Fixed(true))];
        for stream in &streams {
            activity.watch(Arc::downgrade(stream) as _);
        }
        assert!(!activity.if_idle(|| panic!("a stream is busy")));
        drop(streams);

        let mut has_run = false;
        assert!(activity.if_idle(|| has_run = true) && has_run);
    }

    #[test]
    fn a_release_that_is_stuck_does_not_hold_up_queueing_for_ever() {
        let activity = Activity::default();
        assert!(activity.if_idle(|| drop(Busy::new(&activity))));
    }
}
