//! Codes tiles with the CPUs. One that is not in host memory is copied to the heap and back.
#![allow(unsafe_code)]

use std::sync::Arc;

use hipfile_tiles::{self as tiles, Form};

use super::{Decoding, Encoding};
use crate::base::error::Result;
use crate::base::{HostAddress, HostBytes, Priority, Readable, Writable, cancel, cpus, parallel};
use crate::engine::Unordered;
use crate::engine::copies::pageable_request;
use crate::order::{Operand, View, ViewMut};

/// A cancellation is noticed after each CPU has done this many tiles.
const TILES_IN_TURN: usize = 64;

pub(super) struct OnCpus<'a> {
    pub(super) unordered: &'a Arc<Unordered>,
    pub(super) priority: Priority,
}

impl OnCpus<'_> {
    pub(super) fn each<Tile: Sync, T: Send>(
        &self,
        tiles: &[Tile],
        code: impl Fn(&Self, &Tile) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let threads = cpus::less_those_kept(cpus::available());
        let mut results = Vec::with_capacity(tiles.len());
        for tiles in tiles.chunks(threads * TILES_IN_TURN) {
            cancel::check()?;
            results.extend(parallel::try_map(tiles, threads, |tile| code(self, tile))?);
        }
        Ok(results)
    }

    pub(super) fn decode(&self, tile: &Decoding<'_>) -> Result<()> {
        let Decoding { coding, width, stored, plain } = *tile;
        if let Some((plain, stored)) = plain.writable_on_host().zip(stored.on_host()) {
            plain.fill_from(stored, |stored, plain| tiles::decode(coding, width, stored, plain));
            return Ok(());
        }
        let mut bytes =
            if coding.needs_base() { self.fetch(*plain)? } else { vec![0; plain.size()] };
        tiles::decode(coding, width, &self.fetch(stored)?, &mut bytes);
        self.upload(plain, &bytes)
    }

    pub(super) fn encode(&self, tile: &Encoding<'_>) -> Result<Form> {
        let plain = self.fetch(tile.plain)?;
        let base = tile.base.map(|base| self.fetch(base)).transpose()?;
        let Some((wanted, place)) = tile.stored else {
            return Ok(tiles::measure(&plain, base.as_deref(), tile.elements));
        };
        let mut stored = Vec::with_capacity(place.size());
        let form = tiles::encode(&plain, base.as_deref(), tile.elements, &mut stored);
        if form == wanted {
            self.upload(place, &stored)?;
        }
        Ok(form)
    }

    fn fetch(&self, from: View<'_>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; from.size()];
        self.download(from, &mut bytes).map(|()| bytes)
    }

    pub(super) fn download(&self, from: View<'_>, to: &mut [u8]) -> Result<()> {
        assert_eq!(from.size(), to.len(), "the two ends of a copy differ in length");
        // SAFETY: the borrow keeps the bytes to us until the copy has ended.
        let to = unsafe { Writable::new(HostAddress(to.as_mut_ptr() as usize), to.len()) };
        let Some(from) = from.on_host() else {
            return self.run(HostBytes::Destination(to), Operand::Source(from));
        };
        to.copy_from(from);
        Ok(())
    }

    pub(super) fn upload(&self, to: ViewMut<'_>, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), to.size(), "the two ends of a copy differ in length");
        // SAFETY: the borrow keeps the bytes until the copy has ended.
        let from = unsafe { Readable::new(HostAddress(from.as_ptr() as usize), from.len()) };
        let Some(to) = to.writable_on_host() else {
            return self.run(HostBytes::Source(from), Operand::Destination(to));
        };
        to.copy_from(from);
        Ok(())
    }

    /// Returns only once no byte can move.
    fn run(&self, heap: HostBytes<'static>, operand: Operand<'_>) -> Result<()> {
        let mut request = pageable_request(heap, operand)?;
        request.priority = self.priority;
        self.unordered.run_at_once(request)?.total().map(drop)
    }
}
