//! Decides which fetch starts next, and which piece gets memory.
//!
//! A feed whose customer has stopped taking pieces keeps its memory, and that customer may be waiting
//! for another feed. So **a feed that has nothing left for its customer to take goes on**, one fetch at
//! a time: in room that is kept for that, or past the limits if a stream or a begun piece needs it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::Priority;
use hipfile_core::base::region::Pages;
use hipfile_core::store::supply::{SUPPLIED_PIECE, Uptake, Wanted};

use super::feed::{Feed, gap_before};
use super::fetch::{Fetch, Kind};
use super::room::Room;
use crate::level::MOST_LEVEL;
use crate::origin::Origin;

/// The memory for the pieces of all feeds.
const ROOM: usize = 320 << 20;

/// A fetch starts only while less is held, which leaves room for those that run, and for urgent ones.
const ROOM_TO_START: usize = 272 << 20;

/// The same for an urgent fetch. The last of the room is for the feeds that are stuck.
const ROOM_TO_START_URGENT: usize = 304 << 20;

/// The same for a stream's request before its turn, which may be far off.
const ROOM_TO_START_EARLY: usize = 192 << 20;

/// How many urgent fetches may run beyond an origin's level.
const URGENT_FETCHES: usize = 16;

/// How many fetches may run beyond the level to take over from those that have stalled.
const RELIEF_FETCHES: usize = 32;

/// A shorter fetch would be nearly all wait.
pub(super) const SHORTEST_FETCH: u64 = 1 << 20;

/// A fetch of this size spends six sevenths of its time receiving, at 30 ms and 90 MB/s.
const LONGEST_FETCH: u64 = 16 << 20;

/// A stream takes pieces in order, so its fetches hold their memory to their end. Shorter ones move
/// more bytes through the same memory.
const LONGEST_FETCH_IN_ORDER: u64 = 2 << 20;

/// How many of an origin's feeds share its connections at once. Choosing stays cheap with any number.
const WINDOW: usize = 64;

/// A feed's place in its origin's line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket {
    priority: Reverse<Priority>,
    /// Whether it is a stream's, whose turn has not come.
    is_early: bool,
    feed: u64,
}

/// The feeds whose next range is at one origin.
struct Line {
    origin: Arc<Origin>,
    tickets: BTreeSet<Ticket>,
}

struct Account {
    feed: Arc<Feed>,
    /// The index of the first range that no fetch has been given.
    cursor: usize,
    /// The bytes that cross the network for each piece, on average.
    piece_traffic: u64,
    /// The first range of each fetch that runs.
    running: Vec<usize>,
    /// For each piece, whether it holds room.
    has_room: Vec<bool>,
    /// How many pieces the customer has finished with.
    released: usize,
    is_early: bool,
    /// Its origin's serial and its ticket, while it has ranges to give.
    place: Option<(u64, Ticket)>,
}

impl Account {
    /// Whether the customer has finished with all that has been delivered.
    fn is_starved(&self) -> bool {
        !self.is_early && self.feed.delivered() == self.released
    }

    /// About how many bytes have yet to cross the network.
    fn backlog(&self) -> u64 {
        (self.has_room.len() - self.feed.delivered()) as u64 * self.piece_traffic
    }

    fn is_stuck(&self) -> bool {
        self.running.is_empty() && self.is_starved()
    }

    /// Grants a piece its room, and says how many more bytes are held now.
    fn grant(&mut self, piece: u32) -> usize {
        let had_room = std::mem::replace(&mut self.has_room[piece as usize], true);
        if had_room { 0 } else { Room::cost_of(self.feed.piece_lens[piece as usize] as usize) }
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
pub(super) struct Books {
    /// By their feeds' serials.
    accounts: HashMap<u64, Account>,
    /// By their origins' serials. None is empty.
    lines: HashMap<u64, Line>,
    /// The bytes of room that have been granted.
    held: usize,
    running: usize,
    /// The pages of full rooms that are not in use.
    pub(super) spare: Vec<Pages>,
    /// Whether a task is waiting to free those.
    pub(super) is_lingering: bool,
}

impl Books {
    pub(super) fn open_account(&mut self, feed: &Arc<Feed>) {
        let pieces = feed.piece_lens.len();
        let account = Account {
            feed: Arc::clone(feed),
            cursor: 0,
            piece_traffic: feed.traffic / pieces.max(1) as u64,
            running: Vec::new(),
            has_room: vec![false; pieces],
            released: 0,
            is_early: feed.uptake == Uptake::InOrder,
            place: None,
        };
        self.accounts.insert(feed.serial, account);
        self.refile(feed.serial);
    }

    /// Closes a feed's account if all of its fetches and pieces have ended, and gives the feed.
    pub(super) fn close_if_ended(&mut self, feed: u64) -> Option<Arc<Feed>> {
        let account = self.accounts.get(&feed)?;
        let has_ended = account.running.is_empty() && account.released == account.has_room.len();
        has_ended.then(|| self.accounts.remove(&feed))?.map(|account| account.feed)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.accounts.is_empty()
    }

    pub(super) fn make_due(&mut self, feed: u64) {
        self.accounts.entry(feed).and_modify(|account| account.is_early = false);
        self.refile(feed);
    }

    /// Puts a feed in the line, and at the place, where it now belongs.
    pub(super) fn refile(&mut self, serial: u64) {
        let Some(account) = self.accounts.get_mut(&serial) else { return };
        if let Some((origin, ticket)) = account.place.take()
            && let Some(line) = self.lines.get_mut(&origin)
        {
            line.tickets.remove(&ticket);
            if line.tickets.is_empty() {
                self.lines.remove(&origin);
            }
        }
        if account.cursor == account.feed.wanted.len() {
            return;
        }
        let origin = &account.feed.object_of(account.cursor).origin;
        let priority = Reverse(account.feed.priority());
        let ticket = Ticket { priority, is_early: account.is_early, feed: serial };
        let new_line = || Line { origin: Arc::clone(origin), tickets: BTreeSet::new() };
        self.lines.entry(origin.serial).or_insert_with(new_line).tickets.insert(ticket);
        account.place = Some((origin.serial, ticket));
    }

    /// The feed in `line` that may start a fetch now, and the size for that fetch.
    fn choose(&self, line: &Line) -> Option<(u64, u64)> {
        let first = line.tickets.first()?;
        let is_urgent = first.priority.0 == Priority::High;
        let extra = if is_urgent { URGENT_FETCHES } else { 0 };
        let level = line.origin.level.lock();
        if level.running >= level.get() + extra || self.running >= MOST_LEVEL + extra {
            return None;
        }
        let has_room = |ticket: &&Ticket| match ticket {
            Ticket { is_early: true, .. } => self.held < ROOM_TO_START_EARLY,
            Ticket { priority: Reverse(Priority::High), .. }
                if self.held < ROOM_TO_START_URGENT =>
            {
                true
            }
            _ => {
                self.held < ROOM_TO_START
                    || (self.held < ROOM && self.accounts[&ticket.feed].is_stuck())
            }
        };
        let window = line.tickets.iter().take(WINDOW);
        // Equals share the connections evenly. Early ones go in their stream's order.
        let busy = |ticket: &Ticket| {
            if ticket.is_early { 0 } else { self.accounts[&ticket.feed].running.len() }
        };
        let chosen = window
            .clone()
            .filter(has_room)
            .min_by_key(|ticket| (ticket.priority, ticket.is_early, busy(ticket)))?;
        // Fetches shrink as the work runs out, so that all connections end together.
        let equals = window.filter(|ticket| ticket.priority == chosen.priority);
        let backlog: u64 = equals.map(|ticket| self.accounts[&ticket.feed].backlog()).sum();
        Some((chosen.feed, backlog / level.get() as u64))
    }

    /// Gives a feed's next ranges to a fetch of about `size` bytes.
    fn begin_fetch(&mut self, serial: u64, size: u64) -> Fetch {
        let account = self.accounts.get_mut(&serial).expect("a feed with ranges has an account");
        let feed = Arc::clone(&account.feed);
        let is_in_order = feed.uptake == Uptake::InOrder;
        let longest = if is_in_order { LONGEST_FETCH_IN_ORDER } else { LONGEST_FETCH };
        let first = account.cursor;
        let last_end = feed.wanted[first].offset + size.clamp(SHORTEST_FETCH, longest);
        let ranges = account.take(|range| {
            range == first
                || (gap_before(&feed.wanted, range).is_some()
                    && feed.wanted[range].end() <= last_end)
        });
        // A later piece must never take the room that an earlier one needs, if they leave in order.
        let granted = if is_in_order { ranges.clone() } else { first..first + 1 };
        self.held +=
            feed.wanted[granted].iter().map(|range| account.grant(range.piece)).sum::<usize>();
        account.running.push(first);
        self.running += 1;
        feed.object_of(first).origin.level.lock().running += 1;
        self.refile(serial);
        Fetch::new(&feed, ranges, Kind::Dispatched)
    }

    /// The fetches that may start, now that something has changed for the feed with this serial.
    pub(super) fn next_fetches(&mut self, changed: Option<u64>) -> Vec<Fetch> {
        let mut fetches = Vec::new();
        while let Some((serial, size)) = self.lines.values().find_map(|line| self.choose(line)) {
            fetches.push(self.begin_fetch(serial, size));
        }
        // What a stream waits for goes on whatever the limits. So does a piece that is half filled.
        let must_go_on = |account: &Account| {
            let Some(next) = account.feed.wanted.get(account.cursor) else { return false };
            let is_in_order = account.feed.uptake == Uptake::InOrder;
            account.is_stuck()
                && (is_in_order || (self.held >= ROOM && account.has_room[next.piece as usize]))
        };
        if let Some(serial) =
            changed.filter(|serial| self.accounts.get(serial).is_some_and(must_go_on))
        {
            fetches.push(self.begin_fetch(serial, 0));
        }
        fetches
    }

    /// Takes a feed's next ranges for as long as `picks` says so.
    pub(super) fn withdraw(&mut self, feed: u64, picks: impl Fn(&Wanted) -> bool) -> Range<usize> {
        let Some(account) = self.accounts.get_mut(&feed) else { return 0..0 };
        let owner = Arc::clone(&account.feed);
        let ranges = account.take(|range| picks(&owner.wanted[range]));
        self.refile(feed);
        ranges
    }

    /// A fetch for the last `ranges` of one that has stalled, if another may run.
    pub(super) fn begin_relief(&mut self, feed: &Arc<Feed>, ranges: Range<usize>) -> Option<Fetch> {
        let mut level = feed.object_of(ranges.start).origin.level.lock();
        if level.running >= level.get() + RELIEF_FETCHES || !level.stalls_are_rare() {
            return None;
        }
        self.accounts.get_mut(&feed.serial)?.running.push(ranges.start);
        self.running += 1;
        level.running += 1;
        Some(Fetch::new(feed, ranges, Kind::Relief))
    }

    /// Ends the fetch that began with the range `first`.
    pub(super) fn end_fetch(&mut self, feed: u64, first: usize, origin: &Origin) {
        let account = self.accounts.get_mut(&feed).expect("a feed with a fetch has an account");
        account.running.retain(|other| *other != first);
        self.running -= 1;
        origin.level.lock().running -= 1;
    }

    /// Grants `piece` its room for the fetch that began with `first`, and says whether it has.
    pub(super) fn try_grant(&mut self, feed: u64, first: usize, piece: u32) -> bool {
        let account = self.accounts.get_mut(&feed).expect("a feed with a fetch has an account");
        let must_go_on = account.is_starved() && account.running.iter().min() == Some(&first);
        let is_granted = self.held < ROOM || account.has_room[piece as usize] || must_go_on;
        if is_granted {
            self.held += account.grant(piece);
        }
        is_granted
    }

    /// Takes back a piece's room. Gives its memory back too, unless that is kept as a spare.
    pub(super) fn release(&mut self, feed: u64, piece: usize, room: Option<Room>) -> Option<Room> {
        let account = self.accounts.get_mut(&feed).expect("a feed with a piece has an account");
        account.released += 1;
        if std::mem::take(&mut account.has_room[piece]) {
            self.held -= Room::cost_of(account.feed.piece_lens[piece] as usize);
        }
        let is_worth_keeping = self.held + self.spare.len() * SUPPLIED_PIECE < ROOM;
        match room {
            Some(Room::Full(pages)) if is_worth_keeping => {
                self.spare.push(pages);
                None
            }
            other => other,
        }
    }
}
