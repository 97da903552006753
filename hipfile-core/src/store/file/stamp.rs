//! Tells whether a file has changed while its pages were read through a mapping.
//!
//! A cut zeroes the rest of its last page, and pages that are pinned. Reading those reports no
//! failure. So such bytes only count if the file is the same before and after.

use super::File;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    len: u64,
    changed_seconds: i64,
    changed_nanoseconds: u64,
}

impl Stamp {
    /// The file's stamp now, unless it ends before `end`.
    pub(crate) fn of(file: &File, end: u64) -> Option<Self> {
        let status = rustix::fs::fstat(file.buffered()).ok()?;
        let stamp = Self {
            len: status.st_size as u64,
            changed_seconds: status.st_ctime,
            changed_nanoseconds: status.st_ctime_nsec,
        };
        (end <= stamp.len).then_some(stamp)
    }
}
