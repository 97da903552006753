//! Puts an ordered job's entries on its stream: the signals, waits and copies of its protocol.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Ordered;
use super::job::OrderedJob;
use super::protocol::{Flow, Step};
use super::rings::Lease;
use crate::base::Direction;
use crate::base::error::Result;
use crate::base::thread::contain;
use crate::device::{EventHandle, EventKind, LiveStream, Way};
use crate::engine::Stream;
use crate::plan::Extent;

impl Ordered {
    /// Gives `job` to the watcher and queues its entries. If that fails, the stream is not left held.
    pub(super) fn enqueue_job(&self, job: &Arc<OrderedJob>, stream: &Stream) -> Result<()> {
        self.watcher.watch(Arc::clone(job));
        let entries = Entries { ordered: self, job, stream: stream.live() };
        let Err(cause) = contain(|| entries.enqueue_all()).flatten() else { return Ok(()) };

        // The entries that did get queued run as a failure's would. Nothing will signal the job's
        // end, so we wait for them here and stand in for the signal.
        job.transfer.void(&cause);
        let _ = stream.drain().or_else(|_| stream.drain());
        if let Some(lease) = entries.lease() {
            let _ = lease.last_tenant().map(EventHandle::wait);
            lease.quarantine();
        }
        job.skip_entries();
        Err(cause)
    }

    /// The disk writes to device memory behind the back of the GPU's caches. Recording a default
    /// event is a system-scope acquire, which empties them.
    fn acquire(&self, stream: LiveStream<'_>) -> Result<()> {
        let event = match self.acquire_event.get() {
            Some(event) => event,
            None => {
                let event = EventHandle::create(&self.common.gpu, EventKind::default())?;
                self.acquire_event.get_or_init(|| event)
            }
        };
        event.record(stream)
    }
}

/// A job that the watcher has been given. That keeps it, and so its words, ring and buffers, until
/// the stream has run its last entry or has been drained.
struct Entries<'a> {
    ordered: &'a Ordered,
    job: &'a OrderedJob,
    stream: LiveStream<'a>,
}

impl Entries<'_> {
    fn lease(&self) -> Option<&Lease> {
        self.job.payload.as_ref()?.ring.as_ref()
    }

    fn enqueue_all(&self) -> Result<()> {
        let protocol = &self.job.handover.protocol;
        if let Some(last_tenant) = self.lease().and_then(Lease::last_tenant) {
            self.enqueue(Step::Signal(protocol.arrival()))?;
            last_tenant.hold(self.stream)?;
        }
        protocol.steps().into_iter().try_for_each(|step| self.enqueue(step))?;
        if let Some(lease) = self.lease() {
            lease.offer_on(self.stream, &self.job.lane, protocol.arrival());
        }
        Ok(())
    }

    fn enqueue(&self, step: Step) -> Result<()> {
        let OrderedJob { lane, turn, handover, .. } = self.job;
        match step {
            // SAFETY: the watcher keeps the job, and so the word.
            Step::Signal(value) => unsafe { self.stream.write_word(lane.reached(), value) },
            Step::Wait(value) => {
                // SAFETY: the watcher keeps the job, and so the word.
                unsafe { self.stream.wait_word(lane.released(), value) }?;
                if self.reads_past_caches() { self.ordered.acquire(self.stream) } else { Ok(()) }
            }
            Step::Copy(chunk) => match handover.protocol.shape.flow {
                Flow::Read => self.copy(Way::ToDevice, chunk, |_| true),
                Flow::Write => self.copy(Way::ToHost, chunk, |_| true),
            },
            Step::Prime(chunk) => self.copy(Way::ToHost, chunk, |extent| turn.is_uncertain(extent)),
        }
    }

    fn reads_past_caches(&self) -> bool {
        let backends = &self.ordered.common.backends;
        self.job.transfer.work.request.direction == Direction::Read
            && self
                .job
                .payload
                .as_ref()
                .is_some_and(|payload| backends.get(payload.backend).reaches_device())
    }

    /// Queues the copies of the extents of a chunk that `include` picks, if the job is staged.
    fn copy(&self, way: Way, chunk: usize, include: impl Fn(&Extent) -> bool) -> Result<()> {
        let (Some(payload), Some(lease)) = (&self.job.payload, self.lease()) else { return Ok(()) };
        let segments = payload.segments(&self.job.transfer.work, chunk, include);
        let copier = &self.ordered.common.copier;
        let ring = lease.ring.block.slab();
        if self.job.turn.is_late() {
            // SAFETY: the watcher keeps the job, and so the words, the ring and the buffer. The
            // words are set before the kernel runs, and lead nowhere outside that buffer.
            unsafe {
                copier.enqueue_movable(
                    self.stream,
                    way,
                    ring,
                    &segments,
                    self.job.lane.placement_view(),
                )
            }
        } else {
            // SAFETY: the watcher keeps the job, and so the ring and the buffers.
            unsafe { copier.enqueue(self.stream, way, ring, &segments) }
        }
    }
}
