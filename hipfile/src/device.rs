//! Opening a device, and what is asked of it as a whole.

use std::fmt;
use std::sync::Arc;

use hipfile_core::config::Config;
use hipfile_core::engine::Engine;
use hipfile_core::util::process;

use crate::{DirectMode, Error, Result, Runtime, Stats};

/// A GPU, or host memory that stands in for one.
///
/// Clones share one set of workers and staging memory, and so does opening the same device with
/// the same settings again. Those start at first use, and end with the last handle or buffer.
/// Any thread may use a device, and its own current GPU is left as it was.
///
/// ```
/// let gpu = hipfile::Device::auto()?;
/// let weights = gpu.alloc_from(&[1.0f32, 2.0])?;
/// assert_eq!(weights.to_vec()?, [1.0, 2.0]);
/// println!("ran on {gpu}");
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(crate) engine: Arc<Engine>,
}

impl Device {
    /// Opens the GPU with this index. HIP is tried before CUDA, unless `HIPFILE_RUNTIME` names one
    /// of them. The result is never the host device.
    ///
    /// # Errors
    /// [`Error::NoGpu`] says what each runtime answered. See also [`DeviceBuilder::open`].
    pub fn open(index: usize) -> Result<Self> {
        Self::builder().index(index).open()
    }

    /// Opens the host device: ordinary memory, with threads for streams. It works anywhere.
    ///
    /// # Errors
    /// As for [`DeviceBuilder::open`].
    pub fn host() -> Result<Self> {
        Self::builder().runtime(Runtime::Host).open()
    }

    /// Opens the first GPU, or the host device if there is none. `HIPFILE_RUNTIME=hip|cuda|host`
    /// chooses instead.
    ///
    /// # Errors
    /// As for [`DeviceBuilder::open`].
    pub fn auto() -> Result<Self> {
        Self::builder().allow_host(true).open()
    }

    /// Starts on a device with other than the default settings.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// The runtime that drives it.
    pub fn runtime(&self) -> Runtime {
        self.engine.gpu().driver().identity().runtime
    }

    /// Its index in that runtime.
    pub fn index(&self) -> usize {
        self.engine.gpu().driver().identity().index
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.engine.gpu().driver().identity().name
    }

    /// The bytes of device memory that are free. A dropped buffer counts once a background thread
    /// has freed it, which it does when the device's streams are idle.
    ///
    /// # Errors
    /// The driver failed.
    pub fn free_bytes(&self) -> Result<usize> {
        process::check()?;
        self.engine.gpu().driver().memory_info().map(|(free, _)| free)
    }

    /// The bytes of pinned memory that it holds for staging, which never pass its
    /// [limit](DeviceBuilder::pinned_limit). Your [`PinnedBuffer`](crate::PinnedBuffer)s are apart.
    pub fn pinned_bytes(&self) -> usize {
        self.engine.pinned_bytes()
    }

    /// What each backend has carried so far.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// Waits for every stream and every background request.
    ///
    /// # Errors
    /// Reports one failure that nobody has been told of: a stream's, or that of a background
    /// request whose completion was dropped. If there are more, later calls report them.
    ///
    /// Drivers end every graph capture on a device that is waited for as a whole. So this gives
    /// [`Error::Capturing`] if a stream that we made or borrowed is under capture. It cannot see
    /// other streams.
    pub fn synchronize(&self) -> Result<()> {
        self.engine.synchronize()
    }
}

/// For example, `cuda device 0 (NVIDIA H100)`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {} ({})", self.runtime(), self.index(), self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&format_args!("{self}")).finish()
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

    /// Runs this many disk workers, from 1 to 256. The default is one for each CPU that the process
    /// may use, but at least 4 and at most 16. One in eight is kept for
    /// [`Priority::High`](crate::Priority::High).
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Holds at most this many bytes of pinned staging memory: 8 MiB or more. The default, 256 MiB,
    /// reaches the link's rate.
    pub fn pinned_limit(self, bytes: usize) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// When to use the direct path.
    pub fn direct(self, mode: DirectMode) -> Self {
        Self { direct: Some(mode), ..self }
    }

    /// Opens the device.
    ///
    /// # Errors
    /// [`Error::NoGpu`], [`Error::NoSuchDevice`], or [`Error::Invalid`] for a setting or a
    /// `HIPFILE_*` variable that cannot be used.
    pub fn open(self) -> Result<Device> {
        let defaults = Config::from_env()?;
        let from_env =
            defaults.runtime.filter(|runtime| self.allow_host || *runtime != Runtime::Host);
        let config = Config {
            runtime: self.runtime.or(from_env),
            index: self.index,
            workers: self.workers,
            pinned_limit: self.pinned_limit.unwrap_or(defaults.pinned_limit),
            direct: self.direct.unwrap_or(defaults.direct),
            ..defaults
        };
        let engine = match Engine::shared(&config) {
            Err(Error::NoGpu { .. })
                if self.allow_host && config.runtime.is_none() && config.index == 0 =>
            {
                Engine::shared(&Config { runtime: Some(Runtime::Host), ..config })
            }
            other => other,
        };
        engine.map(|engine| Device { engine })
    }
}
