//! NVIDIA's cuFile, the library of GPUDirect Storage.

use std::sync::LazyLock;

pub use crate::bindings::cufile::*;
use crate::{LoadError, loader};

/// Loads the library, once for the process. Opening its driver is a separate, slow call.
///
/// # Errors
/// The library is absent.
pub fn load() -> Result<&'static Functions, LoadError> {
    static CUFILE: LazyLock<Result<Functions, LoadError>> =
        LazyLock::new(|| loader::open(&["libcufile.so.0"]).map(Functions::resolve));
    CUFILE.as_ref().map_err(Clone::clone)
}
