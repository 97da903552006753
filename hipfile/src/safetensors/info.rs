//! What a file's header says of a tensor.

use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error;
use hipfile_core::base::url::Discreet;

use super::checksums::{FIELD, Stored};
use super::header::malformed;
use super::json::Header;
use super::pack::format::{Packing, TileList};
use super::pack::tiled::Layer;
use super::{Checking, Dtype};
use crate::{Error, Result};

/// The offsets of packed tensors count from here. No file reaches it, so a program that reads a tensor
/// at its offset gets an error, and not the wrong bytes.
const PACKED_DATA_START: u64 = 1 << 62;

/// How a file holds its tensors.
pub(super) enum Data {
    Plain { start: u64 },
    Packed(Packing),
}

/// A tensor on disk.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    path: Discreet,
    pub(super) shard: usize,
    pub(super) offset: u64,
    checksums: Stored,
    /// A plain tensor has none.
    pub(super) layers: Vec<Layer>,
}

impl TensorInfo {
    /// Those of a model's `shard`, in the order in which they lie.
    pub(super) fn all_of(path: &Path, shard: usize, header: &mut Header, data: &Data) -> Vec<Self> {
        let path = Discreet::new(path);
        let (start, lists) = match data {
            Data::Plain { start } => (*start, None),
            Data::Packed(packing) => (PACKED_DATA_START, Some(&packing.by_name)),
        };
        let layer = |list: &Arc<TileList>| Layer { shard, list: Arc::clone(list) };
        let described = header.tensors.tensors().into_iter().map(|(name, info)| Self {
            checksums: header.checksums.remove(&name).unwrap_or(Stored::Absent),
            layers: lists.and_then(|lists| lists.get(&name)).map(layer).into_iter().collect(),
            name,
            dtype: Dtype(info.dtype),
            shape: info.shape.clone(),
            bytes: info.data_offsets.1 - info.data_offsets.0,
            path: path.clone(),
            shard,
            offset: start + info.data_offsets.0 as u64,
        });
        let mut tensors: Vec<_> = described.collect();
        tensors.sort_unstable_by(|a, b| {
            (a.offset, a.bytes, &a.name).cmp(&(b.offset, b.bytes, &b.name))
        });
        tensors
    }

    /// Makes a delta's tensor the result of changing `base`.
    pub(super) fn lay_over(&mut self, base: &Self) {
        let mut layers = base.layers.clone();
        if layers.is_empty() {
            let list = Arc::new(TileList::plain(base.offset, base.bytes));
            layers.push(Layer { shard: base.shard, list });
        }
        layers.append(&mut self.layers);
        (self.layers, self.shard) = (layers, base.shard);
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its size along each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The file that holds it, or its URL.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where its first byte lies in that file. The rest follow in row-major order. A
    /// [packed](Self::is_packed) tensor has no such place, and its offset is past the end of any file.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether it is [packed](super::Target::packed), or comes from a [delta](super::OpenOptions::delta).
    pub fn is_packed(&self) -> bool {
        !self.layers.is_empty()
    }

    /// Where its stored bytes start, in the file of its `shard`.
    pub(super) fn stored_offset(&self) -> u64 {
        let first = self.layers.first().map(|layer| layer.list.tiles.first());
        first.map_or(self.offset, |tile| tile.map_or(0, |tile| tile.offset))
    }

    /// Whether it was saved with checksums, which a load then [checks](Checking).
    pub fn has_checksums(&self) -> bool {
        !matches!(self.checksums, Stored::Absent)
    }

    /// The checksum of each block, if it has them and they are to be checked.
    pub(super) fn checksums(&self, checking: Checking) -> Result<Option<&Arc<[u32]>>> {
        match &self.checksums {
            _ if checking == Checking::Off => Ok(None),
            Stored::Absent => Ok(None),
            Stored::Blocks(blocks) => Ok(Some(blocks)),
            Stored::Damaged => {
                let cause = malformed(format_args!(
                    "the checksums of {:?}, in its field {FIELD}, are damaged; \
                     it can be loaded with checking off",
                    self.name
                ));
                Err(error::file("load", self.path(), cause))
            }
        }
    }

    /// The tensor that `chunk` is a part of, as if it were at the start of a file.
    #[cfg(feature = "__internals")]
    pub(super) fn of_whole(chunk: &Self, shape: &[usize], bytes: usize) -> Self {
        Self { shape: shape.into(), bytes, offset: 0, checksums: Stored::Absent, ..chunk.clone() }
    }

    /// The error for one of its blocks.
    pub(super) fn mismatch(&self, block: usize) -> Error {
        let stored = match self.layers.last() {
            Some(layer) => layer.list.extent(&(block..block + 1)),
            None => TileList::plain(self.offset, self.bytes).extent(&(block..block + 1)),
        };
        error::checksum(self.path(), &self.name, block, stored)
    }
}
