//! Which file systems AMD supports for direct transfers: XFS, and ext4 with ordered journaling.

use rustix::fs::{major, minor};

pub(super) fn is_supported(device: u64) -> bool {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    supported_in(&String::from_utf8_lossy(&table), &format!("{}:{}", major(device), minor(device)))
}

/// The format is that of proc_pid_mountinfo(5).
fn supported_in(table: &str, device: &str) -> bool {
    let mount = table.lines().find(|line| line.split(' ').nth(2) == Some(device));
    let Some((_, tail)) = mount.and_then(|line| line.split_once(" - ")) else { return false };
    match tail.split(' ').collect::<Vec<_>>()[..] {
        ["xfs", ..] => true,
        // Ordered is the default, which the kernel may leave unsaid.
        ["ext4", _, options, ..] => options
            .split(',')
            .all(|option| option.strip_prefix("data=").is_none_or(|mode| mode == "ordered")),
        _ => false,
    }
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
        .map(|device| supported_in(table, device));
    assert_eq!(supported, [true, true, false, true, false, false]);
}
