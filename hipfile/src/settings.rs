//! A device's settings: how they are chosen, and what they came to.

use std::ops::RangeInclusive;

use hipfile_core::base::error;
use hipfile_core::engine::{self, Config, Engine};
use hipfile_core::pool;

use crate::{CachePolicy, Device, DirectMode, Error, Lending, Result, Runtime};

/// From a page to a size that no call reaches, and that can be rounded up without overflow.
const DIRECT_CALL_BYTES: RangeInclusive<usize> = 4 << 10..=1 << 40;

/// A device's settings, with the environment and the defaults applied. [`DeviceBuilder`] describes
/// each of them.
///
/// ```
/// let builder = hipfile::Device::builder().workers(3).allow_host(true);
/// assert_eq!(builder.settings()?.workers, 3);
/// assert_eq!(builder.open()?.settings().workers, 3);
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The runtime. Before a device is opened, `None` means whichever has a GPU.
    pub runtime: Option<Runtime>,
    /// The most disk workers that run at once.
    pub workers: usize,
    /// The most bytes of pinned staging memory.
    pub pinned_limit: usize,
    /// When the direct path is used.
    pub direct: DirectMode,
    /// The most bytes in one call of the direct path.
    pub largest_direct_call: usize,
    /// Whether [`Device::stats`] counts.
    pub stats: bool,
    /// Whether host callbacks order streams even where the runtime has a faster way.
    pub host_callbacks: bool,
    /// When the page cache is lent to the GPU.
    pub lending: Lending,
    /// The most bytes that are lent at once.
    pub lent_limit: usize,
    /// The policy of transfers that leave the page cache to the library.
    pub cache_policy: CachePolicy,
}

impl Settings {
    /// The most disk workers that can be asked for.
    pub const MAX_WORKERS: usize = engine::MAX_WORKERS;
    /// The lowest limit on pinned staging memory, in bytes.
    pub const MIN_PINNED_LIMIT: usize = pool::MIN_PINNED_LIMIT;
    /// The most unfinished background requests on a device. One more is [`Error::Busy`].
    pub const MAX_BACKGROUND_REQUESTS: usize = engine::MAX_BACKGROUND;

    pub(crate) fn of(config: &Config) -> Self {
        Self {
            runtime: config.runtime,
            workers: config.worker_count(),
            pinned_limit: config.pinned_limit,
            direct: config.direct,
            largest_direct_call: config.largest_direct_call,
            stats: config.stats,
            host_callbacks: config.force_callbacks,
            lending: config.lending,
            lent_limit: config.most_lent_bytes(),
            cache_policy: config.cache,
        }
    }
}

/// Settings for a [`Device`]. What is set here wins over the environment.
///
/// Devices opened with different settings are different devices, even on one GPU: buffers and
/// streams of one cannot be used with those of the other.
///
/// ```
/// // One of eight ranks on a machine.
/// let gpu = hipfile::Device::builder().workers(4).pinned_limit(64 << 20).allow_host(true).open()?;
/// assert_eq!(gpu.pinned_bytes(), 0);
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    runtime: Option<Runtime>,
    index: usize,
    allow_host: bool,
    workers: Option<usize>,
    pinned_limit: Option<usize>,
    direct: Option<DirectMode>,
    largest_direct_call: Option<usize>,
    stats: Option<bool>,
    host_callbacks: bool,
    lending: Option<Lending>,
    lent_limit: Option<usize>,
    cache_policy: Option<CachePolicy>,
}

impl DeviceBuilder {
    /// Uses this runtime and no other.
    pub fn runtime(self, runtime: Runtime) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// Opens the device with this index. The default is 0, which is also the host device's.
    pub fn index(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Whether to take the host device if there is no GPU, or if `HIPFILE_RUNTIME` asks for it.
    pub fn allow_host(self, allow_host: bool) -> Self {
        Self { allow_host, ..self }
    }

    /// Runs at most this many disk workers at once, from 1 to 256. The default is
    /// `HIPFILE_WORKERS`, or else 64. Under that cap, copies from the page cache get a worker for
    /// each CPU, and transfers that wait for storage get as many as the storage can use. One in eight
    /// is kept for [`Priority::High`](crate::Priority::High).
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Holds at most this many bytes of pinned staging memory: 8 MiB or more. The default is
    /// `HIPFILE_PINNED_LIMIT`, or else 256 MiB, which reaches the link's rate.
    pub fn pinned_limit(self, bytes: usize) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// When to use the direct path.
    pub fn direct(self, mode: DirectMode) -> Self {
        Self { direct: Some(mode), ..self }
    }

    /// Moves at most this many bytes, rounded up to whole blocks, in one call of the direct path:
    /// from 4 KiB to 1 TiB. The default, 16 MiB, does not keep an urgent request waiting long.
    pub fn largest_direct_call(self, bytes: usize) -> Self {
        Self { largest_direct_call: Some(bytes), ..self }
    }

    /// When to lend the page cache to the GPU. The default is `HIPFILE_LENDING`, or else
    /// [`Lending::Auto`].
    pub fn lending(self, lending: Lending) -> Self {
        Self { lending: Some(lending), ..self }
    }

    /// Lends at most this many bytes at once, since the kernel cannot reclaim them meanwhile. The
    /// default is `HIPFILE_LENT_LIMIT`, or else 4 GiB, but no more than an eighth of the memory that
    /// the process may use.
    pub fn lent_limit(self, bytes: usize) -> Self {
        Self { lent_limit: Some(bytes), ..self }
    }

    /// The policy of the transfers whose own is [`CachePolicy::Auto`] or [`CachePolicy::NoReuse`].
    /// The default is `HIPFILE_CACHE`, or else `Auto`, which changes neither.
    pub fn cache_policy(self, policy: CachePolicy) -> Self {
        Self { cache_policy: Some(policy), ..self }
    }

    /// Whether [`Device::stats`] counts. It does by default, unless `HIPFILE_STATS_LEVEL` is 0.
    pub fn stats(self, stats: bool) -> Self {
        Self { stats: Some(stats), ..self }
    }

    /// Whether to order streams with host callbacks even where the runtime has stream memory
    /// operations, which are faster. The default is false.
    pub fn host_callbacks(self, host_callbacks: bool) -> Self {
        Self { host_callbacks, ..self }
    }

    fn config(&self) -> Result<Config> {
        let defaults = Config::from_env()?;
        let from_env =
            defaults.runtime.filter(|runtime| self.allow_host || *runtime != Runtime::Host);
        let config = Config {
            runtime: self.runtime.or(from_env),
            index: self.index,
            workers: self.workers.or(defaults.workers),
            pinned_limit: self.pinned_limit.unwrap_or(defaults.pinned_limit),
            direct: self.direct.unwrap_or(defaults.direct),
            largest_direct_call: self.largest_direct_call.unwrap_or(defaults.largest_direct_call),
            lending: self.lending.unwrap_or(defaults.lending),
            lent_limit: self.lent_limit.or(defaults.lent_limit),
            cache: self.cache_policy.unwrap_or(defaults.cache),
            stats: self.stats.unwrap_or(defaults.stats),
            force_callbacks: self.host_callbacks,
            ..defaults
        };
        config.validate()?;
        if !DIRECT_CALL_BYTES.contains(&config.largest_direct_call) {
            return Err(error::invalid("largest_direct_call", "it must be from 4 KiB to 1 TiB"));
        }
        Ok(config)
    }

    /// The settings that [`open`](Self::open) would use. No runtime is loaded.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting or a `HIPFILE_*` variable that cannot be used.
    pub fn settings(&self) -> Result<Settings> {
        self.config().map(|config| Settings::of(&config))
    }

    /// Opens the device.
    ///
    /// # Errors
    /// [`Error::NoGpu`], [`Error::NoSuchDevice`], or [`Error::Invalid`] for a setting or a
    /// `HIPFILE_*` variable that cannot be used.
    pub fn open(self) -> Result<Device> {
        let config = self.config()?;
        let may_use_host = self.allow_host && config.runtime.is_none() && config.index == 0;
        let engine = match Engine::shared(&config) {
            Err(Error::NoGpu { .. }) if may_use_host => {
                Engine::shared(&Config { runtime: Some(Runtime::Host), ..config })
            }
            other => other,
        };
        engine.map(|engine| Device { engine })
    }
}
