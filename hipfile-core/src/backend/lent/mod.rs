//! The lent backend: the link reads the page cache itself, and no CPU copies.

/// When a device lends the page cache to its GPU, which then reads cached files with no copy by
/// a CPU. Only large blocking and background reads are lent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lending {
    /// On NVIDIA, while the GPU is idle and there are too few CPUs for staging to fill the link.
    #[default]
    Auto,
    /// Never.
    Off,
    /// On any runtime, with any number of CPUs, and while the GPU is busy too.
    Always,
}
