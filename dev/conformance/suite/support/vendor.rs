//! Calls to the GPU's runtime behind the library's back, as the application around it makes them.
//! HIP and CUDA give these calls the same arguments under different names.
#![allow(unsafe_code)]

use std::ffi::CStr;

use hipfile::{Device, Runtime};

use super::{Outcome, Result, Skip, ensure, skip_unless};

/// A function's name in HIP and in CUDA.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub(crate) &'static CStr, pub(crate) &'static CStr);

/// A real runtime, or the double.
#[derive(Clone, Copy)]
pub(crate) struct Vendor<'a> {
    gpu: &'a Device,
    library: usize,
}

impl<'a> Vendor<'a> {
    pub(crate) fn of(gpu: &'a Device) -> Result<Self> {
        let names: &[_] = match gpu.runtime() {
            Runtime::Cuda => &[c"libcuda.so.1"],
            Runtime::Hip => &[c"libamdhip64.so.7", c"libamdhip64.so.6"],
            _ => &[],
        };
        // SAFETY: this only finds a library that is loaded already.
        let find = |name: &&CStr| unsafe {
            libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) as usize
        };
        let library = names.iter().map(find).find(|library| *library != 0);
        let library = library.ok_or_else(|| Skip("needs HIP or CUDA".into()))?;
        Ok(Self { gpu, library })
    }

    /// Calls a function on the calling thread as it is, and gives its status.
    ///
    /// # Safety
    /// The arguments, of which there are at most five, are what the function takes.
    pub(crate) unsafe fn status_here(self, name: Name, arguments: &[usize]) -> u32 {
        let name = if self.gpu.runtime() == Runtime::Hip { name.0 } else { name.1 };
        let [a, b, c, d, e] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        // SAFETY: the caller vouches for the arguments. Those that the function does not take are
        // only registers that it ignores.
        unsafe {
            let function: Option<extern "C" fn(usize, usize, usize, usize, usize) -> u32> =
                std::mem::transmute(libc::dlsym(self.library as _, name.as_ptr()));
            function.unwrap_or_else(|| panic!("the runtime has no {name:?}"))(a, b, c, d, e)
        }
    }

    /// Calls a function with the device current, and checks that it succeeds.
    ///
    /// # Safety
    /// As for [`status_here`](Self::status_here).
    pub(crate) unsafe fn call(self, name: Name, arguments: &[usize]) -> Outcome {
        let mut status = 0;
        let driver = hipfile::internals::engine(self.gpu).gpu().driver();
        // SAFETY: the caller vouches for the arguments.
        driver.while_current(&mut || status = unsafe { self.status_here(name, arguments) })?;
        ensure!(status == 0, "{:?} gave {status}", name.0);
        Ok(())
    }

    /// Runs `during` while `stream` is captured in the global mode, and checks that the capture
    /// survives.
    pub(crate) fn capturing(self, stream: usize, during: impl FnOnce() -> Outcome) -> Outcome {
        const BEGIN: Name = Name(c"hipStreamBeginCapture", c"cuStreamBeginCapture_v2");
        const END: Name = Name(c"hipStreamEndCapture", c"cuStreamEndCapture");
        let mut graph = 0usize;
        // SAFETY: both functions take a stream and one more word: a mode, and a place for the graph.
        unsafe { self.call(BEGIN, &[stream, 0]) }?;
        let result = during();
        // SAFETY: as above.
        let ended = unsafe { self.call(END, &[stream, &raw mut graph as usize]) };
        result.and(ended.map_err(|cause| cause.context("the capture did not survive")))
    }

    /// Reserves room for `count + 1` segments, and maps the first `count` one by one, as PyTorch
    /// makes an expandable segment. They are never freed.
    pub(crate) fn expandable_segment(self, segment: usize, count: usize) -> Result<usize> {
        const PINNED: u32 = 1;
        const ON_DEVICE: u32 = 1;
        const READ_AND_WRITE: u32 = 3;
        let index = self.gpu.index() as u32;
        let properties = [PINNED, 0, ON_DEVICE, index, 0, 0, 0, 0];
        let access = [ON_DEVICE, index, READ_AND_WRITE];
        let mut start = 0usize;
        let reserve = Name(c"hipMemAddressReserve", c"cuMemAddressReserve");
        // SAFETY: each call has its documented arguments, and the structs are laid out as the
        // headers have them.
        unsafe {
            let reserved = self.call(reserve, &[&raw mut start as usize, (count + 1) * segment]);
            skip_unless(reserved.is_ok(), "the runtime cannot reserve addresses here")?;
            for address in (0..count).map(|number| start + number * segment) {
                let mut handle = 0usize;
                let create = [&raw mut handle as usize, segment, properties.as_ptr() as usize];
                self.call(Name(c"hipMemCreate", c"cuMemCreate"), &create)?;
                self.call(Name(c"hipMemMap", c"cuMemMap"), &[address, segment, 0, handle])?;
                let allow = [address, segment, access.as_ptr() as usize, 1];
                self.call(Name(c"hipMemSetAccess", c"cuMemSetAccess"), &allow)?;
            }
        }
        Ok(start)
    }

    /// Allocates from the default pool. The memory is never freed.
    pub(crate) fn pool_memory(self, len: usize) -> Result<usize> {
        let mut address = 0usize;
        let stream = self.gpu.default_stream();
        let allocate = Name(c"hipMallocAsync", c"cuMemAllocAsync");
        // SAFETY: the call takes an output, a size and a stream.
        unsafe { self.call(allocate, &[&raw mut address as usize, len, 0]) }?;
        stream.synchronize()?;
        Ok(address)
    }
}
