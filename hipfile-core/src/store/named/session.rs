//! Opens a named file when a worker needs it, and closes it when none does.
//!
//! The file is open only while a worker is inside this session or the session has a [`Permit`].
//! That bounds the descriptors, however many files are half done.

use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::NamedFile;
use super::checksum::{Checksum, Summed};
use super::original::Original;
use super::permit::Permit;
use crate::base::Direction;
use crate::base::error::{Error, Result};
use crate::store::draft::{Draft, OpenPolicy};
use crate::store::file::File;
use crate::store::{Demand, Run, Session, Stopped, Store};

/// The file while it is open. Its own session moves the bytes.
#[derive(Debug)]
struct Opened {
    file: Arc<File>,
    session: Box<dyn Session>,
    /// The one that a checked read has found on the file.
    checksum: Option<Checksum>,
}

/// Holds a file open between its pieces.
#[derive(Debug)]
struct Kept {
    _opened: Arc<Opened>,
    _permit: Permit,
}

/// The file that is opened in the path's name.
#[derive(Debug)]
enum Backing {
    Original(Original),
    /// There is none before the first run, or after the last.
    Draft(Option<Box<Draft>>),
}

impl Backing {
    fn open(&mut self, path: &Path, open_policy: OpenPolicy) -> Result<Arc<File>> {
        match self {
            Self::Original(original) => original.open(path).map(Arc::new),
            Self::Draft(Some(draft)) => draft.reopen(),
            Self::Draft(none) => {
                let (draft, file) = Draft::create_in_batch(path, open_policy)?;
                *none = Some(Box::new(draft));
                Ok(file)
            }
        }
    }
}

#[derive(Debug)]
struct State {
    opened: Weak<Opened>,
    kept: Option<Kept>,
    backing: Backing,
    /// The bytes of the request that no run has moved yet.
    bytes_left: u64,
    /// The runs so far, if they are summed.
    summed: Vec<Summed>,
    /// Why no more runs are tried.
    failure: Option<Error>,
}

impl State {
    /// Fails the rest of the file's runs, and returns the cause.
    fn give_up(&mut self, cause: &Error) -> Error {
        self.kept = None;
        if let Backing::Draft(draft) = &mut self.backing {
            *draft = None;
        }
        // The request adds the path that its user gave, which a draft's name would only obscure.
        self.failure.get_or_insert_with(|| cause.root_cause().clone()).clone()
    }
}

/// One request's use of one named file.
#[derive(Debug)]
pub(super) struct NamedSession {
    named: Arc<NamedFile>,
    demand: Demand,
    /// It is held while the file is opened, checked or renamed, but never while a run moves.
    state: Mutex<State>,
}

impl NamedSession {
    pub(super) fn new(named: Arc<NamedFile>, demand: Demand) -> Self {
        let backing = match named.direction {
            Direction::Read => Backing::Original(Original::default()),
            Direction::Write => Backing::Draft(None),
        };
        let state = State {
            opened: Weak::new(),
            kept: None,
            backing,
            bytes_left: demand.bytes,
            summed: Vec::new(),
            failure: None,
        };
        Self { named, demand, state: Mutex::new(state) }
    }

    /// The file, which stays open for as long as the caller keeps the result. The caller is about
    /// to move `bytes` of it.
    fn open(&self, bytes: usize) -> Result<Arc<Opened>> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.failure {
            return Err(cause.clone());
        }
        if let Some(opened) = state.opened.upgrade() {
            return Ok(opened);
        }
        let permit = Permit::take();
        let stays_open = permit.is_some() || bytes as u64 == state.bytes_left;
        let open_policy = if stays_open { OpenPolicy::StaysOpen } else { OpenPolicy::MayClose };
        let file = state.backing.open(&self.named.path, open_policy);
        let file = file.map_err(|cause| state.give_up(&cause))?;
        let checksum = self.find_checksum(&file).map_err(|cause| state.give_up(&cause))?;
        let session = Arc::clone(&file).open_session(self.demand.clone());
        let opened = Arc::new(Opened { file, session, checksum });
        state.opened = Arc::downgrade(&opened);
        state.kept = permit.map(|_permit| Kept { _opened: Arc::clone(&opened), _permit });
        Ok(opened)
    }

    /// The checksum that a read must match. A file of another length fails at once.
    fn find_checksum(&self, file: &File) -> Result<Option<Checksum>> {
        if self.named.checks.is_none() || self.named.direction == Direction::Write {
            return Ok(None);
        }
        match Checksum::of(file)? {
            Some(checksum) if !checksum.fits(file)? => Err(self.mismatch(checksum)),
            found => Ok(found),
        }
    }

    fn mismatch(&self, checksum: Checksum) -> Error {
        self.named.checks.iter().for_each(|checks| checks.note_failure());
        checksum.mismatch(&self.named.path)
    }

    /// Counts a run that has moved whole. After the last, the file is let go.
    fn count(&self, opened: &Opened, run: Run<'_>) -> Result<()> {
        let is_summed = match self.named.direction {
            Direction::Read => opened.checksum.is_some(),
            Direction::Write => self.named.checks.is_some(),
        };
        let len = run.bytes.size() as u64;
        let summed = is_summed.then(|| Summed { offset: run.offset, len, crc: run.bytes.crc() });
        let mut state = self.state.lock();
        state.summed.extend(summed);
        state.bytes_left -= len;
        if state.bytes_left > 0 {
            return Ok(());
        }
        state.kept = None;
        self.finish(opened, &mut state).map_err(|cause| state.give_up(&cause))
    }

    /// Publishes a draft, or checks what has been read.
    fn finish(&self, opened: &Opened, state: &mut State) -> Result<()> {
        let Opened { file, checksum, .. } = opened;
        if let Backing::Draft(draft) = &mut state.backing {
            let draft = draft.take().ok_or_else(|| Error::Internal("the draft is gone".into()))?;
            if self.named.checks.is_some() {
                Checksum::attach(file.original(), &mut state.summed)?;
            }
            return draft.publish(file);
        }
        let (Some(checksum), Some(checks)) = (checksum, &self.named.checks) else { return Ok(()) };
        if !checksum.matches(file, &mut state.summed)? {
            return Err(self.mismatch(*checksum));
        }
        checks.note_match(self.demand.bytes);
        Ok(())
    }
}

impl Session for NamedSession {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let nothing_done = |cause| Stopped { done: 0, cause };
        let opened = self.open(run.bytes.size()).map_err(nothing_done)?;
        match opened.session.transfer(run) {
            Ok(done) if done < run.bytes.size() => {
                Err(Stopped { done, cause: Error::UnexpectedEof })
            }
            Ok(done) => self.count(&opened, run).map(|()| done).map_err(nothing_done),
            Err(Stopped { cause, .. }) if self.named.direction == Direction::Write => {
                Err(nothing_done(self.state.lock().give_up(&cause)))
            }
            Err(stopped) => Err(stopped),
        }
    }

    fn transfer_each(
        &self,
        runs: &[Run<'_>],
        ended: &mut dyn FnMut(usize, Result<usize, Stopped>),
    ) {
        // One open serves all the runs, even with no permit. If it fails, each run is told why.
        let _opened = self.open(runs.iter().map(|run| run.bytes.size()).sum());
        for (index, run) in runs.iter().enumerate() {
            ended(index, self.transfer(*run));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::ErrorKind;

    use super::*;
    use crate::base::HostBytes;
    use crate::base::region::Region;
    use crate::store::CachePolicy;
    use crate::store::named::permit::MAX_KEPT_OPEN;

    /// A session for a file of two bytes, each of which is a run.
    fn session(path: &Path, direction: Direction) -> NamedSession {
        let mut demand = Demand::new(CachePolicy::Auto);
        demand.include(0..2, 2);
        NamedSession::new(Arc::new(NamedFile::new(path, direction, None)), demand)
    }

    /// Writes `b'w'` at `offset`, or reads the byte there.
    fn move_byte(session: &NamedSession, offset: u64) -> Result<u8> {
        let mut memory = Region::new(1)?;
        memory.bytes_mut()[0] = b'w';
        let bytes = HostBytes::new(session.named.direction, memory.shared_bytes().slice(0..1));
        session.transfer(Run { offset, bytes }).map_err(|stopped| stopped.cause)?;
        Ok(memory.bytes_mut()[0])
    }

    fn is_open(session: &NamedSession) -> bool {
        session.state.lock().opened.strong_count() > 0
    }

    /// The tests take turns, since they share the process's permits.
    static PERMITS: Mutex<()> = Mutex::new(());

    #[test]
    fn a_half_written_file_is_absent_and_its_draft_goes_with_the_session() {
        let _turn = PERMITS.lock();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let files = || fs::read_dir(folder.path()).unwrap().count();
        let write = session(&path, Direction::Write);
        move_byte(&write, 0).unwrap();
        assert!(!path.exists());
        assert_eq!(files(), 1);
        drop(write);
        assert_eq!(files(), 0);
    }

    #[test]
    fn past_the_permits_a_draft_is_closed_between_runs_and_still_ends_whole() {
        let _turn = PERMITS.lock();
        let folder = tempfile::tempdir().unwrap();
        let paths: Vec<_> =
            (0..2 * MAX_KEPT_OPEN).map(|file| folder.path().join(file.to_string())).collect();
        let writes: Vec<_> = paths.iter().map(|path| session(path, Direction::Write)).collect();
        writes.iter().for_each(|write| _ = move_byte(write, 1).unwrap());
        assert_eq!(writes.iter().filter(|write| is_open(write)).count(), MAX_KEPT_OPEN);
        writes.iter().for_each(|write| _ = move_byte(write, 0).unwrap());
        assert!(!writes.iter().any(is_open));
        assert!(paths.iter().all(|path| fs::read(path).unwrap() == b"ww"));
    }

    #[test]
    fn a_read_never_joins_a_file_and_its_replacement() {
        let _turn = PERMITS.lock();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "ab").unwrap();
        let reads: Vec<_> = (0..=MAX_KEPT_OPEN).map(|_| session(&path, Direction::Read)).collect();
        reads.iter().for_each(|read| assert_eq!(move_byte(read, 0).unwrap(), b'a'));

        let replacement = folder.path().join("replacement");
        fs::write(&replacement, "AB").unwrap();
        fs::rename(&replacement, &path).unwrap();
        let (closed, kept) = reads.split_last().unwrap();
        kept.iter().for_each(|read| assert_eq!(move_byte(read, 1).unwrap(), b'b'));
        assert_eq!(move_byte(closed, 1).unwrap_err().kind(), ErrorKind::StaleNetworkFileHandle);
    }
}
