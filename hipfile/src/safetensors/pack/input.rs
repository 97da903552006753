//! Tensors in memory as tiles, and what a head says of those. Nothing here waits for other work.

use std::sync::Arc;

use hipfile_core::base::{crc, error};
use hipfile_core::device::Place;
use hipfile_core::engine::{Encoding, Part};
use hipfile_core::order::{View, ViewMut};
use hipfile_core::store::Sums;
use hipfile_core::tiles::{Form, TILE_BYTES};

use super::format::Entry;
use crate::safetensors::Dtype;
use crate::safetensors::slice::cut_at;
use crate::{Device, Error, Priority, Result};

/// The checksums of each view's blocks.
pub(crate) fn checksums(
    device: &Device,
    views: &[View<'_>],
    priority: Priority,
) -> Result<Vec<Vec<u32>>> {
    let mut sums = Sums::default();
    let parts: Vec<_> =
        views.iter().map(|it| Part { bytes: *it, position: sums.push(it.size()) }).collect();
    let sums = Arc::new(sums);
    let filled: Vec<_> = parts.iter().filter(|part| part.bytes.size() > 0).copied().collect();
    device.engine.checksums.expect(bytes_on_device(views.iter().copied()));
    device.engine.checksums.add(&sums, &filled, priority)?;
    Ok(parts.iter().map(|part| sums.of(part.position, part.bytes.size()).collect()).collect())
}

/// The checksum of some bytes, whose own is `earlier`, and then `view`.
pub(in crate::safetensors) fn checksum_after(
    earlier: u32,
    device: &Device,
    view: View<'_>,
    priority: Priority,
) -> Result<u32> {
    let blocks =
        cut_at(TILE_BYTES, 0..view.size()).zip(checksums(device, &[view], priority)?.concat());
    Ok(blocks.fold(earlier, |all, (block, own)| crc::shifted(all, block.len() as u64) ^ own))
}

pub(in crate::safetensors) fn bytes_on_device<'a>(views: impl Iterator<Item = View<'a>>) -> usize {
    views.filter(|view| view.place() == Place::Device).map(|view| view.size()).sum()
}

/// Whole tiles of one tensor.
#[derive(Clone, Copy)]
pub(in crate::safetensors) struct Tiles<'a> {
    pub(in crate::safetensors) dtype: Dtype,
    pub(in crate::safetensors) plain: View<'a>,
    /// The same tiles of the tensor that they take the place of.
    pub(in crate::safetensors) base: Option<View<'a>>,
}

/// Tiles that are to be stored one after another.
pub(in crate::safetensors) struct Input<'a> {
    device: &'a Device,
    priority: Priority,
    tiles: Vec<Encoding<'a>>,
}

impl<'a> Input<'a> {
    pub(in crate::safetensors) fn new(
        device: &'a Device,
        priority: Priority,
        all: impl IntoIterator<Item = Tiles<'a>>,
    ) -> Self {
        let cut = |Tiles { dtype, plain, base }: Tiles<'a>| {
            cut_at(TILE_BYTES, 0..plain.size()).map(move |bytes| Encoding {
                elements: dtype.elements(),
                plain: plain.part(bytes.clone()),
                base: base.map(|base| base.part(bytes)),
                stored: None,
            })
        };
        Self { device, priority, tiles: all.into_iter().flat_map(cut).collect() }
    }

    #[cfg(feature = "__internals")]
    pub(in crate::safetensors) fn len(&self) -> usize {
        self.tiles.len()
    }

    fn bytes_on_device(&self) -> usize {
        bytes_on_device(self.tiles.iter().map(|tile| tile.plain))
    }

    /// Where their stored form is best put.
    pub(in crate::safetensors) fn place(&self) -> Place {
        let uses_kernel = self.bytes_on_device() > 0 && self.device.engine.tiles.has_encoder();
        if uses_kernel { Place::Device } else { Place::Host }
    }

    /// The entries for tiles that have these checksums. There is one in `bases` for each that has a base.
    pub(in crate::safetensors) fn measure(
        &self,
        checksums: impl IntoIterator<Item = u32>,
        bases: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<Entry>> {
        self.device.engine.tiles.wait_for_encoder(self.bytes_on_device());
        let forms = self.device.engine.tiles.encode(&self.tiles, self.priority)?;
        let mut bases = bases.into_iter();
        let entry = |((tile, form), checksum): ((&Encoding<'_>, Form), u32)| Entry {
            form,
            checksum,
            base: tile.base.and_then(|_| bases.next()),
        };
        Ok(self.tiles.iter().zip(forms).zip(checksums).map(entry).collect())
    }

    /// Writes the tiles from `first` on, which were measured to have these entries, to the start of `stored`.
    pub(in crate::safetensors) fn encode(
        &self,
        first: usize,
        entries: &[Entry],
        stored: ViewMut<'_>,
    ) -> Result<()> {
        let mut end = 0;
        let place = |(tile, Entry { form, .. }): (&Encoding<'a>, &Entry)| {
            end += form.padded_size();
            Encoding { stored: Some((*form, stored.part(end - form.padded_size()..end))), ..*tile }
        };
        let mut tiles: Vec<_> = self.tiles[first..].iter().zip(entries).map(place).collect();
        let wanted = |tile: &Encoding<'_>| tile.stored.map(|(form, _)| form);
        tiles.retain(|tile| wanted(tile).is_some_and(|form| form.size > 0));
        let forms = self.device.engine.tiles.encode(&tiles, self.priority)?;
        forms.into_iter().eq(tiles.iter().filter_map(wanted)).then_some(()).ok_or_else(changed)
    }

    /// Fails unless the tiles, and their bases, still have the checksums of these entries.
    #[cfg(feature = "__internals")]
    pub(in crate::safetensors) fn check_unchanged(&self, entries: &[Entry]) -> Result<()> {
        let views: Vec<_> =
            self.tiles.iter().flat_map(|it| [Some(it.plain), it.base]).flatten().collect();
        let expected = entries.iter().flat_map(|it| [Some(it.checksum), it.base]).flatten();
        expected
            .eq(checksums(self.device, &views, self.priority)?.concat())
            .then_some(())
            .ok_or_else(changed)
    }
}

fn changed() -> Error {
    error::invalid("checkpoint", "one of its tensors has changed while it was being packed")
}
