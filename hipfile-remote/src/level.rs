//! Learns how many requests an origin can serve at once, and how long one should take.
//!
//! A store limits each connection, so more of them give more bytes until the link or the CPUs are
//! full. From then on each only gets slower. So the level rises while requests are about as fast as
//! they have ever been, and falls once they are not.

use std::time::{Duration, Instant};

/// At 90 MB/s each, these fill 25 Gbit/s from the first request on.
const FIRST_LEVEL: f64 = 32.0;

/// Slowness alone never takes the level lower. A server's own plea can take it to one.
const LOW_LEVEL: f64 = 8.0;

/// At 90 MB/s each, these nearly fill 200 Gbit/s.
pub(crate) const MOST_LEVEL: usize = 256;

/// Up to this many times their best time, requests are not in each other's way.
const FREE: f64 = 1.4;

/// From this many times their best time on, they are.
const CROWDED: f64 = 1.75;

/// One request that is far slower says no more than this about the others.
const MOST_SLOWDOWN: f64 = 3.0;

/// A head that came within this many times the best wait was seen when it came.
const PROMPT: f64 = 1.25;

/// A request may take this many seconds longer than its best for no reason at all.
const NOISE: f64 = 0.01;

/// The requests that were under way together plead together, and count as one.
const ONE_PLEA: Duration = Duration::from_millis(250);

/// For this long after a plea, the level only creeps up.
const CAUTION: Duration = Duration::from_secs(10);

/// The patience with an origin that has not answered yet.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

const LEAST_PATIENCE: Duration = Duration::from_millis(100);

/// Each stall multiplies the patience by the first, and each sound request by the second. They balance
/// when one request in twenty stalls. More than that is the network's nature, which a restart cannot help.
const AFTER_STALL: f64 = 1.3;
const AFTER_SUCCESS: f64 = 0.985;
const MOST_LENIENCY: f64 = 32.0;

/// A request this many times slower than the others is given up.
const STRAGGLER: f64 = 8.0;

/// A figure, averaged over its latest samples.
#[derive(Debug, Default)]
pub(crate) struct Trend {
    mean: f64,
    deviation: f64,
    /// The lowest mean so far.
    best: Option<f64>,
    samples: u32,
}

impl Trend {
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

    /// For a figure in seconds, a time that a sound sample hardly ever passes, if there has been any.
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

#[derive(Debug)]
pub(crate) struct Level {
    level: f64,
    most: f64,
    /// What the patience is multiplied by.
    leniency: f64,
    /// How many fetches are under way.
    pub(crate) running: usize,
    /// From a request to the head of its answer.
    wait: Trend,
    /// For each byte of a body.
    pace: Trend,
    /// How many times as long requests take as they would at the best wait and pace.
    slowdown: Trend,
    last_plea: Option<Instant>,
}

impl Level {
    /// For an origin that may have this many `connections`.
    pub(crate) fn new(connections: usize) -> Self {
        let most = connections.clamp(1, MOST_LEVEL) as f64;
        Self {
            level: FIRST_LEVEL.min(most),
            most,
            leniency: 1.0,
            running: 0,
            wait: Trend::default(),
            pace: Trend::default(),
            slowdown: Trend::default(),
            last_plea: None,
        }
    }

    /// How many fetches may run at once.
    pub(crate) fn get(&self) -> usize {
        self.level as usize
    }

    pub(crate) fn note_wait(&mut self, wait: Duration) {
        self.wait.note(wait.as_secs_f64());
        self.adjust(Sample { wait, body: Duration::ZERO, bytes: 0 });
    }

    pub(crate) fn note_body(&mut self, sample: Sample) {
        // Behind a head that we saw late, the body had piled up, and seems faster than any network.
        let wait = sample.wait.as_secs_f64();
        if self.wait.best.is_none_or(|best| wait <= best * PROMPT + NOISE / 10.0) {
            self.pace.note(sample.body.as_secs_f64() / sample.bytes as f64);
        }
        self.adjust(sample);
    }

    pub(crate) fn note_stall(&mut self) {
        self.leniency = (self.leniency * AFTER_STALL).min(MOST_LENIENCY);
    }

    pub(crate) fn note_success(&mut self) {
        self.leniency = (self.leniency * AFTER_SUCCESS).max(1.0);
    }

    /// Whether a stall is likely to be one connection's fault, and not the network's.
    pub(crate) fn stalls_are_rare(&self) -> bool {
        self.leniency < MOST_LENIENCY / 4.0
    }

    /// Notes that the server has asked for fewer requests.
    pub(crate) fn note_plea(&mut self) {
        if self.last_plea.is_none_or(|last| last.elapsed() > ONE_PLEA) {
            self.last_plea = Some(Instant::now());
            self.level = (self.level / 2.0).max(1.0);
        }
    }

    fn adjust(&mut self, Sample { wait, body, bytes }: Sample) {
        let (wait, body) = (wait.as_secs_f64(), body.as_secs_f64());
        let best_body = self.pace.best.map_or(body, |pace| pace * bytes as f64);
        let best = self.wait.best.unwrap_or(wait) + best_body;
        self.slowdown.note(((wait + body + NOISE) / (best + NOISE)).min(MOST_SLOWDOWN));
        let slowdown = self.slowdown.mean;
        let is_in_use = 4 * self.running >= 3 * self.get();
        let is_cautious = self.last_plea.is_some_and(|last| last.elapsed() < CAUTION);
        if slowdown < CROWDED {
            let step = if slowdown < FREE && !is_cautious { 2.0 } else { 1.0 / 4.0 };
            if is_in_use {
                self.level = (self.level + step).min(self.most);
            }
        } else if self.level > LOW_LEVEL {
            self.level = (self.level - 1.0 / 16.0).max(LOW_LEVEL);
        } else {
            // So few requests crowd nothing. The network itself has become slower.
            self.wait.best = None;
            self.pace.best = None;
        }
    }

    /// How long a request may be silent before another connection is the better bet.
    pub(crate) fn patience(&self) -> Duration {
        self.known_patience().unwrap_or(FIRST_PATIENCE)
    }

    /// The same, once the origin has answered.
    pub(crate) fn known_patience(&self) -> Option<Duration> {
        self.wait.bound().map(|bound| bound.max(LEAST_PATIENCE).mul_f64(self.leniency))
    }

    /// The fewest bytes that a body must bring in `time`, to be no straggler.
    pub(crate) fn fewest_bytes_in(&self, time: Duration) -> usize {
        let is_known = self.pace.samples >= Trend::MEMORY / 4 && self.pace.mean > 0.0;
        if is_known { (time.as_secs_f64() / self.pace.mean / STRAGGLER) as usize } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The level after a while, where a link is full at this many connections of `speed` bytes a
    /// second.
    fn settle(level: &mut Level, full_at: f64, speed: f64) -> usize {
        for _ in 0..20_000 {
            level.running = level.get();
            let share = speed * (full_at / level.running as f64).min(1.0);
            let body = Duration::from_secs_f64(8e6 / share);
            level.note_body(Sample { wait: Duration::from_millis(30), body, bytes: 8_000_000 });
        }
        level.get()
    }

    #[test]
    fn the_level_fills_the_link_and_goes_little_further() {
        assert_eq!(settle(&mut Level::new(MOST_LEVEL), 1000.0, 90e6), MOST_LEVEL);
        assert_eq!(settle(&mut Level::new(20), 1000.0, 90e6), 20);
        assert!((70..=160).contains(&settle(&mut Level::new(MOST_LEVEL), 70.0, 90e6)));
    }

    #[test]
    fn the_level_comes_back_after_a_plea_and_on_a_slower_network() {
        let level = &mut Level::new(MOST_LEVEL);
        (0..50).for_each(|_| level.note_plea());
        assert_eq!(level.get(), 16);
        assert_eq!(settle(level, 1000.0, 90e6), MOST_LEVEL);
        assert_eq!(settle(level, 1000.0, 10e6), MOST_LEVEL);
    }

    #[test]
    fn bodies_that_have_piled_up_set_no_standard() {
        let level = &mut Level::new(MOST_LEVEL);
        (0..20).for_each(|_| level.note_wait(Duration::from_millis(30)));
        settle(level, 1000.0, 90e6);
        let piled_up = Sample {
            wait: Duration::from_millis(80),
            body: Duration::from_millis(1),
            bytes: 4_000_000,
        };
        (0..100).for_each(|_| level.note_body(piled_up));
        assert_eq!(level.pace.best.map(|pace| (1e-6 / pace).round()), Some(90.0));
    }

    #[test]
    fn only_frequent_stalls_make_it_more_patient() {
        let patience_with_one_stall_in = |count: usize| {
            let mut level = Level::new(MOST_LEVEL);
            level.note_wait(Duration::from_millis(1));
            for _ in 0..50 {
                level.note_stall();
                (1..count).for_each(|_| level.note_success());
            }
            level.patience()
        };
        assert_eq!(patience_with_one_stall_in(100), LEAST_PATIENCE);
        assert!(patience_with_one_stall_in(5) > 20 * LEAST_PATIENCE);
    }

    #[test]
    fn a_level_that_is_not_used_does_not_rise() {
        let level = &mut Level::new(MOST_LEVEL);
        (0..1000).for_each(|_| level.note_wait(Duration::from_millis(30)));
        assert_eq!(level.get(), 32);
    }
}
