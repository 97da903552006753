//! Which bytes of which buffers and stores a request uses, and whether it uses any twice.

use std::ops::Range;
use std::sync::Arc;

use super::grid::Grid;
use super::numbering::Numbering;
use super::request::UsedStore;
use super::{Entry, Request};
use crate::base::error::{Error, Result};
use crate::base::{Direction, Use, sort_by_key};
use crate::order::{EVERYTHING, Footprint, HeldBuffer, ViewMut, normalize};
use crate::store::StoreId;

/// How closely a footprint follows the bytes that are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    /// It has each entry's range.
    Exact,
    /// It has one range that covers them, which takes no sorting.
    Hull,
}

/// The bytes used of one buffer or store. The ranges are sorted and disjoint.
pub(super) type Ranges = Arc<[Range<u64>]>;

/// Adds `range` to those that are being gathered for a footprint.
#[inline]
fn gather(ranges: &mut Vec<Range<u64>>, range: Range<u64>, detail: Detail) {
    match (&mut ranges[..], detail) {
        ([hull], Detail::Hull) => *hull = range.start.min(hull.start)..range.end.max(hull.end),
        _ => ranges.push(range),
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

    /// The bytes used of each buffer, in the order of `buffers`, and then of each store that
    /// another request could use too.
    pub(crate) fn footprints(&self, detail: Detail) -> Vec<Footprint> {
        let buffer_ranges = match (self.buffer_ranges.get(), detail) {
            (Some(known), Detail::Exact) => known.to_vec(),
            _ => self.gather_buffer_ranges(detail),
        };
        let kind = Use::of_buffer(self.direction);
        let footprint = |(buffer, ranges): (&HeldBuffer, Ranges)| Footprint {
            ledger: Arc::clone(&buffer.ledger),
            ranges,
            kind,
        };
        let mut footprints: Vec<_> =
            self.buffers.iter().zip(buffer_ranges).map(footprint).collect();
        self.add_store_footprints(detail, &mut footprints);
        footprints
    }

    /// What an entry that was given as `range` may come to use.
    #[inline]
    fn reach(&self, range: Range<u64>) -> Range<u64> {
        if self.is_unplaced { EVERYTHING } else { range }
    }

    /// Whether grids would stand in for a sort. A late request has only one entry.
    fn may_use_grids(&self, detail: Detail) -> bool {
        detail == Detail::Exact && self.entries.len() > 1
    }

    /// The bytes used of each buffer, unless they are too sparse or one is used twice.
    fn buffer_grids(&self) -> Option<Vec<Grid>> {
        let mut grids = Grid::for_each(
            self.buffers.iter().map(allocation),
            self.buffer_grain,
            self.entries.len(),
        )?;
        let occupy =
            |(_, entry): (_, &Entry)| grids[entry.buffer as usize].occupy(addresses(entry));
        self.live().all(occupy).then_some(grids)
    }

    /// The same of each store.
    fn store_grids(&self) -> Option<Vec<Grid>> {
        let hulls = self.stores.iter().map(|used| used.demand.hull.clone());
        let mut grids = Grid::for_each(hulls, self.store_grain, self.entries.len())?;
        let occupy = |(_, entry): (_, &Entry)| grids[entry.store as usize].occupy(entry.hull());
        self.live().all(occupy).then_some(grids)
    }

    fn gather_buffer_ranges(&self, detail: Detail) -> Vec<Ranges> {
        let mut gathered = vec![Vec::new(); self.buffers.len()];
        if self.may_use_grids(detail)
            && let Some(grids) = self.buffer_grids()
        {
            grids.iter().zip(&mut gathered).for_each(|(grid, ranges)| grid.list(ranges));
        } else {
            for (_, entry) in self.live() {
                gather(&mut gathered[entry.buffer as usize], self.reach(addresses(entry)), detail);
            }
        }
        gathered.into_iter().map(normalize).collect()
    }

    fn add_store_footprints(&self, detail: Detail, footprints: &mut Vec<Footprint>) {
        // A store is listed twice if it is named with two cache policies, or has its rows chosen, and has
        // one footprint.
        // One that is named by path is this request's alone, and has none.
        let mut numbering = Numbering::new();
        let mut ledgers = Vec::new();
        let mut ledger_of_store = Vec::new();
        for UsedStore { shared, .. } in &self.stores {
            let add = || {
                ledgers.push(&shared.ledger);
                ledgers.len() - 1
            };
            let is_shared = !shared.store.is_by_path();
            let number =
                is_shared.then(|| numbering.number(Arc::as_ptr(&shared.ledger) as usize, add));
            ledger_of_store.push(number);
        }
        if ledgers.is_empty() {
            return;
        }

        let mut gathered = vec![Vec::new(); ledgers.len()];
        if self.may_use_grids(detail)
            && let Some(grids) = self.store_grids()
        {
            for (grid, ledger) in grids.iter().zip(ledger_of_store.iter().copied()) {
                if let Some(ledger) = ledger {
                    grid.list(&mut gathered[ledger as usize]);
                }
            }
        } else {
            for (_, entry) in self.live() {
                if let Some(ledger) = ledger_of_store[entry.store as usize] {
                    gather(&mut gathered[ledger as usize], self.reach(entry.hull()), detail);
                }
            }
        }
        for (used, ledger) in self.stores.iter().zip(&ledger_of_store) {
            if let Some((ledger, claim)) = ledger.zip(used.store().claim()) {
                gathered[ledger as usize].push(claim);
            }
        }
        let kind = Use::of_store(self.direction);
        for (ledger, ranges) in ledgers.into_iter().zip(gathered) {
            footprints.push(Footprint {
                ledger: Arc::clone(ledger),
                ranges: normalize(ranges),
                kind,
            });
        }
    }

    /// Refuses entries whose destinations overlap: which bytes arrived there would be chance.
    #[inline]
    pub(crate) fn refuse_overlap(&self) -> Result<()> {
        if self.entries.len() < 2 {
            return Ok(());
        }
        let is_clear = match self.direction {
            Direction::Read => self.buffers_are_clear(),
            Direction::Write => self.stores_are_clear(),
        };
        if is_clear { Ok(()) } else { self.find_overlap() }
    }

    /// Refuses `others`, which are destinations outside this read, if one overlaps another or an
    /// entry. They are numbered after the entries.
    pub fn refuse_overlap_with(&self, others: &[ViewMut<'_>]) -> Result<()> {
        let ranges = others.iter().map(|other| other.range());
        let mut others: Vec<_> = ranges.zip(self.entries.len()..).collect();
        sort_by_key(&mut others, |(range, _)| range.start);
        for [(lower, first), (upper, second)] in others.array_windows() {
            if upper.start < lower.end {
                return Err(Error::Overlap { first: *first, second: *second });
            }
        }
        for (first, entry) in self.live() {
            let Range { start, end } = addresses(entry);
            let next = others.get(others.partition_point(|(other, _)| other.end <= start));
            if let Some(&(_, second)) = next.filter(|(other, _)| other.start < end) {
                return Err(Error::Overlap { first, second });
            }
        }
        Ok(())
    }

    /// Whether it is plain that no two entries share a byte of a store.
    fn stores_are_clear(&self) -> bool {
        // Two stores may be opens of the same file.
        let mut ids: Vec<_> = self.stores.iter().map(|used| used.store().id()).collect();
        ids.sort_unstable();
        ids.array_windows().all(|[first, second]| first != second) && self.store_grids().is_some()
    }

    /// Whether it is plain that no two entries share a byte of memory. Two buffers may be borrowed
    /// from the same memory.
    fn buffers_are_clear(&self) -> bool {
        if are_apart(self.buffers.iter().map(allocation).collect()) && self.buffer_grids().is_some()
        {
            return true;
        }

        // Sorting the ranges is most of a batch's submission, so they are kept for the footprints.
        let of_buffers =
            self.buffer_ranges.get_or_init(|| self.gather_buffer_ranges(Detail::Exact).into());
        let all = of_buffers.iter().flat_map(|ranges| ranges.iter());
        let covered: u128 = all.map(|range| u128::from(range.end - range.start)).sum();
        let asked: u128 = self.live().map(|(_, entry)| entry.len as u128).sum();
        let hull = |ranges: &Ranges| Some(ranges.first()?.start..ranges.last()?.end);
        covered == asked && are_apart(of_buffers.iter().filter_map(hull).collect())
    }

    /// Frees the sorted ranges that were kept for the footprints, once those have been made.
    #[inline]
    pub(crate) fn forget_buffer_ranges(&mut self) {
        self.buffer_ranges.take();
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

fn are_apart(mut ranges: Vec<Range<u64>>) -> bool {
    sort_by_key(&mut ranges, |range| range.start);
    ranges.array_windows().all(|[first, second]| first.end <= second.start)
}

fn allocation(buffer: &HeldBuffer) -> Range<u64> {
    let Range { start, end } = buffer.memory.addresses();
    start as u64..end as u64
}

#[inline]
fn addresses(entry: &Entry) -> Range<u64> {
    entry.address as u64..(entry.address + entry.len) as u64
}
