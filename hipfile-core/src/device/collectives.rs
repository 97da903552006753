//! Whether the process may run collectives, such as NCCL's.
//!
//! A collective's kernel can wait for a launch that this process has yet to make. Unpinning waits for
//! every kernel, and holds up every launch meanwhile, so the two would wait for each other for ever.
//! We cannot see a collective's streams. Nor does its library being loaded say anything, since PyTorch
//! always loads it. So we look for what only a group or a communicator has.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long an answer of "no" is reused. Setting up a communicator takes much longer.
const ABSENCE_LASTS: Duration = Duration::from_millis(20);

/// How long an answer of "yes" is reused. A stale one only costs speed.
const PRESENCE_LASTS: Duration = Duration::from_secs(1);

/// Whether the process has an NCCL or RCCL group.
pub(super) fn has_group() -> bool {
    static ANSWER: Mutex<Option<(bool, Instant)>> = Mutex::new(None);
    let mut answer = ANSWER.lock();
    if let Some((has_group, _)) = answer.filter(|(_, until)| Instant::now() < *until) {
        return has_group;
    }
    let has_group = has_group_thread() || has_communicator_socket();
    let lasts = if has_group { PRESENCE_LASTS } else { ABSENCE_LASTS };
    *answer = Some((has_group, Instant::now() + lasts));
    has_group
}

fn entries_of(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// PyTorch's group starts threads such as `pt_nccl_watchdg`, before it has a communicator.
fn has_group_thread() -> bool {
    let mut names = entries_of("/proc/self/task").flat_map(|task| fs::read(task.join("comm")));
    names.any(|name| name.starts_with(b"pt_nccl") || name.starts_with(b"NCCL"))
}

/// Each communicator listens on a socket such as `@tmp/nccl-socket-0-d4a5`, whoever has made it.
fn has_communicator_socket() -> bool {
    const INODE_COLUMN: usize = 6;
    let table = fs::read("/proc/self/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let inodes = table
        .lines()
        .filter(|line| line.contains("nccl-socket"))
        .filter_map(|line| line.split_whitespace().nth(INODE_COLUMN));
    // The table has other processes' sockets too.
    let links: Vec<PathBuf> = inodes.map(|inode| format!("socket:[{inode}]").into()).collect();
    !links.is_empty()
        && entries_of("/proc/self/fd").flat_map(fs::read_link).any(|link| links.contains(&link))
}
