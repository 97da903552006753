//! Modules and launches. A module is unloaded only after its launches have ended.
#![allow(unsafe_code)]

mod image;

use std::ffi::CString;
use std::mem;
use std::sync::Arc;

use crate::base::error::{self, Error, Result};
use crate::base::process;
use crate::device::gpu::{Gpu, Resource};
use crate::device::marks::Marks;
use crate::device::memory::{Use, View};
use crate::device::{RawFunction, RawModule, Shape};
use crate::order::stream::Stream;

/// The most bytes of arguments that every runtime takes.
pub const MAX_ARGUMENT_BYTES: usize = 4096;

/// The most threads in a block, on every GPU.
const MAX_BLOCK: u128 = 1024;

/// A loaded image.
#[derive(Debug)]
pub struct Module {
    gpu: Arc<Gpu>,
    raw: RawModule,
    marks: Marks,
    /// A runtime may read the image when a kernel is first used, not when it is loaded.
    image: Vec<u8>,
}

impl Module {
    /// Loads an image, unless it is empty or cut short.
    ///
    /// # Safety
    /// The image is trusted: the driver parses it, and its initialisers run.
    pub unsafe fn load(gpu: &Arc<Gpu>, image: &[u8]) -> Result<Arc<Self>> {
        process::check()?;
        image::check(image).map_err(|reason| error::invalid("module image", reason))?;
        let image = [image, &[0]].concat();
        // SAFETY: the image is whole and ends with a zero, and the caller trusts it.
        let raw = unsafe { gpu.driver().load_module(&image) }.map_err(|cause| match cause {
            // The codes for an image that is malformed, or not for this device.
            Error::Driver { code: 200 | 209 | 218 | 222 | 300, .. } => {
                error::invalid("module image", cause.to_string())
            }
            other => other,
        })?;
        Ok(Arc::new(Self { gpu: Arc::clone(gpu), raw, marks: Marks::default(), image }))
    }

    /// Looks up a kernel.
    pub fn function(self: &Arc<Self>, name: &str) -> Result<Function> {
        process::check()?;
        let absent = || Error::NoSuchKernel(name.into());
        let symbol = CString::new(name).ok().filter(|_| !name.is_empty()).ok_or_else(absent)?;
        // SAFETY: the module is loaded while `self` lives.
        let raw = unsafe { self.gpu.driver().function(self.raw, &symbol) }?.ok_or_else(absent)?;
        Ok(Function { module: Arc::clone(self), raw })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let module = Resource::Module { raw: self.raw, image: mem::take(&mut self.image) };
        match mem::take(&mut self.marks).into_condition() {
            Some(has_ended) => self.gpu.reap_after(Some(module), has_ended),
            None => self.gpu.reap(module),
        }
    }
}

/// A kernel, which keeps its module loaded.
#[derive(Clone, Debug)]
pub struct Function {
    module: Arc<Module>,
    pub(crate) raw: RawFunction,
}

impl Function {
    /// Queues the kernel. `buffers` stay allocated until it has ended.
    ///
    /// # Safety
    /// The arguments are what the kernel expects, and it touches no memory that it should not.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        shape: Shape,
        arguments: &[u8],
        buffers: &[View<'_>],
    ) -> Result<()> {
        stream.check_device(&self.module.gpu, "kernel and stream")?;
        buffers
            .iter()
            .try_for_each(|view| stream.check_device(view.engine().gpu(), "stream and buffer"))?;
        let threads: u128 = shape.block.iter().map(|side| u128::from(*side)).product();
        if shape.grid.contains(&0) || !(1..=MAX_BLOCK).contains(&threads) {
            let reason = format!(
                "a grid of {:?} blocks of {:?}: no side may be 0, nor a block over {MAX_BLOCK} threads",
                shape.grid, shape.block
            );
            return Err(error::invalid("launch", reason));
        }
        if arguments.len() > MAX_ARGUMENT_BYTES {
            return Err(error::invalid(
                "launch",
                format!(
                    "{} bytes of arguments are over the limit of {MAX_ARGUMENT_BYTES}",
                    arguments.len()
                ),
            ));
        }
        let _queueing = stream.gpu().queueing();
        // SAFETY: the handles are live, the marks keep the rest, and the caller vouches for the
        // kernel.
        unsafe { stream.gpu().driver().launch(stream.raw(), self.raw, shape, arguments) }?;
        self.module.marks.add(&stream.timeline, 0..1, Use::Shared);
        buffers.iter().for_each(|view| view.mark(stream, Use::Exclusive));
        Ok(())
    }
}
