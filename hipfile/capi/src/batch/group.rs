//! Merges a submission's entries into few requests.
//!
//! A request moves one way, on one device, and in no order. So entries that conflict go in
//! separate requests, which are started in the entries' order. The engine then runs those that
//! share bytes of a registered file in that order too.

use std::collections::{BTreeMap, HashMap};
use std::ops;

use hipfile_core::engine::Handle;
use hipfile_core::error::Direction;
use hipfile_core::memory::{Memory, View};
use hipfile_core::request::Request;

use crate::failure::Result;
use crate::registry::Inode;
use crate::transfer::{Buffer, Range};

/// One checked entry of a submission.
pub(super) struct Entry {
    pub(super) direction: Direction,
    pub(super) range: Range,
    pub(super) cookie: usize,
}

impl Entry {
    fn in_file(&self) -> ops::Range<u64> {
        self.range.offset..self.range.offset.saturating_add(self.range.size as u64)
    }

    fn in_memory(&self) -> ops::Range<u64> {
        self.range.address as u64..(self.range.address + self.range.size) as u64
    }
}

/// The entries of one request. There is at least one.
pub(super) struct Group(Vec<Entry>);

impl Group {
    fn suits(&self, entry: &Entry) -> bool {
        let first = &self.0[0];
        first.direction == entry.direction
            && first.range.buffer.device(false) == entry.range.buffer.device(false)
    }

    /// The entries' cookies, in the order of the request's results.
    pub(super) fn cookies(&self) -> Vec<usize> {
        self.0.iter().map(|entry| entry.cookie).collect()
    }

    /// Starts the request. An entry that the engine finds invalid fails alone.
    ///
    /// # Safety
    /// The buffers stay valid until the request has ended.
    pub(super) unsafe fn spawn(&self) -> Result<Handle> {
        let first = &self.0[0];
        let engine = first.range.buffer.engine(false)?;
        let mut request = Request::new(&engine, first.direction);
        // The engine joins the copies of neighbours only if they are in one `Memory`.
        let mut memories = HashMap::new();
        for Entry { range, .. } in &self.0 {
            let Buffer { base, len, place, .. } = range.buffer;
            // SAFETY: the runtime has said where the memory is, and only the caller's ranges of it
            // are used.
            let borrow = || unsafe { Memory::borrowed(engine.gpu(), base, len, place) };
            let memory = memories.entry(base..base + len).or_insert_with(borrow);
            let start = (range.address - base) as u128;
            let view = View::new(&engine, memory).slice(start, start + range.size as u128, 1)?;
            request.push(range.item(view));
        }
        Ok(engine.spawn(request)?)
    }
}

/// A set of bytes, as the end of each of its disjoint ranges, by their starts.
#[derive(Default)]
struct Bytes(BTreeMap<u64, u64>);

impl Bytes {
    /// The last of the set's ranges that shares a byte with `range`.
    fn overlap(&self, range: &ops::Range<u64>) -> Option<ops::Range<u64>> {
        let (&start, &end) = self.0.range(..range.end).next_back()?;
        (end > range.start).then_some(start..end)
    }

    fn add(&mut self, mut range: ops::Range<u64>) {
        while let Some(known) = self.overlap(&range) {
            self.0.remove(&known.start);
            range = range.start.min(known.start)..range.end.max(known.end);
        }
        self.0.insert(range.start, range.end);
    }
}

#[derive(Default)]
struct FileUse {
    read: Bytes,
    written: Bytes,
}

/// Consecutive entries, no two of which conflict.
#[derive(Default)]
struct Round {
    groups: Vec<Group>,
    files: BTreeMap<Inode, FileUse>,
    /// The memory that the reads fill.
    filled: Bytes,
}

impl Round {
    /// Whether `entry` fills memory that another fills, or shares bytes of a file with another
    /// while either of them writes.
    fn conflicts_with(&self, entry: &Entry) -> bool {
        let file = self.files.get(&entry.range.inode);
        let overlaps = |bytes: &Bytes| bytes.overlap(&entry.in_file()).is_some();
        let is_written = file.is_some_and(|file| overlaps(&file.written));
        match entry.direction {
            Direction::Read => is_written || self.filled.overlap(&entry.in_memory()).is_some(),
            Direction::Write => is_written || file.is_some_and(|file| overlaps(&file.read)),
        }
    }

    fn note_bytes(&mut self, entry: &Entry) {
        let file = self.files.entry(entry.range.inode).or_default();
        match entry.direction {
            Direction::Read => {
                file.read.add(entry.in_file());
                self.filled.add(entry.in_memory());
            }
            Direction::Write => file.written.add(entry.in_file()),
        }
    }

    fn add(&mut self, entry: Entry) {
        match self.groups.iter_mut().find(|group| group.suits(&entry)) {
            Some(group) => group.0.push(entry),
            None => self.groups.push(Group(vec![entry])),
        }
    }
}

/// Groups the entries. The groups must be started in the order given.
pub(super) fn merge(entries: Vec<Entry>) -> Vec<Group> {
    let mut groups = Vec::new();
    let mut round = Round::default();
    for entry in entries {
        if entry.range.size > 0 {
            if round.conflicts_with(&entry) {
                groups.extend(std::mem::take(&mut round).groups);
            }
            round.note_bytes(&entry);
        }
        round.add(entry);
    }
    groups.extend(round.groups);
    groups
}
