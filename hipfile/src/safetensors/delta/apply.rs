//! Changes live tensors in place. Whatever can refuse or fail for want of memory comes before the first change.

use hipfile_core::base::{Use, cancel, process};
use hipfile_core::device::Place;
use hipfile_core::engine::{Decoding, WORK_BYTES};
use hipfile_core::order::ViewMut;
use hipfile_core::tiles::{Coding, TILE_BYTES};

use super::head::base_checksums;
use super::weights::Held;
use super::{Delta, Weights};
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::pack::spans::{Placing, Scattered, Share, Spans};
use crate::safetensors::pack::{input, tiles_of};
use crate::safetensors::{Checking, TensorInfo, rounds};
use crate::{Device, Error, Priority, Result};

/// One span of one of the weights.
struct Part<'a, Span> {
    info: &'a TensorInfo,
    destination: ViewMut<'a>,
    span: Span,
}

impl<'a> Part<'a, Share> {
    fn bytes(&self) -> ViewMut<'a> {
        self.destination.part(self.span.in_destination())
    }
}

struct Change<'a> {
    delta: &'a Delta,
    device: &'a Device,
    priority: Priority,
    whole: Vec<Part<'a, Share>>,
    /// Only those in which some tile changes.
    scattered: Vec<Part<'a, Scattered>>,
}

pub(super) fn apply(delta: &Delta, weights: &mut Weights<'_>, priority: Priority) -> Result<()> {
    process::check()?;
    if delta.device != weights.device && delta.image.bytes().place() != Place::Host {
        return Err(Error::DeviceMismatch("delta and weights"));
    }
    let (all, held_whole) = weights.resolve(|name| delta.get(name))?;
    let mut unchecked = delta.tensors.iter().filter(|info| info.bytes() > 0).map(TensorInfo::name);
    match (weights.version, unchecked.find(|name| !held_whole.contains(name))) {
        (Some(held), _) if held != delta.base => {
            return Err(Error::WrongBase(format!(
                "it changes {}, and they are {held}",
                delta.base
            )));
        }
        (None, Some(name)) => {
            let reason =
                format!("{name:?} is not there whole, so they must be known to be {}", delta.base);
            return Err(Error::WrongBase(reason));
        }
        _ => {}
    }
    all.iter().try_for_each(|held| held.destination.bytes().wait(Use::Exclusive))?;

    let change = Change::new(delta, &weights.device, &all, priority);
    let scratch = change.scratch()?;
    if let Some((info, tile)) = change.first_mismatch(base_checksums)? {
        return Err(Error::WrongBase(format!("block {tile} of {:?} differs", info.name())));
    }
    // To stop halfway would leave a mix of two versions.
    let result = cancel::during(|| false, || change.make(scratch.bytes()));
    weights.version = result.is_ok().then_some(delta.result);
    result
}

impl<'a> Change<'a> {
    fn new(delta: &'a Delta, device: &'a Device, all: &'a [Held<'a>], priority: Priority) -> Self {
        let mut change = Self { delta, device, priority, whole: Vec::new(), scattered: Vec::new() };
        for Held { slice, destination } in all {
            let (info, destination) = (slice.info(), destination.bytes());
            let grids: Vec<_> = slice.grids().collect();
            let Spans { whole, mut scattered } = Spans::of(info, &grids, Placing::AsTheyAre);
            let tiles = |span: &Scattered| &info.layers[0].list.tiles[tiles_of(&span.bytes)];
            scattered
                .retain(|span| tiles(span).iter().any(|tile| tile.form.coding != Coding::Absent));
            change.whole.extend(whole.into_iter().map(|span| Part { info, destination, span }));
            change.scattered.extend(scattered.into_iter().map(|span| Part {
                info,
                destination,
                span,
            }));
        }
        change
    }

    fn scratch(&self) -> Result<OwnedDestination> {
        let engine = &self.device.engine;
        let on_device = input::bytes_on_device(self.whole.iter().map(|part| *part.bytes()));
        engine.tiles.expect_decoding(on_device);
        let place = engine.tiles.place_for_decoding(self.delta.image.bytes().place(), on_device);
        let len = if self.scattered.is_empty() { 0 } else { WORK_BYTES };
        Ok(OwnedDestination::whole(engine, engine.tiles.scratch(len, place)?))
    }

    /// The first whole tile that differs from what is `expected` of its tensor.
    fn first_mismatch(
        &self,
        expected: impl Fn(&'a TensorInfo) -> Option<&'a [u32]>,
    ) -> Result<Option<(&'a TensorInfo, usize)>> {
        let parts: Vec<_> =
            self.whole.iter().filter_map(|it| Some((it, expected(it.info)?))).collect();
        let views: Vec<_> = parts.iter().map(|(part, _)| *part.bytes()).collect();
        let found = input::checksums(self.device, &views, self.priority)?;
        Ok(parts.into_iter().zip(found).find_map(|((part, expected), found)| {
            let mut tiles = (part.span.bytes.start / TILE_BYTES..).zip(found);
            tiles.find(|(tile, found)| expected[*tile] != *found).map(|(tile, _)| (part.info, tile))
        }))
    }

    fn decodings(&self, info: &TensorInfo, start: usize, plain: ViewMut<'a>) -> Vec<Decoding<'a>> {
        let tiles = tiles_of(&(start..start + plain.size()));
        info.layers[0].list.decodings(tiles, info.dtype(), (0, *self.delta.image.bytes()), plain)
    }

    fn make(&self, scratch: ViewMut<'a>) -> Result<()> {
        let in_place =
            |part: &Part<'a, Share>| self.decodings(part.info, part.span.bytes.start, part.bytes());
        let mut steps = vec![self.whole.iter().flat_map(in_place).collect()];
        // What a slice lacks of a tile is changed too, but only in scratch memory.
        for round in rounds::cut(&self.scattered, WORK_BYTES, |part| part.span.bytes.len()) {
            let [mut gathers, mut changes, mut scatters] = [(); 3].map(|()| Vec::new());
            for (Part { info, destination, span }, place) in round {
                let tiles = scratch.part(place);
                changes.extend(self.decodings(info, span.bytes.start, tiles));
                for share in &span.shares {
                    let (copy, own) = (
                        tiles.part(span.in_scratch(share)),
                        destination.part(share.in_destination()),
                    );
                    gathers.extend(Decoding::copies(copy, *own));
                    scatters.extend(Decoding::copies(own, *copy));
                }
            }
            steps.extend([gathers, changes, scatters]);
        }
        let engine = &self.device.engine;
        engine.tiles.decode(&steps, self.priority)?;

        let results = |info: &'a TensorInfo| Some(&**info.checksums(Checking::Auto).ok()??);
        if let Some((info, tile)) = self.first_mismatch(results)? {
            engine.checks.note_failure();
            return Err(info.mismatch(tile));
        }
        engine.checks.note_match(self.whole.iter().map(|part| part.span.bytes.len() as u64).sum());
        Ok(())
    }
}
