//! Who waits for a request: its caller, nobody, or a stream. [`Engine`] only wires the parts.
//!
//! One rule keeps delay from becoming deadlock. **Each wait that we put on a stream is released
//! with no further driver call that queues work, once the stream's earlier entries have ended.**
//! Disk workers and the watcher never call the driver, and need no lock that is held across a
//! driver call. Copies that belong to no stream are the pump's.

mod casts;
mod checksums;
mod config;
mod copies;
mod handle;
mod load_queue;
pub mod ordered;
mod pending;
mod pump;
mod streams;
mod tiles;
mod transfer;
mod unordered;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub use self::casts::{Casts, Conversion};
pub use self::checksums::{Checksums, Launches, Part};
pub use self::config::{Config, MAX_WORKERS};
pub use self::copies::Copies;
pub use self::handle::Handle;
use self::ordered::Ordered;
use self::pending::Pending;
use self::pump::Pump;
pub use self::streams::{Stream, Streams};
pub use self::tiles::{Decoding, Encoding, Tiles, WORK_BYTES, Workspace};
pub use self::transfer::Hook;
pub use self::unordered::{MAX_BACKGROUND, Unordered};
use crate::backend::{Backends, Carrier, Counters, Direct, InPlace, Lent, Staged, Stats, Work};
use crate::base::crc::CheckCounters;
use crate::base::error::Result;
use crate::base::process;
use crate::device::{Copier, Driver, Gpu, SideStreams};
use crate::plan::{Explanation, Request, RouteMode};
use crate::pool::{Budget, Pool, Workers};
use crate::store::CachePolicy;

/// What both ways of running a request are built on.
#[derive(Clone, Debug)]
struct Common {
    gpu: Arc<Gpu>,
    /// The disk workers.
    workers: Arc<Workers>,
    backends: Arc<Backends>,
    copier: Arc<Copier>,
    pump: Arc<Pump>,
    pending: Arc<Pending>,
    cache: CachePolicy,
}

impl Common {
    /// A request as this device carries it.
    #[inline]
    fn work(&self, mut request: Request, mode: RouteMode) -> Work {
        request.put_under(self.cache);
        Work::new(request, mode, self.workers.cap())
    }
}

/// One device's parts. Each starts its threads, and pins its memory, when it is first needed.
#[derive(Debug)]
pub struct Engine {
    /// Runs blocking and background requests.
    pub unordered: Arc<Unordered>,
    /// Runs requests in order on a stream.
    pub ordered: Arc<Ordered>,
    /// Makes copies and fills that involve no file.
    pub copies: Copies,
    /// Takes the checksums of buffers.
    pub checksums: Checksums,
    /// Converts floats to another type.
    pub casts: Casts,
    /// Encodes and decodes the tiles of packed tensors and deltas.
    pub tiles: Tiles,
    /// Counts how reads have fared against their checksums.
    pub checks: Arc<CheckCounters>,
    /// Creates, borrows and waits for streams.
    pub streams: Streams,
    config: Config,
    budget: Budget,
    common: Common,
}

/// The list of backends. Its order does not matter: their scores decide.
fn backends(config: &Config, gpu: &Arc<Gpu>, workers: &Arc<Workers>) -> Backends {
    let carriers: Vec<Box<dyn Carrier>> = vec![
        Box::new(Direct::new(gpu, config.direct_settings())),
        Box::new(InPlace { workers: Arc::clone(workers) }),
        Box::new(Lent::new(gpu, workers, config.lent_settings(gpu.driver().identity().quirks))),
        Box::new(Staged { workers: Arc::clone(workers), direct_mode: config.direct }),
    ];
    Backends::new(carriers, if config.stats { Counters::default() } else { Counters::off() })
}

impl Engine {
    /// The process's engine for `config`, shared for as long as anything uses it. All such
    /// engines share their disk workers.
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
        // Opening settles the runtime, and an engine may have been opened by that name.
        let engine = Self::wire(config, config.open_driver()?, Pool::of_process());
        Ok(find(&engine.config).unwrap_or_else(|| {
            open.push(Arc::downgrade(&engine));
            engine
        }))
    }

    /// Opens a device with an engine, and workers, of its own.
    pub fn open(config: &Config) -> Result<Arc<Self>> {
        Ok(Self::with_driver(config, config.open_driver()?))
    }

    /// The same over any driver, such as one that fails on demand.
    pub fn with_driver(config: &Config, driver: Arc<dyn Driver>) -> Arc<Self> {
        Self::wire(config, driver, Pool::for_disks())
    }

    fn wire(config: &Config, driver: Arc<dyn Driver>, pool: Arc<Pool>) -> Arc<Self> {
        let config = Config { runtime: Some(driver.identity().runtime), ..config.clone() };
        let gpu = Gpu::new(driver);
        if config.force_callbacks {
            gpu.switch_to_callbacks();
        }
        let budget = Budget::new(config.pinned_limit);
        let workers = Workers::for_disks(pool, config.workers, gpu.driver().node());
        let copier = Arc::new(Copier::new(&gpu));
        let side_streams = Arc::new(SideStreams::new(&gpu));
        Arc::new_cyclic(|engine: &Weak<Self>| {
            let common = Common {
                backends: Arc::new(backends(&config, &gpu, &workers)),
                pump: Arc::new(Pump::new(&gpu, &copier, &workers)),
                pending: Arc::new(Pending::new(engine.clone())),
                cache: config.cache,
                gpu,
                workers,
                copier,
            };
            let unordered = Arc::new(Unordered::new(common.clone(), &budget, &side_streams));
            let ordered = Arc::new(Ordered::new(common.clone(), &budget, config.direct));
            Self {
                copies: Copies::new(side_streams, &unordered, &ordered),
                checksums: Checksums::new(&common.gpu, &unordered, &ordered),
                casts: Casts::new(&common.gpu, &unordered, &ordered),
                tiles: Tiles::new(&common.gpu, &unordered),
                checks: Arc::default(),
                streams: Streams::new(&common.gpu, &common.pending, ordered.waker()),
                unordered,
                ordered,
                config,
                budget,
                common,
            }
        })
    }

    /// The device.
    #[inline]
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.common.gpu
    }

    /// The settings that it was opened with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The most disk workers that it uses at once.
    pub fn worker_count(&self) -> usize {
        self.common.workers.most()
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        let mut stats = self.common.backends.stats();
        if self.config.stats {
            stats.checks = self.checks.snapshot();
        }
        stats
    }

    /// How many bytes of staging memory the engine holds.
    pub fn pinned_bytes(&self) -> usize {
        self.budget.held()
    }

    /// How many bytes of the page cache are lent to the GPU now.
    pub fn lent_bytes(&self) -> usize {
        self.common.gpu.loans().bytes()
    }

    /// Explains a request of one plain range. Nothing is read, written or counted.
    pub fn explain(&self, mut request: Request) -> Result<Explanation> {
        process::check()?;
        request.put_under(self.config.cache);
        self.common.backends.explain(&request)
    }

    /// Sets up now what a first transfer of `len` bytes would have to.
    pub fn prepare(&self, len: usize) -> Result<()> {
        process::check()?;
        self.unordered.prepare(len)?;
        self.ordered.prepare(len)
    }

    /// Loads the copy kernel now, not once it has proved worth it. Says whether there is one.
    pub fn load_copy_kernel(&self) -> bool {
        self.common.copier.load_kernel()
    }
}
