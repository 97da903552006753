//! Modules, kernels and their arguments.
#![allow(unsafe_code)]

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error;
use hipfile_core::device::{self, Shape};
use hipfile_core::order::ViewMut;

use self::sealed::{Pack, Packer};
use crate::{Device, DeviceBuffer, DeviceSlice, Pod, Result, Stream};

/// Loaded device code. It is unloaded once it and its [`Function`]s are dropped, and their launches
/// have ended.
///
/// | Runtime | Image |
/// |---|---|
/// | HIP | A code object or an offload bundle |
/// | CUDA | PTX, a cubin or a fat binary |
/// | Host | A shared object. A kernel is `void name(const uint32_t shape[7], const void *arguments)`, called once for a launch with the grid, the block and the shared bytes, and its arguments as a C struct. |
///
/// ```
/// use hipfile::{Device, Launch, Runtime};
///
/// let gpu = Device::auto()?;
/// # if gpu.runtime() != Runtime::Cuda {
/// #     // SAFETY: an empty image is refused before any driver sees it.
/// #     assert!(unsafe { gpu.load_module(b"") }.is_err());
/// #     return Ok(());
/// # }
/// const PTX: &str = ".version 6.0\n.target sm_50\n.address_size 64
///     .entry store(.param .u64 to, .param .u32 value) {
///         .reg .u64 p; .reg .u32 v;
///         ld.param.u64 p, [to]; ld.param.u32 v, [value]; st.u32 [p], v; ret;
///     }";
/// let answer = gpu.alloc::<u32>(1)?;
/// // SAFETY: the kernel takes these arguments, and writes one element.
/// unsafe {
///     let store = gpu.load_module(PTX.as_bytes())?.function("store")?;
///     store.launch(&gpu.default_stream(), Launch::new(1, 1), (&answer, 42u32))?;
/// }
/// assert_eq!(answer.to_vec()?, [42]);
/// # Ok::<(), hipfile::Error>(())
/// ```
#[derive(Clone)]
pub struct Module(Arc<device::Module>);

/// A kernel of a [`Module`].
#[derive(Clone)]
pub struct Function(device::Function);

/// # Kernels
impl Device {
    /// Loads a module from its image.
    ///
    /// # Errors
    /// The image is empty, cut short, or not for this device.
    ///
    /// # Safety
    /// The image is trusted code: the driver parses it, and its initialisers run.
    pub unsafe fn load_module(&self, image: &[u8]) -> Result<Module> {
        // SAFETY: the caller trusts the image.
        unsafe { device::Module::load(self.engine.gpu(), image) }.map(Module)
    }

    /// Loads a module from a file.
    ///
    /// # Errors
    /// The file cannot be read, or as for [`load_module`](Self::load_module).
    ///
    /// # Safety
    /// As for [`load_module`](Self::load_module).
    pub unsafe fn load_module_file(&self, path: impl AsRef<Path>) -> Result<Module> {
        let path = path.as_ref();
        // Opened first so that a pipe or a device is refused, and not read for ever.
        crate::RegisteredFile::open(path)?;
        let image = std::fs::read(path).map_err(|cause| error::os("read", cause));
        // SAFETY: the caller trusts the file's image.
        image
            .and_then(|image| unsafe { self.load_module(&image) })
            .map_err(|cause| error::file("load", path, cause))
    }
}

impl Module {
    /// Looks up a kernel.
    ///
    /// # Errors
    /// [`Error::NoSuchKernel`](crate::Error::NoSuchKernel).
    pub fn function(&self, name: &str) -> Result<Function> {
        self.0.function(name).map(Function)
    }
}

/// The geometry of a launch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Launch(Shape);

impl Launch {
    /// A line of `blocks` blocks, each of `threads` threads.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self::new_3d([blocks, 1, 1], [threads, 1, 1])
    }

    /// A grid of blocks, in three dimensions.
    pub fn new_3d(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self(Shape { grid, block, shared_bytes: 0 })
    }

    /// Gives each block this much dynamic shared memory.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self(Shape { shared_bytes, ..self.0 })
    }
}

impl Function {
    /// Queues the kernel with a tuple of arguments. The buffers among them stay allocated until it
    /// has ended, and blocking calls on them wait for it.
    ///
    /// # Errors
    /// The geometry is empty or too large, the devices differ, or the driver failed.
    ///
    /// # Safety
    /// The arguments have the types of the kernel's parameters, in order, and with this geometry
    /// it touches only memory that it may. On the host device a kernel is plain CPU code, so
    /// nothing else may use that memory while it runs.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        launch: Launch,
        arguments: impl KernelArgs,
    ) -> Result<()> {
        let mut packer = Packer::new();
        arguments.pack(&mut packer);
        // SAFETY: the caller vouches that the arguments and the geometry suit the kernel.
        unsafe { stream.inner.launch(&self.0, launch.0, &packer.bytes, &packer.buffers) }
    }

    /// Queues the kernel with arguments that are already laid out as a C struct of its parameters,
    /// in at most 4096 bytes. `buffers` are those that the arguments point into.
    ///
    /// # Errors
    /// As for [`launch`](Self::launch).
    ///
    /// # Safety
    /// As for [`launch`](Self::launch). Memory that `buffers` leaves out must stay allocated until
    /// the kernel has ended.
    pub unsafe fn launch_packed(
        &self,
        stream: &Stream,
        launch: Launch,
        arguments: &[u8],
        buffers: &[DeviceSlice<'_, u8>],
    ) -> Result<()> {
        let buffers: sealed::Views<'_> =
            buffers.iter().map(|slice| slice.view().device_bytes()).collect();
        // SAFETY: the caller vouches that the arguments and the geometry suit the kernel.
        unsafe { stream.inner.launch(&self.0, launch.0, arguments, &buffers) }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").finish_non_exhaustive()
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").finish_non_exhaustive()
    }
}

/// Code in other crates can reach `pack` through a bound, but cannot make the packer that it takes.
///
/// ```compile_fail,E0277
/// fn peek(arguments: impl hipfile::KernelArgs) {
///     arguments.pack(&mut Default::default());
/// }
/// ```
/// ```compile_fail,E0277
/// fn peek(argument: impl hipfile::KernelArg) {
///     argument.pack(&mut Default::default());
/// }
/// ```
mod sealed {
    use smallvec::SmallVec;

    use super::{Pod, ViewMut};

    pub(super) type Views<'a> = SmallVec<[ViewMut<'a>; 8]>;

    /// Lays arguments out as C would. A usual launch allocates nothing.
    #[derive(Debug)]
    pub struct Packer<'a> {
        pub(super) bytes: SmallVec<[u8; 256]>,
        pub(super) buffers: Views<'a>,
    }

    impl<'a> Packer<'a> {
        #[inline]
        pub(super) fn new() -> Self {
            Self { bytes: SmallVec::new(), buffers: SmallVec::new() }
        }

        #[inline]
        pub(super) fn value<T: Pod>(&mut self, value: &T) {
            self.bytes.resize(self.bytes.len().next_multiple_of(align_of::<T>()), 0);
            self.bytes.extend_from_slice(bytemuck::bytes_of(value));
        }

        #[inline]
        pub(super) fn buffer(&mut self, view: ViewMut<'a>) {
            self.value(&(view.address() as u64));
            self.buffers.push(view);
        }
    }

    pub trait Pack {
        fn pack<'a>(&'a self, packer: &mut Packer<'a>);
    }
}

/// One argument of a kernel: a number, a device buffer or slice (passed as its address), or any
/// other plain data in [`ByValue`].
pub trait KernelArg: Pack {}

/// All the arguments of a kernel: a tuple of up to 16 [`KernelArg`]s.
pub trait KernelArgs: Pack {}

/// Passes a struct or an array to a kernel by value.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T: Pod>(pub T);

macro_rules! argument {
    ($(<$($generic:ident)?> $type:ty => |$this:ident, $packer:ident| $body:expr;)*) => {$(
        impl<$($generic: Pod)?> KernelArg for $type {}

        impl<$($generic: Pod)?> Pack for $type {
            #[inline]
            fn pack<'a>(&'a self, $packer: &mut Packer<'a>) {
                let $this = self;
                $body
            }
        }
    )*};
}

macro_rules! numbers {
    ($($type:ty)*) => {
        argument!($(<> $type => |number, packer| packer.value(number);)*);
    };
}

numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize f32 f64);

argument! {
    <T> ByValue<T> => |wrapper, packer| packer.value(&wrapper.0);
    <T> &DeviceBuffer<T> => |buffer, packer| packer.buffer(buffer.view().device_bytes());
    <T> DeviceSlice<'_, T> => |slice, packer| packer.buffer(slice.view().device_bytes());
}

macro_rules! tuples {
    () => {
        impl KernelArgs for () {}

        impl Pack for () {
            fn pack<'a>(&'a self, _: &mut Packer<'a>) {}
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first: KernelArg, $($rest: KernelArg),*> KernelArgs for ($first, $($rest,)*) {}

        impl<$first: KernelArg, $($rest: KernelArg),*> Pack for ($first, $($rest,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn pack<'a>(&'a self, packer: &mut Packer<'a>) {
                let ($first, $($rest,)*) = self;
                $first.pack(packer);
                $($rest.pack(packer);)*
            }
        }

        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
