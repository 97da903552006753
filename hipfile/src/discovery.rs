//! What can be learnt without opening a device: which GPUs there are, and where a pointer is.

use std::sync::OnceLock;

use hipfile_core::base::process;
use hipfile_core::device::{self, Location, Survey};
use hipfile_core::engine::Config;

use crate::{Device, Error, Result, Runtime};

/// A device that can be opened.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The runtime that drives it.
    pub runtime: Runtime,
    /// Its index in that runtime.
    pub index: usize,
    /// Its product name.
    pub name: String,
}

/// # Listing GPUs
impl Device {
    /// How many GPUs [`list`](Self::list) gives.
    ///
    /// # Errors
    /// As for [`list`](Self::list).
    pub fn count() -> Result<usize> {
        Self::list().map(|gpus| gpus.len())
    }

    /// The GPUs that [`open`](Self::open) chooses from, which may be none. This starts their
    /// runtime, but opens no context on any of them.
    ///
    /// ```
    /// for gpu in hipfile::Device::list()? {
    ///     println!("{} device {} is a {}", gpu.runtime, gpu.index, gpu.name);
    /// }
    /// # Ok::<(), hipfile::Error>(())
    /// ```
    ///
    /// # Errors
    /// A `HIPFILE_*` variable cannot be used, or the driver failed.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        let named = Self::builder().settings()?.runtime;
        let is_allowed = |runtime: &Runtime| named.is_none_or(|named| named == *runtime);
        for runtime in [Runtime::Hip, Runtime::Cuda].into_iter().filter(is_allowed) {
            match Self::list_of(runtime) {
                Err(Error::NoGpu { .. }) => {}
                found => return found,
            }
        }
        Ok(Vec::new())
    }

    /// The devices of one runtime, whatever `HIPFILE_RUNTIME` says. The host runtime has one.
    ///
    /// # Errors
    /// [`Error::NoGpu`] says why the runtime has none, or the driver failed.
    pub fn list_of(runtime: Runtime) -> Result<Vec<DeviceInfo>> {
        let names = device::device_names(runtime)?.into_iter().enumerate();
        Ok(names.map(|(index, name)| DeviceInfo { runtime, index, name }).collect())
    }
}

/// What the GPU runtime said of a pointer, and of the thread that asked.
///
/// ```
/// let numbers = [0u8; 16];
/// let info = hipfile::PointerInfo::of(numbers.as_ptr(), 16)?;
/// assert_eq!(info.device_index(), None); // host memory
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PointerInfo {
    pub(crate) address: usize,
    location: Location,
    runtime: Option<Runtime>,
    current_index: Option<usize>,
}

impl PointerInfo {
    /// Asks where `pointer` is, and opens no device. An allocation that is made of several mappings
    /// is followed for `bytes` bytes. The first call picks the runtime for all later ones: the one
    /// that `HIPFILE_RUNTIME` names, or else the one that has a GPU.
    ///
    /// # Errors
    /// A `HIPFILE_*` variable cannot be used, or the driver failed.
    pub fn of<T>(pointer: *const T, bytes: usize) -> Result<Self> {
        static SURVEY: OnceLock<Result<Option<(Runtime, Survey)>>> = OnceLock::new();
        process::check()?;
        let address = pointer as usize;
        let survey = SURVEY.get_or_init(|| Ok(device::survey(Config::from_env()?.runtime)));
        let Some((runtime, survey)) = survey.as_ref().map_err(Error::clone)? else {
            let location = Location::Pageable;
            return Ok(Self { address, location, runtime: None, current_index: None });
        };
        let (location, current_index) = survey(address, bytes)?;
        Ok(Self { address, location, runtime: Some(*runtime), current_index: Some(current_index) })
    }

    /// The GPU runtime that answered. With none, every pointer counts as host memory, even one
    /// into a buffer of the host device.
    pub fn runtime(&self) -> Option<Runtime> {
        self.runtime
    }

    /// The index of the GPU that has the memory, or `None` for host memory, pinned or not.
    pub fn device_index(&self) -> Option<usize> {
        if let Location::Device { index, .. } = self.location { Some(index) } else { None }
    }

    /// The bytes from the pointer to the end of its allocation, as far as that was followed, or
    /// `None` for host memory.
    pub fn bytes_following(&self) -> Option<usize> {
        let Location::Device { end, .. } = self.location else { return None };
        Some(end.saturating_sub(self.address))
    }

    #[cfg(feature = "__internals")]
    pub(crate) fn followed_for(mut self, len: usize) -> Self {
        if let Location::Device { end, .. } = &mut self.location {
            *end = self.address + len;
        }
        self
    }

    /// Whether the memory migrates between its GPU and the host.
    pub fn is_managed(&self) -> bool {
        matches!(self.location, Location::Device { managed: true, .. })
    }

    /// The index of the asking thread's current GPU, or `None` if there is no GPU runtime.
    pub fn current_device_index(&self) -> Option<usize> {
        self.current_index
    }
}
