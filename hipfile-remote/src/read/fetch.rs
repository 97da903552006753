//! One ranged request, with its further attempts. Each goes on from the byte where the last stopped.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{self, Either};
use futures_util::{FutureExt, TryStreamExt};
use hipfile_core::base::error::{Error, Result};

use super::feed::Feed;
use super::scheduler::SHORTEST_FETCH;
use crate::client::{Answer, Get, another_range};
use crate::failure::{Failure, RetryAction, reword};
use crate::health::Health;
use crate::network::panicked;
use crate::object::Object;
use crate::retry::Attempts;
use crate::watchdog::{self, within_falling};

/// How far before the wanted bytes an answer may start. So a small file can be read even from a
/// server that ignores ranges.
pub(crate) const MOST_SKIPPED: u64 = 1 << 20;

/// A body's speed is noted each time it has brought this much.
const SAMPLE_BYTES: u64 = 1 << 20;

/// After this many slow attempts the connection is not to blame, so any speed is accepted.
const MOST_RESTARTS_FOR_SPEED: u32 = 3;

/// The rest of a stalled fetch is divided among this many, and so ends about when it would have.
const SHARES_AFTER_STALL: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Its first piece's memory has been reserved.
    Dispatched,
    /// It has a share of one that has stalled, and is not divided again.
    Relief,
}

pub(super) struct Fetch {
    feed: Arc<Feed>,
    object: Arc<Object>,
    /// The index of its first range, which names it among the feed's fetches.
    first: usize,
    /// The ranges that have not ended. They rise, and do not overlap.
    rest: Range<usize>,
    /// The offset of the next byte that is wanted.
    next: u64,
    /// The last piece whose memory is known to be reserved.
    reserved: Option<u32>,
    kind: Kind,
}

/// How far a body had come at some point of its attempt.
#[derive(Clone, Copy)]
struct Mark {
    time: Duration,
    bytes: u64,
}

impl Mark {
    fn now(bytes: u64) -> Self {
        Self { time: watchdog::elapsed(), bytes }
    }

    fn bytes_per_second(self) -> f64 {
        self.bytes as f64 / self.time.as_secs_f64()
    }
}

impl Fetch {
    pub(super) fn new(feed: &Arc<Feed>, ranges: Range<usize>, kind: Kind) -> Self {
        let first = ranges.start;
        Self {
            object: Arc::clone(feed.object_of(first)),
            next: feed.wanted[first].offset,
            reserved: (kind == Kind::Dispatched).then_some(feed.wanted[first].piece),
            kind,
            feed: Arc::clone(feed),
            first,
            rest: ranges,
        }
    }

    /// Ends each of its ranges, whatever happens.
    pub(super) async fn run(mut self) {
        let mut is_stopped = self.feed.is_stopped.subscribe();
        let result = {
            let stopped = pin!(is_stopped.wait_for(|is_stopped| *is_stopped).map(drop));
            let fetched = pin!(AssertUnwindSafe(self.attempt_until_done()).catch_unwind());
            match future::select(stopped, fetched).await {
                Either::Left(_) => Err(Error::Cancelled),
                Either::Right((result, _)) => result.unwrap_or_else(|_| Err(panicked())),
            }
        };
        let Self { feed, object, first, rest, .. } = self;
        if let Err(cause) = result
            && !rest.is_empty()
        {
            // Each of the object's other ranges would wait out a deadline of its own.
            let store = feed.wanted[first].store;
            let unstarted = feed.dispatcher.withdraw(feed.serial, |range| range.store == store);
            feed.fail(rest, &cause);
            feed.fail(unstarted, &cause);
        }
        feed.dispatcher.end_fetch(feed.serial, first, &object.origin);
    }

    /// The bytes that are still to be fetched, gaps included.
    fn span(&self) -> Range<u64> {
        self.next..self.feed.wanted[self.rest.end - 1].end()
    }

    async fn attempt_until_done(&mut self) -> Result<()> {
        let health = Arc::clone(&self.object.origin.health);
        // Time in line behind an origin that is down counts against the deadline.
        let since = health.failing_since().map(|since| since.max(self.feed.started_at));
        let mut attempts = Attempts::since(&health, since.unwrap_or_else(Instant::now));
        while !self.rest.is_empty() {
            attempts.keep_quiet().await.map_err(|error| naming_range(error, self.span()))?;
            let before = self.next;
            let usual_timeout = health.latency.lock().timeout();
            let timeout = attempts.timeout(usual_timeout);
            let attempt = self.attempt(timeout, attempts.stalls);
            let result = within_falling(timeout, || attempts.latest_timeout(), attempt).await;
            if self.next > before {
                attempts.note_progress();
                health.note_answer();
            }
            match &result {
                Ok(()) => health.latency.lock().note_success(),
                Err(Failure { action: RetryAction::Restart, .. }) => {
                    health.latency.lock().note_stall()
                }
                Err(_) => {}
            }
            if let Err(failure) = result
                && !self.rest.is_empty()
            {
                let has_stalled = failure.action == RetryAction::Restart;
                attempts.after(failure).await.map_err(|error| naming_range(error, self.span()))?;
                if has_stalled && attempts.stalls == 1 && self.kind == Kind::Dispatched {
                    self.divide();
                }
            }
        }
        Ok(())
    }

    /// Hands the last shares of the rest to other fetches, if it is long enough for that to help.
    fn divide(&mut self) {
        let Range { start, end } = self.span();
        let shares =
            SHARES_AFTER_STALL.min(((end - start) / SHORTEST_FETCH) as usize).min(self.rest.len());
        let share = self.rest.len() / shares.max(1);
        for _ in 1..shares {
            let last = self.rest.end - share..self.rest.end;
            if self.feed.dispatcher.relieve(&self.feed, last.clone()) {
                self.rest.end = last.start;
            }
        }
    }

    /// Succeeds if the answer has brought all that it promised, which is at least one wanted byte.
    async fn attempt(&mut self, timeout: Duration, stalls: u32) -> Result<(), Failure> {
        let object = Arc::clone(&self.object);
        let Object { location, origin, version, shortcut, .. } = &*object;
        let Health { reads, latency, .. } = &*origin.health;
        let get = Get { location, range: self.span(), version: Some(version), shortcut };
        let Answer { range, mut body, .. } = origin.client.get(&get).await?;
        let usual_timeout = latency.lock().timeout();
        latency.lock().note_wait(watchdog::elapsed());
        if !range.contains(&self.next) || self.next - range.start > MOST_SKIPPED {
            let is_whole = range == (0..version.len);
            return Err(if is_whole {
                Failure::ignores_range()
            } else {
                another_range(&get.range, &range)
            });
        }

        let mut offset = range.start;
        let mut period_start = Mark::now(0);
        while offset < range.end.min(get.range.end) {
            let chunk = body.try_next().await?.ok_or_else(Failure::cut_short)?;
            watchdog::note_progress();
            if offset + chunk.len() as u64 > range.end {
                return Err(Failure::wrong_answer("the answer is longer than its Content-Range"));
            }
            self.store(offset, &chunk).await?;
            let samples_before = (offset - range.start) / SAMPLE_BYTES;
            offset += chunk.len() as u64;
            let mark = Mark::now(offset - range.start);
            if mark.bytes / SAMPLE_BYTES > samples_before {
                latency.lock().note_speed(mark.bytes_per_second());
                reads.lock().note_speed(mark.bytes_per_second());
            }
            if mark.time.saturating_sub(period_start.time) > timeout {
                let fewest = latency.lock().fewest_bytes_in(usual_timeout);
                if mark.bytes - period_start.bytes < fewest && stalls < MOST_RESTARTS_FOR_SPEED {
                    return Err(Failure::stalled(timeout));
                }
                period_start = mark;
            }
        }
        if offset - range.start < SAMPLE_BYTES {
            // Small requests need as many connections as large ones that take as long.
            reads.lock().note_speed(Mark::now(SAMPLE_BYTES).bytes_per_second());
        }
        if offset == range.end {
            // Seeing the body's end leaves the connection fit for the next request.
            let _ = tokio::time::timeout(Duration::from_millis(10), body.try_next()).await;
        }
        Ok(())
    }

    /// Keeps the wanted bytes of a chunk that starts at `offset`.
    async fn store(&mut self, offset: u64, chunk: &[u8]) -> Result<()> {
        let chunk_end = offset + chunk.len() as u64;
        while !self.rest.is_empty() && self.next < chunk_end {
            let index = self.rest.start;
            let range = self.feed.wanted[index];
            if Some(range.piece) != self.reserved {
                let Feed { dispatcher, serial, .. } = *self.feed;
                dispatcher.wait_for_memory(serial, self.first, range.piece).await;
                self.reserved = Some(range.piece);
            }
            let end = range.end().min(chunk_end);
            let bytes = &chunk[(self.next - offset) as usize..(end - offset) as usize];
            self.feed.fill(index, self.next, bytes)?;
            self.next = end;
            if end == range.end() {
                self.rest.start += 1;
                if !self.rest.is_empty() {
                    self.next = self.feed.wanted[self.rest.start].offset;
                }
                self.feed.end(index, None);
            }
        }
        Ok(())
    }
}

/// An entry's error names the entry's range, which may be a part of the request's or far more.
fn naming_range(error: Error, range: Range<u64>) -> Error {
    reword(error, |reason| format!("the request for bytes {range:?} failed: {reason}"))
}
