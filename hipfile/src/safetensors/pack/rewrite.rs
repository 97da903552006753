//! Writes a model in another form, in bounded memory: plain, packed, or as a delta from another.
//!
//! A head comes first and has each tile's size, so the model is read twice unless the form is plain.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use hipfile_core::device::Place;
use hipfile_core::order::View;
use hipfile_core::store::Sums;
use safetensors::tensor::TensorInfo as Description;

use super::format::{self, Entry, MAGIC};
use super::input::{self, Input, Tiles};
use super::output::Output;
use super::version::Described;
use crate::safetensors::catalog::Stored;
use crate::safetensors::header::{Content, PREFIX};
use crate::safetensors::parsed::{self, ParsedFile};
use crate::safetensors::save::{self, Style};
use crate::safetensors::walk::{self, Piece, WINDOW_BYTES};
use crate::safetensors::{Checking, LoadPlan, Model, TensorInfo, Version, delta, names};
use crate::{CachePolicy, Device, Priority, RegisteredFile, Result, WriteBatch, operand};

const PRIORITY: Priority = Priority::Normal;

/// Whether a file is packed, or is a delta.
pub fn is_packed(file: &RegisteredFile) -> Result<bool> {
    Ok(file.len()? >= MAGIC.len() as u64 && parsed::read_exact(file, &[], 0, MAGIC.len())? == MAGIC)
}

/// Whether a file that is saved at `path` is packed by default.
pub fn is_named_packed(path: &Path) -> bool {
    names::is_packed(path)
}

/// A model, and the header that its new file is to have.
#[derive(Debug)]
pub struct Rewrite {
    device: Device,
    model: Model,
    /// Indexes of its tensors, in the header's order.
    order: Vec<usize>,
    json: Vec<u8>,
    /// What the new file is a delta from, and that model's version.
    base: Option<(Model, Version)>,
}

impl Rewrite {
    /// For the file that was opened at `path`. It keeps its header as it is.
    pub fn of_file(device: &Device, path: &Path, file: &RegisteredFile) -> Result<Self> {
        let parsed = ParsedFile::of(path, file.clone(), &[])?;
        let json = match &parsed.content {
            Content::Packed { packing, .. } => packing.json.clone(),
            Content::Tensors { data_start, .. } => {
                parsed::read_exact(file, &[], PREFIX, (data_start - PREFIX) as usize)?
            }
            Content::Index(_) => Vec::new(),
        };
        let model = Model::from_tensors(path, parsed)?;
        let order = (0..model.tensors().len()).collect();
        Ok(Self { device: device.clone(), model, order, json, base: None })
    }

    /// For the one file that a save of the model's tensors would write.
    pub fn of_model(device: &Device, model: Model) -> Result<Self> {
        let tensors = model.tensors();
        let mut order: Vec<_> = (0..tensors.len()).collect();
        order
            .sort_by_key(|index| (Reverse(tensors[*index].dtype().bits()), tensors[*index].name()));
        let (checksums, mut sums, mut end) = (checksums_of(device, &model)?, Sums::default(), 0);
        let entry = |index: &usize| {
            let tensor = &tensors[*index];
            let data_offsets = (end, end + tensor.bytes());
            end += tensor.bytes();
            let info =
                Description { dtype: tensor.dtype().0, shape: tensor.shape().into(), data_offsets };
            let position = sums.push_summed(tensor.bytes(), &checksums[*index]);
            save::Entry { name: tensor.name().into(), info, position }
        };
        let entries: Vec<_> = order.iter().map(entry).collect();
        let json = save::header(Style::Aligned, model.metadata(), &entries, Some(&sums))?
            .split_off(PREFIX as usize);
        Ok(Self { device: device.clone(), model, order, json, base: None })
    }

    /// For the delta from `old` to `new`.
    pub fn of_delta(device: &Device, old: Model, new: Model) -> Result<Self> {
        let checksums = checksums_of(device, &old)?;
        let described =
            old.tensors().iter().zip(&checksums).map(|(info, it)| Described::of(info, it));
        let version = Version::of(described.collect());
        let tensors = new.tensors();
        let mut order: Vec<_> = (0..tensors.len()).collect();
        order.sort_by_key(|index| tensors[*index].name());
        let described: Vec<_> =
            order.iter().map(|index| Described::of(&tensors[*index], &[])).collect();
        let json = delta::json_of(new.metadata(), &described)?;
        Ok(Self { device: device.clone(), model: new, order, json, base: Some((old, version)) })
    }

    /// The size of the model's tensors, which is what progress adds up to.
    pub fn bytes(&self) -> u64 {
        self.model.tensors().iter().map(|info| info.bytes() as u64).sum()
    }

    fn tensors(&self) -> Vec<Stored<'_>> {
        let model = &self.model;
        self.order.iter().map(|index| Stored { model, info: &model.tensors()[*index] }).collect()
    }

    /// Fills an empty `file` from its start to its end, as safetensors, and gives its length.
    pub fn write_plain(&self, file: &RegisteredFile, mut progress: impl FnMut(u64)) -> Result<u64> {
        let header = [&(self.json.len() as u64).to_le_bytes()[..], &self.json].concat();
        let mut buffer = self.device.alloc_host(header.len())?;
        buffer.as_mut_slice()?.copy_from_slice(&header);
        file.write_all_at(&buffer, 0)?;
        let mut end = header.len() as u64;
        walk::walk(&self.device, &self.tensors(), |window, read| {
            read?;
            let (mut batch, start) = (WriteBatch::new(&self.device), end);
            for Piece { bytes, at, .. } in &window.pieces {
                batch.write_at(file, window.buffer.slice(*at..at + bytes.len())?, end);
                end += bytes.len() as u64;
            }
            batch.run()?.total().map(|_| progress(end - start))
        })?;
        Ok(end)
    }

    /// The same as a packed file, which is a delta if it has a base.
    pub fn write_packed(
        &self,
        file: &RegisteredFile,
        mut progress: impl FnMut(u64),
    ) -> Result<u64> {
        let mut entries: Vec<Entry> = Vec::new();
        self.each_window(|tiles| {
            let checksums = |views: Vec<_>| {
                input::checksums(&self.device, &views, PRIORITY).map(|it| it.concat())
            };
            let plain = checksums(tiles.iter().map(|it| it.plain).collect())?;
            let bases = checksums(tiles.iter().filter_map(|it| it.base).collect())?;
            entries.extend(
                Input::new(&self.device, PRIORITY, tiles.iter().copied()).measure(plain, bases)?,
            );
            progress(plain_bytes(tiles) / 2);
            Ok(())
        })?;
        let head =
            format::head(&self.json, self.base.as_ref().map(|(_, version)| *version), &entries);
        let len = format::file_len(&head, &entries);
        let mut output = Output::new(&self.device, PRIORITY, file, len, Place::Host)?;
        output.push_bytes(&head)?;
        let mut rest = &entries[..];
        self.each_window(|tiles| {
            let input = Input::new(&self.device, PRIORITY, tiles.iter().copied());
            let own;
            (own, rest) = rest.split_at(input.len());
            output.push_tiles(&input, own)?;
            // A tile that has changed since it was measured may still have its size.
            input.check_unchanged(own)?;
            progress(plain_bytes(tiles).div_ceil(2));
            Ok(())
        })?;
        output.finish().map(|()| len as u64)
    }

    /// Gives `visit` the model's tiles in order, some at a time, with those of the base.
    fn each_window(&self, mut visit: impl FnMut(&[Tiles<'_>]) -> Result<()>) -> Result<()> {
        let mut bases = self.device.alloc_host::<u8>(WINDOW_BYTES)?;
        walk::walk(&self.device, &self.tensors(), |window, read| {
            read?;
            if let Some((old, _)) = &self.base {
                let (mut plan, all) = (LoadPlan::new(old, &self.device), bases.slice_mut(..)?);
                plan.set_cache_policy(CachePolicy::NoReuse);
                for Piece { tensor, bytes, at, .. } in &window.pieces {
                    if let Some(base) = self.base_of(tensor.info) {
                        plan.read_bytes(base, bytes.clone(), all.slice(*at..at + bytes.len())?)?;
                    }
                }
                plan.run()?;
            }
            let (new, old) = (window.buffer.slice(..)?, bases.slice(..)?);
            let (new, old) = (operand::view(&new).bytes, operand::view(&old).bytes);
            let tiles = window.pieces.iter().map(|piece| Tiles {
                dtype: piece.tensor.info.dtype(),
                plain: place_of(piece, new),
                base: self.base_of(piece.tensor.info).map(|_| place_of(piece, old)),
            });
            visit(&tiles.collect::<Vec<_>>())
        })
    }

    fn base_of(&self, info: &TensorInfo) -> Option<&TensorInfo> {
        let base = self.base.as_ref()?.0.get(info.name())?;
        ((base.dtype(), base.shape()) == (info.dtype(), info.shape())).then_some(base)
    }
}

fn place_of<'a>(piece: &Piece<'_>, window: View<'a>) -> View<'a> {
    window.part(piece.at..piece.at + piece.bytes.len())
}

fn plain_bytes(tiles: &[Tiles<'_>]) -> u64 {
    tiles.iter().map(|it| it.plain.size() as u64).sum()
}

/// Those of each tensor. One that has none is read and summed.
fn checksums_of(device: &Device, model: &Model) -> Result<Vec<Vec<u32>>> {
    let unsummed = model.tensors().iter().filter(|info| !info.has_checksums());
    let unsummed: Vec<_> = unsummed.map(|info| Stored { model, info }).collect();
    let mut taken = BTreeMap::<_, Vec<u32>>::new();
    walk::walk(device, &unsummed, |window, read| {
        read?;
        let all = window.buffer.slice(..)?;
        let views: Vec<_> =
            window.pieces.iter().map(|it| place_of(it, operand::view(&all).bytes)).collect();
        for (piece, checksums) in
            window.pieces.iter().zip(input::checksums(device, &views, PRIORITY)?)
        {
            taken.entry(piece.tensor.info.name()).or_default().extend(checksums);
        }
        Ok(())
    })?;
    let of = |info: &TensorInfo| {
        let stored = info.checksums(Checking::Auto)?.map(|stored| stored.to_vec());
        Ok(stored.or_else(|| taken.remove(info.name())).unwrap_or_default())
    };
    model.tensors().iter().map(of).collect()
}
