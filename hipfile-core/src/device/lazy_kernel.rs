//! A kernel whose work the CPUs can do too, and that is loaded once it is worth having.
//!
//! Loading may wait for every stream, so it is done on a thread of its own. The kernel is not used
//! until it has passed its test on the device.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use parking_lot::Mutex;

use super::{Gpu, Kernel, LiveStream, Memory, OpenStream, RawFunction, Shape, SideStreams};
use crate::base::error::{Error, Result};
use crate::base::{DeviceAddress, HostAddress, Writable, backoff, cpus, process, thread};

/// The threads in a block, as in `kernels/portable.h`.
pub(super) const THREADS: usize = 256;

/// The workers deal with this much device memory in about the time that loading a kernel takes.
const WORTH_LOADING: usize = 64 << 20;

/// About how many bytes of device memory the workers deal with in a second.
const WORKERS_RATE: f64 = 10e9;

/// A kernel that can be compared with the CPU.
pub(crate) trait TestedKernel: Copy + Debug + Send + Sync + 'static {
    const KIND: Kernel;

    /// The pinned memory that the test needs.
    const TEST_BYTES: usize;

    fn new(function: RawFunction) -> Self;

    /// # Safety
    /// `memory` is pinned and has that size, and nothing else uses it meanwhile.
    unsafe fn passes_test(self, stream: &OpenStream, memory: &Memory) -> Result<bool>;
}

#[derive(Debug)]
pub(crate) struct LazyKernel<K> {
    pub(crate) gpu: Arc<Gpu>,
    /// They are its own, so that no small copy waits behind a long launch.
    streams: SideStreams,
    /// It is set once the kernel is known to work, or not to.
    kernel: OnceLock<Option<K>>,
    /// The bytes of device memory that it has been told to expect.
    expected: AtomicUsize,
    /// Pinned memory that is free, the test's among it. Unpinning would wait for every stream.
    spare: Mutex<Vec<Memory>>,
}

impl<K: TestedKernel> LazyKernel<K> {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Arc<Self> {
        let runs_gpu_code = gpu.driver().identity().quirks.runs_gpu_code;
        Arc::new(Self {
            gpu: Arc::clone(gpu),
            streams: SideStreams::new(gpu),
            kernel: if runs_gpu_code { OnceLock::new() } else { None.into() },
            expected: 0.into(),
            spare: Mutex::default(),
        })
    }

    /// The kernel, if it has passed its test by now.
    pub(crate) fn get(&self) -> Option<K> {
        *self.kernel.get()?
    }

    /// Loads and tests the kernel on this thread, unless that has been done.
    pub(crate) fn load(&self) -> Option<K> {
        let load = || {
            let memory = Memory::for_own_use(&self.gpu, K::TEST_BYTES)?;
            let stream = self.streams.get()?;
            // SAFETY: the memory is new.
            let passes =
                |kernel: &K| unsafe { kernel.passes_test(stream, &memory) }.unwrap_or(false);
            let kernel = self.gpu.driver().kernel(K::KIND).map(K::new).filter(passes);
            self.give_back(memory);
            Ok(kernel)
        };
        *self.kernel.get_or_init(|| process::unless_exiting(load).ok().flatten())
    }

    /// Says that work on this much device memory is coming. Once that makes the kernel worth having,
    /// it is loaded meanwhile.
    pub(crate) fn expect(self: &Arc<Self>, bytes: usize) {
        if self.kernel.get().is_some() {
            return;
        }
        let before = self.expected.fetch_add(bytes, Relaxed);
        if before < WORTH_LOADING && before + bytes >= WORTH_LOADING {
            let this = Arc::clone(self);
            let _ = thread::spawn("load", move || _ = this.load());
        }
    }

    /// Waits for a kernel that is being loaded, for as long as the workers would need for `bytes`.
    pub(crate) fn wait(&self, bytes: usize) {
        let deadline = Instant::now() + Duration::from_secs_f64(bytes as f64 / WORKERS_RATE);
        if self.expected.load(Relaxed) >= WORTH_LOADING {
            backoff::poll(|| self.kernel.get().is_some() || Instant::now() > deadline);
        }
    }

    /// At least `len` bytes of pinned memory, for a launch's jobs or its results.
    pub(crate) fn lease(&self, len: usize) -> Result<Memory> {
        let fits = |memory: &mut Memory| memory.addresses().len() >= len;
        let spare = self.spare.lock().extract_if(.., fits).next();
        spare.map_or_else(|| Memory::for_own_use(&self.gpu, len.next_power_of_two().max(4096)), Ok)
    }

    /// Keeps memory that no launch uses any more for the next lease.
    pub(crate) fn give_back(&self, memory: Memory) {
        self.spare.lock().push(memory);
    }

    /// Queues launches on a stream of its own, and waits for them. They wait for nothing and soon end,
    /// so the GPU still counts as idle. Otherwise one read's check would stop the next from lending.
    pub(crate) fn run(&self, enqueue: impl FnOnce(LiveStream<'_>) -> Result<()>) -> Result<()> {
        let enqueue = |stream: LiveStream<'_>| {
            enqueue(stream)?;
            // The driver's own wait spins, on a CPU that a read could use.
            if cpus::are_scarce() { backoff::try_poll(|| stream.is_idle()) } else { Ok(()) }
        };
        process::unless_exiting(|| self.streams.get()?.run(enqueue))
    }
}

/// Queues `blocks` thread blocks of a kernel whose one argument is `table`.
///
/// # Safety
/// The kernel takes such a table, whose addresses stay valid until the stream has run it.
pub(super) unsafe fn launch(
    stream: LiveStream<'_>,
    function: RawFunction,
    blocks: u32,
    table: &impl Pod,
) -> Result<()> {
    let shape = Shape { grid: [blocks, 1, 1], block: [THREADS as u32, 1, 1], shared_bytes: 0 };
    // SAFETY: passed on from the caller.
    unsafe { stream.driver().launch(stream.raw(), function, shape, bytemuck::bytes_of(table)) }
}

/// The input of a kernel's test.
pub(super) fn noise(len: usize) -> Vec<u8> {
    (0..len as u32).map(|index| (index.wrapping_mul(0x9e37_79b1) >> 23) as u8).collect()
}

/// Where the device sees memory that we have pinned.
pub(crate) fn device_view(memory: &Memory) -> Result<DeviceAddress> {
    memory.device_view().ok_or_else(|| Error::Internal("a kernel's memory is not pinned".into()))
}

/// # Safety
/// It is host memory, and no reference to it is alive.
pub(super) unsafe fn host_bytes(memory: &Memory) -> Writable<'_> {
    let addresses = memory.addresses();
    // SAFETY: the borrow keeps it mapped, and the caller vouches for the rest.
    unsafe { Writable::new(HostAddress(addresses.start), addresses.len()) }
}
