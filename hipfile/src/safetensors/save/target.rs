//! Where a checkpoint goes, and as how many files.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;

use hipfile_core::base::error;
use hipfile_core::base::url::{self, Discreet};
use safetensors::tensor::TensorInfo;

use super::image::{Image, Style};
use super::queue::Queue;
use super::rank;
use super::writer::Writer;
use crate::checkpoint::{Layout, NewFile, Record, Shard, Transaction, directory};
use crate::safetensors::{names, run};
use crate::{CachePolicy, Priority, Result};

/// The permissions of a new file, before the umask and those of the checkpoint that it replaces.
pub(super) const NEW_MODE: u32 = 0o666;

/// Where a [`Checkpoint`](crate::safetensors::Checkpoint) is saved: one file, a folder of shards,
/// one [`Rank`](super::Rank)'s shard, or a step of a [`Run`](crate::safetensors::Run).
///
/// With the `remote` feature, the file may be an object and the folder a prefix, by their URLs. Each
/// file is then an upload, which is whole or absent. A prefix has no lock: of two processes that save
/// shards there at once, the one that began later wins, and the other may fail. Replaced shards stay
/// there for their readers, until a save that comes at least 15 minutes later.
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    path: Discreet,
    form: Form,
    in_place: bool,
    /// It is `None` unless the user has chosen one.
    policy: Option<CachePolicy>,
    pub(super) priority: Priority,
    has_checksums: bool,
    pub(super) is_packed: bool,
    pub(super) style: Style,
}

#[derive(Clone, Copy, Debug)]
enum Form {
    File,
    Shards { limit: u64 },
    Rank(Shard),
    Step { step: u64, keep: Option<NonZero<usize>> },
}

impl Target {
    /// One file, as [`Checkpoint::save`](crate::safetensors::Checkpoint::save) writes it. It is
    /// [packed](Self::packed) if its name ends in `.hipack`.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self {
            is_packed: names::is_packed(path.as_ref()),
            path: Discreet::new(path),
            form: Form::File,
            in_place: false,
            policy: None,
            priority: Priority::Normal,
            has_checksums: true,
            style: Style::Aligned,
        }
    }

    /// Shards with up to `shard_bytes` of tensors each, and their `model.safetensors.index.json`.
    /// A larger tensor has a shard to itself. The folder is made if it is missing.
    ///
    /// The shards get names that the folder has not had, and the index is replaced last. So after a
    /// kill or an error, a reader finds the old checkpoint or the new one. Only then are these
    /// deleted: the old index's shards, those that a killed save left, and `model.safetensors`.
    /// Until that last one is gone, the folder has two models and opens only by its index's path.
    /// [`Model::open`](crate::safetensors::Model::open) starts again if it meets this change.
    ///
    /// Saves from several processes take turns by a lock on the folder. Where a network file system
    /// does not share that lock between machines, only one of them may save to the folder.
    pub fn shards(folder: impl AsRef<Path>, shard_bytes: u64) -> Self {
        Self { form: Form::Shards { limit: shard_bytes }, ..Self::file(folder) }
    }

    pub(super) fn of_rank(folder: &Path, shard: Shard) -> Self {
        Self { form: Form::Rank(shard), ..Self::file(folder) }
    }

    pub(in crate::safetensors) fn of_step(
        folder: &Path,
        step: u64,
        keep: Option<NonZero<usize>>,
    ) -> Self {
        Self { form: Form::Step { step, keep }, ..Self::file(folder) }
    }

    /// Whether each file is written under its own name and in order, for a mount that cannot
    /// rename. A save that fails or is killed may then lose the old file, or the old index. A run's step
    /// always needs a rename.
    pub fn in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// How the save treats the page cache. A blocking save of a whole model has
    /// [`CachePolicy::Auto`], which leaves it cached if it fits. An asynchronous save, a rank's and
    /// a run's have [`CachePolicy::NoReuse`]. The checkpoint is durable either way.
    pub fn cache_policy(self, policy: CachePolicy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// The priority of the save's writes.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Whether each tensor gets checksums, which [loads check](crate::safetensors::Checking). The
    /// default is true. They are a field of its entry in the header, which other readers ignore.
    pub fn checksums(self, checksums: bool) -> Self {
        Self { has_checksums: checksums, ..self }
    }

    /// Whether the files are packed: 1.5 times smaller for `BF16` and 1.2 for other floats, with no
    /// bit changed. A GPU packs its tensors before they cross the link, and a load unpacks them there.
    /// Either takes up to 256 MiB of its memory. Packed files always have checksums.
    ///
    /// **Only hipfile reads them**, and `hipfile unpack` makes them plain. The files of a folder keep
    /// their names, so that another reader refuses them, and does not find the folder empty.
    pub fn packed(self, packed: bool) -> Self {
        Self { is_packed: packed, ..self }
    }

    /// Lays the files out as the `safetensors` crate does, with no padding and no checksums.
    #[doc(hidden)]
    pub fn like_stock(self) -> Self {
        Self { style: Style::Stock, is_packed: false, ..self }
    }

    pub(super) fn has_checksums(&self) -> bool {
        self.is_packed || (self.has_checksums && self.style != Style::Stock)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn absolute(&self) -> Result<Self> {
        Ok(Self { path: Discreet::new(directory(&self.path)?.path()), ..*self })
    }

    pub(super) fn shard_limit(&self) -> u64 {
        match self.form {
            Form::Shards { limit } => limit,
            Form::File | Form::Rank(_) | Form::Step { .. } => u64::MAX,
        }
    }

    /// The queue for an [absolute](Self::absolute) target.
    pub(super) fn queue(&self) -> Queue {
        let whole = self.path.to_path_buf();
        // A link that a file replaces is not followed, and what does not exist yet cannot be.
        let unfollowed = usize::from(matches!(self.form, Form::File));
        let resolve =
            |start: &Path| Some(start.canonicalize().ok()?.join(whole.strip_prefix(start).ok()?));
        let mut starts = whole.ancestors().skip(unfollowed).filter(|_| !url::is_url(&whole));
        let resolved = starts.find_map(resolve);
        let rank = if let Form::Rank(shard) = self.form { Some(shard.index) } else { None };
        Queue::Target { path: resolved.unwrap_or(whole), rank }
    }

    pub(super) fn write(&self, images: &[Image], mut writer: Writer<'_>) -> Result<()> {
        let is_likely_read =
            writer.is_blocking() && matches!(self.form, Form::File | Form::Shards { .. });
        let default = if is_likely_read { CachePolicy::Auto } else { CachePolicy::NoReuse };
        writer.policy = self.policy.unwrap_or(default);
        writer.priority = self.priority;
        writer.packs = self.is_packed;
        writer.model_bytes = images.iter().map(Image::data_bytes).sum();
        match self.form {
            Form::Shards { .. } => self.write_shards(images, &mut writer),
            Form::Rank(shard) => {
                let write = |file: &NewFile| writer.write(&images[0], file);
                rank::write_shard(directory(&self.path)?, shard, self.in_place, write)
            }
            Form::Step { step, keep } => {
                run::write_step(&self.path, step, keep, |file| writer.write(&images[0], file))
            }
            Form::File => {
                writer.write(&images[0], &NewFile::new(self.path.to_path_buf(), self.in_place))
            }
        }
    }

    fn write_shards(&self, images: &[Image], writer: &mut Writer<'_>) -> Result<()> {
        let (mut transaction, generation) = Transaction::begin(directory(&self.path)?)?;
        transaction.set_in_place(self.in_place);
        let shard = |index| Shard { generation, index, count: images.len() };
        let mut index = NewIndex::default();
        for (number, image) in images.iter().enumerate() {
            image.tensors.iter().try_for_each(|it| index.add(&it.name, &it.info, shard(number)))?;
        }
        let record = index.record();
        // An index that no reader would take is refused before any shard is written.
        record.encode()?;
        for (number, image) in images.iter().enumerate() {
            let name = Layout::model().shard_name(shard(number));
            writer.write(image, &transaction.add(&name, NEW_MODE)?)?;
        }
        transaction.commit(record)
    }
}

/// An index that has yet to be written.
#[derive(Default)]
pub(super) struct NewIndex {
    weight_map: BTreeMap<String, String>,
    total_size: u64,
}

impl NewIndex {
    pub(super) fn add(&mut self, tensor: &str, info: &TensorInfo, shard: Shard) -> Result<()> {
        self.total_size += (info.data_offsets.1 - info.data_offsets.0) as u64;
        let shard = Layout::model().shard_name(shard);
        let Some(other) = self.weight_map.insert(tensor.into(), shard.clone()) else {
            return Ok(());
        };
        Err(error::invalid("checkpoint", format!("{tensor:?} is in both {other} and {shard}")))
    }

    pub(super) fn record(&self) -> Record {
        Record::index(&self.weight_map, self.total_size)
    }
}
