//! Copies many small cached rows out of a mapping of their file, hundreds to a system call.
//!
//! We never touch the mapping ourselves. The kernel copies from it, so a file that has been cut short
//! gives an error and not SIGBUS, and `pread` then takes over. That is ten times as fast as a `pread`
//! for each row.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use rustix::mm::{Advice, ProtFlags};

use super::interceptor::Method;
use super::{File, Stamp};
use crate::base::mapping::Mapping;
use crate::base::usage;
use crate::store::{Run, Store};

/// This many rows are prefetched and then copied. Their starts fit in a CPU's nearest caches.
const ROWS_IN_A_CALL: usize = 256;

/// How much of a row is prefetched. The CPU's own prefetcher has found the rest by then.
const PREFETCHED: usize = 512;

/// A mapping of a whole file. The file keeps it, since its page tables are what makes a row cheap.
#[derive(Debug)]
pub(super) struct RowMap(Arc<Mapping>);

impl RowMap {
    /// The file's mapping, which is made anew if it lacks `range`.
    pub(super) fn of(file: &File, range: Range<u64>) -> Option<Self> {
        let mut kept = file.row_mapping.lock();
        if kept.as_ref().is_none_or(|mapping| mapping.address_of(range.clone()).is_none()) {
            let whole = 0..file.current_len().ok()?.max(range.end);
            let mapping = Mapping::new(file.buffered(), whole.clone(), ProtFlags::READ).ok()?;
            // A fault on a row that turns out to be cold then reads only its page.
            mapping.advise(whole, Advice::Random);
            *kept = Some(Arc::new(mapping));
        }
        kept.clone().map(Self)
    }

    pub(super) fn mapping(&self) -> &Arc<Mapping> {
        &self.0
    }

    /// Copies runs whose destinations follow each other, and returns how many of the first it has.
    /// It stops once a row has been cold, since each such row is a wait for the disk.
    pub(super) fn copy_while_cached(&self, file: &File, runs: &[Run<'_>]) -> usize {
        let end = runs.iter().map(|run| run.range().end).max().unwrap_or(0);
        let Some(stamp) = Stamp::of(file, end) else { return 0 };
        let fetched = (runs.len() > ROWS_IN_A_CALL).then(usage::bytes_fetched);
        let mut copied = 0;
        for chunk in runs.chunks(ROWS_IN_A_CALL) {
            let has_met_cold = copied > 0 && fetched != Some(usage::bytes_fetched());
            let Some(bytes) = (!has_met_cold).then(|| self.copy(chunk)).flatten() else { break };
            file.note_moved(Method::Mapped, bytes);
            copied += chunk.len();
        }
        if Stamp::of(file, end) == Some(stamp) { copied } else { 0 }
    }

    /// Copies all of the runs and returns their bytes, or else fails.
    fn copy(&self, runs: &[Run<'_>]) -> Option<usize> {
        let vector = |base: usize, len| libc::iovec { iov_base: base as *mut c_void, iov_len: len };
        let start = runs.first()?.bytes.address().0;
        let mut len = 0;
        let mut rows = Vec::with_capacity(runs.len());
        for run in runs {
            assert_eq!(run.bytes.address().0, start + len, "the rows' destinations have a gap");
            let address = self.0.address_of(run.range())?;
            prefetch(address..address + run.bytes.size().min(PREFETCHED));
            rows.push(vector(address, run.bytes.size()));
            len += run.bytes.size();
        }
        // The kernel pins the pages of the "remote" side and plainly copies the "local" one. So the
        // rows are local, and the one destination is remote.
        let thread = rustix::thread::gettid().as_raw_pid();
        // SAFETY: the rows lie in our mapping, and the destination is those of the runs, which are
        // reads. Only the kernel accesses either.
        let copied = unsafe {
            libc::process_vm_writev(
                thread,
                rows.as_ptr(),
                rows.len() as _,
                &vector(start, len),
                1,
                0,
            )
        };
        (usize::try_from(copied) == Ok(len)).then_some(len)
    }
}

/// Starts bringing bytes into the CPU's cache, which halves the time of a random row.
#[inline]
fn prefetch(addresses: Range<usize>) {
    const CACHE_LINE: usize = 64;
    for _line in (addresses.start / CACHE_LINE * CACHE_LINE..addresses.end).step_by(CACHE_LINE) {
        // SAFETY: a prefetch never faults, whatever its address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch(_line as *const i8, _MM_HINT_T1);
        }
    }
}
