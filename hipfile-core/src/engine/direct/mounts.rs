//! Which file systems AMD supports for direct transfers: XFS, and ext4 with ordered journaling.

use rustix::fs::{major, minor};

/// The type and the options of the file system on a device.
pub fn describe(device: u64) -> Option<(String, String)> {
    let table = std::fs::read("/proc/self/mountinfo").ok()?;
    find(&String::from_utf8_lossy(&table), &format!("{}:{}", major(device), minor(device)))
}

/// The format is that of proc_pid_mountinfo(5).
fn find(table: &str, device: &str) -> Option<(String, String)> {
    let mount = table.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    let mut tail = mount.split_once(" - ")?.1.split(' ');
    Some((tail.next()?.into(), tail.nth(1)?.into()))
}

pub(super) fn is_supported((kind, options): (String, String)) -> bool {
    // Ordered is the default, which the kernel may leave unsaid.
    let ordered = options
        .split(',')
        .filter_map(|option| option.strip_prefix("data="))
        .all(|mode| mode == "ordered");
    kind == "xfs" || (kind == "ext4" && ordered)
}

#[test]
fn only_xfs_and_ordered_ext4_are_supported() {
    let table = "\
        21 1 259:1 / / rw shared:1 - ext4 /dev/nvme0n1p1 rw,errors=remount-ro\n\
        22 21 259:2 / /a\\040b rw - ext4 /dev/nvme0n1p2 rw,data=ordered\n\
        23 21 259:3 / /c rw - ext4 /dev/nvme0n1p3 rw,data=writeback\n\
        24 21 259:4 / /d rw shared:4 master:2 - xfs /dev/nvme1n1 rw,inode64\n\
        25 21 0:40 / /e rw - nfs4 files:/e rw\n";
    let supported = ["259:1", "259:2", "259:3", "259:4", "0:40", "8:0"]
        .map(|device| find(table, device).is_some_and(is_supported));
    assert_eq!(supported, [true, true, false, true, false, false]);
}
