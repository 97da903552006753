//! Many small reads that the disk must serve. They may be of different files. Keeping many in
//! flight is then much faster than one `pread` after another, whereas cached ones are slower so.

use std::ptr;

use super::FileSession;
use super::interceptor::{Admission, Method};
use super::uring::{self, Read};
use crate::base::HostBytes;
use crate::store::{CachePolicy, Run, Session};

/// With fewer runs than this, a piece is large reads, which need no deep queue.
pub(super) const MANY_RUNS: usize = 8;

/// How many runs are looked up in the page cache, as a sample of all of them.
const SAMPLES: usize = 4;

/// Reads the runs all at once, if they are many cold reads of files. `session_of` gives the session
/// of the run with an index. Returns whether each run is now done, or `None` if none was tried.
pub(crate) fn read_cold_runs<'a>(
    runs: &[Run<'a>],
    session_of: impl Fn(usize) -> &'a dyn Session,
) -> Option<Vec<bool>> {
    if runs.len() < MANY_RUNS || matches!(runs[0].bytes, HostBytes::Source(_)) {
        return None;
    }
    let file_of =
        |index| session_of(index).as_file().filter(|session| session.file.takes_short_cuts());
    let is_cold = |index: &usize| {
        file_of(*index).is_some_and(|session| {
            session.demand.policy == CachePolicy::Bypass || !session.is_cached(runs[*index].range())
        })
    };
    let cold_samples =
        (0..SAMPLES).map(|sample| sample * runs.len() / SAMPLES).filter(is_cold).count();
    if cold_samples == 0 {
        return None;
    }
    if let Some(session) = file_of(0).filter(|session| session.fills())
        && (1..runs.len()).all(|index| file_of(index).is_some_and(|other| ptr::eq(other, session)))
    {
        session.fill(runs.iter().map(Run::range));
        return None;
    }
    let warmth = if cold_samples == SAMPLES { Warmth::AllCold } else { Warmth::Mixed };
    read_deep(runs, file_of, warmth)
}

/// The same for runs of one file that are known to be cold in part.
pub(super) fn read_all_at_once<'a>(
    runs: &[Run<'a>],
    session: &'a FileSession,
) -> Option<Vec<bool>> {
    (runs.len() >= MANY_RUNS).then(|| read_deep(runs, |_| Some(session), Warmth::Mixed))?
}

fn read_deep<'a>(
    runs: &[Run<'a>],
    file_of: impl Fn(usize) -> Option<&'a FileSession>,
    warmth: Warmth,
) -> Option<Vec<bool>> {
    let gathers = |index| file_of(index).is_some_and(|session| session.is_kept_out(runs[index]));
    if (0..runs.len()).any(gathers) {
        return None;
    }
    let describe = |(index, run): (usize, &Run<'a>)| file_of(index)?.describe(*run, warmth);
    let reads: Vec<_> = runs.iter().enumerate().map(describe).collect::<Option<_>>()?;
    let is_done = |(index, count): (usize, usize)| {
        if let Some(session) = file_of(index) {
            session.file.note_moved(Method::Uring, count);
        }
        count == runs[index].bytes.size()
    };
    Some(uring::read_all(&reads).into_iter().enumerate().map(is_done).collect())
}

/// What the samples say of a piece's runs.
#[derive(Clone, Copy, PartialEq)]
enum Warmth {
    AllCold,
    Mixed,
}

impl FileSession {
    /// One run as io_uring takes it, with the descriptor that suits it.
    fn describe<'a>(&'a self, run: Run<'a>, warmth: Warmth) -> Option<Read<'a>> {
        let HostBytes::Destination(bytes) = run.bytes else { return None };
        let avoids_cache = match self.demand.policy {
            CachePolicy::Auto => warmth == Warmth::AllCold && self.is_large(),
            CachePolicy::NoReuse => warmth == Warmth::AllCold,
            CachePolicy::Bypass => true,
            CachePolicy::Use => false,
        };
        let direct = (avoids_cache && self.is_aligned(run)).then(|| self.file.direct()).flatten();
        if direct.is_none() {
            self.keep_cached(run.range());
        }
        let len = match self.file.admit(Method::Uring, run) {
            Ok(Admission::Make(len)) => len,
            Ok(Admission::Pretend) | Err(_) => 0,
        };
        let fd = direct.unwrap_or(self.file.buffered());
        Some(Read { fd, offset: run.offset, bytes: bytes.slice(0..len) })
    }
}
