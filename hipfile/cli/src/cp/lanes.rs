//! Works on many files at once, so that their round trips to a server overlap.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, Result};

/// How many objects are worked on at once. Each upload also fills a part of 8 MiB in host memory.
pub(super) const REMOTE_LANES: usize = 32;

/// Calls `work` for each item, on up to `lanes` threads, and gives the first failure. After that
/// no item is begun, and `interrupt` is called to end those that have been.
pub(super) fn for_each<T: Sync>(
    items: &[T],
    lanes: usize,
    work: impl Fn(&T) -> Result<()> + Sync,
    interrupt: impl Fn() + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let failure = OnceLock::new();
    let fail = |error| {
        // The failure is noted first, so that the errors of interrupted work cannot hide it.
        let _ = failure.set(error);
        interrupt();
    };
    let lane = || {
        while failure.get().is_none()
            && let Some(item) = items.get(next.fetch_add(1, Relaxed))
        {
            work(item).unwrap_or_else(fail);
        }
    };
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, lane).map(drop);
        let spawned = (1..lanes.min(items.len())).try_for_each(spawn);
        spawned.context("cannot start a thread").unwrap_or_else(fail);
        lane();
    });
    failure.into_inner().map_or(Ok(()), Err)
}
