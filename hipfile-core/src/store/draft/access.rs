//! Who may use a file, and passing that on to its replacement.
//!
//! A draft starts with permissions that are safe whatever its group, and whatever ACL its folder
//! hands down. Each later step opens it up only as far as the steps before it have made safe. So
//! any of them may be refused, and the file is then narrower than the old one, never wider.

use std::fs::{self, Metadata};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{
    Gid, Mode, Uid, XattrFlags, fchmod, fchown, fremovexattr, fsetxattr, fstat, getxattr,
};
use rustix::io::Errno;

/// The attribute that holds a file's POSIX access control list.
const ACL_ATTRIBUTE: &str = "system.posix_acl_access";

/// This many bytes hold 511 entries, and a longer list counts as unknown.
const LONGEST_ACL: usize = 4096;

const OWNER_BITS: u32 = 0o700;

#[derive(Debug)]
enum Acl {
    /// The mode says all.
    Absent,
    Entries(Vec<u8>),
    /// There may be one, and it could not be read.
    Unknown,
}

impl Acl {
    fn of(path: &Path) -> Self {
        let mut entries = [0; LONGEST_ACL];
        match getxattr(path, ACL_ATTRIBUTE, &mut entries[..]) {
            Ok(len) => Self::Entries(entries[..len].into()),
            Err(errno) if means_no_acl(errno) => Self::Absent,
            Err(_) => Self::Unknown,
        }
    }

    /// Makes this the list of `fd`, in place of any that it inherited. Says whether that worked.
    fn set_on(&self, fd: BorrowedFd<'_>) -> bool {
        match self {
            Self::Absent => fremovexattr(fd, ACL_ATTRIBUTE).map_or_else(means_no_acl, |()| true),
            Self::Entries(entries) => {
                fsetxattr(fd, ACL_ATTRIBUTE, entries, XattrFlags::empty()).is_ok()
            }
            Self::Unknown => false,
        }
    }
}

fn means_no_acl(errno: Errno) -> bool {
    matches!(errno, Errno::NODATA | Errno::OPNOTSUPP | Errno::NOSYS)
}

/// The access that a replacement is to have.
#[derive(Debug)]
pub(super) struct Access {
    /// It has no set-id or sticky bit, which new content must not inherit.
    mode: u32,
    owner: Option<Uid>,
    group: Option<Gid>,
    acl: Acl,
}

impl Access {
    pub(super) fn of_file(path: &Path, status: &Metadata) -> Self {
        Self {
            mode: status.mode() & 0o777,
            owner: Some(Uid::from_raw(status.uid())),
            group: Some(Gid::from_raw(status.gid())),
            acl: Acl::of(path),
        }
    }

    /// A file that replaces a link is a new file of the writer's, so the umask narrows it too.
    pub(super) fn through_link(path: &Path, status: &Metadata) -> Self {
        let target = Self::of_file(path, status);
        let mode = target.mode & !umask();
        // With no group bits, the kernel ignores an ACL, and those whom it shut out count as others.
        let voids_acl = mode & 0o070 == 0 && !matches!(target.acl, Acl::Absent);
        Self { mode: if voids_acl { mode & OWNER_BITS } else { mode }, owner: None, ..target }
    }

    /// For a file whose access cannot be learnt.
    pub(super) fn private() -> Self {
        Self { mode: 0o600, owner: None, group: None, acl: Acl::Unknown }
    }

    /// The mode to create the draft with. Its group and others get only what both had.
    pub(super) fn first_mode(&self) -> u32 {
        let everyone = match self.acl {
            Acl::Absent => (self.mode >> 3) & self.mode & 0o7,
            // A list can shut out users whom the mode would let in.
            Acl::Entries(_) | Acl::Unknown => 0,
        };
        (self.mode & OWNER_BITS) | (everyone << 3) | everyone
    }

    /// Gives the draft as much of the group, the ACL and the mode as the system allows.
    pub(super) fn grant(&self, draft: BorrowedFd<'_>) {
        let is_whole = self.give_group(draft) && self.acl.set_on(draft);
        let mode = if is_whole { self.mode } else { self.first_mode() };
        let _ = fchmod(draft, Mode::from(mode));
    }

    fn give_group(&self, draft: BorrowedFd<'_>) -> bool {
        let Some(group) = self.group else { return false };
        let has_group = || fstat(draft).is_ok_and(|status| status.st_gid == group.as_raw());
        // Some mounts accept the call and change nothing.
        has_group() || (fchown(draft, None, Some(group)).is_ok() && has_group())
    }

    /// Gives the file back to the old one's owner. Without the privilege, it stays the writer's.
    pub(super) fn restore_owner(&self, file: BorrowedFd<'_>) {
        if self.owner.is_some_and(|owner| owner != rustix::process::geteuid()) {
            let _ = fchown(file, self.owner, None);
        }
    }
}

/// The `umask` call cannot read the mask without changing it for every thread.
fn umask() -> u32 {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok()).unwrap_or(0o077)
}
