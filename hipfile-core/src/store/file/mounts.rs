//! What kind of file system a file is on.

use rustix::fs::{major, minor};

/// A mounted file system.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// Its type, such as `ext4`.
    pub kind: String,
    /// Its options, separated by commas.
    pub options: String,
}

/// The file system that has this device number.
pub(crate) fn describe(device: u64) -> Option<Mount> {
    let table = std::fs::read("/proc/self/mountinfo").ok()?;
    find(&String::from_utf8_lossy(&table), &format!("{}:{}", major(device), minor(device)))
}

/// The format is that of proc_pid_mountinfo(5).
fn find(table: &str, device: &str) -> Option<Mount> {
    let line = table.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    let mut tail = line.split_once(" - ")?.1.split(' ');
    Some(Mount { kind: tail.next()?.into(), options: tail.nth(1)?.into() })
}

#[test]
fn a_mount_is_found_by_its_device_past_any_optional_fields() {
    let table = "\
        22 21 259:2 / /a\\040b rw - ext4 /dev/nvme0n1p2 rw,data=ordered\n\
        24 21 259:4 / /d rw shared:4 master:2 - xfs /dev/nvme1n1 rw,inode64\n";
    let mount = |kind: &str, options: &str| Mount { kind: kind.into(), options: options.into() };
    assert_eq!(find(table, "259:2"), Some(mount("ext4", "rw,data=ordered")));
    assert_eq!(find(table, "259:4"), Some(mount("xfs", "rw,inode64")));
    assert_eq!(find(table, "8:0"), None);
}
