//! Runs requests: blocking, in the background, or in order on a stream.
//!
//! One rule keeps delay from becoming deadlock. **Each wait that we put on a stream is released
//! with no further driver call that queues work, once the stream's earlier entries have ended.**
//! Disk workers and the watcher never call the driver, and need no lock that is held across a
//! driver call. Copies that belong to no stream are the pump's.

mod budget;
pub mod config;
mod copier;
mod copy;
pub mod direct;
mod inline;
mod kernel_test;
pub mod ordered;
mod piece;
pub mod route;
mod scheduler;
mod staged;
mod submit;
mod tally;
mod transfer;
mod unstaged;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::budget::Budget;
pub use self::submit::{Handle, MAX_BACKGROUND};
pub use self::transfer::Hook;
use crate::backend::stats::{Counters, Stats};
use crate::base::error::{self, Result};
use crate::base::process;
use crate::device::gpu::{Gpu, StreamHandle, Tenure};
use crate::device::memory::{Memory, View};
use crate::device::{self as runtime, Driver, RawStream, StreamKind};
use crate::engine::config::Config;
use crate::order::faults::Faults;
use crate::order::ledger::Ledger;
use crate::order::stream::Stream;

/// How many dropped streams' failures are kept for [`Engine::synchronize`] to report.
const MAX_ORPHANED_FAILURES: usize = 256;

/// One device's workers, staging memory and bookkeeping. Each starts when it is first needed.
#[derive(Debug)]
pub struct Engine {
    gpu: Arc<Gpu>,
    config: Config,
    budget: Budget,
    workers: scheduler::Scheduler,
    slots: staged::Slots,
    pump: staged::Pump,
    copier: Arc<copier::Copier>,
    inline: inline::Inline,
    ordered: ordered::Ordered,
    direct: direct::Direct,
    counters: Counters,
    default_stream: Arc<Stream>,
    /// Streams by handle, so that two borrows of one share what is known of it.
    streams: Mutex<HashMap<RawStream, Weak<Stream>>>,
    /// Every unfinished request that its caller is not waiting in.
    ledger: Arc<Ledger>,
    background_count: AtomicUsize,
    detached: Mutex<submit::Detached>,
    /// The streams that may hold an unreported failure, oldest first.
    failing: Mutex<VecDeque<Arc<Faults>>>,
}

impl Engine {
    /// Opens a device with an engine of its own.
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        config.validate()?;
        Ok(Self::with_driver(config, runtime::open(config)?))
    }

    /// The process's engine for `config`, shared for as long as anything uses it.
    pub fn shared(config: &Config) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());
        process::check()?;
        let mut open = OPEN.lock();
        open.retain(|engine| engine.strong_count() > 0);
        let find = |config: &Config| {
            open.iter().filter_map(Weak::upgrade).find(|engine| engine.config == *config)
        };
        if let Some(engine) = find(config) {
            return Ok(engine);
        }
        let engine = Self::open(config)?;
        Ok(find(&engine.config).unwrap_or_else(|| {
            open.push(Arc::downgrade(&engine));
            engine
        }))
    }

    /// Builds an engine over any driver, such as one that fails on demand.
    #[allow(unsafe_code)]
    pub fn with_driver(config: &Config, driver: Arc<dyn Driver>) -> Arc<Self> {
        let config = Config { runtime: Some(driver.identity().runtime), ..config.clone() };
        let gpu = Gpu::new(driver);
        let (budget, threads) = (Budget::new(config.pinned_limit), config.worker_count());
        let workers = scheduler::Scheduler::new("disk", threads);
        // SAFETY: the default stream is always live.
        let default_stream =
            unsafe { StreamHandle::wrap(&gpu, RawStream::DEFAULT, Tenure::Borrowed) };
        Arc::new(Self {
            slots: staged::Slots::new(&gpu, &budget, threads),
            pump: staged::Pump::default(),
            copier: Arc::new(copier::Copier::new(&gpu)),
            inline: inline::Inline::default(),
            ordered: ordered::Ordered::new(&config),
            direct: direct::Direct::new(threads),
            counters: Counters::new(config.stats),
            default_stream: Arc::new(Stream::new(&gpu, default_stream)),
            streams: Mutex::default(),
            ledger: Arc::default(),
            background_count: AtomicUsize::new(0),
            detached: Mutex::default(),
            failing: Mutex::default(),
            gpu,
            config,
            budget,
            workers,
        })
    }

    /// The device.
    #[inline]
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The settings that it was opened with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        self.counters.snapshot()
    }

    /// How many bytes of staging memory the engine holds.
    pub fn pinned_bytes(&self) -> usize {
        self.budget.used()
    }

    /// How many disk workers it runs.
    pub fn worker_count(&self) -> usize {
        self.workers.size()
    }

    /// Allocates zeroed, pinned host memory, outside the engine's own limit.
    pub fn alloc_pinned(&self, len: usize) -> Result<Arc<Memory>> {
        Memory::pinned(&self.gpu, len, self.workers.size())
    }

    /// Sets up now what a first transfer of `view` would have to.
    pub fn prepare(&self, view: View<'_>) -> Result<()> {
        process::check()?;
        self.workers.start()?;
        self.pump.start(self)?;
        self.slots.prepare(view.size())?;
        self.ordered.prepare(self, view.size())
    }

    /// Loads the copy kernel now, not once it has proved worth it. Says whether there is one.
    pub fn load_copy_kernel(&self) -> bool {
        self.copier.load_kernel()
    }

    /// The device's default stream.
    pub fn default_stream(&self) -> &Arc<Stream> {
        &self.default_stream
    }

    /// Creates a stream.
    pub fn create_stream(&self, kind: StreamKind) -> Result<Arc<Stream>> {
        process::check()?;
        let handle = StreamHandle::create(&self.gpu, kind)?;
        // A stream that was borrowed per call may have had this handle before it was destroyed.
        self.streams.lock().remove(&handle.raw);
        Ok(self.adopt(handle.raw, || Stream::new(&self.gpu, handle)))
    }

    /// Wraps another library's stream.
    ///
    /// # Safety
    /// The handle is a stream of this runtime, and stays live until the result is dropped.
    #[allow(unsafe_code)]
    pub unsafe fn borrow_stream(&self, raw: RawStream) -> Result<Arc<Stream>> {
        // SAFETY: that is the promise that this tenure stands for.
        unsafe { self.wrap_stream(raw, Tenure::Borrowed) }
    }

    /// Wraps a stream that its owner may destroy between our calls, as C callers do.
    ///
    /// # Safety
    /// The handle is a stream of this runtime, and is live during each call that is given the result.
    #[allow(unsafe_code)]
    pub unsafe fn borrow_stream_per_call(&self, raw: RawStream) -> Result<Arc<Stream>> {
        // SAFETY: that is the promise that this tenure stands for.
        unsafe { self.wrap_stream(raw, Tenure::PerCall) }
    }

    #[allow(unsafe_code)]
    unsafe fn wrap_stream(&self, raw: RawStream, tenure: Tenure) -> Result<Arc<Stream>> {
        process::check()?;
        match raw.0 {
            // The second is the default stream's explicit name.
            0 | 1 => Ok(Arc::clone(&self.default_stream)),
            // It names another stream on each thread, so no two borrows of it share anything.
            2 if tenure == Tenure::PerCall => {
                // SAFETY: every thread has such a stream on every device.
                let handle = unsafe { StreamHandle::wrap(&self.gpu, raw, tenure) };
                Ok(Arc::new(Stream::new(&self.gpu, handle)))
            }
            2 => Err(error::invalid(
                "stream",
                "the per-thread handle names a different stream on each thread",
            )),
            // SAFETY: the caller vouches for the handle.
            _ if unsafe { self.gpu.driver().owns_stream(raw) }? => {
                // SAFETY: as above, and it is on this device.
                let wrap = || unsafe { StreamHandle::wrap(&self.gpu, raw, tenure) };
                Ok(self.adopt(raw, || Stream::new(&self.gpu, wrap())))
            }
            _ => Err(error::Error::DeviceMismatch("stream and the device given")),
        }
    }

    fn adopt(&self, raw: RawStream, make: impl FnOnce() -> Stream) -> Arc<Stream> {
        let mut streams = self.streams.lock();
        if streams.len() == streams.capacity() {
            streams.retain(|_, stream| stream.strong_count() > 0);
        }
        streams.get(&raw).and_then(Weak::upgrade).unwrap_or_else(|| {
            let stream = Arc::new(make());
            streams.insert(raw, Arc::downgrade(&stream));
            stream
        })
    }

    /// Waits for a stream, and reports its first unreported failure.
    pub fn synchronize_stream(&self, stream: &Stream) -> Result<()> {
        process::check()?;
        stream.refuse_capture()?;
        stream.drain()?;
        self.ordered.poke();
        stream.ledger.wait_all();
        stream.faults.report().map_or(Ok(()), Err)
    }

    /// Waits for every stream and background request. Reports one failure that nobody has
    /// been told of, and leaves any others for later calls.
    pub fn synchronize(&self) -> Result<()> {
        process::check()?;
        // Waiting for the device would end a capture. We can only see those of streams that we know.
        let mut known: Vec<_> = self.streams.lock().values().filter_map(Weak::upgrade).collect();
        known.push(Arc::clone(&self.default_stream));
        for stream in known {
            if stream.handle.is_capturing()? {
                return Err(error::Error::Capturing);
            }
        }
        self.gpu.synchronize()?;
        self.ordered.poke();
        self.ledger.wait_all();
        let mut failing = self.failing.lock();
        let first = std::iter::from_fn(|| failing.pop_front())
            .filter(|faults| faults.has_unreported())
            .find_map(|faults| faults.report());
        first.or_else(|| self.detached.lock().report()).map_or(Ok(()), Err)
    }

    /// Notes that `faults` has just taken a failure.
    pub(crate) fn note_failing(&self, faults: &Arc<Faults>) {
        let mut failing = self.failing.lock();
        failing.retain(|known| known.has_unreported());
        if !failing.iter().any(|known| Arc::ptr_eq(known, faults)) {
            failing.push_back(Arc::clone(faults));
        }
        if failing.len() > MAX_ORPHANED_FAILURES
            && let Some(newest) = failing.iter().rposition(|known| Arc::strong_count(known) == 1)
        {
            failing.remove(newest);
        }
    }
}
