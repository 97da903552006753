//! Bytes that are fetched before a worker is given their piece.
//!
//! A network needs hundreds of requests under way, and some of them stall. Workers that waited for
//! those would hold threads and pinned slots. So a remote store has a [`Supplier`], which is told
//! of a whole job at once. It offers the bytes as they come, and delivers each piece when all of its
//! bytes have come.

use std::sync::{Arc, Weak};

use super::Store;
use crate::base::Priority;
use crate::base::error::Error;

/// The most bytes in a piece that is supplied. Each connection holds a partly filled piece, so they are
/// small. At half of this size, the fixed cost of each piece outweighs the memory saved.
pub const SUPPLIED_PIECE: usize = 512 << 10;

/// Fetches the bytes of remote stores. A process has one.
pub trait Supplier: Sync {
    /// Starts on a job. Each of its pieces is delivered exactly once, from another thread, whatever
    /// happens. That goes for pieces that want nothing too.
    fn start(&'static self, manifest: Manifest) -> Weak<dyn Supply>;
}

/// What one job wants.
#[allow(missing_debug_implementations)]
pub struct Manifest {
    /// The request's stores, remote or not.
    pub stores: Vec<Arc<dyn Store>>,
    /// In the order of their pieces, and of their stores. They may pass a store's end.
    pub wanted: Vec<Wanted>,
    /// How many pieces the job has.
    pub pieces: usize,
    /// How the job takes them.
    pub order: PieceOrder,
    /// Who gets them. It is let go of with the last.
    pub consumer: Arc<dyn Consumer>,
}

/// Bytes that are contiguous in a store and in one piece's delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    /// The piece's index.
    pub piece: u32,
    /// An index of the manifest's stores.
    pub store: u32,
    /// Where they start in the store.
    pub offset: u64,
    /// Where they start in the delivery.
    pub position: u32,
    /// How many there are.
    pub len: u32,
    /// The index of the first of the piece's remote extents that they are for.
    pub first_extent: u32,
    /// How many of its extents they are for.
    pub extent_count: u32,
}

impl Wanted {
    /// The offset past the last byte.
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }
}

/// How a job takes the pieces that have been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceOrder {
    /// At once, in any order.
    AnyOrder,
    /// In order, and not before it is [due](Supply::make_due).
    InOrder,
}

/// A job, as its supplier sees it.
pub trait Consumer: Send + Sync {
    /// Its priority now. This must take no lock.
    fn priority(&self) -> Priority;

    /// Takes bytes of a range as they arrive, from `offset` of the store on, if it can do so without
    /// waiting. Otherwise they are in the piece's delivery.
    fn take(&self, _range: &Wanted, _offset: u64, _bytes: &[u8]) -> bool {
        false
    }

    /// Takes a piece. The supplier holds no lock meanwhile.
    fn deliver(self: Arc<Self>, piece: usize, delivery: Delivery);
}

/// A job's fetching. None of these calls blocks or delivers.
pub trait Supply: Send + Sync {
    /// Says that a stream now waits for the job.
    fn make_due(self: Arc<Self>);

    /// Says that the job's priority has changed.
    fn reconsider(self: Arc<Self>);

    /// Gives up the fetching. The remaining pieces are delivered as failures.
    fn stop(self: Arc<Self>);
}

/// One piece's bytes. Dropping it makes room for others.
#[allow(missing_debug_implementations)]
pub struct Delivery {
    /// Each wanted range at its position, unless its store has failed or has ended before it, or the
    /// consumer has taken it.
    pub bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    /// The stores that did not give all that the piece wants of them.
    pub failures: Vec<StoreFailure>,
}

/// Why a store did not give a piece its bytes.
#[derive(Clone, Debug)]
pub struct StoreFailure {
    /// An index of the manifest's stores.
    pub store: u32,
    /// What went wrong.
    pub cause: Error,
}
