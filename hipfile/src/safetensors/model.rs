//! A model on disk: its files, and where each tensor lies in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use hipfile_core::base::error;

use super::Dtype;
use super::header::{self, Content, malformed};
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
    pub(super) file: usize,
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
}

/// An open model, whose headers have been read and checked. It keeps each of its files open.
#[derive(Debug, Default)]
pub struct Model {
    pub(super) files: Vec<RegisteredFile>,
    tensors: Vec<TensorInfo>,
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
            let shards = shards(&index).map_err(|cause| error::file("load", &*path, cause))?;
            for (shard, names) in shards {
                model.add_file(&path.with_file_name(shard), Some(names))?;
            }
        }
        Ok(model)
    }

    /// Adds a file's tensors, or only those that an index assigns to it. Returns the file's content
    /// if it is an index itself.
    fn add_file(
        &mut self,
        path: &Path,
        mut assigned: Option<BTreeSet<&str>>,
    ) -> Result<Option<serde_json::Value>> {
        let (file, fail) = (RegisteredFile::open(path)?, |cause| error::file("load", path, cause));
        let (header, data_start) = match header::read(&file).map_err(fail)? {
            Content::Tensors { header, data_start } => (header, data_start),
            Content::Index(_) if assigned.is_some() => {
                return Err(fail(malformed("it is JSON, where a shard should be")));
            }
            Content::Index(index) => return Ok(Some(index)),
        };
        let mut tensors: Vec<_> = header.tensors().into_iter().collect();
        tensors
            .sort_by(|(a, left), (b, right)| (left.data_offsets, a).cmp(&(right.data_offsets, b)));
        tensors.retain(|(name, _)| assigned.as_mut().is_none_or(|names| names.remove(&**name)));
        if let Some(name) = assigned.iter().flatten().next() {
            return Err(fail(malformed(format!(
                "the index puts {name:?} in it, but it has no such tensor"
            ))));
        }
        self.tensors.extend(tensors.into_iter().map(|(name, info)| TensorInfo {
            name,
            dtype: Dtype(info.dtype),
            shape: info.shape.clone(),
            bytes: info.data_offsets.1 - info.data_offsets.0,
            file: self.files.len(),
            offset: data_start + info.data_offsets.0 as u64,
        }));
        self.metadata.extend(header.metadata().clone().into_iter().flatten());
        self.files.push(file);
        Ok(None)
    }

    /// Its tensors, in the order in which they lie on disk.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The `__metadata__` of its files. Where shards disagree, the last by name wins.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }
}

/// The tensors that an index assigns to each shard.
fn shards(index: &serde_json::Value) -> Result<BTreeMap<&str, BTreeSet<&str>>> {
    let map = index["weight_map"]
        .as_object()
        .ok_or_else(|| malformed("it is JSON, but has no \"weight_map\" as an index would"))?;
    let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
    for (tensor, shard) in map {
        let shard = shard
            .as_str()
            .filter(|shard| !shard.is_empty())
            .ok_or_else(|| malformed(format!("it gives {tensor:?} no shard's name")))?;
        // Only the name is held to the folder: in a hub's cache, each shard is a link out of it.
        if !Path::new(shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(malformed(format!("the shard name {shard:?} leaves the model's folder")));
        }
        shards.entry(shard).or_default().insert(&**tensor);
    }
    Ok(shards)
}
