//! What a transfer can take bytes from, and put them in.

use std::ops::{Bound, RangeBounds};

use hipfile_core::error;
use hipfile_core::memory::View;

use crate::{Pod, Result};

mod sealed {
    /// Only this crate's buffers are operands.
    pub trait Operand<'a> {
        fn into_view(self) -> hipfile_core::memory::View<'a>;
    }
}

pub(crate) use sealed::Operand;

/// A buffer or slice that a transfer can read: [`&DeviceBuffer`](crate::DeviceBuffer),
/// [`DeviceSlice`](crate::DeviceSlice), [`&PinnedBuffer`](crate::PinnedBuffer) or
/// [`PinnedSlice`](crate::PinnedSlice).
pub trait Source<'a>: Operand<'a> {
    /// The type of its elements.
    type Element: Pod;
}

/// A buffer or slice that a transfer can fill: [`&DeviceBuffer`](crate::DeviceBuffer),
/// [`DeviceSlice`](crate::DeviceSlice), [`&mut PinnedBuffer`](crate::PinnedBuffer) or
/// [`PinnedSliceMut`](crate::PinnedSliceMut).
pub trait Destination<'a>: Operand<'a> {
    /// The type of its elements.
    type Element: Pod;
}

/// Makes `$type` an operand in each of the roles, through its `view` method.
macro_rules! operand {
    ($type:ty: $($role:ident),*) => {
        impl<'a, T: Pod> $crate::operand::Operand<'a> for $type {
            #[inline]
            fn into_view(self) -> View<'a> {
                self.view()
            }
        }
        $(impl<'a, T: Pod> $crate::$role<'a> for $type {
            type Element = T;
        })*
    };
}

pub(crate) use operand;

/// The size in bytes of `len` elements of `kind` memory.
pub(crate) fn bytes_for<T: Pod>(kind: &'static str, len: usize) -> Result<usize> {
    const {
        assert!(
            size_of::<T>() > 0 && align_of::<T>() <= 256,
            "an element needs a size, and an alignment of at most 256"
        )
    };
    let too_large = || {
        error::out_of_memory(
            kind,
            len as u128 * size_of::<T>() as u128,
            "no address space is that large",
        )
    };
    len.checked_mul(size_of::<T>()).ok_or_else(too_large)
}

/// The elements of `view` in `range`.
#[inline]
pub(crate) fn slice<T: Pod>(view: View<'_>, range: impl RangeBounds<usize>) -> Result<View<'_>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&before) => before as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => (view.size() / size_of::<T>()) as u128,
    };
    view.slice(start, end, size_of::<T>())
}
