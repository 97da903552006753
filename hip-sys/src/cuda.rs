//! NVIDIA's CUDA driver.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::LazyLock;

pub use crate::bindings::cuda::*;
use crate::{LoadError, loader};

/// Loads the driver, once for the process.
///
/// # Errors
/// The library is absent.
pub fn load() -> Result<&'static Functions, LoadError> {
    static CUDA: LazyLock<Result<Functions, LoadError>> =
        LazyLock::new(|| loader::open(&["libcuda.so.1"]).map(Functions::resolve));
    CUDA.as_ref().map_err(Clone::clone)
}

impl Functions {
    /// The name of a status, such as `CUDA_ERROR_NO_DEVICE`.
    pub fn error_name(&self, code: u32) -> Option<&'static str> {
        let mut name = ptr::null();
        // SAFETY: any code is accepted, and the output is a live pointer.
        unsafe { self.cuGetErrorName(cudaError_enum(code), &mut name) }.ok()?;
        // SAFETY: on success the name is static C text.
        unsafe { CStr::from_ptr(name) }.to_str().ok()
    }
}
