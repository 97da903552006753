//! What an ordered job carries: one backend's pieces, and where in a ring each is staged.

use std::ops::Range;

use super::protocol::{Flow, Shape};
use super::rings::{Lease, slot_count, slot_size};
use super::turn::Turn;
use crate::backend::{Backends, Carrier, Piece, Work};
use crate::base::{Backend, Direction};
use crate::device::Segments;
use crate::plan::{Cut, Extent, MAX_EXTENTS, Plan, Request, Span, total_len};
use crate::store::supply::Delivery;

pub(super) struct Payload {
    pub(super) backend: Backend,
    /// It is `None` if the backend needs no staging.
    pub(super) ring: Option<Lease>,
    pub(super) shape: Shape,
    pub(super) plan: Plan,
    /// The bytes that each piece has in the ring.
    piece_bytes: usize,
}

impl Payload {
    pub(super) fn new(
        carrier: &dyn Carrier,
        request: &Request,
        spans: &[Span],
        ring: Option<Lease>,
        largest_piece: usize,
    ) -> Self {
        let cut =
            |largest| Cut::shared_by(carrier.workers().cap(), spans, largest, request.alignment());
        let backend = carrier.backend();
        let Some(lease) = &ring else {
            let plan = carrier.plan(spans, cut(largest_piece));
            return Self {
                backend,
                ring,
                shape: Shape::unstaged(plan.piece_count()),
                plan,
                piece_bytes: 0,
            };
        };
        let ring_size = lease.ring.block.size();
        let slot = slot_size(ring_size, total_len(spans));
        // A piece that is closed early wastes ring space, so these are filled as far as possible.
        let cut = Cut { piece_extents: MAX_EXTENTS, ..cut(slot.min(largest_piece)) };
        let plan = carrier.plan(spans, cut);
        let shape = Shape {
            flow: match request.direction {
                Direction::Read => Flow::Read,
                Direction::Write => Flow::Write,
            },
            pieces: plan.piece_count(),
            per_chunk: slot / cut.piece_bytes,
            slots: slot_count(ring_size, slot, request.direction),
        };
        Self { backend, ring, shape, plan, piece_bytes: cut.piece_bytes }
    }

    /// Where a piece is staged in the ring.
    fn range_of(&self, piece: usize) -> Range<usize> {
        let start = self.shape.place_of(piece) * self.piece_bytes;
        start..start + self.piece_bytes
    }

    /// A chunk's copies, for the extents that `include` picks.
    pub(super) fn segments(
        &self,
        work: &Work,
        chunk: usize,
        include: impl Fn(&Extent) -> bool,
    ) -> Segments {
        let mut segments = Segments::default();
        let Some(lease) = &self.ring else { return segments };
        for piece in self.shape.pieces_of(chunk) {
            let base = lease.ring.block.offset() + self.range_of(piece).start;
            for extent in self.plan.piece(piece).iter().filter(|extent| include(extent)) {
                work.add_segment(&mut segments, base, extent, extent.len as usize);
            }
        }
        segments
    }

    /// Runs a piece whose chunk the stream has opened, and will not touch meanwhile.
    pub(super) fn run(
        &self,
        piece: usize,
        delivery: Option<&Delivery>,
        backends: &Backends,
        work: &Work,
        turn: &Turn,
    ) {
        let extents = self.plan.piece(piece);
        let staging =
            self.ring.as_ref().map(|lease| lease.ring.block.bytes().slice(self.range_of(piece)));
        // No copies are queued that another backend could use.
        for leftover in backends.run(self.backend, &Piece { work, extents, staging, delivery }) {
            leftover.give_up(work);
        }
        let Some(staging) = staging.filter(|_| self.shape.flow == Flow::Read) else { return };
        // A read's copies are queued already, so bytes that an earlier job left here must be zeroed.
        for extent in extents.iter().filter(|extent| !turn.is_uncertain(extent)) {
            let start = extent.staged_at as usize;
            staging.slice(start + work.wanted(extent)..start + extent.len as usize).fill([0; 4]);
        }
    }
}
