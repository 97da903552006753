//! How fast workers stage cached bytes, and how many are doing so.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

/// Workers that together stage this many bytes a second are faster alone. Each pin holds up their
/// copies, which keeps the two ways together to about four fifths of a PCIe 5 link.
const ENOUGH: f64 = 40e9;

/// The bytes a second that a worker is assumed to stage, until that has been measured.
const USUAL_RATE: f64 = 5e9;

/// The rate is that of about this many of the latest bytes. A first read faults its slots in,
/// which must not count for much.
const MEMORY: f64 = 1e9;

#[derive(Debug)]
pub(super) struct StagingRate {
    seconds_per_byte: Mutex<f64>,
    permits: AtomicUsize,
}

impl Default for StagingRate {
    fn default() -> Self {
        Self { seconds_per_byte: Mutex::new(1.0 / USUAL_RATE), permits: AtomicUsize::new(0) }
    }
}

impl StagingRate {
    /// Whether this many workers stage so fast that lending would gain nothing.
    pub(super) fn suffices(&self, workers: usize) -> bool {
        workers as f64 / *self.seconds_per_byte.lock() >= ENOUGH
    }

    fn note(&self, bytes: usize, seconds: f64) {
        let mut average = self.seconds_per_byte.lock();
        *average += (seconds - *average * bytes as f64) / MEMORY;
    }

    /// Counts one more worker as staging, unless `most` are.
    pub(super) fn admit(self: &Arc<Self>, most: usize) -> Option<StagingPermit> {
        let one_more = |count| (count < most).then_some(count + 1);
        self.permits.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(StagingPermit(Arc::clone(self)))
    }
}

/// A permit for one worker to stage one piece of a lent job.
#[derive(Debug)]
pub(crate) struct StagingPermit(Arc<StagingRate>);

impl StagingPermit {
    /// Runs `fill`, which stages `bytes` bytes, and learns from its time.
    pub(crate) fn time(self, bytes: usize, fill: impl FnOnce()) {
        let start = Instant::now();
        fill();
        self.0.note(bytes, start.elapsed().as_secs_f64());
    }
}

impl Drop for StagingPermit {
    fn drop(&mut self) {
        self.0.permits.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
#[test]
fn many_workers_suffice_unless_they_prove_slow() {
    let pace = StagingRate::default();
    assert!(pace.suffices(16) && !pace.suffices(6));
    let stage_a_gigabyte = |rate: f64| (0..500).for_each(|_| pace.note(2_000_000, 2e6 / rate));
    stage_a_gigabyte(1.5e9);
    assert!(!pace.suffices(16));
    (0..3).for_each(|_| stage_a_gigabyte(6e9));
    assert!(pace.suffices(16));
}
