//! Pinned host memory. Whatever fills it takes `&mut`, and its accessors wait, so no reference into
//! it is ever alive while a transfer changes it.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use hipfile_core::engine::Engine;
use hipfile_core::memory::{Memory, Use, View};

use crate::operand::{self, operand};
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
    engine: Arc<Engine>,
    memory: Arc<Memory>,
    element: PhantomData<T>,
}

/// A range of a [`PinnedBuffer`], as the source of a transfer.
#[derive(Clone, Copy)]
pub struct PinnedSlice<'a, T: Pod> {
    view: View<'a>,
    element: PhantomData<&'a [T]>,
}

/// A range of a [`PinnedBuffer`], as the destination of a transfer. It can be copied and sliced,
/// so that one borrow serves every entry of a batch.
#[derive(Clone, Copy)]
pub struct PinnedSliceMut<'a, T: Pod> {
    view: View<'a>,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Allocates `len` zeroed elements of pinned host memory.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if it cannot be had, or not pinned.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let memory = self.engine.alloc_pinned(operand::bytes_for::<T>("pinned", len)?)?;
        Ok(PinnedBuffer { engine: Arc::clone(&self.engine), memory, element: PhantomData })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    #[inline]
    fn view(&self) -> View<'_> {
        View::new(&self.engine, &self.memory)
    }

    /// The elements, once the transfers that fill them have ended.
    ///
    /// # Errors
    /// The driver failed, so it is unknown whether they have.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.view().wait(Use::Shared)?;
        // SAFETY: the memory is aligned and initialised. Nothing is filling it, and starting to
        // takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.memory.address() as *const T, self.len()) })
    }

    /// The elements, once every transfer that uses them has ended.
    ///
    /// # Errors
    /// As for [`as_slice`](Self::as_slice).
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.view().wait(Use::Exclusive)?;
        // SAFETY: the memory is aligned and initialised. Nothing is using it, and starting to takes
        // a borrow of `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.address() as *mut T, self.len()) })
    }

    /// The elements in `range`, to be filled.
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange).
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<PinnedSliceMut<'_, T>> {
        operand::slice::<T>(self.view(), range)
            .map(|view| PinnedSliceMut { view, element: PhantomData })
    }
}

macro_rules! pinned_methods {
    ($name:literal, $type:ty, $slice:ident, $life:lifetime $(, $declared:lifetime)?) => {
        impl<$($declared,)? T: Pod> $type {
            /// How many elements it has.
            pub fn len(&self) -> usize {
                self.view().size() / size_of::<T>()
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The elements in `range`.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange).
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<$slice<$life, T>> {
                operand::slice::<T>(self.view(), range).map(|view| $slice { view, element: PhantomData })
            }
        }

        $(impl<$declared, T: Pod> $type {
            #[inline]
            fn view(&self) -> View<$declared> {
                self.view
            }
        })?

        impl<$($declared,)? T: Pod> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct($name).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

pinned_methods!("PinnedBuffer", PinnedBuffer<T>, PinnedSlice, '_);
pinned_methods!("PinnedSlice", PinnedSlice<'a, T>, PinnedSlice, 'a, 'a);
pinned_methods!("PinnedSliceMut", PinnedSliceMut<'a, T>, PinnedSliceMut, 'a, 'a);

operand!(&'a PinnedBuffer<T>: Source);
operand!(PinnedSlice<'a, T>: Source);
operand!(&'a mut PinnedBuffer<T>: Destination);
operand!(PinnedSliceMut<'a, T>: Source, Destination);
