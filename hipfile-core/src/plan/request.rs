//! A request: ranges of stores and the buffers that they pair with, all moving one way.
//!
//! Each entry is validated as it is added. Nothing checks it again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::Span;
use super::entries::Entries;
use super::footprints::Ranges;
use super::grid::Grain;
use super::numbering::Numbering;
use super::pieces::{MEMORY_CHECK_STEP, check_memory_for_plan};
use crate::base::error::{self, Error, Result};
use crate::base::{Direction, Priority};
use crate::device::{Gpu, Place};
use crate::order::{HeldBuffer, Operand, SharedStore};
use crate::store::{CachePolicy, Demand, Session, Store};

/// The most ranges in a request, counting each row of a strided entry. Its plan then takes 2 GiB.
pub const MAX_RANGES: usize = 1 << 26;

/// The length of each of a request's stores at one moment. For a write, none is a limit.
pub(crate) type Lengths = SmallVec<[Result<u64>; 1]>;

/// Rows of `len` bytes that start `pitch` bytes apart in a store, and are packed in memory.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The bytes in each row.
    pub len: usize,
    /// The distance between rows in the store.
    pub pitch: u64,
}

/// One range of a store and the buffer that it pairs with, as a caller gives it.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    /// The store.
    pub store: &'a Arc<SharedStore>,
    /// Whether to use the page cache.
    pub policy: CachePolicy,
    /// Where the range starts in the store.
    pub offset: u64,
    /// The buffer, whose size is the range's.
    pub operand: Operand<'a>,
    /// How the range is spread out in the store, if it is.
    pub rows: Option<Rows>,
    /// Whether a read fails if it meets the end of the store.
    pub exact: bool,
}

impl Item<'_> {
    #[inline]
    fn check(&self) -> Result<()> {
        let len = self.operand.size();
        let reach = match self.rows {
            Some(Rows { len: row, pitch }) if len > 0 => {
                if !len.is_multiple_of(row) || pitch < row as u64 {
                    let reason = format!(
                        "{len} bytes are not whole rows of {row} that fit a pitch of {pitch}"
                    );
                    return Err(error::invalid("stride", reason));
                }
                (len / row - 1) as u128 * u128::from(pitch) + row as u128
            }
            _ => len as u128,
        };
        self.store.store.check(self.operand.direction(), self.offset, reach)
    }
}

/// An item, as a request keeps it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// An index of the request's stores.
    pub(crate) store: u32,
    /// An index of the request's buffers.
    pub(crate) buffer: u32,
    pub(crate) offset: u64,
    pub(crate) address: usize,
    pub(crate) len: usize,
    /// A plain range is one row.
    rows: Rows,
    pub(crate) place: Place,
    pub(crate) exact: bool,
    /// It failed validation, and moves nothing.
    is_rejected: bool,
}

impl Entry {
    #[inline]
    fn is_live(&self) -> bool {
        self.len > 0 && !self.is_rejected
    }

    #[inline]
    pub(crate) fn is_strided(&self) -> bool {
        self.rows.len < self.len
    }

    /// The first row of the entry, which has this index in its request.
    #[inline]
    pub(crate) fn first_row(&self, index: usize) -> Span {
        let Self { store, offset, address, rows, .. } = *self;
        Span { entry: index as u32, store, offset, address, len: rows.len.min(self.len) }
    }

    /// The rows that start before the entry's byte `limit`.
    #[inline]
    pub(super) fn rows(&self, index: usize, limit: usize) -> impl Iterator<Item = Span> {
        let first = self.first_row(index);
        let pitch = self.rows.pitch;
        let next = move |row: &Span| {
            Some(Span {
                offset: row.offset.wrapping_add(pitch),
                address: row.address + row.len,
                ..*row
            })
        };
        std::iter::successors(Some(first), next)
            .take_while(move |row| row.address - first.address < limit)
    }

    /// The part of the store from the entry's first byte to its last.
    #[inline]
    pub(crate) fn hull(&self) -> Range<u64> {
        let rows_before_last = if self.is_strided() { self.len / self.rows.len - 1 } else { 0 };
        self.offset..self.offset + rows_before_last as u64 * self.rows.pitch + self.rows.len as u64
    }

    /// How many of the entry's bytes a store of this length holds.
    pub(crate) fn available(&self, store_len: u64) -> usize {
        if !self.is_live() || store_len >= self.hull().end {
            return self.len;
        }
        let inside = store_len.saturating_sub(self.offset);
        let whole_rows = (inside / self.rows.pitch) as usize;
        whole_rows * self.rows.len + self.rows.len.min((inside % self.rows.pitch) as usize)
    }
}

/// A store with a cache policy, as one request uses it.
#[derive(Debug)]
pub(crate) struct UsedStore {
    pub(crate) shared: Arc<SharedStore>,
    pub(crate) demand: Demand,
    session: OnceLock<Box<dyn Session>>,
}

impl UsedStore {
    #[inline]
    pub(crate) fn store(&self) -> &dyn Store {
        &*self.shared.store
    }

    /// The session, which opens at its first use. No entry may be added after that.
    #[inline]
    pub(crate) fn session(&self) -> &dyn Session {
        &**self
            .session
            .get_or_init(|| Arc::clone(&self.shared.store).open_session(self.demand.clone()))
    }
}

/// A request being put together.
#[derive(Debug)]
pub struct Request {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) direction: Direction,
    /// Its priority among other requests.
    pub priority: Priority,
    /// Counts the bytes that its stores have given or taken, for whoever watches.
    pub progress: Option<Arc<AtomicUsize>>,
    /// Requests with the same number here are served oldest first, and not side by side.
    pub sequence: Option<u64>,
    pub(crate) stores: SmallVec<[UsedStore; 1]>,
    pub(crate) buffers: SmallVec<[HeldBuffer; 1]>,
    pub(crate) entries: Entries,
    /// Why entries failed validation, by index.
    pub(crate) rejections: BTreeMap<usize, Error>,
    /// Whether this is one call's only range, so that a refusal is that call's error.
    is_single: bool,
    /// Whether its one entry may move anywhere in its store and buffer before it runs.
    pub(super) is_unplaced: bool,
    /// The bytes used of each buffer, once they have been sorted. No entry is added after that.
    pub(super) buffer_ranges: OnceLock<Box<[Ranges]>>,
    /// Of where the entries start and end, counted from the starts of their buffers.
    pub(super) buffer_grain: Grain,
    /// Of where they start and end in their stores.
    pub(super) store_grain: Grain,
    /// Whether any entry has several rows.
    pub(super) has_strides: bool,
    /// The bytes in its longest range or row.
    pub(crate) longest_range: usize,
    ranges: usize,
    store_numbers: Numbering<(usize, CachePolicy)>,
    buffer_numbers: Numbering<usize>,
}

impl Request {
    /// A request with no entries.
    #[inline]
    pub fn new(gpu: &Arc<Gpu>, direction: Direction) -> Self {
        Self {
            gpu: Arc::clone(gpu),
            direction,
            priority: Priority::Normal,
            progress: None,
            sequence: None,
            stores: SmallVec::new(),
            buffers: SmallVec::new(),
            entries: Entries::default(),
            rejections: BTreeMap::new(),
            is_single: false,
            is_unplaced: false,
            buffer_ranges: OnceLock::new(),
            buffer_grain: Grain::default(),
            store_grain: Grain::default(),
            has_strides: false,
            longest_range: 0,
            ranges: 0,
            store_numbers: Numbering::new(),
            buffer_numbers: Numbering::new(),
        }
    }

    /// A request for one range, or the reason that it cannot be made.
    #[inline]
    pub fn single(item: Item<'_>, priority: Priority) -> Result<Self> {
        let mut request = Self::new(item.operand.gpu(), item.operand.direction());
        request.priority = priority;
        request.is_single = true;
        request.validate_and_push(item);
        match request.rejections.pop_first() {
            Some((_, cause)) => Err(request.refusal(cause)),
            None => Ok(request),
        }
    }

    /// Adds an entry and returns its index. One that is invalid fails alone, when the request runs.
    #[inline]
    pub fn push(&mut self, item: Item<'_>) -> usize {
        match self.repeat_of_last(&item) {
            Some(entry) => {
                self.ranges += 1;
                self.include(&item, &entry);
                self.entries.push(entry);
            }
            None => self.validate_and_push(item),
        }
        self.entries.len() - 1
    }

    /// The entry for `item`, if the entries so far show that it is valid. That is so for most of a
    /// large batch: a plain range, with the last entry's store and buffer, among earlier ranges.
    #[inline]
    fn repeat_of_last(&self, item: &Item<'_>) -> Option<Entry> {
        let Item { store, policy, offset, operand, rows, exact } = *item;
        let last = self.entries.last().filter(|last| !last.is_rejected)?;
        let UsedStore { shared, demand, .. } = &self.stores[last.store as usize];
        let len = operand.size();
        let has_same_ends = Arc::ptr_eq(shared, store)
            && demand.policy == policy
            && std::ptr::eq(&*self.buffers[last.buffer as usize], &**operand.buffer())
            && operand.direction() == self.direction;
        let is_plain = rows.is_none() && len > 0;
        let is_inside =
            demand.hull.start <= offset && offset.checked_add(len as u64)? <= demand.hull.end;
        let has_room =
            !(self.ranges + 1).is_multiple_of(MEMORY_CHECK_STEP) && self.ranges < MAX_RANGES;
        let rows = Rows { len, pitch: len as u64 };
        (has_same_ends && is_plain && is_inside && has_room).then_some(Entry {
            offset,
            address: operand.address(),
            len,
            rows,
            exact,
            ..*last
        })
    }

    fn validate_and_push(&mut self, item: Item<'_>) {
        let index = self.entries.len();
        let mut entry = self.entry_for(&item);
        match self.admit(&item, &entry) {
            Ok(()) if entry.is_live() => self.include(&item, &entry),
            Ok(()) => {}
            Err(cause) => {
                entry.is_rejected = true;
                self.rejections.insert(index, cause);
            }
        }
        self.entries.push(entry);
    }

    /// Adds a live entry to what is known of the request as a whole.
    #[inline]
    fn include(&mut self, item: &Item<'_>, entry: &Entry) {
        let hull = entry.hull();
        let position = entry.address - item.operand.buffer().memory.addresses().start;
        self.buffer_grain.include((position | entry.len) as u64);
        self.store_grain.include(hull.start | hull.end);
        self.has_strides |= entry.is_strided();
        self.longest_range = self.longest_range.max(entry.rows.len);
        let demand = &mut self.stores[entry.store as usize].demand;
        demand.include(hull, entry.len);
        if entry.place == Place::Host {
            demand.host_bytes += entry.len as u64;
        }
    }

    /// Takes back an entry of one plain range. If it was rejected already, its own cause stays.
    pub(super) fn reject(&mut self, index: usize, cause: Error) {
        let entry = &mut self.entries[index];
        if entry.is_live() {
            self.ranges -= 1;
        }
        entry.is_rejected = true;
        self.rejections.entry(index).or_insert(cause);
    }

    /// Describes `item`, and keeps its store and buffer.
    #[inline]
    fn entry_for(&mut self, item: &Item<'_>) -> Entry {
        let Item { store, policy, offset, operand, rows, exact } = *item;
        let store = self.store_numbers.number((Arc::as_ptr(store) as usize, policy), || {
            let demand = Demand::new(policy);
            self.stores.push(UsedStore {
                shared: Arc::clone(store),
                demand,
                session: OnceLock::new(),
            });
            self.stores.len() - 1
        });
        let buffer = self.buffer_numbers.number(Arc::as_ptr(operand.buffer()) as usize, || {
            self.buffers.push(operand.hold());
            self.buffers.len() - 1
        });
        let len = operand.size();
        // Rows with no gaps between them are one range.
        let rows = rows.filter(|rows| rows.pitch != rows.len as u64);
        Entry {
            store,
            buffer,
            offset,
            address: operand.address(),
            len,
            rows: rows.unwrap_or(Rows { len, pitch: len as u64 }),
            place: operand.place(),
            exact,
            is_rejected: false,
        }
    }

    /// Validates an item, and counts its ranges against the limit.
    #[inline]
    fn admit(&mut self, item: &Item<'_>, entry: &Entry) -> Result<()> {
        assert_eq!(item.operand.direction(), self.direction, "an entry goes the wrong way");
        item.check()?;
        if !Arc::ptr_eq(item.operand.gpu(), &self.gpu) {
            return Err(Error::DeviceMismatch("batch and buffer"));
        }
        let rows = if entry.is_strided() { entry.len / entry.rows.len } else { entry.len.min(1) };
        if rows > MAX_RANGES - self.ranges {
            let reason = format!("it has more than {MAX_RANGES} ranges or rows");
            return Err(error::invalid("request", reason));
        }
        check_memory_for_plan(self.ranges, rows)?;
        self.ranges += rows;
        Ok(())
    }

    /// Says how many threads will share the request. Call it before any session is opened.
    #[inline]
    pub(crate) fn share_among(&mut self, threads: usize) {
        self.stores.iter_mut().for_each(|store| store.demand.threads = threads);
    }

    /// Applies a device's cache setting. Call it before any session is opened.
    #[inline]
    pub(crate) fn put_under(&mut self, setting: CachePolicy) {
        for used in &mut self.stores {
            used.demand.policy = used.demand.policy.under(setting);
        }
    }

    /// Says that the request's one entry may yet move. Nothing is then allocated ahead or mapped,
    /// and it claims all of its store and buffer.
    pub(crate) fn unplace(&mut self) {
        self.is_unplaced = true;
        self.stores.iter_mut().for_each(|store| store.demand = Demand::new(store.demand.policy));
    }

    /// Lets go of the stores and the buffers.
    pub(crate) fn release(&mut self) {
        self.buffers.clear();
        self.stores.clear();
    }

    /// How many entries there are.
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The entries that have bytes to move, with their indexes.
    #[inline]
    pub(crate) fn live(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().enumerate().filter(|(_, entry)| entry.is_live())
    }

    /// How many ranges there are, counting each row.
    pub(crate) fn range_count(&self) -> usize {
        self.ranges
    }

    /// The sum of the ranges' lengths.
    pub(super) fn bytes(&self) -> usize {
        self.stores.iter().map(|used| used.demand.bytes as usize).sum()
    }

    #[inline]
    pub(crate) fn has_bytes(&self) -> bool {
        self.ranges > 0
    }

    /// Whether the stores are ordinary memory, which makes the request a mere copy.
    #[inline]
    pub(crate) fn is_copy(&self) -> bool {
        self.stores.iter().all(|used| used.store().name().is_none())
    }

    /// Whether any of the stores is on a server.
    #[inline]
    pub(crate) fn has_remote_store(&self) -> bool {
        self.stores.iter().any(|used| used.store().is_remote())
    }

    /// The coarsest alignment that any of the stores wants.
    #[inline]
    pub(crate) fn alignment(&self) -> usize {
        self.stores.iter().map(|used| used.store().alignment()).max().unwrap_or(1)
    }

    /// The buffer of the entry with this index.
    #[inline]
    pub(crate) fn buffer_of(&self, entry: u32) -> &HeldBuffer {
        // In a large batch, looking the entry up would miss the CPU's caches.
        match &self.buffers[..] {
            [only] => only,
            buffers => &buffers[self.entries[entry as usize].buffer as usize],
        }
    }

    /// The stores' lengths as they are now.
    pub(crate) fn lengths(&self) -> Lengths {
        let length = |used: &UsedStore| match self.direction {
            Direction::Read => used.store().current_len(),
            Direction::Write => Ok(u64::MAX),
        };
        self.stores.iter().map(length).collect()
    }

    /// Says which entry `cause` stopped, and how far that had come.
    pub(crate) fn failure(&self, index: usize, done: usize, cause: Error) -> Error {
        let Entry { store, offset, len, .. } = self.entries[index];
        let Some(path) = self.stores[store as usize].store().name().cloned() else { return cause };
        Error::Transfer {
            direction: self.direction,
            path,
            offset,
            len,
            done,
            cause: Arc::new(cause),
        }
    }

    /// The error for a request that is refused as a whole.
    pub(crate) fn refusal(&self, cause: Error) -> Error {
        if self.direction == Direction::Write {
            self.stores.iter().for_each(|used| used.store().note_failed_write(&cause));
        }
        if self.is_single { self.failure(0, 0, cause) } else { cause }
    }
}
