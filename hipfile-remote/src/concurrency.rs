//! How many requests an origin is sent at once.
//!
//! A store caps the speed of each connection, so a fast link needs hundreds. On a slow link so many
//! would starve one another, until one has had no byte for a whole deadline. So the limit is as many
//! as can each have a fair speed. It rises for as long as they are faster than that.

use std::time::{Duration, Instant};

/// In bytes a second. That makes 25 requests at 100 Mbit/s, and 250 at 1 Gbit/s.
const FAIR_SPEED: f64 = 0.5e6;

/// With fewer, the link would be idle while requests wait for their answers.
const FEWEST: f64 = 4.0;

/// At 90 MB/s each, these nearly fill 200 Gbit/s.
pub(crate) const MAX_CONCURRENCY: usize = 256;

/// Each sample takes the limit this share of the way to what it calls for. After throttling, it also
/// gives back this many requests.
const STEP: f64 = 0.25;

/// One 429 or 503 halves the limit. Others within this time were already in flight, and are ignored.
const THROTTLE_WINDOW: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct ConcurrencyLimit {
    /// What suits the link.
    level: f64,
    /// What the server allows, as far as its throttling shows.
    ceiling: f64,
    most: f64,
    /// How many requests are under way.
    pub(crate) running: usize,
    last_throttle: Option<Instant>,
}

impl ConcurrencyLimit {
    /// For an origin that may have this many `connections`.
    pub(crate) fn new(first: usize, connections: usize) -> Self {
        let most = connections.clamp(1, MAX_CONCURRENCY) as f64;
        Self { level: first as f64, ceiling: most, most, running: 0, last_throttle: None }
    }

    /// How many requests may run at once.
    pub(crate) fn get(&self) -> usize {
        self.level.min(self.ceiling) as usize
    }

    /// Counts one more request as running, if the limit allows it.
    pub(crate) fn try_begin(&mut self) -> bool {
        let is_allowed = self.running < self.get();
        self.running += usize::from(is_allowed);
        is_allowed
    }

    /// Notes the speed of one of the requests that are running.
    pub(crate) fn note_speed(&mut self, bytes_per_second: f64) {
        let together = self.running as f64 * bytes_per_second;
        let fitting = (together / FAIR_SPEED).min(2.0 * self.most).max(FEWEST);
        // A few requests do not show what more of them would reach.
        let is_in_use = 4 * self.running >= 3 * self.get();
        if fitting > self.level || is_in_use {
            self.level += (fitting - self.level) * STEP;
        }
        self.ceiling = (self.ceiling + STEP).min(self.most);
    }

    /// Notes that the server has asked for fewer requests.
    pub(crate) fn note_throttle(&mut self) {
        if self.last_throttle.is_none_or(|last| last.elapsed() > THROTTLE_WINDOW) {
            self.last_throttle = Some(Instant::now());
            self.ceiling = (self.get() as f64 / 2.0).max(1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit after a while, on a link of this many MB/s whose connections reach at most 3.
    fn settle(limit: &mut ConcurrencyLimit, link: f64) -> usize {
        for _ in 0..2000 {
            limit.running = limit.get();
            limit.note_speed((link / limit.running as f64).min(3.0) * 1e6);
        }
        limit.get()
    }

    #[test]
    fn the_limit_suits_the_link_whatever_it_was_before() {
        let limit = &mut ConcurrencyLimit::new(32, 1000);
        let links = [1.25, 25_000.0, 12.6, 0.01, 125.1];
        assert_eq!(links.map(|link| settle(limit, link)), [4, 256, 25, 4, 250]);
        assert_eq!(settle(&mut ConcurrencyLimit::new(32, 20), 25_000.0), 20);
    }

    #[test]
    fn throttling_halves_the_limit_once_and_it_comes_back() {
        let limit = &mut ConcurrencyLimit::new(32, MAX_CONCURRENCY);
        (0..50).for_each(|_| limit.note_throttle());
        assert_eq!(limit.get(), 16);
        assert_eq!(settle(limit, 25_000.0), MAX_CONCURRENCY);
    }

    #[test]
    fn a_lone_slow_request_does_not_lower_the_limit() {
        let limit = &mut ConcurrencyLimit::new(32, MAX_CONCURRENCY);
        limit.running = 1;
        (0..1000).for_each(|_| limit.note_speed(1e6));
        assert_eq!(limit.get(), 32);
    }
}
