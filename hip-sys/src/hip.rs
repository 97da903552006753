//! AMD's HIP runtime, from ROCm 6 or later.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt;
use std::ops::Deref;
use std::sync::LazyLock;

pub use crate::bindings::hip::*;
use crate::{LoadError, loader, rocm};

const STEM: &str = "libamdhip64.so";
const NAMES: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6", STEM];

/// The loaded runtime.
#[derive(Debug)]
pub struct Hip {
    functions: Functions,
    version: Version,
}

/// A runtime version, as `hipRuntimeGetVersion` packs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32);

impl Version {
    /// The major, minor and patch numbers.
    pub fn parts(self) -> (i32, i32, i32) {
        (self.0 / 10_000_000, self.0 / 100_000 % 100, self.0 % 100_000)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor, patch) = self.parts();
        write!(f, "{major}.{minor}.{patch}")
    }
}

impl Hip {
    /// Loads the runtime, once for the process. This needs no GPU.
    ///
    /// A copy that the process holds comes first, since a second one would know none of its
    /// pointers. Then comes the library path, and then the folders in which ROCm is installed.
    ///
    /// # Errors
    /// The library is absent, or older than ROCm 6, whose enum values differ.
    pub fn load() -> Result<&'static Self, LoadError> {
        static HIP: LazyLock<Result<Hip, LoadError>> = LazyLock::new(|| {
            let library = match loader::loaded(STEM) {
                Some(library) => library,
                None => loader::load(NAMES, &rocm::installed(STEM))?,
            };
            let functions = Functions::resolve(library);
            let mut version = Version(0);
            // SAFETY: the output is a live integer.
            unsafe { functions.hipRuntimeGetVersion(&mut version.0) }?;
            if version.parts().0 < 6 {
                return Err(LoadError::TooOld { found: version.to_string(), needed: "6.0" });
            }
            Ok(Hip { functions, version })
        });
        HIP.as_ref().map_err(Clone::clone)
    }

    /// The runtime's version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The name of a status, such as `hipErrorNoDevice`.
    pub fn error_name(&self, code: u32) -> Option<&'static str> {
        // SAFETY: any code is accepted.
        let name = unsafe { self.hipGetErrorName(hipError_t(code)) }.ok()?;
        // SAFETY: a name is static C text.
        (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?.to_str().ok()
    }
}

impl Deref for Hip {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

#[test]
fn version_unpacks() {
    assert_eq!(Version(60_342_134).to_string(), "6.3.42134");
}
