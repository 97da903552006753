//! One file that a save is about to write.
//!
//! A killed writer's draft is removed by the next draft for the same path, but no later shard has
//! that path. So an empty marker names each shard while it is written.

use std::fs::{self, File};
use std::path::PathBuf;

use hipfile_core::base::{error, url};

use crate::{Draft, DraftBuilder, Result};

const MARKER_SUFFIX: &str = ".writing";

/// A file's path, and how to write it. Keep this until its draft has been committed or dropped.
#[derive(Debug)]
pub struct NewFile {
    /// A link there is itself replaced.
    pub path: PathBuf,
    /// Whether it has no draft on a disk, and is written in the order of offsets.
    pub(crate) in_place: bool,
    pub(super) builder: DraftBuilder,
    marker: Option<PathBuf>,
}

impl NewFile {
    pub(crate) fn new(path: PathBuf, in_place: bool) -> Self {
        let in_place = in_place || url::is_url(&path);
        Self { path, in_place, builder: Draft::builder().in_place(in_place), marker: None }
    }

    /// Gives the file at most this mode, if it replaces none.
    pub(super) fn with_mode(mut self, mode: u32) -> Self {
        self.builder = self.builder.clone().mode(mode);
        self
    }

    /// Makes the marker for this file, whose name is `name`.
    pub(super) fn marked(mut self, name: &str) -> Result<Self> {
        if !self.in_place {
            let marker = self.path.with_file_name(marker_for(name));
            File::create_new(&marker).map_err(|cause| error::os("creating a file", cause))?;
            self.marker = Some(marker);
        }
        Ok(self)
    }

    /// Makes the draft, for a file that will have `len` bytes.
    pub fn open(&self, len: u64) -> Result<Draft> {
        self.builder.clone().expected_len(len).open(&self.path)
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        self.marker.iter().for_each(|marker| _ = fs::remove_file(marker));
    }
}

pub(crate) fn marker_for(name: &str) -> String {
    format!(".{name}{MARKER_SUFFIX}")
}

/// The name that a file stands for, if it is a marker.
pub(crate) fn marked_by(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(MARKER_SUFFIX)
}

/// The file's own name, or the one that it is the marker for.
pub(super) fn unmarked(name: &str) -> &str {
    marked_by(name).unwrap_or(name)
}
