//! One open device: its driver, and the threads that serve whatever it hands out.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::activity::{Activity, Busy};
use super::loan::Loans;
use super::reaper::{Condition, Dropped, Reaper, Resource, Reusable};
use super::{Driver, Identity, collectives};
use crate::base::error::Result;
use crate::base::thread::{Serial, Task};
use crate::base::{Reason, Runtime, backoff, memory_limit, process};

/// Dropped pinned memory may hold this share of the machine's memory while the GPU is busy.
const UNRELEASED_SHARE: usize = 8;

/// How long closing a device waits for its memory to be released.
const LONGEST_CLOSE: Duration = Duration::from_secs(1);

/// One open device.
#[derive(Debug)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    reaper: Arc<Reaper>,
    loans: Arc<Loans>,
    notifier: Serial,
    dropper: Serial,
    /// Whether streams wait on words, and write them, through host callbacks.
    uses_callbacks: AtomicBool,
    /// How many waits for the whole device have begun.
    synchronizations_begun: AtomicU64,
    /// The number of the latest one that has ended.
    synchronization_ended: AtomicU64,
    /// Whether some work can only be known to have ended by such a wait.
    has_untracked_work: AtomicBool,
}

/// A physical GPU has one reaper however often it is opened, since a release affects all of its
/// streams. Each host device is a thing of its own.
static REAPERS: LazyLock<Mutex<ReaperOfGpu>> = LazyLock::new(Mutex::default);

/// A GPU is known by its runtime and its index.
type ReaperOfGpu = HashMap<(Runtime, usize), Arc<Reaper>>;

/// Why unpinning could deadlock with a collective in this process, if it could. This calls the driver.
pub(super) fn collective_hazard(driver: &dyn Driver) -> Option<Reason> {
    let Identity { runtime, index, .. } = *driver.identity();
    let has_opened_another = REAPERS
        .lock()
        .keys()
        .any(|&(its_runtime, its_index)| its_runtime == runtime && its_index != index);
    if has_opened_another || driver.has_sibling_in_use() {
        return Some(Reason::SeveralGpus);
    }
    collectives::has_group().then_some(Reason::CollectiveGroup)
}

fn reaper_for(identity: &Identity) -> Arc<Reaper> {
    let new = || Reaper::new(identity.quirks.releases_wait_for_streams);
    match identity.runtime {
        Runtime::Host => new(),
        runtime => Arc::clone(REAPERS.lock().entry((runtime, identity.index)).or_insert_with(new)),
    }
}

impl Gpu {
    pub(crate) fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self {
            reaper: reaper_for(driver.identity()),
            driver,
            loans: Arc::default(),
            notifier: Serial::new("notify"),
            dropper: Serial::new("drop"),
            uses_callbacks: AtomicBool::new(false),
            synchronizations_begun: AtomicU64::new(0),
            synchronization_ended: AtomicU64::new(0),
            has_untracked_work: AtomicBool::new(false),
        })
    }

    /// The device's driver.
    #[inline]
    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    #[inline]
    pub(super) fn activity(&self) -> &Arc<Activity> {
        &self.reaper.activity
    }

    /// What is lent to it of the page cache.
    pub(crate) fn loans(&self) -> &Arc<Loans> {
        &self.loans
    }

    /// Whether the GPU is idle, as far as we can know. This calls the driver.
    pub(crate) fn is_idle(&self) -> bool {
        process::unless_exiting(|| Ok(self.activity().idle_count().is_some())).unwrap_or(false)
    }

    /// Why nothing may be lent to it in this process, if that is so. This calls the driver.
    pub(crate) fn collective_hazard(&self) -> Option<Reason> {
        process::unless_exiting(|| Ok(collective_hazard(self.driver()))).ok().flatten()
    }

    /// Keeps the reaper from starting a release while the caller queues work.
    #[inline]
    pub fn queueing(&self) -> impl Sized {
        Busy::new(&**self.activity())
    }

    /// The same for work that stays on a stream until the result is dropped.
    pub(crate) fn hold_busy(&self) -> Busy {
        Busy::new(Arc::clone(self.activity()))
    }

    /// The same for streams that cannot be asked whether they have work.
    pub fn hold_releases(&self) -> Box<dyn Send> {
        Box::new(self.hold_busy())
    }

    /// Waits until a device that has been dropped has given its memory back. It gives up if the GPU is
    /// busy, or if the reaper is stuck behind a stream that we cannot see.
    pub fn wait_for_release(self: Arc<Self>) {
        let start = Instant::now();
        // Each thread of the device that still has memory also has a reference.
        let is_released = || Arc::strong_count(&self) == 1 && self.reaper.has_released_all();
        backoff::poll(|| is_released() || !self.is_idle() || start.elapsed() > LONGEST_CLOSE);
    }

    /// Whether a stream's wait on a word holds the driver's one callback thread.
    pub(crate) fn uses_callbacks(&self) -> bool {
        self.uses_callbacks.load(Relaxed)
    }

    /// From now on, streams use host callbacks in place of stream memory operations.
    pub(crate) fn switch_to_callbacks(&self) {
        self.uses_callbacks.store(true, Relaxed);
    }

    /// Waits for every stream. This ends any graph capture on the device.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let number = self.synchronizations_begun.fetch_add(1, SeqCst) + 1;
        self.driver.synchronize()?;
        self.synchronization_ended.fetch_max(number, SeqCst);
        Ok(())
    }

    /// Notes work that no event follows. Returns a number for [`has_synchronized`](Self::has_synchronized).
    pub(crate) fn note_untracked_work(&self) -> u64 {
        self.has_untracked_work.store(true, SeqCst);
        self.synchronizations_begun.load(SeqCst) + 1
    }

    /// Whether the wait for the whole device that has this number, or a later one, has ended.
    pub(crate) fn has_synchronized(&self, number: u64) -> bool {
        self.synchronization_ended.load(SeqCst) >= number
    }

    /// Has the reaper release something that no work uses.
    pub(super) fn reap(&self, resource: Resource) {
        self.reap_after(Some(resource), None);
    }

    /// Has the reaper poll `has_ended`, if given, until it is true, and then release `resource`.
    pub(super) fn reap_after(&self, resource: Option<Resource>, has_ended: Option<Condition>) {
        if process::forked() {
            return mem::forget((resource, has_ended));
        }
        let dropped =
            resource.map(|resource| Dropped { driver: Arc::clone(&self.driver), resource });
        self.reaper.add(dropped, has_ended);
    }

    /// Dropped memory of this shape that has not been released yet.
    pub(super) fn reuse(&self, shape: Reusable) -> Option<Resource> {
        self.reaper.reuse(&self.driver, shape)
    }

    /// Called before a user's allocation, so that dropped memory does not pile up without bound.
    pub(crate) fn pace_allocation(&self) {
        self.reaper.help();
    }

    /// Whether dropped pinned memory holds so much of the machine that the next allocation needs
    /// it. The kernel gives no timely refusal, as a driver does for device memory.
    pub(crate) fn hoards_host_memory(&self) -> bool {
        let held = self.reaper.host_bytes();
        held > 0 && held > memory_limit::of_machine() as usize / UNRELEASED_SHARE
    }

    /// Waits until all the memory dropped so far has been released. This may wait for every
    /// stream, and hold up other threads meanwhile.
    pub fn flush_reaper(&self) {
        self.reaper.flush(|| {
            if self.has_untracked_work.swap(false, SeqCst) {
                let _ = self.synchronize();
            }
        });
    }

    /// Drops a user's value on a thread that nothing waits for, not even a waker.
    pub(crate) fn drop_elsewhere(&self, value: Box<dyn Send>) {
        if let Err(task) = self.dropper.run(Box::new(move || drop(value))) {
            self.notify(task);
        }
    }

    /// Runs a user's waker on a thread that no stream waits for.
    pub(crate) fn notify(&self, wake: Task) {
        if let Err(wake) = self.notifier.run(wake) {
            let _ = crate::base::thread::contain(wake);
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if process::forked() {
            mem::forget(Arc::clone(&self.driver));
            mem::forget(Arc::clone(&self.reaper));
            mem::forget(mem::replace(&mut self.notifier, Serial::new("")));
            mem::forget(mem::replace(&mut self.dropper, Serial::new("")));
        }
    }
}
