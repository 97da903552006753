//! A stream's unreported failures, and the writes that they stop.
//!
//! A failed read leaves its buffer half filled. So a write fails if it is queued behind such a
//! read, on the same stream or through events, before that failure has been reported. Only the
//! order of enqueueing decides: a write takes its [`Upstream`] when it is queued.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::Unreported;
use crate::base::error::Error;

#[derive(Clone, Debug)]
struct FailedRead {
    serial: u64,
    error: Error,
}

/// The time from one report to the next.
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
struct Reads {
    period: Mutex<Arc<Period>>,
    unfinished: Mutex<BTreeSet<u64>>,
}

/// A dependence on a stream's reads, up to a serial.
#[derive(Clone, Debug)]
pub(crate) struct Watch {
    reads: Arc<Reads>,
    up_to: u64,
}

impl Watch {
    fn has_ended(&self) -> bool {
        self.reads.unfinished.lock().first().is_none_or(|first| *first > self.up_to)
    }

    fn failure(&self) -> Option<Error> {
        self.reads.period.lock().failure_since(self.up_to)
    }

    fn matters(&self) -> bool {
        !self.has_ended() || self.failure().is_some()
    }
}

/// One stream's reads up to a serial, whose failures count from a period on.
#[derive(Debug)]
struct ReadsAhead {
    since: Arc<Period>,
    up_to: u64,
}

/// The reads that one write is queued behind.
#[derive(Debug, Default)]
pub(crate) struct Upstream(Vec<ReadsAhead>);

impl Upstream {
    /// Ask at the write's turn, when all of those reads have ended.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.0.iter().find_map(|reads| reads.since.failure_since(reads.up_to))
    }
}

#[derive(Debug, Default)]
struct State {
    last_queued_read: u64,
    /// Other streams' reads that this one has waited for.
    imported: Vec<Watch>,
    unreported: Option<Error>,
}

/// One stream's failures.
#[derive(Debug)]
pub(crate) struct Faults {
    reads: Arc<Reads>,
    state: Mutex<State>,
    /// The device's list, which keeps a failure after its stream has been dropped.
    device: Weak<Unreported>,
}

impl Faults {
    pub(super) fn new(device: &Arc<Unreported>) -> Arc<Self> {
        let device = Arc::downgrade(device);
        Arc::new(Self { reads: Arc::default(), state: Mutex::default(), device })
    }

    pub(crate) fn read_queued(&self, serial: u64) {
        self.reads.unfinished.lock().insert(serial);
        self.state.lock().last_queued_read = serial;
    }

    /// Notes the end of a read, before the stream may pass it.
    pub(crate) fn read_ended(self: &Arc<Self>, serial: u64, error: Option<&Error>) {
        if let Some(error) = error {
            // A report in between would clear one of the two and not the other.
            let mut state = self.state.lock();
            state.unreported.get_or_insert_with(|| error.clone());
            let period = self.reads.period.lock();
            let mut failure = period.failure.lock();
            if failure.as_ref().is_none_or(|lowest| serial < lowest.serial) {
                *failure = Some(FailedRead { serial, error: error.clone() });
            }
        }
        self.reads.unfinished.lock().remove(&serial);
        if error.is_some() {
            self.tell_device();
        }
    }

    /// Notes a failure that spoils no buffer.
    pub(crate) fn write_failed(self: &Arc<Self>, error: &Error) {
        self.state.lock().unreported.get_or_insert_with(|| error.clone());
        self.tell_device();
    }

    fn tell_device(self: &Arc<Self>) {
        if let Some(device) = self.device.upgrade() {
            device.add_stream(self);
        }
    }

    /// What work queued now depends on: what an event recorded now passes on.
    pub(crate) fn export(&self) -> Vec<Watch> {
        let state = self.state.lock();
        let own = Watch { reads: Arc::clone(&self.reads), up_to: state.last_queued_read };
        state.imported.iter().chain([&own]).filter(|watch| watch.matters()).cloned().collect()
    }

    pub(crate) fn import(&self, watches: &[Watch]) {
        let imported = &mut self.state.lock().imported;
        imported.retain(Watch::matters);
        for watch in watches.iter().filter(|watch| !Arc::ptr_eq(&watch.reads, &self.reads)) {
            match imported.iter_mut().find(|known| Arc::ptr_eq(&known.reads, &watch.reads)) {
                Some(known) => known.up_to = known.up_to.max(watch.up_to),
                None => imported.push(watch.clone()),
            }
        }
    }

    pub(crate) fn upstream(&self) -> Upstream {
        let current = |watch: Watch| ReadsAhead {
            since: Arc::clone(&watch.reads.period.lock()),
            up_to: watch.up_to,
        };
        Upstream(self.export().into_iter().map(current).collect())
    }

    pub(crate) fn has_unreported(&self) -> bool {
        self.state.lock().unreported.is_some()
    }

    /// Takes the first unreported failure. Writes queued from now on are free of every failure
    /// that is known by now.
    pub(crate) fn report(&self) -> Option<Error> {
        let mut state = self.state.lock();
        let mut period = self.reads.period.lock();
        if period.failure.lock().is_some() {
            *period = Arc::clone(period.next.get_or_init(Arc::default));
        }
        drop(period);
        let mut first = state.unreported.take();
        state.imported.retain(|watch| {
            let ended = watch.has_ended();
            if ended && first.is_none() {
                first = watch.failure();
            }
            !ended
        });
        first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BAD: Option<&Error> = Some(&Error::Cancelled);

    fn faults() -> Arc<Faults> {
        Faults::new(&Arc::default())
    }

    #[test]
    fn only_writes_queued_between_a_failed_read_and_its_report_fail() {
        let stream = faults();
        let before = stream.upstream();
        stream.read_queued(1);
        let behind = stream.upstream();
        stream.read_ended(1, BAD);
        assert!(stream.report().is_some());
        assert!(before.failure().is_none());
        assert!(behind.failure().is_some());
        assert!(stream.upstream().failure().is_none());
        assert!(stream.report().is_none());
    }

    #[test]
    fn a_report_does_not_excuse_a_read_that_fails_later() {
        let stream = faults();
        stream.read_queued(1);
        stream.read_queued(2);
        stream.read_ended(1, BAD);
        assert!(stream.report().is_some());
        let write = stream.upstream();
        stream.read_ended(2, BAD);
        assert!(write.failure().is_some());
    }

    #[test]
    fn a_read_that_is_refused_at_once_hides_no_earlier_one() {
        let stream = faults();
        stream.read_queued(1);
        let between = stream.upstream();
        stream.read_queued(2);
        stream.read_ended(2, BAD);
        assert!(stream.report().is_some());
        let after = stream.upstream();
        stream.read_ended(1, BAD);
        assert!(between.failure().is_some() && after.failure().is_some());
    }

    #[test]
    fn events_carry_failures_through_several_streams_but_not_later_ones() {
        let [a, b, c, early] = [(); 4].map(|()| faults());
        a.read_queued(1);
        early.import(&a.export());
        a.read_queued(2);
        b.import(&a.export());
        c.import(&b.export());
        a.read_ended(1, None);
        a.read_ended(2, BAD);
        assert!(early.upstream().failure().is_none());
        assert!(c.upstream().failure().is_some());
        assert!(c.report().is_some());
        assert!(c.upstream().failure().is_none());
        assert!(a.upstream().failure().is_some(), "a's own user has not been told");
    }
}
