//! One allocation, and the copies and kernels that may still use it. It is released only after them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::marks::Marks;
use super::reaper::{Resource, Reusable};
use super::{Gpu, Location, MemoryInfo, Staging, Word, status};
use crate::base::error::{self, Result};
use crate::base::region::Region;
use crate::base::{DeviceAddress, process};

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

impl Place {
    pub(crate) const COUNT: usize = 3;
}

/// What keeps the bytes.
enum Backing {
    /// The driver, until we free them.
    Allocated,
    Pinned(Staging),
    /// A value that owns ordinary memory.
    Heap(Box<dyn Send + Sync>),
    /// Someone else does, or there are none.
    Foreign,
}

/// One allocation.
pub struct Memory {
    gpu: Arc<Gpu>,
    backing: Backing,
    /// On the side of the link that `place` says.
    address: usize,
    len: usize,
    place: Place,
    pub(crate) marks: Marks,
}

/// A range of device memory that stays allocated for as long as `'a` lasts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceBytes<'a> {
    address: DeviceAddress,
    len: usize,
    owner: PhantomData<&'a Memory>,
}

impl DeviceBytes<'_> {
    pub(crate) fn address(&self) -> DeviceAddress {
        self.address
    }

    pub(crate) fn size(&self) -> usize {
        self.len
    }
}

impl Memory {
    fn new(gpu: &Arc<Gpu>, backing: Backing, place: Place, address: usize, len: usize) -> Self {
        Self { gpu: Arc::clone(gpu), backing, address, len, place, marks: Marks::default() }
    }

    /// Allocates device memory, which holds whatever it held before.
    pub fn device(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        Self::reused_or(gpu, len, || allocate(gpu, len))
    }

    /// Memory for the engine's own use: the device's if that is the `place` and it has room, and
    /// otherwise the host's. It never waits for a release.
    pub(crate) fn scratch(gpu: &Arc<Gpu>, len: usize, place: Place) -> Result<Self> {
        let allocate = || process::unless_exiting(|| gpu.driver().alloc(len));
        let on_device = (place == Place::Device).then(|| Self::reused_or(gpu, len, allocate).ok());
        on_device.flatten().map_or_else(|| Self::pageable(gpu, len), Ok)
    }

    /// Takes over dropped device memory of this size, or else calls `allocate`.
    fn reused_or(
        gpu: &Arc<Gpu>,
        len: usize,
        allocate: impl FnOnce() -> Result<DeviceAddress>,
    ) -> Result<Self> {
        process::check()?;
        if len == 0 {
            return Ok(Self::new(gpu, Backing::Foreign, Place::Device, 0, 0));
        }
        let address = match gpu.reuse(Reusable::DeviceMemory { len }) {
            Some(Resource::DeviceMemory { address, .. }) => address,
            _ => allocate()?,
        };
        Ok(Self::new(gpu, Backing::Allocated, Place::Device, address.0, len))
    }

    /// Allocates zeroed, pinned host memory, and faults it in on up to `threads` threads.
    pub fn pinned(gpu: &Arc<Gpu>, len: usize, threads: usize) -> Result<Self> {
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
        Ok(Self::of_staging(gpu, staging, len))
    }

    /// The same for a little memory of the engine's own. It never waits for a release.
    pub(crate) fn for_own_use(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        Staging::pinned(gpu, len, 1).map(|staging| Self::of_staging(gpu, staging, len))
    }

    fn of_staging(gpu: &Arc<Gpu>, staging: Staging, len: usize) -> Self {
        let address = staging.region().address();
        Self::new(gpu, Backing::Pinned(staging), Place::Host, address.0, len)
    }

    /// Allocates zeroed, page-aligned host memory that is not pinned.
    pub fn pageable(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        process::check()?;
        let region = Region::new(len)?;
        let address = region.address();
        Ok(Self::new(gpu, Backing::Heap(Box::new(region)), Place::Host, address.0, len))
    }

    /// A copy of `bytes` in ordinary memory.
    pub(crate) fn copy_of(gpu: &Arc<Gpu>, bytes: &[u8]) -> Self {
        let mut copy = bytes.to_vec();
        let address = copy.as_mut_ptr() as usize;
        Self::new(gpu, Backing::Heap(Box::new(copy)), Place::Host, address, bytes.len())
    }

    /// Wraps memory that someone else owns.
    ///
    /// # Safety
    /// The range is in `place`, and stays valid until all work on it has ended.
    pub unsafe fn borrowed(gpu: &Arc<Gpu>, address: usize, len: usize, place: Place) -> Self {
        Self::new(gpu, Backing::Foreign, place, address, len)
    }

    /// Wraps another library's device memory, after checking it with the runtime.
    ///
    /// # Safety
    /// The range stays valid until all work on it has ended.
    pub unsafe fn foreign(gpu: &Arc<Gpu>, address: usize, len: usize) -> Result<Self> {
        process::check()?;
        let place = if len == 0 { Place::Device } else { place_of(gpu, address, len)? };
        Ok(Self::new(gpu, Backing::Foreign, place, address, len))
    }

    /// The device that it belongs to.
    #[inline]
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The addresses of its bytes.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }

    /// Where the bytes are.
    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// Whether someone else allocated it.
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.backing, Backing::Foreign)
    }

    /// Where the device sees memory that we pinned.
    pub fn device_view(&self) -> Option<DeviceAddress> {
        self.first_word().map(|word| word.view)
    }

    /// The first word of memory that we pinned.
    pub(crate) fn first_word(&self) -> Option<Word<'_>> {
        if let Backing::Pinned(staging) = &self.backing { Some(staging.word(0)) } else { None }
    }

    /// The bytes at these addresses, which must be inside this device memory.
    pub(crate) fn device_bytes(&self, addresses: Range<usize>) -> DeviceBytes<'_> {
        let all = self.addresses();
        let is_inside = all.start <= addresses.start && addresses.end <= all.end;
        assert!(is_inside && self.place != Place::Host, "device bytes are out of bounds");
        DeviceBytes {
            address: DeviceAddress(addresses.start),
            len: addresses.len(),
            owner: PhantomData,
        }
    }
}

fn allocate(gpu: &Gpu, len: usize) -> Result<DeviceAddress> {
    gpu.pace_allocation();
    match gpu.driver().alloc(len) {
        // What the user has dropped may not have been freed yet.
        Err(cause) if status::is_out_of_memory(&cause) => gpu.flush_reaper(),
        other => return other,
    }
    match gpu.driver().alloc(len) {
        Err(cause) if status::is_out_of_memory(&cause) => {
            let MemoryInfo { free, total } = gpu.driver().memory_info()?;
            let reason = format!("{free} of the device's {total} bytes are free");
            Err(error::out_of_memory("device", len as u128, reason))
        }
        other => other,
    }
}

/// Where another library's range is, unless it is not inside one allocation on this device.
fn place_of(gpu: &Gpu, address: usize, len: usize) -> Result<Place> {
    let refuse = |reason: String| Err(error::invalid("device pointer", reason));
    let location =
        if address == 0 { Location::Pageable } else { gpu.driver().locate(address, len)? };
    let Location::Device { index, end, managed } = location else {
        return refuse(format!("{address:#x} is not device memory"));
    };
    if index != gpu.driver().identity().index {
        return refuse(format!("{address:#x} is on device {index}"));
    }
    let room = end - address;
    if len > room {
        return refuse(format!("its allocation ends after {room} of the {len} bytes"));
    }
    Ok(if managed { Place::Managed } else { Place::Device })
}

impl Drop for Memory {
    fn drop(&mut self) {
        let pending = mem::take(&mut self.marks).into_condition();
        let resource = match mem::replace(&mut self.backing, Backing::Foreign) {
            Backing::Allocated => {
                Some(Resource::DeviceMemory { address: DeviceAddress(self.address), len: self.len })
            }
            Backing::Pinned(mut staging) => staging.take_resource(),
            // With no work pending, the owner is dropped here and now.
            Backing::Heap(owner) => pending.is_some().then_some(Resource::Heap(owner)),
            Backing::Foreign => None,
        };
        if resource.is_some() {
            self.gpu.reap_after(resource, pending);
        }
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { place, address, len, .. } = self;
        write!(f, "Memory({len} bytes at {address:#x}, {place:?})")
    }
}
