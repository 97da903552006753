//! The pinned rings of stream-ordered jobs, and which job gets which.
//!
//! Jobs on one stream can share a ring, since the stream orders them. A ring passes to another
//! stream when it is idle, or by an event once its last job has reached its turn. Passing it any
//! sooner would make one stream wait for another's kernels.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::lane::Lane;
use crate::base::error::Result;
use crate::device::EventKind;
use crate::device::gpu::{EventHandle, Staging};
use crate::engine::Engine;
use crate::engine::submit::MIN_PIECE;

const CLASSES: usize = 4;

/// A ring has at least this many slots, so that the disk can run ahead of the link.
const SLOTS: usize = 4;

/// A chunk is three entries, and about 1,020 fit in a hardware queue before enqueueing blocks.
const CHUNKS_THAT_FIT: usize = 300;

/// How a job divides a ring of `ring` bytes: the size of a slot.
pub(super) fn slot_size(ring: usize, bytes: usize) -> usize {
    if 2 * bytes <= ring.min(MIN_PIECE) {
        return ring.min(MIN_PIECE);
    }
    (bytes / 8).next_power_of_two().max(MIN_PIECE).min(ring / SLOTS)
}

#[derive(Debug)]
pub(super) struct Ring {
    pub(super) staging: Staging,
    /// Follows the last job's entries. Only the largest rings are worth the extra entry.
    pub(super) event: Option<EventHandle>,
}

#[derive(Debug)]
struct Tenancy {
    ring: Arc<Ring>,
    class: usize,
    /// Unfinished jobs that use the ring.
    jobs: usize,
    /// The lane of the last of them.
    lane: Option<Arc<Lane>>,
    /// That lane's value at that job's arrival, once the event follows the job.
    passes_at: Option<u64>,
}

#[derive(Debug, Default)]
struct State {
    rings: Vec<Tenancy>,
    /// Rings made, or being made, in each class.
    made: [usize; CLASSES],
}

#[derive(Debug, Default)]
pub(super) struct Rings {
    state: Mutex<State>,
    freed: Condvar,
}

/// A job's right to a ring. [`Rings::end`] ends it.
#[derive(Debug)]
pub(super) struct Lease {
    pub(super) ring: Arc<Ring>,
    index: usize,
    /// The job must first wait for the ring's event.
    pub(super) handed_over: bool,
}

#[derive(Clone, Copy)]
enum Choice {
    /// One of this class that is the lane's own, idle, or new.
    Private(usize),
    HandedOver,
}

impl State {
    fn lease(&mut self, index: usize, lane: &Arc<Lane>, handed_over: bool) -> Lease {
        let tenancy = &mut self.rings[index];
        (tenancy.lane, tenancy.passes_at) = (Some(Arc::clone(lane)), None);
        tenancy.jobs += 1;
        Lease { ring: Arc::clone(&tenancy.ring), index, handed_over }
    }

    fn find(&self, choice: Choice, lane: &Arc<Lane>) -> Option<usize> {
        let position = |test: &dyn Fn(&Tenancy) -> bool| self.rings.iter().position(test);
        match choice {
            Choice::Private(class) => position(&|it| {
                it.class == class && it.lane.as_ref().is_some_and(|own| Arc::ptr_eq(own, lane))
            })
            .or_else(|| position(&|it| it.class == class && it.jobs == 0)),
            Choice::HandedOver => (0..self.rings.len())
                .filter(|index| {
                    let it = &self.rings[*index];
                    it.lane
                        .as_ref()
                        .zip(it.passes_at)
                        .is_some_and(|(owner, arrival)| owner.reached() >= arrival)
                })
                .min_by_key(|index| self.rings[*index].jobs),
        }
    }
}

/// The choices for a job of `bytes` bytes, the best first.
fn choices(engine: &Engine, bytes: usize) -> Vec<Choice> {
    let size = |class: usize| engine.budget.rings[class].size;
    let wanted = (0..CLASSES).find(|class| size(*class) >= 2 * bytes).unwrap_or(CLASSES - 1);
    let (roomy, tight): (Vec<_>, Vec<_>) = (0..=wanted)
        .rev()
        .partition(|class| *class == wanted || bytes / (size(*class) / SLOTS) <= CHUNKS_THAT_FIT);
    let private = |classes: Vec<usize>| classes.into_iter().map(Choice::Private);
    private(roomy)
        .chain((wanted + 1..CLASSES).map(Choice::Private))
        .chain([Choice::HandedOver])
        .chain(private(tight))
        .collect()
}

impl Rings {
    /// Finds a ring, and waits for one if every ring belongs to a stream that is held up.
    pub(super) fn lease(&self, engine: &Engine, lane: &Arc<Lane>, bytes: usize) -> Result<Lease> {
        let (mut state, mut failure) = (self.state.lock(), None);
        let choices = choices(engine, bytes);
        loop {
            for &choice in &choices {
                if let Some(index) = state.find(choice, lane) {
                    return Ok(state.lease(index, lane, matches!(choice, Choice::HandedOver)));
                }
                let Choice::Private(class) = choice else { continue };
                if state.made[class] == engine.budget.rings[class].count {
                    continue;
                }
                state.made[class] += 1;
                // The watcher needs this lock, so it is never held across a driver call.
                match parking_lot::MutexGuard::unlocked(&mut state, || make(engine, class)) {
                    Ok(ring) => {
                        state.rings.push(Tenancy {
                            ring,
                            class,
                            jobs: 0,
                            lane: None,
                            passes_at: None,
                        });
                        let index = state.rings.len() - 1;
                        return Ok(state.lease(index, lane, false));
                    }
                    Err(cause) => {
                        state.made[class] -= 1;
                        failure = Some(cause);
                    }
                }
            }
            if let Some(cause) = failure.take().filter(|_| state.rings.is_empty()) {
                return Err(cause);
            }
            // Nothing announces that a job has reached its turn, hence the timeout.
            self.freed.wait_for(&mut state, Duration::from_millis(1));
        }
    }

    /// Notes that the ring's event now follows the job that arrives at `arrival`.
    pub(super) fn offer(&self, lease: &Lease, lane: &Arc<Lane>, arrival: u64) {
        let tenancy = &mut self.state.lock().rings[lease.index];
        if tenancy.lane.as_ref().is_some_and(|owner| Arc::ptr_eq(owner, lane)) {
            tenancy.passes_at = Some(arrival);
        }
    }

    /// Keeps a ring from every stream until it is idle. A job whose entries were not all
    /// queued leaves no stream that is behind all of the ring's work.
    pub(super) fn quarantine(&self, lease: &Lease) {
        let tenancy = &mut self.state.lock().rings[lease.index];
        (tenancy.lane, tenancy.passes_at) = (None, None);
    }

    pub(super) fn end(&self, lease: &Lease) {
        let tenancy = &mut self.state.lock().rings[lease.index];
        tenancy.jobs -= 1;
        if tenancy.jobs == 0 {
            (tenancy.lane, tenancy.passes_at) = (None, None);
            self.freed.notify_one();
        }
    }
}

fn make(engine: &Engine, class: usize) -> Result<Arc<Ring>> {
    let size = engine.budget.rings[class].size;
    let event = (class == CLASSES - 1)
        .then(|| EventHandle::create(&engine.gpu, EventKind::default()))
        .transpose()?;
    let staging = Staging::pinned(&engine.gpu, size, engine.workers.size())?;
    engine.budget.spend(size);
    Ok(Arc::new(Ring { staging, event }))
}
