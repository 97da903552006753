//! Keeps the [scheduler](super::scheduler) under one lock, and starts the fetches that each change to it
//! allows. Nothing is delivered while that lock is held.

use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use hipfile_core::base::region::Pages;
use hipfile_core::store::supply::{Manifest, Supplier, Supply, Wanted};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::buffer::PieceBuffer;
use super::feed::Feed;
use super::scheduler::Scheduler;
use crate::origin::Origin;
use crate::watchdog;

/// Spare pages are kept for this long after the last feed has ended.
const LINGER: Duration = Duration::from_secs(2);

/// The process's one supplier.
pub(crate) struct Dispatcher {
    runtime: Handle,
    scheduler: Mutex<Scheduler>,
    /// Wakes the fetches that wait for memory.
    changed: Notify,
}

impl Supplier for Dispatcher {
    fn start(&'static self, manifest: Manifest) -> Weak<dyn Supply> {
        let feed = Arc::new(Feed::new(self, manifest));
        self.change(feed.serial, |scheduler| scheduler.add_feed(&feed));
        let supply = Arc::downgrade(&feed);
        if feed.piece_lens.contains(&0) {
            self.spawn(async move { feed.deliver_empty_pieces() });
        }
        supply
    }
}

impl Dispatcher {
    pub(crate) fn new(runtime: Handle) -> Self {
        Self { runtime, scheduler: Mutex::default(), changed: Notify::new() }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Makes a change that concerns the feed with this serial, and starts what has become possible.
    fn change<T>(&'static self, feed: u64, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        let result = change(&mut scheduler);
        let fetches = scheduler.next_fetches(feed);
        let ended = scheduler.remove_if_ended(feed);
        if scheduler.is_idle() && !scheduler.spare.is_empty() && !scheduler.is_lingering {
            scheduler.is_lingering = true;
            self.spawn(self.linger());
        }
        drop(scheduler);
        drop(ended);
        fetches.into_iter().for_each(|fetch| self.spawn(fetch.run()));
        result
    }

    async fn linger(&self) {
        tokio::time::sleep(LINGER).await;
        let mut scheduler = self.scheduler.lock();
        scheduler.is_lingering = false;
        let spare = scheduler.is_idle().then(|| std::mem::take(&mut scheduler.spare));
        drop(scheduler);
        drop(spare);
    }

    pub(super) fn make_due(&'static self, feed: u64) {
        self.change(feed, |scheduler| scheduler.make_due(feed));
    }

    pub(super) fn reconsider(&'static self, feed: u64) {
        self.change(feed, |scheduler| scheduler.requeue(feed));
    }

    /// Takes a feed's next ranges for as long as `picks` says so. The caller must end them.
    pub(super) fn withdraw(
        &'static self,
        feed: u64,
        picks: impl Fn(&Wanted) -> bool,
    ) -> Range<usize> {
        self.change(feed, |scheduler| scheduler.withdraw(feed, picks))
    }

    /// Starts a fetch for the last `ranges` of one that has stalled, and says whether it could.
    pub(super) fn relieve(&self, feed: &Arc<Feed>, ranges: Range<usize>) -> bool {
        let fetch = self.scheduler.lock().begin_relief(feed, ranges);
        fetch.map(|fetch| self.spawn(fetch.run().boxed())).is_some()
    }

    /// Ends the fetch that began with the range `first`.
    pub(super) fn end_fetch(&'static self, feed: u64, first: usize, origin: &Origin) {
        self.change(feed, |scheduler| scheduler.end_fetch(feed, first, origin));
        self.changed.notify_waiters();
    }

    /// Reserves `piece`'s memory for the fetch that began with `first`.
    pub(super) async fn wait_for_memory(&self, feed: u64, first: usize, piece: u32) {
        let try_reserve = || self.scheduler.lock().try_reserve(feed, first, piece);
        while !try_reserve() {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if !try_reserve() {
                watchdog::excused(changed).await;
            }
        }
    }

    pub(super) fn take_spare(&self) -> Option<Pages> {
        self.scheduler.lock().spare.pop()
    }

    /// Takes back the memory of a piece that its consumer has finished with.
    pub(super) fn release(&'static self, feed: u64, piece: usize, buffer: Option<PieceBuffer>) {
        let unused = self.change(feed, |scheduler| scheduler.release(feed, piece, buffer));
        drop(unused);
        self.changed.notify_waiters();
    }
}
