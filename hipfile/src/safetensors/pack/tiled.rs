//! A packed tensor whose files are open.
//!
//! It is also a store of the tensor's plain bytes, which decodes and checks tiles on the thread that
//! reads them. That serves what cannot wait for a kernel: streams, tables and forked processes.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::crc::{self, CheckCounters};
use hipfile_core::base::{Direction, HostBytes};
use hipfile_core::store::{Demand, Run, Session, Stopped, Store, StoreId};
use hipfile_core::tiles::{self, TILE_BYTES};

use super::format::TileList;
use super::{bytes_of, tiles_of};
use crate::safetensors::slice::cut_at;
use crate::safetensors::{Checking, Model, TensorInfo, parsed};
use crate::{CachePolicy, Error, RegisteredFile, Result};

/// A thread decodes at most this much at once.
const WINDOW_BYTES: usize = 16 * TILE_BYTES;

/// A tensor's tiles in one of its model's files. Each layer after the first is a delta's.
#[derive(Clone, Debug)]
pub(in crate::safetensors) struct Layer {
    pub(in crate::safetensors) shard: usize,
    pub(in crate::safetensors) list: Arc<TileList>,
}

#[derive(Debug)]
pub(in crate::safetensors) struct Tiled {
    pub(super) info: TensorInfo,
    /// One for each layer.
    pub(super) files: Vec<RegisteredFile>,
    /// It is `None` if checking is off.
    pub(super) checksums: Option<Arc<[u32]>>,
    checks: Arc<CheckCounters>,
    name: Arc<Path>,
    id: StoreId,
}

impl Tiled {
    /// `file_of` opens a shard. Mismatches are counted in `checks`.
    pub(in crate::safetensors) fn open(
        info: &TensorInfo,
        checking: Checking,
        checks: Arc<CheckCounters>,
        mut file_of: impl FnMut(usize) -> Result<RegisteredFile>,
    ) -> Result<Arc<Self>> {
        let files: Vec<_> =
            info.layers.iter().map(|it| file_of(it.shard)).collect::<Result<_>>()?;
        let name = files[files.len() - 1].backing.name();
        let checksums = info.checksums(checking)?.cloned();
        Ok(Arc::new(Self {
            info: info.clone(),
            files,
            checksums,
            checks,
            name,
            id: StoreId::unique(),
        }))
    }

    /// For reads that belong to no device.
    pub(in crate::safetensors) fn of(
        model: &Model,
        info: &TensorInfo,
        checking: Checking,
    ) -> Result<Arc<Self>> {
        Self::open(info, checking, Arc::default(), |shard| model.file(shard))
    }

    /// A file that has the plain bytes at the tensor's offset.
    pub(in crate::safetensors) fn as_file(self: &Arc<Self>) -> Result<RegisteredFile> {
        RegisteredFile::remote(Arc::clone(self) as _)
    }

    /// Gives `take` each part of these plain bytes in turn, with its place among them.
    pub(in crate::safetensors) fn read(
        &self,
        bytes: Range<usize>,
        window: &mut Window,
        mut take: impl FnMut(Range<usize>, &[u8]),
    ) -> Result<()> {
        for part in cut_at(WINDOW_BYTES, bytes.clone()) {
            if part.start < window.start || window.start + window.bytes.len() < part.end {
                let tiles = tiles_of(&part);
                *window = Window { start: tiles.start * TILE_BYTES, bytes: self.checked(tiles)? };
            }
            let plain = &window.bytes[part.start - window.start..][..part.len()];
            take(part.start - bytes.start..part.end - bytes.start, plain);
        }
        Ok(())
    }

    fn checked(&self, tiles: Range<usize>) -> Result<Vec<u8>> {
        let mut plain = self.decoded(&tiles)?;
        let Some(checksums) = &self.checksums else { return Ok(plain) };
        for (number, tile) in tiles.zip(plain.chunks_mut(TILE_BYTES)) {
            if crc::of(tile) != checksums[number] {
                self.checks.note_reread();
                tile.copy_from_slice(&self.decoded(&(number..number + 1))?);
                if crc::of(tile) != checksums[number] {
                    self.checks.note_failure();
                    return Err(self.info.mismatch(number));
                }
            }
        }
        Ok(plain)
    }

    fn decoded(&self, tiles: &Range<usize>) -> Result<Vec<u8>> {
        let mut plain = vec![0; bytes_of(tiles.clone(), self.info.bytes()).len()];
        let width = self.info.dtype().elements().width;
        for (Layer { list, .. }, file) in self.info.layers.iter().zip(&self.files) {
            let extent = list.extent(tiles);
            let mut stored = vec![0; (extent.end - extent.start) as usize];
            parsed::read_now(file, extent.start, &mut stored)?;
            for (tile, plain) in list.tiles[tiles.clone()].iter().zip(plain.chunks_mut(TILE_BYTES))
            {
                let stored = &stored[(tile.offset - extent.start) as usize..][..tile.form.size];
                tiles::decode(tile.form.coding, width, stored, plain);
            }
        }
        Ok(plain)
    }

    /// The file of a layer. The page cache may be at fault, so a second read goes around it.
    pub(super) fn file(&self, layer: usize, is_second_read: bool) -> RegisteredFile {
        let file = &self.files[layer];
        if is_second_read { file.with_cache_policy(CachePolicy::Bypass) } else { file.clone() }
    }
}

/// The tiles that were decoded last, which the next of several short reads often needs too.
#[derive(Default)]
pub(in crate::safetensors) struct Window {
    start: usize,
    bytes: Vec<u8>,
}

impl Store for Tiled {
    fn name(&self) -> Option<&Arc<Path>> {
        Some(&self.name)
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()> {
        let end = u128::from(offset) + reach;
        let is_inside = offset >= self.info.offset() && end <= self.current_len()?.into();
        match direction {
            Direction::Write => Err(Error::ReadOnly),
            Direction::Read => is_inside.then_some(()).ok_or(Error::UnexpectedEof),
        }
    }

    fn current_len(&self) -> Result<u64> {
        Ok(self.info.offset() + self.info.bytes() as u64)
    }

    fn alignment(&self) -> usize {
        1
    }

    fn open_session(self: Arc<Self>, _: Demand) -> Box<dyn Session> {
        Box::new(Decoder(self))
    }
}

#[derive(Debug)]
struct Decoder(Arc<Tiled>);

impl Decoder {
    fn fill(&self, run: Run<'_>, window: &mut Window) -> Result<usize, Stopped> {
        let stopped = |cause| Stopped { done: 0, cause };
        let HostBytes::Destination(target) = run.bytes else {
            return Err(stopped(Error::ReadOnly));
        };
        let start = (run.offset - self.0.info.offset()) as usize;
        let take = |place, plain: &[u8]| target.slice(place).copy_from_slice(plain);
        self.0.read(start..start + target.size(), window, take).map_err(stopped)?;
        Ok(target.size())
    }
}

impl Session for Decoder {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        self.fill(run, &mut Window::default())
    }

    fn transfer_each(
        &self,
        runs: &[Run<'_>],
        ended: &mut dyn FnMut(usize, Result<usize, Stopped>),
    ) {
        let mut window = Window::default();
        for (index, run) in runs.iter().enumerate() {
            ended(index, self.fill(*run, &mut window));
        }
    }
}
