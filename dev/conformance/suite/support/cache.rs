//! Ways to see what the page cache holds, and how a file's bytes were moved.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use parking_lot::Mutex;

use super::{Fixture, MIB, Outcome, Result, evict, open, pattern, skip_unless};

/// The percentage of a file's pages that are cached.
pub(crate) fn cached_percent(path: &Path) -> Result<usize> {
    let pages = (fs::metadata(path)?.len() as usize).div_ceil(rustix::param::page_size());
    Ok(100 * hipfile_conformance::cached_pages(&File::open(path)?) / pages)
}

/// For a case that tells cached reads from cold ones.
pub(crate) fn needs_a_disk(fx: &Fixture) -> Outcome {
    let path = fx.path_with(&pattern(0, MIB))?;
    open(&path, libc::O_DIRECT)?;
    evict(&path)?;
    skip_unless(cached_percent(&path)? == 0, "this file system's cache cannot be emptied")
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
