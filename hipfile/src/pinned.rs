//! Pinned host memory.

use std::marker::PhantomData;

use hipfile_core::device::Memory;

use crate::host_methods::host_methods;
use crate::operand;
use crate::view::{OwnedView, View};
use crate::{Device, Pod, Result};

/// Elements in host memory that a device and a disk can both reach with no staging. A forked child
/// does not inherit it.
///
/// ```
/// let gpu = hipfile::Device::auto()?;
/// let (buffer, stream) = (gpu.alloc_from(&[1u8, 2, 3])?, gpu.stream()?);
/// let mut pinned = gpu.alloc_pinned::<u8>(3)?;
/// buffer.copy_to_async(&mut pinned, &stream)?;
/// assert_eq!(pinned.as_slice()?, [1, 2, 3]); // waits for the copy
/// # Ok::<(), hipfile::Error>(())
/// ```
///
/// Pinning is slow, so a pool is best allocated at once and [split](Self::into_blocks):
///
/// ```
/// # let gpu = hipfile::Device::auto()?;
/// # let (page, stream) = (gpu.alloc_from(&[7u8; 4096])?, gpu.stream()?);
/// let mut pool = gpu.alloc_pinned::<u8>(64 * 4096)?.into_blocks(4096)?;
/// let mut block = pool.pop().unwrap();
/// let other = pool[0].as_slice()?;
/// page.copy_to_async(&mut block, &stream)?;
/// assert_eq!(other, [0; 4096]);
/// assert_eq!(block.as_slice()?, [7; 4096]);
/// # Ok::<(), hipfile::Error>(())
/// ```
///
/// It cannot be filled while it is being looked at, nor through a shared reference:
///
/// ```compile_fail,E0502
/// # let gpu = hipfile::Device::host()?;
/// # let (buffer, mut pinned) = (gpu.alloc::<u8>(3)?, gpu.alloc_pinned::<u8>(3)?);
/// let bytes = pinned.as_slice()?;
/// buffer.copy_to_async(&mut pinned, &gpu.default_stream())?;
/// println!("{bytes:?}");
/// # Ok::<(), hipfile::Error>(())
/// ```
/// ```compile_fail,E0277
/// # let gpu = hipfile::Device::host()?;
/// # let (buffer, pinned) = (gpu.alloc::<u8>(3)?, gpu.alloc_pinned::<u8>(3)?);
/// buffer.copy_to(&pinned)?;
/// # Ok::<(), hipfile::Error>(())
/// ```
pub struct PinnedBuffer<T: Pod> {
    bytes: OwnedView,
    element: PhantomData<T>,
}

/// # Pinned memory
impl Device {
    /// Allocates `len` zeroed elements of pinned host memory.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if it cannot be had, or not pinned.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let size = operand::bytes_for::<T>("pinned", len)?;
        let memory = Memory::pinned(self.engine.gpu(), size, self.engine.worker_count())?;
        Ok(PinnedBuffer { bytes: OwnedView::whole(&self.engine, memory), element: PhantomData })
    }
}

host_methods!(PinnedBuffer, PinnedSlice, PinnedSliceMut);
