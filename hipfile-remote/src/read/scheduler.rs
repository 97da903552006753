//! Decides which fetch starts next, and which piece gets memory.
//!
//! A feed keeps its memory while its consumer takes no pieces, and that consumer may be waiting for
//! another feed. To rule out deadlock, **a feed whose consumer has used up all its delivered pieces may
//! always run one fetch**. That fetch uses memory reserved for this case, or exceeds the budget if a
//! stream or a half-filled piece needs it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use hipfile_core::base::Priority;
use hipfile_core::base::region::Pages;
use hipfile_core::store::supply::{PieceOrder, SUPPLIED_PIECE, Wanted};

use super::buffer::PieceBuffer;
use super::feed::{Feed, gap_before};
use super::fetch::{Fetch, Kind};
use crate::concurrency::MAX_CONCURRENCY;
use crate::origin::Origin;

/// The memory budget for the pieces of all feeds.
const BUDGET: usize = 320 << 20;

/// A fetch starts only while less than this is held. The rest is for running and urgent fetches.
const BUDGET_TO_START: usize = 272 << 20;

/// The same for an urgent fetch. The rest of the budget is for feeds that are stuck.
const BUDGET_TO_START_URGENT: usize = 304 << 20;

/// The same for a stream's request before its turn, which may be far off.
const BUDGET_TO_START_EARLY: usize = 192 << 20;

/// How many urgent fetches may run beyond an origin's limit.
const URGENT_FETCHES: usize = 16;

/// How many fetches may run beyond the limit to take over from those that have stalled.
const RELIEF_FETCHES: usize = 32;

/// A shorter fetch would spend nearly all its time on latency.
pub(super) const SHORTEST_FETCH: u64 = 1 << 20;

/// A fetch of this size spends six sevenths of its time receiving, at 30 ms and 90 MB/s.
const LONGEST_FETCH: u64 = 16 << 20;

/// The limit on requests only acts when a fetch ends or starts, so none should last longer than this.
const LONGEST_FETCH_TIME: Duration = Duration::from_secs(2);

/// A stream takes pieces in order, so its fetches hold their memory to their end. Shorter ones move
/// more bytes through the same memory.
const LONGEST_FETCH_IN_ORDER: u64 = 2 << 20;

/// How many of an origin's feeds share its connections at once. Choosing stays cheap with any number.
const WINDOW: usize = 64;

/// Orders the feeds in an origin's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FeedKey {
    priority: Reverse<Priority>,
    /// Whether it is a stream's, whose turn has not come.
    is_early: bool,
    feed: u64,
}

/// The feeds whose next range is at one origin.
struct OriginQueue {
    origin: Arc<Origin>,
    keys: BTreeSet<FeedKey>,
}

struct FeedState {
    feed: Arc<Feed>,
    /// The index of the first range that no fetch has been given.
    cursor: usize,
    /// The bytes that cross the network for each piece, on average.
    piece_traffic: u64,
    /// The first range of each fetch that runs.
    running: Vec<usize>,
    /// For each piece, whether its memory has been reserved.
    is_reserved: Vec<bool>,
    /// How many pieces the consumer has finished with.
    released: usize,
    is_early: bool,
    /// Its origin's serial and its key, while it has ranges to give.
    place: Option<(u64, FeedKey)>,
}

impl FeedState {
    /// Whether the consumer has finished with all that has been delivered.
    fn is_starved(&self) -> bool {
        !self.is_early && self.feed.delivered() == self.released
    }

    /// About how many bytes have yet to cross the network.
    fn backlog(&self) -> u64 {
        (self.is_reserved.len() - self.feed.delivered()) as u64 * self.piece_traffic
    }

    fn is_stuck(&self) -> bool {
        self.running.is_empty() && self.is_starved()
    }

    /// Reserves a piece's memory, and says how many more bytes are held now.
    fn reserve(&mut self, piece: u32) -> usize {
        let was_reserved = std::mem::replace(&mut self.is_reserved[piece as usize], true);
        let len = self.feed.piece_lens[piece as usize] as usize;
        if was_reserved { 0 } else { PieceBuffer::cost_of(len) }
    }

    /// Takes the next range, and those after it for as long as `goes_on` says so.
    fn take(&mut self, mut goes_on: impl FnMut(usize) -> bool) -> Range<usize> {
        let first = self.cursor;
        while self.cursor < self.feed.wanted.len() && goes_on(self.cursor) {
            self.cursor += 1;
        }
        first..self.cursor
    }
}

#[derive(Default)]
pub(super) struct Scheduler {
    /// By their feeds' serials.
    feeds: HashMap<u64, FeedState>,
    /// By their origins' serials. None is empty.
    queues: HashMap<u64, OriginQueue>,
    /// The bytes of the budget that have been reserved.
    held: usize,
    running: usize,
    /// The pages of full-size buffers that are not in use.
    pub(super) spare: Vec<Pages>,
    /// Whether a task is waiting to free those.
    pub(super) is_lingering: bool,
}

impl Scheduler {
    pub(super) fn add_feed(&mut self, feed: &Arc<Feed>) {
        let pieces = feed.piece_lens.len();
        let state = FeedState {
            feed: Arc::clone(feed),
            cursor: 0,
            piece_traffic: feed.traffic / pieces.max(1) as u64,
            running: Vec::new(),
            is_reserved: vec![false; pieces],
            released: 0,
            is_early: feed.order == PieceOrder::InOrder,
            place: None,
        };
        self.feeds.insert(feed.serial, state);
        self.requeue(feed.serial);
    }

    /// Removes a feed if all of its fetches and pieces have ended, and returns it.
    pub(super) fn remove_if_ended(&mut self, feed: u64) -> Option<Arc<Feed>> {
        let state = self.feeds.get(&feed)?;
        let has_ended = state.running.is_empty() && state.released == state.is_reserved.len();
        has_ended.then(|| self.feeds.remove(&feed))?.map(|state| state.feed)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.feeds.is_empty()
    }

    pub(super) fn make_due(&mut self, feed: u64) {
        self.feeds.entry(feed).and_modify(|state| state.is_early = false);
        self.requeue(feed);
    }

    /// Moves a feed to the queue, and the position in it, where it now belongs.
    pub(super) fn requeue(&mut self, serial: u64) {
        let Some(state) = self.feeds.get_mut(&serial) else { return };
        if let Some((origin, key)) = state.place.take()
            && let Some(queue) = self.queues.get_mut(&origin)
        {
            queue.keys.remove(&key);
            if queue.keys.is_empty() {
                self.queues.remove(&origin);
            }
        }
        if state.cursor == state.feed.wanted.len() {
            return;
        }
        let origin = &state.feed.object_of(state.cursor).origin;
        let priority = Reverse(state.feed.priority());
        let key = FeedKey { priority, is_early: state.is_early, feed: serial };
        let new_queue = || OriginQueue { origin: Arc::clone(origin), keys: BTreeSet::new() };
        self.queues.entry(origin.serial).or_insert_with(new_queue).keys.insert(key);
        state.place = Some((origin.serial, key));
    }

    /// The feed in `queue` that may start a fetch now, and the size for that fetch.
    fn choose(&self, queue: &OriginQueue) -> Option<(u64, u64)> {
        let first = queue.keys.first()?;
        let is_urgent = first.priority.0 == Priority::High;
        let extra = if is_urgent { URGENT_FETCHES } else { 0 };
        let in_time = queue.origin.health.latency.lock().usual_bytes_in(LONGEST_FETCH_TIME);
        let limit = queue.origin.health.reads.lock();
        if limit.running >= limit.get() + extra || self.running >= MAX_CONCURRENCY + extra {
            return None;
        }
        let fits = |key: &&FeedKey| match key {
            FeedKey { is_early: true, .. } => self.held < BUDGET_TO_START_EARLY,
            FeedKey { priority: Reverse(Priority::High), .. }
                if self.held < BUDGET_TO_START_URGENT =>
            {
                true
            }
            _ => {
                self.held < BUDGET_TO_START
                    || (self.held < BUDGET && self.feeds[&key.feed].is_stuck())
            }
        };
        let window = queue.keys.iter().take(WINDOW);
        // Feeds of one priority share the connections evenly. Early ones go in their stream's order.
        let busy = |key: &FeedKey| {
            if key.is_early { 0 } else { self.feeds[&key.feed].running.len() }
        };
        let chosen = window
            .clone()
            .filter(fits)
            .min_by_key(|key| (key.priority, key.is_early, busy(key)))?;
        // Fetches shrink as the work runs out, so that all connections end together.
        let equals = window.filter(|key| key.priority == chosen.priority);
        let backlog: u64 = equals.map(|key| self.feeds[&key.feed].backlog()).sum();
        let share = backlog / limit.get() as u64;
        // Until the origin's speed is known, fetches are just long enough to show it.
        let longest = in_time.unwrap_or(0).max(SHORTEST_FETCH);
        // A fetch ends at the last range that fits. Without the slack, what all of them leave over
        // would need another round trip.
        let slack = SUPPLIED_PIECE as u64;
        Some((chosen.feed, share.min(longest) + slack))
    }

    /// Gives a feed's next ranges to a fetch of about `size` bytes.
    fn begin_fetch(&mut self, serial: u64, size: u64) -> Fetch {
        let state = self.feeds.get_mut(&serial).expect("a feed with ranges is listed");
        let feed = Arc::clone(&state.feed);
        let is_in_order = feed.order == PieceOrder::InOrder;
        let longest = if is_in_order { LONGEST_FETCH_IN_ORDER } else { LONGEST_FETCH };
        let first = state.cursor;
        let last_end = feed.wanted[first].offset + size.clamp(SHORTEST_FETCH, longest);
        let ranges = state.take(|range| {
            range == first
                || (gap_before(&feed.wanted, range).is_some()
                    && feed.wanted[range].end() <= last_end)
        });
        // If pieces are consumed in order, a later one must not take an earlier one's memory.
        let reserved = if is_in_order { ranges.clone() } else { first..first + 1 };
        self.held +=
            feed.wanted[reserved].iter().map(|range| state.reserve(range.piece)).sum::<usize>();
        state.running.push(first);
        self.running += 1;
        feed.object_of(first).origin.health.reads.lock().running += 1;
        self.requeue(serial);
        Fetch::new(&feed, ranges, Kind::Dispatched)
    }

    /// The fetches that may start, now that something has changed for the feed with this serial.
    pub(super) fn next_fetches(&mut self, changed: u64) -> Vec<Fetch> {
        let mut fetches = Vec::new();
        while let Some((serial, size)) = self.queues.values().find_map(|queue| self.choose(queue)) {
            fetches.push(self.begin_fetch(serial, size));
        }
        // A feed may exceed the limits if a stream waits for it, or if it has a half-filled piece.
        let must_go_on = |state: &FeedState| {
            let Some(next) = state.feed.wanted.get(state.cursor) else { return false };
            let is_in_order = state.feed.order == PieceOrder::InOrder;
            state.is_stuck()
                && (is_in_order || (self.held >= BUDGET && state.is_reserved[next.piece as usize]))
        };
        if self.feeds.get(&changed).is_some_and(must_go_on) {
            fetches.push(self.begin_fetch(changed, 0));
        }
        fetches
    }

    /// Takes a feed's next ranges for as long as `picks` says so.
    pub(super) fn withdraw(&mut self, feed: u64, picks: impl Fn(&Wanted) -> bool) -> Range<usize> {
        let Some(state) = self.feeds.get_mut(&feed) else { return 0..0 };
        let owner = Arc::clone(&state.feed);
        let ranges = state.take(|range| picks(&owner.wanted[range]));
        self.requeue(feed);
        ranges
    }

    /// A fetch for the last `ranges` of one that has stalled, if another may run.
    pub(super) fn begin_relief(&mut self, feed: &Arc<Feed>, ranges: Range<usize>) -> Option<Fetch> {
        let health = &feed.object_of(ranges.start).origin.health;
        let stalls_are_rare = health.latency.lock().stalls_are_rare();
        let mut limit = health.reads.lock();
        if limit.running >= limit.get() + RELIEF_FETCHES || !stalls_are_rare {
            return None;
        }
        self.feeds.get_mut(&feed.serial)?.running.push(ranges.start);
        self.running += 1;
        limit.running += 1;
        Some(Fetch::new(feed, ranges, Kind::Relief))
    }

    /// Ends the fetch that began with the range `first`.
    pub(super) fn end_fetch(&mut self, feed: u64, first: usize, origin: &Origin) {
        let state = self.feeds.get_mut(&feed).expect("a feed with a fetch is listed");
        state.running.retain(|other| *other != first);
        self.running -= 1;
        origin.health.reads.lock().running -= 1;
    }

    /// Reserves the memory of `piece` for the fetch that began with `first`, and says whether it could.
    pub(super) fn try_reserve(&mut self, feed: u64, first: usize, piece: u32) -> bool {
        let state = self.feeds.get_mut(&feed).expect("a feed with a fetch is listed");
        let must_go_on = state.is_starved() && state.running.iter().min() == Some(&first);
        let fits = self.held < BUDGET || state.is_reserved[piece as usize] || must_go_on;
        if fits {
            self.held += state.reserve(piece);
        }
        fits
    }

    /// Returns a piece's memory to the budget. Gives its buffer back, unless that is kept as a spare.
    pub(super) fn release(
        &mut self,
        feed: u64,
        piece: usize,
        buffer: Option<PieceBuffer>,
    ) -> Option<PieceBuffer> {
        let state = self.feeds.get_mut(&feed).expect("a feed with a piece is listed");
        state.released += 1;
        if std::mem::take(&mut state.is_reserved[piece]) {
            self.held -= PieceBuffer::cost_of(state.feed.piece_lens[piece] as usize);
        }
        let is_worth_keeping = self.held + self.spare.len() * SUPPLIED_PIECE < BUDGET;
        match buffer {
            Some(PieceBuffer::Full(pages)) if is_worth_keeping => {
                self.spare.push(pages);
                None
            }
            other => other,
        }
    }
}
