//! Host memory that is not pinned, whether ours or borrowed.

use std::marker::PhantomData;

use hipfile_core::base::error;
use hipfile_core::device::{Memory, Place};

use crate::host_methods::host_methods;
use crate::operand;
use crate::view::{OwnedView, View};
use crate::{Device, Pod, Result};

/// Elements in ordinary host memory. It has the rules and the methods of a
/// [`PinnedBuffer`](crate::PinnedBuffer), and files reach it as fast. Copies to and from a device
/// are slower, and one that is put on a stream may wait for that stream's earlier work.
///
/// ```
/// # let mut scratch = tempfile::tempfile()?;
/// # std::io::Write::write_all(&mut scratch, b"abc")?;
/// # let file = hipfile::RegisteredFile::from_fd(scratch)?;
/// let mut host = hipfile::Device::auto()?.alloc_host::<u8>(3)?;
/// file.read_exact_at_background(&mut host, 0)?;
/// assert_eq!(host.as_slice()?, b"abc"); // waits for the read
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It cannot be filled through a shared reference:
///
/// ```compile_fail,E0277
/// # let gpu = hipfile::Device::host()?;
/// # let (buffer, host) = (gpu.alloc::<u8>(3)?, gpu.alloc_host::<u8>(3)?);
/// buffer.copy_to(&host)?;
/// # Ok::<(), hipfile::Error>(())
/// ```
pub struct HostBuffer<T: Pod> {
    bytes: OwnedView,
    element: PhantomData<T>,
}

/// # Host memory
impl Device {
    /// Allocates `len` zeroed elements of host memory that is page-aligned and not pinned. It is
    /// freed once it is dropped and the work on it has ended. A forked child does not inherit it.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn alloc_host<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        let memory = Memory::pageable(self.engine.gpu(), operand::bytes_for::<T>("host", len)?)?;
        Ok(HostBuffer { bytes: OwnedView::whole(&self.engine, memory), element: PhantomData })
    }

    /// Borrows `len` elements of someone else's host memory. Dropping the result frees nothing,
    /// and waits for nothing.
    ///
    /// # Errors
    /// The pointer is null or not aligned, or the range passes the end of the address space.
    ///
    /// # Safety
    /// This holds for each element that a transfer, a copy or an accessor is given, from then until
    /// that work has ended or that reference is gone, even if the result is dropped or forgotten:
    /// - It is initialised host memory, and nothing else changes or frees it.
    /// - If it is being filled or mutably borrowed, it is writable, and nothing else reads it.
    #[allow(unsafe_code)]
    pub unsafe fn borrow_host_buffer<T: Pod>(
        &self,
        pointer: *mut T,
        len: usize,
    ) -> Result<HostBuffer<T>> {
        let refuse = |why| Err(error::invalid("host pointer", format!("{pointer:p} {why}")));
        let address = pointer as usize;
        let size = operand::bytes_for::<T>("host", len)?;
        if pointer.is_null() || !pointer.is_aligned() {
            return refuse("is null, or not aligned for its type");
        }
        if address.saturating_add(size) > isize::MAX as usize {
            return refuse("is not followed by that many addresses");
        }
        // SAFETY: the caller keeps each byte that is used valid until the work on it has ended.
        let memory = unsafe { Memory::borrowed(self.engine.gpu(), address, size, Place::Host) };
        Ok(HostBuffer { bytes: OwnedView::whole(&self.engine, memory), element: PhantomData })
    }
}

host_methods!(HostBuffer, HostSlice, HostSliceMut);
