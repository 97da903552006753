//! The one way to replace a file: write a draft in its folder, and give the draft its name.
//!
//! Until then the old file is untouched, and a draft that is dropped is removed. Whatever can be
//! known to fail does so when the draft is made, before a byte has been written.
#![allow(unsafe_code)]

mod access;
mod names;
mod target;
mod volume;

use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io, process};

use rustix::fs::{FlockOperation, Mode, OFlags, flock, fsync};
use rustix::io::{Errno, retry_on_intr};

use self::access::Access;
use self::names::Names;
use self::target::{Occupant, Target};
use self::volume::Volume;
pub use self::volume::is_on_local_volume;
use super::file::File;
use crate::base::error::{self, Result};

/// How a [`Draft`] takes the place of a file.
#[derive(Clone, Copy, Debug)]
pub struct DraftOptions {
    /// Whether a symbolic link's target is replaced, if it has one, and not the link.
    pub follows_link: bool,
    /// Whether the file itself is emptied and written, with no rename.
    pub is_in_place: bool,
    /// The permissions of a file that replaces none, before the umask.
    pub new_mode: u32,
}

impl Default for DraftOptions {
    fn default() -> Self {
        Self { follows_link: false, is_in_place: false, new_mode: 0o666 }
    }
}

/// Whether a batch can keep a draft open from its first byte to its last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OpenPolicy {
    StaysOpen,
    /// Its lock would not last, so it gets a name that no other writer looks at.
    MayClose,
}

/// Where a draft is.
#[derive(Debug)]
enum Place {
    /// It has no name yet, so it goes with its last descriptor. It will take one of these.
    Nameless(Names),
    Beside(PathBuf),
    /// It is written in place.
    AtTarget,
    /// It has become the file.
    Published,
}

/// A file that is being written, and is to take the place of another.
#[derive(Debug)]
pub struct Draft {
    target: Target,
    place: Place,
    /// The access of the file that it replaces.
    access: Option<Access>,
    /// It holds the draft's lock. There is none if the draft [may close](OpenPolicy::MayClose).
    held: Option<Arc<File>>,
    /// A forked child must not remove its parent's draft.
    process: u32,
}

impl Draft {
    /// Makes a draft for `path`, and removes those of writers that have died.
    pub fn create(path: &Path, options: DraftOptions) -> Result<(Self, Arc<File>)> {
        let mut target = Target::new(path)?;
        if options.follows_link {
            target.follow_link()?;
        }
        let occupant = target.occupant()?;
        let mode = occupant.access().map_or(options.new_mode & 0o777, Access::first_mode);
        if options.is_in_place {
            return Self::in_place(target, occupant, mode);
        }
        let volume = Volume::examine(target.folder())?;
        let names = Names::new(&target, volume);
        names.remove_abandoned();
        let (fd, place) = match names.create_nameless(mode) {
            Some(fd) => (fd, Place::Nameless(names)),
            None => {
                let (fd, path) = names.create(OFlags::RDWR, mode)?;
                (fd, Place::Beside(path))
            }
        };
        Self::holding(fd, target, place, occupant.into_access())
    }

    /// Makes a draft for one of a batch's many files, and any folders that are missing. It looks at
    /// each mount only once, and for dead writers' drafts only under the name that it wants.
    pub(super) fn create_in_batch(
        path: &Path,
        open_policy: OpenPolicy,
    ) -> Result<(Self, Arc<File>)> {
        let target = Target::new(path)?;
        let access = match target.occupant() {
            // A batch's callers tell its failures apart by their kinds.
            Err(_) if target.path().is_dir() => return Err(error::os("open", Errno::ISDIR)),
            other => other?.into_access(),
        };
        let volume = match Volume::recall(target.folder()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                fs::create_dir_all(target.folder()).map_err(|cause| error::os("mkdir", cause))?;
                Volume::recall(target.folder())
            }
            other => other,
        }?;
        let names = Names::new(&target, volume);
        let mode = access.as_ref().map_or(DraftOptions::default().new_mode, Access::first_mode);
        let (fd, path) = match open_policy {
            OpenPolicy::StaysOpen => names.create(OFlags::WRONLY, mode)?,
            // Its owner must be able to open it again.
            OpenPolicy::MayClose => names.create_unlocked(OFlags::WRONLY, mode | libc::S_IWUSR)?,
        };
        let (mut draft, file) = Self::holding(fd, target, Place::Beside(path), access)?;
        if open_policy == OpenPolicy::MayClose {
            draft.held = None;
        }
        Ok((draft, file))
    }

    fn in_place(target: Target, occupant: Occupant, mode: u32) -> Result<(Self, Arc<File>)> {
        if matches!(occupant, Occupant::Link(_)) {
            fs::remove_file(target.path()).map_err(|cause| error::os("unlink", cause))?;
        }
        // A file that is there keeps its inode, and so its access.
        let (creation, access) = match occupant {
            Occupant::File(_) => (OFlags::TRUNC, None),
            other => (OFlags::CREATE | OFlags::EXCL, other.into_access()),
        };
        let fd = open(target.path(), OFlags::WRONLY | creation, mode);
        let fd = fd.map_err(|errno| error::os("open", errno))?;
        Self::holding(fd, target, Place::AtTarget, access)
    }

    fn holding(
        fd: OwnedFd,
        target: Target,
        place: Place,
        access: Option<Access>,
    ) -> Result<(Self, Arc<File>)> {
        let file = File::new(fd, Arc::clone(target.path())).map(Arc::new);
        let held = file.as_ref().ok().cloned();
        held.iter().for_each(|file| file.set_private(true));
        // If there is no file, dropping this removes the draft.
        let draft = Self { target, place, access, held, process: process::id() };
        Ok((draft, file?))
    }

    /// The draft's file, which is opened again if it was not held.
    pub(super) fn reopen(&self) -> Result<Arc<File>> {
        match (&self.held, &self.place) {
            (Some(file), _) => Ok(Arc::clone(file)),
            (None, Place::Beside(path)) => {
                File::open(path, OFlags::WRONLY | OFlags::NOFOLLOW).map(Arc::new)
            }
            (None, _) => Err(error::Error::Internal("the draft is gone".into())),
        }
    }

    /// Syncs the draft, gives it the target's name, and syncs the folder.
    pub fn commit(mut self) -> Result<()> {
        let file = self.reopen()?;
        file.check_written()?;
        let fd = file.original();
        if let Some(access) = &self.access {
            access.grant(fd);
        }
        sync(fd)?;
        self.take_name(fd)?;
        // The caller may keep the file open, and others may want to lock it.
        let _ = flock(fd, FlockOperation::Unlock);
        file.set_private(false);
        sync_folder(self.target.folder())
    }

    /// Gives the draft, which is open as `file`, the target's name. Nothing is synced.
    pub(super) fn publish(mut self, file: &File) -> Result<()> {
        if let Some(access) = &self.access {
            access.grant(file.original());
        }
        self.take_name(file.original())
    }

    fn take_name(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        flush(fd)?;
        if let Place::Nameless(names) = &self.place {
            self.place = Place::Beside(names.link(fd)?);
        }
        if let Place::Beside(path) = &self.place {
            fs::rename(path, self.target.path()).map_err(|cause| error::os("rename", cause))?;
        }
        self.place = Place::Published;
        // Only now, since a file that is another user's may not be ours to link or to remove.
        if let Some(access) = &self.access {
            access.restore_owner(fd);
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let path: &Path = match &self.place {
            Place::Nameless(_) | Place::Published => return,
            Place::Beside(path) => path,
            // A part of a file must not pass for the whole.
            Place::AtTarget => self.target.path(),
        };
        if self.process == process::id() {
            // The write has failed already, and its own cause is the one to report.
            let _ = fs::remove_file(path);
        }
    }
}

/// Removes the drafts for `path` whose writers have died.
pub fn remove_abandoned(path: &Path) {
    if let Ok(target) = Target::new(path)
        && let Ok(volume) = Volume::of(target.folder())
    {
        Names::new(&target, volume).remove_abandoned();
    }
}

/// Opens `path` itself, and never what a link there points at.
fn open(path: &Path, flags: OFlags, mode: u32) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NOCTTY;
    retry_on_intr(|| rustix::fs::open(path, flags, Mode::from(mode)))
}

pub(super) fn sync(fd: BorrowedFd<'_>) -> Result<()> {
    match retry_on_intr(|| fsync(fd)) {
        // With these, a file system says that it has no such call.
        Ok(()) | Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(()),
        Err(errno) => Err(error::os("fsync", errno)),
    }
}

/// Makes a folder's names durable, if its file system can.
pub fn sync_folder(folder: &Path) -> Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match retry_on_intr(|| rustix::fs::open(folder, flags, Mode::empty())) {
        Ok(fd) => sync(fd.as_fd()),
        // A folder may let us add files and not list them.
        Err(Errno::ACCESS) => Ok(()),
        Err(errno) => Err(error::os("opening the folder to sync it", errno)),
    }
}

/// A network file system sends its last writes when a descriptor is closed, and only then reports
/// a full disk. Closing a duplicate brings that about while others still hold the file.
fn flush(fd: BorrowedFd<'_>) -> Result<()> {
    let duplicate = fd.try_clone_to_owned().map_err(|cause| error::os("dup", cause))?;
    // SAFETY: the descriptor is ours alone, and is not used again.
    let status = unsafe { libc::close(duplicate.into_raw_fd()) };
    if status == 0 { Ok(()) } else { Err(error::os("close", io::Error::last_os_error())) }
}
