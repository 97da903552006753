//! A model or a distributed checkpoint: its files, and the values that their tensors make up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hipfile_core::base::parallel::{REMOTE_THREADS, try_map};
use hipfile_core::base::{error, url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::chunks::{self, Chunk};
use super::header::malformed;
use super::{Dtype, Model, TensorInfo};
use crate::Result;
use crate::checkpoint::distributed::{self, Opened};

/// Entries of a file's metadata, which docs/formats.md specifies.
const PLACES: &str = "DCP_SHARDING_INFO";
const SUMMARY: &str = "HIPFILE_DCP_SUMMARY";

/// What one tensor of a file is a part of.
#[derive(Deserialize)]
struct Place {
    saved_offsets: Vec<usize>,
    whole_shape: Option<Vec<usize>>,
    #[serde(default)]
    is_object: bool,
    /// The keys and the indexes that lead to the value.
    nesting: Option<Vec<serde_json::Value>>,
}

#[derive(Default, Deserialize)]
struct Summary {
    #[serde(default)]
    gaps: BTreeMap<String, u128>,
}

/// The open files of one checkpoint.
#[derive(Debug)]
pub struct Catalog {
    /// A distributed checkpoint has one for each file. Any other is one model.
    pub models: Vec<Model>,
    /// Whether a tensor of a file may be only a chunk of a value.
    pub is_distributed: bool,
    /// Tells this save from any other, if it has a manifest.
    pub save_id: Option<String>,
    path: PathBuf,
}

/// A tensor of a file, and the model that has it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Stored<'a> {
    pub model: &'a Model,
    pub info: &'a TensorInfo,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Nesting {
    /// Its name was its key.
    Flat,
    /// It lay inside the value with this key.
    Under(String),
    /// Its writer has joined its keys with dots, and has not recorded them.
    Unknown,
}

/// One entry of the state that was saved.
#[derive(Debug)]
pub struct Value<'a> {
    /// The type of its elements.
    pub dtype: Dtype,
    /// The whole tensor's.
    pub shape: Vec<usize>,
    /// Whether it is no tensor, and its bytes are a pickle.
    pub is_object: bool,
    /// Where it lay in that state.
    pub(super) nesting: Nesting,
    /// How many of its elements no chunk covers.
    pub gap: u128,
    /// Each chunk, with its first index on each axis.
    pub chunks: Vec<(Stored<'a>, Vec<usize>)>,
}

impl Catalog {
    /// Opens a distributed checkpoint, or else whatever [`Model::open`] does.
    pub fn open(path: &Path) -> Result<Self> {
        // Thousands of ranks have more files than a process can keep open.
        let open = |file: &PathBuf| match url::is_url(file) {
            true => Model::open(file),
            false => Model::open_cached(file),
        };
        let opened = distributed::open(path, |files| try_map(files, REMOTE_THREADS, open))?;
        let is_distributed = opened.is_some();
        let Opened { files: models, save_id } = match opened {
            Some(opened) => opened,
            None => Opened { files: vec![Model::open(path)?], save_id: None },
        };
        Ok(Self { models, is_distributed, save_id, path: path.into() })
    }

    /// The tensors of all its files, in the order in which they lie.
    pub fn stored(&self) -> impl Iterator<Item = Stored<'_>> {
        self.models
            .iter()
            .flat_map(|model| model.tensors().iter().map(move |info| Stored { model, info }))
    }

    /// Its values by name. Fails unless each one's chunks fill it.
    pub fn values(&self) -> Result<BTreeMap<&str, Value<'_>>> {
        self.assemble().map_err(|cause| error::file("load", &*self.path, cause))
    }

    fn assemble(&self) -> Result<BTreeMap<&str, Value<'_>>> {
        let mut gaps = BTreeMap::new();
        let mut by_name = BTreeMap::<&str, Vec<_>>::new();
        for model in &self.models {
            gaps.append(&mut parse::<Summary>(model, SUMMARY)?.gaps);
            let mut places: BTreeMap<String, Place> = parse(model, PLACES)?;
            for info in model.tensors() {
                let place = places.remove(info.name()).unwrap_or_else(|| Place {
                    saved_offsets: vec![0; info.shape().len()],
                    whole_shape: None,
                    is_object: false,
                    nesting: Some(Vec::new()),
                });
                by_name.entry(info.name()).or_default().push((Stored { model, info }, place));
            }
            if let Some(name) = places.keys().next().filter(|_| self.is_distributed) {
                return Err(malformed(format_args!(
                    "a file lacks {name:?}, which it has a place for"
                )));
            }
        }
        let mut values = BTreeMap::new();
        for (name, parts) in by_name {
            let value = Value::of(parts, gaps.get(name).copied().unwrap_or(0));
            let refusal = |reason| malformed(format_args!("{name:?} is not whole: {reason}"));
            values.insert(name, value.map_err(refusal)?);
        }
        Ok(values)
    }
}

fn parse<T: Default + DeserializeOwned>(model: &Model, key: &str) -> Result<T> {
    let parsed = model.metadata().get(key).map(|text| serde_json::from_str(text)).transpose();
    let damaged = |cause| malformed(format_args!("its {key} is damaged: {cause}"));
    Ok(parsed.map_err(damaged)?.unwrap_or_default())
}

impl<'a> Value<'a> {
    /// A tensor that is no part of another.
    pub fn whole(stored: Stored<'a>) -> Self {
        let (dtype, shape) = (stored.info.dtype(), stored.info.shape().to_vec());
        let chunks = vec![(stored, vec![0; shape.len()])];
        Self { dtype, shape, is_object: false, nesting: Nesting::Flat, gap: 0, chunks }
    }

    /// There is at least one part.
    fn of(mut parts: Vec<(Stored<'a>, Place)>, gap: u128) -> Result<Self, String> {
        let kind = |(stored, place): &(Stored<'_>, Place)| (stored.info.dtype(), place.is_object);
        let (dtype, is_object) = kind(&parts[0]);
        if parts.iter().any(|part| kind(part) != (dtype, is_object)) {
            return Err("its chunks differ in type".into());
        }
        // PyTorch counts F4 in pairs, so its shape is not the file's. It never shards such a tensor.
        let recorded = parts[0].1.whole_shape.take().filter(|_| dtype.bits() >= 8);
        let chunk = |(stored, place): &(Stored<'_>, Place)| Chunk {
            file: stored.info.path().file_name().unwrap_or_default().display().to_string(),
            offsets: place.saved_offsets.clone(),
            shape: stored.info.shape().into(),
        };
        let chunks: Vec<_> = parts.iter().map(chunk).collect();
        let shape = chunks::assemble(&chunks, recorded.as_deref(), gap)?;
        let nesting = match parts[0].1.nesting.as_deref() {
            Some([top, _, ..]) => Nesting::Under(top.as_str().unwrap_or_default().into()),
            Some(_) => Nesting::Flat,
            None => Nesting::Unknown,
        };
        let chunks =
            parts.into_iter().map(|(stored, place)| (stored, place.saved_offsets)).collect();
        Ok(Self { dtype, shape, is_object, nesting, gap, chunks })
    }
}
