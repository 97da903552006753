//! The caller's side of a request that runs without it.

use std::fmt;
use std::sync::{Arc, Weak};

use super::transfer::Transfer;
use super::unordered::Background;
use crate::base::error::Error;
use crate::base::process;
use crate::order::Completion;

/// Lets a caller wait for a request, cancel it, or leave it.
pub struct Handle {
    completion: Arc<Completion>,
    transfer: Weak<Transfer>,
    /// It is `None` for a request on a stream.
    background: Option<Background>,
}

impl Handle {
    pub(super) fn new(transfer: &Arc<Transfer>, background: Option<Background>) -> Self {
        let completion = Arc::clone(&transfer.completion);
        Self { completion, transfer: Arc::downgrade(transfer), background }
    }

    /// Where the outcome appears.
    pub fn completion(&self) -> &Arc<Completion> {
        &self.completion
    }

    /// Fails each piece that has not started.
    pub fn cancel(&self) {
        if process::forked() {
            return;
        }
        let Some(transfer) = self.transfer.upgrade() else { return };
        transfer.work.stop(Error::Cancelled);
        if let Some(background) = &self.background {
            background.hasten();
        }
    }

    /// Leaves a failure for the device's `synchronize` to report. A stream hears of its own.
    pub fn detach(&mut self) {
        if let Some(background) = self.background.take().filter(|_| !process::forked()) {
            background.detach(Arc::clone(&self.completion));
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.completion.fmt(f)
    }
}
