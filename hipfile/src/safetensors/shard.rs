//! One file of a model. It stays open if descriptors allow, and is opened for each load otherwise.
//! A file that has taken its place is never read.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::{LazyLock, Mutex, MutexGuard};

use hipfile_core::base::descriptors::{self, Allowance, Permit};
use hipfile_core::base::{error, next_serial};
use hipfile_core::store::file::InodePin;
use rustix::fs::Stat;

use super::header::malformed;
use crate::{RegisteredFile, Result};

/// The shards that all models keep open, beyond the first of each.
static KEPT_OPEN: Allowance = Allowance::new(|limit| limit / 4);

/// The files of the [`Shard::Cached`] that were used last, by their keys. The latest is at the back.
type Cache = VecDeque<(u64, RegisteredFile)>;

/// The most files in the cache.
fn cache_capacity() -> usize {
    (descriptors::limit() / 16).clamp(1, 64)
}

/// A fork may have left the lock held, so a child does without the cache rather than wait for it.
fn lock_cache() -> Option<MutexGuard<'static, Cache>> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache::new());
    static OWNER: LazyLock<u32> = LazyLock::new(process::id);
    if *OWNER == process::id() { CACHE.lock().ok() } else { CACHE.try_lock().ok() }
}

/// Makes the file under `key` the latest, and returns it. If there is none, `new` is added.
fn touch(key: u64, new: Option<RegisteredFile>) -> Option<RegisteredFile> {
    let capacity = cache_capacity();
    let Some(mut cache) = lock_cache() else { return new };
    let position = cache.iter().position(|(other, _)| *other == key);
    let file = position.and_then(|at| cache.remove(at)).map(|(_, file)| file).or(new)?;
    cache.push_back((key, file.clone()));
    let excess = cache.len().saturating_sub(capacity);
    cache.drain(..excess);
    Some(file)
}

/// The most closed shards that one load has open at once. Thirty-two keep the workers busy.
pub(super) fn most_reopened() -> usize {
    (descriptors::limit() / 16).clamp(1, 32)
}

/// Tells a file from one that has taken its place, and from itself after a write.
#[derive(Debug, PartialEq, Eq)]
struct Version {
    device: u64,
    inode: u64,
    len: i64,
    modified_nanoseconds: i128,
}

impl Version {
    fn of(file: &RegisteredFile) -> Result<Self> {
        let status = rustix::fs::fstat(file).map_err(|errno| error::os("fstat", errno))?;
        Ok(Self::from_status(&status))
    }

    fn from_status(status: &Stat) -> Self {
        Self {
            device: status.st_dev,
            inode: status.st_ino,
            len: status.st_size,
            modified_nanoseconds: i128::from(status.st_mtime) * 1_000_000_000
                + i128::from(status.st_mtime_nsec),
        }
    }
}

/// Whether `path` no longer leads to `file`, which was opened by it.
pub(super) fn is_replaced(file: &RegisteredFile, path: &Path) -> bool {
    match (Version::of(file), rustix::fs::stat(path)) {
        (Ok(opened), Ok(status)) => opened != Version::from_status(&status),
        // The name is gone, or a network file system has dropped the file.
        _ => true,
    }
}

/// What it takes to open the same file again.
#[derive(Debug)]
pub(super) struct Closed {
    path: PathBuf,
    version: Version,
    _pin: Option<InodePin>,
}

impl Closed {
    fn new(file: &RegisteredFile, path: &Path) -> Result<Self> {
        // The working directory may change before the model is loaded.
        let path = std::path::absolute(path).map_err(|cause| error::os("getcwd", cause))?;
        let _pin = file.local().and_then(|file| file.pin_inode());
        Ok(Self { path, version: Version::of(file)?, _pin })
    }

    fn reopen(&self) -> Result<RegisteredFile> {
        let file = RegisteredFile::open(&self.path)?;
        let fail = |cause| error::file("load", &*self.path, cause);
        if Version::of(&file).map_err(fail)? != self.version {
            return Err(fail(malformed("it has changed since the model was opened")));
        }
        Ok(file)
    }
}

#[derive(Debug)]
pub(super) enum Shard {
    Open { file: RegisteredFile, _permit: Option<Permit> },
    Closed(Closed),
    Cached { key: u64, closed: Closed },
}

impl Shard {
    /// A model's first file, which always stays open.
    pub(super) fn first(file: RegisteredFile) -> Self {
        Self::Open { file, _permit: None }
    }

    /// A later file, which was opened as `path`. An object takes no descriptor.
    pub(super) fn later(file: RegisteredFile, path: &Path) -> Result<Self> {
        if file.remote_store().is_some() {
            return Ok(Self::Open { file, _permit: None });
        }
        if let Some(permit) = KEPT_OPEN.take() {
            return Ok(Self::Open { file, _permit: Some(permit) });
        }
        Closed::new(&file, path).map(Self::Closed)
    }

    /// A local file that stays open only while it is among those that were used last.
    pub(super) fn cached(file: RegisteredFile, path: &Path) -> Result<Self> {
        let (key, closed) = (next_serial(), Closed::new(&file, path)?);
        touch(key, Some(file));
        Ok(Self::Cached { key, closed })
    }

    /// Whether a read of it may have to open it.
    pub(super) fn may_be_closed(&self) -> bool {
        !matches!(self, Self::Open { .. })
    }

    /// The file whose header was read.
    pub(super) fn file(&self) -> Result<RegisteredFile> {
        match self {
            Self::Open { file, .. } => Ok(file.clone()),
            Self::Closed(closed) => closed.reopen(),
            Self::Cached { key, closed } => match touch(*key, None) {
                Some(file) => Ok(file),
                None => closed.reopen().inspect(|file| _ = touch(*key, Some(file.clone()))),
            },
        }
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        if let Self::Cached { key, .. } = self
            && let Some(mut cache) = lock_cache()
        {
            cache.retain(|(other, _)| other != key);
        }
    }
}
