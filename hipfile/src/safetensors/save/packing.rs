//! One image as a packed file. Its pieces are at rest, and its checksums have been taken.

use std::ops::Range;

use hipfile_core::order::View;
use hipfile_core::tiles::TILE_BYTES;

use super::image::{Image, Piece};
use super::{Target, private_copy};
use crate::safetensors::Dtype;
use crate::safetensors::header::PREFIX;
use crate::safetensors::pack::format::{self, Entry};
use crate::safetensors::pack::input::{self, Input, Tiles};
use crate::safetensors::pack::output::Output;
use crate::safetensors::slice::cut_at;
use crate::view::{self, OwnedView};
use crate::{Device, Priority, RegisteredFile, Result};

/// Has the device get ready, if these images are to be packed.
pub(super) fn expect(device: &Device, target: &Target, images: &[Image]) {
    if target.is_packed {
        let pieces = images.iter().flat_map(|image| &image.pieces);
        let bytes = input::bytes_on_device(pieces.map(|piece| piece.bytes.view().bytes));
        device.engine.tiles.expect_encoding(bytes);
    }
}

pub(super) struct Packed<'a> {
    device: &'a Device,
    priority: Priority,
    tiles: Vec<(Dtype, OwnedView)>,
    entries: Vec<Entry>,
    head: Vec<u8>,
}

impl<'a> Packed<'a> {
    pub(super) fn measure(device: &'a Device, image: &Image, priority: Priority) -> Result<Self> {
        let (tiles, entries, head) = Default::default();
        let mut packed = Self { device, priority, tiles, entries, head };
        let mut checksums = Vec::new();
        for tensor in &image.tensors {
            let start = tensor.info.data_offsets.0;
            for bytes in cut_at(TILE_BYTES, 0..tensor.bytes()) {
                let tile = packed.gather(&image.pieces, start + bytes.start..start + bytes.end)?;
                packed.tiles.push((Dtype(tensor.info.dtype), tile));
            }
            checksums
                .extend(image.sums.iter().flat_map(|it| it.of(tensor.position, tensor.bytes())));
        }
        packed.entries = packed.input().measure(checksums, [])?;
        packed.head = format::head(&image.header()?[PREFIX as usize..], None, &packed.entries);
        Ok(packed)
    }

    /// These bytes of the file's data. They are copied if a snapshot has cut them in two.
    fn gather(&self, pieces: &[Piece], bytes: Range<usize>) -> Result<OwnedView> {
        let first = pieces.partition_point(|piece| piece.offset <= bytes.start) - 1;
        let touched = pieces[first..].iter().take_while(|piece| piece.offset < bytes.end);
        let parts: Vec<_> = touched.map(|piece| share_of(piece, &bytes)).collect();
        if let [only] = parts[..] {
            return Ok(OwnedView::of(view::View { bytes: only, ..pieces[first].bytes.view() }));
        }
        let (mut copy, mut done) = (vec![0; bytes.len()], 0);
        for part in parts {
            self.device.engine.tiles.download(
                part,
                &mut copy[done..][..part.size()],
                self.priority,
            )?;
            done += part.size();
        }
        private_copy(self.device, &copy)
    }

    fn input(&self) -> Input<'_> {
        let tiles = self.tiles.iter();
        let tiles = tiles.map(|(dtype, tile)| Tiles {
            dtype: *dtype,
            plain: tile.view().bytes,
            base: None,
        });
        Input::new(self.device, self.priority, tiles)
    }

    pub(super) fn file_len(&self) -> usize {
        format::file_len(&self.head, &self.entries)
    }

    pub(super) fn write(&self, file: &RegisteredFile) -> Result<()> {
        let input = self.input();
        let mut output =
            Output::new(self.device, self.priority, file, self.file_len(), input.place())?;
        output.push_bytes(&self.head)?;
        output.push_tiles(&input, &self.entries)?;
        output.finish()
    }
}

/// What a piece has of these bytes of the file's data.
fn share_of<'a>(piece: &'a Piece, bytes: &Range<usize>) -> View<'a> {
    let all = piece.bytes.view().bytes;
    all.part(bytes.start.saturating_sub(piece.offset)..all.size().min(bytes.end - piece.offset))
}
