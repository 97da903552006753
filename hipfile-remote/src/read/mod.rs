//! Reading: the [supplier](hipfile_core::store::supply) for remote objects.
//!
//! Each job has a *feed*. The *dispatcher* cuts the feeds' ranges into *fetches*, and decides which
//! may start and take memory. A fetch is one ranged request, with its further attempts. It offers each
//! chunk of its body to the job, and keeps what the job cannot take in the piece's buffer. A piece is
//! delivered as soon as it is whole.

mod buffer;
mod dispatcher;
mod feed;
mod fetch;
mod scheduler;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use hipfile_core::base::Priority;
use hipfile_core::base::error::Result;
use hipfile_core::store::supply::{
    Consumer, Delivery, Manifest, PieceOrder, SUPPLIED_PIECE, Supplier, Wanted,
};

pub(crate) use self::dispatcher::Dispatcher;
pub(crate) use self::fetch::MOST_SKIPPED;
use crate::network::panicked;
use crate::object::Object;

/// A thread that is blocked until its bytes have come.
struct Caller(Sender<(usize, Delivery)>);

impl Consumer for Caller {
    fn priority(&self) -> Priority {
        Priority::Normal
    }

    fn deliver(self: Arc<Self>, piece: usize, delivery: Delivery) {
        let _ = self.0.send((piece, delivery));
    }
}

/// Fills `bytes` with a range that lies inside `object`.
pub(crate) fn read_exact(object: &Arc<Object>, bytes: &mut [u8], offset: u64) -> Result<()> {
    let mut pieces: Vec<_> = bytes.chunks_mut(SUPPLIED_PIECE).collect();
    if pieces.is_empty() {
        return Ok(());
    }
    let wanted = pieces.iter().enumerate().map(|(index, piece)| Wanted {
        piece: index as u32,
        store: 0,
        offset: offset + (index * SUPPLIED_PIECE) as u64,
        position: 0,
        first_extent: 0,
        extent_count: 0,
        len: piece.len() as u32,
    });
    let (sender, receiver) = mpsc::channel();
    let supply = object.origin.network.dispatcher.start(Manifest {
        stores: vec![Arc::clone(object) as _],
        wanted: wanted.collect(),
        pieces: pieces.len(),
        // Other feeds may be waiting for this caller, so the feed is made due and never waits for them.
        order: PieceOrder::InOrder,
        consumer: Arc::new(Caller(sender)),
    });
    supply.upgrade().into_iter().for_each(|supply| supply.make_due());
    for _ in 0..pieces.len() {
        let (index, delivery) = receiver.recv().map_err(|_| panicked())?;
        if let Some(failure) = delivery.failures.first() {
            return Err(failure.cause.clone());
        }
        let piece = &mut *pieces[index];
        piece.copy_from_slice(&(*delivery.bytes).as_ref()[..piece.len()]);
    }
    Ok(())
}
