//! A folder on a disk. Its lock keeps rivals apart, and proves that an earlier writer is dead.

use std::fs::{self, File};
use std::io::ErrorKind::{AlreadyExists, NotADirectory, NotFound};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hipfile_core::base::{Use, cancel, error};
use hipfile_core::store::draft;

use super::lock::Lock;
use super::{Directory, Names, new_file};
use crate::{DraftBuilder, RegisteredFile, Result};

#[derive(Debug)]
pub(super) struct Local(pub(super) PathBuf);

impl Local {
    /// Makes the folder and its missing parents, so that they outlast a crash.
    pub(super) fn make(&self) -> Result<()> {
        let missing: Vec<_> = self.0.ancestors().take_while(|folder| !folder.exists()).collect();
        fs::create_dir_all(&self.0).map_err(|cause| error::os("making the folder", cause))?;
        missing.into_iter().filter_map(Path::parent).try_for_each(draft::sync_folder)
    }
}

pub(super) fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// The same open file, for bytes that are in ordinary memory.
fn plain(file: &RegisteredFile) -> io::Result<File> {
    file.as_fd().try_clone_to_owned().map(File::from)
}

impl Directory for Local {
    fn path(&self) -> &Path {
        &self.0
    }

    fn path_of(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join(name))
    }

    fn names(&self) -> Result<Names> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let list = || -> io::Result<Names> {
            let entries = unless_absent(fs::read_dir(&self.0))?.into_iter().flatten();
            entries.map(|entry| entry.map(name)).collect()
        };
        list().map_err(|cause| error::os("listing the folder", cause))
    }

    fn folders(&self) -> Result<Names> {
        Ok(self.names()?.into_iter().filter(|name| self.0.join(name).is_dir()).collect())
    }

    fn read(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        // This refuses a pipe, where a plain open would wait for its other end.
        let file = match RegisteredFile::open(self.0.join(name)) {
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => return Ok(None),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        let read = plain(&file).and_then(|file| file.take(limit as u64).read_to_end(&mut bytes));
        read.map_err(|cause| error::file("read", self.0.join(name), error::os("read", cause)))?;
        Ok(Some(bytes))
    }

    fn create_if_absent(&self, name: &str) -> Result<bool> {
        match File::create_new(self.0.join(name)) {
            Ok(_) => Ok(true),
            Err(cause) if cause.kind() == AlreadyExists => Ok(false),
            Err(cause) => Err(error::os("creating a file", cause)),
        }
    }

    /// The caller has the lock, so there is no rival.
    fn replace(
        &self,
        name: &str,
        draft: &DraftBuilder,
        content: &mut dyn FnMut() -> Result<Vec<u8>>,
    ) -> Result<bool> {
        let content = content()?;
        let draft = draft.open(self.0.join(name))?;
        let written = plain(draft.file()).and_then(|mut file| file.write_all(&content));
        written.map_err(|cause| {
            error::file("write", name.as_ref() as &Path, error::os("write", cause))
        })?;
        draft.commit().map(|()| true)
    }

    fn remove(&self, names: &Names) -> Result<()> {
        let remove = |name: &String| {
            if let Some(marked) = new_file::marked_by(name) {
                draft::remove_abandoned(&self.0.join(marked));
            }
            let path = self.0.join(name);
            let removed = unless_absent(fs::remove_file(&path));
            removed
                .map(drop)
                .map_err(|cause| error::file("delete", path, error::os("unlink", cause)))
        };
        let results: Vec<_> = names.iter().map(remove).collect();
        results.into_iter().collect()
    }

    fn sync(&self) -> Result<()> {
        draft::sync_folder(&self.0)
    }

    fn lock(&self, kind: Use) -> Result<Option<Lock>> {
        // A blocking `flock` could not be cancelled.
        let attempt = || {
            self.make()
                .and_then(|()| Lock::try_take(&self.0, File::options().read(true), kind))
                .transpose()
        };
        cancel::poll(attempt)?.map(Some)
    }

    fn grace_period(&self) -> Option<Duration> {
        None
    }

    fn mode(&self, name: &str) -> Option<u32> {
        self.0.join(name).metadata().ok().map(|status| status.mode())
    }

    fn modified(&self, name: &str) -> Option<SystemTime> {
        self.0.join(name).metadata().and_then(|status| status.modified()).ok()
    }
}
