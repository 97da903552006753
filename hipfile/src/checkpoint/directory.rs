//! The few operations on a folder that a checkpoint needs, and that a prefix has too.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hipfile_core::base::url::{self, Discreet};
use hipfile_core::base::{Use, error};

use super::local::Local;
use super::lock::Lock;
use super::prefix::Prefix;
use crate::{DraftBuilder, Result};

/// The names of files in one directory.
pub type Names = BTreeSet<String>;

/// A local folder, or a prefix on a server.
pub trait Directory: Debug + Send + Sync {
    /// It names the same place after the working directory has changed.
    fn path(&self) -> &Path;

    /// The path or the URL of a file.
    fn path_of(&self, name: &str) -> Result<PathBuf>;

    /// What is right in it. One that does not exist is empty.
    fn names(&self) -> Result<Names>;

    /// The folders that are right in it.
    fn folders(&self) -> Result<Names>;

    /// Up to `limit` bytes of a file, if it exists.
    fn read(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>>;

    /// Makes an empty file, and says whether this caller was the first.
    fn create_if_absent(&self, name: &str) -> Result<bool>;

    /// Replaces a file, unless a rival does so while `content` runs. Says whether it has.
    fn replace(
        &self,
        name: &str,
        draft: &DraftBuilder,
        content: &mut dyn FnMut() -> Result<Vec<u8>>,
    ) -> Result<bool>;

    /// Deletes as many of the files as it can. One that does not exist is no error.
    fn remove(&self, names: &Names) -> Result<()>;

    /// Makes the changes so far outlast a crash.
    fn sync(&self) -> Result<()>;

    /// Makes the directory if it is missing, and waits for its lock, if it has one.
    fn lock(&self, kind: Use) -> Result<Option<Lock>>;

    /// How long a replaced checkpoint's files must stay, where readers cannot hold them open.
    fn grace_period(&self) -> Option<Duration>;

    /// The permissions of a file, if it exists and has any.
    fn mode(&self, name: &str) -> Option<u32>;

    /// When a file was last changed, if it exists and can be changed in place.
    fn modified(&self, name: &str) -> Option<SystemTime>;
}

/// The directory at a path or a URL.
pub fn directory(path: &Path) -> Result<Arc<dyn Directory>> {
    if url::is_url(path) {
        return Ok(Arc::new(Prefix(Discreet::new(path))));
    }
    let path = std::path::absolute(path).map_err(|cause| error::os("getcwd", cause))?;
    Ok(Arc::new(Local(path)))
}
