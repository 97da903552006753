//! Files, and transfers of one range.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::{Use, error, url};
use hipfile_core::engine::Engine;
use hipfile_core::order::{Operand, Outcome, SharedStore};
use hipfile_core::plan::{Item, Request, Rows};
use hipfile_core::store::file::File;
use hipfile_core::store::{InOrder, Store};
use rustix::fs::OFlags;

use crate::backing::Backing;
use crate::operand::{self, End, destination, source};
use crate::{
    CachePolicy, Completion, Destination, Device, Direction, Explanation, Priority, Result, Source,
    Stream, objects,
};

/// A regular file, a block device or an object on a server, ready for transfers to and from any [`Device`](crate::Device).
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
    pub(crate) backing: Backing,
    /// The same file or object, with the requests that are pending on it.
    pub(crate) store: Arc<SharedStore>,
    policy: CachePolicy,
    pub(crate) priority: Priority,
    /// Whether it is an upload or an in-place draft's, which are written in the order of offsets.
    pub(crate) is_in_order: bool,
}

impl RegisteredFile {
    pub(crate) fn new(file: File) -> Self {
        Self::shared(Arc::new(file))
    }

    pub(crate) fn shared(file: Arc<File>) -> Self {
        Self::with_store(file.clone(), file)
    }

    /// A file that is written in the order of offsets.
    pub(crate) fn in_order(file: Arc<File>) -> Self {
        Self::with_store(Arc::new(InOrder(Arc::clone(&file))), file)
    }

    fn with_store(store: Arc<dyn Store>, file: Arc<File>) -> Self {
        let policy = if file.opened_direct() { CachePolicy::Bypass } else { CachePolicy::Auto };
        Self::with_backing(Backing::Local(file), store, policy)
    }

    /// An object, or an upload.
    pub(crate) fn remote(store: Arc<dyn Store>) -> Result<Self> {
        let backing = Backing::remote(Arc::clone(&store))?;
        Ok(Self::with_backing(backing, store, CachePolicy::Auto))
    }

    fn with_backing(backing: Backing, store: Arc<dyn Store>, policy: CachePolicy) -> Self {
        let is_in_order = store.is_in_order();
        let store = SharedStore::new(store);
        Self { store, backing, policy, priority: Priority::Normal, is_in_order }
    }

    /// The file, unless it is an object or is written in order.
    pub(crate) fn local(&self) -> Option<&Arc<File>> {
        match &self.backing {
            Backing::Local(file) if !self.is_in_order => Some(file),
            _ => None,
        }
    }

    /// Says that it belongs to a model of this size, whose files are read or saved together.
    #[cfg(feature = "safetensors")]
    pub(crate) fn set_model_bytes(&self, bytes: u64) {
        self.local().inspect(|file| file.set_model_bytes(bytes));
    }

    /// The object or the upload, unless it is a local file.
    pub(crate) fn remote_store(&self) -> Option<&Arc<dyn Store>> {
        match &self.backing {
            Backing::Local(_) => None,
            Backing::Remote { store, .. } => Some(store),
        }
    }

    /// Opens a file for reading. With the `remote` feature, `path` may be a URL such as
    /// `s3://bucket/key`. Each read then gives the version that was opened, or fails with
    /// [`Error::Replaced`](crate::Error::Replaced).
    ///
    /// # Errors
    /// It cannot be opened, or is a directory, a pipe or the like.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !url::is_url(path) {
            return File::open(path, OFlags::RDONLY).map(Self::new);
        }
        let opened = objects::open(path, 0).and_then(|opened| Self::remote(opened.store));
        opened.map_err(|cause| error::file("open", path, cause))
    }

    fn open_to_write(path: &Path, flags: OFlags) -> Result<Self> {
        let refused = url::refuse(path, "an object is written whole, through a Draft");
        refused.map_err(|cause| error::file("open", path, cause))?;
        File::open(path, OFlags::RDWR | OFlags::CREATE | flags).map(Self::new)
    }

    /// Opens a file for reading and writing. It is created if need be, and emptied otherwise.
    ///
    /// # Errors
    /// As for [`open`](Self::open), or it is a URL, which takes a [`Draft`](crate::Draft).
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_to_write(path.as_ref(), OFlags::TRUNC)
    }

    /// Opens a file for reading and writing. It is created if need be, and keeps its bytes otherwise.
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn open_or_create(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_to_write(path.as_ref(), OFlags::empty())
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
        // An in-place draft always uses the cache. With two policies in one batch it would have two
        // sessions, which keep no order between them. An object has no cache.
        if self.is_in_order || self.remote_store().is_some() {
            self.clone()
        } else {
            Self { policy, ..self.clone() }
        }
    }

    /// The file's length in bytes, once its pending writes have ended.
    ///
    /// # Errors
    /// The system call failed.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Result<u64> {
        self.after_pending("get the length of", Use::Shared, |file| file.store().current_len())
    }

    /// Cuts or extends the file, once its pending transfers have ended.
    ///
    /// # Errors
    /// It is open read-only, or the system call failed.
    pub fn set_len(&self, len: u64) -> Result<()> {
        self.after_pending("set the length of", Use::Exclusive, |file| file.set_len(len))
    }

    /// Waits for the file's pending writes, and then for the disk to hold its data durably. Whether
    /// those writes succeeded is for their completions or streams to say.
    ///
    /// # Errors
    /// The disk failed, now or while writing back.
    pub fn sync_data(&self) -> Result<()> {
        self.after_pending("sync", Use::Shared, Backing::sync_data)
    }

    /// The same without blocking: one of `device`'s disk workers syncs the file once the writes so
    /// far have ended. It does not report their failures, so check their own completions too.
    ///
    /// # Errors
    /// No worker can be started. The sync's own error is the completion's.
    pub fn sync_data_background(&self, device: &Device) -> Result<Completion<()>> {
        let file = self.backing.clone();
        let sync =
            move || file.sync_data().map_err(|cause| error::file("sync", file.name(), cause));
        let handle = device.engine.unordered.call_after_writes(&self.store, self.priority, sync)?;
        Ok(Completion::of_nothing(handle))
    }

    /// Waits until none of the transfers so far is pending.
    pub(crate) fn wait_for_transfers(&self) -> Result<()> {
        self.store.wait(Use::Exclusive)
    }

    /// Waits for the requests that conflict with this use of the whole file, and then makes `call`.
    fn after_pending<T>(
        &self,
        action: &'static str,
        kind: Use,
        call: impl FnOnce(&Backing) -> Result<T>,
    ) -> Result<T> {
        let result = self.store.wait(kind).and_then(|()| call(&self.backing));
        result.map_err(|cause| error::file(action, self.backing.name(), cause))
    }

    /// The mount that the file is on, or `None` if `/proc/self/mountinfo` does not list it, or it is
    /// an object.
    pub fn mount(&self) -> Option<Mount> {
        let Backing::Local(file) = &self.backing else { return None };
        file.mount().map(|mount| Mount { file_system: mount.kind, options: mount.options })
    }

    /// A range of this file, which a read may find to be past its end.
    #[inline]
    pub(crate) fn item<'a>(&'a self, operand: Operand<'a>, offset: u64) -> Item<'a> {
        Item { store: &self.store, policy: self.policy, offset, operand, rows: None, exact: false }
    }

    #[inline]
    pub(crate) fn exact_item<'a>(&'a self, operand: Operand<'a>, offset: u64) -> Item<'a> {
        Item { exact: true, ..self.item(operand, offset) }
    }

    #[inline]
    pub(crate) fn request(&self, item: Item<'_>) -> Result<Request> {
        Request::single(item, self.priority)
    }

    #[inline]
    fn run(&self, engine: &Engine, item: Item<'_>) -> Result<usize> {
        engine.unordered.run(self.request(item)?, None)?.total()
    }

    fn spawn(&self, engine: &Engine, item: Item<'_>) -> Result<Completion> {
        let handle = engine.unordered.spawn(self.request(item)?, None)?;
        Ok(Completion::new(handle, Outcome::total))
    }

    fn enqueue(&self, engine: &Engine, item: Item<'_>, stream: &Stream) -> Result<Completion> {
        let handle = engine.ordered.enqueue(self.request(item)?, &stream.inner, None)?;
        Ok(Completion::new(handle, Outcome::total))
    }

    /// Fills `buffer` from `offset`, after earlier work on the same bytes of either. Returns the
    /// count of bytes, which is short only if the file ends first. The rest of the buffer is then
    /// left as it was.
    ///
    /// # Errors
    /// The transfer is [refused](Self), or the disk or the driver failed.
    pub fn read_at<'a>(&self, buffer: impl Destination<'a>, offset: u64) -> Result<usize> {
        let End { engine, operand } = destination(&buffer);
        self.run(engine, self.item(operand, offset))
    }

    /// Like [`read_at`](Self::read_at), but the file must not end first.
    ///
    /// # Errors
    /// [`Error::UnexpectedEof`](crate::Error::UnexpectedEof) too.
    pub fn read_exact_at<'a>(&self, buffer: impl Destination<'a>, offset: u64) -> Result<()> {
        let End { engine, operand } = destination(&buffer);
        self.run(engine, self.exact_item(operand, offset)).map(drop)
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
        let End { engine, operand } = destination(&buffer);
        self.run(engine, Item { rows, ..self.exact_item(operand, offset) }).map(drop)
    }

    /// Writes all of `buffer` at `offset`, after earlier work on the same bytes of either. Returns
    /// its size in bytes: a write is never short.
    ///
    /// # Errors
    /// The transfer is [refused](Self), or the disk or the driver failed. The range past
    /// [`bytes_done`](crate::Error::bytes_done) then holds any mix of old bytes, new bytes and, if
    /// it extended the file, zeros.
    pub fn write_at<'a>(&self, buffer: impl Source<'a>, offset: u64) -> Result<usize> {
        let End { engine, operand } = source(&buffer);
        self.run(engine, self.item(operand, offset))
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
        let End { engine, operand } = destination(&buffer);
        self.enqueue(engine, self.item(operand, offset), stream)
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
        let End { engine, operand } = destination(&buffer);
        self.enqueue(engine, self.exact_item(operand, offset), stream)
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
        let End { engine, operand } = source(&buffer);
        self.enqueue(engine, self.item(operand, offset), stream)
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
        let End { engine, operand } = destination(&buffer);
        self.spawn(engine, self.item(operand, offset))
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
        let End { engine, operand } = destination(&buffer);
        self.spawn(engine, self.exact_item(operand, offset))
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
        let End { engine, operand } = source(&buffer);
        self.spawn(engine, self.item(operand, offset))
    }

    /// Says how a transfer would be carried out now: each backend's score, each reason for a
    /// refusal with its remedy, and whether the page cache would be used. Nothing is moved.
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
    #[allow(unsafe_code)]
    pub fn explain<'a>(
        &self,
        direction: Direction,
        buffer: impl Source<'a>,
        offset: u64,
    ) -> Result<Explanation> {
        let view = operand::view(&buffer);
        let operand = match direction {
            // SAFETY: an explanation writes nothing.
            Direction::Read => Operand::Destination(unsafe { view.bytes.assume_writable() }),
            Direction::Write => Operand::Source(view.bytes),
        };
        view.engine.explain(self.request(self.item(operand, offset))?)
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

/// The descriptor that it was opened or made with. An object has none, and gives one on which reads
/// and writes fail.
impl AsFd for RegisteredFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.backing {
            Backing::Local(file) => file.original(),
            Backing::Remote { stand_in, .. } => *stand_in,
        }
    }
}

impl fmt::Debug for RegisteredFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backing, policy, priority, .. } = self;
        f.debug_struct("RegisteredFile")
            .field("path", &backing.name())
            .field("policy", policy)
            .field("priority", priority)
            .finish()
    }
}
