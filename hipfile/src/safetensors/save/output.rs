//! One file that a save is about to write.
//!
//! A killed writer's draft is removed by the next draft for the same path, but no later shard has
//! that path. So an empty marker names each shard while it is written.

use std::fs::{self, File};
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use hipfile_core::base::{error, url};

use crate::{Draft, DraftBuilder, Result, objects};

const MARKER_SUFFIX: &str = ".writing";

pub(super) struct Output {
    pub(super) path: PathBuf,
    /// Whether it has no draft on a disk, and is written in the order of offsets.
    pub(super) in_place: bool,
    builder: DraftBuilder,
    marker: Option<PathBuf>,
}

impl Output {
    /// A link at `path` is itself replaced.
    pub(super) fn new(path: PathBuf, in_place: bool) -> Self {
        let in_place = in_place || url::is_url(&path);
        Self { path, in_place, builder: Draft::builder().in_place(in_place), marker: None }
    }

    /// Gives the file at most this mode, if it replaces none.
    pub(super) fn with_mode(mut self, mode: u32) -> Self {
        self.builder = self.builder.clone().mode(mode);
        self
    }

    /// Makes the marker for the shard `name` of `folder`, which stays until this is dropped.
    pub(super) fn marked(mut self, folder: &Path, name: &str) -> Result<Self> {
        if !self.in_place {
            let marker = folder.join(marker_for(name));
            File::create_new(&marker).map_err(|cause| error::os("creating a file", cause))?;
            self.marker = Some(marker);
        }
        Ok(self)
    }

    pub(super) fn open(&self) -> Result<Draft> {
        self.builder.open(&self.path)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.marker.iter().for_each(|marker| _ = fs::remove_file(marker));
    }
}

/// Deletes a file or an object, if it is there.
pub(super) fn remove(path: &Path) -> Result<()> {
    if url::is_url(path) {
        return objects::remove(path);
    }
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != NotFound => Err(error::os("unlink", cause)),
        _ => Ok(()),
    }
}

/// A path that names the same place after the working directory has changed.
pub(super) fn absolute(path: &Path) -> Result<PathBuf> {
    if url::is_url(path) {
        return Ok(path.to_owned());
    }
    std::path::absolute(path).map_err(|cause| error::os("getcwd", cause))
}

/// The name of the marker for the shard `name`.
pub(super) fn marker_for(name: &str) -> String {
    format!(".{name}{MARKER_SUFFIX}")
}

/// The name of the shard that a file stands for, if it is a marker.
pub(super) fn marked_by(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(MARKER_SUFFIX)
}

/// Removes the drafts for `path` whose writers have died.
pub(super) fn remove_abandoned_drafts(path: &Path) {
    drop(Draft::new(path));
}
