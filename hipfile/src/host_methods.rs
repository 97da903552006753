//! What pinned and plain host buffers have in common.
//!
//! Whatever fills such a buffer takes `&mut`, and its accessors wait. So no reference into it is
//! ever alive while a transfer changes it. Blocks of one allocation never overlap, so that holds
//! for each of them alone.

/// Defines a buffer's two kinds of slice, and the methods of all three. The buffer has the field
/// `bytes`, whose memory is initialised, aligned and not null.
macro_rules! host_methods {
    ($buffer:ident, $slice:ident, $slice_mut:ident) => {
        #[doc = concat!("A range of a [`", stringify!($buffer), "`], as the source of a transfer.")]
        #[derive(Clone, Copy)]
        pub struct $slice<'a, T: Pod> {
            view: View<'a>,
            element: PhantomData<&'a [T]>,
        }

        #[doc = concat!("A range of a [`", stringify!($buffer), "`], as the destination of a transfer.")]
        /// It can be copied and sliced, so that one borrow serves every entry of a batch.
        #[derive(Clone, Copy)]
        pub struct $slice_mut<'a, T: Pod> {
            view: View<'a>,
            element: PhantomData<&'a mut [T]>,
        }

        #[allow(unsafe_code)]
        impl<T: Pod> $buffer<T> {
            #[inline]
            fn view(&self) -> View<'_> {
                self.bytes.view()
            }

            /// The elements, once the transfers that fill them have ended.
            ///
            /// # Errors
            /// The driver failed, so it is unknown whether they have.
            pub fn as_slice(&self) -> Result<&[T]> {
                self.view().wait(hipfile_core::base::Use::Shared)?;
                // SAFETY: the memory is aligned and initialised. Nothing is filling it, and
                // starting to takes `&mut self`.
                Ok(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len()) })
            }

            /// The elements, once every transfer that uses them has ended.
            ///
            /// # Errors
            /// As for [`as_slice`](Self::as_slice).
            pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
                self.view().wait(hipfile_core::base::Use::Exclusive)?;
                // SAFETY: the memory is aligned and initialised. Nothing is using it, and starting
                // to takes a borrow of `self`.
                Ok(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) })
            }

            /// The elements in `range`, to be filled.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange).
            pub fn slice_mut(&mut self, range: impl std::ops::RangeBounds<usize>) -> Result<$slice_mut<'_, T>> {
                let view = operand::slice::<T>(self.view(), range)?;
                Ok($slice_mut { view, element: PhantomData })
            }

            /// Splits it into buffers of `len` elements, of which the last may be shorter. Nothing
            /// is copied, and work in flight goes on. Each block can be filled, looked at and sent
            /// to another thread by itself. The memory is freed with the last of them.
            ///
            /// # Errors
            /// [`Error::Invalid`](crate::Error::Invalid) if `len` is 0, or
            /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if the list cannot be allocated.
            pub fn into_blocks(self, len: usize) -> Result<Vec<Self>> {
                if len == 0 {
                    return Err(hipfile_core::base::error::invalid("block length", "it is 0"));
                }
                let size = len.saturating_mul(size_of::<T>());
                self.bytes.into_parts(size, |bytes| Self { bytes, element: PhantomData })
            }
        }

        host_methods!(@common $buffer, $buffer<T>, $slice, '_);
        host_methods!(@common $slice, $slice<'a, T>, $slice, 'a, 'a);
        host_methods!(@common $slice_mut, $slice_mut<'a, T>, $slice_mut, 'a, 'a);

        operand::operand!($buffer<T>: Source, Destination);
        operand::operand!(&'a $buffer<T>: Source);
        operand::operand!(&'a mut $buffer<T>: Destination);
        operand::operand!($slice<'a, T>: Source);
        operand::operand!($slice_mut<'a, T>: Source, Destination);
    };

    // What all three can do. The slices that `$type` makes are of the kind `$slice`, for `$life`.
    (@common $name:ident, $type:ty, $slice:ident, $life:lifetime $(, $declared:lifetime)?) => {
        impl<$($declared,)? T: Pod> $type {
            /// How many elements it has.
            pub fn len(&self) -> usize {
                self.view().size() / size_of::<T>()
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device whose streams and batches can use it.
            pub fn device(&self) -> Device {
                Device { engine: std::sync::Arc::clone(self.view().engine) }
            }

            /// The host address of its first element, to lend to another library. This does not
            /// wait for transfers, and they do not wait for what is done through it.
            pub fn as_ptr(&self) -> *mut T {
                self.view().address() as *mut T
            }

            /// The elements in `range`.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange).
            #[inline]
            pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> Result<$slice<$life, T>> {
                let view = operand::slice::<T>(self.view(), range)?;
                Ok($slice { view, element: PhantomData })
            }

            /// The same memory, as elements of another type.
            ///
            /// # Errors
            /// Its size or its address does not suit that type.
            pub fn cast<U: Pod>(&self) -> Result<$slice<$life, U>> {
                let view = operand::cast::<U>(self.view())?;
                Ok($slice { view, element: PhantomData })
            }
        }

        $(impl<$declared, T: Pod> $type {
            #[inline]
            fn view(&self) -> View<$declared> {
                self.view
            }
        })?

        impl<$($declared,)? T: Pod> std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

pub(crate) use host_methods;
