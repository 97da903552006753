//! A hardware queue of the host device: one thread that runs entries in order.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::base::error::Result;
use crate::base::thread::{self, Task};

#[derive(Default)]
struct State {
    entries: VecDeque<Task>,
    queued: u64,
    finished: u64,
    running: bool,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    pushed: Condvar,
    advanced: Condvar,
}

/// Its thread starts with the first entry, and ends after the last once this is dropped.
#[derive(Default)]
pub(super) struct Queue(Arc<Shared>);

impl Queue {
    /// Adds an entry, first waiting until fewer than `depth` are unfinished. Returns its ticket.
    pub(super) fn push(&self, depth: u64, entry: Task) -> Result<u64> {
        let mut state = self.0.state.lock();
        if !state.running {
            let shared = Arc::clone(&self.0);
            thread::spawn("stream", move || shared.run())?;
            state.running = true;
        }
        self.0.advanced.wait_while(&mut state, |state| state.queued - state.finished >= depth);
        state.entries.push_back(entry);
        state.queued += 1;
        self.0.pushed.notify_one();
        Ok(state.queued)
    }

    pub(super) fn has_finished(&self, ticket: u64) -> bool {
        self.0.state.lock().finished >= ticket
    }

    pub(super) fn wait_for(&self, ticket: u64) {
        self.0.advanced.wait_while(&mut self.0.state.lock(), |state| state.finished < ticket);
    }

    pub(super) fn last_ticket(&self) -> u64 {
        self.0.state.lock().queued
    }
}

impl Shared {
    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            match state.entries.pop_front() {
                Some(entry) => {
                    parking_lot::MutexGuard::unlocked(&mut state, entry);
                    state.finished += 1;
                    self.advanced.notify_all();
                }
                None if state.closed => return,
                None => self.pushed.wait(&mut state),
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.pushed.notify_one();
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").finish_non_exhaustive()
    }
}
