//! Host memory that a device can reach.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::{Condition, Gpu, Resource, Shape};
use crate::base::error::{self, Result};
use crate::base::region::Region;

/// Host memory that can be pinned. Its owner drops it only once the device has finished with it.
#[derive(Debug)]
pub(crate) struct Staging {
    gpu: Arc<Gpu>,
    region: ManuallyDrop<Region>,
    /// Where the device sees the memory, once it is pinned.
    view: Option<usize>,
}

impl Staging {
    pub(crate) fn unpinned(gpu: &Arc<Gpu>, region: Region) -> Self {
        Self { gpu: Arc::clone(gpu), region: ManuallyDrop::new(region), view: None }
    }

    /// Gives `len` zeroed, pinned bytes. New ones are touched on up to `threads` threads.
    pub(crate) fn pinned(gpu: &Arc<Gpu>, len: usize, threads: usize) -> Result<Self> {
        let shape = Shape::PinnedMemory { len: Region::size_for(len) };
        if let Some(Resource::PinnedMemory { mut region, view }) = gpu.reuse(shape) {
            region.bytes_mut().fill(0);
            return Ok(Self {
                gpu: Arc::clone(gpu),
                region: ManuallyDrop::new(region),
                view: Some(view),
            });
        }
        let mut region = Region::new(len)?;
        region.touch(threads);
        let mut staging = Self::unpinned(gpu, region);
        staging.pin().map(|()| staging)
    }

    pub(crate) fn pin(&mut self) -> Result<()> {
        if self.view.is_none() {
            // SAFETY: the region stays mapped until the reaper has unpinned it.
            let view = unsafe { self.gpu.driver().pin(self.address(), self.size()) };
            let refuse = |cause| error::out_of_memory("pinned", self.size() as u128, cause);
            self.view = Some(view.map_err(refuse)?);
        }
        Ok(())
    }

    pub(crate) fn address(&self) -> usize {
        self.region.address()
    }

    pub(crate) fn size(&self) -> usize {
        self.region.size()
    }

    /// The bytes, for an owner that has no work queued on them.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.region.bytes_mut()
    }

    pub(crate) fn view(&self) -> Option<usize> {
        self.view
    }

    /// Drops memory that the device may use until `has_ended` says otherwise.
    pub(crate) fn drop_after(self, has_ended: Condition) {
        let mut staging = ManuallyDrop::new(self);
        // SAFETY: each field is taken once, and `staging` is never dropped.
        let (gpu, region) =
            unsafe { ((&raw const staging.gpu).read(), ManuallyDrop::take(&mut staging.region)) };
        if let Some(view) = staging.view {
            gpu.reap_after(Some(Resource::PinnedMemory { region, view }), has_ended);
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let region = unsafe { ManuallyDrop::take(&mut self.region) };
        if let Some(view) = self.view {
            self.gpu.reap(Resource::PinnedMemory { region, view });
        }
    }
}
