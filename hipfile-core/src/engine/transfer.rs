//! A request while it runs. It owns the files and buffers until its last part has ended.
//!
//! Each backend's share is a part. A part first *settles*, when its results are final, and then
//! *retires*, when nothing touches the buffers for it any more. On a stream, the first comes before
//! the stream is released, so that later work there sees the outcome.

use std::mem;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Engine;
use super::ordered::late::Late;
use super::tally::Tally;
use crate::base::error::{Direction, Error, Result};
use crate::device::gpu::{Activity, Busy};
use crate::device::memory::Memory;
use crate::order::completion::{Completion, Outcome};
use crate::order::faults::{Faults, Upstream};
use crate::order::ledger::Footprint;
use crate::plan::pieces::Extent;
use crate::plan::request::{Request, Store};

/// Runs when a request's outcome is final, before its stream moves on. It must not block.
pub type Hook = Box<dyn FnOnce(&Outcome) + Send>;

/// What a stream-ordered request knows from the moment it was queued.
pub(super) struct Turn {
    pub(super) faults: Arc<Faults>,
    pub(super) upstream: Upstream,
    /// Each file's length. A read's copies inside it are queued as certain.
    pub(super) lengths: Vec<Result<u64>>,
    pub(super) late: Option<Late>,
    /// The stream has our work on it, even if its handle is one that we may not ask about.
    pub(super) _busy: Busy<Arc<Activity>>,
}

#[derive(Default)]
pub(super) struct Held {
    pub(super) memories: Vec<Arc<Memory>>,
    pub(super) claims: Vec<Footprint>,
    pub(super) hook: Option<Hook>,
    settled: Option<Outcome>,
}

pub(super) struct Transfer {
    pub(super) request: Request,
    pub(super) serial: u64,
    pub(super) tally: Tally,
    pub(super) completion: Arc<Completion>,
    pub(super) turn: Option<Turn>,
    pub(super) held: Mutex<Held>,
    pub(super) span: tracing::Span,
    /// Whether it counts against the limit on background requests.
    pub(super) background: bool,
    /// Taken by whoever starts the request, or cancels it first.
    pub(super) started: AtomicBool,
    /// Whether a late refusal of the direct path has been counted.
    pub(super) fell_back: AtomicBool,
    begun: OnceLock<Vec<Result<u64>>>,
    stopped: OnceLock<Error>,
    unsettled: AtomicUsize,
    unretired: AtomicUsize,
}

/// The length of each of a read's files, as it is now.
pub(super) fn lengths(request: &Request) -> Vec<Result<u64>> {
    let length = |store: &Store| match store {
        Store::File(access) if request.direction == Direction::Read => access.file.current_len(),
        _ => Ok(u64::MAX),
    };
    request.stores.iter().map(length).collect()
}

impl Transfer {
    /// It starts with one part, its submitter's.
    pub(super) fn new(mut request: Request, turn: Option<Turn>, background: bool) -> Arc<Self> {
        request.entries.shrink_to_fit();
        let (direction, entries) = (request.direction, request.entries.len());
        let bytes = || request.entries.iter().map(|entry| entry.len).sum::<usize>();
        Arc::new(Self {
            span: tracing::debug_span!("request", %direction, entries, bytes = bytes(), ordered = turn.is_some()),
            serial: crate::order::next_serial(),
            tally: Tally::new(&request),
            completion: Arc::default(),
            held: Mutex::new(Held {
                memories: mem::take(&mut request.memories),
                ..Held::default()
            }),
            started: AtomicBool::new(turn.is_some()),
            fell_back: AtomicBool::new(false),
            begun: OnceLock::new(),
            stopped: OnceLock::new(),
            unsettled: 1.into(),
            unretired: 1.into(),
            request,
            turn,
            background,
        })
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.request.engine
    }

    pub(super) fn late(&self) -> Option<&Late> {
        self.turn.as_ref()?.late.as_ref()
    }

    pub(super) fn direction(&self) -> Direction {
        self.request.direction
    }

    pub(super) fn claim(&self, footprints: Vec<Footprint>) {
        let mut held = self.held.lock();
        held.claims = footprints;
        held.claims.retain(|footprint| !footprint.ranges.is_empty());
        held.claims.iter().for_each(|footprint| footprint.claim(self.serial, &self.completion));
    }

    /// Looks at the world as the request's turn comes, once. Returns each file's length.
    pub(super) fn begin(&self) -> &[Result<u64>] {
        self.begun.get_or_init(|| {
            if let Some(cause) = self.turn.as_ref().and_then(|turn| turn.upstream.failure()) {
                self.stop(Error::Poisoned(Arc::new(cause)));
            }
            let lengths = lengths(&self.request);
            if let Some(late) = self.late() {
                late.resolve(&self.request, &self.tally, &lengths[0]);
                return lengths;
            }
            let whole = |(store, len): (&Store, &Result<u64>)| match (store, len) {
                (Store::File(access), Ok(len)) => access.fits(*len),
                _ => false,
            };
            if self.turn.is_none() && self.request.stores.iter().zip(&lengths).all(whole) {
                return lengths;
            }
            for (index, entry) in self.request.live() {
                let now = &lengths[entry.store as usize];
                let then =
                    self.turn.as_ref().map_or(now, |turn| &turn.lengths[entry.store as usize]);
                match (then, now) {
                    (Err(cause), _) | (_, Err(cause)) => self.tally.fail(index, 0, cause),
                    (Ok(then), Ok(now)) => match entry.available(*now) {
                        count if count == entry.len => {}
                        count if count < entry.available(*then) => {
                            self.tally.fail(index, count, &Error::FileShrank)
                        }
                        count if entry.exact => {
                            self.tally.fail(index, count, &Error::UnexpectedEof)
                        }
                        count => self.tally.end(index, count),
                    },
                }
            }
            lengths
        })
    }

    /// Fails each piece that has not started.
    pub(super) fn stop(&self, cause: Error) {
        let _ = self.stopped.set(cause);
    }

    pub(super) fn stopped(&self) -> Option<&Error> {
        self.stopped.get()
    }

    /// Fails the whole request, and what had seemed to arrive with it.
    pub(super) fn void(&self, cause: &Error) {
        self.stop(cause.clone());
        let mut held = self.held.lock();
        for (index, _) in self.request.live() {
            self.tally.fail(index, 0, cause);
        }
        if held.settled.as_ref().is_some_and(|outcome| outcome.errors.is_empty()) {
            held.settled = Some(self.conclude());
        }
    }

    /// Where `extent` starts in its entry.
    pub(super) fn position(&self, extent: &Extent) -> usize {
        extent.address - self.request.entries[extent.entry as usize].address
    }

    /// How many of an extent's bytes still count.
    pub(super) fn wanted(&self, extent: &Extent) -> usize {
        self.tally
            .limit(extent.entry as usize)
            .saturating_sub(self.position(extent))
            .min(extent.len as usize)
    }

    /// Fails an extent after `done` of its bytes, unless the rest no longer counts.
    pub(super) fn fail(&self, extent: &Extent, done: usize, cause: &Error) {
        if done < self.wanted(extent) {
            self.tally.fail(extent.entry as usize, self.position(extent) + done, cause);
        }
    }

    pub(super) fn fail_all(&self, extents: &[Extent], cause: &Error) {
        extents.iter().for_each(|extent| self.fail(extent, 0, cause));
    }

    /// Adds a part. The caller holds one that has not settled.
    pub(super) fn add_part(&self) {
        self.unsettled.fetch_add(1, Relaxed);
        self.unretired.fetch_add(1, Relaxed);
    }

    /// Works out the outcome, and tells the stream.
    fn conclude(&self) -> Outcome {
        let outcome = self.tally.outcome(&self.request);
        let error = outcome.first_error();
        if let Some(error) = error {
            tracing::debug!(parent: &self.span, %error, "request failed");
        }
        if let Some(Turn { faults, .. }) = &self.turn {
            match (self.direction(), error) {
                (Direction::Read, _) => faults.read_ended(self.serial, error),
                (Direction::Write, Some(error)) => faults.failed(error),
                (Direction::Write, None) => {}
            }
            if error.is_some() {
                self.engine().note_failing(faults);
            }
        }
        outcome
    }

    pub(super) fn settle_part(&self) {
        if self.unsettled.fetch_sub(1, AcqRel) == 1 {
            let mut held = self.held.lock();
            let outcome = self.conclude();
            if let Some(hook) = held.hook.take() {
                hook(&outcome);
            }
            held.settled = Some(outcome);
        }
    }

    pub(super) fn retire_part(&self) {
        if self.unretired.fetch_sub(1, AcqRel) == 1 {
            let Held { memories, claims, settled, .. } = mem::take(&mut *self.held.lock());
            // Whoever sees the outcome and drops a buffer must be its last owner.
            drop(memories);
            if self.background {
                self.engine().background_count.fetch_sub(1, Relaxed);
            }
            let outcome = settled.unwrap_or_else(|| self.tally.outcome(&self.request));
            self.completion.publish(outcome, &self.engine().gpu);
            claims.iter().for_each(|claim| claim.release(self.serial));
        }
    }

    pub(super) fn end_part(&self) {
        self.settle_part();
        self.retire_part();
    }
}

/// Counts a job's pieces out, in order, and back in.
#[derive(Debug)]
pub(super) struct Countdown {
    total: usize,
    next: AtomicUsize,
    left: AtomicUsize,
}

impl Countdown {
    pub(super) fn new(total: usize) -> Self {
        Self { total, next: 0.into(), left: total.into() }
    }

    /// The next one, if any is left. Only a job's `offer` hands out, under the scheduler's lock.
    pub(super) fn next(&self) -> Option<usize> {
        Some(self.next.load(Relaxed)).filter(|next| *next < self.total)
    }

    pub(super) fn take_one(&self) -> usize {
        self.next.fetch_add(1, Relaxed)
    }

    pub(super) fn take_rest(&self) -> std::ops::Range<usize> {
        self.next.swap(self.total, Relaxed)..self.total
    }

    /// Notes that `count` pieces have ended. Returns true after the last.
    pub(super) fn finish(&self, count: usize) -> bool {
        self.left.fetch_sub(count, AcqRel) == count
    }
}
