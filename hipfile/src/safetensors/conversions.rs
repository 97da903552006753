//! The slices of a plan that change their type. They are read to scratch memory in rounds, checked
//! there, and converted into their destinations.

use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::cast::Cast;
use hipfile_core::device::Place;
use hipfile_core::engine::{Conversion, Handle};
use hipfile_core::order::{Record, ViewMut};

use super::TensorInfo;
use super::checked_read::{CheckedRead, Counters, Origin};
use super::destination::OwnedDestination;
use super::rounds::{self, ROUNDS_AT_ONCE, Round, Started};
use super::slice::{Grid, cut_grids};
use crate::{Device, Priority, Result, Stream};

/// A slice is cut into parts of at most this size, which is whole blocks of checksums.
const PART_BYTES: usize = 16 << 20;

/// A round that has no room for another part holds 64 MiB, which is enough for the page cache to be lent.
const ROUND_BYTES: usize = 80 << 20;

/// Each plan in the background asks for this one size, so that it takes over the allocation that the
/// one before has dropped. A busy device would otherwise keep them all.
pub(super) const SCRATCH_BYTES: usize = ROUNDS_AT_ONCE * ROUND_BYTES;

pub(super) struct ConvertedSlice {
    pub(super) info: TensorInfo,
    pub(super) origin: Origin,
    pub(super) grids: Vec<Grid>,
    pub(super) cast: Cast,
    pub(super) destination: OwnedDestination,
}

/// Some of a slice.
struct Part<'a> {
    slice: &'a ConvertedSlice,
    /// They are all of one size.
    grids: Vec<Grid>,
    in_destination: Range<usize>,
}

impl Part<'_> {
    fn stored_bytes(&self) -> usize {
        self.grids.len() * self.grids[0].bytes()
    }
}

pub(super) struct Conversions {
    device: Device,
    counters: Counters,
    pub(super) priority: Priority,
    pub(super) slices: Vec<ConvertedSlice>,
}

impl Conversions {
    pub(super) fn new(device: &Device, counters: Counters) -> Self {
        Self { device: device.clone(), counters, priority: Priority::Normal, slices: Vec::new() }
    }

    fn destinations(&self) -> Vec<ViewMut<'_>> {
        self.slices.iter().map(|slice| slice.destination.bytes()).collect()
    }

    /// Makes them in the background. Their destinations are apart.
    pub(super) fn spawn(self, after: Option<Arc<Record>>) -> Result<Handle> {
        self.device.engine.casts.expect(self.bytes_for_kernel());
        let shared = Arc::new(self);
        let own = Arc::clone(&shared);
        let unordered = &shared.device.engine.unordered;
        unordered.spawn_fill(&shared.destinations(), after, shared.priority, move || own.run())
    }

    /// Makes them now, while no other work uses their destinations.
    fn run(&self) -> Result<()> {
        let casts = &self.device.engine.casts;
        casts.wait_for_kernel(self.bytes_for_kernel());
        rounds::run(
            &self.rounds(),
            &self.scratch(SCRATCH_BYTES)?,
            |round, buffer| self.read(round, buffer).spawn(),
            |round, buffer| casts.run(&conversions(round, buffer), self.priority),
        )
    }

    /// Puts them on `stream`, whose order lets the rounds share one buffer.
    pub(super) fn enqueue(&self, stream: &Stream, started: &mut Started) -> Result<()> {
        let casts = &self.device.engine.casts;
        casts.expect(self.bytes_for_kernel());
        let rounds = self.rounds();
        // Many plans may be queued at once, so each takes only what it needs.
        let largest = rounds::largest_bytes(&rounds);
        let buffer = &self.scratch(largest)?;
        for round in &rounds {
            started.push(self.read(round, buffer).enqueue(stream)?);
            started.push(casts.enqueue(
                &conversions(round, buffer),
                &stream.inner,
                self.priority,
            )?);
        }
        Ok(())
    }

    /// The kernel converts all of a plan or none of it.
    fn place(&self) -> Place {
        let is_on_device = self.destinations().iter().all(|it| it.place() == Place::Device);
        if is_on_device { Place::Device } else { Place::Host }
    }

    fn bytes_for_kernel(&self) -> usize {
        let sizes = self.slices.iter().flat_map(|slice| &slice.grids).map(Grid::bytes);
        if self.place() == Place::Device { sizes.sum() } else { 0 }
    }

    fn rounds(&self) -> Vec<Round<Part<'_>>> {
        let mut parts = Vec::new();
        for slice in &self.slices {
            let mut filled = 0;
            for grids in cut_grids(&slice.grids, slice.info.offset(), PART_BYTES) {
                let len = slice.cast.converted_len(grids.len() * grids[0].bytes());
                parts.push(Part { slice, grids, in_destination: filled..filled + len });
                filled += len;
            }
        }
        rounds::cut(parts, ROUND_BYTES, Part::stored_bytes)
    }

    fn scratch(&self, len: usize) -> Result<OwnedDestination> {
        let engine = &self.device.engine;
        Ok(OwnedDestination::whole(engine, engine.casts.scratch(len, self.place())?))
    }

    fn read(&self, round: &Round<Part<'_>>, buffer: &OwnedDestination) -> CheckedRead {
        let mut read = CheckedRead::new(&self.device, &self.counters);
        read.set_priority(self.priority);
        // The older round goes first, so that it can be converted while the other is read.
        read.batch.request.sequence = Some(std::ptr::from_ref(self).addr() as u64);
        for (Part { slice, grids, .. }, in_round) in round {
            read.add(
                &slice.info,
                &slice.origin,
                grids.clone(),
                buffer.part(in_round.clone()),
                None,
            );
        }
        read
    }
}

fn conversions<'a>(round: &Round<Part<'a>>, buffer: &'a OwnedDestination) -> Vec<Conversion<'a>> {
    let conversion = |(part, in_round): &(Part<'a>, Range<usize>)| Conversion {
        cast: part.slice.cast,
        source: *buffer.bytes().part(in_round.clone()),
        destination: part.slice.destination.bytes().part(part.in_destination.clone()),
    };
    round.iter().map(conversion).collect()
}
