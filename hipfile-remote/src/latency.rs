//! How long an origin's reads usually take, and so when one has stalled.

use std::time::Duration;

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
const STRAGGLER: u64 = 8;

/// A figure, averaged over its latest samples.
#[derive(Debug, Default)]
pub(crate) struct MovingAverage {
    mean: f64,
    deviation: f64,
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
    }

    /// For a figure in seconds that has samples, a bound that a healthy request hardly ever exceeds.
    pub(crate) fn bound(&self) -> Option<Duration> {
        let seconds = 2.0 * self.mean + 4.0 * self.deviation;
        (self.samples > 0).then(|| Duration::from_secs_f64(seconds))
    }
}

#[derive(Debug)]
pub(crate) struct Latency {
    /// What the timeout is multiplied by.
    timeout_factor: f64,
    /// From a request to the head of its answer.
    wait: MovingAverage,
    /// The seconds for each byte.
    pace: MovingAverage,
}

impl Latency {
    pub(crate) fn new() -> Self {
        Self { timeout_factor: 1.0, wait: MovingAverage::default(), pace: MovingAverage::default() }
    }

    pub(crate) fn note_wait(&mut self, wait: Duration) {
        self.wait.note(wait.as_secs_f64());
    }

    pub(crate) fn note_speed(&mut self, bytes_per_second: f64) {
        self.pace.note(bytes_per_second.recip());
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

    /// How long a request may receive nothing before it is tried on another connection.
    pub(crate) fn timeout(&self) -> Duration {
        self.known_timeout().unwrap_or(INITIAL_TIMEOUT)
    }

    /// The same, once the origin has answered.
    pub(crate) fn known_timeout(&self) -> Option<Duration> {
        self.wait.bound().map(|bound| bound.max(MIN_TIMEOUT).mul_f64(self.timeout_factor))
    }

    /// How many bytes a body brings in `time`, once a few have shown that.
    pub(crate) fn usual_bytes_in(&self, time: Duration) -> Option<u64> {
        let is_known = self.pace.samples >= MovingAverage::MEMORY / 4 && self.pace.mean > 0.0;
        is_known.then(|| (time.as_secs_f64() / self.pace.mean) as u64)
    }

    /// The fewest bytes that a body must bring in `time`, to be no straggler.
    pub(crate) fn fewest_bytes_in(&self, time: Duration) -> u64 {
        self.usual_bytes_in(time).unwrap_or(0) / STRAGGLER
    }
}

#[test]
fn only_frequent_stalls_lengthen_the_timeout() {
    let timeout_with_one_stall_in = |count: usize| {
        let mut latency = Latency::new();
        latency.note_wait(Duration::from_millis(1));
        for _ in 0..50 {
            latency.note_stall();
            (1..count).for_each(|_| latency.note_success());
        }
        latency.timeout()
    };
    assert_eq!(timeout_with_one_stall_in(100), MIN_TIMEOUT);
    assert!(timeout_with_one_stall_in(5) > 20 * MIN_TIMEOUT);
}
