//! One backend's part of a stream-ordered request, as the workers see it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use super::dealer::Dealer;
use super::lane::Lane;
use super::protocol::{Flow, Progress, Protocol};
use super::rings::{Lease, slot_size};
use crate::base::error::Direction;
use crate::engine::copier::Segments;
use crate::engine::piece::{self, Host};
use crate::engine::scheduler::{Job, Offer};
use crate::engine::submit::MAX_EXTENTS;
use crate::engine::transfer::Transfer;
use crate::engine::unstaged;
use crate::plan::pieces::{Cut, Extent, Plan, Span};
use crate::plan::score::Backend;

pub(super) struct OrderedJob {
    pub(super) transfer: Arc<Transfer>,
    pub(super) lane: Arc<Lane>,
    pub(super) backend: Backend,
    pub(super) protocol: Protocol,
    /// The ring, for the staged backend.
    pub(super) lease: Option<Lease>,
    plan: Plan,
    piece_bytes: usize,
    per_chunk: usize,
    dealer: Mutex<Dealer>,
    progress: Mutex<Progress>,
    settled: AtomicBool,
    /// It moves nothing, and only places a late request for the job behind it.
    prelude: bool,
}

impl OrderedJob {
    /// Plans a part of `transfer`, and takes the lane's next values for it. With no spans, it is a
    /// late request's prelude.
    pub(super) fn new(
        transfer: &Arc<Transfer>,
        lane: &Arc<Lane>,
        backend: Backend,
        spans: &[Span],
        lease: Option<Lease>,
    ) -> Arc<Self> {
        let engine = transfer.engine();
        let largest = engine.budget.slots.size;
        let (plan, piece_bytes, per_chunk, slots) = match &lease {
            Some(Lease { ring, .. }) => {
                let slot = slot_size(ring.staging.size(), spans.iter().map(|span| span.len).sum());
                // A piece that is closed early wastes ring, so these stay as full as they can.
                let cut = Cut {
                    piece_extents: MAX_EXTENTS,
                    ..engine.cut(&transfer.request, spans, slot.min(largest))
                };
                (
                    Plan::new(spans, cut),
                    cut.piece_bytes,
                    slot / cut.piece_bytes,
                    ring.staging.size() / slot,
                )
            }
            None if spans.is_empty() => (
                Plan::one_each(&[Span { entry: 0, store: 0, offset: 0, address: 0, len: 0 }]),
                0,
                1,
                1,
            ),
            None if backend == Backend::Direct => (Plan::one_each(spans), 0, usize::MAX, 1),
            None => {
                (Plan::new(spans, engine.cut(&transfer.request, spans, largest)), 0, usize::MAX, 1)
            }
        };
        let count = plan.piece_count();
        let flow = if lease.is_some() && transfer.direction() == Direction::Read {
            Flow::Read
        } else {
            Flow::Write
        };
        // A file is written best from its start to its end.
        let places = if flow == Flow::Read { per_chunk * slots } else { 1 };
        transfer.add_part();
        Arc::new(Self {
            transfer: Arc::clone(transfer),
            lane: Arc::clone(lane),
            backend,
            protocol: lane.plan(flow, count.div_ceil(per_chunk), slots),
            lease,
            plan,
            piece_bytes,
            per_chunk,
            dealer: Mutex::new(Dealer::new(count, places)),
            progress: Mutex::new(Progress::new(count, per_chunk)),
            settled: AtomicBool::new(false),
            prelude: spans.is_empty(),
        })
    }

    /// Where a piece is staged, from the start of the ring.
    fn base(&self, piece: usize) -> usize {
        piece % (self.per_chunk * self.protocol.slots) * self.piece_bytes
    }

    fn pieces_of(&self, chunk: usize) -> Range<usize> {
        let first = chunk * self.per_chunk;
        first..self.plan.piece_count().min(first + self.per_chunk)
    }

    /// Whether a read's extent passes the length that its file had when the read was queued.
    pub(super) fn is_uncertain(&self, extent: &Extent) -> bool {
        let length = self
            .transfer
            .turn
            .as_ref()
            .and_then(|turn| turn.lengths[extent.store as usize].as_ref().ok());
        self.transfer.late().is_none()
            && length.is_none_or(|length| extent.offset + u64::from(extent.len) > *length)
    }

    /// A chunk's copies, for the extents that `include` picks.
    pub(super) fn segments(&self, chunk: usize, include: impl Fn(&Extent) -> bool) -> Segments {
        let mut segments = Segments::default();
        for piece in self.pieces_of(chunk) {
            for extent in self.plan.piece(piece).iter().filter(|extent| include(extent)) {
                segments.push(
                    &self.transfer.request,
                    self.base(piece),
                    extent,
                    extent.len as usize,
                );
            }
        }
        segments
    }

    fn run_staged(&self, piece: usize, ring: usize) {
        let (extents, base) = (self.plan.piece(piece), ring + self.base(piece));
        // SAFETY: the stream has opened this chunk, and leaves its slot alone until we release it.
        unsafe { piece::run(&self.transfer, extents, Host::Staged(base)) };
        // The copies are queued already, and must not carry off what an earlier job left here.
        for extent in extents
            .iter()
            .filter(|extent| self.protocol.flow == Flow::Read && !self.is_uncertain(extent))
        {
            let good = self.transfer.wanted(extent);
            // SAFETY: as above, and the extent lies inside its piece.
            unsafe {
                ((base + extent.staged_at as usize + good) as *mut u8)
                    .write_bytes(0, extent.len as usize - good)
            };
        }
    }

    fn run(&self, piece: usize) {
        match &self.lease {
            Some(lease) => self.run_staged(piece, lease.ring.staging.address()),
            None if self.prelude => {
                self.transfer.begin();
                let end = self.transfer.request.entries[0].address + self.transfer.tally.limit(0);
                self.lane.set_late(self.transfer.late().map_or(0, |late| late.shift().1), end);
            }
            None => unstaged::run_piece(&self.transfer, self.backend, self.plan.piece(piece)),
        }
        let whole = self.progress.lock().end_piece(piece / self.per_chunk);
        if let Some(whole) = whole {
            if whole == self.protocol.chunks {
                self.transfer.settle_part();
                self.settled.store(true, Release);
            }
            self.lane.release(self.protocol.released(whole));
            self.transfer.engine().ordered.poke();
        }
    }

    /// Whether the workers and the stream have both finished with the job.
    pub(super) fn has_ended(&self, reached: u64) -> bool {
        reached >= self.protocol.end() && self.settled.load(Acquire)
    }

    pub(super) fn retire(&self) {
        if let Some(lease) = &self.lease {
            self.transfer.engine().ordered.rings.end(lease);
        }
        self.transfer.retire_part();
    }
}

impl Job for OrderedJob {
    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let mut dealer = self.dealer.lock();
        if dealer.is_done() {
            return Offer::Exhausted;
        }
        let (reached, progress) = (self.lane.reached(), self.progress.lock());
        let is_open = |piece| self.protocol.is_open(piece / self.per_chunk, reached, &progress);
        let Some(piece) = dealer.deal(worker, is_open) else { return Offer::Later };
        drop((dealer, progress));
        Offer::Piece(Box::new(move || self.run(piece)))
    }

    fn holds_stream(&self) -> bool {
        true
    }
}
