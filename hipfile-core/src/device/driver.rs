//! What a device can do: one trait over HIP, CUDA and the host-memory device.
//!
//! The drivers are thin. They validate nothing, own nothing, and leave the calling thread's
//! current device as they found it. Each call is made in the relaxed capture mode, in which it does
//! not end another thread's graph capture.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;

use super::types::*;
use crate::base::error::Result;
use crate::base::numa::Node;
use crate::base::{DeviceAddress, HostAddress, Runtime};

/// One device of one runtime.
///
/// # Safety of the methods
/// Each handle must be live and this device's. Each address range must be mapped, and stay so
/// until the queued work that names it has run.
#[allow(clippy::missing_safety_doc)]
pub trait Driver: fmt::Debug + Send + Sync {
    /// Which device this is.
    fn identity(&self) -> &Identity;
    /// The number that tells it from every other GPU, if it has one.
    fn uuid(&self) -> Option<[u8; 16]> {
        None
    }
    /// Its NUMA node, if the machine has several and says which.
    fn node(&self) -> Option<&Arc<Node>> {
        None
    }
    /// Whether the process has a context on another of this runtime's GPUs, by any library's doing.
    fn has_sibling_in_use(&self) -> bool {
        false
    }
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
    fn memory_info(&self) -> Result<MemoryInfo>;
    /// Allocates `len > 0` bytes of device memory.
    fn alloc(&self, len: usize) -> Result<DeviceAddress>;
    /// Frees an allocation that no work uses. This may wait for every stream.
    unsafe fn free(&self, address: DeviceAddress) -> Result<()>;
    /// Pins host memory, and returns the address at which the device sees it.
    unsafe fn pin(&self, address: HostAddress, len: usize) -> Result<DeviceAddress>;
    /// Pins a read-only mapping of a file, as a source of copies. If the file is cut short, that
    /// raises no signal.
    unsafe fn pin_read_only(&self, address: HostAddress, len: usize) -> Result<()>;
    /// Undoes either pin. This may wait for every stream.
    unsafe fn unpin(&self, address: HostAddress) -> Result<()>;
    /// What the runtime knows of an address. An allocation that is made of several mappings is
    /// followed for `len` bytes.
    fn locate(&self, address: usize, len: usize) -> Result<Location>;
    /// A number that tells the allocation at `address` from every other, earlier ones included.
    fn allocation_id(&self, address: DeviceAddress) -> Result<u64>;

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
        address: DeviceAddress,
        pattern: [u8; 4],
        len: usize,
    ) -> Result<()>;
    /// Holds a stream until the pinned word that the device sees at `word` is at least `value`.
    unsafe fn wait_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()>;
    /// Queues a store to such a word, after the effects of all earlier work.
    unsafe fn write_word(&self, stream: RawStream, word: DeviceAddress, value: u64) -> Result<()>;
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

    /// Loads one of our own kernels, if this runtime has it. This may be slow, and may wait for every
    /// stream.
    fn kernel(&self, _kernel: Kernel) -> Option<RawFunction> {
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

/// Loads `kernel` from `image`, once for each device. It is never unloaded.
pub(super) fn load_kernel(
    driver: &dyn Driver,
    kernel: Kernel,
    image: &'static [u8],
) -> Option<RawFunction> {
    type Loaded = HashMap<(Runtime, usize, Kernel), Arc<OnceLock<Option<RawFunction>>>>;
    static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);
    let Identity { runtime, index, .. } = *driver.identity();
    let name = match kernel {
        Kernel::Copy => c"hipfile_copy",
        Kernel::Checksum => c"hipfile_checksum",
        Kernel::Cast => c"hipfile_cast",
        Kernel::Pack => c"hipfile_pack",
        Kernel::Unpack => c"hipfile_unpack",
    };
    // Loading can wait for the device, so other devices must not wait for the table's lock.
    let function = Arc::clone(LOADED.lock().entry((runtime, index, kernel)).or_default());
    *function.get_or_init(|| {
        // SAFETY: the image is our own and whole.
        let module = unsafe { driver.load_module(image) }.ok()?;
        // SAFETY: the module stays loaded.
        unsafe { driver.function(module, name) }.ok()?
    })
}

/// The NUMA node of the device whose PCI address `ask` writes to a buffer of the length given. A
/// runtime that will not say is no obstacle.
pub(super) fn node_of<E>(
    ask: impl FnOnce(*mut c_char, c_int) -> Result<(), E>,
) -> Option<Arc<Node>> {
    let mut address = [0u8; 64];
    ask(address.as_mut_ptr().cast(), address.len() as c_int - 1).ok()?;
    let address = CStr::from_bytes_until_nul(&address).ok()?.to_str().ok()?;
    Node::of_pci_device(address).map(Arc::new)
}

pub(super) fn device_name(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}
