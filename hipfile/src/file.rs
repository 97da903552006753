//! Files, and transfers of one range.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error;
use hipfile_core::device::memory::View;
use hipfile_core::engine::direct::mounts;
use hipfile_core::order::completion::Outcome;
use hipfile_core::plan::request::{Item, Request, Rows};
use hipfile_core::store::file::File;
use rustix::fs::OFlags;

use crate::Direction::{self, Read, Write};
use crate::{
    CachePolicy, Completion, Destination, Explanation, Priority, Result, Source, Stream, operand,
};

/// A regular file or block device, ready for transfers to and from any [`Device`](crate::Device).
///
/// A transfer's length is its buffer's, in bytes. Any offset, length and address will do, whether
/// or not the file was opened with `O_DIRECT`. Clones share the open file, which closes when the
/// last of them is dropped and its transfers have ended.
///
/// Each transfer is checked before any byte moves. It is refused if the file's access mode forbids
/// it, if it is a write to a file opened with `O_APPEND`, if its range passes `i64::MAX`, or if its
/// stream is on another device or under graph capture.
///
/// ```
/// use hipfile::{Device, Priority, RegisteredFile};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("data");
/// let buffer = Device::auto()?.alloc_from(b"hello, disk")?;
/// let file = RegisteredFile::create(&path)?;
/// file.write_at(buffer.slice(7..)?, 0)?;
/// file.sync_data()?;
///
/// let read = file.with_priority(Priority::High).read_at_background(&buffer, 0)?;
/// assert_eq!(read.wait()?, 4); // the file ends there
/// assert_eq!(buffer.to_vec()?, b"disko, disk");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct RegisteredFile {
    file: Arc<File>,
    policy: CachePolicy,
    priority: Priority,
}

impl RegisteredFile {
    pub(crate) fn new(file: File) -> Self {
        let policy = if file.opened_direct() { CachePolicy::Bypass } else { CachePolicy::Auto };
        Self { file: Arc::new(file), policy, priority: Priority::Normal }
    }

    /// Opens a file for reading.
    ///
    /// # Errors
    /// It cannot be opened, or is a directory, a pipe or the like.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        File::open(path.as_ref(), OFlags::RDONLY).map(Self::new)
    }

    /// Opens a file for reading and writing. It is created if need be, and emptied otherwise.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        File::open(path.as_ref(), OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC).map(Self::new)
    }

    /// Takes over a file that was opened some other way, as with [`std::fs::OpenOptions`]. If that
    /// was with `O_DIRECT`, its cache policy is [`CachePolicy::Bypass`].
    ///
    /// # Errors
    /// It is a directory, a pipe or the like, or has `O_DIRECT` and cannot be opened again without.
    pub fn from_fd(fd: impl Into<OwnedFd>) -> Result<Self> {
        File::from_fd(fd.into()).map(Self::new)
    }

    /// Like [`from_fd`](Self::from_fd), on a duplicate. The caller's descriptor keeps its flags and
    /// its position, and may be closed at any time.
    ///
    /// # Errors
    /// As for [`from_fd`](Self::from_fd), or the process has no descriptor to spare.
    pub fn duplicate(fd: impl AsFd) -> Result<Self> {
        Self::from_fd(fd.as_fd().try_clone_to_owned().map_err(|cause| error::os("dup", cause))?)
    }

    /// A clone whose transfers have this priority.
    #[must_use]
    pub fn with_priority(&self, priority: Priority) -> Self {
        Self { priority, ..self.clone() }
    }

    /// A clone whose transfers treat the page cache this way.
    #[must_use]
    pub fn with_cache_policy(&self, policy: CachePolicy) -> Self {
        Self { policy, ..self.clone() }
    }

    /// The file's length in bytes, once its pending writes have ended.
    ///
    /// # Errors
    /// The system call failed.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Result<u64> {
        self.file.size()
    }

    /// Cuts or extends the file, once its pending transfers have ended.
    ///
    /// # Errors
    /// It is open read-only, or the system call failed.
    pub fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len)
    }

    /// Waits for the file's pending writes, and then for the disk to hold its data durably. Whether
    /// those writes succeeded is for their completions or streams to say.
    ///
    /// # Errors
    /// The disk failed, now or while writing back.
    pub fn sync_data(&self) -> Result<()> {
        self.file.sync_data()
    }

    /// The mount that the file is on, or `None` if `/proc/self/mountinfo` does not list it.
    pub fn mount(&self) -> Option<Mount> {
        let device = rustix::fs::fstat(self).ok()?.st_dev;
        let (file_system, options) = mounts::describe(device)?;
        Some(Mount { file_system, options })
    }

    /// A range of this file, which a read may find to be past its end.
    #[inline]
    pub(crate) fn item<'a>(&'a self, view: View<'a>, offset: u64) -> Item<'a> {
        Item { file: &self.file, policy: self.policy, offset, view, rows: None, exact: false }
    }

    /// A range of this file, all of which a read must find.
    #[inline]
    pub(crate) fn exact_item<'a>(&'a self, view: View<'a>, offset: u64) -> Item<'a> {
        Item { exact: true, ..self.item(view, offset) }
    }

    pub(crate) fn request(&self, direction: Direction, item: Item<'_>) -> Result<Request> {
        Request::single(direction, item, self.priority)
    }

    #[inline]
    fn run(&self, direction: Direction, item: Item<'_>) -> Result<usize> {
        item.view.engine().run_one(direction, item, self.priority)
    }

    fn spawn(&self, direction: Direction, item: Item<'_>) -> Result<Completion> {
        let handle = item.view.engine().spawn(self.request(direction, item)?)?;
        Ok(Completion::new(handle, Outcome::total))
    }

    fn enqueue(&self, direction: Direction, item: Item<'_>, stream: &Stream) -> Result<Completion> {
        let request = self.request(direction, item)?;
        let handle = item.view.engine().enqueue(request, &stream.inner, None)?;
        Ok(Completion::new(handle, Outcome::total))
    }

    /// Fills `buffer` from `offset`, after earlier work on the same bytes of either. Returns the
    /// count of bytes, which is short only if the file ends first. The rest of the buffer is then
    /// left as it was.
    ///
    /// # Errors
    /// The transfer is [refused](Self), or the disk or the driver failed.
    pub fn read_at<'a>(&self, buffer: impl Destination<'a>, offset: u64) -> Result<usize> {
        self.run(Read, self.item(operand::view(&buffer), offset))
    }

    /// Like [`read_at`](Self::read_at), but the file must not end first.
    ///
    /// # Errors
    /// [`Error::UnexpectedEof`](crate::Error::UnexpectedEof) too.
    pub fn read_exact_at<'a>(&self, buffer: impl Destination<'a>, offset: u64) -> Result<()> {
        self.run(Read, self.exact_item(operand::view(&buffer), offset)).map(drop)
    }

    /// Fills `buffer` with rows of `row_bytes` bytes that start `pitch` bytes apart in the file,
    /// from `offset` on: a range of a matrix's columns.
    ///
    /// # Errors
    /// As for [`read_exact_at`](Self::read_exact_at), or the buffer is not whole rows, or a row is
    /// longer than the pitch.
    pub fn read_strided_at<'a>(
        &self,
        buffer: impl Destination<'a>,
        offset: u64,
        row_bytes: usize,
        pitch: u64,
    ) -> Result<()> {
        let rows = Some(Rows { len: row_bytes, pitch });
        self.run(Read, Item { rows, ..self.exact_item(operand::view(&buffer), offset) }).map(drop)
    }

    /// Writes all of `buffer` at `offset`, after earlier work on the same bytes of either. Returns
    /// its size in bytes: a write is never short.
    ///
    /// # Errors
    /// The transfer is [refused](Self), or the disk or the driver failed. The range past
    /// [`bytes_done`](crate::Error::bytes_done) then holds any mix of old bytes, new bytes and, if
    /// it extended the file, zeros.
    pub fn write_at<'a>(&self, buffer: impl Source<'a>, offset: u64) -> Result<usize> {
        self.run(Write, self.item(operand::view(&buffer), offset))
    }

    /// [`write_at`](Self::write_at) without the count, under the name that
    /// [`FileExt`](std::os::unix::fs::FileExt) gives it.
    ///
    /// # Errors
    /// As for [`write_at`](Self::write_at).
    pub fn write_all_at<'a>(&self, buffer: impl Source<'a>, offset: u64) -> Result<()> {
        self.write_at(buffer, offset).map(drop)
    }

    /// [Reads](Self::read_at) in order on `stream`: after its earlier work, and before its later
    /// work. The call does not wait for the disk.
    ///
    /// # Errors
    /// The transfer is [refused](Self), or cannot be queued. Later failures go to the completion
    /// and to the stream.
    pub fn read_at_async<'a>(
        &self,
        buffer: impl Destination<'a>,
        offset: u64,
        stream: &Stream,
    ) -> Result<Completion> {
        self.enqueue(Read, self.item(operand::view(&buffer), offset), stream)
    }

    /// Like [`read_at_async`](Self::read_at_async), but it is a failure if the file ends first.
    ///
    /// # Errors
    /// As for [`read_at_async`](Self::read_at_async).
    pub fn read_exact_at_async<'a>(
        &self,
        buffer: impl Destination<'a>,
        offset: u64,
        stream: &Stream,
    ) -> Result<Completion> {
        self.enqueue(Read, self.exact_item(operand::view(&buffer), offset), stream)
    }

    /// [Writes](Self::write_at) in order on `stream`. Later work there starts once the file has the
    /// bytes.
    ///
    /// # Errors
    /// As for [`read_at_async`](Self::read_at_async).
    pub fn write_at_async<'a>(
        &self,
        buffer: impl Source<'a>,
        offset: u64,
        stream: &Stream,
    ) -> Result<Completion> {
        self.enqueue(Write, self.item(operand::view(&buffer), offset), stream)
    }

    /// [Reads](Self::read_at) without blocking the caller or any stream. Streams do not wait for
    /// it, so wait for the completion before queueing work on the buffer.
    ///
    /// # Errors
    /// The transfer is [refused](Self), or [too many](crate::Error::Busy) are unfinished. Later
    /// failures go to the completion.
    pub fn read_at_background<'a>(
        &self,
        buffer: impl Destination<'a>,
        offset: u64,
    ) -> Result<Completion> {
        self.spawn(Read, self.item(operand::view(&buffer), offset))
    }

    /// Like [`read_at_background`](Self::read_at_background), but it is a failure if the file ends
    /// first.
    ///
    /// # Errors
    /// As for [`read_at_background`](Self::read_at_background).
    pub fn read_exact_at_background<'a>(
        &self,
        buffer: impl Destination<'a>,
        offset: u64,
    ) -> Result<Completion> {
        self.spawn(Read, self.exact_item(operand::view(&buffer), offset))
    }

    /// [Writes](Self::write_at) without blocking the caller or any stream. Wait for the completion
    /// before queueing work that changes the buffer.
    ///
    /// # Errors
    /// As for [`read_at_background`](Self::read_at_background).
    pub fn write_at_background<'a>(
        &self,
        buffer: impl Source<'a>,
        offset: u64,
    ) -> Result<Completion> {
        self.spawn(Write, self.item(operand::view(&buffer), offset))
    }

    /// Says how a transfer would be carried out now: each backend's score, and each reason for a
    /// refusal with its remedy. Nothing is moved.
    ///
    /// ```
    /// # use hipfile::{Backend, Device, Direction, RegisteredFile};
    /// # let file = RegisteredFile::from_fd(tempfile::tempfile()?)?;
    /// let buffer = Device::host()?.alloc::<u8>(1 << 20)?;
    /// let explanation = file.explain(Direction::Write, &buffer, 0)?;
    /// assert_eq!(explanation.chosen(), Some(Backend::Staged));
    /// println!("{explanation}");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The transfer would be [refused](Self) whatever the backend.
    pub fn explain<'a>(
        &self,
        direction: Direction,
        buffer: impl Source<'a>,
        offset: u64,
    ) -> Result<Explanation> {
        let view = operand::view(&buffer);
        view.engine().explain(&self.request(direction, self.item(view, offset))?)
    }
}

/// A mounted file system. Its type and options decide whether the direct path is tried.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mount {
    /// Its type, such as `ext4`.
    pub file_system: String,
    /// The file system's own options, such as `rw,data=ordered`.
    pub options: String,
}

/// The descriptor that it was opened or made with.
impl AsFd for RegisteredFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.original()
    }
}

impl fmt::Debug for RegisteredFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, policy, priority } = self;
        f.debug_struct("RegisteredFile")
            .field("path", file.path())
            .field("policy", policy)
            .field("priority", priority)
            .finish()
    }
}
