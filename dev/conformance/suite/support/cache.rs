//! Ways to see what the page cache holds, and how a file's bytes were moved.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::Context;
use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use parking_lot::Mutex;

use super::{Fixture, MIB, Outcome, Result, evict, open, pattern, skip_unless};

/// The percentage of a file's pages that are cached.
pub(crate) fn cached_percent(path: &Path) -> Result<usize> {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
    let len = fs::metadata(path)?.len() as usize;
    let mut states = vec![0u8; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the mapping is new and never touched, and there is a state for each of its pages.
    unsafe {
        let mapping = mmap(
            std::ptr::null_mut(),
            len,
            ProtFlags::READ,
            MapFlags::SHARED,
            File::open(path)?,
            0,
        )?;
        assert_eq!(libc::mincore(mapping, len, states.as_mut_ptr()), 0);
        munmap(mapping, len)?;
    }
    Ok(100 * states.iter().filter(|state| *state & 1 != 0).count() / states.len())
}

/// For a case that tells cached reads from cold ones.
pub(crate) fn needs_a_disk(fx: &Fixture) -> Outcome {
    let path = fx.path_with(&pattern(0, MIB))?;
    open(&path, libc::O_DIRECT)?;
    evict(&path)?;
    skip_unless(cached_percent(&path)? == 0, "this file system's cache cannot be emptied")
}

/// The bytes that this process has had disks read for it.
pub(crate) fn bytes_from_disk() -> Result<usize> {
    let counts = fs::read_to_string("/proc/self/io")?;
    let count = counts.lines().find_map(|line| line.strip_prefix("read_bytes: "));
    Ok(count.context("the kernel counts no reads")?.parse()?)
}

/// Lets every call through, and counts the bytes that each method has moved.
#[derive(Debug, Default)]
pub(crate) struct Counted(Mutex<Vec<(Method, usize)>>);

impl Counted {
    pub(crate) fn bytes(&self, method: Method) -> usize {
        self.0.lock().iter().filter(|(used, _)| *used == method).map(|(_, bytes)| bytes).sum()
    }
}

impl Interceptor for Counted {
    fn takes_short_cuts(&self) -> bool {
        true
    }

    fn admit(&self, _: Method, run: Run<'_>) -> io::Result<Admission> {
        Ok(Admission::Make(run.bytes.size()))
    }

    fn note_moved(&self, method: Method, bytes: usize) {
        self.0.lock().push((method, bytes));
    }
}
