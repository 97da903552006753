//! What has been learned about one server. All requests to it share that.

use std::time::{Duration, Instant};

use hipfile_core::base::descriptors;
use parking_lot::Mutex;

use crate::concurrency::ConcurrencyLimit;
use crate::latency::Latency;

/// At 90 MB/s each, this many reads fill 25 Gbit/s from the first request on.
const FIRST_READS: usize = 32;

/// A part shows the link's speed only once it has been sent, which on a slow link takes long.
const FIRST_PARTS: usize = 8;

/// Its reads take at most one in this many of the process's descriptors, and so do its parts.
const DESCRIPTOR_SHARE: usize = 4;

/// A metadata request may make the server search.
const MIN_METADATA_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
struct Contact {
    has_answered: bool,
    /// When attempts began to fail, unless one has got anywhere since.
    failing_since: Option<Instant>,
    /// The end of the longest wait that the server has asked for.
    quiet_until: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct Health {
    /// As in `s3://weights`.
    pub(crate) name: String,
    pub(crate) deadline: Duration,
    pub(crate) reads: Mutex<ConcurrencyLimit>,
    pub(crate) parts: Mutex<ConcurrencyLimit>,
    pub(crate) latency: Mutex<Latency>,
    contact: Mutex<Contact>,
}

impl Health {
    pub(crate) fn new(name: String, deadline: Duration) -> Self {
        let connections = descriptors::limit() / DESCRIPTOR_SHARE;
        Self {
            name,
            deadline,
            reads: Mutex::new(ConcurrencyLimit::new(FIRST_READS, connections)),
            parts: Mutex::new(ConcurrencyLimit::new(FIRST_PARTS, connections)),
            latency: Mutex::new(Latency::new()),
            contact: Mutex::default(),
        }
    }

    pub(crate) fn has_answered(&self) -> bool {
        self.contact.lock().has_answered
    }

    /// Notes that an attempt has got somewhere.
    pub(crate) fn note_answer(&self) {
        let mut contact = self.contact.lock();
        contact.has_answered = true;
        contact.failing_since = None;
    }

    pub(crate) fn note_failure(&self) {
        self.contact.lock().failing_since.get_or_insert_with(Instant::now);
    }

    pub(crate) fn failing_since(&self) -> Option<Instant> {
        self.contact.lock().failing_since
    }

    pub(crate) fn note_throttle(&self) {
        self.reads.lock().note_throttle();
        self.parts.lock().note_throttle();
    }

    /// Notes that the server wants no request for this long. That time is not one of failing.
    pub(crate) fn keep_quiet_for(&self, wait: Duration) {
        let mut contact = self.contact.lock();
        contact.quiet_until = contact.quiet_until.max(Some(Instant::now() + wait));
        contact.failing_since = contact.quiet_until;
    }

    /// How much longer the server wants no request.
    pub(crate) fn quiet_time_left(&self) -> Option<Duration> {
        self.contact.lock().quiet_until?.checked_duration_since(Instant::now())
    }

    /// The first timeout of a metadata request: an open, a listing or a deletion.
    pub(crate) fn metadata_timeout(&self) -> Duration {
        self.latency.lock().timeout().max(MIN_METADATA_TIMEOUT).min(self.deadline / 2)
    }
}
