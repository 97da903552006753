//! An open file: a buffered and an `O_DIRECT` descriptor for one inode. The flags of the caller's
//! descriptor are never changed.

mod attachments;
mod block_device;
mod choice;
mod fill;
pub mod fill_cost;
mod gather;
pub mod interceptor;
mod mapped;
pub mod mounts;
mod residency;
mod row_map;
mod rows;
mod scattered;
mod session;
mod spare;
mod stamp;
mod uring;

use std::io::ErrorKind::Interrupted;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::ProtFlags;

use self::attachments::Attachments;
use self::interceptor::Interceptor;
pub use self::rows::ChosenRows;
pub(crate) use self::scattered::read_cold_runs;
pub use self::session::FileSession;
use self::spare::Spares;
pub(crate) use self::stamp::Stamp;
use super::{Demand, Session, Store, StoreId};
use crate::base::descriptors::{Allowance, Permit};
use crate::base::error::{self, Error, Result};
use crate::base::mapping::Mapping;
use crate::base::{Direction, HostBytes, NotInherited, Writable};

/// Network file systems report a transfer size of megabytes as their block. No real block is
/// larger than this.
const LARGEST_BLOCK: usize = 64 << 10;

/// The `O_DIRECT` descriptors that we open beside buffered ones. None is taken back from a file
/// that is still open, because closing it would end the process's POSIX locks on that file.
static TWINS: Allowance = Allowance::new(|limit| limit / 8);

/// A file's `O_DIRECT` descriptor. A vendor's library may share it, and keep it past the file.
#[derive(Debug)]
pub(crate) struct DirectFd {
    fd: OwnedFd,
    /// There is none if the descriptor is the caller's, or could not be done without.
    _permit: Option<Permit>,
}

impl AsFd for DirectFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A mapping that is never touched. It takes no descriptor, and while it lasts no other file can be
/// given this one's inode number.
#[derive(Debug)]
pub struct InodePin {
    _mapping: Mapping,
}

/// The alignment that `O_DIRECT` asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alignment {
    /// Of a read's offset and length.
    pub(crate) read: usize,
    /// Of a write's. It is whole pages and blocks, so that a buffered edge never shares one with a
    /// direct middle.
    pub(crate) write: usize,
    /// Of the memory's address.
    pub(crate) memory: usize,
}

/// A regular file or a block device.
#[derive(Debug)]
pub struct File {
    path: Arc<Path>,
    flags: OFlags,
    pub(crate) is_block_device: bool,
    pub(crate) id: StoreId,
    /// What backends keep with the file.
    pub(crate) attachments: Attachments,
    /// A draft's descriptors. This comes before them, so that it is dropped before they are closed.
    not_inherited: Mutex<Vec<NotInherited>>,
    /// Why bytes that were meant for it may be missing.
    failed_write: OnceLock<Box<Error>>,
    buffered: OwnedFd,
    direct: OnceLock<Arc<DirectFd>>,
    opening_direct: Mutex<()>,
    direct_refused: AtomicBool,
    spares: Spares,
    pub(crate) alignment: Alignment,
    interceptor: Option<Arc<dyn Interceptor>>,
    /// Whether `mincore` tells us the truth about this file, once that has been tried.
    shows_residency: OnceLock<bool>,
    is_on_fuse: OnceLock<bool>,
    model_bytes: OnceLock<u64>,
    /// It is made when rows are first read by index.
    row_mapping: Mutex<Option<Arc<Mapping>>>,
}

pub(super) fn proc_path(fd: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Opens the same inode again, even if it has been renamed or unlinked.
fn reopen(fd: BorrowedFd<'_>, flags: OFlags) -> Result<OwnedFd, Errno> {
    let kept =
        flags & (OFlags::RWMODE | OFlags::SYNC | OFlags::DSYNC | OFlags::NOATIME | OFlags::DIRECT);
    retry_on_intr(|| fs::open(proc_path(fd), kept | OFlags::CLOEXEC, Mode::empty()))
}

/// `None` if the file takes no direct I/O.
fn direct_alignment(fd: BorrowedFd<'_>, block: usize) -> Option<Alignment> {
    let page = rustix::param::page_size();
    let (offset, memory) = match fs::statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(found) if found.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
            (found.stx_dio_offset_align as usize, found.stx_dio_mem_align as usize)
        }
        _ => (page, page),
    };
    let block = block.clamp(page, LARGEST_BLOCK.max(page)).next_power_of_two();
    (offset.is_power_of_two() && memory.is_power_of_two()).then_some(Alignment {
        read: offset,
        write: offset.max(block),
        memory,
    })
}

impl File {
    /// Opens `path` with the access mode and creation flags in `flags`.
    pub fn open(path: &Path, flags: OFlags) -> Result<Self> {
        let opened = || {
            // Without O_NONBLOCK, opening a named pipe would wait for its other end.
            let first = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
            let open = |flags| retry_on_intr(|| fs::open(path, flags, Mode::from(0o666)));
            let fd = match open(first) {
                // Someone holds a lease on the file, and a blocking open waits for it.
                Err(Errno::WOULDBLOCK) => open(first - OFlags::NONBLOCK),
                other => other,
            };
            let fd = fd.map_err(|errno| match errno {
                Errno::ISDIR => Error::NotAFile { kind: "a directory" },
                _ => error::os("open", errno),
            })?;
            fs::fcntl_setfl(&fd, flags).map_err(|errno| error::os("fcntl", errno))?;
            Self::new(fd, path.into())
        };
        opened().map_err(|cause| error::file("open", path, cause))
    }

    /// Takes over a descriptor.
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        let link = proc_path(fd.as_fd());
        let path: Arc<Path> = std::fs::read_link(&link).unwrap_or(link).into();
        Self::new(fd, Arc::clone(&path)).map_err(|cause| error::file("register", path, cause))
    }

    pub(super) fn new(fd: OwnedFd, path: Arc<Path>) -> Result<Self> {
        let status = fs::fstat(&fd).map_err(|errno| error::os("fstat", errno))?;
        let flags = fs::fcntl_getfl(&fd).map_err(|errno| error::os("fcntl", errno))?;
        let refuse = |kind| Err(Error::NotAFile { kind });
        let is_block_device = match FileType::from_raw_mode(status.st_mode) {
            _ if flags.contains(OFlags::PATH) => return refuse("an O_PATH descriptor"),
            FileType::RegularFile => false,
            FileType::BlockDevice => true,
            FileType::Directory => return refuse("a directory"),
            FileType::Fifo => return refuse("a pipe"),
            FileType::Socket => return refuse("a socket"),
            FileType::CharacterDevice => return refuse("a character device"),
            _ => return refuse("a special file"),
        };
        let alignment = direct_alignment(fd.as_fd(), status.st_blksize as usize);
        let (buffered, direct) = if flags.contains(OFlags::DIRECT) {
            let twin = reopen(fd.as_fd(), flags - OFlags::DIRECT);
            let twin = twin.map_err(|errno| error::os("reopening without O_DIRECT", errno))?;
            (twin, Arc::new(DirectFd { fd, _permit: None }).into())
        } else {
            (fd, OnceLock::new())
        };
        let page = rustix::param::page_size();
        Ok(Self {
            path,
            flags,
            is_block_device,
            id: StoreId { device: status.st_dev, inode: status.st_ino },
            attachments: Attachments::default(),
            not_inherited: Mutex::default(),
            failed_write: OnceLock::new(),
            buffered,
            direct,
            opening_direct: Mutex::default(),
            direct_refused: alignment.is_none().into(),
            alignment: alignment.unwrap_or(Alignment { read: page, write: page, memory: page }),
            spares: Spares::default(),
            interceptor: None,
            shows_residency: OnceLock::new(),
            is_on_fuse: OnceLock::new(),
            model_bytes: OnceLock::new(),
            row_mapping: Mutex::default(),
        })
    }

    /// Keeps its descriptors from forked children, or stops doing so. It must have only one so far.
    pub(super) fn set_private(&self, is_private: bool) {
        let descriptors = is_private.then(|| NotInherited::new(self.buffered()));
        *self.not_inherited.lock() = Vec::from_iter(descriptors);
    }

    /// Fails if a write to it has failed, or been refused.
    pub(super) fn check_written(&self) -> Result<()> {
        self.failed_write
            .get()
            .map_or(Ok(()), |cause| Err(Error::Poisoned(Arc::new((**cause).clone()))))
    }

    /// Shows this file's reads and writes to `interceptor` before they are made.
    pub fn with_interceptor(self, interceptor: Arc<dyn Interceptor>) -> Self {
        Self { interceptor: Some(interceptor), ..self }
    }

    /// Says that the file belongs to a model of this size, whose files are read or saved together.
    pub fn set_model_bytes(&self, bytes: u64) {
        let _ = self.model_bytes.set(bytes);
    }

    fn model_bytes(&self) -> Option<u64> {
        self.model_bytes.get().copied()
    }

    /// The file's name, for messages.
    pub fn path(&self) -> &Arc<Path> {
        &self.path
    }

    /// Whether the caller opened it with `O_DIRECT`.
    pub fn opened_direct(&self) -> bool {
        self.flags.contains(OFlags::DIRECT)
    }

    fn is_synchronous(&self) -> bool {
        self.flags.intersects(OFlags::SYNC | OFlags::DSYNC)
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.flags & OFlags::RWMODE != OFlags::WRONLY
    }

    /// Makes a nameless file in the same folder, if that is allowed and on the same file system.
    pub(crate) fn sibling(&self) -> Option<Self> {
        let path = std::fs::read_link(proc_path(self.buffered())).ok()?;
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let fd = fs::open(path.parent()?, flags, Mode::from(0o600)).ok()?;
        Self::from_fd(fd).ok().filter(|sibling| sibling.id.device == self.id.device)
    }

    /// The descriptor that the file was opened or registered with.
    pub fn original(&self) -> BorrowedFd<'_> {
        self.direct.get().filter(|_| self.opened_direct()).map_or(self.buffered(), AsFd::as_fd)
    }

    /// The file system that it is on, if `/proc` says.
    pub fn mount(&self) -> Option<mounts::Mount> {
        mounts::describe(self.id.device)
    }

    /// Whether a process serves its file system. `statfs` would have to ask that process.
    fn is_on_fuse(&self) -> bool {
        let is_fuse =
            |mount: mounts::Mount| mount.kind.starts_with("fuse") || mount.kind == "virtiofs";
        *self.is_on_fuse.get_or_init(|| self.mount().is_some_and(is_fuse))
    }

    pub(crate) fn buffered(&self) -> BorrowedFd<'_> {
        self.buffered.as_fd()
    }

    /// Whether the file is known to take no `O_DIRECT`.
    pub(crate) fn refuses_direct(&self) -> bool {
        self.direct_refused.load(Relaxed)
    }

    /// The `O_DIRECT` descriptor, opened at first use, if the file system has such a thing and the
    /// allowance is not used up.
    pub(crate) fn direct(&self) -> Option<BorrowedFd<'_>> {
        if self.refuses_direct() {
            return None;
        }
        self.direct.get().or_else(|| self.open_direct(Some(TWINS.take()?))).map(AsFd::as_fd)
    }

    /// The same even past the allowance, for a transfer that has no other way.
    pub(crate) fn required_direct(&self) -> Option<&Arc<DirectFd>> {
        if self.refuses_direct() {
            return None;
        }
        self.direct.get().or_else(|| self.open_direct(TWINS.take()))
    }

    fn open_direct(&self, permit: Option<Permit>) -> Option<&Arc<DirectFd>> {
        // Of two threads that both opened one, the loser would close its own, and end POSIX locks.
        let _opening = self.opening_direct.lock();
        if self.direct.get().is_none() {
            match reopen(self.buffered(), self.flags | OFlags::DIRECT) {
                Ok(fd) => {
                    let mut private = self.not_inherited.lock();
                    if !private.is_empty() {
                        private.push(NotInherited::new(fd.as_fd()));
                    }
                    let _ = self.direct.set(Arc::new(DirectFd { fd, _permit: permit }));
                }
                // A shortage may pass.
                Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {}
                Err(_) => self.refuse_direct(),
            }
        }
        self.direct.get()
    }

    fn reopen_buffered(&self) -> Result<OwnedFd, Errno> {
        reopen(self.buffered(), self.flags - OFlags::DIRECT)
    }

    fn refuse_direct(&self) {
        self.direct_refused.store(true, Relaxed);
    }

    /// Fills `bytes` from `offset`, and returns their count, which only the file's end makes short.
    /// It takes no lock and keeps no order with requests, so it works in a forked child.
    pub fn read_plain(&self, bytes: Writable<'_>, offset: u64) -> Result<usize> {
        let mut done = 0;
        while done < bytes.size() {
            let rest = HostBytes::Destination(bytes.slice(done..bytes.size()));
            match session::pread_or_pwrite(self.buffered(), offset + done as u64, rest) {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(cause) if cause.kind() == Interrupted => {}
                Err(cause) => return Err(error::os("pread", cause)),
            }
        }
        Ok(done)
    }

    /// Pins its inode, if the file can be mapped.
    pub fn pin_inode(&self) -> Option<InodePin> {
        Some(InodePin { _mapping: Mapping::new(self.buffered(), 0..1, ProtFlags::empty()).ok()? })
    }

    /// Cuts or extends the file.
    pub fn set_len(&self, len: u64) -> Result<()> {
        match self.check(Direction::Write, len, 0) {
            Ok(()) | Err(Error::Append) => {}
            Err(refusal) => return Err(refusal),
        }
        retry_on_intr(|| fs::ftruncate(&self.buffered, len))
            .map_err(|errno| error::os("ftruncate", errno))
            .inspect_err(|cause| self.note_failed_write(cause))
    }

    /// Makes the data durable.
    pub fn sync_data(&self) -> Result<()> {
        // The kernel reports a lost write to one sync only.
        retry_on_intr(|| fs::fdatasync(&self.buffered))
            .map_err(|errno| error::os("fdatasync", errno))
            .inspect_err(|cause| self.note_failed_write(cause))
    }
}

impl Store for File {
    fn name(&self) -> Option<&Arc<Path>> {
        Some(&self.path)
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn note_failed_write(&self, cause: &Error) {
        self.failed_write.get_or_init(|| Box::new(cause.clone()));
    }

    #[inline]
    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()> {
        let mode = self.flags & OFlags::RWMODE;
        match direction {
            Direction::Read if mode == OFlags::WRONLY => Err(Error::WriteOnly),
            Direction::Write if mode == OFlags::RDONLY => Err(Error::ReadOnly),
            Direction::Write if self.flags.contains(OFlags::APPEND) => Err(Error::Append),
            _ => super::check_reach(offset, reach),
        }
    }

    fn current_len(&self) -> Result<u64> {
        if self.is_block_device {
            return block_device::len(self.buffered());
        }
        let status = fs::fstat(&self.buffered).map_err(|errno| error::os("fstat", errno))?;
        Ok(status.st_size as u64)
    }

    fn alignment(&self) -> usize {
        self.alignment.write
    }

    fn open_session(self: Arc<Self>, demand: Demand) -> Box<dyn Session> {
        Box::new(FileSession::new(self, demand))
    }
}
