//! Where bytes rest: the far end of a transfer, across from its buffer.
//!
//! A [`Store`] lives as long as its user keeps it. Each request that names it opens a [`Session`],
//! which moves bytes between the store and host memory. A store knows nothing of devices.

mod caching;
pub mod draft;
pub mod file;
pub mod in_order;
mod named;
mod pageable;
mod sums;
pub mod supply;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use self::caching::{CachePolicy, Caching};
use self::file::FileSession;
pub use self::in_order::InOrder;
pub(crate) use self::named::NamedFile;
pub(crate) use self::pageable::Pageable;
pub use self::sums::Sums;
use self::supply::Supplier;
use crate::base::error::{Error, Result};
use crate::base::{Direction, HostBytes, next_serial};

/// Equal for two stores that have the same bytes, such as two opens of one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoreId {
    /// The file system's device number.
    pub device: u64,
    /// The file's number there.
    pub inode: u64,
}

impl StoreId {
    /// An id that no open file has, and no other store.
    pub fn unique() -> Self {
        /// No file system has this device number.
        const NO_DEVICE: u64 = u64::MAX;
        Self { device: NO_DEVICE, inode: next_serial() }
    }
}

/// Refuses `reach` bytes at `offset` if they pass the largest offset.
#[inline]
pub fn check_reach(offset: u64, reach: u128) -> Result<()> {
    let overflows = u128::from(offset) + reach > i64::MAX as u128;
    if overflows { Err(Error::OffsetOverflow) } else { Ok(()) }
}

/// A place that keeps bytes at offsets.
pub trait Store: Any + fmt::Debug + Send + Sync {
    /// Its name in errors. Ordinary memory has none. Copies to and from that are not counted, and
    /// are made even behind a failed read.
    fn name(&self) -> Option<&Arc<Path>>;

    /// Tells it from other stores.
    fn id(&self) -> StoreId;

    /// Whether it is a file that a single request has named by its path. Such a file has no
    /// descriptor until a worker needs one, and the entries that write it succeed or fail together.
    fn is_by_path(&self) -> bool {
        false
    }

    /// Whether its last run judges all that a request has read of it, so that those entries succeed or
    /// fail together too.
    fn checks_reads(&self) -> bool {
        false
    }

    /// Whether it is written in the order of offsets. Its requests then run one after another, and
    /// the entries of each succeed or fail together.
    fn is_in_order(&self) -> bool {
        false
    }

    /// The bytes of its file that any request on it may use, if its offsets do not tell that.
    fn claim(&self) -> Option<Range<u64>> {
        // Requests to a store that is written in order must not pass each other.
        self.is_in_order().then_some(0..u64::MAX)
    }

    /// Whether it is on a server.
    fn is_remote(&self) -> bool {
        false
    }

    /// Who fetches its bytes ahead of the workers, if they take too long for a worker to wait.
    fn supplier(&self) -> Option<&'static dyn Supplier> {
        None
    }

    /// Hears that a write to it has failed, or been refused or stopped. This must not block.
    fn note_failed_write(&self, _cause: &Error) {}

    /// Refuses a transfer of `reach` bytes at `offset` that cannot be made whatever the store holds.
    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()>;

    /// The length as it is now, whatever is pending, or `u64::MAX` if only a read can tell.
    fn current_len(&self) -> Result<u64>;

    /// It is fastest if offsets and host addresses agree modulo this power of two.
    fn alignment(&self) -> usize;

    /// Begins one request's use of the store.
    fn open_session(self: Arc<Self>, demand: Demand) -> Box<dyn Session>;
}

/// Moves all of `run` on this thread, outside any request.
pub fn transfer_now(store: &Arc<dyn Store>, run: Run<'_>) -> Result<()> {
    let len = run.bytes.size();
    store.check(run.bytes.direction(), run.offset, len as u128)?;
    let mut demand = Demand::new(CachePolicy::Use);
    demand.include(run.range(), len);
    move_all(&*Arc::clone(store).open_session(demand), run)
}

fn move_all(session: &dyn Session, run: Run<'_>) -> Result<()> {
    let done = session.transfer(run).map_err(|stopped| stopped.cause)?;
    if done == run.bytes.size() { Ok(()) } else { Err(Error::UnexpectedEof) }
}

/// What one request asks of one store as a whole.
#[derive(Clone, Debug)]
pub struct Demand {
    /// Whether to use the page cache.
    pub policy: CachePolicy,
    /// How many threads share the request.
    pub threads: usize,
    /// Covers every range. It is empty if the ranges are not known yet.
    pub hull: Range<u64>,
    /// The sum of the ranges' lengths.
    pub bytes: u64,
    /// How many of those bytes are in host memory, and not on a device.
    pub host_bytes: u64,
}

impl Demand {
    pub(crate) fn new(policy: CachePolicy) -> Self {
        Self { policy, threads: 1, hull: 0..0, bytes: 0, host_bytes: 0 }
    }

    /// Adds `bytes` bytes that lie inside `range`.
    #[inline]
    pub(crate) fn include(&mut self, range: Range<u64>, bytes: usize) {
        self.hull = match self.bytes {
            0 => range,
            _ => self.hull.start.min(range.start)..self.hull.end.max(range.end),
        };
        self.bytes += bytes as u64;
    }
}

/// Bytes that are contiguous both in a store and in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// Where they start in the store.
    pub offset: u64,
    /// The host's end, which also says which way they move.
    pub bytes: HostBytes<'a>,
}

impl Run<'_> {
    fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes.size() as u64
    }
}

/// A run that failed.
#[derive(Debug)]
pub struct Stopped {
    /// How many of its first bytes were moved.
    pub done: usize,
    /// Why the rest were not.
    pub cause: Error,
}

/// One request's use of one store. Several workers call it at once.
pub trait Session: fmt::Debug + Send + Sync {
    /// Moves a run, and returns the count of bytes. Only a read that meets the end of the store
    /// gives a lower one, and it may then have changed the bytes past that count.
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped>;

    /// Moves several runs, and gives `ended` the index and the result of each.
    fn transfer_each(
        &self,
        runs: &[Run<'_>],
        ended: &mut dyn FnMut(usize, Result<usize, Stopped>),
    ) {
        for (index, run) in runs.iter().enumerate() {
            ended(index, self.transfer(*run));
        }
    }

    /// The session as a file's, for the ways to move bytes that need a descriptor.
    fn as_file(&self) -> Option<&FileSession> {
        None
    }
}
