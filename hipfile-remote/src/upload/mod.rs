//! An object while it is written. It is sent in parts as they fill, and appears whole when it is
//! committed, or never.

mod multipart;
mod part;
mod window;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, mem};

use bytes::Bytes;
use hipfile_core::base::error::{self, Error, Result};
use hipfile_core::base::region::Region;
use hipfile_core::base::{Direction, Readable, url};
use hipfile_core::store::{Demand, Run, Session, Stopped, Store, StoreId, check_reach, in_order};
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};
use parking_lot::Mutex;

use self::multipart::{Multipart, Stop};
pub(crate) use self::part::SharedSpares;
use self::part::{LARGEST_OBJECT, Spares, part_size};
pub(crate) use self::window::upload_budget;
use crate::client::Client;
use crate::location::{Key, Location};
use crate::object::ALIGNMENT;
use crate::origin::Origin;

/// A part that has not been sent.
struct OpenPart {
    index: usize,
    /// Each worker that is copying into it has a reference.
    memory: Arc<Region>,
    /// How many bytes have been copied into it.
    filled: usize,
}

#[derive(Default)]
struct State {
    /// The bytes that have been written, or that the running request is writing.
    len: u64,
    /// The length that the user has given, or else where the first request ends.
    expected_len: u64,
    /// By the offsets at which they start.
    open: BTreeMap<u64, OpenPart>,
    /// How many parts have been opened, and where the last of them ends.
    part_count: usize,
    parts_end: u64,
    spares: Spares,
    /// It starts once a second part is needed.
    multipart: Option<Multipart>,
}

impl State {
    /// The memory of the part that has the byte at `offset`, and where that part starts.
    fn part_at(&mut self, offset: u64) -> Result<(Arc<Region>, u64)> {
        while self.parts_end <= offset {
            let size = part_size(self.expected_len, self.part_count as u64);
            let memory = Arc::new(self.spares.take(size)?);
            self.open
                .insert(self.parts_end, OpenPart { index: self.part_count, memory, filled: 0 });
            self.part_count += 1;
            self.parts_end += size as u64;
        }
        let (start, part) = self.open.range(..=offset).next_back().ok_or_else(lost_bytes)?;
        let is_inside = offset - start < part.memory.size() as u64;
        is_inside.then(|| (Arc::clone(&part.memory), *start)).ok_or_else(lost_bytes)
    }

    /// The bytes of a part that no worker is copying into.
    fn seal(&self, part: OpenPart) -> Result<Bytes> {
        Ok(self.spares.lend(Arc::into_inner(part.memory).ok_or_else(lost_bytes)?, part.filled))
    }

    fn needs_several_parts(&self) -> bool {
        self.len > part_size(self.expected_len, 0) as u64
    }
}

fn lost_bytes() -> Error {
    Error::Internal("an upload's parts do not hold each of its bytes once".into())
}

/// A write-only store, which is written from its start to its end.
pub struct Upload {
    /// Redacted.
    name: Arc<Path>,
    id: StoreId,
    key: Key,
    origin: Arc<Origin>,
    stop: Stop,
    state: Mutex<State>,
}

impl Upload {
    /// An empty upload for `url`, whose parts will be equal up to `expected_len`. Nothing is sent yet.
    pub fn new(url: &Path, expected_len: u64) -> Result<Arc<Self>> {
        if expected_len > LARGEST_OBJECT {
            let reason = format!("no object can have {expected_len} bytes");
            return Err(error::invalid("length", reason));
        }
        let location = Location::of_object(url)?;
        let origin = Origin::of(&location)?;
        origin.client.check_is_store()?;
        let spares = origin.network.spares.join();
        Ok(Arc::new(Self {
            name: url::redact(url.into()),
            id: StoreId::unique(),
            key: location.key()?.clone(),
            origin,
            stop: Stop::default(),
            state: Mutex::new(State { expected_len, spares, ..State::default() }),
        }))
    }

    /// Lengthens the object by a run, which must start at its end.
    fn extend(&self, run: Run<'_>) -> Result<()> {
        let state = &mut *self.state.lock();
        self.stop.check()?;
        if run.offset != state.len {
            let reason =
                format!("an object is written in order, and its next byte is {}", state.len);
            return Err(error::invalid("offset", reason));
        }
        state.len += run.bytes.size() as u64;
        Ok(())
    }

    /// Copies a run into its parts, beside other workers. It blocks while too many are under way.
    fn fill(&self, run: Run<'_>) -> Result<()> {
        let mut done = 0;
        while done < run.bytes.size() {
            self.stop.check()?;
            let offset = run.offset + done as u64;
            let (memory, start) = self.state.lock().part_at(offset)?;
            let position = (offset - start) as usize;
            let len = (memory.size() - position).min(run.bytes.size() - done);
            let place = memory.shared_bytes().slice(position..position + len);
            place.copy_from(Readable::slice(*run.bytes, done..done + len));
            drop(memory);
            done += len;

            let state = &mut *self.state.lock();
            self.stop.check()?;
            state.open.get_mut(&start).ok_or_else(lost_bytes)?.filled += len;
            if state.needs_several_parts() {
                self.send_parts(state, |part| part.filled == part.memory.size())?;
            }
        }
        Ok(())
    }

    fn send_parts(&self, state: &mut State, is_ready: impl Fn(&OpenPart) -> bool) -> Result<()> {
        let ready: Vec<_> = state.open.extract_if(.., |_, part| is_ready(part)).collect();
        for (_, part) in ready {
            let index = part.index;
            let bytes = state.seal(part)?;
            let multipart = match &mut state.multipart {
                Some(multipart) => multipart,
                none => none.insert(Multipart::start(&self.origin, &self.key, &self.stop)?),
            };
            multipart.send(index, bytes)?;
        }
        Ok(())
    }

    /// Makes the bytes so far the object. No write may be pending. After a failure, call
    /// [`abort`](Self::abort).
    pub fn commit(&self) -> Result<()> {
        self.origin.network.check_process()?;
        let state = &mut *self.state.lock();
        self.stop.check()?;
        let is_last = |(start, part): (&u64, &OpenPart)| start + part.filled as u64 == state.len;
        if state.parts_end < state.len || !state.open.iter().all(is_last) {
            return Err(lost_bytes());
        }
        if state.needs_several_parts() {
            self.send_parts(state, |_| true)?;
            state.multipart.as_mut().ok_or_else(lost_bytes)?.complete()?;
        } else {
            let only = state.open.pop_first().map(|(_, part)| state.seal(part));
            self.put(only.transpose()?.unwrap_or_default())?;
        }
        state.multipart = None;
        self.stop.set(error::invalid("upload", "it has been committed"));
        Ok(())
    }

    /// Sends an object of one part.
    fn put(&self, bytes: Bytes) -> Result<()> {
        let origin = Arc::clone(&self.origin);
        let key = self.key.clone();
        self.origin.network.run(async move {
            let put = |store: Arc<dyn ObjectStore>| {
                let (key, payload) = (&key, PutPayload::from(bytes.clone()));
                async move { store.put(key, payload).await }
            };
            origin.request(origin.health.deadline / 2, put).await.map(drop)
        })
    }

    /// Has the server forget the parts, unless the upload has been committed. Later writes fail.
    pub fn abort(&self) {
        // In a forked child, the upload is the parent's.
        if self.origin.network.check_process().is_err() {
            return;
        }
        // A worker may hold the state while it waits for room, and this ends that wait.
        self.stop.set(error::invalid("upload", "its draft has been dropped"));
        let state = mem::take(&mut *self.state.lock());
        state.multipart.into_iter().for_each(Multipart::abort);
    }
}

impl Store for Upload {
    fn name(&self) -> Option<&Arc<Path>> {
        Some(&self.name)
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn is_in_order(&self) -> bool {
        true
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// An object that lacks those bytes must never appear.
    fn note_failed_write(&self, cause: &Error) {
        self.stop.set(cause.clone());
    }

    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()> {
        if direction == Direction::Read {
            return Err(Error::WriteOnly);
        }
        self.origin.network.check_process()?;
        check_reach(offset, reach)
    }

    fn current_len(&self) -> Result<u64> {
        Ok(self.state.lock().len)
    }

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn open_session(self: Arc<Self>, demand: Demand) -> Box<dyn Session> {
        let mut state = self.state.lock();
        if state.len == 0 {
            state.expected_len = state.expected_len.max(demand.hull.end);
        }
        let is_next = demand.hull == (state.len..state.len + demand.bytes);
        // Host and device bytes travel side by side, so either may run far ahead. And a user's store
        // numbers its parts in the order that it gets them.
        let is_one_stream = demand.host_bytes == 0 || demand.host_bytes == demand.bytes;
        let is_ours = matches!(self.origin.client, Client::Cloud(_));
        let is_parallel = demand.bytes > 0 && is_next && is_one_stream && is_ours;
        if is_parallel {
            state.len = demand.hull.end;
        }
        drop(state);
        let writer = Box::new(Writer { upload: self, is_parallel });
        if is_parallel { writer } else { in_order::session(writer, &demand) }
    }
}

#[derive(Debug)]
struct Writer {
    upload: Arc<Upload>,
    /// Whether the object has been lengthened for the whole request, whose runs may come in any order.
    is_parallel: bool,
}

impl Session for Writer {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let Self { upload, is_parallel } = self;
        let extended = if *is_parallel { Ok(()) } else { upload.extend(run) };
        let written = extended.and_then(|()| upload.fill(run));
        written.map(|()| run.bytes.size()).map_err(|cause| {
            upload.stop.set(cause.clone());
            Stopped { done: 0, cause }
        })
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("url", &self.name).finish_non_exhaustive()
    }
}
