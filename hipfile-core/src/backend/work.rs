//! A request while backends carry it: which of its bytes still count, and why the others do not.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::SupplyHandle;
use super::stats::Counted;
use super::tally::Tally;
use crate::base::error::{self, Error, Result};
use crate::base::trace::Trace;
use crate::base::{DeviceAddress, Direction};
use crate::device::{Segment, Segments};
use crate::order::Outcome;
use crate::plan::{Extent, Lengths, Request, RouteMode, Span};

/// Where a late request's bytes are, once its turn has come.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// In the store.
    pub offset: u64,
    /// In memory.
    pub address: usize,
    /// How many: no more than it was queued with.
    pub len: usize,
}

/// What to add, wrapping, to the offsets and addresses that were planned.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shift {
    offset: u64,
    pub(crate) address: usize,
}

#[derive(Debug)]
pub(crate) struct Work {
    pub(crate) request: Request,
    pub(crate) mode: RouteMode,
    pub(super) trace: Trace,
    pub(super) counted: Counted,
    tally: Tally,
    /// Whether the entries have been cut to their stores' lengths.
    is_measured: AtomicBool,
    stopped: OnceLock<Box<Error>>,
    shift: OnceLock<Shift>,
    /// One for each job that is supplied.
    pub(super) supplies: Mutex<Vec<Arc<SupplyHandle>>>,
}

impl Work {
    /// Up to `threads` threads will share it.
    #[inline]
    pub(crate) fn new(mut request: Request, mode: RouteMode, threads: usize) -> Self {
        request.share_among(threads);
        request.forget_buffer_ranges();
        let trace = Trace::new(|| {
            tracing::debug_span!(
                "request",
                direction = %request.direction,
                entries = request.entries.len(),
                bytes = request.entries.iter().map(|entry| entry.len).sum::<usize>(),
                ordered = mode != RouteMode::Unordered,
            )
        });
        Self {
            tally: Tally::new(&request),
            counted: Counted::default(),
            is_measured: AtomicBool::new(false),
            stopped: OnceLock::new(),
            shift: OnceLock::new(),
            supplies: Mutex::default(),
            request,
            mode,
            trace,
        }
    }

    /// Cuts each entry to what its store holds `now`. An entry fails if its store held more of it
    /// `before`, when a stream's copies were queued for it.
    pub(crate) fn measure(&self, before: &Lengths, now: &Lengths) {
        self.is_measured.store(true, Release);
        let holds_all = |store: usize| match (&before[store], &now[store]) {
            (Ok(_), Ok(len)) => self.request.stores[store].demand.hull.end <= *len,
            _ => false,
        };
        if (0..now.len()).all(holds_all) {
            return;
        }
        for (index, entry) in self.request.live() {
            let (before, now) = match (&before[entry.store as usize], &now[entry.store as usize]) {
                (Ok(before), Ok(now)) => (*before, *now),
                (Err(cause), _) | (_, Err(cause)) => {
                    self.tally.fail(&self.request, index, 0, cause);
                    continue;
                }
            };
            let count = entry.available(now);
            if count < entry.available(before) {
                self.tally.fail(&self.request, index, count, &Error::FileShrank);
            } else if count < entry.len {
                self.end_with_store(index, count);
            }
        }
    }

    /// Ends an entry where its store does.
    fn end_with_store(&self, entry: usize, count: usize) {
        if self.request.entries[entry].exact {
            self.tally.fail(&self.request, entry, count, &Error::UnexpectedEof);
        } else {
            self.tally.end(&self.request, entry, count);
        }
    }

    /// Moves the request's one entry, and cuts it to its real size and to its store's length.
    pub(crate) fn place(&self, placement: Placement) -> Result<()> {
        let Placement { offset, address, len } = placement;
        let entry = &self.request.entries[0];
        let buffer = self.request.buffer_of(0).memory.addresses();
        if len > entry.len {
            return Err(error::invalid("size", "it has grown since the request was queued"));
        }
        if address < buffer.start || address.saturating_add(len) > buffer.end {
            return Err(error::invalid("placement", "it is outside the buffer"));
        }
        self.request.stores[0].store().check(self.request.direction, offset, len as u128)?;
        let room = self.request.lengths().swap_remove(0)?.saturating_sub(offset);
        let shift = Shift {
            offset: offset.wrapping_sub(entry.offset),
            address: address.wrapping_sub(entry.address),
        };
        let _ = self.shift.set(shift);
        self.is_measured.store(true, Release);
        self.tally.end(&self.request, 0, room.min(len as u64) as usize);
        Ok(())
    }

    /// How far [`place`](Self::place) has moved the request.
    #[inline]
    pub(crate) fn shift(&self) -> Shift {
        self.shift.get().copied().unwrap_or_default()
    }

    /// The part of an extent that still counts, and where that really is.
    #[inline]
    pub(super) fn locate(&self, extent: &Extent) -> Span {
        let shift = self.shift();
        Span {
            offset: extent.offset.wrapping_add(shift.offset),
            address: extent.address.wrapping_add(shift.address),
            len: self.wanted(extent),
            ..extent.span()
        }
    }

    /// The position from which an entry's bytes no longer count.
    #[inline]
    pub(crate) fn limit(&self, entry: usize) -> usize {
        self.tally.limit(&self.request, entry)
    }

    /// Where `extent` starts in its entry.
    #[inline]
    fn position(&self, extent: &Extent) -> usize {
        extent.address - self.request.entries[extent.entry as usize].address
    }

    /// How many of an extent's bytes still count.
    #[inline]
    pub(crate) fn wanted(&self, extent: &Extent) -> usize {
        // In a large batch, looking the entry up would miss the CPU's caches.
        if self.tally.is_whole() {
            return extent.len as usize;
        }
        self.limit(extent.entry as usize)
            .saturating_sub(self.position(extent))
            .min(extent.len as usize)
    }

    /// Adds the copy of an extent's first `len` bytes. Its piece is staged from `base` on.
    #[inline]
    pub(crate) fn add_segment(
        &self,
        segments: &mut Segments,
        base: usize,
        extent: &Extent,
        len: usize,
    ) {
        segments.push(Segment {
            staged_at: base + extent.staged_at as usize,
            address: DeviceAddress(extent.address),
            len,
            buffer: DeviceAddress(self.request.buffer_of(extent.entry).memory.addresses().start),
        });
    }

    /// The copies of the bytes that still count of a piece, which is staged from `base` on.
    #[inline]
    pub(crate) fn wanted_segments(&self, base: usize, extents: &[Extent]) -> Segments {
        let mut segments = Segments::with_capacity(extents.len());
        for extent in extents {
            self.add_segment(&mut segments, base, extent, self.wanted(extent));
        }
        segments
    }

    /// Notes that the store ended after `done` of an extent's bytes.
    pub(super) fn note_end_of_store(&self, extent: &Extent, done: usize) {
        if self.is_measured.load(Acquire) {
            self.fail(extent, done, &Error::FileShrank);
        } else {
            self.end_with_store(extent.entry as usize, self.position(extent) + done);
        }
    }

    /// Fails an extent after `done` of its bytes, unless the rest no longer counts.
    pub(crate) fn fail(&self, extent: &Extent, done: usize, cause: &Error) {
        if done < self.wanted(extent) {
            self.tally.fail(
                &self.request,
                extent.entry as usize,
                self.position(extent) + done,
                cause,
            );
        }
    }

    pub(crate) fn fail_all(&self, extents: &[Extent], cause: &Error) {
        extents.iter().for_each(|extent| self.fail(extent, 0, cause));
    }

    pub(super) fn fail_entry(&self, entry: usize, cause: &Error) {
        self.tally.fail(&self.request, entry, 0, cause);
    }

    /// Tells whoever watches that these many more bytes have been moved.
    #[inline]
    pub(super) fn note_progress(&self, bytes: usize) {
        if let Some(progress) = &self.request.progress {
            progress.fetch_add(bytes, Relaxed);
        }
    }

    /// Fails each piece that has not started.
    pub(crate) fn stop(&self, cause: Error) {
        let cause = self.stopped.get_or_init(|| Box::new(cause));
        if self.request.direction == Direction::Write {
            self.request.stores.iter().for_each(|used| used.store().note_failed_write(cause));
        }
        self.supplies.lock().iter().for_each(|supply| supply.stop());
    }

    #[inline]
    pub(crate) fn stopped(&self) -> Option<&Error> {
        self.stopped.get().map(|cause| &**cause)
    }

    /// Fails the whole request, and what had seemed to arrive with it.
    pub(crate) fn void(&self, cause: &Error) {
        self.stop(cause.clone());
        self.request.live().for_each(|(index, _)| self.fail_entry(index, cause));
    }

    /// Fails every entry of each file that is written by path and has a failed entry. Such a file
    /// never gets its name, so none of its bytes have arrived. The same goes for a file that is
    /// written in order, whose later bytes may still have been waiting for the failed ones, and for
    /// one that is read against a checksum.
    fn fail_whole_files(&self) {
        let Request { entries, stores, direction, .. } = &self.request;
        let mut causes = BTreeMap::new();
        self.tally.each_failure(|entry, cause| {
            let store = entries[entry].store;
            let file = stores[store as usize].store();
            let fails_whole = match direction {
                Direction::Read => file.checks_reads(),
                Direction::Write => {
                    file.note_failed_write(cause);
                    file.is_by_path() || file.is_in_order()
                }
            };
            if fails_whole {
                causes.entry(store).or_insert_with(|| cause.clone());
            }
        });
        if causes.is_empty() {
            return;
        }
        for (index, entry) in entries.iter().enumerate() {
            if let Some(cause) = causes.get(&entry.store) {
                self.fail_entry(index, cause);
            }
        }
    }

    /// Does now what would delay the outcome of a large request, on a thread with time to spare.
    pub(crate) fn prepare_outcome(&self) {
        self.tally.prepare_outcome(&self.request);
    }

    /// The outcome as it stands.
    #[inline]
    pub(crate) fn outcome(&self) -> Outcome {
        let mut outcome = self.tally.outcome(&self.request);
        if !outcome.errors.is_empty() {
            self.fail_whole_files();
            outcome = self.tally.outcome(&self.request);
        }
        if let Some(error) = outcome.first_error() {
            self.trace.event(|span| tracing::debug!(parent: span, %error, "request failed"));
        }
        outcome
    }
}
