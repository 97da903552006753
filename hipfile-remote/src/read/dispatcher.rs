//! Keeps the [books](super::books) under one lock, and starts the fetches that each change to them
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

use super::books::Books;
use super::feed::Feed;
use super::room::Room;
use crate::origin::Origin;

/// Spare pages are kept for this long after the last feed has ended.
const LINGER: Duration = Duration::from_secs(2);

/// The process's one supplier.
pub(crate) struct Dispatcher {
    runtime: Handle,
    books: Mutex<Books>,
    /// Wakes the fetches that wait for room.
    changed: Notify,
}

impl Supplier for Dispatcher {
    fn start(&'static self, manifest: Manifest) -> Weak<dyn Supply> {
        let feed = Arc::new(Feed::new(self, manifest));
        self.change(Some(feed.serial), |books| books.open_account(&feed));
        let supply = Arc::downgrade(&feed);
        if feed.piece_lens.contains(&0) {
            self.spawn(async move { feed.deliver_empty_pieces() });
        }
        supply
    }
}

impl Dispatcher {
    pub(crate) fn new(runtime: Handle) -> Self {
        Self { runtime, books: Mutex::default(), changed: Notify::new() }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Makes a change that concerns the feed with this serial, and starts what has become possible.
    fn change<T>(&'static self, feed: Option<u64>, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books.lock();
        let result = change(&mut books);
        let fetches = books.next_fetches(feed);
        let ended = feed.and_then(|feed| books.close_if_ended(feed));
        if books.is_idle() && !books.spare.is_empty() && !books.is_lingering {
            books.is_lingering = true;
            self.spawn(self.linger());
        }
        drop(books);
        drop(ended);
        fetches.into_iter().for_each(|fetch| self.spawn(fetch.run()));
        result
    }

    async fn linger(&self) {
        tokio::time::sleep(LINGER).await;
        let mut books = self.books.lock();
        books.is_lingering = false;
        let spare = books.is_idle().then(|| std::mem::take(&mut books.spare));
        drop(books);
        drop(spare);
    }

    /// Starts more fetches, if a level has risen.
    pub(super) fn dispatch(&'static self) {
        self.change(None, |_| {});
    }

    pub(super) fn make_due(&'static self, feed: u64) {
        self.change(Some(feed), |books| books.make_due(feed));
    }

    pub(super) fn reconsider(&'static self, feed: u64) {
        self.change(Some(feed), |books| books.refile(feed));
    }

    /// Takes a feed's next ranges for as long as `picks` says so. The caller must end them.
    pub(super) fn withdraw(
        &'static self,
        feed: u64,
        picks: impl Fn(&Wanted) -> bool,
    ) -> Range<usize> {
        self.change(Some(feed), |books| books.withdraw(feed, picks))
    }

    /// Starts a fetch for the last `ranges` of one that has stalled, and says whether it could.
    pub(super) fn relieve(&self, feed: &Arc<Feed>, ranges: Range<usize>) -> bool {
        let fetch = self.books.lock().begin_relief(feed, ranges);
        fetch.map(|fetch| self.spawn(fetch.run().boxed())).is_some()
    }

    /// Ends the fetch that began with the range `first`.
    pub(super) fn end_fetch(&'static self, feed: u64, first: usize, origin: &Origin) {
        self.change(Some(feed), |books| books.end_fetch(feed, first, origin));
        self.changed.notify_waiters();
    }

    /// Returns once `piece` has room for the fetch that began with `first`. Says whether it waited.
    pub(super) async fn wait_for_room(&self, feed: u64, first: usize, piece: u32) -> bool {
        if self.books.lock().try_grant(feed, first, piece) {
            return false;
        }
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if self.books.lock().try_grant(feed, first, piece) {
                return true;
            }
            changed.await;
        }
    }

    pub(super) fn take_spare(&self) -> Option<Pages> {
        self.books.lock().spare.pop()
    }

    /// Takes back the room of a piece that its customer has finished with.
    pub(super) fn release(&'static self, feed: u64, piece: usize, room: Option<Room>) {
        let unused = self.change(Some(feed), |books| books.release(feed, piece, room));
        drop(unused);
        self.changed.notify_waiters();
    }
}
