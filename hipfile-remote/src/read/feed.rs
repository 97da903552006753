//! One job's wanted ranges, and its pieces while they fill.
//!
//! Each range ends exactly once, with its bytes or with a failure. A piece is delivered with its last.

use std::any::Any;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Instant;

use hipfile_core::base::error::{Error, Result};
use hipfile_core::base::{Priority, next_serial};
use hipfile_core::store::supply::{
    Consumer, Delivery, Manifest, PieceOrder, StoreFailure, Supply, Wanted,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Dispatcher;
use super::buffer::PieceBuffer;
use crate::object::Object;

/// Ranges this close are fetched together. A request's wait would bring ten times as many bytes, but
/// a rank that skips seven eighths of each tensor should not pay for those.
const MOST_GAP: u64 = 256 << 10;

/// The bytes between a range and the one before it, if one request should fetch both.
pub(super) fn gap_before(wanted: &[Wanted], range: usize) -> Option<u64> {
    let before = wanted[range.checked_sub(1)?];
    let this = wanted.get(range).filter(|this| this.store == before.store)?;
    this.offset.checked_sub(before.end()).filter(|gap| *gap <= MOST_GAP)
}

#[derive(Default)]
struct Piece {
    /// How many of its ranges have not ended.
    unended: u32,
    buffer: Option<PieceBuffer>,
    failures: Vec<StoreFailure>,
}

pub(super) struct Feed {
    pub(super) serial: u64,
    pub(super) dispatcher: &'static Dispatcher,
    pub(super) order: PieceOrder,
    pub(super) started_at: Instant,
    /// By their indexes among the request's stores.
    objects: Vec<Option<Arc<Object>>>,
    /// None is empty, or passes the end of its object.
    pub(super) wanted: Vec<Wanted>,
    /// The bytes that cross the network for them, with the gaps that are fetched too.
    pub(super) traffic: u64,
    /// The bytes of each piece's delivery.
    pub(super) piece_lens: Vec<u32>,
    pieces: Vec<Mutex<Piece>>,
    /// How many pieces have been delivered.
    delivered: AtomicUsize,
    consumer: Mutex<Option<Arc<dyn Consumer>>>,
    pub(super) is_stopped: watch::Sender<bool>,
}

impl Feed {
    pub(super) fn new(dispatcher: &'static Dispatcher, manifest: Manifest) -> Self {
        let Manifest { stores, mut wanted, pieces, order, consumer } = manifest;
        let as_object = |store| Arc::<dyn Any + Send + Sync>::downcast::<Object>(store).ok();
        let objects: Vec<_> = stores.into_iter().map(|store| as_object(store as _)).collect();
        wanted.retain_mut(|range| {
            let len = objects[range.store as usize].as_ref().map_or(0, |object| object.size());
            range.len = len.saturating_sub(range.offset).min(range.len.into()) as u32;
            range.len > 0
        });
        let mut piece_lens = vec![0; pieces];
        let mut pieces: Vec<Mutex<Piece>> = (0..pieces).map(|_| Mutex::default()).collect();
        for range in &wanted {
            piece_lens[range.piece as usize] = range.position + range.len;
            pieces[range.piece as usize].get_mut().unended += 1;
        }
        let traffic_of = |(index, range): (usize, &Wanted)| {
            u64::from(range.len) + gap_before(&wanted, index).unwrap_or(0)
        };
        Self {
            traffic: wanted.iter().enumerate().map(traffic_of).sum(),
            serial: next_serial(),
            dispatcher,
            order,
            started_at: Instant::now(),
            objects,
            wanted,
            piece_lens,
            pieces,
            delivered: AtomicUsize::new(0),
            consumer: Mutex::new(Some(consumer)),
            is_stopped: watch::Sender::new(false),
        }
    }

    pub(super) fn priority(&self) -> Priority {
        self.consumer.lock().as_ref().map_or(Priority::Low, |consumer| consumer.priority())
    }

    pub(super) fn delivered(&self) -> usize {
        self.delivered.load(Acquire)
    }

    /// The object of the range with this index.
    pub(super) fn object_of(&self, range: usize) -> &Arc<Object> {
        let object = &self.objects[self.wanted[range].store as usize];
        object.as_ref().expect("only an object has ranges that are not empty")
    }

    /// Passes on or stores bytes of a range, from `offset` of its object on. Its piece must have been
    /// reserved.
    pub(super) fn fill(&self, range: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let range = self.wanted[range];
        let consumer = self.consumer.lock().clone();
        if consumer.is_some_and(|consumer| consumer.take(&range, offset, bytes)) {
            return Ok(());
        }
        let mut piece = self.pieces[range.piece as usize].lock();
        let buffer = match &mut piece.buffer {
            Some(buffer) => buffer,
            none => {
                let len = self.piece_lens[range.piece as usize] as usize;
                none.insert(PieceBuffer::new(len, || self.dispatcher.take_spare())?)
            }
        };
        let start = range.position as usize + (offset - range.offset) as usize;
        buffer.bytes_mut()[start..start + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Ends a range, which has all of its bytes unless it has a `failure`.
    pub(super) fn end(&self, range: usize, failure: Option<&Error>) {
        let Wanted { piece: index, store, .. } = self.wanted[range];
        let mut piece = self.pieces[index as usize].lock();
        if let Some(cause) = failure
            && !piece.failures.iter().any(|known| known.store == store)
        {
            piece.failures.push(StoreFailure { store, cause: cause.clone() });
        }
        piece.unended -= 1;
        if piece.unended == 0 {
            let whole = mem::take(&mut *piece);
            drop(piece);
            self.deliver(index as usize, whole);
        }
    }

    pub(super) fn fail(&self, ranges: Range<usize>, cause: &Error) {
        ranges.for_each(|range| self.end(range, Some(cause)));
    }

    /// Delivers the pieces that want nothing of any object.
    pub(super) fn deliver_empty_pieces(&self) {
        let empty = self.piece_lens.iter().enumerate().filter(|(_, len)| **len == 0);
        empty.for_each(|(index, _)| self.deliver(index, Piece::default()));
    }

    fn deliver(&self, index: usize, piece: Piece) {
        let mut slot = self.consumer.lock();
        let is_last = self.delivered.fetch_add(1, AcqRel) + 1 == self.pieces.len();
        // The consumer's request ends only once we have let go of it.
        let consumer = if is_last { slot.take() } else { slot.clone() };
        drop(slot);
        let Piece { buffer, failures, .. } = piece;
        let lease = Lease { dispatcher: self.dispatcher, feed: self.serial, piece: index, buffer };
        if let Some(consumer) = consumer {
            consumer.deliver(index, Delivery { bytes: Box::new(lease), failures });
        }
    }
}

impl Supply for Feed {
    fn make_due(self: Arc<Self>) {
        self.dispatcher.make_due(self.serial);
    }

    fn reconsider(self: Arc<Self>) {
        self.dispatcher.reconsider(self.serial);
    }

    fn stop(self: Arc<Self>) {
        if self.is_stopped.send_replace(true) {
            return;
        }
        let unstarted = self.dispatcher.withdraw(self.serial, |_| true);
        self.dispatcher.spawn(async move { self.fail(unstarted, &Error::Cancelled) });
    }
}

/// A delivered piece's buffer, which goes back to the dispatcher when this is dropped.
struct Lease {
    dispatcher: &'static Dispatcher,
    feed: u64,
    piece: usize,
    buffer: Option<PieceBuffer>,
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], PieceBuffer::bytes)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.dispatcher.release(self.feed, self.piece, self.buffer.take());
    }
}
