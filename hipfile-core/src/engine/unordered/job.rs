//! One backend's part of a request that holds no stream, as the workers see it.
//!
//! A staged piece gets a slot. For a read, a worker fills it and the pump then copies it to the
//! device. For a write, the pump fetches it first and a worker then drains it. A lent job stages the
//! pieces that it does not [lend](super::lending).

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;

use super::Unordered;
use crate::backend::{Frontier, Lent, Piece, Work};
use crate::base::error::{Error, Result};
use crate::base::thread::Task;
use crate::base::{Backend, Direction, Priority};
use crate::device::Way;
use crate::engine::pump::Load;
use crate::engine::transfer::Part;
use crate::order::Precedence;
use crate::plan::Plan;
use crate::pool::{Block, Job, Offer};

/// How many of a write's pieces are fetched ahead of the workers. Fetching is several times as
/// fast as any file takes bytes, so a few hide it and leave the other slots free.
const FETCH_AHEAD: usize = 6;

/// A piece, by its index in the plan, and its slot.
struct Slotted {
    index: usize,
    slot: Block,
}

/// The pieces that no worker has been given yet.
#[derive(Default)]
struct Backlog {
    /// Those that have no slot either.
    untouched: Range<usize>,
    /// How many of a write's pieces have a slot, fetched or not.
    ahead: usize,
    fetched: VecDeque<Slotted>,
    frontier: Frontier,
    /// No worker will ask for another piece.
    is_abandoned: bool,
}

/// Its part ends when it is dropped, which is after its last piece.
pub(super) struct UnorderedJob {
    pub(super) unordered: Arc<Unordered>,
    /// It is only `None` during the drop.
    part: Option<Part>,
    pub(super) backend: Backend,
    pub(super) needs_staging: bool,
    pub(super) plan: Plan,
    backlog: Mutex<Backlog>,
    ended_pieces: AtomicUsize,
    slot_cursor: AtomicUsize,
    pub(super) has_stopped_lending: AtomicBool,
}

impl UnorderedJob {
    pub(super) fn new(
        unordered: &Arc<Unordered>,
        part: Part,
        backend: Backend,
        plan: Plan,
    ) -> Self {
        let backlog = Backlog { untouched: 0..plan.piece_count(), ..Backlog::default() };
        Self {
            unordered: Arc::clone(unordered),
            part: Some(part),
            backend,
            needs_staging: unordered.common.backends.get(backend).needs_staging(),
            plan,
            backlog: Mutex::new(backlog),
            ended_pieces: AtomicUsize::new(0),
            slot_cursor: AtomicUsize::new(0),
            has_stopped_lending: AtomicBool::new(false),
        }
    }

    fn part(&self) -> &Part {
        self.part.as_ref().expect("the job has not been dropped")
    }

    pub(super) fn work(&self) -> &Work {
        &self.part().work
    }

    pub(super) fn work_priority(&self) -> Priority {
        self.request().priority()
    }

    pub(super) fn end_pieces(&self, count: usize) {
        self.ended_pieces.fetch_add(count, Relaxed);
    }

    /// Ends some pieces here, and starts a staged job for them.
    pub(super) fn hand_to_staged_job(&self, pieces: Range<usize>) {
        let plan = self.plan.copy_of(pieces.clone());
        let job = Self::new(&self.unordered, self.part().split(), Backend::Staged, plan);
        self.unordered.common.workers.submit(Arc::new(job));
        self.end_pieces(pieces.len());
    }

    /// Runs a piece, and finds other backends for whatever this one hands back.
    fn run(&self, index: usize, slot: Option<&Block>) {
        let backends = &self.unordered.common.backends;
        let work = self.work();
        let extents = self.plan.piece(index);
        let staging = slot.map(Block::bytes);
        let piece = Piece { work, extents, staging, delivery: None };
        let backend = if staging.is_some() { Backend::Staged } else { self.backend };
        for leftover in backends.run(backend, &piece) {
            if self.unordered.start_jobs(self.part(), &backends.reroute(work, &leftover)).is_err() {
                leftover.give_up(work);
            }
        }
    }

    /// Has the pump copy the bytes of a piece that still count, and then call `next`.
    fn copy(self: Arc<Self>, way: Way, piece: Slotted, next: fn(&Self, Slotted)) {
        let Slotted { index, slot } = piece;
        let segments = self.work().wanted_segments(slot.offset(), self.plan.piece(index));
        let priority = self.work_priority();
        let pump = Arc::clone(&self.unordered.common.pump);
        // A write is fetched with the backlog locked, and a worker waits for each piece.
        let is_followed = way == Way::ToDevice && !self.backlog.lock().untouched.is_empty();
        let done = Box::new(move |slot, result: Result<()>| {
            if let Err(cause) = result {
                self.work().fail_all(self.plan.piece(index), &cause);
            }
            next(&self, Slotted { index, slot });
        });
        pump.copy(Load { way, priority, slot, segments, is_followed, done });
    }

    /// A free slot, unless the request has been stopped. With none ever to be had, it is stopped.
    pub(super) fn lease_slot(&self, filler: Option<usize>) -> Option<Block> {
        let work = self.work();
        if work.stopped().is_some() {
            return None;
        }
        let leased = self.unordered.slots.lease(self.work_priority(), filler, &self.slot_cursor);
        leased.map_err(|cause| work.stop(cause)).ok().flatten()
    }

    /// The next piece with a slot for it.
    fn slot_next(&self, backlog: &mut Backlog, filler: Option<usize>) -> Option<Slotted> {
        if backlog.untouched.is_empty() {
            return None;
        }
        let slot = self.lease_slot(filler)?;
        Some(Slotted { index: backlog.untouched.next()?, slot })
    }

    fn next_unstaged(self: Arc<Self>, backlog: &mut Backlog) -> Option<Task> {
        let index = backlog.untouched.next()?;
        Some(Box::new(move || {
            self.run(index, None);
            self.end_pieces(1);
        }))
    }

    fn next_staged_read(self: Arc<Self>, backlog: &mut Backlog, worker: usize) -> Option<Task> {
        let piece = self.slot_next(backlog, Some(worker))?;
        Some(Box::new(move || {
            self.run(piece.index, Some(&piece.slot));
            self.copy(Way::ToDevice, piece, |job, _| job.end_pieces(1));
        }))
    }

    /// A window if one can be lent now, or else a piece to stage.
    fn next_of_lent(
        self: &Arc<Self>,
        lent: &Lent,
        backlog: &mut Backlog,
        worker: usize,
    ) -> Option<Task> {
        let job = Arc::clone(self);
        let may_lend = !self.has_stopped_lending.load(Relaxed) && self.work().stopped().is_none();
        if may_lend
            && let Some(window) = lent.next_window(
                self.work(),
                &self.plan,
                backlog.untouched.clone(),
                &mut backlog.frontier,
            )
        {
            backlog.untouched.start = window.shape.pieces.end;
            return Some(Box::new(move || job.lend(window)));
        }
        let filler = lent.admit_filler()?;
        let piece = self.slot_next(backlog, Some(worker))?;
        Some(Box::new(move || {
            let bytes = job.plan.piece(piece.index).iter().map(|extent| extent.len as usize).sum();
            filler.time(bytes, || job.run(piece.index, Some(&piece.slot)));
            job.copy(Way::ToDevice, piece, |job, _| job.end_pieces(1));
        }))
    }

    fn next_staged_write(self: Arc<Self>, backlog: &mut Backlog) -> Option<Task> {
        let fetched = backlog.fetched.pop_front().inspect(|_| backlog.ahead -= 1);
        while backlog.ahead < FETCH_AHEAD
            && let Some(piece) = self.slot_next(backlog, None)
        {
            backlog.ahead += 1;
            Arc::clone(&self).copy(Way::ToHost, piece, Self::note_fetched);
        }
        let piece = fetched?;
        Some(Box::new(move || {
            // Extents whose copy failed no longer count, and are not written.
            self.run(piece.index, Some(&piece.slot));
            drop(piece);
            self.end_pieces(1);
        }))
    }

    fn note_fetched(&self, piece: Slotted) {
        let mut backlog = self.backlog.lock();
        if backlog.is_abandoned {
            self.fail_unstarted(piece.index..piece.index + 1);
        } else {
            backlog.fetched.push_back(piece);
        }
    }

    /// Ends pieces of a request that has been stopped.
    pub(super) fn fail_unstarted(&self, pieces: Range<usize>) {
        let cause = self.work().stopped().unwrap_or(&Error::Cancelled);
        self.work().fail_all(self.plan.pieces(pieces.clone()), cause);
        self.end_pieces(pieces.len());
    }

    /// If the request has been stopped: one task that fails all the pieces that have no slot.
    fn fail_the_rest(self: Arc<Self>, backlog: &mut Backlog) -> Option<Task> {
        self.work().stopped().filter(|_| !backlog.untouched.is_empty())?;
        let rest = std::mem::take(&mut backlog.untouched);
        Some(Box::new(move || self.fail_unstarted(rest)))
    }
}

impl Job for UnorderedJob {
    fn request(&self) -> &Precedence {
        &self.part().completion.precedence
    }

    fn sequence(&self) -> Option<u64> {
        self.work().request.sequence
    }

    fn abandon(&self) {
        let mut backlog = self.backlog.lock();
        backlog.is_abandoned = true;
        let untouched = std::mem::take(&mut backlog.untouched);
        let fetched = std::mem::take(&mut backlog.fetched);
        drop(backlog);
        self.fail_unstarted(untouched);
        fetched.into_iter().for_each(|piece| self.fail_unstarted(piece.index..piece.index + 1));
    }

    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let backlog = &mut *self.backlog.lock();
        let job = Arc::clone(&self);
        let task = match self.work().request.direction {
            _ if !self.needs_staging => job.next_unstaged(backlog),
            Direction::Read => match self.lent() {
                Some(lent) => self.next_of_lent(lent, backlog, worker),
                None => job.next_staged_read(backlog, worker),
            },
            Direction::Write => job.next_staged_write(backlog),
        };
        match task.or_else(|| Arc::clone(&self).fail_the_rest(backlog)) {
            None => Offer::Later,
            Some(task) if backlog.untouched.is_empty() && backlog.ahead == 0 => Offer::Last(task),
            Some(task) => Offer::Piece(task),
        }
    }
}

impl Drop for UnorderedJob {
    fn drop(&mut self) {
        // After a panic, some piece has not ended. Dropping the part then fails the request.
        let all_ended = *self.ended_pieces.get_mut() == self.plan.piece_count();
        let Some(part) = self.part.take().filter(|_| all_ended) else { return };
        let common = &self.unordered.common;
        let is_read = part.work.request.direction == Direction::Read;
        let needs_acquire = is_read && common.backends.get(self.backend).reaches_device();
        let unordered = Arc::clone(&self.unordered);
        let plan = std::mem::take(&mut self.plan);
        if !needs_acquire {
            return unordered.finish(part, plan);
        }
        common.pump.acquire(move |acquired| {
            if let Err(cause) = acquired {
                part.void(&cause);
            }
            unordered.finish(part, plan);
        });
    }
}
