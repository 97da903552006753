//! Modules and launches. A module is unloaded only after its launches have ended.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::mem;
use std::sync::Arc;

use super::marks::Marks;
use super::reaper::Resource;
use super::{Gpu, LiveStream, RawFunction, RawModule, Shape, Timeline, image, status};
use crate::base::error::{self, Error, Result};
use crate::base::{Use, process};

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
        let raw = unsafe { gpu.driver().load_module(&image) }.map_err(|cause| {
            if status::is_bad_image(&cause) {
                error::invalid("module image", cause.to_string())
            } else {
                cause
            }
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
        let pending = mem::take(&mut self.marks).into_condition();
        self.gpu.reap_after(Some(module), pending);
    }
}

/// A kernel, which keeps its module loaded.
#[derive(Clone, Debug)]
pub struct Function {
    module: Arc<Module>,
    raw: RawFunction,
}

impl Function {
    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.module.gpu
    }

    /// Queues the kernel on `stream`, whose timeline is `timeline`.
    ///
    /// # Safety
    /// The stream is the module's device's. The arguments are what the kernel expects, and the
    /// memory that it touches stays allocated until it has ended.
    #[inline]
    pub(crate) unsafe fn launch(
        &self,
        stream: LiveStream<'_>,
        timeline: &Arc<Timeline>,
        shape: Shape,
        arguments: &[u8],
    ) -> Result<()> {
        check_launch(shape, arguments).map_err(|reason| error::invalid("launch", reason))?;
        // SAFETY: the mark keeps the module, and the caller vouches for the kernel's memory.
        unsafe { self.module.gpu.driver().launch(stream.raw(), self.raw, shape, arguments) }?;
        self.module.marks.add(timeline, 0..1, Use::Shared);
        Ok(())
    }
}

#[inline]
fn check_launch(shape: Shape, arguments: &[u8]) -> Result<(), String> {
    let Shape { grid, block, .. } = shape;
    let threads: u128 = block.iter().map(|side| u128::from(*side)).product();
    if grid.contains(&0) || !(1..=MAX_BLOCK).contains(&threads) {
        return Err(format!(
            "a grid of {grid:?} blocks of {block:?}: no side may be 0, nor a block over {MAX_BLOCK} threads"
        ));
    }
    match arguments.len() {
        0..=MAX_ARGUMENT_BYTES => Ok(()),
        len => Err(format!("{len} bytes of arguments are over the limit of {MAX_ARGUMENT_BYTES}")),
    }
}
