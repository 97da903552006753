//! Opens a model's files, on a disk or on a server, and reads their headers.

use std::path::{Path, PathBuf};

use hipfile_core::base::parallel::{self, REMOTE_THREADS};
use hipfile_core::base::{HostBytes, error, heap, url};
use hipfile_core::store::{self, Run};
use rustix::fs::{Advice, fadvise};

use super::header::{self, Content};
use crate::backing::Backing;
use crate::{Error, RegisteredFile, Result, objects};

/// The request that opens an object brings this much of it, which is all of most headers and indexes.
const START_BYTES: usize = 128 << 10;

/// An open file, and what its start says.
pub(super) struct ParsedFile {
    pub(super) file: RegisteredFile,
    pub(super) content: Content,
}

impl ParsedFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, start) = if url::is_url(path) {
            let open = || {
                let objects::Opened { store, start } = objects::open(path, START_BYTES)?;
                Ok((RegisteredFile::remote(store)?, start))
            };
            open().map_err(|cause| error::file("open", path, cause))?
        } else {
            (RegisteredFile::open(path)?, Vec::new())
        };
        Self::of(path, file, &start)
    }

    /// For the file that was opened at `path`, whose first bytes are `start`.
    pub(super) fn of(path: &Path, file: RegisteredFile, start: &[u8]) -> Result<Self> {
        let read = |offset, len| read_exact(&file, start, offset, len);
        // Asking the store takes none of the engine's locks, so a forked child can open a model too.
        let content = file.backing.store().current_len().and_then(|len| header::read(len, read));
        Ok(Self { content: content.map_err(|cause| error::file("load", path, cause))?, file })
    }

    /// Opens one path after another, as they are asked for. Objects are opened many at a time, since
    /// each takes a round trip and none takes a descriptor.
    pub(super) fn open_each(paths: &[PathBuf]) -> impl Iterator<Item = Result<Self>> {
        let are_urls = paths.first().is_some_and(|path| url::is_url(path));
        let groups = paths.chunks(if are_urls { REMOTE_THREADS } else { 1 });
        groups.flat_map(|group| parallel::map(group, group.len(), |path| Self::open(path)))
    }
}

/// The path of `name` in the folder that holds `file`.
pub(super) fn sibling(file: &Path, name: &str) -> Result<PathBuf> {
    if url::is_url(file) { objects::sibling(file, name) } else { Ok(file.with_file_name(name)) }
}

/// The file's first bytes are known already, as far as `start` has them.
pub(super) fn read_exact(
    file: &RegisteredFile,
    start: &[u8],
    offset: u64,
    len: usize,
) -> Result<Vec<u8>> {
    let mut bytes = heap::vec_for(len, "read the file's JSON")?;
    bytes.extend(start.iter().skip(offset as usize).take(len));
    let done = bytes.len();
    bytes.resize(len, 0);
    // The kernel's read-ahead would cache tensors, whatever the load's cache policy.
    let _ = fadvise(file, 0, None, Advice::Random);
    let read = read_now(file, offset + done as u64, &mut bytes[done..]);
    let _ = fadvise(file, 0, None, Advice::Normal);
    read.map(|()| bytes)
}

/// Fills `bytes` on this thread, with no device.
pub(super) fn read_now(file: &RegisteredFile, offset: u64, bytes: &mut [u8]) -> Result<()> {
    let len = bytes.len();
    match &file.backing {
        Backing::Local(local) if local.read_plain(bytes.into(), offset)? < len => {
            Err(Error::FileShrank)
        }
        Backing::Local(_) => Ok(()),
        Backing::Remote { store: object, .. } => {
            store::transfer_now(object, Run { offset, bytes: HostBytes::Destination(bytes.into()) })
        }
    }
}
