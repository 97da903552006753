//! One backend's part of a stream-ordered request, as the workers see it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::handover::{Handover, HandoverState};
use super::inbox::Inbox;
use super::payload::Payload;
use super::protocol::Shape;
use super::turn::Turn;
use super::{Lane, Ordered, WatcherWaker};
use crate::backend::{Backends, SupplyHandle};
use crate::base::cpus;
use crate::base::thread::contain;
use crate::engine::transfer::{Part, Transfer};
use crate::order::Precedence;
use crate::pool::{Job, Offer, Workers};
use crate::store::supply::{PieceOrder, Supplier};

/// The fetching of a job's remote bytes. It begins before the job's turn, since an open object's
/// bytes never change.
struct Supplied {
    inbox: Arc<Inbox>,
    supply: Arc<SupplyHandle>,
}

/// The watcher keeps it until the stream has run its last entry. The fields are dropped in this
/// order, so that the ring and the lane are free by the time that the outcome is published.
pub(super) struct OrderedJob {
    /// A job with none moves nothing, and only begins the turn for the job behind it.
    pub(super) payload: Option<Payload>,
    pub(super) lane: Arc<Lane>,
    pub(super) turn: Arc<Turn>,
    pub(super) handover: Handover<Mutex<HandoverState>>,
    pub(super) workers: Arc<Workers>,
    supplied: Option<Supplied>,
    backends: Arc<Backends>,
    watcher: WatcherWaker,
    /// It ends with the last piece, before the stream is released.
    part: Mutex<Option<Part>>,
    pub(super) transfer: Arc<Transfer>,
}

impl OrderedJob {
    /// Adds a part to the request, and takes the lane's next values for it.
    pub(super) fn new(
        ordered: &Ordered,
        part: &Part,
        turn: &Arc<Turn>,
        lane: &Arc<Lane>,
        payload: Option<Payload>,
        supplier: Option<&'static dyn Supplier>,
    ) -> Arc<Self> {
        let common = &ordered.common;
        let shape = payload.as_ref().map_or(Shape::unstaged(1), |payload| payload.shape);
        let workers = payload
            .as_ref()
            .map_or(&common.workers, |payload| common.backends.get(payload.backend).workers());
        let supplied = payload.as_ref().zip(supplier).map(|(Payload { plan, .. }, supplier)| {
            let inbox = Inbox::new(&part.completion, workers);
            let precedence = &part.completion.precedence;
            let order = PieceOrder::InOrder;
            let supply = part.work.start_supply(supplier, plan, order, precedence, inbox.clone());
            Supplied { inbox, supply }
        });
        Arc::new(Self {
            supplied,
            lane: Arc::clone(lane),
            turn: Arc::clone(turn),
            handover: Handover::new(lane.next_protocol(shape)),
            workers: Arc::clone(workers),
            backends: Arc::clone(&common.backends),
            watcher: ordered.waker(),
            part: Mutex::new(Some(part.split())),
            transfer: Arc::clone(part),
            payload,
        })
    }

    /// Gives the job to the workers. Its turn has come.
    pub(super) fn start(self: Arc<Self>) {
        self.supplied.iter().for_each(|supplied| supplied.supply.make_due());
        self.workers.submit(Arc::clone(&self) as _);
    }

    fn run(&self, piece: usize) {
        let work = &self.transfer.work;
        let carry = || {
            self.turn.begin(work, &self.lane);
            if let Some(payload) = &self.payload {
                let delivery =
                    self.supplied.as_ref().and_then(|supplied| supplied.inbox.take(piece));
                payload.run(piece, delivery.as_ref(), &self.backends, work, &self.turn);
            }
        };
        // Whatever happens to the piece, it must end, or the stream would wait for ever.
        if let Err(panic) = contain(carry) {
            self.transfer.void(&panic);
        }
        let settle = || self.part.lock().take().into_iter().for_each(Part::finish);
        let words = self.lane.words();
        let has_released = self.handover.end_piece(&words, piece, settle);
        // Where CPUs are scarce, each wake-up of the watcher takes one from a worker.
        let needs_watcher = !cpus::are_scarce() || !self.handover.has_open_piece(words.progress());
        if has_released && needs_watcher {
            self.watcher.wake();
        }
    }

    /// Acts as if the stream had run all of the job's entries. It must have none left to run.
    pub(super) fn skip_entries(&self) {
        self.lane.words().skip_to(self.handover.protocol.end());
        self.watcher.wake();
    }
}

impl Job for OrderedJob {
    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let is_ready =
            |piece| self.supplied.as_ref().is_none_or(|supplied| supplied.inbox.has(piece));
        let Some(assigned) = self.handover.assign(&self.lane.words(), worker, is_ready) else {
            return Offer::Later;
        };
        let task = Box::new(move || self.run(assigned.piece));
        if assigned.is_last { Offer::Last(task) } else { Offer::Piece(task) }
    }

    fn request(&self) -> &Precedence {
        &self.transfer.completion.precedence
    }
}
