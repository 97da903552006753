//! Merges a submission's entries into few requests.
//!
//! A request moves one way, on one device, and in no order. So entries that conflict go in
//! separate requests, which are started in the entries' order. The engine then runs those that
//! share bytes of a registered file in that order too.

use std::collections::{BTreeMap, HashMap, hash_map};
use std::ops;

use hipfile::{BatchResults, Completion, Direction, ReadBatch, WriteBatch};

use crate::buffer::{Slice, with_slice};
use crate::failure::Result;
use crate::registry::Inode;
use crate::stats::{Meter, Submitted};
use crate::transfer::Range;

/// One checked entry of a submission.
pub(super) struct Entry {
    pub(super) direction: Direction,
    pub(super) range: Range,
    pub(super) cookie: usize,
}

impl Entry {
    fn in_file(&self) -> ops::Range<u64> {
        let start = self.range.file_offset;
        start..start.saturating_add(self.range.part.len() as u64)
    }

    fn in_memory(&self) -> ops::Range<u64> {
        let Range { buffer, part, .. } = &self.range;
        (buffer.base + part.start) as u64..(buffer.base + part.end) as u64
    }

    /// The addresses of its whole buffer, which tell that buffer from others.
    fn buffer_key(&self) -> ops::Range<usize> {
        let buffer = &self.range.buffer;
        buffer.base..buffer.base + buffer.len
    }
}

/// What is kept of an entry while it runs.
pub(super) struct Started {
    pub(super) cookie: usize,
    pub(super) meter: Meter,
}

/// The entries of one request. There is at least one.
pub(super) struct Group(Vec<Entry>);

impl Group {
    fn suits(&self, entry: &Entry) -> bool {
        let first = &self.0[0];
        first.direction == entry.direction && first.range.buffer.home() == entry.range.buffer.home()
    }

    /// Begins to count the entries. They come in the order of the request's results.
    pub(super) fn begin(&self) -> Vec<Started> {
        let begin = |entry: &Entry| Started {
            cookie: entry.cookie,
            meter: Meter::begin(entry.direction, Submitted::InBatch, Some(&entry.range)),
        };
        self.0.iter().map(begin).collect()
    }

    /// Starts the request. An entry that the engine finds invalid fails alone.
    ///
    /// # Safety
    /// The buffers stay valid until the request has ended.
    pub(super) unsafe fn spawn(&self) -> Result<Completion<BatchResults>> {
        let first = &self.0[0];
        let device = first.range.buffer.open(first.range.buffer.home())?;
        // The copies of neighbours are joined only if they are slices of one borrow.
        let mut borrows = HashMap::new();
        for entry in &self.0 {
            if let hash_map::Entry::Vacant(vacant) = borrows.entry(entry.buffer_key()) {
                // SAFETY: only the entries' ranges are used, which stay valid until the end.
                vacant.insert(unsafe { entry.range.buffer.borrow(&device) }?);
            }
        }
        let mut wholes = HashMap::new();
        for (key, borrowed) in &mut borrows {
            wholes.insert(key.clone(), borrowed.whole()?);
        }
        let slice_of = |entry: &Entry| -> Result<Slice<'_>> {
            wholes[&entry.buffer_key()].slice(entry.range.part.clone())
        };

        match first.direction {
            Direction::Read => {
                let mut batch = ReadBatch::new(&device);
                for entry in &self.0 {
                    let Range { file, file_offset, .. } = &entry.range;
                    with_slice!(slice_of(entry)?, |to| batch.read_at(file, to, *file_offset));
                }
                Ok(batch.run_background()?)
            }
            Direction::Write => {
                let mut batch = WriteBatch::new(&device);
                for entry in &self.0 {
                    let Range { file, file_offset, .. } = &entry.range;
                    with_slice!(slice_of(entry)?, |from| batch.write_at(file, from, *file_offset));
                }
                Ok(batch.run_background()?)
            }
        }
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
        if !entry.range.part.is_empty() {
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
