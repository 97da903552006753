//! Replacing a file, so that a reader finds the old one or the new one.

use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::{error, url};
use hipfile_core::store::draft::{self, DraftOptions};

use crate::objects::Upload;
use crate::{RegisteredFile, Result};

/// A file that is being written, and takes the place of a path when it is committed.
///
/// Until then the old file is untouched. After any write that has failed, or been refused or
/// cancelled, the commit fails too. Dropping the draft removes it. If a kill leaves one behind,
/// as `.hipfile-*.tmp`, the next draft for that path removes it once a lock proves its writer dead.
/// On a network file system, only the same machine can prove that.
///
/// The new file has the old one's owner, group, mode and POSIX ACL. Where the system refuses one of
/// those, it allows less than the old file did, and never more.
///
/// With the `remote` feature, the path may be an object's URL. The draft is then an upload, which
/// dropping aborts, and which heeds only the [expected length](DraftBuilder::expected_len). Its file is
/// write-only, and takes each byte once, with no gaps. Submit the requests in the order of their
/// offsets; within a batch, any order will do. A write ends before the server has its bytes, so a
/// failure may show only in a later one, or in the commit.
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
    inner: Inner,
    file: RegisteredFile,
    /// For errors.
    path: Arc<Path>,
}

#[derive(Debug)]
enum Inner {
    File(draft::Draft),
    Upload(Upload),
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
    ///
    /// # Errors
    /// A write has failed, the disk is full, or the rename was refused. The draft is then removed. If only
    /// the folder's sync failed, the new file has its name, but may lose it in a power cut. If only a
    /// server's last answer was lost, the new object is there, and whole.
    pub fn commit(self) -> Result<()> {
        let Self { inner, file, path } = self;
        let committed = file.wait_for_transfers().and_then(|()| match inner {
            Inner::File(draft) => draft.commit(),
            Inner::Upload(upload) => upload.commit(),
        });
        committed.map_err(|cause| error::file("commit", path, cause))
    }
}

/// The choices for a [`Draft`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DraftBuilder {
    options: DraftOptions,
    expected_len: u64,
}

impl DraftBuilder {
    /// Whether to replace the file that a symbolic link points at, and keep the link. One that
    /// points at nothing is replaced either way. The default is `false`.
    pub fn follow_link(mut self, follow: bool) -> Self {
        self.options.follows_link = follow;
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
        self.options.is_in_place = in_place;
        self
    }

    /// The permissions of a file that replaces none, which the umask then narrows. The default is
    /// `0o666`.
    pub fn mode(mut self, mode: u32) -> Self {
        self.options.new_mode = mode;
        self
    }

    /// How long the file will be. It may still turn out shorter or longer.
    ///
    /// Only an upload uses this: its parts are then equal up to that length, as some stores demand.
    /// Without it, they are equal up to 31 GiB or the end of the first request, whichever is more.
    pub fn expected_len(mut self, len: u64) -> Self {
        self.expected_len = len;
        self
    }

    /// Makes an empty draft for `path`.
    ///
    /// # Errors
    /// As for [`Draft::new`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Draft> {
        let path = path.as_ref();
        let opened =
            if url::is_url(path) { self.start_upload(path) } else { self.create_file(path) };
        let (inner, file) = opened.map_err(|cause| error::file("create", path, cause))?;
        Ok(Draft { inner, file, path: url::redact(path.into()) })
    }

    fn create_file(&self, path: &Path) -> Result<(Inner, RegisteredFile)> {
        let (draft, file) = draft::Draft::create(path, self.options)?;
        let file = if self.options.is_in_place {
            RegisteredFile::in_order(file)
        } else {
            RegisteredFile::shared(file)
        };
        Ok((Inner::File(draft), file))
    }

    fn start_upload(&self, url: &Path) -> Result<(Inner, RegisteredFile)> {
        let upload = Upload::new(url, self.expected_len)?;
        let file = RegisteredFile::remote(upload.store())?;
        Ok((Inner::Upload(upload), file))
    }
}
