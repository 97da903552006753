//! Lets a test see a file's reads and writes, and delay, shorten or fail them.

use std::{fmt, io};

use super::File;
use crate::store::Run;

/// How the kernel is asked to move a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// By `pread` or `pwrite`.
    Plain,
    /// By io_uring. What this leaves undone is then read the plain way.
    Uring,
    /// Through a mapping of the file. What this leaves undone is then moved the plain way.
    Mapped,
    /// Into the page cache only, in whole blocks. It is then read the plain way.
    Fill,
}

/// What becomes of a call that does not fail.
#[derive(Clone, Copy, Debug)]
pub enum Admission {
    /// It is made for this many of its first bytes.
    Make(usize),
    /// It is not made, and counts as a success.
    Pretend,
}

/// Stands between a file and the kernel.
pub trait Interceptor: fmt::Debug + Send + Sync {
    /// Whether methods other than [`Method::Plain`] may be used.
    fn takes_short_cuts(&self) -> bool {
        false
    }

    /// Called before each call. An error takes the call's place.
    fn admit(&self, method: Method, run: Run<'_>) -> io::Result<Admission>;

    /// Called after each call, with the bytes that it moved.
    fn note_moved(&self, _method: Method, _bytes: usize) {}
}

impl File {
    pub(crate) fn takes_short_cuts(&self) -> bool {
        self.interceptor.as_ref().is_none_or(|interceptor| interceptor.takes_short_cuts())
    }

    #[inline]
    pub(super) fn admit(&self, method: Method, run: Run<'_>) -> io::Result<Admission> {
        match &self.interceptor {
            Some(interceptor) => interceptor.admit(method, run),
            None => Ok(Admission::Make(run.bytes.size())),
        }
    }

    #[inline]
    pub(super) fn note_moved(&self, method: Method, bytes: usize) {
        if let Some(interceptor) = &self.interceptor {
            interceptor.note_moved(method, bytes);
        }
    }
}
