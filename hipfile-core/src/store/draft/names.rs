//! The names of a target's drafts, and the locks that say whose they are.
//!
//! The names follow from the target's, so a dead writer's draft is found with no listing of the
//! folder. They also follow from the [`LockScope`], so writers that share a name see each other's
//! locks. A name is only renamed or removed by one who holds the lock of its file, and who has seen
//! since then that the name is still that file's.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, flock, fstat, linkat, lstat};
use rustix::io::{Errno, retry_on_intr};
use twox_hash::XxHash64;

use super::open;
use super::target::Target;
use super::volume::{LockScope, Volume};
use crate::base::error::{self, Result};
use crate::base::next_serial;
use crate::store::file::proc_path;

/// How many writers of one target can have a locked draft at once. Any more get random names.
const LOCKED_NAMES: usize = 8;

/// The names that one target's drafts may have. Their length does not depend on the target's.
#[derive(Debug)]
pub(super) struct Names {
    folder: PathBuf,
    volume: Volume,
    /// Stands for the target's name and the scope, if locks are of any use.
    digest: Option<u64>,
}

impl Names {
    pub(super) fn new(target: &Target, volume: Volume) -> Self {
        let name = target.name().as_encoded_bytes();
        let digest = volume.lock_scope.map(|LockScope(scope)| XxHash64::oneshot(scope, name));
        Self { folder: target.folder().into(), volume, digest }
    }

    fn locked_names(&self) -> impl Iterator<Item = PathBuf> {
        self.digest.into_iter().flat_map(move |digest| {
            let name = move |number| format!(".hipfile-{digest:016x}-{number}.tmp");
            (0..LOCKED_NAMES).map(move |number| self.folder.join(name(number)))
        })
    }

    /// Removes each draft whose writer has died.
    pub(super) fn remove_abandoned(&self) {
        self.locked_names().for_each(|path| _ = self.remove_if_abandoned(&path));
    }

    /// Says whether it has removed the draft.
    fn remove_if_abandoned(&self, path: &Path) -> bool {
        // NFS only locks a file that is open for writing, but a draft may be read-only.
        let open_for = |access| open(path, access | OFlags::NONBLOCK, 0);
        let opened = match open_for(OFlags::WRONLY) {
            Err(Errno::NOENT) => return false,
            Err(_) => open_for(OFlags::RDONLY),
            opened => opened,
        };
        let Ok(fd) = opened else { return false };
        let has_same_scope =
            Volume::of(&self.folder).is_ok_and(|now| now.lock_scope == self.volume.lock_scope);
        has_same_scope
            && lock(fd.as_fd()).is_ok()
            && is_name_of(path, fd.as_fd())
            && fs::remove_file(path).is_ok()
    }

    /// Makes a draft under the first name that no living writer has, and locks it.
    pub(super) fn create(&self, access: OFlags, mode: u32) -> Result<(OwnedFd, PathBuf)> {
        let flags = access | OFlags::CREATE | OFlags::EXCL;
        for path in self.locked_names() {
            let Some(fd) = self.occupy(&path, "open", || open(&path, flags, mode))? else {
                continue;
            };
            match lock(fd.as_fd()) {
                Ok(()) if is_name_of(&path, fd.as_fd()) => return Ok((fd, path)),
                // Another writer found it before it was locked, and removes it as abandoned.
                Ok(()) | Err(Errno::WOULDBLOCK) => {}
                // Locks do not work here, or not now, so nothing would protect this name.
                Err(_) => {
                    if is_name_of(&path, fd.as_fd()) {
                        let _ = fs::remove_file(&path);
                    }
                    break;
                }
            }
        }
        self.create_unlocked(access, mode)
    }

    /// Makes a draft that needs no lock, since no other writer will look at it.
    pub(super) fn create_unlocked(&self, access: OFlags, mode: u32) -> Result<(OwnedFd, PathBuf)> {
        let path = random(&self.folder);
        let fd = open(&path, access | OFlags::CREATE | OFlags::EXCL, mode);
        Ok((fd.map_err(|errno| error::os("open", errno))?, path))
    }

    /// Makes and locks a draft with no name, if it can be [given one](Self::link) later.
    pub(super) fn create_nameless(&self, mode: u32) -> Option<OwnedFd> {
        if !self.volume.is_local {
            return None;
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let fd = rustix::fs::open(&self.folder, flags, Mode::from(mode)).ok()?;
        (proc_path(fd.as_fd()).exists() && lock(fd.as_fd()).is_ok()).then_some(fd)
    }

    /// Gives a nameless draft a name, since only a rename can replace a file.
    pub(super) fn link(&self, fd: BorrowedFd<'_>) -> Result<PathBuf> {
        let link_as = |path: &Path| linkat(CWD, proc_path(fd), CWD, path, AtFlags::SYMLINK_FOLLOW);
        for path in self.locked_names() {
            if self.occupy(&path, "link", || link_as(&path))?.is_some() {
                return Ok(path);
            }
        }
        let path = random(&self.folder);
        link_as(&path).map_err(|errno| error::os("link", errno))?;
        Ok(path)
    }

    /// Has `make`, which is the system call `call`, put a file at `path` in place of any abandoned
    /// draft. It gives `None` if the name is another writer's.
    fn occupy<T>(
        &self,
        path: &Path,
        call: &'static str,
        make: impl Fn() -> Result<T, Errno>,
    ) -> Result<Option<T>> {
        let made = match make() {
            Err(Errno::EXIST) if self.remove_if_abandoned(path) => make(),
            other => other,
        };
        match made {
            Ok(made) => Ok(Some(made)),
            Err(Errno::EXIST) => Ok(None),
            Err(errno) => Err(error::os(call, errno)),
        }
    }
}

/// A name in `folder` that no other writer has, on any machine.
pub(super) fn random(folder: &Path) -> PathBuf {
    folder.join(format!(".hipfile-{:016x}.tmp", RandomState::new().hash_one(next_serial())))
}

/// The lock belongs to the open file, so it also tells the threads of one process apart.
fn lock(fd: BorrowedFd<'_>) -> Result<(), Errno> {
    retry_on_intr(|| flock(fd, FlockOperation::NonBlockingLockExclusive))
}

fn is_name_of(path: &Path, fd: BorrowedFd<'_>) -> bool {
    let (Ok(named), Ok(open)) = (lstat(path), fstat(fd)) else { return false };
    (named.st_dev, named.st_ino) == (open.st_dev, open.st_ino)
}
