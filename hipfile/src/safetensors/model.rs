//! A model on disk: its files, and where each tensor lies in them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path};
use std::sync::Arc;

use hipfile_core::base::error;

use super::Dtype;
use super::header::{self, Content, malformed};
use super::json::Index;
use super::shard::Shard;
use crate::{RegisteredFile, Result};

/// What a folder's model is called, the sharded form first.
const NAMES: [&str; 2] = ["model.safetensors.index.json", "model.safetensors"];

/// A tensor on disk.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    path: Arc<Path>,
    pub(super) shard: usize,
    pub(super) offset: u64,
}

impl TensorInfo {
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

    /// The file that holds it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where its first byte lies in that file. The rest follow in row-major order.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

/// An open model, whose headers have been read and checked. It keeps its files open.
///
/// Together, models keep at most a quarter of the process's limit on open files, and one file each
/// beyond that. Further shards are opened again for each load, which fails if they have changed.
#[derive(Debug, Default)]
pub struct Model {
    pub(super) shards: Vec<Shard>,
    tensors: Vec<TensorInfo>,
    /// Indexes of `tensors`.
    by_name: HashMap<String, usize>,
    metadata: BTreeMap<String, String>,
}

impl Model {
    /// Opens a `.safetensors` file, a sharded model's `.index.json`, or a folder that holds
    /// `model.safetensors.index.json` or `model.safetensors`. Symbolic links are followed.
    ///
    /// # Errors
    /// A file is missing, cut short, or not safetensors: the error says what it is instead. An
    /// index names a shard outside its folder, or a tensor that the shard lacks.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let found = NAMES
                .iter()
                .map(|name| path.join(name))
                .find(|inside| inside.symlink_metadata().is_ok());
            let none = || {
                error::file(
                    "load",
                    &*path,
                    error::invalid("model folder", format!("it has no {}", NAMES.join(" or "))),
                )
            };
            path = found.ok_or_else(none)?;
        }
        let mut model = Self::default();
        if let Some(index) = model.add_file(&path, None)? {
            let checked = index.keys().try_for_each(|shard| check_shard_name(shard));
            checked.map_err(|cause| error::file("load", &*path, cause))?;
            for (shard, names) in &index {
                let names = names.iter().map(String::as_str).collect();
                model.add_file(&path.with_file_name(shard), Some(names))?;
            }
        }
        let names = model.tensors.iter().map(|info| info.name.clone());
        model.by_name = names.zip(0..).collect();
        Ok(model)
    }

    /// Adds a file's tensors, or only those that an index assigns to it. Returns the file's content
    /// if it is an index itself.
    fn add_file(
        &mut self,
        path: &Path,
        mut assigned: Option<BTreeSet<&str>>,
    ) -> Result<Option<Index>> {
        let file = RegisteredFile::open(path)?;
        let fail = |cause| error::file("load", path, cause);
        let (header, data_start) = match header::read(&file).map_err(fail)? {
            Content::Tensors { header, data_start } => (header, data_start),
            Content::Index(_) if assigned.is_some() => {
                return Err(fail(malformed("it is JSON, where a shard should be")));
            }
            Content::Index(index) => return Ok(Some(index)),
        };
        let mut tensors: Vec<_> = header.tensors.tensors().into_iter().collect();
        tensors
            .sort_by(|(a, left), (b, right)| (left.data_offsets, a).cmp(&(right.data_offsets, b)));
        tensors.retain(|(name, _)| assigned.as_mut().is_none_or(|names| names.remove(&**name)));
        if let Some(name) = assigned.iter().flatten().next() {
            return Err(fail(malformed(format!(
                "the index puts {name:?} in it, but it has no such tensor"
            ))));
        }
        let shared_path = Arc::<Path>::from(path);
        self.tensors.extend(tensors.into_iter().map(|(name, info)| TensorInfo {
            name,
            dtype: Dtype(info.dtype),
            shape: info.shape.clone(),
            bytes: info.data_offsets.1 - info.data_offsets.0,
            path: Arc::clone(&shared_path),
            shard: self.shards.len(),
            offset: data_start + info.data_offsets.0 as u64,
        }));
        self.metadata.extend(header.metadata);
        let shard = match self.shards.is_empty() {
            true => Shard::first(file),
            false => Shard::later(file, path).map_err(fail)?,
        };
        self.shards.push(shard);
        Ok(None)
    }

    /// Its tensors, in the order in which they lie on disk.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The tensor with this name. The time does not depend on how many there are.
    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        self.by_name.get(name).map(|index| &self.tensors[*index])
    }

    /// The `__metadata__` of its files. Where shards disagree, the last by name wins.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }
}

/// Only the name is held to the folder: in a hub's cache, each shard is a link out of it.
fn check_shard_name(name: &str) -> Result<()> {
    let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if Path::new(name).components().all(stays_inside) {
        return Ok(());
    }
    Err(malformed(format!("the shard name {name:?} leaves the model's folder")))
}
