//! A driver and a disk that fail their Nth call.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex};

use hipfile::Result;
use hipfile::internals::core::base::error;
use hipfile::internals::core::device::*;
use hipfile::internals::core::store::file::{Disk, Kernel};

/// Blows once, at a chosen call.
#[derive(Debug)]
pub(crate) struct Fuse(AtomicIsize);

impl Default for Fuse {
    fn default() -> Self {
        Self(isize::MAX.into())
    }
}

impl Fuse {
    pub(crate) fn arm(&self, calls_before: usize) {
        self.0.store(calls_before as isize, SeqCst);
    }

    /// Says whether it has blown.
    pub(crate) fn disarm(&self) -> bool {
        self.0.swap(isize::MAX, SeqCst) < 0
    }

    fn blows(&self) -> bool {
        self.0.fetch_sub(1, SeqCst) == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DiskFault {
    ShortCount,
    Errno(i32),
    Panic,
}

#[derive(Debug)]
pub(crate) struct FlakyDisk(pub(crate) DiskFault, pub(crate) Fuse);

impl FlakyDisk {
    fn admit(&self, len: usize) -> io::Result<usize> {
        match self.1.blows().then_some(self.0) {
            None => Ok(len),
            Some(DiskFault::ShortCount) => Ok(len.div_ceil(3)),
            Some(DiskFault::Errno(errno)) => Err(io::Error::from_raw_os_error(errno)),
            Some(DiskFault::Panic) => std::panic::resume_unwind(Box::new("a planted panic")),
        }
    }
}

impl Disk for FlakyDisk {
    unsafe fn read(
        &self,
        fd: BorrowedFd<'_>,
        address: usize,
        len: usize,
        offset: u64,
    ) -> io::Result<usize> {
        // SAFETY: passed on from the caller.
        self.admit(len).and_then(|len| unsafe { Kernel.read(fd, address, len, offset) })
    }

    unsafe fn write(
        &self,
        fd: BorrowedFd<'_>,
        address: usize,
        len: usize,
        offset: u64,
    ) -> io::Result<usize> {
        // SAFETY: passed on from the caller.
        self.admit(len).and_then(|len| unsafe { Kernel.write(fd, address, len, offset) })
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
    releases_begun: AtomicUsize,
}

impl FlakyDriver {
    pub(crate) fn new(inner: Arc<dyn Driver>, largest_pin: usize) -> Arc<Self> {
        Arc::new(Self {
            inner,
            fuse: Fuse::default(),
            lost: false.into(),
            largest_pin,
            pinned: Mutex::default(),
            releases_begun: 0.into(),
        })
    }

    pub(crate) fn pinned_bytes(&self) -> usize {
        self.pinned.lock().unwrap().values().sum()
    }

    /// How many calls to unpin memory have been made, whether or not they have returned.
    pub(crate) fn releases_begun(&self) -> usize {
        self.releases_begun.load(SeqCst)
    }

    fn refusal(&self, call: &'static str) -> hipfile::Error {
        error::driver(self.identity().runtime, call, 999, Some("a planted failure"))
    }

    fn admit(&self, call: &'static str) -> Result<()> {
        if self.lost.load(SeqCst) || self.fuse.blows() { Err(self.refusal(call)) } else { Ok(()) }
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

    fn copy_kernel(&self) -> Option<RawFunction> {
        self.inner.copy_kernel()
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<usize> {
        self.admit("pin").and(if len > self.largest_pin {
            Err(self.refusal("pin"))
        } else {
            Ok(())
        })?;
        // SAFETY: passed on from the caller.
        unsafe { self.inner.pin(address, len) }
            .inspect(|_| _ = self.pinned.lock().unwrap().insert(address, len))
    }

    unsafe fn unpin(&self, address: usize) -> Result<()> {
        self.releases_begun.fetch_add(1, SeqCst);
        self.admit("unpin")?;
        // SAFETY: passed on from the caller.
        unsafe { self.inner.unpin(address) }
            .inspect(|()| _ = self.pinned.lock().unwrap().remove(&address))
    }

    flaky! {
        fn synchronize() -> ();
        fn memory_info() -> (usize, usize);
        fn alloc(len: usize) -> usize;
        fn locate(address: usize, len: usize) -> Location;
        fn allocation_id(address: usize) -> u64;
        fn create_stream(kind: StreamKind) -> RawStream;
        fn create_event(kind: EventKind) -> RawEvent;
        [unsafe] fn free(address: usize) -> ();
        [unsafe] fn destroy_stream(stream: RawStream) -> ();
        [unsafe] fn owns_stream(stream: RawStream) -> bool;
        [unsafe] fn synchronize_stream(stream: RawStream) -> ();
        [unsafe] fn query_stream(stream: RawStream) -> bool;
        [unsafe] fn is_capturing(stream: RawStream) -> bool;
        [unsafe] fn copy(stream: RawStream, copy: RawCopy) -> ();
        [unsafe] fn fill(stream: RawStream, address: usize, pattern: [u8; 4], len: usize) -> ();
        [unsafe] fn wait_word(stream: RawStream, word: usize, value: u64) -> ();
        [unsafe] fn write_word(stream: RawStream, word: usize, value: u64) -> ();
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
        [unsafe] fn launch(stream: RawStream, function: RawFunction, shape: Shape, arguments: &[u8]) -> ();
    }
}
