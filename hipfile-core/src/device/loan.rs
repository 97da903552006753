//! Windows on the page cache that a GPU reads for itself, and the account that bounds them.
//!
//! A [`Loan`] has room in the account from when it is planned until the driver has let go of its
//! pages. That release waits for every copy and kernel, so it is the reaper's, and is put off while
//! other loans are being read, unless their room is needed.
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

/// How long lending rests after a slow release, or after the driver has refused a window.
const REST: Duration = Duration::from_secs(30);

/// A full account lends again once this share of it is free. Each change from releasing to lending
/// drains the link, so they should be few.
const FREED_SHARE: usize = 4;

#[derive(Debug, Default)]
struct State {
    bytes: usize,
    /// How many loans have not been handed to the reaper yet.
    in_use: usize,
    /// Set when a loan found no room: no more are made until the bytes have fallen to this.
    draining_to: Option<usize>,
    /// Until when lending rests, and why.
    rest: Option<(Instant, Reason)>,
}

/// The account of one device's loans.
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

    /// Advises against lending for a while.
    pub(crate) fn rest(&self, reason: Reason) {
        self.0.lock().rest = Some((Instant::now() + REST, reason));
    }

    /// Why lending rests, if it does.
    pub(crate) fn reason_to_rest(&self) -> Option<Reason> {
        self.0.lock().rest.filter(|(until, _)| Instant::now() < *until).map(|(_, reason)| reason)
    }

    /// Takes room for a loan of `len` bytes, unless the account would then pass `limit`.
    fn take_room(self: &Arc<Self>, len: usize, limit: usize) -> Option<Room> {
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
        Some(Room { loans: Arc::clone(self), len })
    }
}

/// Bytes that count against an account until this is dropped.
#[derive(Debug)]
struct Room {
    loans: Arc<Loans>,
    len: usize,
}

impl Drop for Room {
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
    room: Room,
}

impl Pages {
    fn advise(&self, advice: Advice) {
        // SAFETY: the range lies in a shared mapping of a file, whose content no advice that we
        // give changes.
        let _ = unsafe { mm::madvise(self.start.0 as *mut _, self.room.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // The mapping may be of a huge file, and its page tables must not pile up.
        self.advise(Advice::LinuxDontNeed);
    }
}

/// Pages that the driver has pinned.
#[derive(Debug)]
pub(crate) struct PinnedWindow(Pages);

impl PinnedWindow {
    /// Whether to release it now, if the GPU is idle.
    pub(super) fn is_due(&self) -> bool {
        let state = self.0.room.loans.0.lock();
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
            self.0.room.loans.rest(Reason::GpuBusy);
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
    Planned(Room),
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
    /// Plans a loan of whole `pages` of a file, if the device's account has room under `limit`.
    pub(crate) fn plan(gpu: &Arc<Gpu>, pages: Range<u64>, limit: usize) -> Option<Self> {
        let room = gpu.loans().take_room((pages.end - pages.start) as usize, limit)?;
        Some(Self { gpu: Arc::clone(gpu), pages, stage: Stage::Planned(room) })
    }

    /// Faults its pages into `mapping`, where no other loan has any of them. This calls no driver.
    pub(crate) fn map(&mut self, mapping: Arc<Mapping>) {
        let Stage::Planned(room) = mem::replace(&mut self.stage, Stage::Ended) else {
            unreachable!("a loan is mapped once")
        };
        let start = mapping.address_of(self.pages.clone()).expect("a loan lies in its mapping");
        let pages = Pages { mapping, start: HostAddress(start), room };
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
        unsafe { self.gpu.driver().pin_read_only(pages.start, pages.room.len) }?;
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
fn a_full_account_lends_again_once_a_quarter_of_it_is_free() {
    let loans = Arc::new(Loans::default());
    let mut rooms: Vec<_> = std::iter::from_fn(|| loans.take_room(10, 100)).collect();
    assert_eq!(loans.bytes(), 100);
    rooms.truncate(8);
    assert!(loans.take_room(10, 100).is_none());
    rooms.truncate(7);
    assert!(loans.take_room(101, 100).is_none());
    assert!(loans.take_room(10, 100).is_some());
}
