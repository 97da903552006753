//! Objects in S3, GCS and Azure, and files on the web. Needs the `remote` feature.
//!
//! A path that starts with `s3://`, `gs://`, `az://`, `http://` or `https://` is a URL. So is one with
//! `s3a`, `azure`, `abfs` or `abfss`. [`RegisteredFile::open`](crate::RegisteredFile::open) reads one,
//! and a [`Draft`](crate::Draft) uploads one. Models and checkpoints take them too. Keys and endpoints
//! come from the clouds' usual variables, or from a [`Bucket`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use hipfile::remote::Bucket;
//! use hipfile::remote::object_store::memory::InMemory;
//! use hipfile::{Device, Draft, RegisteredFile};
//!
//! // Without this line, the AWS_* variables say where the bucket is.
//! Bucket::new("s3://weights").store(Arc::new(InMemory::new())).register()?;
//!
//! let gpu = Device::auto()?;
//! let draft = Draft::new("s3://weights/greeting")?;
//! draft.file().write_all_at(gpu.alloc_from(b"hello, cloud")?, 0)?;
//! draft.commit()?;
//!
//! let buffer = gpu.alloc::<u8>(5)?;
//! RegisteredFile::open("s3://weights/greeting")?.read_exact_at(&buffer, 7)?;
//! assert_eq!(buffer.to_vec()?, b"cloud");
//! # Ok::<(), hipfile::Error>(())
//! ```
//!
//! Requests run on a tokio runtime of our own, so the caller needs none and may have one. A call that
//! blocks on a disk blocks here too: in a task, await a [`Completion`](crate::Completion).

use std::path::{Path, PathBuf};

use hipfile_core::base::{error, url};
pub use hipfile_remote::{Bucket, Listed, object_store};
use hipfile_remote::{Depth, Listing};

use crate::Result;

/// Whether `path` is taken for a URL. To name a local folder called `s3:`, put `./` before it.
pub fn is_url(path: impl AsRef<Path>) -> bool {
    url::is_url(path.as_ref())
}

/// The path for a message. A URL loses its query, its user and its password, as in our own errors.
pub fn redact(path: impl AsRef<Path>) -> PathBuf {
    url::redact(path.as_ref().into()).to_path_buf()
}

/// The URL of `name`, which may have slashes, under `prefix`. A web address keeps its query.
///
/// # Errors
/// The prefix is no URL, or a part of the name is empty, `.` or `..`.
pub fn join(prefix: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
    hipfile_remote::join(prefix.as_ref(), name)
}

/// The objects under `prefix` at any depth, in the order of their names. The empty objects that mark
/// folders are left out. A name that [`join`] refuses, such as `a//b`, is listed but cannot be opened.
///
/// # Errors
/// The server refused or cannot be reached. For a web address the kind is `Unsupported`.
pub fn list(prefix: impl AsRef<Path>) -> Result<Vec<Listed>> {
    Ok(list_with_folders(prefix.as_ref())?.objects)
}

pub(crate) fn list_with_folders(prefix: &Path) -> Result<Listing> {
    hipfile_remote::list(prefix, Depth::All).map_err(|cause| error::file("list", prefix, cause))
}

/// Writes a small object from host memory, unless there is one. Of callers that bring different bytes
/// at once, only one succeeds, so it can decide whose files are published. That takes a store with
/// conditional writes: on another, two may succeed.
///
/// # Errors
/// The kind is `AlreadyExists` if the object has other bytes. Otherwise as for [`list`], and the object
/// may then have been written.
pub fn create_new(url: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    let url = url.as_ref();
    hipfile_remote::create_new(url, bytes).map_err(|cause| error::file("create", url, cause))
}

/// Deletes one object. It is no error if there is none.
///
/// # Errors
/// As for [`list`].
pub fn remove(url: impl AsRef<Path>) -> Result<()> {
    let url = url.as_ref();
    hipfile_remote::remove(&[url.into()]).map_err(|cause| error::file("delete", url, cause))
}
