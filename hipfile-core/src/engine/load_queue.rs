//! Loads that workers queue for the pump without waking it.
//!
//! Where CPUs are scarce, each wake-up of the pump takes one from a worker. A load is never left here
//! unless the pump is going to look by itself, so none waits for longer than the pump's longest sleep.

use std::{fmt, mem};

use parking_lot::Mutex;

use super::pump::Load;

/// The pump is woken once for this many loads. With more, their slots would outgrow the CPUs' caches.
const LOADS_PER_WAKE: usize = 6;

#[derive(Default)]
struct State {
    loads: Vec<Load>,
    /// Whether the pump will look again soon by itself.
    is_watched: bool,
}

#[derive(Default)]
pub(super) struct LoadQueue(Mutex<State>);

impl LoadQueue {
    /// Leaves a load, and says whether the caller must wake the pump.
    pub(super) fn add(&self, load: Load) -> bool {
        let mut state = self.0.lock();
        state.loads.push(load);
        let was_watched = mem::replace(&mut state.is_watched, true);
        !was_watched || state.loads.len() == LOADS_PER_WAKE
    }

    pub(super) fn take(&self) -> Vec<Load> {
        mem::take(&mut self.0.lock().loads)
    }

    /// Says whether it is empty. If so, the pump may sleep, since the next load will wake it.
    pub(super) fn unwatch_if_empty(&self) -> bool {
        let mut state = self.0.lock();
        state.is_watched = !state.loads.is_empty();
        !state.is_watched
    }
}

impl fmt::Debug for LoadQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadQueue").finish_non_exhaustive()
    }
}
