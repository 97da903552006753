//! Work on several threads, and the CPUs that they run on.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub fn cpu_count() -> usize {
    thread::available_parallelism().map_or(1, Into::into)
}

/// The numbers of the CPUs that this thread may use, no more of them than its quota pays for.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).take(cpu_count()).collect())
}

/// Keeps this thread, and those that it starts, to `cpus`.
pub fn set_affinity(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
        set.set(cpu);
    }
    sched_setaffinity(None, &set).with_context(|| format!("cannot keep to CPUs {cpus:?}"))
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Calls `work` for each worker, on a thread of its own.
pub fn on_threads<W: Send>(
    workers: impl IntoIterator<Item = W>,
    work: impl Fn(W) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = workers.into_iter().map(|each| scope.spawn(|| work(each))).collect();
        threads.into_iter().try_for_each(join)
    })
}

pub type Queue<'a, T> = Box<dyn Iterator<Item = T> + 'a>;

/// Like [`on_threads`], with one queue of items from which all the workers take.
pub fn in_parallel<W: Send, T>(
    workers: impl IntoIterator<Item = W>,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(W, Queue<'_, T>) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(items);
    on_threads(workers, |worker| work(worker, Box::new(std::iter::from_fn(|| queue.lock().next()))))
}

/// Calls `measure` while a thread for each worker repeats the task that `prepare` has made there.
pub fn under_load<W: Copy + Sync, F: FnMut() -> Result<()>, T>(
    workers: &[W],
    prepare: impl Fn(W) -> Result<F> + Sync,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let is_over = AtomicBool::new(false);
    let ready = Barrier::new(workers.len() + 1);
    let repeat = |worker: &W| {
        let prepared = prepare(*worker);
        ready.wait();
        let mut task = prepared?;
        while !is_over.load(Ordering::Relaxed) {
            task()?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let load = scope.spawn(|| on_threads(workers, repeat));
        ready.wait();
        let measured = measure();
        is_over.store(true, Ordering::Relaxed);
        join(load).and(measured)
    })
}
