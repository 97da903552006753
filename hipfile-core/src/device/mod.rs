//! What a device can do: one trait over HIP, CUDA and the host-memory device.
//!
//! The drivers are thin. They validate nothing, own nothing, and leave the calling thread's
//! current device as they found it. Each call is made in the relaxed capture mode, in which it does
//! not end another thread's graph capture.
#![allow(unsafe_code)]

mod cuda;
pub mod gpu;
mod hip;
pub mod host;
pub(crate) mod marks;
pub mod memory;
pub mod module;
pub mod table;
pub(crate) mod timeline;
mod types;

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::fmt;
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;

pub use self::types::*;
use crate::engine::config::Config;

use crate::base::error::{Error, Result};
use crate::base::process;

/// What drives a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// AMD's HIP runtime, from ROCm 6 or later.
    Hip,
    /// NVIDIA's CUDA driver.
    Cuda,
    /// Ordinary memory and threads that stand in for a GPU.
    Host,
}

impl Runtime {
    pub(crate) const ALL: [Self; 3] = [Self::Hip, Self::Cuda, Self::Host];
}

/// The name that `HIPFILE_RUNTIME` takes: `hip`, `cuda` or `host`.
impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hip => "hip",
            Self::Cuda => "cuda",
            Self::Host => "host",
        })
    }
}

/// One device of one runtime.
///
/// # Safety of the methods
/// Each handle must be live and this device's. Each address range must be mapped, and stay so
/// until the queued work that names it has run.
#[allow(clippy::missing_safety_doc)]
pub trait Driver: fmt::Debug + Send + Sync {
    /// Which device this is.
    fn identity(&self) -> &Identity;
    /// Makes the calling thread, one of our own, cheap to call from.
    fn adopt_thread(&self) {}
    /// Waits for every stream. This alone ends graph captures in any mode.
    fn synchronize(&self) -> Result<()>;

    /// Runs `work`, which calls another of the vendor's libraries, with this device current.
    fn while_current(&self, work: &mut dyn FnMut()) -> Result<()> {
        work();
        Ok(())
    }

    /// Free and total device memory, in bytes.
    fn memory_info(&self) -> Result<(usize, usize)>;
    /// Allocates `len > 0` bytes of device memory.
    fn alloc(&self, len: usize) -> Result<usize>;
    /// Frees an allocation that no work uses. This may wait for every stream.
    unsafe fn free(&self, address: usize) -> Result<()>;
    /// Pins host memory, and returns the address at which the device sees it.
    unsafe fn pin(&self, address: usize, len: usize) -> Result<usize>;
    /// Undoes [`pin`](Self::pin). This may wait for every stream.
    unsafe fn unpin(&self, address: usize) -> Result<()>;
    /// What the runtime knows of an address. An allocation that is made of several mappings is
    /// followed for `len` bytes.
    fn locate(&self, address: usize, len: usize) -> Result<Location>;
    /// A number that tells the allocation at `address` from every other, earlier ones included.
    fn allocation_id(&self, address: usize) -> Result<u64>;

    /// Creates a stream.
    fn create_stream(&self, kind: StreamKind) -> Result<RawStream>;
    /// Destroys an idle stream.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// Whether another library's stream is on this device.
    unsafe fn owns_stream(&self, stream: RawStream) -> Result<bool>;
    /// Waits for a stream.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;
    /// Whether a stream is idle.
    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool>;
    /// Whether work queued now would be captured into a graph, or break a capture.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;

    /// Queues a copy. Pageable memory has been read, or written, when this returns.
    unsafe fn copy(&self, stream: RawStream, copy: RawCopy) -> Result<()>;
    /// Queues a fill of `len` bytes. Unless the pattern's bytes are all equal, `address` and `len`
    /// are multiples of four.
    unsafe fn fill(
        &self,
        stream: RawStream,
        address: usize,
        pattern: [u8; 4],
        len: usize,
    ) -> Result<()>;
    /// Holds a stream until the pinned word that the device sees at `word` is at least `value`.
    unsafe fn wait_word(&self, stream: RawStream, word: usize, value: u64) -> Result<()>;
    /// Queues a store to such a word, after the effects of all earlier work.
    unsafe fn write_word(&self, stream: RawStream, word: usize, value: u64) -> Result<()>;
    /// Queues a host function, which must not call the driver.
    unsafe fn call_host(
        &self,
        stream: RawStream,
        function: HostFn,
        data: *mut c_void,
    ) -> Result<()>;

    /// Creates an event.
    fn create_event(&self, kind: EventKind) -> Result<RawEvent>;
    /// Destroys an event. Queued records and waits are not affected.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;
    /// Makes an event stand for a stream's work so far.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Holds a stream until an event's latest record.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Whether the latest record, if any, has been reached.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool>;
    /// Waits for the latest record, if any.
    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()>;
    /// The time between two timed records that have been reached.
    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32>;

    /// Loads the kernel that copies many small ranges, if this runtime has one. This may be slow,
    /// and may wait for every stream.
    fn copy_kernel(&self) -> Option<RawFunction> {
        None
    }
    /// Loads a whole, trusted image. One in text form ends with a zero byte.
    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule>;
    /// Unloads a module whose launches have ended. This may wait for every stream.
    unsafe fn unload_module(&self, module: RawModule) -> Result<()>;
    /// Looks up a kernel.
    unsafe fn function(&self, module: RawModule, name: &CStr) -> Result<Option<RawFunction>>;
    /// Queues a kernel. `arguments` has the layout of a C struct of its parameters.
    unsafe fn launch(
        &self,
        stream: RawStream,
        function: RawFunction,
        shape: Shape,
        arguments: &[u8],
    ) -> Result<()>;
}

/// Why a runtime gave no device.
enum Refusal {
    /// It is not installed or sees no GPU, so the next one is worth trying.
    Absent(String),
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

fn check_index(runtime: Runtime, index: usize, count: usize) -> Result<i32, Refusal> {
    match count {
        0 => Err(Refusal::Absent("it has no device".into())),
        _ if index >= count => Err(Error::NoSuchDevice { runtime, index, count }.into()),
        _ => Ok(index as i32),
    }
}

/// Opens the device that `config` names. With no runtime named, that is a GPU.
pub fn open(config: &Config) -> Result<Arc<dyn Driver>> {
    process::check()?;
    let mut tried = Vec::new();
    for runtime in config.runtime.map_or(vec![Runtime::Hip, Runtime::Cuda], |named| vec![named]) {
        let opened = match runtime {
            Runtime::Hip => hip::open(config.index),
            Runtime::Cuda => cuda::open(config.index),
            Runtime::Host => check_index(runtime, config.index, 1)
                .map(|_| Arc::new(host::Host::new(config.host_limits)) as _),
        };
        match opened {
            Ok(driver) => {
                process::watch(runtime);
                return Ok(driver);
            }
            Err(Refusal::Absent(reason)) => tried.push(format!("{runtime}: {reason}")),
            Err(Refusal::Failed(error)) => return Err(error),
        }
    }
    Err(Error::NoGpu { tried: tried.join("; ") })
}

/// The names of a runtime's devices, by index. No context is opened.
pub fn device_names(runtime: Runtime) -> Result<Vec<String>> {
    process::check()?;
    let name = |index| match runtime {
        Runtime::Hip => hip::open(index).map(|driver| driver.identity().name.clone()),
        Runtime::Cuda => cuda::find(index).map(|found| found.name),
        Runtime::Host => check_index(runtime, index, 1)
            .map(|_| host::Host::new(host::Limits::NONE).identity().name.clone()),
    };
    let mut names = Vec::new();
    loop {
        match name(names.len()) {
            Ok(name) => names.push(name),
            Err(Refusal::Failed(Error::NoSuchDevice { .. })) => return Ok(names),
            Err(Refusal::Failed(error)) => return Err(error),
            Err(Refusal::Absent(reason)) => {
                return Err(Error::NoGpu { tried: format!("{runtime}: {reason}") });
            }
        }
    }
}

/// Says where an address is, as [`Driver::locate`] does with a length, and which device is the calling thread's current one.
pub type Survey = Box<dyn Fn(usize, usize) -> Result<(Location, usize)> + Send + Sync>;

/// The runtime that has a GPU, and a way to ask it about addresses that opens none of its devices.
pub fn survey(only: Option<Runtime>) -> Option<(Runtime, Survey)> {
    let allowed = |runtime| only.is_none_or(|only| only == runtime).then_some(runtime);
    let hip = || Some((allowed(Runtime::Hip)?, Box::new(hip::survey()?) as Survey));
    hip().or_else(|| Some((allowed(Runtime::Cuda)?, Box::new(cuda::survey()?) as Survey)))
}

/// Status codes that HIP and CUDA number alike.
pub(crate) mod code {
    pub(crate) const INVALID_VALUE: u32 = 1;
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(crate) const NOT_FOUND: u32 = 500;
    pub(crate) const NOT_READY: u32 = 600;
    pub(crate) const NOT_SUPPORTED: u32 = 801;
    pub(crate) const CAPTURE_IMPLICIT: u32 = 906;
}

/// Turns the one status that is an answer, not a failure, into `false`.
fn unless(answer: u32, result: Result<()>) -> Result<bool> {
    match result {
        Err(Error::Driver { code, .. }) if code == answer => Ok(false),
        other => other.map(|()| true),
    }
}

/// Loads the copy kernel from `image`, once for each device. It is never unloaded.
fn load_copy_kernel(driver: &dyn Driver, image: &'static [u8]) -> Option<RawFunction> {
    type Kernel = Arc<OnceLock<Option<RawFunction>>>;
    static LOADED: LazyLock<Mutex<HashMap<(Runtime, usize), Kernel>>> =
        LazyLock::new(Mutex::default);
    let Identity { runtime, index, .. } = *driver.identity();
    // Loading can wait for the device, so other devices must not wait for the table's lock.
    let kernel = Arc::clone(LOADED.lock().entry((runtime, index)).or_default());
    *kernel.get_or_init(|| {
        // SAFETY: the image is our own and whole.
        let module = unsafe { driver.load_module(image) }.ok()?;
        // SAFETY: the module stays loaded.
        unsafe { driver.function(module, c"hipfile_copy") }.ok()?
    })
}

fn device_name(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}
