//! A driver, and ownership of what it hands out.
//!
//! Freeing can wait for every stream, and the last owner can be any thread, a worker that a stream
//! waits for included. So a destructor here never calls the driver: it tells the reaper to.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{self, Result};
use crate::runtime::{Driver, EventKind, RawEvent, RawStream};
use crate::util::backoff::Backoff;
use crate::util::process;
use crate::util::region::Region;
use crate::util::thread::{Serial, Task};

/// Past this many unfreed things, an allocation first lets the reaper catch up.
const MAX_BACKLOG: u64 = 256;

/// A reaper that frees nothing for this long is behind a held stream, and is not waited for.
const PATIENCE: Duration = Duration::from_millis(250);

/// Counts of the reaper's tasks.
#[derive(Debug, Default)]
struct Backlog {
    queued: AtomicU64,
    done: AtomicU64,
    /// One more than `done` was when the reaper was last found stuck.
    stuck_at: AtomicU64,
}

/// One open device.
#[derive(Debug)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    reaper: Serial,
    notifier: Serial,
    backlog: Arc<Backlog>,
}

impl Gpu {
    pub(crate) fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self {
            driver,
            reaper: Serial::new("reaper"),
            notifier: Serial::new("notify"),
            backlog: Arc::default(),
        })
    }

    /// The device's driver.
    #[inline]
    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    pub(crate) fn shared_driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    /// Has `stream` run `work`, which must not call the driver or panic.
    ///
    /// # Safety
    /// The stream is live, and this device's.
    pub(crate) unsafe fn call_host<F: FnOnce() + Send + 'static>(
        &self,
        stream: RawStream,
        work: F,
    ) -> Result<()> {
        unsafe extern "C" fn run<F: FnOnce()>(data: *mut c_void) {
            // SAFETY: `call_host` boxed this for us, and a stream calls us once.
            let work = unsafe { Box::from_raw(data.cast::<F>()) };
            work();
        }
        let data = Box::into_raw(Box::new(work));
        // SAFETY: passed on from the caller. The callback frees the box, or we do if it was refused.
        unsafe {
            self.driver
                .call_host(stream, run::<F>, data.cast())
                .inspect_err(|_| drop(Box::from_raw(data)))
        }
    }

    /// Runs `release` on the reaper. Where it cannot run, what it owns is leaked: the device may
    /// still be using that.
    pub(crate) fn reap(&self, release: impl FnOnce(&dyn Driver) + Send + 'static) {
        let release = ManuallyDrop::new(release);
        if process::forked() {
            return;
        }
        let (driver, backlog) = (Arc::clone(&self.driver), Arc::clone(&self.backlog));
        backlog.queued.fetch_add(1, Relaxed);
        let _ = self.reaper.run(Box::new(move || {
            backlog.done.fetch_add(1, Relaxed);
            let _ = process::unless_exiting(|| {
                driver.adopt_thread();
                ManuallyDrop::into_inner(release)(&*driver);
                Ok(())
            });
        }));
    }

    /// Back-pressure. Each free may wait for every stream, so threads that allocate and drop in a
    /// loop can outrun the reaper without bound.
    pub(crate) fn pace_allocation(&self) {
        let Backlog { queued, done, stuck_at } = &*self.backlog;
        let goal = queued.load(Relaxed).saturating_sub(MAX_BACKLOG);
        let (mut seen, mut backoff) = (done.load(Relaxed), Backoff::new());
        while seen < goal && stuck_at.load(Relaxed) != seen + 1 {
            backoff.pause();
            match done.load(Relaxed) {
                now if now != seen => (seen, backoff) = (now, Backoff::new()),
                _ if backoff.stalled_for() > PATIENCE => stuck_at.store(seen + 1, Relaxed),
                _ => {}
            }
        }
    }

    /// Waits until everything dropped so far has been freed.
    pub fn flush_reaper(&self) {
        self.reaper.flush();
    }

    /// Runs a user's waker on a thread that no stream waits for.
    pub(crate) fn notify(&self, wake: Task) {
        if let Err(wake) = self.notifier.run(wake) {
            let _ = crate::util::thread::contain(wake);
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if process::forked() {
            mem::forget(Arc::clone(&self.driver));
            mem::forget(mem::replace(&mut self.reaper, Serial::new("")));
            mem::forget(mem::replace(&mut self.notifier, Serial::new("")));
        }
    }
}

/// A high-priority stream for our own copies. Drivers give those their own hardware queues, where
/// users' streams do not hold them up.
#[derive(Debug)]
pub(crate) struct SideStream {
    gpu: Arc<Gpu>,
    pub(crate) raw: RawStream,
}

impl SideStream {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { raw: gpu.driver().create_stream(true)?, gpu: Arc::clone(gpu) })
    }

    /// Queues work and waits for it. What was queued has ended even if this fails: `enqueue` may
    /// have failed halfway, and a wait that fails is tried again.
    pub(crate) fn run(&self, enqueue: impl FnOnce(RawStream) -> Result<()>) -> Result<()> {
        let queued = enqueue(self.raw);
        // SAFETY: the stream is ours.
        let wait = || unsafe { self.gpu.driver().synchronize_stream(self.raw) };
        queued.and(wait().inspect_err(|_| _ = wait()))
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the stream is ours, and its users waited for their work.
        self.gpu.reap(move |driver| _ = unsafe { driver.destroy_stream(raw) });
    }
}

/// An event of ours.
#[derive(Debug)]
pub(crate) struct OwnedEvent {
    gpu: Arc<Gpu>,
    pub(crate) raw: RawEvent,
}

impl OwnedEvent {
    pub(crate) fn new(gpu: &Arc<Gpu>, kind: EventKind) -> Result<Self> {
        Ok(Self { raw: gpu.driver().create_event(kind)?, gpu: Arc::clone(gpu) })
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unsafe { self.gpu.driver().query_event(self.raw) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        unsafe { self.gpu.driver().synchronize_event(self.raw) }
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the event is ours.
        self.gpu.reap(move |driver| _ = unsafe { driver.destroy_event(raw) });
    }
}

/// Host memory that can be pinned. Its owner drops it only once the device has finished with it.
#[derive(Debug)]
pub(crate) struct Staging {
    gpu: Arc<Gpu>,
    region: ManuallyDrop<Region>,
    /// Where the device sees the memory, once it is pinned.
    view: Option<usize>,
}

impl Staging {
    pub(crate) fn unpinned(gpu: &Arc<Gpu>, region: Region) -> Self {
        Self { gpu: Arc::clone(gpu), region: ManuallyDrop::new(region), view: None }
    }

    /// Maps `len` bytes, touches them on up to `threads` threads, and pins them.
    pub(crate) fn pinned(gpu: &Arc<Gpu>, len: usize, threads: usize) -> Result<Self> {
        let mut region = Region::new(len)?;
        region.touch(threads);
        let mut staging = Self::unpinned(gpu, region);
        staging.pin().map(|()| staging)
    }

    pub(crate) fn pin(&mut self) -> Result<()> {
        if self.view.is_none() {
            // SAFETY: the region stays mapped until the reaper has unpinned it.
            let view = unsafe { self.gpu.driver().pin(self.address(), self.size()) };
            let refuse = |cause| error::out_of_memory("pinned", self.size() as u128, cause);
            self.view = Some(view.map_err(refuse)?);
        }
        Ok(())
    }

    pub(crate) fn address(&self) -> usize {
        self.region.address()
    }

    pub(crate) fn size(&self) -> usize {
        self.region.size()
    }

    /// The bytes, for an owner that has no work queued on them.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.region.bytes_mut()
    }

    pub(crate) fn view(&self) -> Option<usize> {
        self.view
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let region = unsafe { ManuallyDrop::take(&mut self.region) };
        if self.view.is_some() {
            self.gpu.reap(move |driver| {
                // SAFETY: we pinned the region, and the device has finished with it.
                let unpin = || unsafe { driver.unpin(region.address()) };
                // If the driver still held these addresses, it would take their next user's
                // memory for these pages.
                if unpin().or_else(|_| unpin()).is_err() {
                    mem::forget(region);
                }
            });
        }
    }
}
