//! Files: their two descriptors, and the choice between the page cache and the disk itself.
#![allow(unsafe_code)]

mod access;
mod file;
mod mapped;
mod residency;
mod spare;
mod uring;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fmt, io};

pub(crate) use self::access::{Access, Stopped};
pub use self::file::File;
pub(crate) use self::spare::Spare;
pub(crate) use self::uring::read_scattered;

/// Whether transfers use the kernel's page cache.
///
/// The bytes are the same either way. Unaligned edges always use the cache, and so does everything
/// on a file system that refuses `O_DIRECT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CachePolicy {
    /// Cached data is read from the cache. Large cold reads and large writes go around it.
    #[default]
    Auto,
    /// Everything goes through the cache, and stays there.
    Use,
    /// Everything that can go around the cache does.
    Bypass,
}

/// One of many small reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scattered<'a> {
    fd: BorrowedFd<'a>,
    offset: u64,
    address: usize,
    len: usize,
    /// Whether all of it has been read.
    pub(crate) done: bool,
}

/// The system calls that move a file's bytes. Tests put failing ones in their place.
///
/// # Safety of the methods
/// `len` bytes at `address` are mapped, and no Rust reference forbids the access.
#[allow(clippy::missing_safety_doc)]
pub trait Disk: fmt::Debug + Send + Sync {
    /// Whether bytes may also take the short cuts that go around these two calls: io_uring, and
    /// mapped writes.
    fn allows_short_cuts(&self) -> bool {
        false
    }
    /// One `pread`.
    unsafe fn read(
        &self,
        fd: BorrowedFd<'_>,
        address: usize,
        len: usize,
        offset: u64,
    ) -> io::Result<usize>;
    /// One `pwrite`.
    unsafe fn write(
        &self,
        fd: BorrowedFd<'_>,
        address: usize,
        len: usize,
        offset: u64,
    ) -> io::Result<usize>;
}

/// The real system calls. They take addresses, because users may race on pinned buffers, and a
/// slice would promise that they do not.
#[derive(Debug)]
pub struct Kernel;

fn count(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

impl Disk for Kernel {
    fn allows_short_cuts(&self) -> bool {
        true
    }

    unsafe fn read(
        &self,
        fd: BorrowedFd<'_>,
        address: usize,
        len: usize,
        offset: u64,
    ) -> io::Result<usize> {
        // SAFETY: the caller vouches for the memory.
        count(unsafe { libc::pread(fd.as_raw_fd(), address as _, len, offset as i64) })
    }

    unsafe fn write(
        &self,
        fd: BorrowedFd<'_>,
        address: usize,
        len: usize,
        offset: u64,
    ) -> io::Result<usize> {
        // SAFETY: the caller vouches for the memory.
        count(unsafe { libc::pwrite(fd.as_raw_fd(), address as _, len, offset as i64) })
    }
}
