//! A request's precedence among the others: its age, its priority, and what it waits for.
//!
//! Priority is inherited. Whoever waits for a request raises it to their own priority, and so on
//! down whatever that one waits for.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Completion;
use crate::base::{Priority, next_serial};

/// Who waits for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiter {
    /// Its caller does, or nobody.
    NoStream,
    Stream,
}

/// Workers that have a request's jobs in their queue.
pub(crate) trait Runner: Send + Sync {
    /// Moves the request's jobs up to its present priority.
    fn promote(&self, request: &Precedence);

    /// Takes the request's jobs off the queue, and has them fail the pieces that have not started.
    fn withdraw(&self, request: &Precedence);
}

#[derive(Default)]
struct Links {
    waits_for: Weak<Completion>,
    runners: SmallVec<[Weak<dyn Runner>; 1]>,
}

pub(crate) struct Precedence {
    /// A request only waits for those with lower ones.
    pub(crate) serial: u64,
    pub(crate) waiter: Waiter,
    /// An index of [`Priority::ALL`]. It only changes while `links` is locked.
    rank: AtomicUsize,
    links: Mutex<Links>,
}

impl Precedence {
    pub(super) fn new(priority: Priority, waiter: Waiter) -> Self {
        let rank = AtomicUsize::new(priority as usize);
        Self { serial: next_serial(), waiter, rank, links: Mutex::default() }
    }

    /// Its own priority, or the highest that it has inherited.
    pub(crate) fn priority(&self) -> Priority {
        Priority::ALL[self.rank.load(Relaxed)]
    }

    /// Called before a job of the request is given to `runner`.
    pub(crate) fn add_runner(&self, runner: Weak<dyn Runner>) {
        let mut links = self.links.lock();
        if !links.runners.iter().any(|known| Weak::ptr_eq(known, &runner)) {
            links.runners.push(runner);
        }
    }

    fn runners(&self) -> SmallVec<[Arc<dyn Runner>; 1]> {
        self.links.lock().runners.iter().filter_map(Weak::upgrade).collect()
    }

    /// Notes that the request cannot go on before `earlier` has ended, and lends it its priority.
    pub(crate) fn wait_behind(&self, earlier: &Arc<Completion>) {
        self.links.lock().waits_for = Arc::downgrade(earlier);
        earlier.precedence.raise(self.priority());
    }

    /// Raises the request, and whatever it waits for, to at least `priority`.
    pub(crate) fn raise(&self, priority: Priority) {
        // A chain can be tens of thousands long, so this loops and does not recurse.
        let mut next = self.raise_alone(priority);
        while let Some(earlier) = next {
            next = earlier.precedence.raise_alone(priority);
        }
    }

    /// Raises this request only. If that changed anything, gives the one that it waits for.
    pub(crate) fn raise_alone(&self, priority: Priority) -> Option<Arc<Completion>> {
        let links = self.links.lock();
        if self.priority() >= priority {
            return None;
        }
        self.rank.store(priority as usize, Relaxed);
        let earlier = links.waits_for.upgrade();
        drop(links);
        self.runners().iter().for_each(|runner| runner.promote(self));
        earlier.filter(|earlier| earlier.outcome().is_none())
    }

    /// Takes the request's jobs off every queue. It must have been stopped.
    pub(crate) fn withdraw(&self) {
        self.runners().iter().for_each(|runner| runner.withdraw(self));
    }
}
