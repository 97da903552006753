//! A file that takes each request's bytes in the order of their offsets, one plain write at a time,
//! as object stores and their mounts demand.
//!
//! A worker whose run is not the next waits only while another has brought the next, which cannot
//! deadlock. If none has, that run may be queued behind this very worker. So the early run is set
//! aside in a scratch file, and whoever writes the bytes before it writes it too.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags, fallocate, memfd_create};

use super::file::File;
use super::{CachePolicy, Demand, Run, Session, Stopped, Store, StoreId, move_all};
use crate::base::error::{self, Error, Result};
use crate::base::region::Region;
use crate::base::{Direction, HostBytes};

/// How much of a run that was set aside is brought back at a time.
const STEP_BYTES: usize = 2 << 20;

/// A file that is written in order. It shows no backend its descriptor.
#[derive(Debug)]
pub struct InOrder(pub Arc<File>);

impl Store for InOrder {
    fn name(&self) -> Option<&Arc<Path>> {
        self.0.name()
    }

    fn id(&self) -> StoreId {
        self.0.id()
    }

    fn is_in_order(&self) -> bool {
        true
    }

    fn note_failed_write(&self, cause: &Error) {
        self.0.note_failed_write(cause);
    }

    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()> {
        self.0.check(direction, offset, reach)
    }

    fn current_len(&self) -> Result<u64> {
        self.0.current_len()
    }

    fn alignment(&self) -> usize {
        self.0.alignment()
    }

    fn open_session(self: Arc<Self>, demand: Demand) -> Box<dyn Session> {
        session(plain_session(&self.0), &demand)
    }
}

/// A session that neither allocates ahead, nor maps the file, nor goes around the cache.
fn plain_session(file: &Arc<File>) -> Box<dyn Session> {
    Arc::clone(file).open_session(Demand::new(CachePolicy::Use))
}

/// A nameless file that keeps early runs at their own offsets.
#[derive(Debug)]
struct Scratch {
    file: Arc<File>,
    session: Box<dyn Session>,
}

impl Scratch {
    fn new() -> Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let fd = rustix::fs::open(std::env::temp_dir(), flags, Mode::from(0o600))
            .or_else(|_| memfd_create("hipfile", MemfdFlags::CLOEXEC))
            .map_err(|errno| error::os("making a scratch file", errno))?;
        let file = Arc::new(File::from_fd(fd)?);
        Ok(Self { session: plain_session(&file), file })
    }

    /// Writes `len` bytes from `start` on to `target`, and gives their room back.
    fn pass_on(&self, start: u64, len: usize, target: &dyn Session) -> Result<()> {
        let memory = Region::new(len.min(STEP_BYTES))?;
        for done in (0..len).step_by(STEP_BYTES) {
            let bytes = memory.shared_bytes().slice(0..STEP_BYTES.min(len - done));
            let run = |direction| Run {
                offset: start + done as u64,
                bytes: HostBytes::new(direction, bytes),
            };
            move_all(&*self.session, run(Direction::Read))?;
            move_all(target, run(Direction::Write))?;
        }
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(self.file.buffered(), hole, start, len as u64);
        Ok(())
    }
}

#[derive(Debug, Default)]
struct State {
    /// Where the next write must start.
    next: u64,
    /// The bytes of the request that no worker has brought yet.
    bytes_to_come: u64,
    /// The offsets and lengths of the runs in `scratch`.
    early: BTreeMap<u64, usize>,
    scratch: Option<Scratch>,
    /// Why no more is written.
    failure: Option<Error>,
}

#[derive(Debug)]
struct InOrderSession {
    target: Box<dyn Session>,
    /// It is held while bytes move.
    state: Mutex<State>,
    /// The offsets of the runs that workers have brought, and wait to write.
    brought: Mutex<BTreeSet<u64>>,
    advanced: Condvar,
}

/// A session that gives `target` the runs of one request in order, one at a time.
pub fn session(target: Box<dyn Session>, demand: &Demand) -> Box<dyn Session> {
    let state = State { next: demand.hull.start, bytes_to_come: demand.bytes, ..State::default() };
    Box::new(InOrderSession {
        target,
        state: Mutex::new(state),
        brought: Mutex::default(),
        advanced: Condvar::new(),
    })
}

impl InOrderSession {
    fn take(&self, state: &mut State, run: Run<'_>) -> Result<()> {
        state.bytes_to_come = state.bytes_to_come.saturating_sub(run.bytes.size() as u64);
        if run.offset == state.next {
            move_all(&*self.target, run)?;
            state.next = run.range().end;
        } else {
            let scratch = state.scratch.take().map_or_else(Scratch::new, Ok)?;
            move_all(&*state.scratch.insert(scratch).session, run)?;
            state.early.insert(run.offset, run.bytes.size());
        }
        // Once every run has come, what is missing between them is a gap in the request.
        while let Some(scratch) = &state.scratch
            && let Some(first) = state.early.first_entry()
            && (*first.key() == state.next || state.bytes_to_come == 0)
        {
            let (offset, len) = first.remove_entry();
            scratch.pass_on(offset, len, &*self.target)?;
            state.next = offset + len as u64;
        }
        Ok(())
    }
}

impl Session for InOrderSession {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        self.brought.lock().insert(run.offset);
        let mut state = self.state.lock();
        self.advanced.wait_while(&mut state, |state| {
            state.next != run.offset && self.brought.lock().contains(&state.next)
        });
        self.brought.lock().remove(&run.offset);
        // Those that this wakes look again once the state is unlocked, even by a panic.
        self.advanced.notify_all();
        if state.failure.is_none() {
            state.failure = self.take(&mut state, run).err();
        }
        match &state.failure {
            None => Ok(run.bytes.size()),
            Some(cause) => Err(Stopped { done: 0, cause: cause.clone() }),
        }
    }
}
