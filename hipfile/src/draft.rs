//! Replacing a file, so that a reader finds the old one or the new one.

use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error;
use hipfile_core::store::draft::{self, DraftOptions};

use crate::{RegisteredFile, Result};

/// A file that is being written, and takes the place of a path when it is committed.
///
/// Until then the old file is untouched. Dropping the draft removes it. If a kill leaves one behind,
/// as `.hipfile-*.tmp`, the next draft for that path removes it once a lock proves its writer dead.
/// On a network file system, only the same machine can prove that.
///
/// The new file has the old one's owner, group, mode and POSIX ACL. Where the system refuses one of
/// those, it allows less than the old file did, and never more.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("weights");
/// let buffer = hipfile::Device::auto()?.alloc_from(b"new")?;
/// std::fs::write(&path, "old")?;
///
/// let draft = hipfile::Draft::new(&path)?;
/// draft.file().write_all_at(&buffer, 0)?;
/// assert_eq!(std::fs::read(&path)?, b"old");
/// draft.commit()?;
/// assert_eq!(std::fs::read(&path)?, b"new");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "a draft is removed unless it is committed"]
pub struct Draft {
    inner: draft::Draft,
    file: RegisteredFile,
    /// As the caller gave it, for errors.
    path: Arc<Path>,
}

impl Draft {
    /// An empty draft for `path`. A symbolic link there will itself be replaced, by a file that
    /// allows no more than the link's target and the umask do.
    ///
    /// # Errors
    /// The folder is missing or cannot be written to, its mount cannot rename files, or `path`
    /// names something other than a regular file.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder().open(path)
    }

    /// For a draft with other choices than [`new`](Self::new) makes.
    pub fn builder() -> DraftBuilder {
        DraftBuilder::default()
    }

    /// Where to write.
    pub fn file(&self) -> &RegisteredFile {
        &self.file
    }

    /// Waits for the file's pending transfers, syncs it, gives it its name, and syncs the folder.
    /// Whether those transfers succeeded is for their completions or streams to say, so check them
    /// first.
    ///
    /// # Errors
    /// The disk is full or failed, or the rename was refused. The draft is then removed. If only
    /// the folder's sync failed, the new file has its name, but may lose it in a power cut.
    pub fn commit(self) -> Result<()> {
        let Self { inner, file, path } = self;
        let committed = file.wait_for_transfers().and_then(|()| inner.commit());
        committed.map_err(|cause| error::file("commit", path, cause))
    }
}

/// The choices for a [`Draft`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DraftBuilder(DraftOptions);

impl DraftBuilder {
    /// Whether to replace the file that a symbolic link points at, and keep the link. One that
    /// points at nothing is replaced either way. The default is `false`.
    pub fn follow_link(mut self, follow: bool) -> Self {
        self.0.follows_link = follow;
        self
    }

    /// Whether to write under the final name, for mounts that cannot rename, such as those of
    /// object stores. The default is `false`.
    ///
    /// **The old file is lost as soon as the draft is opened.** A reader may find a part of the new
    /// one, which a kill leaves and dropping the draft removes.
    ///
    /// The file is write-only. Each request's bytes reach it in the order of their offsets, by plain
    /// writes, and its entries succeed or fail together. Submit the requests themselves in that
    /// order. Bytes that are ready too soon wait in a nameless file in [`std::env::temp_dir`].
    pub fn in_place(mut self, in_place: bool) -> Self {
        self.0.is_in_place = in_place;
        self
    }

    /// The permissions of a file that replaces none, which the umask then narrows. The default is
    /// `0o666`.
    pub fn mode(mut self, mode: u32) -> Self {
        self.0.new_mode = mode;
        self
    }

    /// Makes an empty draft for `path`.
    ///
    /// # Errors
    /// As for [`Draft::new`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Draft> {
        let path: Arc<Path> = path.as_ref().into();
        let (inner, file) = draft::Draft::create(&path, self.0)
            .map_err(|cause| error::file("create", Arc::clone(&path), cause))?;
        let file = if self.0.is_in_place {
            RegisteredFile::in_order(file)
        } else {
            RegisteredFile::shared(file)
        };
        Ok(Draft { inner, file, path })
    }
}
