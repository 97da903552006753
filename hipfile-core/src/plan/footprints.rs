//! Which bytes of which buffers and stores a request uses, and whether it uses any twice.

use std::ops::Range;
use std::sync::Arc;

use super::request::{Numbering, UsedStore};
use super::{Entry, Request};
use crate::base::error::{Error, Result};
use crate::base::{Direction, Use, sort_by_key};
use crate::order::{EVERYTHING, Footprint, Ledger, normalize};
use crate::store::StoreId;

/// How closely a footprint follows the bytes that are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    /// It has each entry's range.
    Exact,
    /// It has one range that covers them, which takes no sorting.
    Hull,
}

/// A footprint that is being gathered.
struct Sketch<'a> {
    ledger: &'a Arc<Ledger>,
    kind: Use,
    ranges: Vec<Range<u64>>,
}

impl<'a> Sketch<'a> {
    fn new(ledger: &'a Arc<Ledger>, kind: Use) -> Self {
        Self { ledger, kind, ranges: Vec::new() }
    }

    #[inline]
    fn add(&mut self, range: Range<u64>, detail: Detail) {
        match (&mut self.ranges[..], detail) {
            ([hull], Detail::Hull) => *hull = range.start.min(hull.start)..range.end.max(hull.end),
            _ => self.ranges.push(range),
        }
    }

    fn finish(self) -> Footprint {
        Footprint {
            ledger: Arc::clone(self.ledger),
            ranges: normalize(self.ranges),
            kind: self.kind,
        }
    }
}

impl Request {
    /// Whether any unfinished work uses any of the buffers or stores, at whatever bytes.
    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.buffers
            .iter()
            .any(|buffer| !buffer.ledger.is_empty() || buffer.memory.marks.any_pending())
            || self.stores.iter().any(|used| !used.shared.ledger.is_empty())
    }

    /// The bytes used of each buffer, in the order of `buffers`, and then of each store.
    pub(crate) fn footprints(&self, detail: Detail) -> Vec<Footprint> {
        let buffer_use = Use::of_buffer(self.direction);
        let mut sketches: Vec<_> =
            self.buffers.iter().map(|buffer| Sketch::new(&buffer.ledger, buffer_use)).collect();
        // A store is listed twice if it is named with two cache policies, and has one sketch.
        let mut numbering = Numbering::new();
        let mut sketch_of_store = Vec::new();
        for UsedStore { shared, .. } in &self.stores {
            sketch_of_store.push(numbering.number(Arc::as_ptr(shared) as usize, || {
                sketches.push(Sketch::new(&shared.ledger, Use::of_store(self.direction)));
                sketches.len() - 1
            }));
        }
        for (_, entry) in self.live() {
            let reach = |range| if self.is_unplaced { EVERYTHING } else { range };
            sketches[entry.buffer as usize].add(reach(addresses(entry)), detail);
            sketches[sketch_of_store[entry.store as usize] as usize]
                .add(reach(entry.hull()), detail);
        }
        sketches.into_iter().map(Sketch::finish).collect()
    }

    /// Refuses entries whose destinations overlap: which bytes arrived there would be chance.
    #[inline]
    pub(crate) fn refuse_overlap(&self) -> Result<()> {
        if self.entries.len() < 2 { Ok(()) } else { self.find_overlap() }
    }

    fn find_overlap(&self) -> Result<()> {
        // Each store that is written is a space, however often it is open. Memory is all one space.
        let is_write = self.direction == Direction::Write;
        let id = |used: &UsedStore| if is_write { used.store().id() } else { StoreId::default() };
        let mut ids: Vec<_> = self.stores.iter().map(id).collect();
        ids.sort_unstable();
        ids.dedup();
        let space_of_store: Vec<_> =
            self.stores.iter().map(|used| ids.partition_point(|known| *known < id(used))).collect();
        let space_of = |entry: &Entry| space_of_store[entry.store as usize];
        let destination = |entry: &Entry| if is_write { entry.hull() } else { addresses(entry) };

        let mut spaces = vec![Vec::new(); ids.len()];
        spaces[0].reserve(self.entries.len());
        for (_, entry) in self.live() {
            spaces[space_of(entry)].push(destination(entry));
        }
        for (space, ranges) in spaces.iter_mut().enumerate() {
            sort_by_key(ranges, |range| range.start);
            let pair = ranges.array_windows().find(|[first, second]| second.start < first.end);
            let Some([_, Range { start: shared_byte, .. }]) = pair else { continue };
            let mut holders = self.live().filter_map(|(index, entry)| {
                (space_of(entry) == space && destination(entry).contains(shared_byte))
                    .then_some(index)
            });
            let first = holders.next().unwrap_or(0);
            let second = holders.next().unwrap_or(0);
            return Err(Error::Overlap { first, second });
        }
        Ok(())
    }
}

#[inline]
fn addresses(entry: &Entry) -> Range<u64> {
    entry.address as u64..(entry.address + entry.len) as u64
}
