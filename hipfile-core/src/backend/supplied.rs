//! Asks a [supplier](crate::store::supply) for a job's remote bytes, and unpacks what it delivers.

use std::sync::{Arc, Weak};

use super::{Piece, Work};
use crate::base::{Direction, HostBytes};
use crate::order::{Precedence, Runner};
use crate::plan::{Extent, Plan, Request, RouteMode, Span};
use crate::store::supply::{Consumer, Delivery, Manifest, PieceOrder, Supplier, Supply, Wanted};

/// A request's handle on the fetching for one of its jobs.
#[derive(Debug)]
pub(crate) struct SupplyHandle(Weak<dyn Supply>);

impl SupplyHandle {
    pub(crate) fn make_due(&self) {
        self.0.upgrade().into_iter().for_each(Supply::make_due);
    }

    pub(super) fn stop(&self) {
        self.0.upgrade().into_iter().for_each(Supply::stop);
    }
}

impl Runner for SupplyHandle {
    fn promote(&self, _: &Precedence) {
        self.0.upgrade().into_iter().for_each(Supply::reconsider);
    }

    /// Stopping the work has stopped the supply already.
    fn withdraw(&self, _: &Precedence) {}
}

fn supplier_of(request: &Request, store: u32) -> Option<&'static dyn Supplier> {
    request.stores[store as usize].store().supplier()
}

/// Lays out one piece's remote extents in its delivery. Those that touch or overlap in their store
/// share one range.
struct Packer {
    piece: u32,
    ranges: Vec<Wanted>,
    /// How many extents have been added.
    count: u32,
}

impl Packer {
    fn new(piece: usize) -> Self {
        Self { piece: piece as u32, ranges: Vec::new(), count: 0 }
    }

    /// Adds an extent, and gives its position.
    fn add(&mut self, extent: &Extent) -> usize {
        let Extent { store, offset, len, .. } = *extent;
        self.count += 1;
        match self.ranges.last_mut() {
            Some(last) if last.store == store && (last.offset..=last.end()).contains(&offset) => {
                let inside = (offset - last.offset) as u32;
                last.len = last.len.max(inside + len);
                last.extent_count += 1;
                (last.position + inside) as usize
            }
            last => {
                let position = last.map_or(0, |last| last.position + last.len);
                self.ranges.push(Wanted {
                    piece: self.piece,
                    store,
                    offset,
                    position,
                    len,
                    first_extent: self.count - 1,
                    extent_count: 1,
                });
                position as usize
            }
        }
    }
}

impl Work {
    /// The supplier, if a job for `spans` needs one. A late request does not know its ranges yet, so
    /// its workers wait for the network themselves.
    #[inline]
    pub(crate) fn supplier_for(&self, spans: &[Span]) -> Option<&'static dyn Supplier> {
        let request = &self.request;
        let may_need_one = request.direction == Direction::Read
            && self.mode != RouteMode::Late
            && request.has_remote_store();
        may_need_one.then(|| spans.iter().find_map(|span| supplier_of(request, span.store)))?
    }

    /// Whether a span's store has a supplier.
    pub(crate) fn is_supplied(&self, span: &Span) -> bool {
        supplier_of(&self.request, span.store).is_some()
    }

    /// Has `supplier` start on a job. It follows the request's priority, and stops with it.
    pub(crate) fn start_supply(
        &self,
        supplier: &'static dyn Supplier,
        plan: &Plan,
        order: PieceOrder,
        precedence: &Precedence,
        consumer: Arc<dyn Consumer>,
    ) -> Arc<SupplyHandle> {
        let request = &self.request;
        let mut wanted = Vec::new();
        for index in 0..plan.piece_count() {
            let mut packer = Packer::new(index);
            let is_remote = |extent: &&Extent| supplier_of(request, extent.store).is_some();
            plan.piece(index).iter().filter(is_remote).for_each(|extent| _ = packer.add(extent));
            wanted.append(&mut packer.ranges);
        }
        let stores = request.stores.iter().map(|used| Arc::clone(&used.shared.store)).collect();
        let manifest = Manifest { stores, wanted, pieces: plan.piece_count(), order, consumer };
        let supply = Arc::new(SupplyHandle(supplier.start(manifest)));
        precedence.add_runner(Arc::downgrade(&supply) as _);
        self.supplies.lock().push(Arc::clone(&supply));
        // The request may have been promoted or stopped before the handle was registered.
        supply.promote(precedence);
        if self.stopped().is_some() {
            supply.stop();
        }
        supply
    }
}

impl Piece<'_> {
    /// Copies the remote extents out of `delivery`, and moves the others as usual. Returns the bytes
    /// moved.
    pub(super) fn unpack(&self, delivery: &Delivery) -> usize {
        let delivered = (*delivery.bytes).as_ref();
        let mut packer = Packer::new(0);
        let mut moved = 0;
        for extents in self.extents.chunk_by(|first, second| first.store == second.store) {
            let store = extents[0].store;
            if supplier_of(&self.work.request, store).is_none() {
                moved += Self { extents, delivery: None, ..*self }.move_through_host();
                continue;
            }
            let failure = delivery.failures.iter().find(|failure| failure.store == store);
            for alone in extents.chunks(1) {
                let position = packer.add(&alone[0]);
                if let Some(failure) = failure {
                    self.work.fail_all(alone, &failure.cause);
                } else if let Some(HostBytes::Destination(to)) =
                    self.run_of(alone).map(|run| run.bytes)
                {
                    to.copy_from_slice(&delivered[position..position + to.size()]);
                    moved += to.size();
                }
            }
        }
        moved
    }
}

#[test]
fn extents_that_touch_or_overlap_share_a_range() {
    let mut packer = Packer::new(7);
    let extents = [(0, 100, 10), (0, 110, 5), (0, 102, 3), (0, 112, 8), (0, 121, 1), (1, 122, 2)];
    let positions = extents.map(|(store, offset, len)| {
        packer.add(&Extent::new(Span { entry: 0, store, offset, address: 0, len }, 0))
    });
    assert_eq!(positions, [0, 10, 2, 12, 20, 21]);
    let ranges: Vec<_> = packer.ranges.iter().map(|range| (range.offset, range.len)).collect();
    assert_eq!(ranges, [(100, 20), (121, 1), (122, 2)]);
    let extents = packer.ranges.iter().map(|range| (range.first_extent, range.extent_count));
    assert!(extents.eq([(0, 4), (4, 1), (5, 1)]));
}
