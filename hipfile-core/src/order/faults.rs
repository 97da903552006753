//! A stream's unreported failures, and the writes that they stop.
//!
//! A failed read leaves its buffer half filled. So a write fails if it is queued behind such a
//! read, on the same stream or through events, before that failure has been reported. Only the
//! order of enqueueing decides: a write takes its [`Upstream`] when it is queued.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Unreported;
use super::watch::{Reads, Watch};
use crate::base::error::Error;

/// A stream keeps its dependences on this many other streams apart. More are bundled, or a chain
/// of streams would cost time in the square of its length.
const MAX_WATCHES: usize = 16;

/// The reads that one write is queued behind.
#[derive(Debug, Default)]
pub(crate) struct Upstream(Vec<Watch>);

impl Upstream {
    pub(super) fn of(watches: &[Watch]) -> Self {
        Self(watches.iter().map(Watch::frozen).collect())
    }

    /// Ask at the write's turn, when all of those reads have ended.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.0.iter().find_map(Watch::failure)
    }
}

#[derive(Debug, Default)]
struct State {
    last_queued_read: u64,
    /// Other streams' reads that this one has waited for.
    imported: Vec<Watch>,
    unreported: Option<Error>,
    /// Whether the device's list has this stream.
    is_listed: bool,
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
        self.reads.begin(serial);
        self.state.lock().last_queued_read = serial;
    }

    /// Notes the end of a read, before the stream may pass it.
    pub(crate) fn read_ended(self: &Arc<Self>, serial: u64, error: Option<&Error>) {
        match error {
            None => self.reads.end(serial, None),
            Some(error) => self.note_failure(error, || self.reads.end(serial, Some(error))),
        }
    }

    /// Notes a failure that spoils no buffer.
    pub(crate) fn write_failed(self: &Arc<Self>, error: &Error) {
        self.note_failure(error, || {});
    }

    /// Keeps `error` for a report. No report comes between that and `also`.
    fn note_failure(self: &Arc<Self>, error: &Error, also: impl FnOnce()) {
        let mut state = self.state.lock();
        state.unreported.get_or_insert_with(|| error.clone());
        also();
        let was_listed = std::mem::replace(&mut state.is_listed, true);
        drop(state);
        if !was_listed && let Some(device) = self.device.upgrade() {
            device.add_stream(self);
        }
    }

    /// What work queued now depends on: what an event recorded now passes on.
    pub(super) fn export(&self) -> Vec<Watch> {
        let state = self.state.lock();
        let own = Watch::on(&self.reads, state.last_queued_read);
        state.imported.iter().chain([&own]).filter(|watch| watch.matters()).cloned().collect()
    }

    pub(super) fn import(&self, watches: &[Watch]) {
        let imported = &mut self.state.lock().imported;
        imported.retain(Watch::matters);
        for watch in watches {
            let is_own = matches!(watch, Watch::Stream(on) if Arc::ptr_eq(&on.reads, &self.reads));
            if !is_own && !imported.iter_mut().any(|known| known.absorb(watch)) {
                imported.push(watch.clone());
            }
        }
        if imported.len() > MAX_WATCHES {
            *imported = vec![Watch::bundle(imported)];
        }
    }

    pub(crate) fn upstream(&self) -> Upstream {
        Upstream::of(&self.export())
    }

    /// For the device's list: whether to keep this stream. If not, it counts as taken off.
    pub(super) fn stays_listed(&self) -> bool {
        let mut state = self.state.lock();
        state.is_listed = state.unreported.is_some();
        state.is_listed
    }

    /// For the device's list, which has taken this stream off: its own unreported failure, if any.
    pub(super) fn unlist_and_report(&self) -> Option<Error> {
        let mut state = self.state.lock();
        state.is_listed = false;
        state.unreported.as_ref()?;
        self.report_locked(&mut state)
    }

    /// Takes the first unreported failure. Writes queued from now on are free of every failure
    /// that is known by now.
    pub(crate) fn report(&self) -> Option<Error> {
        self.report_locked(&mut self.state.lock())
    }

    fn report_locked(&self, state: &mut State) -> Option<Error> {
        self.reads.excuse();
        let ended: Vec<_> = state.imported.extract_if(.., |watch| watch.has_ended()).collect();
        state.unreported.take().or_else(|| ended.iter().find_map(Watch::failure))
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

    #[test]
    fn a_long_chain_of_streams_passes_on_a_short_list_and_its_first_failure() {
        let chain: Vec<_> = (0..1000).map(|_| faults()).collect();
        for (serial, [before, stream]) in (2..).zip(chain.array_windows()) {
            before.read_queued(serial);
            stream.import(&before.export());
            assert!(stream.export().len() <= MAX_WATCHES);
        }
        let last = &chain[999];
        let write = last.upstream();
        for (serial, stream) in (2..).zip(&chain) {
            stream.read_ended(serial, BAD.filter(|_| serial == 2));
        }
        assert!(write.failure().is_some());
        assert!(last.report().is_some());
        assert!(last.upstream().failure().is_none());
    }
}
