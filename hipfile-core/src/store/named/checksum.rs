//! The checksum of a file by path. It is an extended attribute, so the file has only its user's bytes.
//!
//! Those bytes all pass through a worker, which sums each run while it is in the CPU's cache.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;

use crate::base::crc;
use crate::base::error::{self, Error, Result};
use crate::store::file::File;
use crate::store::{Store, draft};

const ATTRIBUTE: &str = "user.hipfile.crc32c";

/// What a read has left out of a file is read in steps of this size.
const STEP: u64 = 1 << 20;

/// Bytes of a file, by their place and their CRC.
#[derive(Clone, Copy, Debug)]
pub(super) struct Summed {
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) crc: u32,
}

/// What a file's attribute says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Checksum {
    len: u64,
    crc: u32,
}

impl Checksum {
    /// Of a file of `len` bytes, from its runs. `crc_of` gives the CRC of any bytes that they leave out.
    fn join(
        runs: &mut [Summed],
        len: u64,
        mut crc_of: impl FnMut(u64, u64) -> Result<u32>,
    ) -> Result<Self> {
        runs.sort_unstable_by_key(|run| run.offset);
        let end = Summed { offset: len, len: 0, crc: 0 };
        let mut whole = Self { len: 0, crc: 0 };
        for run in runs.iter().chain([&end]) {
            if run.offset > whole.len {
                let gap = run.offset - whole.len;
                whole.append(gap, crc_of(whole.len, gap)?);
            }
            // A read may take the same bytes twice.
            if run.offset == whole.len {
                whole.append(run.len, run.crc);
            }
        }
        Ok(whole)
    }

    fn append(&mut self, len: u64, crc: u32) {
        *self = Self { len: self.len + len, crc: crc::shifted(self.crc, len) ^ crc };
    }

    /// Gives a draft the checksum of its runs. Where it cannot have one, it is synced instead, so that
    /// no power cut can leave it incomplete.
    pub(super) fn attach(fd: BorrowedFd<'_>, runs: &mut [Summed]) -> Result<()> {
        let len = runs.iter().map(|run| run.offset + run.len).max().unwrap_or(0);
        let Self { len, crc } = Self::join(runs, len, |_, gap| Ok(crc::of_zeros(gap)))?;
        let value = format!("1:{len}:{crc:08x}");
        fsetxattr(fd, ATTRIBUTE, value.as_bytes(), XattrFlags::empty()).or_else(|_| draft::sync(fd))
    }

    /// The one that a file has, if any.
    pub(super) fn of(file: &File) -> Result<Option<Self>> {
        let mut value = [0; 64];
        let parsed = match fgetxattr(file.original(), ATTRIBUTE, &mut value) {
            Ok(len) => Self::parse(&value[..len]),
            Err(Errno::NODATA | Errno::OPNOTSUPP | Errno::NOSYS) => return Ok(None),
            Err(Errno::RANGE) => None,
            Err(errno) => return Err(error::os("fgetxattr", errno)),
        };
        let damaged = || error::corrupt("checksum", format!("the file's {ATTRIBUTE} is damaged"));
        parsed.map(Some).ok_or_else(damaged)
    }

    fn parse(value: &[u8]) -> Option<Self> {
        let (len, crc) = str::from_utf8(value).ok()?.strip_prefix("1:")?.split_once(':')?;
        Some(Self { len: len.parse().ok()?, crc: u32::from_str_radix(crc, 16).ok()? })
    }

    /// Whether `file` has the length that it was written with.
    pub(super) fn fits(self, file: &File) -> Result<bool> {
        Ok(file.current_len()? == self.len)
    }

    /// Whether it is the checksum of `file`, of which these runs have been read.
    pub(super) fn matches(self, file: &File, runs: &mut [Summed]) -> Result<bool> {
        let read_gap = |offset: u64, len: u64| {
            let mut gap = Self { len: 0, crc: 0 };
            let mut buffer = vec![0; len.min(STEP) as usize];
            while gap.len < len {
                let bytes = &mut buffer[..(len - gap.len).min(STEP) as usize];
                if file.read_plain(bytes.into(), offset + gap.len)? < bytes.len() {
                    return Err(Error::FileShrank);
                }
                gap.append(bytes.len() as u64, crc::of(bytes));
            }
            Ok(gap.crc)
        };
        Ok(Self::join(runs, self.len, read_gap)? == self)
    }

    /// The error for a file that does not have it.
    pub(super) fn mismatch(self, path: &Arc<Path>) -> Error {
        Error::Checksum { path: Arc::clone(path), tensor: None, block: 0, offset: 0, len: self.len }
    }
}
