//! Opening a device, and what is asked of it as a whole.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use hipfile_core::base::process;
use hipfile_core::engine::Engine;

use crate::{DeviceBuilder, Result, Runtime, Settings, Stats};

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

/// # Opening, settings and counters
impl Device {
    /// Opens the GPU with this index. HIP is tried before CUDA, unless `HIPFILE_RUNTIME` names one
    /// of them. The result is never the host device.
    ///
    /// # Errors
    /// [`Error::NoGpu`](crate::Error::NoGpu) says what each runtime answered. See also [`DeviceBuilder::open`].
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

    /// The settings that it runs with.
    pub fn settings(&self) -> Settings {
        Settings { workers: self.engine.worker_count(), ..Settings::of(self.engine.config()) }
    }

    /// Frees now the memory of dropped buffers, which is otherwise kept for reuse until the device
    /// is idle. This may wait for every stream.
    ///
    /// # Errors
    /// As for [`check_process`].
    pub fn release_dropped_memory(&self) -> Result<()> {
        process::check()?;
        self.engine.gpu().flush_reaper();
        Ok(())
    }

    /// The bytes of device memory that are free. A dropped buffer counts once a background thread
    /// has freed it, which it does when the device's streams are idle.
    ///
    /// # Errors
    /// The driver failed.
    pub fn free_bytes(&self) -> Result<usize> {
        process::check()?;
        self.engine.gpu().driver().memory_info().map(|memory| memory.free)
    }

    /// The bytes of pinned memory that it holds for staging, which never pass its
    /// [limit](DeviceBuilder::pinned_limit). Your [`PinnedBuffer`](crate::PinnedBuffer)s are apart.
    pub fn pinned_bytes(&self) -> usize {
        self.engine.pinned_bytes()
    }

    /// The bytes of the page cache that are [lent](crate::Lending) to the GPU now. They never pass
    /// their [limit](DeviceBuilder::lent_limit), and fall to 0 soon after the reads have ended and
    /// the GPU is idle.
    pub fn lent_bytes(&self) -> usize {
        self.engine.lent_bytes()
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
    /// [`Error::Capturing`](crate::Error::Capturing) if a stream that we made or borrowed is under
    /// capture. It cannot see other streams.
    pub fn synchronize(&self) -> Result<()> {
        self.engine.streams.synchronize_all()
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

/// Two handles are equal if they can use each other's buffers and streams: they were opened on the
/// same device with the same settings.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.engine, &other.engine)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.engine).hash(state);
    }
}

/// For bindings: says whether this process can still use devices.
///
/// It takes no lock, so a caller can ask before it takes one of its own that a fork may have left held.
///
/// # Errors
/// [`Error::Forked`](crate::Error::Forked) or [`Error::Exiting`](crate::Error::Exiting).
#[inline]
pub fn check_process() -> Result<()> {
    process::check()
}
