//! This process's saves to one target run one at a time, in the order that they were asked for.
//!
//! Two paths can name one target, and finding that out asks the file system. So a save takes its
//! place first, and says later, from its own thread, what it is for.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parking_lot::{Condvar, Mutex};

/// What tells one target from another.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) path: PathBuf,
    pub(super) rank: Option<usize>,
}

/// The unfinished saves, oldest first, with their targets as far as those are known.
static SAVES: Mutex<BTreeMap<u64, Option<Identity>>> = Mutex::new(BTreeMap::new());
static CHANGED: Condvar = Condvar::new();

/// A save's place in the queue, until it is dropped.
pub(super) struct Ticket(u64);

impl Ticket {
    pub(super) fn take() -> Self {
        let mut saves = SAVES.lock();
        let number = saves.last_key_value().map_or(0, |(last, _)| last + 1);
        saves.insert(number, None);
        Self(number)
    }

    /// Waits until no earlier save can be for `target`.
    pub(super) fn wait(&self, target: Identity) {
        let mut saves = SAVES.lock();
        saves.insert(self.0, Some(target.clone()));
        CHANGED.notify_all();
        CHANGED.wait_while(&mut saves, |saves| {
            saves.range(..self.0).any(|(_, other)| other.as_ref().is_none_or(|it| *it == target))
        });
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        SAVES.lock().remove(&self.0);
        CHANGED.notify_all();
    }
}
