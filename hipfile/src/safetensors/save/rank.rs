//! One checkpoint that several processes save together.

use std::io::ErrorKind::NotFound;
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::url::Discreet;
use hipfile_core::base::{Use, error};

use super::Target;
use super::target::{NEW_MODE, NewIndex};
use crate::Result;
use crate::checkpoint::{Directory, Layout, NewFile, Shard, Transaction, directory};
use crate::safetensors::header::{Content, malformed};
use crate::safetensors::parsed::ParsedFile;

/// One of several processes that each save a shard of one checkpoint. They need share only the
/// folder, and a barrier of yours:
///
/// 1. Each [joins](Self::join) once, when it starts and before it loads from the folder.
/// 2. Each saves its tensors to its [`target`](Self::target) for a step, and waits until that is durable.
/// 3. After a barrier, one of them [commits](Self::commit) the step.
///
/// Until then readers find the old checkpoint. The folder is then as [`Target::shards`] leaves it.
///
/// ```
/// use hipfile::safetensors::{Checkpoint, Dtype, Model, Rank};
///
/// # let folder = tempfile::tempdir()?;
/// let gpu = hipfile::Device::auto()?;
/// let ranks = [Rank::join(&folder, 0, 2)?, Rank::join(&folder, 1, 2)?];
/// for (rank, name) in ranks.iter().zip(["first", "second"]) {
///     let mut checkpoint = Checkpoint::new(&gpu);
///     checkpoint.add(name, Dtype::F32, &[8], gpu.alloc::<f32>(8)?)?;
///     checkpoint.save_to(&rank.target(1000))?;
/// }
/// ranks[0].commit(1000)?;
/// assert_eq!(Model::open(&folder)?.tensors().len(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rank {
    folder: Discreet,
    index: usize,
    count: usize,
    in_place: bool,
}

impl Rank {
    /// Becomes rank `index` of `count`, and makes the folder if it is missing. This deletes the
    /// rank's shards that were never committed, so that none of an earlier run can join this one's.
    ///
    /// # Errors
    /// `index` is not below `count`, the folder cannot be changed, or its index is damaged.
    pub fn join(folder: impl AsRef<Path>, index: usize, count: usize) -> Result<Self> {
        let path = folder.as_ref();
        let join = || {
            if index >= count {
                return Err(error::invalid("rank", format!("{index} is not below {count}")));
            }
            let directory = directory(path)?;
            let folder = Discreet::new(directory.path());
            let transaction = Transaction::join(directory, 0, Use::Shared)?;
            let committed = transaction.committed_generation()?;
            transaction.remove_shards(|it| it.index == index && Some(it.generation) > committed)?;
            Ok(Self { folder, index, count, in_place: false })
        };
        join().map_err(|cause| error::file("join", path, cause))
    }

    /// As [`Target::in_place`], for its shards and for the index.
    #[must_use]
    pub fn in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// This rank's shard of `step`. A save to it fails unless the step is above the last that was
    /// committed. It may start before an earlier step has been committed.
    pub fn target(&self, step: u64) -> Target {
        let shard = Shard { generation: step, index: self.index, count: self.count };
        Target::of_rank(&self.folder, shard).in_place(self.in_place)
    }

    /// Makes the shards of `step` the folder's checkpoint, durably, and deletes the older ones.
    ///
    /// # Errors
    /// A rank has not finished saving that step, two ranks have a tensor of the same name, or a
    /// later step has been committed. The old checkpoint then stays.
    pub fn commit(&self, step: u64) -> Result<()> {
        let commit = || {
            let directory = directory(&self.folder)?;
            let mut transaction = Transaction::join(Arc::clone(&directory), step, Use::Exclusive)?;
            transaction.set_in_place(self.in_place);
            if let Some(later) = transaction.committed_generation()?.filter(|last| *last > step) {
                return Err(not_above(step, later));
            }
            let mut index = NewIndex::default();
            let shard_of = |rank| Shard { generation: step, index: rank, count: self.count };
            let path_of = |rank| directory.path_of(&Layout::model().shard_name(shard_of(rank)));
            let paths: Vec<_> = (0..self.count).map(path_of).collect::<Result<_>>()?;
            for (rank, source) in ParsedFile::open_each(&paths).enumerate() {
                if source.as_ref().is_err_and(|cause| cause.kind() == NotFound) {
                    let reason = format!("rank {rank} of {} has not saved step {step}", self.count);
                    return Err(error::invalid("checkpoint", reason));
                }
                let (Content::Tensors { header, .. } | Content::Packed { header, .. }) =
                    source?.content
                else {
                    return Err(malformed(format!("rank {rank}'s file is JSON, and no shard")));
                };
                for (name, info) in header.tensors.tensors() {
                    index.add(&name, info, shard_of(rank))?;
                }
            }
            transaction.commit(index.record())
        };
        commit().map_err(|cause| error::file("commit", &*self.folder, cause))
    }
}

/// Has `write` make a rank's shard, once it is sure that no index names it and no file has it.
pub(super) fn write_shard(
    directory: Arc<dyn Directory>,
    shard: Shard,
    in_place: bool,
    write: impl FnOnce(&NewFile) -> Result<()>,
) -> Result<()> {
    let mut transaction = Transaction::join(Arc::clone(&directory), shard.generation, Use::Shared)?;
    transaction.set_in_place(in_place);
    if let Some(last) = transaction.committed_generation()?.filter(|last| *last >= shard.generation)
    {
        return Err(not_above(shard.generation, last));
    }
    transaction.remove_shards(|other| other == shard)?;
    let name = Layout::model().shard_name(shard);
    let file = transaction.add_lasting(&name, NEW_MODE)?;
    // An earlier step may be committed while this one is written.
    drop(transaction);
    // A shard that has its name but is not durable must not be committed.
    write(&file).inspect_err(|_| _ = directory.remove(&[name].into()))
}

fn not_above(step: u64, committed: u64) -> crate::Error {
    error::invalid("step", format!("{step} is not above {committed}, which the folder has now"))
}
