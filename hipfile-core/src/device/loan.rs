//! Windows on the page cache that a GPU reads for itself, and the budget that bounds them.
//!
//! A [`Loan`] counts against the budget from when it is planned until the driver has unpinned its
//! pages. Unpinning waits for every copy and kernel, so the reaper does it, and defers it while other
//! loans are being read, unless the budget has run out.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::mm::{self, Advice};

use super::reaper::Resource;
use super::{Driver, Gpu, LiveStream, RawCopy, Way};
use crate::base::error::Result;
use crate::base::mapping::Mapping;
use crate::base::{DeviceAddress, HostAddress, Reason};

/// A release that takes this long has waited for work on a stream that we cannot see.
const SLOW_RELEASE: Duration = Duration::from_millis(50);

/// How long lending backs off after a slow release, or after the driver has refused a window.
const BACKOFF: Duration = Duration::from_secs(30);

/// Once the budget has run out, lending resumes when this share of it is free. Each change from
/// releasing to lending drains the link, so there should be few.
const FREED_SHARE: usize = 4;

#[derive(Debug, Default)]
struct State {
    bytes: usize,
    /// How many loans have not been handed to the reaper yet.
    in_use: usize,
    /// Set when a loan did not fit: no more are made until the bytes have fallen to this.
    draining_to: Option<usize>,
    /// Until when lending backs off, and why.
    backoff: Option<(Instant, Reason)>,
}

/// The budget of one device's loans.
#[derive(Debug, Default)]
pub(crate) struct Loans(Mutex<State>);

impl Loans {
    /// The bytes that are lent now.
    pub(crate) fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    /// How many loans are on their way to the GPU, or are being read.
    pub(crate) fn in_use(&self) -> usize {
        self.0.lock().in_use
    }

    /// Backs off from lending for a while.
    pub(crate) fn back_off(&self, reason: Reason) {
        self.0.lock().backoff = Some((Instant::now() + BACKOFF, reason));
    }

    /// Why lending is backing off, if it is.
    pub(crate) fn backoff_reason(&self) -> Option<Reason> {
        self.0.lock().backoff.filter(|(until, _)| Instant::now() < *until).map(|(_, reason)| reason)
    }

    /// Reserves `len` bytes for a loan, unless the total would then pass `limit`.
    fn reserve(self: &Arc<Self>, len: usize, limit: usize) -> Option<Reservation> {
        let mut state = self.0.lock();
        if state.draining_to.is_some() || len > limit {
            return None;
        }
        if state.bytes + len > limit {
            state.draining_to = Some(limit - len.max(limit / FREED_SHARE));
            return None;
        }
        state.bytes += len;
        state.in_use += 1;
        Some(Reservation { loans: Arc::clone(self), len })
    }
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
struct Reservation {
    loans: Arc<Loans>,
    len: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let state = &mut *self.loans.0.lock();
        state.bytes -= self.len;
        state.draining_to.take_if(|goal| state.bytes <= *goal);
    }
}

/// Whole pages of a mapping, which no other loan has.
#[derive(Debug)]
struct Pages {
    mapping: Arc<Mapping>,
    start: HostAddress,
    reservation: Reservation,
    /// Whether the driver goes on watching them once they are unpinned. It would then answer their
    /// removal from the page tables by stopping all of the process's queues, and faulting them back in.
    is_followed: bool,
}

impl Pages {
    fn advise(&self, advice: Advice) {
        // SAFETY: the range lies in a shared mapping of a file, whose content no advice that we
        // give changes.
        let _ = unsafe { mm::madvise(self.start.0 as *mut _, self.reservation.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // The mapping may be of a huge file, and its page tables must not pile up.
        if !self.is_followed {
            self.advise(Advice::LinuxDontNeed);
        }
    }
}

/// Pages that the driver has pinned.
#[derive(Debug)]
pub(crate) struct PinnedWindow(Pages);

impl PinnedWindow {
    /// Whether to release it now, if the GPU is idle.
    pub(super) fn is_due(&self) -> bool {
        let state = self.0.reservation.loans.0.lock();
        state.in_use == 0 || state.draining_to.is_some()
    }

    /// Unpins and unmaps it.
    ///
    /// # Safety
    /// It is this driver's, and no copy reads it any more.
    pub(super) unsafe fn release(self, driver: &dyn Driver) -> Result<()> {
        let start = Instant::now();
        // SAFETY: passed on from the caller.
        let unpin = || unsafe { driver.unpin(self.0.start) };
        let result = unpin().or_else(|_| unpin());
        if start.elapsed() > SLOW_RELEASE {
            self.0.reservation.loans.back_off(Reason::GpuBusy);
        }
        // If the driver still held these addresses, it would take their next user's memory for
        // these pages. They also go on counting.
        result.inspect_err(|_| mem::forget(self))
    }
}

/// One copy out of a loan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LentCopy {
    /// In the file.
    pub(crate) offset: u64,
    pub(crate) address: DeviceAddress,
    pub(crate) len: usize,
}

#[derive(Debug)]
enum Stage {
    Planned(Reservation),
    Mapped(Pages),
    Pinned(PinnedWindow),
    Ended,
}

/// Whole pages of a file, on their way to the GPU. No CPU reads them. Its owner drops it only once
/// the device has finished with it.
#[derive(Debug)]
pub(crate) struct Loan {
    gpu: Arc<Gpu>,
    /// In the file.
    pages: Range<u64>,
    stage: Stage,
}

impl Loan {
    /// Plans a loan of whole `pages` of a file, if the device's loans then stay within `limit`.
    pub(crate) fn plan(gpu: &Arc<Gpu>, pages: Range<u64>, limit: usize) -> Option<Self> {
        let reservation = gpu.loans().reserve((pages.end - pages.start) as usize, limit)?;
        Some(Self { gpu: Arc::clone(gpu), pages, stage: Stage::Planned(reservation) })
    }

    /// Faults its pages into `mapping`, where no other loan has any of them. This calls no driver.
    pub(crate) fn map(&mut self, mapping: Arc<Mapping>) {
        let Stage::Planned(reservation) = mem::replace(&mut self.stage, Stage::Ended) else {
            unreachable!("a loan is mapped once")
        };
        let start = mapping.address_of(self.pages.clone()).expect("a loan lies in its mapping");
        let is_followed = self.gpu.driver().identity().quirks.pins_hold_no_pages;
        let pages = Pages { mapping, start: HostAddress(start), reservation, is_followed };
        // This spares the driver the faults. If it fails, the driver finds out why.
        pages.advise(Advice::LinuxPopulateRead);
        self.stage = Stage::Mapped(pages);
    }

    /// Has the driver pin the pages, which have been mapped.
    pub(crate) fn pin(&mut self) -> Result<()> {
        let Stage::Mapped(pages) = mem::replace(&mut self.stage, Stage::Ended) else {
            unreachable!("a loan is mapped before it is pinned")
        };
        // SAFETY: the pages keep their mapping until the reaper has unpinned them.
        unsafe { self.gpu.driver().pin_read_only(pages.start, pages.reservation.len) }?;
        self.stage = Stage::Pinned(PinnedWindow(pages));
        Ok(())
    }

    /// Queues a copy out of the pages, which have been pinned.
    ///
    /// # Safety
    /// The destination is device memory. It and the loan are kept until the copy has been made.
    pub(crate) unsafe fn enqueue(&self, stream: LiveStream<'_>, copy: LentCopy) -> Result<()> {
        let Stage::Pinned(window) = &self.stage else { unreachable!("a loan is pinned first") };
        let LentCopy { offset, address, len } = copy;
        let source = window.0.mapping.address_of(offset..offset + len as u64);
        let source = HostAddress(source.expect("a copy lies inside its loan"));
        let copy = RawCopy { ends: Way::ToDevice.between(source, address), len };
        // SAFETY: the stream is live, and the caller keeps both ends.
        unsafe { stream.driver().copy(stream.raw(), copy) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.gpu.loans().0.lock().in_use -= 1;
        if let Stage::Pinned(window) = mem::replace(&mut self.stage, Stage::Ended) {
            self.gpu.reap(Resource::Window(window));
        }
    }
}

#[cfg(test)]
#[test]
fn lending_resumes_once_a_quarter_of_the_budget_is_free() {
    let loans = Arc::new(Loans::default());
    let mut reservations: Vec<_> = std::iter::from_fn(|| loans.reserve(10, 100)).collect();
    assert_eq!(loans.bytes(), 100);
    reservations.truncate(8);
    assert!(loans.reserve(10, 100).is_none());
    reservations.truncate(7);
    assert!(loans.reserve(101, 100).is_none());
    assert!(loans.reserve(10, 100).is_some());
}
