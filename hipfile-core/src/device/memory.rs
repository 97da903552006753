//! A buffer's bytes, and the work that is pending on them. They are freed only after that work.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use crate::base::error::{self, Error, Result};
use crate::base::process;
use crate::base::region::Region;
use crate::device::gpu::{Gpu, Resource, Shape, Staging};
use crate::device::marks::Marks;
use crate::device::{Location, code};
use crate::engine::Engine;
use crate::order::ledger::Ledger;
pub use crate::order::ledger::Use;
use crate::order::stream::Stream;

/// Where a buffer's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In a device's own memory.
    Device,
    /// In memory that migrates between the device and the host.
    Managed,
    /// In host memory, which the CPU can reach.
    Host,
}

#[derive(Debug)]
enum Backing {
    Allocated,
    Pinned(Staging),
    Pageable(Region),
    /// Someone else's, or empty.
    None,
}

/// One allocation.
#[derive(Debug)]
pub struct Memory {
    gpu: Arc<Gpu>,
    backing: Backing,
    address: usize,
    len: usize,
    place: Place,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) marks: Marks,
}

impl Memory {
    fn new(
        gpu: &Arc<Gpu>,
        backing: Backing,
        address: usize,
        len: usize,
        place: Place,
    ) -> Arc<Self> {
        let (ledger, marks) = Default::default();
        Arc::new(Self { gpu: Arc::clone(gpu), backing, address, len, place, ledger, marks })
    }

    /// Allocates device memory, which holds whatever it held before.
    pub fn device(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>> {
        process::check()?;
        if len == 0 {
            return Ok(Self::new(gpu, Backing::None, 0, 0, Place::Device));
        }
        if let Some(Resource::DeviceMemory { address, .. }) = gpu.reuse(Shape::DeviceMemory { len })
        {
            return Ok(Self::new(gpu, Backing::Allocated, address, len, Place::Device));
        }
        gpu.pace_allocation();
        let is_full =
            |result: &_| matches!(result, Err(Error::Driver { code: code::OUT_OF_MEMORY, .. }));
        let mut address = gpu.driver().alloc(len);
        if is_full(&address) {
            // What the user has dropped may not have been freed yet.
            gpu.flush_reaper();
            address = gpu.driver().alloc(len);
        }
        if is_full(&address) {
            let (free, total) = gpu.driver().memory_info()?;
            let reason = format!("{free} of the device's {total} bytes are free");
            return Err(error::out_of_memory("device", len as u128, reason));
        }
        Ok(Self::new(gpu, Backing::Allocated, address?, len, Place::Device))
    }

    /// Allocates zeroed, pinned host memory.
    pub(crate) fn pinned(gpu: &Arc<Gpu>, len: usize, threads: usize) -> Result<Arc<Self>> {
        process::check()?;
        gpu.pace_allocation();
        if gpu.hoards_host_memory() {
            gpu.flush_reaper();
        }
        let staging = Staging::pinned(gpu, len, threads).or_else(|_| {
            // What the user has dropped may not have been unpinned yet.
            gpu.flush_reaper();
            Staging::pinned(gpu, len, threads)
        })?;
        let address = staging.address();
        Ok(Self::new(gpu, Backing::Pinned(staging), address, len, Place::Host))
    }

    /// Allocates zeroed, page-aligned host memory that is not pinned.
    pub fn pageable(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>> {
        process::check()?;
        let region = Region::new(len)?;
        let address = region.address();
        Ok(Self::new(gpu, Backing::Pageable(region), address, len, Place::Host))
    }

    /// Wraps memory that someone else owns.
    ///
    /// # Safety
    /// The range is in `place`, and stays valid until all work on it has ended.
    pub unsafe fn borrowed(gpu: &Arc<Gpu>, address: usize, len: usize, place: Place) -> Arc<Self> {
        Self::new(gpu, Backing::None, address, len, place)
    }

    /// Wraps another library's device memory, after checking it with the runtime.
    ///
    /// # Safety
    /// The range stays valid until all work on it has ended.
    pub unsafe fn foreign(gpu: &Arc<Gpu>, address: usize, len: usize) -> Result<Arc<Self>> {
        process::check()?;
        let refuse = |reason: String| Err(error::invalid("device pointer", reason));
        let place = match (len > 0 && address != 0)
            .then(|| gpu.driver().locate(address, len))
            .transpose()?
        {
            None if len == 0 => Place::Device,
            Some(Location::Device { index, .. }) if index != gpu.driver().identity().index => {
                return refuse(format!("{address:#x} is on device {index}"));
            }
            Some(Location::Device { end, .. }) if len > end - address => {
                return refuse(format!(
                    "its allocation ends after {} of the {len} bytes",
                    end - address
                ));
            }
            Some(Location::Device { managed, .. }) => {
                if managed {
                    Place::Managed
                } else {
                    Place::Device
                }
            }
            _ => return refuse(format!("{address:#x} is not device memory")),
        };
        Ok(Self::new(gpu, Backing::None, address, len, place))
    }

    /// The first byte's address.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Where the device sees memory that we pinned.
    pub fn device_view(&self) -> Option<usize> {
        if let Backing::Pinned(staging) = &self.backing { staging.view() } else { None }
    }

    /// Whether someone else allocated it.
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.backing, Backing::None)
    }

    /// Where the bytes are.
    pub fn place(&self) -> Place {
        self.place
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let backing = mem::replace(&mut self.backing, Backing::None);
        let pending = mem::take(&mut self.marks).into_condition();
        let device_memory = Resource::DeviceMemory { address: self.address, len: self.len };
        match (backing, pending) {
            (Backing::Allocated, Some(has_ended)) => {
                self.gpu.reap_after(Some(device_memory), has_ended);
            }
            (Backing::Allocated, None) => self.gpu.reap(device_memory),
            (Backing::Pinned(staging), Some(has_ended)) => staging.drop_after(has_ended),
            (Backing::Pageable(region), Some(mut has_ended)) => {
                // If the reaper gives up on the condition, the region is leaked and not unmapped.
                let mut region = mem::ManuallyDrop::new(Some(region));
                let unmap_once_ended = move || {
                    let has_ended = has_ended();
                    drop(region.take_if(|_| has_ended));
                    has_ended
                };
                self.gpu.reap_after(None, Box::new(unmap_once_ended));
            }
            (Backing::Pinned(_) | Backing::Pageable(_), None) | (Backing::None, _) => {}
        }
    }
}

/// A range of bytes inside a [`Memory`], with the engine that serves it.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    engine: &'a Arc<Engine>,
    memory: &'a Arc<Memory>,
    offset: usize,
    len: usize,
}

impl<'a> View<'a> {
    /// All of `memory`, which `engine` made.
    #[inline]
    pub fn new(engine: &'a Arc<Engine>, memory: &'a Arc<Memory>) -> Self {
        Self { engine, memory, offset: 0, len: memory.len }
    }

    /// A part of this view, in elements of `size` bytes.
    #[inline]
    pub fn slice(self, start: u128, end: u128, size: usize) -> Result<Self> {
        let len = self.len / size;
        if start > end || end > len as u128 {
            return Err(error::out_of_range(start, end, len));
        }
        Ok(Self {
            offset: self.offset + start as usize * size,
            len: (end - start) as usize * size,
            ..self
        })
    }

    /// The engine that serves these bytes.
    #[inline]
    pub fn engine(&self) -> &'a Arc<Engine> {
        self.engine
    }

    /// The allocation.
    #[inline]
    pub fn memory(&self) -> &'a Arc<Memory> {
        self.memory
    }

    /// The first byte's address.
    #[inline]
    pub fn address(&self) -> usize {
        self.memory.address + self.offset
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The addresses covered, as ledgers and marks take them.
    #[inline]
    pub(crate) fn range(&self) -> Range<u64> {
        self.address() as u64..(self.address() + self.len) as u64
    }

    /// Notes that work just queued on `stream` uses these bytes.
    #[inline]
    pub fn mark(&self, stream: &Stream, kind: Use) {
        self.memory.marks.add(&stream.timeline, self.range(), kind);
    }

    /// Waits for all the work we know of that conflicts with this use of the bytes.
    pub fn wait(&self, kind: Use) -> Result<()> {
        process::check()?;
        self.memory.ledger.wait(self.range(), kind);
        self.memory.marks.wait(self.range(), kind)
    }
}
