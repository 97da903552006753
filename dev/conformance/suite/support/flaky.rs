//! A driver and a disk that fail their Nth call.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex};

use hipfile::internals::core::base::{DeviceAddress, HostAddress, error};
use hipfile::internals::core::device::*;
use hipfile::internals::core::engine::{Config, Engine};
use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use hipfile::{Device, Result, internals};

/// A loop that polls makes calls without end, which are all alike. So only this many calls of each
/// kind that is polled can blow a fuse, and a sweep over all the calls ends.
const POLLS: usize = 3;

/// The driver's calls that such loops make.
const POLLED: [&str; 3] = ["query_event", "query_stream", "is_capturing"];

/// Blows once, at a chosen call.
#[derive(Debug)]
pub(crate) struct Fuse {
    calls_left: AtomicIsize,
    polls: [AtomicUsize; POLLED.len()],
}

impl Default for Fuse {
    fn default() -> Self {
        Self { calls_left: isize::MAX.into(), polls: Default::default() }
    }
}

impl Fuse {
    pub(crate) fn arm(&self, calls_before: usize) {
        self.polls.iter().for_each(|polls| polls.store(0, SeqCst));
        self.calls_left.store(calls_before as isize, SeqCst);
    }

    /// Says whether it has blown.
    pub(crate) fn disarm(&self) -> bool {
        self.calls_left.swap(isize::MAX, SeqCst) < 0
    }

    fn blows(&self, call: &str) -> bool {
        let polled = POLLED.iter().position(|name| *name == call);
        let counts = polled.is_none_or(|kind| self.polls[kind].fetch_add(1, SeqCst) < POLLS);
        counts && self.calls_left.fetch_sub(1, SeqCst) == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DiskFault {
    ShortCount,
    Errno(i32),
    Panic,
}

#[derive(Debug)]
pub(crate) struct FlakyDisk {
    fault: DiskFault,
    /// Only calls of this kind can fail. With any but the plain one, short cuts are allowed.
    method: Method,
    pub(crate) fuse: Fuse,
    /// The bytes that calls of that kind have moved.
    pub(crate) moved: AtomicUsize,
}

impl FlakyDisk {
    pub(crate) fn new(fault: DiskFault, method: Method) -> Arc<Self> {
        Arc::new(Self { fault, method, fuse: Fuse::default(), moved: 0.into() })
    }
}

impl Interceptor for FlakyDisk {
    fn takes_short_cuts(&self) -> bool {
        self.method != Method::Plain
    }

    fn admit(&self, method: Method, run: Run<'_>) -> io::Result<Admission> {
        let len = run.bytes.size();
        match (method == self.method && self.fuse.blows("disk")).then_some(self.fault) {
            None => Ok(Admission::Make(len)),
            Some(DiskFault::ShortCount) => Ok(Admission::Make(len.div_ceil(3))),
            Some(DiskFault::Errno(errno)) => Err(io::Error::from_raw_os_error(errno)),
            Some(DiskFault::Panic) => std::panic::resume_unwind(Box::new("a planted panic")),
        }
    }

    fn note_moved(&self, method: Method, bytes: usize) {
        if method == self.method {
            self.moved.fetch_add(bytes, SeqCst);
        }
    }
}

/// A moment in the life of a lent window, or of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Moment {
    BeforePin,
    AfterPin,
    BeforeUnpin,
    BeforeLaunch,
}

/// What a test has asked to be done, once each.
#[derive(Default)]
struct Hooks(Mutex<HashMap<Moment, Box<dyn FnOnce() + Send>>>);

impl Hooks {
    fn run(&self, moment: Moment) {
        let hook = self.0.lock().unwrap().remove(&moment);
        hook.into_iter().for_each(|hook| hook());
    }
}

impl std::fmt::Debug for Hooks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hooks")
    }
}

#[derive(Debug)]
pub(crate) struct FlakyDriver {
    inner: Arc<dyn Driver>,
    pub(crate) fuse: Fuse,
    /// Every call fails, as after a fault on the device.
    pub(crate) lost: AtomicBool,
    /// Larger blocks cannot be pinned.
    largest_pin: usize,
    pinned: Mutex<HashMap<usize, usize>>,
    claimed_free: AtomicUsize,
    allocations_left: AtomicIsize,
    pub(crate) refuses_windows: AtomicBool,
    /// The length of each lent window, by its address.
    windows: Mutex<HashMap<usize, usize>>,
    most_lent_bytes: AtomicUsize,
    hooks: Hooks,
    spoils_a_copy: AtomicBool,
    releases_begun: AtomicUsize,
    bytes_allocated: AtomicUsize,
    bytes_copied: AtomicUsize,
    /// Each call that has been made, and how often.
    calls: Mutex<HashMap<&'static str, usize>>,
}

impl FlakyDriver {
    fn new(inner: Arc<dyn Driver>, largest_pin: usize) -> Arc<Self> {
        Arc::new(Self {
            inner,
            fuse: Fuse::default(),
            lost: false.into(),
            largest_pin,
            pinned: Mutex::default(),
            claimed_free: usize::MAX.into(),
            allocations_left: isize::MAX.into(),
            refuses_windows: false.into(),
            windows: Mutex::default(),
            most_lent_bytes: 0.into(),
            hooks: Hooks::default(),
            spoils_a_copy: false.into(),
            releases_begun: 0.into(),
            bytes_allocated: 0.into(),
            bytes_copied: 0.into(),
            calls: Mutex::default(),
        })
    }

    pub(crate) fn pinned_bytes(&self) -> usize {
        self.pinned.lock().unwrap().values().sum()
    }

    /// From now on, says that no more than this many bytes are free, whatever can be allocated.
    pub(crate) fn claim_free(&self, bytes: usize) {
        self.claimed_free.store(bytes, SeqCst);
    }

    /// Runs out of device memory after this many more allocations.
    pub(crate) fn allow_allocations(&self, count: isize) {
        self.allocations_left.store(count, SeqCst);
    }

    /// Has the next copy across the link leave out its last byte, and report no error.
    pub(crate) fn spoil_next_copy(&self) {
        self.spoils_a_copy.store(true, SeqCst);
    }

    /// How many windows are lent now.
    pub(crate) fn windows(&self) -> usize {
        self.windows.lock().unwrap().len()
    }

    /// The most bytes that have been lent at once.
    pub(crate) fn most_lent_bytes(&self) -> usize {
        self.most_lent_bytes.load(SeqCst)
    }

    /// Runs `hook` inside the driver, the next time that `moment` comes.
    pub(crate) fn once(&self, moment: Moment, hook: impl FnOnce() + Send + 'static) {
        self.hooks.0.lock().unwrap().insert(moment, Box::new(hook));
    }

    /// How many calls to unpin memory have been made, whether or not they have returned.
    pub(crate) fn releases_begun(&self) -> usize {
        self.releases_begun.load(SeqCst)
    }

    /// The sum of all allocations so far, whether or not they have been freed.
    pub(crate) fn bytes_allocated(&self) -> usize {
        self.bytes_allocated.load(SeqCst)
    }

    /// How many bytes copies have taken across the link.
    pub(crate) fn bytes_copied(&self) -> usize {
        self.bytes_copied.load(SeqCst)
    }

    /// How often the driver's method of this name has been called.
    pub(crate) fn calls(&self, name: &str) -> usize {
        self.calls.lock().unwrap().get(name).copied().unwrap_or(0)
    }

    fn refusal(&self, call: &'static str) -> hipfile::Error {
        error::driver(self.identity().runtime, call, 999, Some("a planted failure"))
    }

    fn admit(&self, call: &'static str) -> Result<()> {
        *self.calls.lock().unwrap().entry(call).or_default() += 1;
        if self.lost.load(SeqCst) || self.fuse.blows(call) {
            Err(self.refusal(call))
        } else {
            Ok(())
        }
    }
}

/// Passes calls on, unless the fuse blows.
macro_rules! flaky {
    ($($([$safety:tt])? fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[allow(unused_unsafe)]
        $($safety)? fn $name(&self, $($argument: $type),*) -> Result<$output> {
            self.admit(stringify!($name))?;
            // SAFETY: passed on from the caller.
            unsafe { self.inner.$name($($argument),*) }
        }
    )*};
}

impl Driver for FlakyDriver {
    fn identity(&self) -> &Identity {
        self.inner.identity()
    }

    fn adopt_thread(&self) {
        self.inner.adopt_thread();
    }

    fn kernel(&self, kernel: Kernel) -> Option<RawFunction> {
        self.inner.kernel(kernel)
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.admit("memory_info")?;
        let info = self.inner.memory_info()?;
        Ok(MemoryInfo { free: info.free.min(self.claimed_free.load(SeqCst)), ..info })
    }

    fn alloc(&self, len: usize) -> Result<DeviceAddress> {
        const OUT_OF_MEMORY: u32 = 2;
        self.admit("alloc")?;
        if self.allocations_left.fetch_sub(1, SeqCst) <= 0 {
            return Err(error::driver(self.identity().runtime, "alloc", OUT_OF_MEMORY, None));
        }
        self.bytes_allocated.fetch_add(len, SeqCst);
        self.inner.alloc(len)
    }

    unsafe fn pin(&self, address: HostAddress, len: usize) -> Result<DeviceAddress> {
        self.admit("pin").and(if len > self.largest_pin {
            Err(self.refusal("pin"))
        } else {
            Ok(())
        })?;
        // SAFETY: passed on from the caller.
        unsafe { self.inner.pin(address, len) }
            .inspect(|_| _ = self.pinned.lock().unwrap().insert(address.0, len))
    }

    unsafe fn pin_read_only(&self, address: HostAddress, len: usize) -> Result<()> {
        self.admit("pin_read_only")?;
        if self.refuses_windows.load(SeqCst) {
            return Err(self.refusal("pin_read_only"));
        }
        self.hooks.run(Moment::BeforePin);
        // SAFETY: passed on from the caller.
        unsafe { self.inner.pin_read_only(address, len) }?;
        let mut windows = self.windows.lock().unwrap();
        windows.insert(address.0, len);
        self.most_lent_bytes.fetch_max(windows.values().sum(), SeqCst);
        drop(windows);
        self.hooks.run(Moment::AfterPin);
        Ok(())
    }

    unsafe fn unpin(&self, address: HostAddress) -> Result<()> {
        self.releases_begun.fetch_add(1, SeqCst);
        self.hooks.run(Moment::BeforeUnpin);
        self.admit("unpin")?;
        // SAFETY: passed on from the caller.
        unsafe { self.inner.unpin(address) }?;
        self.pinned.lock().unwrap().remove(&address.0);
        self.windows.lock().unwrap().remove(&address.0);
        Ok(())
    }

    unsafe fn copy(&self, stream: RawStream, mut copy: RawCopy) -> Result<()> {
        self.admit("copy")?;
        let crosses_link = !matches!(copy.ends, Ends::OnDevice { .. });
        self.bytes_copied.fetch_add(usize::from(crosses_link) * copy.len, SeqCst);
        copy.len -= usize::from(crosses_link && self.spoils_a_copy.swap(false, SeqCst));
        // SAFETY: passed on from the caller.
        unsafe { self.inner.copy(stream, copy) }
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        function: RawFunction,
        shape: Shape,
        arguments: &[u8],
    ) -> Result<()> {
        self.admit("launch")?;
        self.hooks.run(Moment::BeforeLaunch);
        // SAFETY: passed on from the caller.
        unsafe { self.inner.launch(stream, function, shape, arguments) }
    }

    flaky! {
        fn synchronize() -> ();
        fn locate(address: usize, len: usize) -> Location;
        fn allocation_id(address: DeviceAddress) -> u64;
        fn create_stream(kind: StreamKind) -> RawStream;
        fn create_event(kind: EventKind) -> RawEvent;
        [unsafe] fn free(address: DeviceAddress) -> ();
        [unsafe] fn destroy_stream(stream: RawStream) -> ();
        [unsafe] fn owns_stream(stream: RawStream) -> bool;
        [unsafe] fn synchronize_stream(stream: RawStream) -> ();
        [unsafe] fn query_stream(stream: RawStream) -> bool;
        [unsafe] fn is_capturing(stream: RawStream) -> bool;
        [unsafe] fn fill(stream: RawStream, address: DeviceAddress, pattern: [u8; 4], len: usize) -> ();
        [unsafe] fn wait_word(stream: RawStream, word: DeviceAddress, value: u64) -> ();
        [unsafe] fn write_word(stream: RawStream, word: DeviceAddress, value: u64) -> ();
        [unsafe] fn call_host(stream: RawStream, function: HostFn, data: *mut c_void) -> ();
        [unsafe] fn destroy_event(event: RawEvent) -> ();
        [unsafe] fn record_event(event: RawEvent, stream: RawStream) -> ();
        [unsafe] fn wait_event(stream: RawStream, event: RawEvent) -> ();
        [unsafe] fn query_event(event: RawEvent) -> bool;
        [unsafe] fn synchronize_event(event: RawEvent) -> ();
        [unsafe] fn elapsed_ms(start: RawEvent, end: RawEvent) -> f32;
        [unsafe] fn load_module(image: &[u8]) -> RawModule;
        [unsafe] fn unload_module(module: RawModule) -> ();
        [unsafe] fn function(module: RawModule, name: &CStr) -> Option<RawFunction>;
    }
}

/// A flaky device whose bytes all cross the link by the driver's copies, where they can be counted or spoilt.
pub(crate) fn flaky_device_with_no_direct_path(
    fx: &super::Fixture,
) -> Result<(Device, Arc<FlakyDriver>)> {
    let mut config = fx.target.config.clone();
    config.direct = hipfile::DirectMode::Off;
    flaky_device(&config, usize::MAX)
}

/// A device over a flaky driver, which cannot pin a block of more than `largest_pin` bytes.
pub(crate) fn flaky_device(
    config: &Config,
    largest_pin: usize,
) -> Result<(Device, Arc<FlakyDriver>)> {
    let driver = FlakyDriver::new(config.open_driver()?, largest_pin);
    Ok((internals::device(Engine::with_driver(config, driver.clone())), driver))
}
