//! Finds a vendor's shared library and its symbols. A library is never unloaded: it owns threads.
#![allow(unsafe_code)]

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// Why a vendor's library cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The dynamic loader refused each name.
    #[error("cannot load {} ({reason})", names.join(" or "))]
    NotFound {
        /// The names tried.
        names: &'static [&'static str],
        /// The loader's most telling message.
        reason: String,
    },
    /// The library is older than the oldest that we support.
    #[error("found version {found}, and need {needed} or later")]
    TooOld {
        /// The library's version.
        found: String,
        /// The oldest version supported.
        needed: &'static str,
    },
    /// The library loaded, and its first call failed.
    #[error(transparent)]
    Call(#[from] Failure),
}

/// A call that did not return success.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with code {code}")]
pub struct Failure {
    /// The C function.
    pub call: &'static str,
    /// Its status, or [`Failure::MISSING`].
    pub code: u32,
}

impl Failure {
    /// The code for a function that the library lacks: "not supported" in both HIP and CUDA.
    pub const MISSING: u32 = 801;
}

/// Opens the first of `names` that the process already holds, or else the first that loads.
///
/// A second copy of a runtime would know none of the first one's pointers.
pub(crate) fn open(names: &'static [&'static str]) -> Result<&'static Library, LoadError> {
    let mut reason = String::new();
    for flags in [libc::RTLD_NOLOAD, 0] {
        for name in names {
            // SAFETY: these are the vendors' runtimes, whose initialisers have no preconditions.
            match unsafe { Library::open(Some(*name), flags | RTLD_NOW | RTLD_LOCAL) } {
                Ok(library) => return Ok(Box::leak(Box::new(library))),
                Err(error) if flags == 0 => {
                    let message = std::error::Error::source(&error)
                        .map_or_else(|| error.to_string(), ToString::to_string);
                    // A library that is there and broken says more than one that is absent.
                    let absent = message.starts_with(&format!("{name}: cannot open"));
                    if !absent {
                        reason = message;
                    }
                }
                Err(_) => {}
            }
        }
    }
    if reason.is_empty() {
        reason = "not on the library path".into();
    }
    Err(LoadError::NotFound { names, reason })
}

/// Looks up a function.
///
/// # Safety
/// `F` must be the function's pointer type.
pub(crate) unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
}
