//! What the server has been asked and has sent.
//!
//! Everything is counted before the client can see its effect, so a test that has its answer reads
//! final figures.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use crate::Request;

#[derive(Default)]
pub(crate) struct Log {
    requests: Mutex<Vec<Request>>,
    bytes_sent: AtomicU64,
    at_once: AtomicUsize,
    most_at_once: AtomicUsize,
}

/// Counts a request as being answered, until it is dropped.
pub(crate) struct Answering<'a>(&'a Log);

impl Log {
    /// Gives the request its number, and records it.
    pub(crate) fn arrive(&self, request: &mut Request) -> Answering<'_> {
        let mut requests = self.requests.lock();
        request.number = requests.len();
        requests.push(request.clone());
        let at_once = self.at_once.fetch_add(1, SeqCst) + 1;
        self.most_at_once.fetch_max(at_once, SeqCst);
        Answering(self)
    }

    pub(crate) fn count_sent(&self, bytes: u64) {
        self.bytes_sent.fetch_add(bytes, SeqCst);
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(SeqCst)
    }

    pub(crate) fn most_at_once(&self) -> usize {
        self.most_at_once.load(SeqCst)
    }

    pub(crate) fn clear(&self) {
        self.requests.lock().clear();
        self.bytes_sent.store(0, SeqCst);
        self.most_at_once.store(0, SeqCst);
    }
}

impl Drop for Answering<'_> {
    fn drop(&mut self) {
        self.0.at_once.fetch_sub(1, SeqCst);
    }
}
