//! One file that a save is about to write.
//!
//! A killed writer's draft is removed by the next draft for the same path, but no later shard has
//! that path. So an empty marker names each shard while it is written.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hipfile_core::base::error;

use crate::{Draft, DraftBuilder, Result};

const MARKER_SUFFIX: &str = ".writing";

pub(super) struct Output {
    pub(super) path: PathBuf,
    pub(super) in_place: bool,
    builder: DraftBuilder,
    marker: Option<PathBuf>,
}

impl Output {
    /// A link at `path` is itself replaced.
    pub(super) fn new(path: PathBuf, in_place: bool) -> Self {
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
            let marker = folder.join(format!(".{name}{MARKER_SUFFIX}"));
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

/// The name of the shard that a file stands for, if it is a marker.
pub(super) fn marked_by(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(MARKER_SUFFIX)
}

/// Removes the drafts for `path` whose writers have died.
pub(super) fn remove_abandoned_drafts(path: &Path) {
    drop(Draft::new(path));
}
