//! Compares the bytes that a plan has read with their checksums, where they have landed.
//!
//! A slice is checked in *stretches* of its bytes. One that is whole blocks of its tensor has stored
//! checksums. For any other, they are [derived](derive) from the blocks around it.

mod derive;
mod landed;
mod plain;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::crc::BLOCK;
use hipfile_core::device::Place;
use hipfile_core::engine::{Handle, Part};
use hipfile_core::plan::Request;
use hipfile_core::store::Sums;

pub(super) use self::landed::{Landed, Layout};
use super::Checking;
use crate::{Device, Direction, Error, Priority, ReadBatch, Result, Stream};

/// Bytes of one slice, whose blocks count from their start.
struct Stretch {
    /// An index of the check's slices.
    slice: usize,
    /// Among the slice's bytes, as if those were packed.
    bytes: Range<usize>,
    /// Among the check's sums.
    position: u64,
    /// The tensor's block that it starts with, if it is whole blocks.
    first_block: Option<usize>,
}

/// One block of a stretch.
#[derive(Clone, Copy)]
struct Block<'a> {
    stretch: &'a Stretch,
    number: usize,
    expected: u32,
}

impl Block<'_> {
    /// Its place among its slice's bytes.
    fn bytes(&self) -> Range<usize> {
        let start = self.stretch.bytes.start + self.number * BLOCK;
        start..self.stretch.bytes.end.min(start + BLOCK)
    }
}

/// What one plan checks.
pub(super) struct Check {
    device: Device,
    pub(super) priority: Priority,
    /// The model's count of checked bytes.
    model_count: Arc<AtomicU64>,
    slices: Vec<Landed>,
    stretches: Vec<Stretch>,
    /// The position of the next stretch.
    end: u64,
}

impl Check {
    pub(super) fn new(device: &Device, model_count: &Arc<AtomicU64>) -> Self {
        Self {
            device: device.clone(),
            priority: Priority::Normal,
            model_count: Arc::clone(model_count),
            slices: Vec::new(),
            stretches: Vec::new(),
            end: 0,
        }
    }

    pub(super) fn add(&mut self, slice: Landed, checking: Checking) {
        let mut done = 0;
        for (bytes, first_block) in slice.whole_blocks() {
            if checking == Checking::All {
                self.push(done..bytes.start, None);
            }
            done = bytes.end;
            self.push(bytes, Some(first_block));
        }
        if checking == Checking::All {
            self.push(done..slice.bytes(), None);
        }
        self.slices.push(slice);
    }

    /// Adds a stretch of the slice that is about to be added.
    fn push(&mut self, bytes: Range<usize>, first_block: Option<usize>) {
        if !bytes.is_empty() {
            let position = self.end;
            self.end += bytes.len().next_multiple_of(BLOCK) as u64;
            self.stretches.push(Stretch { slice: self.slices.len(), bytes, position, first_block });
        }
    }

    /// Gives `None` if there is nothing to check. Otherwise the device gets ready during the read.
    pub(super) fn prepare(self) -> Option<Self> {
        let is_on_device = |stretch: &&Stretch| self.slices[stretch.slice].place() == Place::Device;
        let on_device = self.stretches.iter().filter(is_on_device).map(|it| it.bytes.len()).sum();
        self.device.engine.checksums.expect(on_device);
        (!self.stretches.is_empty()).then_some(self)
    }

    /// Checks bytes that are at rest. A block that does not match is read once more.
    pub(super) fn run(self) -> Result<()> {
        let found = Arc::new(self.new_sums());
        self.device.engine.checksums.add(&found, &self.parts(), self.priority)?;
        let derived = derive::sums(&self)?;
        for block in self.mismatches(&found, &derived) {
            if !self.matches_when_read_again(block)? {
                return Err(self.failure(block));
            }
        }
        self.count();
        Ok(())
    }

    /// Puts `read` on `stream` with this check behind it. No block is read again, since a stream
    /// cannot wait for work that is not queued yet.
    pub(super) fn enqueue(self, read: ReadBatch<'_>, stream: &Stream) -> Result<Handle> {
        let read = read.into_ordered()?;
        let (found, derived) = (Arc::new(self.new_sums()), derive::sums(&self)?);
        let check = Arc::new(self);
        let (own, own_found) = (Arc::clone(&check), Arc::clone(&found));
        let judge = move || {
            if let Some(block) = own.mismatches(&own_found, &derived).next() {
                return Err(own.failure(block));
            }
            own.count();
            Ok(())
        };
        let checksums = &check.device.engine.checksums;
        checksums.enqueue_read(read, &stream.inner, &found, &check.parts(), judge)
    }

    fn new_sums(&self) -> Sums {
        let mut sums = Sums::default();
        self.stretches.iter().for_each(|stretch| _ = sums.push(stretch.bytes.len()));
        sums
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let parts_of = |it: &Stretch| self.slices[it.slice].parts(it.bytes.clone(), it.position);
        self.stretches.iter().flat_map(parts_of).collect()
    }

    fn mismatches<'a>(
        &'a self,
        found: &'a Sums,
        derived: &'a Sums,
    ) -> impl Iterator<Item = Block<'a>> {
        self.stretches.iter().flat_map(move |stretch| {
            let Stretch { slice, bytes, position, first_block } = stretch;
            let expected: Vec<u32> = match first_block {
                Some(first) => self.slices[*slice].checksums[*first..][..blocks_in(bytes)].into(),
                None => derived.of(*position, bytes.len()).collect(),
            };
            let pairs = expected.into_iter().zip(found.of(*position, bytes.len())).enumerate();
            let differing = pairs.filter(|(_, (expected, found))| expected != found);
            differing.map(move |(number, (expected, _))| Block { stretch, number, expected })
        })
    }

    fn matches_when_read_again(&self, block: Block<'_>) -> Result<bool> {
        let engine = &self.device.engine;
        let slice = &self.slices[block.stretch.slice];
        engine.checks.note_reread();
        let mut request = self.new_read();
        slice.add_reads(block.bytes(), &mut request);
        engine.unordered.run_at_once(request)?.total()?;

        let mut found = Sums::default();
        let position = found.push(block.bytes().len());
        let (found, parts) = (Arc::new(found), slice.parts(block.bytes(), position));
        engine.checksums.add(&found, &parts.collect::<Vec<_>>(), self.priority)?;
        Ok(found.of(position, block.bytes().len()).eq([block.expected]))
    }

    fn new_read(&self) -> Request {
        let mut request = Request::new(self.device.engine.gpu(), Direction::Read);
        request.priority = self.priority;
        request
    }

    fn failure(&self, block: Block<'_>) -> Error {
        self.device.engine.checks.note_failure();
        let slice = &self.slices[block.stretch.slice];
        let start = slice.runs(block.bytes()).next().map_or(0, |(_, in_tensor)| in_tensor.start);
        slice.info.mismatch(start / BLOCK)
    }

    fn count(&self) {
        let bytes = self.stretches.iter().map(|stretch| stretch.bytes.len() as u64).sum();
        self.device.engine.checks.note_match(bytes);
        self.model_count.fetch_add(bytes, Relaxed);
    }
}

fn blocks_in(bytes: &Range<usize>) -> usize {
    bytes.len().div_ceil(BLOCK)
}
