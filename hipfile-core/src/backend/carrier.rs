//! What a backend is, and the one runner of pieces. A small call, a batch and a stream-ordered
//! request all move their bytes through [`Backends::run`].

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Counters, Lent, QueueCounter, Stats, Work};
use crate::base::error::{Error, Result};
use crate::base::thread::contain;
use crate::base::{Backend, Direction, HostBytes, Reason, Writable};
use crate::plan::{self, Bidder, Cut, Explanation, Extent, Plan, Request, Router, Routes, Span};
use crate::pool::Workers;
use crate::store::file::read_cold_runs;
use crate::store::supply::Delivery;
use crate::store::{Run, Session, Stopped};

/// A backend. By default it moves a piece between its stores and host memory.
pub(crate) trait Carrier: Bidder + fmt::Debug + Send + Sync {
    /// The threads that run its pieces.
    fn workers(&self) -> &Arc<Workers>;

    /// Whether each piece needs a pinned block, and a copy between that and the device.
    fn needs_staging(&self) -> bool {
        false
    }

    /// Whether it reaches device memory itself. A stream's progress must then not depend on the
    /// thread that runs a piece, and what it reads is not in the GPU's caches.
    fn reaches_device(&self) -> bool {
        false
    }

    /// The backend, if its jobs may lend their pieces in place of staging them.
    fn as_lent(&self) -> Option<&Lent> {
        None
    }

    /// Cuts the spans that it has won into pieces.
    fn plan(&self, spans: &[Span], cut: Cut) -> Plan {
        Plan::new(spans, cut)
    }

    /// Moves the bytes of a piece that still count, and tells the work of each failure.
    fn carry(&self, piece: &Piece<'_>) -> Carried {
        let bytes = match piece.delivery {
            Some(delivery) => piece.unpack(delivery),
            None => piece.move_through_host(),
        };
        Carried { bytes, leftovers: Vec::new() }
    }
}

/// One worker's task.
pub(crate) struct Piece<'a> {
    pub(crate) work: &'a Work,
    pub(crate) extents: &'a [Extent],
    /// Where it is staged, if its backend needs that. Nothing else uses these bytes meanwhile.
    pub(crate) staging: Option<Writable<'a>>,
    /// Its remote bytes, if they have been supplied.
    pub(crate) delivery: Option<&'a Delivery>,
}

/// What became of a piece.
#[derive(Debug, Default)]
pub(crate) struct Carried {
    pub(super) bytes: usize,
    pub(super) leftovers: Vec<Leftover>,
}

/// Bytes that a backend had won and then could not carry. Another may yet.
#[derive(Debug)]
pub(crate) struct Leftover {
    pub(super) span: Span,
    pub(super) backend: Backend,
    pub(super) reason: Reason,
    /// The entry's error if no other backend does.
    pub(super) failure: Error,
}

impl Leftover {
    pub(crate) fn give_up(&self, work: &Work) {
        work.fail(&Extent::new(self.span, 0), 0, &self.failure);
    }
}

/// One device's backends.
#[derive(Debug)]
pub(crate) struct Backends {
    carriers: Vec<Box<dyn Carrier>>,
    counters: Counters,
}

impl Backends {
    pub(crate) fn new(carriers: Vec<Box<dyn Carrier>>, counters: Counters) -> Self {
        Self { carriers, counters }
    }

    /// A backend that has won something.
    #[inline]
    pub(crate) fn get(&self, backend: Backend) -> &dyn Carrier {
        let found = self.carriers.iter().find(|carrier| carrier.backend() == backend);
        &**found.expect("only a listed backend can win")
    }

    pub(crate) fn stats(&self) -> Stats {
        self.counters.snapshot()
    }

    /// Where to count `request` in and out, if it is counted.
    #[inline]
    pub(crate) fn queue_counter(&self, request: &Request) -> Option<&Arc<QueueCounter>> {
        self.counters.queue(request)
    }

    pub(crate) fn explain(&self, request: &Request) -> Result<Explanation> {
        plan::explain(&self.carriers, request)
    }

    fn router<'a>(
        &'a self,
        work: &'a Work,
        store_len: &'a dyn Fn(u32) -> u64,
    ) -> Router<'a, dyn Carrier> {
        Router { bidders: &self.carriers, request: &work.request, mode: work.mode, store_len }
    }

    /// Routes the bytes that still count. `lengths` is empty if the stores' are not known.
    #[inline]
    pub(crate) fn route(&self, work: &Work, lengths: &[Result<u64>]) -> Routes {
        let store_len = |store: u32| match lengths.get(store as usize) {
            Some(measured) => *measured.as_ref().unwrap_or(&0),
            None => u64::MAX,
        };
        self.router(work, &store_len).route(|entry| work.limit(entry))
    }

    /// Routes the bytes that still count, and gives `start` the routes of each stretch in turn.
    pub(crate) fn route_by_stretches(
        &self,
        work: &Work,
        lengths: &[Result<u64>],
        mut start: impl FnMut(&Routes) -> Result<()>,
    ) -> Result<()> {
        let store_len = |store: u32| *lengths[store as usize].as_ref().unwrap_or(&0);
        let start_and_trace = |routes: &Routes| {
            start(routes)?;
            work.trace.event(|span| tracing::trace!(parent: span, "a stretch has been started"));
            Ok(())
        };
        self.router(work, &store_len).route_by_stretches(|entry| work.limit(entry), start_and_trace)
    }

    /// Takes `routes` as the way that the work goes: counts them, and fails what has no route.
    #[inline]
    pub(crate) fn commit(&self, work: &Work, routes: &Routes) {
        for unrouted in &routes.unrouted {
            let reason = unrouted.declined[Backend::Direct].iter().next().unwrap_or(Reason::Strict);
            work.fail_entry(unrouted.entry, &Error::NotDirect(reason));
        }
        self.counters.count_routes(work, routes);
    }

    /// Counts bytes that were moved outside [`run`](Self::run): a lent window's, or supplied ones.
    pub(crate) fn count_moved(&self, backend: Backend, work: &Work, bytes: usize, time: Duration) {
        work.note_progress(bytes);
        self.counters.add(backend, work, bytes, time);
    }

    /// Finds other backends for a leftover, or fails it.
    pub(crate) fn reroute(&self, work: &Work, leftover: &Leftover) -> Routes {
        let Leftover { span, backend, reason, .. } = *leftover;
        let routes = self.router(work, &|_| u64::MAX).reroute(span, backend, reason.into());
        if routes.unrouted.is_empty() {
            work.trace.event(|span| tracing::debug!(parent: span, %backend, %reason, "another backend takes over"));
            self.counters.count_routes(work, &routes);
        } else {
            leftover.give_up(work);
        }
        routes
    }

    /// Runs one piece. This never panics, and tells the work of every failure.
    #[inline]
    pub(crate) fn run(&self, backend: Backend, piece: &Piece<'_>) -> Vec<Leftover> {
        let Piece { work, extents, .. } = *piece;
        if let Some(cause) = work.stopped() {
            work.fail_all(extents, cause);
            return Vec::new();
        }
        let span = |request: &_| tracing::trace_span!(parent: request, "piece", %backend, extents = extents.len());
        let carry =
            || contain(|| self.counters.time(backend, work, || self.get(backend).carry(piece)));
        match work.trace.in_child(span, carry) {
            Ok(carried) => {
                work.note_progress(carried.bytes);
                carried.leftovers
            }
            Err(panic) => {
                work.fail_all(extents, &panic);
                Vec::new()
            }
        }
    }
}

/// Extents that one call can move.
type Neighbours<'a> = &'a [Extent];

impl<'a> Piece<'a> {
    /// Moves the piece between its stores and host memory. Returns the bytes moved.
    #[inline]
    pub(super) fn move_through_host(&self) -> usize {
        if self.extents.len() == 1 { self.move_alone(self.extents) } else { self.move_in_groups() }
    }

    fn move_in_groups(&self) -> usize {
        let mut groups = Vec::with_capacity(self.extents.len());
        let mut runs = Vec::with_capacity(self.extents.len());
        for group in self.extents.chunk_by(|first, second| self.are_neighbours(first, second)) {
            if let Some(run) = self.run_of(group) {
                groups.push(group);
                runs.push(run);
            }
        }

        let mut moved = 0;
        if let Some(is_done) = read_cold_runs(&runs, |index| self.session(groups[index])) {
            moved = runs
                .iter()
                .zip(&is_done)
                .filter(|(_, done)| **done)
                .map(|(run, _)| run.bytes.size())
                .sum();
            remove_done(&mut groups, &is_done);
            remove_done(&mut runs, &is_done);
        }

        let mut rest = &runs[..];
        for of_one_store in groups.chunk_by(|first, second| first[0].store == second[0].store) {
            let its_runs;
            (its_runs, rest) = rest.split_at(of_one_store.len());
            self.session(of_one_store[0]).transfer_each(its_runs, &mut |index, result| {
                moved += self.conclude(of_one_store[index], its_runs[index], result);
            });
        }
        moved
    }

    #[inline]
    fn session(&self, group: Neighbours<'_>) -> &'a dyn Session {
        self.work.request.stores[group[0].store as usize].session()
    }

    #[inline]
    fn are_neighbours(&self, first: &Extent, second: &Extent) -> bool {
        let follows_in_host = || match self.staging {
            Some(_) => first.staged_at + first.len == second.staged_at,
            None => {
                let buffer =
                    |extent: &Extent| self.work.request.entries[extent.entry as usize].buffer;
                first.address + first.len as usize == second.address
                    && buffer(first) == buffer(second)
            }
        };
        first.store == second.store
            && first.end() == second.offset
            && follows_in_host()
            && self.work.wanted(first) == first.len as usize
    }

    /// The bytes of `group` that still count, if any do.
    #[inline]
    pub(super) fn run_of(&self, group: Neighbours<'_>) -> Option<Run<'a>> {
        let first = group.first()?;
        let last = group.last()?;
        let Span { offset, address, .. } = self.work.locate(first);
        let len = (last.offset - first.offset) as usize + self.work.wanted(last);
        if len == 0 {
            return None;
        }
        let request = &self.work.request;
        let staged_at = first.staged_at as usize;
        let bytes = match self.staging {
            Some(staging) => {
                HostBytes::new(request.direction, staging.slice(staged_at..staged_at + len))
            }
            None => request.buffer_of(first.entry).host_bytes(address..address + len),
        };
        Some(Run { offset, bytes })
    }

    /// Tells the work how the run of `group` ended. Returns the bytes moved.
    #[inline]
    fn conclude(
        &self,
        group: Neighbours<'_>,
        run: Run<'_>,
        result: Result<usize, Stopped>,
    ) -> usize {
        match (result, group) {
            (Ok(done), _) if done == run.bytes.size() => done,
            (Ok(done), [extent]) => {
                debug_assert_eq!(run.bytes.direction(), Direction::Read);
                self.work.note_end_of_store(extent, done);
                done
            }
            (Err(Stopped { done, cause }), [extent]) => {
                self.work.fail(extent, done, &cause);
                done
            }
            // One bad entry must not take its neighbours with it.
            _ => group.chunks(1).map(|alone| self.move_alone(alone)).sum(),
        }
    }

    fn move_alone(&self, alone: Neighbours<'_>) -> usize {
        self.run_of(alone)
            .map_or(0, |run| self.conclude(alone, run, self.session(alone).transfer(run)))
    }
}

fn remove_done<T>(items: &mut Vec<T>, is_done: &[bool]) {
    let mut is_done = is_done.iter();
    items.retain(|_| is_done.next() == Some(&false));
}
