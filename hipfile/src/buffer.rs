//! Device memory: buffers, slices of them, and the copies that involve no file.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use hipfile_core::base::{HostAddress, Use, error};
use hipfile_core::device::{Memory, Place};
use hipfile_core::engine::Copies;
use parking_lot::Mutex;

use crate::operand::{self, operand};
use crate::view::{OwnedView, View};
use crate::{Completion, Destination, Device, Pod, Result, Source, Stream};

/// Elements in device memory.
///
/// Dropping it never blocks: the memory is reused or freed once the work on it has ended. The host
/// never has a reference into it, so `&DeviceBuffer` is enough to fill it.
///
/// ```
/// let gpu = hipfile::Device::auto()?;
/// let buffer = gpu.alloc::<u32>(4)?;
/// buffer.slice(1..3)?.upload(&[7, 8])?;
/// assert_eq!(buffer.to_vec()?, [0, 7, 8, 0]);
/// # Ok::<(), hipfile::Error>(())
/// ```
///
/// A copy's direction follows from its types, so a wrong one cannot be written. Nor can a copy
/// between different element types, or from a slice of a buffer that is gone:
///
/// ```compile_fail,E0271
/// # let gpu = hipfile::Device::host()?;
/// gpu.alloc::<u32>(4)?.copy_from(&gpu.alloc::<f32>(4)?)?;
/// # Ok::<(), hipfile::Error>(())
/// ```
/// ```compile_fail,E0505
/// # let gpu = hipfile::Device::host()?;
/// let buffer = gpu.alloc::<u32>(4)?;
/// let slice = buffer.slice(..)?;
/// drop(buffer);
/// slice.fill(1)?;
/// # Ok::<(), hipfile::Error>(())
/// ```
/// Ordinary memory cannot be the destination of a copy that outlives the call:
/// ```compile_fail,E0277
/// # let gpu = hipfile::Device::host()?;
/// let mut pageable = vec![0u32; 4];
/// gpu.alloc::<u32>(4)?.copy_to_async(&mut pageable[..], &gpu.default_stream())?;
/// # Ok::<(), hipfile::Error>(())
/// ```
pub struct DeviceBuffer<T: Pod> {
    bytes: OwnedView,
    /// False where a lender has promised its memory only for as long as this one handle lives.
    is_shareable: bool,
    element: PhantomData<fn() -> T>,
}

/// A range of a [`DeviceBuffer`].
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T: Pod> {
    view: View<'a>,
    element: PhantomData<fn() -> T>,
}

/// # Device memory
impl Device {
    /// Allocates `len` zeroed elements.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) says how much was free.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let buffer = self.alloc_unfilled(len)?;
        self.engine.copies.fill(buffer.view().device_bytes(), &[0], None).map(|()| buffer)
    }

    /// Allocates a copy of `elements`.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_from<T: Pod>(&self, elements: &[T]) -> Result<DeviceBuffer<T>> {
        let buffer = self.alloc_unfilled(elements.len())?;
        buffer.upload(elements).map(|()| buffer)
    }

    /// For a caller that fills the buffer before any user sees it.
    pub(crate) fn alloc_unfilled<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let memory = Memory::device(self.engine.gpu(), operand::bytes_for::<T>("device", len)?)?;
        Ok(DeviceBuffer::new(self, memory))
    }
}

impl<T: Pod> DeviceBuffer<T> {
    pub(crate) fn new(device: &Device, memory: Memory) -> Self {
        let bytes = OwnedView::whole(&device.engine, memory);
        Self { bytes, is_shareable: true, element: PhantomData }
    }

    pub(crate) fn forbid_sharing(self) -> Self {
        Self { is_shareable: false, ..self }
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        self.bytes.view()
    }

    /// The elements in `range`, as a buffer that shares this one's allocation and keeps it alive.
    /// Unlike a slice it borrows nothing, so a batch of such buffers can be `'static`.
    ///
    /// ```
    /// # let mut scratch = tempfile::tempfile()?;
    /// # std::io::Write::write_all(&mut scratch, b"ab")?;
    /// # let file = hipfile::RegisteredFile::from_fd(scratch)?;
    /// let gpu = hipfile::Device::auto()?;
    /// let buffer = gpu.alloc::<u8>(4)?;
    /// let mut batch = hipfile::ReadBatch::<'static>::new(&gpu);
    /// batch.read_exact_at(&file, buffer.share(2..)?, 0);
    /// std::thread::spawn(move || batch.run()?.total()).join().unwrap()?;
    /// assert_eq!(buffer.to_vec()?, b"\0\0ab");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfRange`](crate::Error::OutOfRange), or the buffer is from
    /// [`Device::borrow_buffer`], whose lender keeps the memory only while that buffer lives.
    pub fn share(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        if !self.is_shareable {
            return Err(error::invalid("buffer", "it is borrowed, so it cannot be shared"));
        }
        let bytes = OwnedView::of(operand::slice::<T>(self.view(), range)?);
        Ok(Self { bytes, is_shareable: true, element: PhantomData })
    }

    /// Sets up now the workers and staging memory that transfers of this size use, so that the
    /// first one runs as fast as the rest. It is optional, and there is nothing to undo.
    ///
    /// # Errors
    /// No thread could be started, or no memory pinned.
    pub fn register(&self) -> Result<()> {
        self.view().engine.prepare(self.view().size())
    }
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    #[inline]
    pub(crate) fn new(view: View<'a>) -> Self {
        Self { view, element: PhantomData }
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'a> {
        self.view
    }
}

/// A zeroed `Vec`, or an error where `vec!` would abort.
fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    let bytes = len as u128 * size_of::<T>() as u128;
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error::out_of_memory("host", bytes, "the allocator refused"))
}

/// What a buffer and a slice can both do. Slices that they make live for `$life`.
macro_rules! device_methods {
    ($name:literal, $type:ty, $life:lifetime $(, $declared:lifetime)?) => {
        impl<$($declared,)? T: Pod> $type {
            #[inline]
            fn copies(&self) -> &Copies {
                &self.view().engine.copies
            }

            /// How many elements it has.
            pub fn len(&self) -> usize {
                self.view().size() / size_of::<T>()
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.view().size() == 0
            }

            /// The device that it is on.
            pub fn device(&self) -> Device {
                Device { engine: Arc::clone(self.view().engine) }
            }

            /// The device address of its first element, to lend to another library. Work that the
            /// library queues is unknown to us: order it with a stream, and keep the buffer until
            /// it has ended.
            pub fn as_ptr(&self) -> *mut T {
                self.view().address() as *mut T
            }

            /// The elements in `range`.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange).
            #[inline]
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceSlice<$life, T>> {
                operand::slice::<T>(self.view(), range).map(DeviceSlice::new)
            }

            /// The same memory, as bytes.
            pub fn as_bytes(&self) -> DeviceSlice<$life, u8> {
                DeviceSlice::new(self.view())
            }

            /// The same memory, as elements of another type.
            ///
            /// # Errors
            /// Its size or its address does not suit that type.
            pub fn cast<U: Pod>(&self) -> Result<DeviceSlice<$life, U>> {
                operand::cast::<U>(self.view()).map(DeviceSlice::new)
            }

            /// Copies `elements` here, after earlier work on these bytes.
            ///
            /// # Errors
            /// The lengths differ, or the driver failed.
            pub fn upload(&self, elements: &[T]) -> Result<()> {
                self.copies().upload(self.view().device_bytes(), bytemuck::cast_slice(elements), None)
            }

            /// Copies `elements` here, in order on `stream`. They have all been read when this
            /// returns, so it may wait for the stream's earlier work. A copy from a
            /// [`PinnedBuffer`](crate::PinnedBuffer) never does.
            ///
            /// # Errors
            /// The lengths or the devices differ, or the driver failed. A stream under graph capture
            /// is refused, since the graph would read `elements` later.
            pub fn upload_async(&self, elements: &[T], stream: &Stream) -> Result<()> {
                self.copies().upload(self.view().device_bytes(), bytemuck::cast_slice(elements), Some(&stream.inner))
            }

            /// Copies this to `elements`, after earlier work that changes these bytes.
            ///
            /// # Errors
            /// The lengths differ, or the driver failed.
            pub fn download(&self, elements: &mut [T]) -> Result<()> {
                self.copies().download(bytemuck::cast_slice_mut(elements), self.view().bytes)
            }

            /// [Downloads](Self::download) to a new `Vec`.
            ///
            /// # Errors
            /// The host has too little memory, or the driver failed.
            pub fn to_vec(&self) -> Result<Vec<T>> {
                let mut elements = zeroed(self.len())?;
                self.download(&mut elements).map(|()| elements)
            }

            /// Downloads to a new `Vec` in order on `stream`. The completion hands it over.
            ///
            /// # Errors
            /// The devices differ, the host has too little memory, or the driver failed.
            pub fn to_vec_async(&self, stream: &Stream) -> Result<Completion<Vec<T>>>
            where
                T: Send,
            {
                download_async(self.view(), stream)
            }

            /// Copies device or host memory here, after earlier work on either.
            ///
            /// # Errors
            /// The lengths or the devices differ, the two overlap, or the driver failed.
            pub fn copy_from<'b>(&self, source: impl Source<'b, Element = T>) -> Result<()> {
                self.copies().copy(self.view().device_bytes(), operand::view(&source).bytes, None)
            }

            /// Copies device or host memory here, in order on `stream`.
            ///
            /// # Errors
            /// As for [`copy_from`](Self::copy_from).
            #[inline]
            pub fn copy_from_async<'b>(&self, source: impl Source<'b, Element = T>, stream: &Stream) -> Result<()> {
                copy_async(self.view(), operand::view(&source), stream)
            }

            /// Copies this to device or host memory, after earlier work on either.
            ///
            /// # Errors
            /// As for [`copy_from`](Self::copy_from).
            pub fn copy_to<'b>(&self, destination: impl Destination<'b, Element = T>) -> Result<()> {
                self.copies().copy(operand::writable(&destination), self.view().bytes, None)
            }

            /// Copies this to device or host memory, in order on `stream`.
            ///
            /// # Errors
            /// As for [`copy_from`](Self::copy_from).
            #[inline]
            pub fn copy_to_async<'b>(&self, destination: impl Destination<'b, Element = T>, stream: &Stream) -> Result<()> {
                self.copies().copy(operand::writable(&destination), self.view().bytes, Some(&stream.inner))
            }

            /// Sets every element, after earlier work on these bytes.
            ///
            /// # Errors
            /// The driver failed.
            pub fn fill(&self, value: T) -> Result<()> {
                self.copies().fill(self.view().device_bytes(), bytemuck::bytes_of(&value), None)
            }

            /// Sets every element, in order on `stream`.
            ///
            /// # Errors
            /// The devices differ, or the driver failed.
            pub fn fill_async(&self, value: T, stream: &Stream) -> Result<()> {
                self.copies().fill(self.view().device_bytes(), bytemuck::bytes_of(&value), Some(&stream.inner))
            }
        }

        impl<$($declared,)? T: Pod> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct($name).field("address", &self.as_ptr()).field("len", &self.len()).finish()
            }
        }
    };
}

device_methods!("DeviceBuffer", DeviceBuffer<T>, '_);
device_methods!("DeviceSlice", DeviceSlice<'a, T>, 'a, 'a);

operand!(DeviceBuffer<T>: Source, Destination);
operand!(&'a DeviceBuffer<T>: Source, Destination);
operand!(DeviceSlice<'a, T>: Source, Destination);

#[inline]
fn copy_async(to: View<'_>, from: View<'_>, stream: &Stream) -> Result<()> {
    let memory = from.buffer().memory();
    if memory.place() == Place::Host && memory.device_view().is_none() {
        // A driver may read memory that is not pinned during the call, ahead of the stream.
        from.wait(Use::Shared)?;
    }
    to.engine.copies.copy(to.device_bytes(), from.bytes, Some(&stream.inner))
}

fn download_async<T: Pod + Send>(view: View<'_>, stream: &Stream) -> Result<Completion<Vec<T>>> {
    let mut elements = zeroed::<T>(view.size() / size_of::<T>())?;
    let address = HostAddress(elements.as_mut_ptr() as usize);
    let filled = Arc::new(Mutex::new(None));
    let slot = Arc::clone(&filled);
    let keeper = Box::new(move |_: &_| *slot.lock() = Some(elements));
    // SAFETY: the keeper owns the `Vec`, which nothing can reach until it has been called.
    let handle =
        unsafe { view.engine.copies.download_async(address, view.bytes, keeper, &stream.inner) }?;
    Ok(Completion::new(handle, move |outcome| {
        outcome.total()?;
        filled
            .lock()
            .take()
            .ok_or_else(|| error::invalid("completion", "its Vec has already been taken"))
    }))
}
