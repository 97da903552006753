//! Makes a plain model out of a checkpoint of any number of ranks.
//!
//! Each chunk is read and checked a window at a time, and its rows are written to their places. The
//! new checksums are summed from the same windows, so the header is written last.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hipfile_core::base::{Readable, Use, error, url};
use hipfile_core::store::Sums;

use super::catalog::{Catalog, Nesting, Stored, Value};
use super::save::{self, Entry, Style};
use super::slice::{self, Grid};
use super::walk::{self, Window};
use super::{TensorInfo, TensorSlice};
use crate::checkpoint::{Layout, directory};
use crate::{Device, Draft, RegisteredFile, Result, WriteBatch};

const FILE: &str = "model.safetensors";

/// The key of a training state that is taken for its model.
const USUAL_KEY: &str = "model";

/// What `torch.compile` and activation checkpointing put into a parameter's name.
const WRAPPERS: [&str; 2] = ["_orig_mod", "_checkpoint_wrapped_module"];

/// What `DistributedDataParallel` puts before every name.
const DDP_PREFIX: &str = "module.";

/// Rows can be as short as one element, so a window's writes are made this many at a time.
const MOST_WRITES: usize = 1 << 16;

/// The tensors that are to be exported, and where each of their bytes goes.
#[derive(Debug)]
pub struct Export<'a> {
    entries: Vec<Entry>,
    sums: Sums,
    chunks: Vec<Stored<'a>>,
    /// One for each chunk.
    places: Vec<Place>,
}

/// Where a chunk goes.
#[derive(Debug)]
struct Place {
    /// An index of the entries.
    entry: usize,
    /// Their offsets count from the start of the new tensor.
    grids: Vec<Grid>,
}

impl<'a> Export<'a> {
    /// For the tensors under `key`, which loses that part of their names. An empty key is for all.
    pub fn new(catalog: &'a Catalog, key: Option<&str>) -> Result<Self> {
        let mut values = catalog.values()?;
        values.retain(|_, value| !value.is_object);
        let key = match key {
            Some(key) => key,
            None => default_key(&values)?,
        };
        let mut chosen: Vec<_> = choose(values, key)?.into_iter().collect();
        // The widest types go first, as in a save.
        chosen.sort_by_key(|(_, value)| Reverse(value.dtype.bits()));
        let (entries, sums, chunks, places) = Default::default();
        let mut export = Self { entries, sums, chunks, places };
        chosen.into_iter().try_for_each(|(name, value)| export.add(name, value))?;
        Ok(export)
    }

    fn add(&mut self, name: String, value: Value<'a>) -> Result<()> {
        if value.gap > 0 {
            let reason = format!("{} elements of {name:?} were never saved", value.gap);
            return Err(error::invalid("checkpoint", reason));
        }
        let bytes = value.chunks.iter().map(|(chunk, _)| chunk.info.bytes()).sum();
        for (chunk, offsets) in value.chunks.iter().filter(|(chunk, _)| chunk.info.bytes() > 0) {
            let whole = TensorInfo::of_whole(chunk.info, &value.shape, bytes);
            let mut slice = TensorSlice::from(&whole);
            for (axis, (start, side)) in offsets.iter().zip(chunk.info.shape()).enumerate() {
                slice = slice.narrow(axis, *start..start + side)?;
            }
            self.chunks.push(*chunk);
            self.places.push(Place { entry: self.entries.len(), grids: slice.grids().collect() });
        }
        let start = self.bytes() as usize;
        let (dtype, shape, data_offsets) = (value.dtype.0, value.shape, (start, start + bytes));
        let info = safetensors::tensor::TensorInfo { dtype, shape, data_offsets };
        self.entries.push(Entry { name, info, position: self.sums.push(bytes) });
        Ok(())
    }

    /// How many tensors the model will have.
    pub fn tensors(&self) -> usize {
        self.entries.len()
    }

    /// The size of those.
    pub fn bytes(&self) -> u64 {
        self.entries.last().map_or(0, |last| last.info.data_offsets.1 as u64)
    }

    /// Writes the model's file in `folder`, whole or not at all, and gives its path. `progress` is
    /// told of the bytes.
    pub fn write(
        self,
        folder: &Path,
        device: &Device,
        progress: impl FnMut(u64),
    ) -> Result<PathBuf> {
        let path = folder.join(FILE);
        let _lock = self.enter(folder).map_err(|cause| error::file("export to", folder, cause))?;
        let draft = Draft::new(&path)?;
        self.write_file(draft.file(), device, progress)?;
        draft.commit().map(|()| path)
    }

    /// Makes the folder and locks it, unless the new file would spoil a checkpoint there.
    fn enter(&self, folder: &Path) -> Result<impl Sized> {
        url::refuse(folder, "export to a local folder, and copy that")?;
        let directory = directory(folder)?;
        let lock = directory.lock(Use::Exclusive)?;
        let names = directory.names()?;
        let layouts = [Layout::model(), Layout::Manifest];
        if let Some(record) = layouts.iter().map(Layout::record).find(|it| names.contains(*it)) {
            return Err(error::invalid("folder", format!("it has a checkpoint, with {record}")));
        }
        let own = folder.join(FILE).canonicalize().ok();
        let sources: BTreeSet<_> = self.chunks.iter().map(|chunk| chunk.info.path()).collect();
        if own.is_some() && sources.iter().any(|source| source.canonicalize().ok() == own) {
            return Err(error::invalid("folder", format!("its {FILE} is the source")));
        }
        Ok(lock)
    }

    fn write_file(
        &self,
        file: &RegisteredFile,
        device: &Device,
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        let metadata = BTreeMap::from([("format".into(), "pt".into())]);
        let header = || save::header(Style::Aligned, &metadata, &self.entries, Some(&self.sums));
        let data_start = header()?.len();
        walk::walk(device, &self.chunks, |window, read| {
            read?;
            self.write_window(window, file, data_start as u64)?;
            progress(window.pieces.iter().map(|piece| piece.bytes.len() as u64).sum());
            Ok(())
        })?;
        let mut buffer = device.alloc_host(data_start)?;
        buffer.as_mut_slice()?.copy_from_slice(&header()?);
        file.write_all_at(&buffer, 0)
    }

    fn write_window(
        &self,
        window: &Window<'_>,
        file: &RegisteredFile,
        data_start: u64,
    ) -> Result<()> {
        let device = window.buffer.device();
        let mut batch = WriteBatch::new(&device);
        for piece in &window.pieces {
            let Place { entry, grids } = &self.places[piece.index];
            let Entry { info, position, .. } = &self.entries[*entry];
            for run in slice::runs(grids, piece.bytes.clone()) {
                let start = piece.at + (run.in_slice - piece.bytes.start);
                let bytes = start..start + run.len;
                let summed = Readable::from(&window.buffer.as_slice()?[bytes.clone()]);
                self.sums.add(position + run.offset, summed);
                let offset = data_start + info.data_offsets.0 as u64 + run.offset;
                batch.write_at(file, window.buffer.slice(bytes)?, offset);
                if batch.len() == MOST_WRITES {
                    std::mem::replace(&mut batch, WriteBatch::new(&device)).run()?.total()?;
                }
            }
        }
        batch.run()?.total().map(drop)
    }
}

fn top_keys(values: &BTreeMap<&str, Value<'_>>) -> Vec<String> {
    let keys: BTreeSet<_> = values.keys().filter_map(|name| name.split('.').next()).collect();
    keys.into_iter().take(20).map(String::from).collect()
}

/// The model of a training state, or all of a checkpoint that is one model.
fn default_key(values: &BTreeMap<&str, Value<'_>>) -> Result<&'static str> {
    let nestings: BTreeSet<_> = values.values().map(|value| &value.nesting).collect();
    if nestings.contains(&Nesting::Under(USUAL_KEY.into())) {
        return Ok(USUAL_KEY);
    }
    // A Llama's own names start with `model.` too, so only the nesting can tell which is meant.
    let may_be_nested = |nesting: &&Nesting| match nesting {
        Nesting::Flat => false,
        Nesting::Under(_) => true,
        Nesting::Unknown => values.keys().any(|name| name.split('.').next() == Some(USUAL_KEY)),
    };
    if !nestings.iter().any(may_be_nested) {
        return Ok("");
    }
    let known = top_keys(values);
    let reason = format!("say which of {known:?} holds the model, or give an empty key for all");
    Err(error::invalid("key", reason))
}

/// The values under `key`, by the names that the bare model has for them.
fn choose<'a>(values: BTreeMap<&str, Value<'a>>, key: &str) -> Result<BTreeMap<String, Value<'a>>> {
    let known = top_keys(&values);
    let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
    let unwrapped = |(name, value): (&str, _)| {
        let parts = name.strip_prefix(&prefix)?.split('.').filter(|it| !WRAPPERS.contains(it));
        Some((parts.collect::<Vec<_>>().join("."), value))
    };
    let chosen: Vec<_> = values.into_iter().filter_map(unwrapped).collect();
    if chosen.is_empty() {
        let reason = format!("no tensor is under {key:?}; their names start with {known:?}");
        return Err(error::invalid("key", reason));
    }
    let is_ddp = chosen.iter().all(|(name, _)| name.starts_with(DDP_PREFIX));
    let mut named = BTreeMap::new();
    for (name, value) in chosen {
        let name = if is_ddp { &name[DDP_PREFIX.len()..] } else { &name };
        if name == "__metadata__" || named.insert(name.to_owned(), value).is_some() {
            return Err(error::invalid(
                "checkpoint",
                format!("the name {name:?} would be taken twice"),
            ));
        }
    }
    Ok(named)
}
