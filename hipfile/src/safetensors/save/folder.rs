//! The folder of a sharded checkpoint: the names of its shards, its index, and what may be deleted.
//!
//! A shard's name has its checkpoint's generation, which only grows. So no index ever names a file
//! that another checkpoint writes, and replacing the index changes all the shards at once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use hipfile_core::base::{Use, error, url};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, retry_on_intr};
use serde_json::json;

use super::output::{self, Output};
use super::prefix;
use crate::safetensors::header::{Content, malformed};
use crate::safetensors::source::Source;
use crate::{Error, Result, objects};

pub(super) const INDEX: &str = "model.safetensors.index.json";

/// Readers may take this file in place of the index.
const SINGLE_FILE: &str = "model.safetensors";

const EXTENSION: &str = ".safetensors";

/// Reads as `model-g7-00001-of-00004.safetensors`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ShardName {
    pub(super) generation: u64,
    /// From 0, though the name counts from 1.
    pub(super) index: usize,
    pub(super) count: usize,
}

impl ShardName {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let numbers = name.strip_prefix("model-g")?.strip_suffix(EXTENSION)?;
        let (generation, place) = numbers.split_once('-')?;
        let (number, count) = place.split_once("-of-")?;
        let shard = Self {
            generation: generation.parse().ok()?,
            index: number.parse::<usize>().ok()?.checked_sub(1)?,
            count: count.parse().ok()?,
        };
        (shard.to_string() == name).then_some(shard)
    }
}

impl fmt::Display for ShardName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { generation, index, count } = self;
        write!(f, "model-g{generation}-{:05}-of-{count:05}{EXTENSION}", index + 1)
    }
}

/// An index that has yet to be written.
#[derive(Default)]
pub(super) struct NewIndex {
    weight_map: BTreeMap<String, String>,
    total_size: u64,
}

impl NewIndex {
    pub(super) fn add(&mut self, tensor: &str, bytes: usize, shard: ShardName) -> Result<()> {
        self.total_size += bytes as u64;
        let Some(other) = self.weight_map.insert(tensor.into(), shard.to_string()) else {
            return Ok(());
        };
        Err(error::invalid("checkpoint", format!("{tensor:?} is in both {other} and {shard}")))
    }

    /// Each shard's name, once for each of its tensors.
    pub(super) fn shards(&self) -> impl Iterator<Item = &String> {
        self.weight_map.values()
    }

    pub(super) fn text(&self) -> String {
        let metadata = json!({"total_size": self.total_size});
        format!("{:#}\n", json!({"metadata": metadata, "weight_map": self.weight_map}))
    }
}

/// A folder whose index nobody else changes, as far as its file system has locks. A prefix on a server
/// has none, and is kept safe [in another way](prefix).
pub(super) struct Folder<'a> {
    pub(super) path: &'a Path,
    /// A prefix has none.
    handle: Option<File>,
    /// The files that the index named when the lock was taken, if there was one.
    indexed: Result<Option<BTreeSet<String>>>,
}

impl<'a> Folder<'a> {
    /// Makes the folder if it is missing, and waits for its lock. Those who share the lock may each
    /// change only their own rank's shards.
    pub(super) fn lock(path: &'a Path, kind: Use) -> Result<Self> {
        if url::is_url(path) {
            return Ok(Self { path, handle: None, indexed: read_index(&path.join(INDEX)) });
        }
        let handle = make_durably(path)
            .and_then(|()| File::open(path))
            .map_err(|cause| error::os("making the folder", cause))?;
        let operation = match kind {
            Use::Shared => FlockOperation::LockShared,
            Use::Exclusive => FlockOperation::LockExclusive,
        };
        // Some network file systems lock no folders. There, only one may replace the index at a time.
        let _ = retry_on_intr(|| flock(&handle, operation));
        Ok(Self { path, handle: Some(handle), indexed: read_index(&path.join(INDEX)) })
    }

    fn is_prefix(&self) -> bool {
        self.handle.is_none()
    }

    pub(super) fn path_of(&self, shard: ShardName) -> PathBuf {
        self.path.join(shard.to_string())
    }

    /// A shard that does not exist yet.
    pub(super) fn output(&self, shard: ShardName, in_place: bool) -> Result<Output> {
        let output = Output::new(self.path_of(shard), in_place).with_mode(self.old_mode());
        output.marked(self.path, &shard.to_string())
    }

    /// What the old checkpoint allows. A new file must not allow more.
    fn old_mode(&self) -> u32 {
        let first_shard = self.old_shards().and_then(BTreeSet::first).map(String::as_str);
        let names = first_shard.into_iter().chain([SINGLE_FILE]);
        let found = names.filter_map(|name| self.path.join(name).metadata().ok());
        found.fold(0o666, |mode, old| mode & old.permissions().mode())
    }

    /// What the index names, if there is one that can be read.
    fn old_shards(&self) -> Option<&BTreeSet<String>> {
        self.indexed.as_ref().ok()?.as_ref()
    }

    /// The generation that the index names, if we wrote it.
    pub(super) fn committed_generation(&self) -> Result<Option<u64>> {
        Ok(self.indexed.as_ref().map_err(Clone::clone)?.as_ref().and_then(newest))
    }

    /// The same, as the index is now. A damaged one names none, and may be replaced.
    pub(super) fn current_generation(&self) -> Result<Option<u64>> {
        match read_index(&self.path.join(INDEX)) {
            Ok(indexed) => Ok(indexed.as_ref().and_then(newest)),
            Err(cause) if matches!(cause.root_cause(), Error::Invalid { .. }) => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    pub(super) fn file_names(&self) -> Result<BTreeSet<String>> {
        if self.is_prefix() {
            return objects::names(self.path).map(BTreeSet::from_iter);
        }
        let list = || -> io::Result<_> {
            let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
            fs::read_dir(self.path)?.map(|entry| entry.map(name)).collect()
        };
        list().map_err(|cause| error::os("listing the folder", cause))
    }

    /// A generation above that of every shard that is here, or that the index names.
    pub(super) fn next_generation(&self) -> Result<u64> {
        let last = newest(&self.file_names()?).max(self.old_shards().and_then(newest));
        let next = last.unwrap_or(0).checked_add(1);
        next.ok_or_else(|| error::invalid("folder", "a shard in it has the highest step there is"))
    }

    /// Deletes the shards that `is_unwanted` picks, and their drafts.
    pub(super) fn remove(&self, is_unwanted: impl Fn(ShardName) -> bool) -> Result<()> {
        let mut result = Ok(());
        for name in self.file_names()? {
            let Some(shard) = shard_of(&name).filter(|shard| is_unwanted(*shard)) else { continue };
            if output::marked_by(&name).is_some() {
                output::remove_abandoned_drafts(&self.path_of(shard));
            }
            result = result.and(self.remove_file(&name));
        }
        result
    }

    fn remove_file(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        output::remove(&path).map_err(|cause| error::file("delete", path, cause))
    }

    fn sync(&self) -> Result<()> {
        self.handle
            .iter()
            .try_for_each(sync)
            .map_err(|cause| error::os("syncing the folder", cause))
    }

    /// Gives the generation for a whole new checkpoint, and makes room for it.
    pub(super) fn begin_generation(&self) -> Result<u64> {
        // In a prefix, what looks left over may be another save's work.
        if self.is_prefix() {
            return self.claim_generation();
        }
        let generation = self.next_generation()?;
        self.remove_leftovers().map(|()| generation)
    }

    /// Frees the room that killed saves took. With no index to say which those are, they stay
    /// until there is one.
    fn remove_leftovers(&self) -> Result<()> {
        if let Some(indexed) = self.old_shards() {
            // A crash must not bring back an older index, whose shards these may be.
            self.sync()?;
            let _ = self.remove(|shard| !indexed.contains(&shard.to_string()));
        }
        Ok(())
    }

    fn write_index(&self, index: &NewIndex, in_place: bool) -> Result<()> {
        let draft =
            Output::new(self.path.join(INDEX), in_place).with_mode(self.old_mode()).open()?;
        let write = || {
            let mut file = File::from(draft.file().as_fd().try_clone_to_owned()?);
            file.write_all(index.text().as_bytes())
        };
        write().map_err(|cause| error::os("writing the index", cause))?;
        draft.commit()
    }

    /// Replaces the index with one of `generation`'s shards, and then deletes what it outdates.
    pub(super) fn publish(&self, index: &NewIndex, generation: u64, in_place: bool) -> Result<()> {
        if self.is_prefix() {
            self.swap_index(index, generation)?;
        } else {
            self.write_index(index, in_place)?;
        }

        // Only this file would mislead a reader. The others cost room, so the save still counts.
        self.remove_file(SINGLE_FILE)?;
        let new: BTreeSet<_> = index.shards().collect();
        // An index may come from anywhere, so only shards that are right here are deleted.
        let is_shard = |name: &&String| !name.contains('/') && name.ends_with(EXTENSION);
        let old = self.old_shards().into_iter().flatten();
        for name in old.filter(is_shard).filter(|name| !new.contains(name)) {
            let _ = self.remove_file(name);
        }
        let _ = self
            .remove(|shard| shard.generation < generation || shard == prefix::claim_of(generation));
        self.sync()
    }
}

impl Drop for Folder<'_> {
    fn drop(&mut self) {
        // Closing is not enough: a child that was forked meanwhile would keep the lock.
        self.handle.iter().for_each(|handle| _ = flock(handle, FlockOperation::Unlock));
    }
}

/// The files that an index names, if it exists.
fn read_index(path: &Path) -> Result<Option<BTreeSet<String>>> {
    match Source::open(path).map(|source| source.content) {
        Ok(Content::Index(index)) => Ok(Some(index.into_keys().collect())),
        Ok(Content::Tensors { .. }) => {
            Err(error::file("load", path, malformed("it has tensors, where an index should be")))
        }
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(cause),
    }
}

fn newest(names: &BTreeSet<String>) -> Option<u64> {
    names.iter().filter_map(|name| shard_of(name)).map(|shard| shard.generation).max()
}

/// The shard that a file is, or is the marker of.
fn shard_of(name: &str) -> Option<ShardName> {
    ShardName::parse(output::marked_by(name).unwrap_or(name))
}

/// Makes a folder and its missing parents, so that they outlast a crash.
fn make_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(&path)?;
    let mut parents = missing.into_iter().filter_map(Path::parent);
    parents.try_for_each(|parent| sync(&File::open(parent)?))
}

/// Syncs a folder, if its file system can.
fn sync(folder: &File) -> io::Result<()> {
    match retry_on_intr(|| rustix::fs::fsync(folder)) {
        Err(Errno::INVAL | Errno::NOTSUP | Errno::NOSYS) => Ok(()),
        synced => Ok(synced?),
    }
}
