//! Windows on the page cache that a GPU reads for itself.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// The account of one device's loans.
#[derive(Debug, Default)]
pub(crate) struct Loans {
    bytes: AtomicUsize,
}

impl Loans {
    /// The bytes that are lent now.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(SeqCst)
    }
}
