//! A request: ranges of files and the buffers that they pair with, all moving one way.
//!
//! Each entry is validated as it is added. Nothing below this checks again.

mod footprints;

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::base::error::{self, Direction, Error, Result};
use crate::device::memory::{Memory, Place, View};
use crate::engine::Engine;
use crate::order::ledger::Use;
use crate::store::file::{Access, CachePolicy, File};

/// The most ranges in a request, counting each row of a strided entry. Its plan then takes 2 GiB.
pub const MAX_RANGES: usize = 1 << 26;

/// Who goes first when requests compete for workers and staging memory.
///
/// A request is served in pieces of at most 2 MiB, so one of higher priority overtakes at the next
/// piece. Requests of equal priority share the workers evenly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Goes first, and has workers and staging memory kept free for it.
    High,
    /// The default.
    #[default]
    Normal,
    /// Runs only on workers that nothing else wants.
    Low,
}

/// `High` is the greatest.
impl Ord for Priority {
    fn cmp(&self, other: &Self) -> Ordering {
        // The variants are declared from the highest down.
        (*other as u8).cmp(&(*self as u8))
    }
}

impl PartialOrd for Priority {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Rows of `len` bytes that start `pitch` bytes apart in a file, and are packed in memory.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The bytes in each row.
    pub len: usize,
    /// The distance between rows in the file.
    pub pitch: u64,
}

/// One range of a file and the buffer that it pairs with, as a caller gives it.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    /// The file.
    pub file: &'a Arc<File>,
    /// Whether to use the page cache.
    pub policy: CachePolicy,
    /// Where the range starts in the file.
    pub offset: u64,
    /// The buffer, whose size is the range's.
    pub view: View<'a>,
    /// How the range is spread out in the file, if it is.
    pub rows: Option<Rows>,
    /// Whether a read fails if it meets the end of the file.
    pub exact: bool,
}

impl Item<'_> {
    pub(crate) fn failure(&self, direction: Direction, done: usize, cause: Error) -> Error {
        let (path, cause) = (Arc::clone(self.file.path()), Arc::new(cause));
        Error::Transfer { direction, path, offset: self.offset, len: self.view.size(), done, cause }
    }

    #[inline]
    pub(crate) fn check(&self, direction: Direction) -> Result<()> {
        let len = self.view.size();
        let reach = match self.rows {
            Some(rows) if len > 0 => {
                if !len.is_multiple_of(rows.len) || rows.pitch < rows.len as u64 {
                    let reason = format!(
                        "{len} bytes are not whole rows of {} that fit a pitch of {}",
                        rows.len, rows.pitch
                    );
                    return Err(error::invalid("stride", reason));
                }
                (len / rows.len - 1) as u128 * u128::from(rows.pitch) + rows.len as u128
            }
            _ => len as u128,
        };
        self.file.check(direction, self.offset, reach)
    }
}

/// The far side of an entry.
#[derive(Debug)]
pub(crate) enum Store {
    File(Access),
    /// Pageable memory, in which an entry's offset is an address.
    Pageable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) store: u32,
    pub(crate) memory: u32,
    pub(crate) offset: u64,
    pub(crate) address: usize,
    pub(crate) len: usize,
    /// A plain range is one row.
    rows: Rows,
    pub(crate) place: Place,
    /// Another library allocated its buffer.
    pub(crate) is_foreign: bool,
    pub(crate) exact: bool,
    /// It failed validation, and moves nothing.
    rejected: bool,
}

impl Entry {
    fn is_live(&self) -> bool {
        self.len > 0 && !self.rejected
    }

    /// The file offset, address and length of each row.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (u64, usize, usize)> {
        let Self { offset, address, rows, .. } = *self;
        let len = if self.is_live() { self.len } else { 0 };
        (0..).zip((0..len).step_by(rows.len.max(1))).map(move |(row, start): (u64, _)| {
            (offset + row * rows.pitch, address + start, rows.len)
        })
    }

    /// The part of the file from the entry's first byte to its last.
    pub(crate) fn hull(&self) -> Range<u64> {
        let before_last = (self.len / self.rows.len - 1) as u64;
        self.offset..self.offset + before_last * self.rows.pitch + self.rows.len as u64
    }

    /// How many of the entry's bytes a file of length `file_len` holds.
    pub(crate) fn available(&self, file_len: u64) -> usize {
        if !self.is_live() || file_len >= self.hull().end {
            return self.len;
        }
        let inside = file_len.saturating_sub(self.offset);
        let (rows, rest) = (inside / self.rows.pitch, inside % self.rows.pitch);
        rows as usize * self.rows.len + self.rows.len.min(rest as usize)
    }
}

/// Numbers the distinct values of a key, which mostly repeats the one before.
#[derive(Debug, Default)]
struct Numbering {
    last: Option<((usize, u8), u32)>,
    earlier: HashMap<(usize, u8), u32>,
}

impl Numbering {
    fn number(&mut self, key: (usize, u8), add: impl FnOnce() -> usize) -> u32 {
        match self.last {
            Some((last, number)) if last == key => return number,
            Some((last, number)) => _ = self.earlier.insert(last, number),
            None => {}
        }
        let number = self.earlier.get(&key).copied().unwrap_or_else(|| add() as u32);
        self.last = Some((key, number));
        number
    }
}

/// A request being put together.
#[derive(Debug)]
pub struct Request {
    pub(crate) engine: Arc<Engine>,
    pub(crate) direction: Direction,
    /// Its standing among other requests.
    pub priority: Priority,
    pub(crate) stores: Vec<Store>,
    pub(crate) memories: Vec<Arc<Memory>>,
    pub(crate) entries: Vec<Entry>,
    /// Why entries failed validation, by index.
    pub(crate) rejections: BTreeMap<usize, Error>,
    /// Whether this is one call's only range, so that a refusal is that call's error.
    single: bool,
    ranges: usize,
    store_numbers: Numbering,
    memory_numbers: Numbering,
}

impl Request {
    /// A request with no entries.
    pub fn new(engine: &Arc<Engine>, direction: Direction) -> Self {
        Self {
            engine: Arc::clone(engine),
            direction,
            priority: Priority::Normal,
            stores: Vec::new(),
            memories: Vec::new(),
            entries: Vec::new(),
            rejections: BTreeMap::new(),
            single: false,
            ranges: 0,
            store_numbers: Numbering::default(),
            memory_numbers: Numbering::default(),
        }
    }

    /// A request for one range, or the reason that it cannot be made.
    pub fn single(direction: Direction, item: Item<'_>, priority: Priority) -> Result<Self> {
        let mut request =
            Self { priority, single: true, ..Self::new(item.view.engine(), direction) };
        request.push(item);
        match request.rejections.pop_first() {
            Some((_, cause)) => Err(item.failure(direction, 0, cause)),
            None => Ok(request),
        }
    }

    /// A copy between `view` and the pageable memory at `address`, which takes a file's place.
    pub(crate) fn pageable(direction: Direction, address: usize, view: View<'_>) -> Self {
        let mut request = Self::new(view.engine(), direction);
        request.stores.push(Store::Pageable);
        let entry = request.entry(0, address as u64, view);
        request.entries.push(entry);
        request
    }

    fn entry(&mut self, store: u32, offset: u64, view: View<'_>) -> Entry {
        let memory = self.memory_numbers.number((Arc::as_ptr(view.memory()) as usize, 0), || {
            self.memories.push(Arc::clone(view.memory()));
            self.memories.len() - 1
        });
        let (address, len, place) = (view.address(), view.size(), view.memory().place());
        let rows = Rows { len, pitch: len as u64 };
        let is_foreign = view.memory().is_foreign();
        Entry {
            store,
            memory,
            offset,
            address,
            len,
            rows,
            place,
            is_foreign,
            exact: false,
            rejected: false,
        }
    }

    /// Adds an entry and returns its index. One that is invalid fails alone, when the request runs.
    pub fn push(&mut self, item: Item<'_>) -> usize {
        let store =
            self.store_numbers.number((Arc::as_ptr(item.file) as usize, item.policy as u8), || {
                self.stores.push(Store::File(Access::new(
                    item.file,
                    item.policy,
                    self.engine.worker_count(),
                )));
                self.stores.len() - 1
            });
        let mut entry = Entry { exact: item.exact, ..self.entry(store, item.offset, item.view) };
        if let Some(rows) = item.rows.filter(|rows| rows.pitch != rows.len as u64) {
            entry.rows = rows;
        }
        let ranges = self.ranges.saturating_add(entry.len / entry.rows.len.max(1));
        let checked = match item.check(self.direction) {
            Ok(()) if !Arc::ptr_eq(item.view.engine(), &self.engine) => {
                Err(Error::DeviceMismatch("batch and buffer"))
            }
            Ok(()) if ranges > MAX_RANGES => Err(error::invalid(
                "request",
                format!("it has more than {MAX_RANGES} ranges or rows"),
            )),
            other => other,
        };
        let index = self.entries.len();
        match (checked, &mut self.stores[store as usize]) {
            (Err(cause), _) => {
                entry.rejected = true;
                self.rejections.insert(index, cause);
            }
            (Ok(()), Store::File(access)) if entry.is_live() => {
                access.include(entry.hull(), entry.len);
                self.ranges = ranges;
            }
            _ => {}
        }
        self.entries.push(entry);
        index
    }

    /// The engine that will run it.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// How many entries there are.
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The entries that have bytes to move, with their indexes.
    pub(crate) fn live(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().enumerate().filter(|(_, entry)| entry.is_live())
    }

    /// Says which entry `cause` stopped, and how far that had come.
    pub(crate) fn failure(&self, index: usize, done: usize, cause: Error) -> Error {
        let Entry { store, offset, len, .. } = self.entries[index];
        let Store::File(access) = &self.stores[store as usize] else { return cause };
        let (path, cause) = (Arc::clone(access.file.path()), Arc::new(cause));
        Error::Transfer { direction: self.direction, path, offset, len, done, cause }
    }

    /// The error for a request that is refused as a whole.
    pub(crate) fn refusal(&self, cause: Error) -> Error {
        if self.single { self.failure(0, 0, cause) } else { cause }
    }

    /// How the request uses its buffers, and how its files.
    pub(crate) fn uses(direction: Direction) -> (Use, Use) {
        match direction {
            Direction::Read => (Use::Exclusive, Use::Shared),
            Direction::Write => (Use::Shared, Use::Exclusive),
        }
    }
}
