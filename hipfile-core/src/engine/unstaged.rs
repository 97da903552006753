//! Jobs that need no slot: pieces that go to a pinned buffer in place, or to the device directly.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::piece::{self, Host};
use super::scheduler::{Job, Offer, Scheduler};
use super::transfer::{Countdown, Transfer};
use super::{Engine, direct};
use crate::base::error::Direction;
use crate::plan::pieces::{Extent, Plan};
use crate::plan::score::Backend;

impl Engine {
    /// Direct calls go through the driver, so they have threads of their own.
    pub(super) fn scheduler(&self, backend: Backend) -> &Scheduler {
        if backend == Backend::Direct { &self.direct.workers } else { &self.workers }
    }
}

/// Moves one piece of a backend that needs no staging.
pub(super) fn run_piece(transfer: &Arc<Transfer>, backend: Backend, extents: &[Extent]) {
    match backend {
        Backend::Direct => direct::run_piece(transfer, extents),
        // SAFETY: no staging memory is involved.
        _ => unsafe { piece::run(transfer, extents, Host::InPlace) },
    }
}

struct Unstaged {
    transfer: Arc<Transfer>,
    backend: Backend,
    plan: Plan,
    pieces: Countdown,
}

/// Starts a part of `transfer`. Its backend's workers are running.
pub(super) fn start(transfer: &Arc<Transfer>, backend: Backend, plan: Plan) {
    transfer.add_part();
    let pieces = Countdown::new(plan.piece_count());
    let job = Unstaged { transfer: Arc::clone(transfer), backend, plan, pieces };
    transfer.engine().scheduler(backend).submit(Arc::new(job), transfer.request.priority);
}

impl Unstaged {
    fn end(&self) {
        if self.backend != Backend::Direct || self.transfer.direction() != Direction::Read {
            return self.transfer.end_part();
        }
        let transfer = Arc::clone(&self.transfer);
        self.transfer.engine().pump.acquire(move |acquired| {
            if let Err(cause) = acquired {
                transfer.void(&cause);
            }
            transfer.end_part();
        });
    }
}

impl Job for Unstaged {
    fn offer(self: Arc<Self>, _worker: usize) -> Offer {
        if self.pieces.next().is_none() {
            return Offer::Exhausted;
        }
        let index = self.pieces.take_one();
        Offer::Piece(Box::new(move || {
            run_piece(&self.transfer, self.backend, self.plan.piece(index));
            if self.pieces.finish(1) {
                self.end();
            }
        }))
    }
}
