//! A checkpoint whose ranks name their files at random, and whose coordinator commits a manifest.
//!
//! PyTorch's reader knows no manifest, and takes every file in a folder. So on a disk the ranks write
//! into a hidden folder beside the target, and the commit renames a finished folder into place.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind::{AlreadyExists, NotFound, PermissionDenied, Unsupported};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hipfile_core::base::{Use, error, url};
use hipfile_core::store::draft::sync_folder;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::layout::{self, LONE_FILE};
use super::local::Local;
use super::staging::{Staging, make_like};
use super::transaction::Replaces;
use super::{Directory, Layout, Names, Record, Transaction, directory};
use crate::{Result, objects};

/// One rank's part in a save.
#[derive(Debug)]
pub struct Save {
    target: Arc<dyn Directory>,
    /// A prefix has none.
    staging: Option<Staging>,
    replaces: Replaces,
}

/// A rank, and what it may do.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    /// Whether it will commit. The coordinator must begin before any rank writes.
    pub is_coordinator: bool,
    /// Whether a checkpoint that is there may be replaced.
    pub overwrite: bool,
}

impl Save {
    /// Refuses a target that cannot be saved to, and frees the space that killed saves took.
    pub fn begin(path: &Path, role: Role) -> Result<Self> {
        let begin = || {
            let target = directory(path)?;
            let staging = (!url::is_url(path)).then(|| Staging::beside(target.path()));
            let replaces = if role.overwrite { Replaces::Anything } else { Replaces::Nothing };
            let mut save = Self { target, staging, replaces };
            if role.is_coordinator {
                if !save.check_target()?.is_empty() && save.staging.is_some() {
                    save.transaction(&[])?.reclaim(&Names::new())?;
                }
                save.staging
                    .iter_mut()
                    .try_for_each(|staging| staging.enter(save.target.path()))?;
            }
            Ok(save)
        };
        begin().map_err(|cause| error::file("save", path, cause))
    }

    /// Gives the target's names, unless it has files that must not be replaced.
    fn check_target(&self) -> Result<Names> {
        let names = self.target.names()?;
        let is_unfinished =
            |name: &String| self.staging.is_none() && Layout::Manifest.is_generated(name);
        if self.replaces == Replaces::Nothing && !names.iter().all(is_unfinished) {
            let reason =
                "it is not empty, or another save has come first; overwrite=True replaces it";
            return Err(error::remote(AlreadyExists, None, reason));
        }
        Ok(names)
    }

    /// The names and the paths for this rank's files.
    pub fn new_files(&self, rank: usize, count: usize) -> Result<Vec<(String, PathBuf)>> {
        self.staging.iter().try_for_each(|staging| staging.folder.make())?;
        let folder = self.staging.as_ref().map_or(&*self.target, |staging| &staging.folder);
        let new_file = |index| {
            let name = layout::with_random_part(&layout::rank_file(rank, index, count));
            folder.path_of(&name).map(|path| (name, path))
        };
        (0..count).map(new_file).collect()
    }

    /// Makes these durable files the checkpoint, or else deletes them.
    pub fn commit(mut self, files_by_rank: &[Vec<String>]) -> Result<()> {
        let files = &files_by_rank.concat();
        let committed = match &self.staging {
            Some(staging) => self.commit_folder(&staging.folder, files, usual_names(files_by_rank)),
            None => self.transaction(files).and_then(|it| it.commit(Record::manifest(files))),
        };
        self.staging.iter_mut().for_each(|staging| staging.has_published = committed.is_ok());
        committed.map_err(|cause| error::file("save", self.target.path(), cause))
    }

    fn transaction(&self, files: &[String]) -> Result<Transaction> {
        let target = Arc::clone(&self.target);
        let mut transaction =
            Transaction::new(target, Layout::Manifest, Use::Exclusive, self.replaces)?;
        transaction.added.extend(files.iter().cloned());
        Ok(transaction)
    }

    fn commit_folder(&self, staging: &Local, files: &[String], usual: Vec<String>) -> Result<()> {
        let finished = Local(staging.0.join(layout::random_id()));
        let committed = self.finish_folder(staging, &finished, files, usual);
        // After an exchange, this is the old checkpoint.
        let _ = fs::remove_dir_all(&finished.0);
        let _ = staging.remove(&files.iter().cloned().collect());
        committed
    }

    fn finish_folder(
        &self,
        staging: &Local,
        finished: &Local,
        files: &[String],
        usual: Vec<String>,
    ) -> Result<()> {
        let target = self.target.path();
        make_like(finished, target)?;
        for (name, usual) in files.iter().zip(&usual) {
            move_file(&staging.0.join(name), &finished.0.join(usual))?;
        }
        let manifest = Transaction::new(
            Arc::new(Local(finished.0.clone())),
            Layout::Manifest,
            Use::Exclusive,
            Replaces::Nothing,
        );
        let mut record = Record::manifest(&usual);
        manifest?.commit(record.clone())?;

        // This only takes the place of nothing, or of an empty folder.
        if let Err(cause) = fs::rename(&finished.0, target) {
            if self.check_target()?.is_empty() {
                return Err(error::os("rename", cause));
            }
            let transaction = self.transaction(files)?;
            if !self.exchange(finished)? {
                // The folder has files of the user's, or its file system exchanges no folders.
                for (name, usual) in files.iter().zip(&usual) {
                    move_file(&finished.0.join(usual), &target.join(name))?;
                }
                self.target.sync()?;
                record.rename(&usual.into_iter().zip(files.to_vec()).collect::<BTreeMap<_, _>>());
                return transaction.commit(record);
            }
        }
        sync_folder(target.parent().unwrap_or(target))
    }

    /// Swaps the two folders, if the target has nothing but a checkpoint. Says whether it has.
    fn exchange(&self, finished: &Local) -> Result<bool> {
        let layout = Layout::Manifest;
        let is_part = |name: &String| {
            name == layout.record() || layout.is_other_form(name) || layout.is_generated(name)
        };
        let swap =
            || renameat_with(CWD, &finished.0, CWD, self.target.path(), RenameFlags::EXCHANGE);
        Ok(self.target.names()?.iter().all(is_part) && swap().is_ok())
    }
}

/// What PyTorch's Hugging Face writer would call these files.
fn usual_names(files_by_rank: &[Vec<String>]) -> Vec<String> {
    let of_rank =
        |(rank, count)| (0..count).map(move |index| layout::rank_file(rank, index, count));
    let names: Vec<_> = files_by_rank.iter().map(Vec::len).enumerate().flat_map(of_rank).collect();
    if names.len() == 1 { vec![LONE_FILE.into()] } else { names }
}

fn move_file(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(|cause| match cause.kind() {
        NotFound => {
            let reason = format!("{from:?} is missing; all ranks must save to one shared folder");
            error::remote(NotFound, None, reason)
        }
        _ => error::os("rename", cause),
    })
}

/// Removes the files that killed saves to `path` have left beside it. A later save must have ended.
pub(crate) fn remove_draft(path: &Path) {
    if !url::is_url(path) {
        let mut staging = Staging::beside(path);
        staging.has_published = true;
        staging.remove_if_unused();
    }
}

/// Removes the checkpoint at `path` and the files of unfinished saves, and the folder if that is all
/// that it has. If one `was_committed` there, its files are found by their names too.
pub(crate) fn remove(path: &Path, was_committed: bool) -> Result<()> {
    let (folder, layout) = (directory(path)?, Layout::Manifest);
    let named = Record::read_sound(&*folder, &layout)?.map(|record| record.files());
    let is_part = |name: &String| match &named {
        _ if layout.is_generated(name) => true,
        Some(named) => named.contains(name),
        None => was_committed && (name == LONE_FILE || layout::is_rank_file(name)),
    };
    let present = folder.names()?;
    folder.remove(&present.iter().filter(|name| is_part(name)).cloned().collect())?;
    // The manifest goes last, so that a kill leaves it to name what remains.
    folder.remove(&present.into_iter().filter(|name| name == layout.record()).collect())?;
    if !url::is_url(path) {
        let _ = fs::remove_dir(path);
    }
    Ok(())
}

/// The files of one save.
#[derive(Debug)]
pub struct Opened<T> {
    /// What `open` has made of them.
    pub files: T,
    /// Tells this save from any other, if it has a manifest.
    pub save_id: Option<String>,
}

/// Whether `path` is the URL of a model's file. A prefix may be named like one too.
fn is_one_object(path: &Path) -> bool {
    let is_named_so =
        ["safetensors", "hipack", "json"].iter().any(|it| path.extension() == Some(it.as_ref()));
    url::is_url(path) && is_named_so && objects::open(path, 1).is_ok_and(|it| !it.start.is_empty())
}

/// Has `open` open the files of one whole save. Gives `None` if there is no such checkpoint, though
/// there may be one of another kind.
pub fn open<T>(path: &Path, open: impl Fn(&[PathBuf]) -> Result<T>) -> Result<Option<Opened<T>>> {
    let find = || {
        if is_one_object(path) {
            return Ok(None);
        }
        let directory = directory(path)?;
        let layout = Layout::Manifest;
        let names = match directory.names() {
            // The web has no listings.
            Err(cause) if cause.kind() == Unsupported => return Ok(None),
            // A manifest names all that a reader needs.
            Err(cause) if cause.kind() == PermissionDenied && url::is_url(path) => {
                let has_record = matches!(directory.read(layout.record(), 1), Ok(Some(_)));
                has_record.then(|| layout.record().to_owned()).into_iter().collect()
            }
            listed => listed?,
        };
        if names.contains(layout.record()) {
            let opened = Record::open_files(&*directory, &layout, &open)?;
            return Ok(opened.map(|(record, files)| Opened { files, save_id: record.save_id() }));
        }
        let is_being_copied = layout.newest(&names).is_some();
        let has_other_form = names.iter().any(|name| layout.is_other_form(name));
        if is_being_copied
            || (!has_other_form && names.iter().any(|name| layout.is_generated(name)))
        {
            let reason = format!("its save has not finished, for it has no {}", layout.record());
            return Err(error::remote(NotFound, None, reason));
        }
        let shards = names.iter().filter(|name| layout::is_rank_file(name));
        let paths: Vec<_> = shards.map(|name| directory.path_of(name)).collect::<Result<_>>()?;
        let opened = (!paths.is_empty()).then(|| open(&paths)).transpose()?;
        Ok(opened.map(|files| Opened { files, save_id: None }))
    };
    find().map_err(|cause| error::file("load", path, cause))
}
