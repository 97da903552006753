//! Finds storage that is faster than the CPUs can fill the page cache from it.
//!
//! Filling takes ten times the CPU of a direct read. That costs the read nothing for as long as some
//! CPU has time left, so the test is whether filling keeps them all busy.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::{cpus, usage};

/// A verdict rests on this many bytes, several times what the workers have under way at once.
const SAMPLE_BYTES: u64 = 256 << 20;

/// The share of their time from which the CPUs count as saturated.
const SATURATED: f64 = 0.9;

/// A process that has fetched less than this share of what it read was served by other ranks' reads.
/// If it went around the cache, each of them would have to read everything.
const OWN_SHARE: f64 = 0.75;

/// How long a verdict is kept. Nothing is filled meanwhile, so nothing new is measured.
const VERDICT_LIFE: Duration = Duration::from_secs(60);

/// By each file system's device number.
static METERS: Mutex<BTreeMap<u64, Meter>> = Mutex::new(BTreeMap::new());

/// What some reads that fill the cache have cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The bytes that they gave.
    pub bytes: u64,
    /// The bytes that they asked of the storage.
    pub fetched: u64,
    /// The CPU time of all of them.
    pub cpu_time: Duration,
    /// The time during which any was under way.
    pub elapsed: Duration,
}

impl Cost {
    fn saturates(&self, cpus: usize) -> bool {
        let is_own = self.fetched as f64 >= OWN_SHARE * self.bytes as f64;
        is_own && self.cpu_time >= self.elapsed.mul_f64(SATURATED * cpus as f64)
    }
}

#[derive(Debug, Default)]
struct Meter {
    /// Since the last verdict.
    cost: Cost,
    under_way: usize,
    /// Up to when `cost.elapsed` has been counted.
    counted_to: Option<Instant>,
    cpu_bound_until: Option<Instant>,
}

impl Meter {
    /// Moves the clock on, and gives the time for which reads have been under way since it last moved.
    fn tick(&mut self) -> Duration {
        let now = Instant::now();
        let before = self.counted_to.replace(now).filter(|_| self.under_way > 0);
        before.map_or(Duration::ZERO, |before| now - before)
    }

    fn add(&mut self, more: Cost, cpus: usize) {
        self.cost.bytes += more.bytes;
        self.cost.fetched += more.fetched;
        self.cost.cpu_time += more.cpu_time;
        self.cost.elapsed += more.elapsed;
        if self.cost.bytes >= SAMPLE_BYTES && std::mem::take(&mut self.cost).saturates(cpus) {
            self.cpu_bound_until = Some(Instant::now() + VERDICT_LIFE);
        }
    }
}

/// Whether filling from this file system has lately been limited by the CPUs.
pub(super) fn is_cpu_bound(device: u64) -> bool {
    let until = METERS.lock().get(&device).and_then(|meter| meter.cpu_bound_until);
    until.is_some_and(|until| Instant::now() < until)
}

/// Counts reads from this file system that `cpus` CPUs could work on.
pub fn note(device: u64, cost: Cost, cpus: usize) {
    METERS.lock().entry(device).or_default().add(cost, cpus);
}

/// A read that fills the cache. It is counted when it is dropped, on the thread that began it.
pub(super) struct Metered {
    device: u64,
    bytes: u64,
    cpus: usize,
    cpu_time: Duration,
    fetched: u64,
}

impl Metered {
    /// Begins a read of `bytes` bytes, which is one of those that `threads` threads share.
    pub(super) fn begin(device: u64, bytes: u64, threads: usize) -> Self {
        let mut meters = METERS.lock();
        let meter = meters.entry(device).or_default();
        let elapsed = meter.tick();
        meter.cost.elapsed += elapsed;
        meter.under_way += 1;
        drop(meters);
        let cpus = cpus::less_those_kept(threads.min(cpus::available()));
        Self { device, bytes, cpus, cpu_time: usage::cpu_time(), fetched: usage::bytes_fetched() }
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        let cpu_time = usage::cpu_time().saturating_sub(self.cpu_time);
        let fetched = usage::bytes_fetched().saturating_sub(self.fetched);
        let mut meters = METERS.lock();
        let meter = meters.entry(self.device).or_default();
        let elapsed = meter.tick();
        meter.under_way -= 1;
        meter.add(Cost { bytes: self.bytes, fetched, cpu_time, elapsed }, self.cpus);
    }
}

#[test]
fn only_a_whole_sample_of_our_own_fetches_on_busy_cpus_is_a_verdict() {
    let is_verdict = |cost| {
        let mut meter = Meter::default();
        meter.add(cost, 2);
        meter.cpu_bound_until.is_some()
    };
    let saturating = Cost {
        bytes: SAMPLE_BYTES,
        fetched: SAMPLE_BYTES,
        cpu_time: Duration::from_millis(190),
        elapsed: Duration::from_millis(100),
    };
    assert!(is_verdict(saturating));
    assert!(!is_verdict(Cost { cpu_time: Duration::from_millis(150), ..saturating }));
    assert!(!is_verdict(Cost { fetched: SAMPLE_BYTES / 8, ..saturating }));
    assert!(!is_verdict(Cost { bytes: SAMPLE_BYTES / 2, ..saturating }));
}
