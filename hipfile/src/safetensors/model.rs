//! A model on disk: its files, and where each tensor lies in them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::ErrorKind::NotFound;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hipfile_core::base::error;
use hipfile_core::base::url::Discreet;

use super::folder::{self, Found};
use super::header::{Content, malformed};
use super::info::Data;
use super::json::Index;
use super::pack::format::Packing;
use super::pack::tiled::Tiled;
use super::parsed::{self, ParsedFile};
use super::shard::{self, Shard};
use super::{Checking, LoadOptions, TensorInfo, Version, delta, names};
use crate::{Direction, Error, Explanation, RegisteredFile, Result, Source, Table};

/// Each further attempt to open a model means that a whole save ended during the one before.
const MOST_ATTEMPTS: usize = 100;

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
    unindexed: Vec<TensorInfo>,
    missing: Vec<String>,
    metadata: BTreeMap<String, String>,
    has_metadata: bool,
    /// The size of its tensors. For one shard of several, it is an estimate of all of them.
    bytes: u64,
    pub(super) checked: Arc<AtomicU64>,
}

/// How to open a model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    skip_missing_shards: bool,
    deltas: Vec<Discreet>,
}

impl OpenOptions {
    /// The options of [`Model::open`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether an index may name shards that are not there, as on a node that holds only its own.
    /// Their tensors are [`Model::missing`]. At least one shard must be there, and a damaged one is
    /// still an error. The default is false.
    pub fn skip_missing_shards(mut self, skip: bool) -> Self {
        self.skip_missing_shards = skip;
        self
    }

    /// Opens the model as the [`Delta`](super::Delta) in this file leaves it, after those that were
    /// given before. If it was made for other weights, opening fails with [`Error::WrongBase`]. A base
    /// that has no checksums cannot show that, and then each load fails with [`Error::Checksum`].
    pub fn delta(mut self, path: impl AsRef<Path>) -> Self {
        self.deltas.push(Discreet::new(path));
        self
    }
}

impl Model {
    /// Opens a `.safetensors` file, a sharded model's `.index.json`, or a folder. Symbolic links
    /// are followed. If a save replaces the index meanwhile, the result is the old model or the new.
    /// Any of the files may be [packed](super::Target::packed), whatever it is called.
    ///
    /// A folder means its `model.safetensors.index.json` or `model.safetensors`. With neither, it
    /// means the only one that it has of these:
    ///
    /// - Another safetensors index.
    /// - A `.safetensors` or `.hipack` file called `diffusion_pytorch_model`, `adapter_model`, `consolidated`,
    ///   `pytorch_model` or `pytorch_lora_weights`, or a variant such as `model.fp16`.
    /// - A complete set of shards of such a name, as in `model-00001-of-00002.safetensors`.
    ///
    /// A hub cache's `models--owner--name` folder means the snapshot that `refs/main` names, or
    /// else its only one.
    ///
    /// With the `remote` feature, `path` may be the URL of any of these, and a prefix is a folder.
    /// Where that cannot be listed, as on the web, only the first two names are looked for.
    ///
    /// # Errors
    /// A file is missing, cut short, or not safetensors: the error says what it is instead. An
    /// index names a shard outside its folder, or a tensor that the shard lacks. A folder has no
    /// model or several, which the error lists. A `model.safetensors` beside an index that does
    /// not name it is a second model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &OpenOptions::new())
    }

    /// As [`open`](Self::open), with options.
    ///
    /// # Errors
    /// The same.
    pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let path = path.as_ref();
        for _ in 0..MOST_ATTEMPTS {
            let model = match folder::find(path)? {
                Found::File(file) => Self::from_file(&file, ParsedFile::open(&file)?, options)?,
                Found::Opened(file, parsed) => Self::from_file(&file, *parsed, options)?,
                Found::Set(shards) => Some(Self::from_set(&shards)?),
            };
            if let Some(model) = model {
                return options
                    .deltas
                    .iter()
                    .try_fold(model, |model, delta| model.changed_by(delta));
            }
        }
        let reason = format!("its index was replaced {MOST_ATTEMPTS} times while it was opened");
        Err(error::file("load", path, error::invalid("model", reason)))
    }

    /// Opens one local file of tensors, for a caller that may have thousands open. All models that
    /// are opened this way share a few descriptors, which those that were read last have.
    #[doc(hidden)]
    pub fn open_cached(path: &Path) -> Result<Self> {
        let mut model = Self::from_tensors(path, ParsedFile::open(path)?)?;
        let shard = Shard::cached(model.file(0)?, path);
        model.shards[0] = shard.map_err(|cause| error::file("load", path, cause))?;
        Ok(model)
    }

    /// Gives `None` if the file is an index that has been replaced, and its shards are not all there.
    fn from_file(path: &Path, parsed: ParsedFile, options: &OpenOptions) -> Result<Option<Self>> {
        let Content::Index(index) = &parsed.content else {
            return Self::from_tensors(path, parsed).map(Some);
        };
        let result = Self::from_index(path, index, options);
        let is_whole = result.as_ref().is_ok_and(|model| model.missing.is_empty());
        // A save deletes the old shards only after it has replaced the index.
        if !is_whole && is_replaced(&parsed.file, path, index, &result) {
            return Ok(None);
        }
        result.map(Some)
    }

    pub(super) fn from_tensors(path: &Path, parsed: ParsedFile) -> Result<Self> {
        let mut model = Self::default();
        let tensors = model.add_shard(path, parsed)?;
        model.add_tensors(tensors)?;
        // Loaders open shards one by one, and each may fit in memory where all do not.
        let shards = path.file_name().and_then(|name| names::shard_count(name.to_str()?));
        model.bytes = model.bytes.saturating_mul(shards.unwrap_or(1).max(1).into());
        Ok(model)
    }

    fn from_index(path: &Path, index: &Index, options: &OpenOptions) -> Result<Self> {
        let shards: Result<Vec<_>> = index.keys().map(|name| shard_path(path, name)).collect();
        let shards = shards.map_err(|cause| error::file("load", path, cause))?;
        let mut model = Self::default();
        for ((shard, names), parsed) in
            shards.iter().zip(index.values()).zip(ParsedFile::open_each(&shards))
        {
            match parsed.and_then(|parsed| model.add_shard(shard, parsed)) {
                Ok(tensors) => model.add_assigned(tensors, names, shard)?,
                Err(error) if options.skip_missing_shards && error.kind() == NotFound => {
                    model.missing.extend_from_slice(names);
                }
                Err(error) => return Err(error),
            }
        }
        if model.shards.is_empty() && !index.is_empty() {
            let cause = error::invalid("index", "none of its shards is there");
            return Err(error::file("load", path, cause));
        }
        model.missing.sort_unstable();
        // A tensor that the index puts in another shard is superseded, not omitted.
        model.unindexed.retain(|info| {
            !model.by_name.contains_key(info.name())
                && model.missing.binary_search_by(|name| (**name).cmp(info.name())).is_err()
        });
        Ok(model)
    }

    fn from_set(shards: &[PathBuf]) -> Result<Self> {
        let mut model = Self::default();
        for (shard, parsed) in shards.iter().zip(ParsedFile::open_each(shards)) {
            let tensors = model.add_shard(shard, parsed?)?;
            model.add_tensors(tensors)?;
        }
        Ok(model)
    }

    /// Keeps a shard and its metadata, and returns its tensors in the order in which they lie.
    fn add_shard(&mut self, path: &Path, parsed: ParsedFile) -> Result<Vec<TensorInfo>> {
        let fail = |cause| error::file("load", path, cause);
        let ParsedFile { file, content } = parsed;
        let (mut header, data) = match content {
            Content::Tensors { header, data_start } => (header, Data::Plain { start: data_start }),
            Content::Packed { header, packing: packing @ Packing { base: None, .. } } => {
                (header, Data::Packed(packing))
            }
            Content::Packed { packing: Packing { base: Some(base), .. }, .. } => {
                let reason =
                    format!("it is a delta, which opens only together with version {base}");
                return Err(fail(error::invalid("model", reason)));
            }
            Content::Index(_) => {
                return Err(fail(malformed("it is JSON, where a shard should be")));
            }
        };
        let tensors = TensorInfo::all_of(path, self.shards.len(), &mut header, &data);
        self.metadata.extend(header.metadata);
        self.has_metadata |= header.has_metadata;
        let shard = match self.shards.is_empty() {
            true => Shard::first(file),
            false => Shard::later(file, path).map_err(fail)?,
        };
        self.shards.push(shard);
        Ok(tensors)
    }

    /// The model that the delta at `path` makes of this one.
    fn changed_by(mut self, path: &Path) -> Result<Self> {
        let delta::Head { file, mut header, mut tensors, .. } =
            delta::Head::open(path, self.shards.len())?;
        for info in &mut tensors {
            let base = delta::base_of(info, &self).map_err(|it| error::file("load", path, it))?;
            base.into_iter().for_each(|base| info.lay_over(base));
        }
        tensors.sort_by_key(|info| info.shard);
        self.shards.push(Shard::first(file));
        let (metadata, has_metadata) = (std::mem::take(&mut header.metadata), header.has_metadata);
        let mut changed = Self { shards: self.shards, metadata, has_metadata, ..Self::default() };
        changed.add_tensors(tensors).map(|()| changed)
    }

    /// Adds those of a shard's tensors that the index assigns to it, and sets the others aside.
    fn add_assigned(
        &mut self,
        tensors: Vec<TensorInfo>,
        names: &[String],
        shard: &Path,
    ) -> Result<()> {
        let mut unseen: HashSet<_> = names.iter().map(String::as_str).collect();
        let (assigned, others): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|info| unseen.remove(info.name()));
        if let Some(name) = unseen.iter().min() {
            let reason = format!("the index puts {name:?} in it, but it has no such tensor");
            return Err(error::file("load", shard, malformed(reason)));
        }
        self.unindexed.extend(others);
        self.add_tensors(assigned)
    }

    fn add_tensors(&mut self, tensors: Vec<TensorInfo>) -> Result<()> {
        self.by_name.reserve(tensors.len());
        self.tensors.reserve(tensors.len());
        for info in tensors {
            if let Some(earlier) = self.by_name.insert(info.name().into(), self.tensors.len()) {
                let name = info.name();
                let other = Discreet::new(self.tensors[earlier].path());
                let reason =
                    format!("{name:?} is in {other:?} too, and no index says which counts");
                return Err(error::file("load", info.path(), malformed(reason)));
            }
            self.bytes = self.bytes.saturating_add(info.bytes() as u64);
            self.tensors.push(info);
        }
        Ok(())
    }

    /// The file of the shard with this index.
    pub(super) fn file(&self, shard: usize) -> Result<RegisteredFile> {
        self.shards[shard].file().inspect(|file| file.set_model_bytes(self.bytes))
    }

    /// A file that has a tensor's plain bytes at its offset.
    fn plain_file(&self, info: &TensorInfo) -> Result<RegisteredFile> {
        match info.is_packed() {
            true => Tiled::of(self, info, Checking::Auto)?.as_file(),
            false => self.file(info.shard),
        }
    }

    /// The same for the tensor with this name.
    #[doc(hidden)]
    pub fn file_of(&self, name: &str) -> Result<RegisteredFile> {
        self.plain_file(self.get(name).ok_or_else(|| super::options::absence(self, name))?)
    }

    /// A tensor as a table, whose rows are its entries along the first axis. They are not checked,
    /// unless it is packed. Then the CPUs decode all 256 KiB around each.
    ///
    /// # Errors
    /// The model has no such tensor, it is a scalar, its rows are not whole bytes, or its shard
    /// cannot be opened.
    pub fn table(&self, name: &str) -> Result<Table> {
        let info = self.get(name).ok_or_else(|| super::options::absence(self, name))?;
        let refuse = |why| error::invalid("table", format!("{name:?} {why}"));
        let rows = *info.shape().first().ok_or_else(|| refuse("is a scalar"))?;
        if !info.bytes().is_multiple_of(rows) {
            return Err(refuse("has rows that are not whole bytes"));
        }
        let row_bytes = info.bytes().checked_div(rows).unwrap_or(0);
        Table::new(&self.plain_file(info)?, info.offset, rows as u64, row_bytes)
    }

    /// Says how a load with these options would be carried out now, as
    /// [`RegisteredFile::explain`] does. It describes a read of the model's first bytes into
    /// `buffer`, for which 64 MiB is enough. Nothing is moved.
    ///
    /// # Errors
    /// The model has no tensors, or its first shard cannot be opened.
    pub fn explain<'a>(
        &self,
        buffer: impl Source<'a>,
        options: &LoadOptions<'_>,
    ) -> Result<Explanation> {
        let first = self.tensors.first();
        let first = first.ok_or_else(|| error::invalid("model", "it has no tensors"))?;
        let file = self.file(first.shard)?.with_cache_policy(options.policy);
        file.explain(Direction::Read, buffer, first.stored_offset())
    }

    /// Its tensors, in the order in which they lie on disk.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The tensor with this name. The time does not depend on how many there are.
    pub fn get(&self, name: &str) -> Option<&TensorInfo> {
        self.by_name.get(name).map(|index| &self.tensors[*index])
    }

    /// The tensors that its shards have and its index omits. They are not among its
    /// [`tensors`](Self::tensors); to load one, open its [file](TensorInfo::path) as a model.
    pub fn unindexed(&self) -> &[TensorInfo] {
        &self.unindexed
    }

    /// The names of the tensors in the shards that were
    /// [skipped](OpenOptions::skip_missing_shards), in order.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// The name of its weights, if all of them have checksums.
    pub fn version(&self) -> Option<Version> {
        Version::of_stored(&self.tensors)
    }

    /// How many bytes its loads have compared with their checksums so far. Only loads that have
    /// succeeded count.
    pub fn checked_bytes(&self) -> u64 {
        self.checked.load(Relaxed)
    }

    /// The `__metadata__` of its files. Where shards disagree, the last by name wins.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Whether any of its files has a `__metadata__`, even an empty one.
    #[doc(hidden)]
    pub fn has_metadata(&self) -> bool {
        self.has_metadata
    }
}

/// Whether `path` no longer leads to `file`, whose `index` has not given a whole model.
fn is_replaced(file: &RegisteredFile, path: &Path, index: &Index, model: &Result<Model>) -> bool {
    if file.remote_store().is_none() {
        return shard::is_replaced(file, path);
    }
    // A server that is down would be waited for a second time.
    let lacks_a_shard = model.as_ref().err().is_none_or(|error| {
        error.kind() == NotFound || matches!(error.root_cause(), Error::Invalid { .. })
    });
    let is_other =
        |parsed: ParsedFile| !matches!(parsed.content, Content::Index(now) if now == *index);
    lacks_a_shard && ParsedFile::open(path).is_ok_and(is_other)
}

/// Only the name is held to the folder: in a hub's cache, each shard is a link out of it.
fn shard_path(index: &Path, name: &str) -> Result<PathBuf> {
    let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let path = parsed::sibling(index, name).ok();
    path.filter(|_| Path::new(name).components().all(stays_inside))
        .ok_or_else(|| malformed(format!("the shard name {name:?} leaves the model's folder")))
}
