//! Host memory that a device can reach.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Gpu;
use super::reaper::{Resource, Reusable};
use crate::base::error::{self, Result};
use crate::base::region::Region;
use crate::base::{DeviceAddress, cpus, thread};

/// Host memory that can be pinned. Its owner drops it only once the device has finished with it.
#[derive(Debug)]
pub(crate) struct Staging {
    gpu: Arc<Gpu>,
    /// It is only `None` once the memory has been handed on.
    region: Option<Region>,
    /// Where the device sees the memory, once it is pinned.
    view: OnceLock<DeviceAddress>,
    /// Held across the driver's call. Workers never pin, so they never need it.
    pinning: Mutex<()>,
}

/// A word of pinned memory that a stream can write, or wait on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Word<'a> {
    pub(crate) atomic: &'a AtomicU64,
    /// Where the device sees it.
    pub(crate) view: DeviceAddress,
}

impl Staging {
    fn new(gpu: &Arc<Gpu>, region: Region, view: OnceLock<DeviceAddress>) -> Self {
        Self { gpu: Arc::clone(gpu), region: Some(region), view, pinning: Mutex::default() }
    }

    /// Maps `len` bytes, on the device's NUMA node if it has room. No page is touched or pinned
    /// yet.
    pub(crate) fn unpinned(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let region = Region::new(len)?;
        if let Some(node) = gpu.driver().node() {
            node.prefer_for(&region);
        }
        Ok(Self::new(gpu, region, OnceLock::new()))
    }

    /// Gives `len` zeroed, pinned bytes. New ones are faulted in on up to `threads` threads.
    pub(crate) fn pinned(gpu: &Arc<Gpu>, len: usize, threads: usize) -> Result<Self> {
        let shape = Reusable::PinnedMemory { len: Region::size_for(len) };
        if let Some(Resource::PinnedMemory { mut region, view }) = gpu.reuse(shape) {
            region.bytes_mut().fill(0);
            return Ok(Self::new(gpu, region, view.into()));
        }
        let staging = Self::unpinned(gpu, len)?;
        staging.pin(threads)?;
        Ok(staging)
    }

    /// Pins the memory, unless that has been done. Pages that are not there yet are first faulted
    /// in on up to `threads` threads.
    pub(crate) fn pin(&self, threads: usize) -> Result<()> {
        if self.view().is_some() {
            return Ok(());
        }
        let _turn = self.pinning.lock();
        if self.view().is_some() {
            return Ok(());
        }
        let region = self.region();
        // Faulting pages in keeps a CPU busy.
        region.populate(threads.min(cpus::available()).min(thread::default_workers()));
        // SAFETY: the region stays mapped until the reaper has unpinned it.
        let view = unsafe { self.gpu.driver().pin(region.address(), region.size()) };
        let view =
            view.map_err(|cause| error::out_of_memory("pinned", region.size() as u128, cause))?;
        let _ = self.view.set(view);
        Ok(())
    }

    #[inline]
    pub(crate) fn region(&self) -> &Region {
        self.region.as_ref().expect("the memory has not been handed on")
    }

    #[inline]
    pub(crate) fn view(&self) -> Option<DeviceAddress> {
        self.view.get().copied()
    }

    /// The word at `offset`. The memory is pinned.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> Word<'_> {
        let view = self.view().expect("words are only taken from pinned memory");
        Word { atomic: self.region().word(offset), view: view + offset }
    }

    /// Takes what the driver must release, if the memory was pinned.
    pub(super) fn take_resource(&mut self) -> Option<Resource> {
        Some(Resource::PinnedMemory { view: self.view.take()?, region: self.region.take()? })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(resource) = self.take_resource() {
            self.gpu.reap(resource);
        }
    }
}
