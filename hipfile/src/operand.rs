//! What a transfer can take bytes from, and put them in.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use hipfile_core::base::error;
use hipfile_core::engine::Engine;
use hipfile_core::order::{Operand, ViewMut};

use crate::view::View;
use crate::{Pod, Result};

/// Code in other crates cannot name these items, but it can reach a supertrait's methods through a
/// bound. So the method takes a token that only this crate can make, and its result is opaque.
///
/// ```compile_fail,E0061
/// fn peek<'a>(buffer: impl hipfile::Source<'a>) {
///     buffer.sealed_view();
/// }
/// ```
/// ```compile_fail,E0277
/// fn peek<'a>(buffer: impl hipfile::Destination<'a>) {
///     buffer.sealed_view(Default::default());
/// }
/// ```
/// ```compile_fail,E0277
/// fn peek<'a>(buffer: impl hipfile::Source<'a>) {
///     buffer.sealed_view(bytemuck::Zeroable::zeroed());
/// }
/// ```
/// ```compile_fail,E0616
/// fn peek<'a>(buffer: impl hipfile::Source<'a>) {
///     buffer.sealed_view(unreachable!()).0;
/// }
/// ```
pub(crate) mod sealed {
    use crate::view::View;

    #[derive(Debug)]
    pub struct Token(pub(super) ());

    #[derive(Debug)]
    pub struct SealedView<'a>(pub(crate) View<'a>);

    /// Only this crate's buffers are operands.
    pub trait Operand {
        fn sealed_view(&self, token: Token) -> SealedView<'_>;
    }
}

/// An operand's bytes, as the engine sees them.
#[inline]
pub(crate) fn view(operand: &impl sealed::Operand) -> View<'_> {
    operand.sealed_view(sealed::Token(())).0
}

/// The bytes of an operand that may be filled.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn writable<'a>(buffer: &impl Destination<'a>) -> ViewMut<'_> {
    // SAFETY: host memory is only a destination while it is owned or borrowed mutably, and its
    // accessors wait for the work that is pending on it.
    unsafe { view(buffer).bytes.assume_writable() }
}

/// The buffer's end of a transfer, and the engine that serves it.
#[derive(Clone, Copy)]
pub(crate) struct End<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) operand: Operand<'a>,
}

/// The end of a read.
#[inline]
pub(crate) fn destination<'a>(buffer: &impl Destination<'a>) -> End<'_> {
    End { engine: view(buffer).engine, operand: Operand::Destination(writable(buffer)) }
}

/// The end of a write.
#[inline]
pub(crate) fn source<'a>(buffer: &impl Source<'a>) -> End<'_> {
    let View { engine, bytes } = view(buffer);
    End { engine, operand: Operand::Source(bytes) }
}

/// What a transfer can read: a [`DeviceBuffer`](crate::DeviceBuffer), a
/// [`PinnedBuffer`](crate::PinnedBuffer) or a [`HostBuffer`](crate::HostBuffer), by reference or by
/// value, or a slice of one. A buffer that is given by value suits any `'a`.
pub trait Source<'a>: sealed::Operand {
    /// The type of its elements.
    type Element: Pod;
}

/// What a transfer can fill: [`&DeviceBuffer`](crate::DeviceBuffer),
/// [`DeviceSlice`](crate::DeviceSlice), [`&mut PinnedBuffer`](crate::PinnedBuffer),
/// [`PinnedSliceMut`](crate::PinnedSliceMut), [`&mut HostBuffer`](crate::HostBuffer),
/// [`HostSliceMut`](crate::HostSliceMut), or any of the buffers by value, which suits any `'a`.
pub trait Destination<'a>: sealed::Operand {
    /// The type of its elements.
    type Element: Pod;
}

/// Makes `$type` an operand in each of the roles, through its `view` method. The type may name the
/// lifetime `'a` and the element `T`.
macro_rules! operand {
    ($type:ty: $($role:ident),*) => {
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'a, T: Pod> $crate::operand::sealed::Operand for $type {
            #[inline]
            fn sealed_view(
                &self,
                _: $crate::operand::sealed::Token,
            ) -> $crate::operand::sealed::SealedView<'_> {
                $crate::operand::sealed::SealedView(self.view())
            }
        }
        $(impl<'a, T: Pod> $crate::$role<'a> for $type {
            type Element = T;
        })*
    };
}

pub(crate) use operand;

/// Gives `view` back if it can be taken as elements of `U`.
pub(crate) fn cast<U: Pod>(view: View<'_>) -> Result<View<'_>> {
    let is_whole = view.size().is_multiple_of(bytes_for::<U>("device", 1)?);
    let is_aligned = view.address().is_multiple_of(align_of::<U>());
    if is_whole && is_aligned {
        return Ok(view);
    }
    let name = std::any::type_name::<U>();
    let reason =
        format!("{} bytes at {:#x} are not whole, aligned {name}s", view.size(), view.address());
    Err(error::invalid("cast", reason))
}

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
    view.slice(start..end, size_of::<T>())
}
