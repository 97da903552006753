//! The names of the backends.

use std::fmt;
use std::ops::{Index, IndexMut};

/// A way for bytes to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Between the disk and device memory, with no stop in host memory: AMD's AIS, or cuFile.
    Direct,
    /// Between a file and a pinned buffer, with no device involved.
    InPlace,
    /// Through our own pinned memory, with the disk and the link working at once.
    Staged,
    /// From the page cache to device memory, by the link alone. No CPU copies.
    Lent,
}

impl Backend {
    /// The most preferred is first.
    pub(crate) const ALL: [Self; 4] = [Self::Direct, Self::InPlace, Self::Lent, Self::Staged];
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::InPlace => "in place",
            Self::Staged => "staged",
            Self::Lent => "lent",
        })
    }
}

/// One value for each backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ByBackend<T>(pub(crate) [T; Backend::ALL.len()]);

impl<T> Index<Backend> for ByBackend<T> {
    type Output = T;

    #[inline]
    fn index(&self, backend: Backend) -> &T {
        &self.0[backend as usize]
    }
}

impl<T> IndexMut<Backend> for ByBackend<T> {
    #[inline]
    fn index_mut(&mut self, backend: Backend) -> &mut T {
        &mut self.0[backend as usize]
    }
}
