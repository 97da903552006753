//! The slices of a plan whose tensors are packed. Whole tiles are [filled](super::fill) into their
//! destinations. The rest are filled into scratch memory, and copied or converted from there.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::cast::Cast;
use hipfile_core::base::cpus;
use hipfile_core::device::Place;
use hipfile_core::engine::{Conversion, Decoding, Handle};
use hipfile_core::order::{Record, ViewMut};

use super::fill::{Fill, Filler};
use super::spans::{Placing, Scattered, Spans};
use super::tiled::Tiled;
use crate::safetensors::check::Layout;
use crate::safetensors::checked_read::{Counters, Origin};
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::rounds::{self, ROUNDS_AT_ONCE, Round, Started};
use crate::safetensors::slice::Grid;
use crate::safetensors::{Checking, TensorInfo};
use crate::{Device, Priority, Result};

/// One request fills about this much. The last one's decoding, which no read hides, takes a GPU about a
/// millisecond.
const REQUEST_BYTES: usize = 256 << 20;

/// Few CPUs lend the page cache, and each request then costs a mapping of its own.
const LENT_REQUEST_BYTES: usize = 1 << 30;

const ROUND_BYTES: usize = 64 << 20;

/// The rounds' scratch memory, and a buffer of the workspace for each thread that checks.
pub(in crate::safetensors) const MOST_DEVICE_BYTES: usize = 256 << 20;

pub(in crate::safetensors) struct PackedSlice {
    pub(in crate::safetensors) tensor: Arc<Tiled>,
    pub(in crate::safetensors) grids: Vec<Grid>,
    pub(in crate::safetensors) cast: Option<Cast>,
    pub(in crate::safetensors) layout: Option<Layout>,
    pub(in crate::safetensors) destination: OwnedDestination,
}

impl PackedSlice {
    pub(in crate::safetensors) fn info(&self) -> &TensorInfo {
        &self.tensor.info
    }

    /// For reading it as if it were plain. Its tiles are checked whole, so this need check no more.
    pub(in crate::safetensors) fn as_origin(&self) -> Result<Origin> {
        let checksums = self.tensor.checksums.clone();
        Ok(Origin { file: self.tensor.as_file()?, checksums, checking: Checking::Auto })
    }

    fn stored_bytes(&self) -> usize {
        self.grids.len() * self.grids[0].bytes()
    }

    /// The bytes that it fills, and none between them.
    pub(in crate::safetensors) fn destinations(&self) -> Vec<ViewMut<'_>> {
        let all = self.destination.bytes();
        let Some(Layout { row_bytes, pitch }) = self.layout else { return vec![all] };
        let rows = 0..self.stored_bytes() / row_bytes;
        rows.map(|row| all.part(row * pitch..row * pitch + row_bytes)).collect()
    }

    fn spans(&self) -> Spans {
        let placing = match (self.cast, self.layout) {
            (Some(_), _) => Placing::Converted,
            (None, Some(layout)) => Placing::Pitched(layout),
            (None, None) => Placing::AsTheyAre,
        };
        Spans::of(self.info(), &self.grids, placing)
    }

    /// The place of bytes that would be at `range` if they kept their type.
    fn place_of(&self, range: Range<usize>) -> ViewMut<'_> {
        let converted = |len| self.cast.map_or(len, |cast| cast.converted_len(len));
        self.destination.bytes().part(converted(range.start)..converted(range.end))
    }
}

pub(in crate::safetensors) struct Unpacking<'a> {
    pub(in crate::safetensors) device: &'a Device,
    pub(in crate::safetensors) priority: Priority,
    pub(in crate::safetensors) counters: &'a Counters,
    pub(in crate::safetensors) sequence: Option<u64>,
    pub(in crate::safetensors) after: Option<Arc<Record>>,
}

impl Unpacking<'_> {
    /// Starts slices whose destinations are apart, in the background.
    pub(in crate::safetensors) fn spawn(
        &self,
        slices: Vec<PackedSlice>,
        started: &mut Started,
    ) -> Result<()> {
        let is_on_device = |slice: &PackedSlice| slice.destination.bytes().place() == Place::Device;
        let (on_device, others): (Vec<_>, Vec<_>) = slices.into_iter().partition(is_on_device);
        let bytes = on_device.iter().map(PackedSlice::stored_bytes).sum();
        self.device.engine.tiles.expect_decoding(bytes);
        self.device.engine.checksums.expect(bytes);
        self.spawn_in(Place::Device, on_device, started)?;
        self.spawn_in(Place::Host, others, started)
    }

    fn spawn_in(
        &self,
        place: Place,
        slices: Vec<PackedSlice>,
        started: &mut Started,
    ) -> Result<()> {
        if slices.is_empty() {
            return Ok(());
        }
        let Self { device, priority, counters, sequence, ref after } = *self;
        let workspace = device.engine.tiles.workspace();
        let (device, counters) = (device.clone(), counters.clone());
        let filler = Filler { device, priority, counters, sequence, workspace };
        let (mut fills, mut parts) = (Vec::new(), Vec::new());
        for slice in slices.into_iter().map(Arc::new) {
            let Spans { whole, scattered } = slice.spans();
            fills.extend(whole.into_iter().map(|share| Fill {
                tensor: Arc::clone(&slice.tensor),
                destination: slice.destination.part(share.in_destination()),
                bytes: share.bytes,
            }));
            parts
                .extend(scattered.into_iter().map(|span| Part { slice: Arc::clone(&slice), span }));
        }
        let may_lend = place == Place::Device && cpus::are_scarce();
        let request_bytes = if may_lend { LENT_REQUEST_BYTES } else { REQUEST_BYTES };
        for request in rounds::cut(fills, request_bytes, |fill| fill.bytes.len()) {
            let fills = request.into_iter().map(|(fill, _)| fill).collect();
            started.push(filler.spawn(fills, after.clone())?);
        }
        if !parts.is_empty() {
            started.push(Scattering { filler, place, parts }.spawn(after.clone())?);
        }
        Ok(())
    }
}

struct Part {
    slice: Arc<PackedSlice>,
    span: Scattered,
}

impl Part {
    /// From the first byte that it fills to the last.
    fn hull(&self) -> ViewMut<'_> {
        let shares = &self.span.shares;
        self.slice.place_of(shares[0].at..shares[shares.len() - 1].in_destination().end)
    }
}

/// What goes through scratch memory to one place.
struct Scattering {
    filler: Filler,
    place: Place,
    parts: Vec<Part>,
}

impl Scattering {
    fn cast_bytes(&self) -> usize {
        let converted = self.parts.iter().filter(|part| part.slice.cast.is_some());
        converted.map(|part| part.span.bytes.len()).sum()
    }

    fn spawn(self, after: Option<Arc<Record>>) -> Result<Handle> {
        let shared = Arc::new(self);
        let (own, Filler { device, priority, .. }) = (Arc::clone(&shared), &shared.filler);
        if shared.place == Place::Device {
            device.engine.casts.expect(shared.cast_bytes());
        }
        let hulls: Vec<_> = shared.parts.iter().map(Part::hull).collect();
        device.engine.unordered.spawn_fill(&hulls, after, *priority, move || own.run())
    }

    fn run(&self) -> Result<()> {
        let rounds = rounds::cut(&self.parts, ROUND_BYTES, |part| part.span.bytes.len());
        // Progress counts the slices' bytes, and not all of their tiles'.
        let counters = Counters { read: Arc::default(), ..self.filler.counters.clone() };
        let filler = Filler { counters, ..self.filler.clone() };
        let fill = |round: &Round<&Part>, buffer: &OwnedDestination| {
            let fills = round.iter().map(|(part, place)| Fill {
                tensor: Arc::clone(&part.slice.tensor),
                bytes: part.span.bytes.clone(),
                destination: buffer.part(place.clone()),
            });
            filler.spawn(fills.collect(), None)
        };
        let largest = rounds::largest_bytes(&rounds);
        let scratch = self.scratch(ROUNDS_AT_ONCE * largest.next_power_of_two())?;
        rounds::run(&rounds, &scratch, fill, |round, buffer| self.scatter(round, buffer))
    }

    /// It is the device's only if each kernel that is needed is there.
    fn scratch(&self, len: usize) -> Result<OwnedDestination> {
        let engine = &self.filler.device.engine;
        let bytes = self.parts.iter().map(|part| part.span.bytes.len()).sum();
        let place = engine.tiles.place_for_decoding(self.place, bytes);
        let memory = match self.cast_bytes() {
            0 => engine.tiles.scratch(len, place)?,
            bytes => {
                engine.casts.wait_for_kernel(bytes);
                engine.casts.scratch(len, place)?
            }
        };
        Ok(OwnedDestination::whole(engine, memory))
    }

    fn scatter(&self, round: &Round<&Part>, buffer: &OwnedDestination) -> Result<()> {
        let (mut copies, mut conversions, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (Part { slice, span }, place) in round {
            for share in &span.shares {
                let source = *buffer.bytes().part(place.clone()).part(span.in_scratch(share));
                let destination = slice.place_of(share.in_destination());
                match slice.cast {
                    Some(cast) => conversions.push(Conversion { cast, source, destination }),
                    None => copies.extend(Decoding::copies(destination, source)),
                }
                bytes += source.size();
            }
        }
        let Filler { device, priority, counters, .. } = &self.filler;
        device.engine.tiles.decode(&[copies], *priority)?;
        device.engine.casts.run(&conversions, *priority)?;
        counters.read.fetch_add(bytes, Relaxed);
        Ok(())
    }
}
