//! The pinned rings of stream-ordered jobs, and which job gets which.
//!
//! Jobs on one stream can share a ring, since the stream orders them. A ring passes to another
//! stream when it is idle, or by an event once its last job has reached its turn. Passing it any
//! sooner would make one stream wait for another's kernels.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Lane;
use crate::base::error::Result;
use crate::base::{Direction, cpus};
use crate::device::{EventHandle, EventKind, Gpu, LiveStream};
use crate::plan::MIN_PIECE;
use crate::pool::{Block, Blocks, Budget, RING_CLASSES};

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

/// How many slots of `slot` bytes a job uses in a ring of `ring` bytes.
pub(super) fn slot_count(ring: usize, slot: usize, direction: Direction) -> usize {
    /// Two CPUs fill a ring of this size as fast as a few slots, and one of 64 MiB a quarter slower.
    const CACHED: usize = 16 << 20;
    // Few CPUs never outrun the link, so one slot is always free while the other is copied.
    let keeps_to_cache = cpus::are_scarce() && direction == Direction::Read;
    let used = if keeps_to_cache { ring.min(CACHED.max(2 * slot)) } else { ring };
    used / slot
}

#[derive(Debug)]
pub(super) struct Ring {
    pub(super) block: Block,
    /// Follows the last job's entries. Only the largest rings are worth the extra entry.
    event: Option<EventHandle>,
}

/// A ring, and who is using it.
#[derive(Debug)]
struct Tenancy {
    ring: Arc<Ring>,
    class: usize,
    /// How many unfinished jobs use the ring.
    jobs: usize,
    /// The stream of the last of them, unless the ring is idle or must become so first.
    tenant: Option<Tenant>,
}

#[derive(Debug)]
struct Tenant {
    lane: Arc<Lane>,
    /// The lane's value at its last job's arrival, once the ring's event follows that job.
    passes_at: Option<u64>,
}

impl Tenancy {
    fn is_held_by(&self, lane: &Arc<Lane>) -> bool {
        self.tenant.as_ref().is_some_and(|tenant| Arc::ptr_eq(&tenant.lane, lane))
    }

    fn can_pass_on(&self) -> bool {
        let Some(Tenant { lane, passes_at: Some(arrival) }) = &self.tenant else { return false };
        lane.words().progress() >= *arrival
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Choice {
    /// One of this class that is the lane's own, idle, or new.
    Private(usize),
    /// One that another stream is finishing with.
    HandedOver,
}

/// The index of a ring that exists and suits `choice`.
fn find(tenancies: &[Tenancy], choice: Choice, lane: &Arc<Lane>) -> Option<usize> {
    let all = tenancies.iter().enumerate();
    let found = match choice {
        Choice::Private(class) => {
            let mut of_class = all.filter(|(_, tenancy)| tenancy.class == class);
            let own = of_class.clone().find(|(_, tenancy)| tenancy.is_held_by(lane));
            own.or_else(|| of_class.find(|(_, tenancy)| tenancy.jobs == 0))
        }
        Choice::HandedOver => {
            all.filter(|(_, tenancy)| tenancy.can_pass_on()).min_by_key(|(_, tenancy)| tenancy.jobs)
        }
    };
    found.map(|(index, _)| index)
}

#[derive(Debug)]
pub(super) struct Rings {
    gpu: Arc<Gpu>,
    /// The smallest is first.
    classes: [Blocks; RING_CLASSES],
    /// How many threads fault a new ring in.
    threads: usize,
    tenancies: Mutex<Vec<Tenancy>>,
    freed: Condvar,
}

impl Rings {
    pub(super) fn new(gpu: &Arc<Gpu>, budget: &Budget, threads: usize) -> Arc<Self> {
        Arc::new(Self {
            gpu: Arc::clone(gpu),
            classes: budget.rings.each_ref().map(|share| Blocks::new(gpu, share)),
            threads,
            tenancies: Mutex::default(),
            freed: Condvar::new(),
        })
    }

    /// The choices for a job of `bytes` bytes, the best first.
    fn choices(&self, bytes: usize) -> Vec<Choice> {
        let size = |class: usize| self.classes[class].size();
        let wanted =
            (0..RING_CLASSES).find(|class| size(*class) >= 2 * bytes).unwrap_or(RING_CLASSES - 1);
        let fits_queue = |class: &usize| bytes / (size(*class) / SLOTS) <= CHUNKS_THAT_FIT;
        let smaller = (0..wanted).rev();

        let mut choices = vec![Choice::Private(wanted)];
        choices.extend(smaller.clone().filter(fits_queue).map(Choice::Private));
        choices.extend((wanted + 1..RING_CLASSES).map(Choice::Private));
        choices.push(Choice::HandedOver);
        choices.extend(smaller.filter(|class| !fits_queue(class)).map(Choice::Private));
        choices
    }

    /// Finds a ring, and waits for one if every ring belongs to a stream that is held up.
    pub(super) fn lease(self: &Arc<Self>, lane: &Arc<Lane>, bytes: usize) -> Result<Lease> {
        let choices = self.choices(bytes);
        let mut tenancies = self.tenancies.lock();
        loop {
            let mut failure = None;
            for &choice in &choices {
                match self.find_or_make(&mut tenancies, choice, lane) {
                    Ok(Some(index)) => {
                        let tenancy = &mut tenancies[index];
                        tenancy.tenant = Some(Tenant { lane: Arc::clone(lane), passes_at: None });
                        tenancy.jobs += 1;
                        return Ok(Lease {
                            ring: Arc::clone(&tenancy.ring),
                            rings: Arc::clone(self),
                            index,
                            choice,
                        });
                    }
                    Ok(None) => {}
                    Err(cause) => failure = Some(cause),
                }
            }
            if let Some(cause) = failure.filter(|_| tenancies.is_empty()) {
                return Err(cause);
            }
            // Nothing announces that a job has reached its turn, hence the timeout.
            self.freed.wait_for(&mut tenancies, Duration::from_millis(1));
        }
    }

    fn find_or_make(
        &self,
        tenancies: &mut MutexGuard<'_, Vec<Tenancy>>,
        choice: Choice,
        lane: &Arc<Lane>,
    ) -> Result<Option<usize>> {
        let found = find(tenancies, choice, lane);
        let (None, Choice::Private(class)) = (found, choice) else { return Ok(found) };
        let Some(block) = self.classes[class].lease()? else { return Ok(None) };
        // The watcher needs this lock, so it is never held across a driver call.
        let ring = MutexGuard::unlocked(tenancies, || self.make(block, class))?;
        tenancies.push(Tenancy { ring, class, jobs: 0, tenant: None });
        Ok(Some(tenancies.len() - 1))
    }

    fn make(&self, block: Block, class: usize) -> Result<Arc<Ring>> {
        let is_largest = class == RING_CLASSES - 1;
        let event =
            is_largest.then(|| EventHandle::create(&self.gpu, EventKind::default())).transpose()?;
        block.slab().pin(self.threads)?;
        Ok(Arc::new(Ring { block, event }))
    }
}

/// A job's right to a ring, which ends when it is dropped.
#[derive(Debug)]
pub(super) struct Lease {
    pub(super) ring: Arc<Ring>,
    rings: Arc<Rings>,
    index: usize,
    choice: Choice,
}

impl Lease {
    /// The event that the job must first wait for, if the ring comes from another stream.
    pub(super) fn last_tenant(&self) -> Option<&EventHandle> {
        self.ring.event.as_ref().filter(|_| self.choice == Choice::HandedOver)
    }

    /// Lets the ring pass to another stream once `lane` has come to `arrival`, behind the entries
    /// that `stream` has now. Without an event, it only passes on once it is idle.
    pub(super) fn offer_on(&self, stream: LiveStream<'_>, lane: &Arc<Lane>, arrival: u64) {
        if self.ring.event.as_ref().is_none_or(|event| event.record(stream).is_err()) {
            return;
        }
        let tenancy = &mut self.rings.tenancies.lock()[self.index];
        if tenancy.is_held_by(lane) {
            tenancy.tenant = Some(Tenant { lane: Arc::clone(lane), passes_at: Some(arrival) });
        }
    }

    /// Keeps the ring from every stream until it is idle. A job whose entries were not all queued
    /// leaves no stream that is behind all of the ring's work.
    pub(super) fn quarantine(&self) {
        self.rings.tenancies.lock()[self.index].tenant = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let tenancy = &mut self.rings.tenancies.lock()[self.index];
        tenancy.jobs -= 1;
        if tenancy.jobs == 0 {
            tenancy.tenant = None;
            self.rings.freed.notify_one();
        }
    }
}
