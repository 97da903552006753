//! Fills memory with whole tiles of packed tensors, and checks them there.
//!
//! Stored tiles are no larger than plain ones, so they are read into the very memory that they will
//! fill. Any number of reads can then be under way, as for a plain model. Once they have landed, they
//! are moved to a small buffer and decoded from there. A delta's tiles are read straight to that buffer.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::device::Place;
use hipfile_core::engine::{Decoding, Handle, WORK_BYTES, Workspace};
use hipfile_core::order::{Operand, Record, ViewMut};
use hipfile_core::plan::Request;
use hipfile_core::tiles::{Coding, TILE_BYTES};

use super::format::TileList;
use super::tiled::Tiled;
use super::{bytes_of, input, tiles_of};
use crate::safetensors::checked_read::Counters;
use crate::safetensors::destination::OwnedDestination;
use crate::safetensors::rounds;
use crate::{Device, Direction, Priority, Result};

/// At most a [span](super::spans::SPAN_BYTES) of whole tiles, and the memory for them.
pub(super) struct Fill {
    pub(super) tensor: Arc<Tiled>,
    pub(super) bytes: Range<usize>,
    pub(super) destination: OwnedDestination,
}

impl Fill {
    fn list(&self, layer: usize) -> &TileList {
        &self.tensor.info.layers[layer].list
    }

    fn stored_len(&self, layer: usize) -> usize {
        let extent = self.list(layer).extent(&tiles_of(&self.bytes));
        (extent.end - extent.start) as usize
    }

    fn landing(&self) -> ViewMut<'_> {
        self.destination.bytes().part(0..self.stored_len(0))
    }

    /// Whether its first layer needs no decoding.
    fn lands_plain(&self) -> bool {
        self.list(0).tiles[tiles_of(&self.bytes)].iter().all(|it| it.form.coding == Coding::Plain)
    }

    fn read(&self, layer: usize, to: ViewMut<'_>, is_second_read: bool, request: &mut Request) {
        let offset = self.list(layer).extent(&tiles_of(&self.bytes)).start;
        let file = self.tensor.file(layer, is_second_read);
        request.push(file.exact_item(Operand::Destination(to), offset));
    }

    fn decodings<'a>(&'a self, layer: usize, stored: ViewMut<'a>) -> Vec<Decoding<'a>> {
        let (list, tiles) = (self.list(layer), tiles_of(&self.bytes));
        let start = list.extent(&tiles).start;
        list.decodings(tiles, self.tensor.info.dtype(), (start, *stored), self.destination.bytes())
    }

    fn only(&self, tile: usize) -> Self {
        let bytes = bytes_of(tile..tile + 1, self.tensor.info.bytes());
        let at = bytes.start - self.bytes.start;
        let destination = self.destination.part(at..at + bytes.len());
        Self { tensor: Arc::clone(&self.tensor), bytes, destination }
    }
}

/// What the fills of one plan have in common.
#[derive(Clone)]
pub(super) struct Filler {
    pub(super) device: Device,
    pub(super) priority: Priority,
    pub(super) counters: Counters,
    /// Requests with the same one are served in order.
    pub(super) sequence: Option<u64>,
    pub(super) workspace: Arc<Workspace>,
}

impl Filler {
    fn new_read(&self) -> Request {
        let mut request = Request::new(self.device.engine.gpu(), Direction::Read);
        request.priority = self.priority;
        request
    }

    /// Starts `fills`, whose destinations are apart and all in one place.
    pub(super) fn spawn(&self, fills: Vec<Fill>, after: Option<Arc<Record>>) -> Result<Handle> {
        let mut request = self.new_read();
        request.sequence = self.sequence;
        fills.iter().for_each(|fill| fill.read(0, fill.landing(), false, &mut request));
        let fills = Arc::new(fills);
        let (this, landed) = (self.clone(), Arc::clone(&fills));
        let destinations: Vec<_> = fills.iter().map(|fill| fill.destination.bytes()).collect();
        let finish = move || this.finish(&landed);
        self.device.engine.unordered.spawn_checked(request, &destinations, after, finish)
    }

    fn finish(&self, fills: &[Fill]) -> Result<()> {
        let bytes: usize = fills.iter().map(|fill| fill.bytes.len()).sum();
        let place = fills.first().map_or(Place::Host, |fill| fill.destination.bytes().place());
        let place = self.device.engine.tiles.place_for_decoding(place, bytes);
        self.workspace.with(place, |buffer| {
            let work = OwnedDestination::of_buffer(&self.device.engine, buffer);
            self.decode_landed(fills, work.bytes())?;
            self.read_and_decode(fills, 1, work.bytes())?;
            self.check(fills, work.bytes())
        })?;
        self.counters.read.fetch_add(bytes, Relaxed);
        Ok(())
    }

    fn decode_landed(&self, fills: &[Fill], work: ViewMut<'_>) -> Result<()> {
        let coded = fills.iter().filter(|fill| !fill.lands_plain());
        let mut steps = Vec::new();
        for round in rounds::cut(coded, WORK_BYTES, |fill| fill.stored_len(0)) {
            let (mut copies, mut decodings) = (Vec::new(), Vec::new());
            for (fill, place) in round {
                copies.extend(Decoding::copies(work.part(place.clone()), *fill.landing()));
                decodings.extend(fill.decodings(0, work.part(place)));
            }
            steps.extend([copies, decodings]);
        }
        self.device.engine.tiles.decode(&steps, self.priority)
    }

    /// Does the layers from `first` on. Only a second read has to do the very first.
    fn read_and_decode(&self, fills: &[Fill], first: usize, work: ViewMut<'_>) -> Result<()> {
        let engine = &self.device.engine;
        let depth = fills.iter().map(|fill| fill.tensor.files.len()).max().unwrap_or(0);
        for layer in first..depth {
            let stored = |it: &&Fill| layer < it.tensor.files.len() && it.stored_len(layer) > 0;
            let size = |fill: &&Fill| fill.stored_len(layer);
            for round in rounds::cut(fills.iter().filter(stored), WORK_BYTES, size) {
                let (mut request, mut decodings) = (self.new_read(), Vec::new());
                for (fill, place) in round {
                    fill.read(layer, work.part(place.clone()), first == 0, &mut request);
                    decodings.extend(fill.decodings(layer, work.part(place)));
                }
                engine.unordered.run_at_once(request)?.total()?;
                engine.tiles.decode(&[decodings], self.priority)?;
            }
        }
        Ok(())
    }

    /// A tile that does not match is read once more.
    fn check(&self, fills: &[Fill], work: ViewMut<'_>) -> Result<()> {
        let checks = &self.device.engine.checks;
        let checked: Vec<_> = fills.iter().filter(|fill| fill.tensor.checksums.is_some()).collect();
        for (fill, tile) in self.mismatches(&checked)? {
            checks.note_reread();
            let again = [fill.only(tile)];
            self.read_and_decode(&again, 0, work)?;
            if !self.mismatches(&[&again[0]])?.is_empty() {
                checks.note_failure();
                return Err(fill.tensor.info.mismatch(tile));
            }
        }
        let bytes = checked.iter().map(|fill| fill.bytes.len() as u64).sum();
        checks.note_match(bytes);
        self.counters.checked.fetch_add(bytes, Relaxed);
        Ok(())
    }

    fn mismatches<'a>(&self, fills: &[&'a Fill]) -> Result<Vec<(&'a Fill, usize)>> {
        let views: Vec<_> = fills.iter().map(|fill| *fill.destination.bytes()).collect();
        let mut mismatches = Vec::new();
        for (fill, found) in
            fills.iter().zip(input::checksums(&self.device, &views, self.priority)?)
        {
            let expected = fill.tensor.checksums.as_deref().unwrap_or_default();
            let tiles = (fill.bytes.start / TILE_BYTES..).zip(found);
            let differing = tiles.filter(|(tile, found)| expected[*tile] != *found);
            mismatches.extend(differing.map(|(tile, _)| (*fill, tile)));
        }
        Ok(mismatches)
    }
}
