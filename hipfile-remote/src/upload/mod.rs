//! An object while it is written. It is sent in parts as they fill, and appears whole when it is
//! committed, or never.

mod multipart;
mod part;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, mem};

use bytes::Bytes;
use hipfile_core::base::error::{self, Error, Result};
use hipfile_core::base::{Direction, url};
use hipfile_core::store::{Demand, Run, Session, Stopped, Store, StoreId, check_reach, in_order};
use object_store::{ObjectStoreExt, PutPayload};
use parking_lot::Mutex;

pub(crate) use self::multipart::UPLOAD_BUDGET;
use self::multipart::{Multipart, Stop};
use self::part::{Part, Spares};
use crate::location::{Key, Location};
use crate::object::ALIGNMENT;
use crate::origin::Origin;
use crate::retry::{Attempts, within};

/// S3 takes no part under 5 MiB but the last.
const SMALLEST_PART: u64 = 8 << 20;

/// S3 takes 10,000 parts. So they grow after this many, and again after each [`PARTS_OF_A_SIZE`].
const EQUAL_PARTS: u64 = 4000;
const PARTS_OF_A_SIZE: u64 = 1000;

/// Parts start no larger, whatever the first write promises. That still makes 5 TiB.
const LARGEST_FIRST_PART: u64 = 64 << 20;

/// The size of the part with this index. Some stores want all parts equal, which they are if the first
/// write gives a fair `estimate` of the length.
fn part_size(estimate: u64, index: u64) -> usize {
    let first = (estimate / EQUAL_PARTS + 1).next_power_of_two();
    let doublings = (index + PARTS_OF_A_SIZE).saturating_sub(EQUAL_PARTS) / PARTS_OF_A_SIZE;
    (first.clamp(SMALLEST_PART, LARGEST_FIRST_PART) << doublings.min(6)) as usize
}

#[derive(Default)]
struct State {
    /// The bytes that have been written.
    len: u64,
    /// Where the first request ends.
    estimate: u64,
    part: Option<Part>,
    spares: Spares,
    /// It starts once a second part is needed.
    multipart: Option<Multipart>,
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
    /// An empty upload for `url`. Nothing is sent yet.
    pub fn new(url: &Path) -> Result<Arc<Self>> {
        let location = Location::of_object(url)?;
        let origin = Origin::of(&location)?;
        origin.client.store()?;
        Ok(Arc::new(Self {
            name: url::redact(url.into()),
            id: StoreId::unique(),
            key: location.key()?.clone(),
            origin,
            stop: Stop::default(),
            state: Mutex::default(),
        }))
    }

    /// Blocks while too many parts are under way.
    fn append(&self, run: Run<'_>) -> Result<()> {
        let state = &mut *self.state.lock();
        self.stop.check()?;
        if run.offset != state.len {
            let reason =
                format!("an object is written in order, and its next byte is {}", state.len);
            return Err(error::invalid("offset", reason));
        }
        let mut done = 0;
        while done < run.bytes.size() {
            if let Some(full) = state.part.take_if(|part| part.is_full()) {
                self.send(state, full)?;
            }
            let part = match &mut state.part {
                Some(part) => part,
                none => {
                    let index = state.multipart.as_ref().map_or(0, Multipart::part_count);
                    none.insert(state.spares.new_part(part_size(state.estimate, index as u64))?)
                }
            };
            done += part.fill(*run.bytes, done);
        }
        state.len += done as u64;
        Ok(())
    }

    fn send(&self, state: &mut State, part: Part) -> Result<()> {
        let multipart = match &mut state.multipart {
            Some(multipart) => multipart,
            none => none.insert(Multipart::start(&self.origin, &self.key, &self.stop)?),
        };
        multipart.send(Bytes::from_owner(part))
    }

    /// Makes the bytes so far the object. No write may be pending. After a failure, call
    /// [`abort`](Self::abort).
    pub fn commit(&self) -> Result<()> {
        self.origin.network.check_process()?;
        let state = &mut *self.state.lock();
        self.stop.check()?;
        let last = state.part.take().map_or_else(Bytes::new, Bytes::from_owner);
        match &mut state.multipart {
            Some(multipart) => multipart.send(last).and_then(|()| multipart.complete())?,
            None => self.put(last)?,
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
            let store = origin.client.store()?;
            let payload = PutPayload::from(bytes);
            let attempt = |timeout| within(timeout, store.put(&key, payload.clone()));
            Attempts::new(&origin).run(origin.settings.deadline / 2, attempt).await.map(drop)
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
            state.estimate = demand.hull.end;
        }
        drop(state);
        in_order::session(Box::new(Appender(self)), &demand)
    }
}

#[derive(Debug)]
struct Appender(Arc<Upload>);

impl Session for Appender {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let appended = self.0.append(run).inspect_err(|cause| self.0.stop.set(cause.clone()));
        appended.map(|()| run.bytes.size()).map_err(|cause| Stopped { done: 0, cause })
    }
}

impl fmt::Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("url", &self.name).finish_non_exhaustive()
    }
}

#[test]
fn ten_thousand_parts_hold_any_object() {
    let total = |estimate| (0..10_000).map(|index| part_size(estimate, index) as u64).sum::<u64>();
    assert!(total(0) > 1000 << 30);
    assert!(total(5 << 40) > 5 << 40);
    let estimate = 200 << 30;
    assert_eq!(
        part_size(estimate, estimate / part_size(estimate, 0) as u64),
        part_size(estimate, 0)
    );
}
