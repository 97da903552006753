//! What a mount can do for drafts: whether it renames files, and whom its locks reach.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use parking_lot::RwLock;
use rustix::fs::{OFlags, stat, statfs};
use twox_hash::XxHash64;

use super::{names, open};
use crate::base::error::{self, Result};

/// The types that `statfs` gives for file systems which only one kernel uses at a time.
const LOCAL_TYPES: [u32; 8] = [
    0x0000_ef53, // ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
    0xca45_1a4e, // bcachefs
    0x0102_1994, // tmpfs
    0x794c_7630, // overlayfs
];

/// SMB's locks keep a file's other descriptors, such as its `O_DIRECT` one, from writing it.
const SMB_TYPES: [u32; 2] = [0xff53_4d42, 0xfe53_4d42];

/// The mounts that batches have written to, by device number.
static KNOWN: RwLock<BTreeMap<u64, Volume>> = RwLock::new(BTreeMap::new());

/// Tells apart groups of writers that may not see each other's locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LockScope(pub(super) u64);

impl LockScope {
    const EVERY_WRITER: Self = Self(0);

    /// Those who use this mount of a file system, until the machine restarts. Even where a server
    /// keeps the locks, another machine may judge a name by a stale entry of its cache.
    fn this_mount(device: u64) -> Option<Self> {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self(XxHash64::oneshot(device, &boot)))
    }
}

/// Whether `path` is on a file system that only this kernel uses.
pub fn is_on_local_volume(path: &Path) -> bool {
    Volume::of(path).is_ok_and(|volume| volume.is_local)
}

/// The mount that a folder is on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Volume {
    pub(super) is_local: bool,
    /// There is none if locks are of no use here.
    pub(super) lock_scope: Option<LockScope>,
}

impl Volume {
    /// Looks at `folder`'s mount, and changes nothing there.
    pub(super) fn of(folder: &Path) -> Result<Self> {
        let device = device_of(folder)?;
        let kind = statfs(folder).map(|status| status.f_type as u32);
        let is_local = kind.is_ok_and(|kind| LOCAL_TYPES.contains(&kind));
        let lock_scope = if is_local {
            Some(LockScope::EVERY_WRITER)
        } else if kind.is_ok_and(|kind| SMB_TYPES.contains(&kind)) {
            None
        } else {
            LockScope::this_mount(device)
        };
        Ok(Self { is_local, lock_scope })
    }

    /// Like [`of`](Self::of), but it is an error if files cannot be renamed there.
    pub(super) fn examine(folder: &Path) -> Result<Self> {
        let volume = Self::of(folder)?;
        if !volume.is_local {
            try_renaming(folder)?;
        }
        Ok(volume)
    }

    /// Like [`examine`](Self::examine), but a mount that has passed is not examined again. A later
    /// mount may get the same device number, so nothing is removed on the strength of this.
    pub(super) fn recall(folder: &Path) -> Result<Self> {
        let device = device_of(folder)?;
        if let Some(volume) = KNOWN.read().get(&device) {
            return Ok(*volume);
        }
        let volume = Self::examine(folder)?;
        KNOWN.write().insert(device, volume);
        Ok(volume)
    }
}

fn device_of(folder: &Path) -> Result<u64> {
    stat(folder).map(|status| status.st_dev).map_err(|errno| error::os("finding the folder", errno))
}

/// Mounts of object stores often have no rename, and nothing but a trial tells.
fn try_renaming(folder: &Path) -> Result<()> {
    let (first, second) = (names::random(folder), names::random(folder));
    let created = open(&first, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, 0o600);
    drop(created.map_err(|errno| error::os("open", errno))?);
    let renamed = fs::rename(&first, &second);
    let _ = fs::remove_file(if renamed.is_ok() { second } else { first });
    renamed.map_err(|cause| error::os("a trial rename (writing in place needs none)", cause))
}
