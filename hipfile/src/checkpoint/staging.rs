//! The hidden folder in which ranks write a local checkpoint's files.
//!
//! Each coordinator shares the lock of a file in it, so whoever has that lock alone knows that the
//! files there are dead writers'. Network file systems share a file's lock between machines, and not
//! a folder's.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use hipfile_core::base::{Use, cancel, error};
use rustix::io::Errno;

use super::local::Local;
use super::lock::Lock;
use crate::Result;

#[derive(Debug)]
pub(super) struct Staging {
    pub(super) folder: Local,
    /// Only the coordinator has it.
    lock: Option<Lock>,
    /// Where there are no locks, only a save that has succeeded removes the files of others.
    pub(super) has_published: bool,
}

impl Staging {
    pub(super) fn beside(target: &Path) -> Self {
        let name = format!(".{}.draft", target.file_name().unwrap_or_default().display());
        Self { folder: Local(target.with_file_name(name)), lock: None, has_published: false }
    }

    /// Frees the space that killed saves took, and keeps the folder for a save to `target`.
    pub(super) fn enter(&mut self, target: &Path) -> Result<()> {
        let device = |path: &Path| path.metadata().ok().map(|status| status.dev());
        if device(target).is_some_and(|own| Some(own) != target.parent().and_then(device)) {
            let action = "replacing a mount point (save to a folder inside it)";
            return Err(error::os(action, Errno::BUSY));
        }
        self.remove_if_unused();
        let attempt = || make_like(&self.folder, target).and_then(|()| self.try_lock(Use::Shared));
        self.lock = Some(cancel::poll(|| attempt().transpose())??);
        Ok(())
    }

    fn try_lock(&self, kind: Use) -> Result<Option<Lock>> {
        let path = self.folder.0.join(".lock");
        Lock::try_take(&path, File::options().read(true).write(true).create(true), kind)
    }

    pub(super) fn remove_if_unused(&self) {
        if let Ok(Some(lock)) = self.try_lock(Use::Exclusive)
            && (lock.is_enforced || self.has_published)
        {
            // The lock's file goes last, since a new save could enter once it has gone.
            let entries = fs::read_dir(&self.folder.0).into_iter().flatten().flatten();
            for path in entries.map(|entry| entry.path()).filter(|path| !path.ends_with(".lock")) {
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
            let _ = fs::remove_file(self.folder.0.join(".lock"));
            drop(lock);
            let _ = fs::remove_dir(&self.folder.0);
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A forked child has lost the lock, so the parent's keeps it from removing anything.
        if self.lock.take().is_some() {
            self.remove_if_unused();
        }
    }
}

/// Makes `folder`, which allows others no more than `model` does, if that exists.
pub(super) fn make_like(folder: &Local, model: &Path) -> Result<()> {
    folder.make()?;
    let (Ok(own), Ok(model)) = (folder.0.metadata(), model.metadata()) else { return Ok(()) };
    let mode = own.mode() & (model.mode() | !0o077);
    if mode == own.mode() {
        return Ok(());
    }
    let narrowed = fs::set_permissions(&folder.0, Permissions::from_mode(mode));
    narrowed.map_err(|cause| error::os("chmod", cause))
}
