//! The names of the runtimes.

use std::fmt;

/// What drives a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// AMD's HIP runtime, from ROCm 6 or later.
    Hip,
    /// NVIDIA's CUDA driver.
    Cuda,
    /// Ordinary memory and threads that stand in for a GPU.
    Host,
}

impl Runtime {
    pub(crate) const ALL: [Self; 3] = [Self::Hip, Self::Cuda, Self::Host];
}

/// The name that `HIPFILE_RUNTIME` takes: `hip`, `cuda` or `host`.
impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hip => "hip",
            Self::Cuda => "cuda",
            Self::Host => "host",
        })
    }
}
