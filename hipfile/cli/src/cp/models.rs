//! Copies each checkpoint of several files as a whole, so that no reader finds parts of two.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind::PermissionDenied;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use hipfile::RegisteredFile;
use hipfile::internals::{Directory, Layout, Names, Record, Transaction, directory};
use hipfile::internals::{REMOTE_THREADS, try_map};
use hipfile::remote::redact;

use super::copier::{Copier, status_of};
use super::plan::Item;

/// A checkpoint whose files have been opened together, and so are those of one save.
pub(super) struct Model {
    pub(super) layout: Layout,
    record: Record,
    pub(super) files: BTreeMap<String, Item>,
    /// When each local file had last been written.
    modified: Vec<Option<SystemTime>>,
}

/// One folder of a copy.
pub(super) struct Folder {
    /// As the items' destinations spell it.
    dst: PathBuf,
    target: Arc<dyn Directory>,
    pub(super) models: Vec<Model>,
    /// The files that are copied one by one.
    plain: Names,
}

impl Folder {
    /// Takes the checkpoints out of a folder's `files`, with what their saves have left lying.
    pub(super) fn new(src: &Path, dst: &Path, files: &mut BTreeMap<String, Item>) -> Result<Self> {
        let source = directory(src)?;
        let target = directory(dst)?;
        let layouts: Vec<_> = files.keys().filter_map(|name| Layout::of_record(name)).collect();
        let mut models = Vec::new();
        for layout in layouts {
            let model = Model::open(&*source, &*target, layout, files);
            models.extend(model.with_context(|| format!("cannot copy {:?}", redact(src)))?);
        }
        // Two records that share a file cannot be committed one after the other.
        let names: Vec<_> = models.iter().flat_map(|model| model.files.keys()).collect();
        if names.len() != names.iter().copied().cloned().collect::<Names>().len() {
            let plain = files.keys().cloned().collect();
            return Ok(Self { dst: dst.into(), target, models: Vec::new(), plain });
        }
        for Model { layout, record, files: own, .. } in &models {
            let expired = record.expiries();
            let is_used = |name: &String| name == layout.record() || own.contains_key(name);
            files.retain(|name, _| {
                !is_used(name) && !layout.is_generated(name) && !expired.contains_key(name)
            });
        }

        let is_unfinished = |name: &String| Layout::is_ours(name);
        if src.extension().is_some_and(|ending| ending == "draft") {
            files.retain(|name, _| !is_unfinished(name));
        }
        if let Some(name) = files.keys().find(|name| is_unfinished(name)) {
            bail!(
                "cannot copy {:?}: its save has not finished, and has left {name:?}",
                redact(src)
            );
        }
        Ok(Self { dst: dst.into(), target, models, plain: files.keys().cloned().collect() })
    }

    /// What the target has, if plain files could be taken for a part of that.
    fn target_names(&self) -> Result<Names> {
        let is_weights = |name: &String| is_shard(name) || name.ends_with(".safetensors");
        match self.plain.iter().any(is_weights).then(|| self.target.names()) {
            // Keys that may only write can still upload plain files.
            Some(Err(cause)) if cause.kind() == PermissionDenied => Ok(Names::new()),
            listed => Ok(listed.transpose()?.unwrap_or_default()),
        }
    }

    /// Shards with no record cannot be replaced together. So the old set goes first, and readers
    /// refuse the new one until it is complete. A set stays if all of its files are `existing` copies.
    pub(super) fn remove_old_sets(&self, existing: &mut HashSet<PathBuf>) -> Result<()> {
        // The files of all the ranks of a distributed checkpoint are one set.
        let set_of = |name: &String| match Layout::Manifest.is_other_form(name) {
            true => String::new(),
            false => whole(name),
        };
        let mut old = self.target_names()?;
        let differs = |name: &&String| is_shard(name) && !existing.contains(&self.dst.join(name));
        let overwritten = self.plain.intersection(&old).filter(differs);
        let sets: Names = overwritten.map(set_of).collect();
        old.retain(|name| is_shard(name) && sets.contains(&set_of(name)));
        old.iter().for_each(|name| _ = existing.remove(&self.dst.join(name)));
        if !old.is_empty() {
            self.target.remove(&old)?;
            self.target.sync()?;
        }
        Ok(())
    }

    /// Copies its checkpoints, once the plain files have arrived.
    pub(super) fn copy_models(&self, copier: &Copier<'_>, in_place: bool) -> Result<()> {
        let copy = || {
            for model in &self.models {
                model.copy(self, copier, in_place)?;
            }
            // An old record would hide a model that has come as plain files.
            let present = self.target_names()?;
            for layout in present.difference(&self.plain).filter_map(|it| Layout::of_record(it)) {
                let is_copied = self.models.iter().any(|model| model.layout == layout);
                let is_new_form = |name: &String| {
                    layout.is_other_form(name) || layout.is_other_form(&whole(name))
                };
                if !is_copied && self.plain.iter().any(is_new_form) {
                    Transaction::withdraw(Arc::clone(&self.target), layout, &self.all_names())?;
                }
            }
            anyhow::Ok(())
        };
        copy().with_context(|| format!("cannot copy to {:?}", redact(self.target.path())))
    }

    fn all_names(&self) -> Names {
        let of_models = self.models.iter().flat_map(|model| model.files.keys());
        self.plain.iter().chain(of_models).cloned().collect()
    }
}

fn is_shard(name: &str) -> bool {
    whole(name) != name || name.ends_with(".distcp")
}

/// `model-00001-of-00002.safetensors` is a part of `model.safetensors`.
fn whole(name: &str) -> String {
    let without_numbers = || {
        let (before, after) = name.rsplit_once("-of-")?;
        let (stem, number) = before.rsplit_once('-')?;
        let (count, extension) = after.split_once('.')?;
        number.parse::<u32>().and(count.parse::<u32>()).ok()?;
        matches!(extension.rsplit('.').next()?, "safetensors" | "bin")
            .then(|| format!("{stem}.{extension}"))
    };
    without_numbers().unwrap_or_else(|| name.into())
}

impl Model {
    /// Gives `None` for a file that is only named like a record.
    fn open(
        source: &dyn Directory,
        target: &dyn Directory,
        layout: Layout,
        listed: &BTreeMap<String, Item>,
    ) -> Result<Option<Self>> {
        let record = Record::read_sound(source, &layout)?;
        let Some(record) = record.filter(|record| record.foreign_file().is_none()) else {
            return Ok(None);
        };
        let opened = match Record::open_files(source, &layout, open_all) {
            // A download of one format often has the index of another, and none of its shards.
            Err(_) if is_spare(&record, listed) && !has_files(target, &layout)? => return Ok(None),
            opened => opened?,
        };
        let (record, opened) = opened.context("its checkpoint has been removed meanwhile")?;
        let mut files = BTreeMap::new();
        for (name, file) in record.files().into_iter().zip(opened) {
            let item = Item::of_open(source.path_of(&name)?, target.path_of(&name)?, file)?;
            files.insert(name, item);
        }
        let modified = files.values().map(modified).collect();
        Ok(Some(Self { layout, record, files, modified }))
    }

    /// Whether the target's checkpoint is this one, whatever its files are called there.
    fn is_in(&self, target: &dyn Directory, copier: &Copier<'_>) -> Result<bool> {
        let Some(present) = Record::read_sound(target, &self.layout)? else { return Ok(false) };
        let new_names: BTreeMap<_, _> = self.files.keys().cloned().zip(present.files()).collect();
        let mut record = self.record.clone();
        record.rename(&new_names);
        if new_names.len() != self.files.len() || !record.is_same_checkpoint(&present) {
            return Ok(false);
        }
        let pairs: Vec<_> = self.files.values().zip(new_names.values()).collect();
        let has_copy = |(item, name): &(&Item, &String)| {
            target.path_of(name).map(|copy| copier.has_copy(item, &copy))
        };
        Ok(!try_map(&pairs, REMOTE_THREADS, has_copy)?.contains(&false))
    }

    fn copy(&self, folder: &Folder, copier: &Copier<'_>, in_place: bool) -> Result<()> {
        if copier.args.skip_existing && self.is_in(&*folder.target, copier)? {
            self.files.values().for_each(|item| copier.skip(item));
            return Ok(());
        }
        let own = self.record.files();
        let others = &folder.all_names() - &own;
        let target = Arc::clone(&folder.target);
        let (mut transaction, new_names) =
            Transaction::begin_copy(target, self.layout.clone(), &own, others, in_place)?;
        let mut copies = Vec::new();
        for (name, item) in &self.files {
            copies.push((item, transaction.add(&new_names[name], item.mode)?));
        }
        copier.for_each(&copies, |(item, file)| {
            copier.copy(&item.src, &item.open()?, &file.path, file.open(item.len)?)
        })?;
        drop(copies);
        // Another library may save by writing over its files.
        let is_unchanged = self.files.values().map(modified).eq(self.modified.iter().copied());
        ensure!(is_unchanged, "a shard has been written to while it was copied");
        let mut record = self.record.clone();
        record.rename(&new_names);
        Ok(transaction.commit(record)?)
    }
}

fn modified(item: &Item) -> Option<SystemTime> {
    status_of(&item.src, item.opened.as_ref()?)?.modified().ok()
}

/// Whether none of the record's files was listed, and no save of ours has written it.
fn is_spare(record: &Record, listed: &BTreeMap<String, Item>) -> bool {
    !record.files().iter().any(|name| listed.contains_key(name) || Layout::is_ours(name))
}

fn has_files(directory: &dyn Directory, layout: &Layout) -> Result<bool> {
    let Some(record) = Record::read_sound(directory, layout)? else { return Ok(false) };
    Ok(!record.files().is_disjoint(&directory.names()?))
}

/// A file that is open can be read to its end after a save has deleted it.
fn open_all(paths: &[PathBuf]) -> hipfile::Result<Vec<RegisteredFile>> {
    try_map(paths, REMOTE_THREADS, |path| RegisteredFile::open(path))
}
