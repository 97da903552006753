//! Small blocking requests, run on the caller's thread: waking a worker would double their time.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Engine;
use crate::base::error::{Direction, Error, Result};
use crate::device::gpu::{SideStream, Staging};
use crate::device::memory::Place;
use crate::device::{RawCopy, Way};
use crate::plan::request::{Item, Priority, Request};
use crate::plan::score::{self, Backend, Facts};
use crate::store::file::{Access, Stopped};

/// Callers share this many streams. Sharing one costs only a wait for another's small copy.
const STREAMS: usize = 8;

#[derive(Debug, Default)]
struct Scratch {
    free: Vec<Staging>,
    made: usize,
}

#[derive(Debug, Default)]
pub(super) struct Inline {
    streams: [OnceLock<SideStream>; STREAMS],
    scratch: Mutex<Scratch>,
}

impl Engine {
    /// A stream for the calling thread's blocking copies.
    pub(crate) fn side_stream(&self) -> Result<&SideStream> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed) % STREAMS);
        let cell = &self.inline.streams[NUMBER.with(|number| *number)];
        match cell.get() {
            Some(stream) => Ok(stream),
            None => SideStream::new(&self.gpu).map(|stream| cell.get_or_init(|| stream)),
        }
    }

    /// Scratch memory, unless all of it is in use or none can be pinned.
    fn take_scratch(&self) -> Option<Staging> {
        let (mut scratch, share) = (self.inline.scratch.lock(), self.budget.scratch);
        if scratch.free.is_empty() && scratch.made < share.count {
            // Counted even if it fails, so that a system that cannot pin is not asked each time.
            scratch.made += 1;
            drop(scratch);
            return Staging::pinned(&self.gpu, share.size, 1)
                .ok()
                .inspect(|_| self.budget.spend(share.size));
        }
        scratch.free.pop()
    }

    /// Reads or writes one range, and blocks until it is done.
    pub fn run_one(
        &self,
        direction: Direction,
        item: Item<'_>,
        priority: Priority,
    ) -> Result<usize> {
        let fail = |Stopped { done, cause }| item.failure(direction, done, cause);
        match self.run_inline(direction, &item).map_err(fail)? {
            Some(done) if item.exact && done < item.view.size() => {
                Err(fail(Stopped { done, cause: Error::UnexpectedEof }))
            }
            Some(done) => Ok(done),
            None => self.run(Request::single(direction, item, priority)?)?.total(),
        }
    }

    /// Returns `None` for a request that is the workers' to run.
    fn run_inline(&self, direction: Direction, item: &Item<'_>) -> Result<Option<usize>, Stopped> {
        let Item { file, policy, offset, view, .. } = *item;
        let (address, len, place) = (view.address(), view.size(), view.memory().place());
        crate::base::process::check()?;
        item.check(direction)?;
        if len == 0 {
            return Ok(Some(0));
        }
        // Staged in step with the file's alignment, so that it can go around the cache.
        let skew = offset as usize % file.alignment.memory;
        if len + skew > self.budget.scratch.size || item.rows.is_some() {
            return Ok(None);
        }
        let facts = Facts {
            pairing: self.pairing(file, policy, u64::MAX),
            direction,
            place,
            offset,
            address,
            len,
        };
        let direct = score::score(Backend::Direct, &facts);
        let backend = if place == Place::Host { Backend::InPlace } else { Backend::Staged };
        if direct.value.is_some() || score::score(backend, &facts).value.is_none() {
            return Ok(None);
        }

        let (memory_use, file_use) = Request::uses(direction);
        view.wait(memory_use)?;
        file.ledger.wait(offset..offset + len as u64, file_use);
        let _span =
            tracing::debug_span!("request", %direction, entries = 1, bytes = len, ordered = false)
                .entered();
        let access = Access::new(file, policy, 1);
        let on_disk = |host: usize, len: usize| {
            self.counters.operation(backend, direction);
            self.counters.measure(backend, direction, |moved| {
                // SAFETY: `host` is our scratch memory, or a pinned buffer that the caller borrows.
                let transfer = || unsafe { access.transfer(None, direction, offset, host, len) };
                let result = crate::base::thread::contain(transfer)
                    .unwrap_or_else(|panic| Err(panic.into()));
                *moved = *result.as_ref().unwrap_or_else(|stopped| &stopped.done);
                result
            })
        };
        if backend == Backend::InPlace {
            // A direct read that met the end of the file could change bytes past it.
            let room = if direction == Direction::Read {
                file.current_len()?.saturating_sub(offset)
            } else {
                u64::MAX
            };
            return on_disk(address, room.min(len as u64) as usize).map(Some);
        }

        let stream = self.side_stream()?;
        let Some(scratch) = self.take_scratch() else { return Ok(None) };
        self.counters.fallback(direction, direct.reasons);
        let staged = scratch.address() + skew;
        let copy = |way, to, from, len| match len {
            0 => Ok(()),
            // SAFETY: the stream is ours, and we keep both ends until it has been waited for.
            _ => stream
                .run(|raw| unsafe { self.gpu.driver().copy(raw, RawCopy { way, to, from, len }) }),
        };
        let result = match direction {
            Direction::Read => {
                let read = on_disk(staged, len);
                let done = *read.as_ref().unwrap_or_else(|stopped| &stopped.done);
                copy(Way::ToDevice, address, staged, done).map_err(Stopped::from).and(read)
            }
            Direction::Write => copy(Way::ToHost, staged, address, len)
                .map_err(Stopped::from)
                .and_then(|()| on_disk(staged, len)),
        };
        self.inline.scratch.lock().free.push(scratch);
        result.map(Some)
    }
}
