//! The adaptive concurrency limit and timeout of one origin.
//!
//! A store caps the speed of each connection, so more connections move more bytes until the link or the
//! CPUs are full. Past that point each request only gets slower. So the limit rises while requests are
//! about as fast as they have ever been, and falls once they are not.

use std::time::{Duration, Instant};

/// At 90 MB/s each, these fill 25 Gbit/s from the first request on.
const INITIAL_LIMIT: f64 = 32.0;

/// Slow answers never take the limit below this. Throttling (429 or 503) can take it to one.
const LOW_LIMIT: f64 = 8.0;

/// At 90 MB/s each, these nearly fill 200 Gbit/s.
pub(crate) const MAX_CONCURRENCY: usize = 256;

/// While requests take at most this many times their best time, the limit rises quickly.
const RISE_BELOW: f64 = 1.4;

/// Once they take this many times their best time, they compete, and the limit falls.
const FALL_FROM: f64 = 1.75;

/// Caps the slowdown of one sample, so that an outlier does not move the limit.
const MOST_SLOWDOWN: f64 = 3.0;

/// A body is only timed if its headers came within this many times the best latency.
const PROMPT: f64 = 1.25;

/// A request may take this many seconds longer than its best for no reason at all.
const NOISE: f64 = 0.01;

/// One 429 or 503 halves the limit. Others within this time were already in flight, and are ignored.
const THROTTLE_WINDOW: Duration = Duration::from_millis(250);

/// For this long after throttling, the limit rises only slowly.
const THROTTLE_COOLDOWN: Duration = Duration::from_secs(10);

/// The timeout for an origin that has not answered yet.
const INITIAL_TIMEOUT: Duration = Duration::from_secs(3);

const MIN_TIMEOUT: Duration = Duration::from_millis(100);

/// Each stall multiplies the timeout by the first, and each success by the second. They balance when
/// one request in twenty stalls. More stalls than that come from the network, and a new connection
/// would not help.
const AFTER_STALL: f64 = 1.3;
const AFTER_SUCCESS: f64 = 0.985;
const MAX_TIMEOUT_FACTOR: f64 = 32.0;

/// A request this many times slower than the others is given up.
const STRAGGLER: f64 = 8.0;

/// A figure, averaged over its latest samples.
#[derive(Debug, Default)]
pub(crate) struct MovingAverage {
    mean: f64,
    deviation: f64,
    /// The lowest mean so far.
    best: Option<f64>,
    samples: u32,
}

impl MovingAverage {
    /// The newest sample makes up one part in this many.
    const MEMORY: u32 = 16;

    pub(crate) fn note(&mut self, sample: f64) {
        self.samples = (self.samples + 1).min(Self::MEMORY);
        let share = f64::from(self.samples).recip();
        self.mean += (sample - self.mean) * share;
        self.deviation += ((sample - self.mean).abs() - self.deviation) * share;
        if self.samples == Self::MEMORY {
            self.best = Some(self.best.map_or(self.mean, |best| best.min(self.mean)));
        }
    }

    /// For a figure in seconds that has samples, a bound that a healthy request hardly ever exceeds.
    pub(crate) fn bound(&self) -> Option<Duration> {
        let seconds = 2.0 * self.mean + 4.0 * self.deviation;
        (self.samples > 0).then(|| Duration::from_secs_f64(seconds))
    }
}

/// How a request has gone so far.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    /// From the request to the head of its answer.
    pub(crate) wait: Duration,
    /// From the head until now.
    pub(crate) body: Duration,
    pub(crate) bytes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct ConcurrencyLimit {
    limit: f64,
    most: f64,
    /// What the timeout is multiplied by.
    timeout_factor: f64,
    /// How many fetches are under way.
    pub(crate) running: usize,
    /// From a request to the head of its answer.
    wait: MovingAverage,
    /// For each byte of a body.
    pace: MovingAverage,
    /// How many times as long requests take as they would at the best wait and pace.
    slowdown: MovingAverage,
    last_throttle: Option<Instant>,
}

impl ConcurrencyLimit {
    /// For an origin that may have this many `connections`.
    pub(crate) fn new(connections: usize) -> Self {
        let most = connections.clamp(1, MAX_CONCURRENCY) as f64;
        Self { limit: INITIAL_LIMIT.min(most), most, timeout_factor: 1.0, ..Self::default() }
    }

    /// How many fetches may run at once.
    pub(crate) fn get(&self) -> usize {
        self.limit as usize
    }

    pub(crate) fn note_wait(&mut self, wait: Duration) {
        self.wait.note(wait.as_secs_f64());
        self.adjust(Sample { wait, body: Duration::ZERO, bytes: 0 });
    }

    pub(crate) fn note_body(&mut self, sample: Sample) {
        // If we saw the headers late, the body was already buffered and would seem too fast.
        let wait = sample.wait.as_secs_f64();
        if self.wait.best.is_none_or(|best| wait <= best * PROMPT + NOISE / 10.0) {
            self.pace.note(sample.body.as_secs_f64() / sample.bytes as f64);
        }
        self.adjust(sample);
    }

    pub(crate) fn note_stall(&mut self) {
        self.timeout_factor = (self.timeout_factor * AFTER_STALL).min(MAX_TIMEOUT_FACTOR);
    }

    pub(crate) fn note_success(&mut self) {
        self.timeout_factor = (self.timeout_factor * AFTER_SUCCESS).max(1.0);
    }

    /// Whether a stall is likely to be one connection's fault, and not the network's.
    pub(crate) fn stalls_are_rare(&self) -> bool {
        self.timeout_factor < MAX_TIMEOUT_FACTOR / 4.0
    }

    /// Notes that the server has asked for fewer requests.
    pub(crate) fn note_throttle(&mut self) {
        if self.last_throttle.is_none_or(|last| last.elapsed() > THROTTLE_WINDOW) {
            self.last_throttle = Some(Instant::now());
            self.limit = (self.limit / 2.0).max(1.0);
        }
    }

    fn adjust(&mut self, Sample { wait, body, bytes }: Sample) {
        let (wait, body) = (wait.as_secs_f64(), body.as_secs_f64());
        let best_body = self.pace.best.map_or(body, |pace| pace * bytes as f64);
        let best = self.wait.best.unwrap_or(wait) + best_body;
        self.slowdown.note(((wait + body + NOISE) / (best + NOISE)).min(MOST_SLOWDOWN));
        let slowdown = self.slowdown.mean;
        let is_in_use = 4 * self.running >= 3 * self.get();
        let was_throttled =
            self.last_throttle.is_some_and(|last| last.elapsed() < THROTTLE_COOLDOWN);
        if slowdown < FALL_FROM {
            let step = if slowdown < RISE_BELOW && !was_throttled { 2.0 } else { 1.0 / 4.0 };
            if is_in_use {
                self.limit = (self.limit + step).min(self.most);
            }
        } else if self.limit > LOW_LIMIT {
            self.limit = (self.limit - 1.0 / 16.0).max(LOW_LIMIT);
        } else {
            // So few requests cannot be competing, so the network itself has become slower.
            self.wait.best = None;
            self.pace.best = None;
        }
    }

    /// How long a request may receive nothing before it is tried on another connection.
    pub(crate) fn timeout(&self) -> Duration {
        self.known_timeout().unwrap_or(INITIAL_TIMEOUT)
    }

    /// The same, once the origin has answered.
    pub(crate) fn known_timeout(&self) -> Option<Duration> {
        self.wait.bound().map(|bound| bound.max(MIN_TIMEOUT).mul_f64(self.timeout_factor))
    }

    /// The fewest bytes that a body must bring in `time`, to be no straggler.
    pub(crate) fn fewest_bytes_in(&self, time: Duration) -> usize {
        let is_known = self.pace.samples >= MovingAverage::MEMORY / 4 && self.pace.mean > 0.0;
        if is_known { (time.as_secs_f64() / self.pace.mean / STRAGGLER) as usize } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit after a while, where a link is full at this many connections of `speed` bytes a
    /// second.
    fn settle(limit: &mut ConcurrencyLimit, full_at: f64, speed: f64) -> usize {
        for _ in 0..20_000 {
            limit.running = limit.get();
            let share = speed * (full_at / limit.running as f64).min(1.0);
            let body = Duration::from_secs_f64(8e6 / share);
            limit.note_body(Sample { wait: Duration::from_millis(30), body, bytes: 8_000_000 });
        }
        limit.get()
    }

    #[test]
    fn the_limit_fills_the_link_and_goes_little_further() {
        let settled = |most, full_at| settle(&mut ConcurrencyLimit::new(most), full_at, 90e6);
        assert_eq!(settled(MAX_CONCURRENCY, 1000.0), MAX_CONCURRENCY);
        assert_eq!(settled(20, 1000.0), 20);
        assert!((70..=160).contains(&settled(MAX_CONCURRENCY, 70.0)));
    }

    #[test]
    fn the_limit_comes_back_after_throttling_and_on_a_slower_network() {
        let limit = &mut ConcurrencyLimit::new(MAX_CONCURRENCY);
        (0..50).for_each(|_| limit.note_throttle());
        assert_eq!(limit.get(), 16);
        assert_eq!(settle(limit, 1000.0, 90e6), MAX_CONCURRENCY);
        assert_eq!(settle(limit, 1000.0, 10e6), MAX_CONCURRENCY);
    }

    #[test]
    fn bodies_that_have_piled_up_are_not_timed() {
        let limit = &mut ConcurrencyLimit::new(MAX_CONCURRENCY);
        (0..20).for_each(|_| limit.note_wait(Duration::from_millis(30)));
        settle(limit, 1000.0, 90e6);
        let piled_up = Sample {
            wait: Duration::from_millis(80),
            body: Duration::from_millis(1),
            bytes: 4_000_000,
        };
        (0..100).for_each(|_| limit.note_body(piled_up));
        assert_eq!(limit.pace.best.map(|pace| (1e-6 / pace).round()), Some(90.0));
    }

    #[test]
    fn only_frequent_stalls_lengthen_the_timeout() {
        let timeout_with_one_stall_in = |count: usize| {
            let mut limit = ConcurrencyLimit::new(MAX_CONCURRENCY);
            limit.note_wait(Duration::from_millis(1));
            for _ in 0..50 {
                limit.note_stall();
                (1..count).for_each(|_| limit.note_success());
            }
            limit.timeout()
        };
        assert_eq!(timeout_with_one_stall_in(100), MIN_TIMEOUT);
        assert!(timeout_with_one_stall_in(5) > 20 * MIN_TIMEOUT);
    }

    #[test]
    fn a_limit_that_is_not_used_does_not_rise() {
        let limit = &mut ConcurrencyLimit::new(MAX_CONCURRENCY);
        (0..1000).for_each(|_| limit.note_wait(Duration::from_millis(30)));
        assert_eq!(limit.get(), 32);
    }
}
