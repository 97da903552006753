//! Makes many blocking calls at once, so that they share the CPUs or overlap their round trips.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use parking_lot::Mutex;

use super::signals;

/// How many objects are worked on at once. The calls wait for a server, so this does not follow the
/// number of CPUs. Each upload also fills a part of 8 MiB in host memory.
pub const REMOTE_THREADS: usize = 32;

/// The results of `call` for all items, in their order. It runs on up to `threads` threads.
pub fn map<Item: Sync, T: Send>(
    items: &[Item],
    threads: usize,
    call: impl Fn(&Item) -> T + Sync,
) -> Vec<T> {
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    let next = || queue.lock().next();
    let work = || {
        while let Some((item, result)) = next() {
            *result = Some(call(item));
        }
    };
    thread::scope(|scope| {
        for _ in 1..items.len().min(threads) {
            // This thread works too, so another that cannot be started only costs time.
            _ = signals::blocked_during(|| thread::Builder::new().spawn_scoped(scope, work));
        }
        work();
    });
    results.into_iter().flatten().collect()
}

/// The same, except that no call starts after one has failed. The error is the earliest item's.
pub fn try_map<Item: Sync, T: Send, E: Send>(
    items: &[Item],
    threads: usize,
    call: impl Fn(&Item) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let has_failed = AtomicBool::new(false);
    let call = |item: &Item| call(item).inspect_err(|_| has_failed.store(true, Relaxed));
    let results = map(items, threads, |item| (!has_failed.load(Relaxed)).then(|| call(item)));
    results.into_iter().flatten().collect()
}
