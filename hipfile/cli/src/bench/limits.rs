//! What the machine can do with no help from us: the link by plain pinned copies, and the disk by
//! plain system calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use hipfile::{Device, DeviceBuffer, PinnedBuffer, Stream};
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};

use super::{Bench, await_release, driver};
use crate::harness::{Tuning, Worker, blocks, cpu_count, gigabytes, in_parallel, time};

/// The two queue depths at which the disk is tried. The better is its limit.
pub(super) const SHALLOW: Tuning = Tuning { threads: 4, block: 8 << 20 };
pub(super) const DEEP: Tuning = Tuning { threads: 16, block: 2 << 20 };

pub(super) const PAGE: usize = 4096;

pub(super) struct Link {
    pub(super) pinned: PinnedBuffer<u8>,
    pub(super) device: DeviceBuffer<u8>,
    pub(super) stream: Stream,
}

impl Link {
    /// Leaves `gpu` current on this thread, which is the one to call [`copy`](Self::copy) on.
    pub(super) fn new(gpu: &Device, size: usize) -> Result<Self> {
        driver::make_current(gpu)?;
        let len = size.min(256 << 20);
        let mut pinned = gpu.alloc_pinned(len)?;
        pinned.as_mut_slice()?.fill(0x5a);
        Ok(Self { pinned, device: gpu.alloc(len)?, stream: gpu.stream()? })
    }

    /// Copies `from` to the device `count` times, and waits, by the driver alone.
    pub(super) fn copy(&self, from: &[u8], count: usize) -> Result<()> {
        let to = self.device.as_bytes();
        // SAFETY: both ranges are borrowed until the wait below, and each workload waits for its
        // own work on the link's buffer before the next starts.
        let copy = |_| unsafe { driver::queue_upload(to, from, &self.stream) };
        let queued = (0..count).try_for_each(copy);
        queued.and(driver::wait(&self.stream))
    }

    /// The link's rate to the device, in GB/s.
    pub(super) fn rate(&self) -> Result<f64> {
        const COPIES: usize = 8;
        await_release(self.stream.device())?;
        let from = self.pinned.as_slice()?;
        // For some milliseconds after gigabytes have been freed, copies are slower. This absorbs that.
        self.copy(from, COPIES / 2)?;
        Ok(gigabytes(COPIES * from.len()) / time(|| self.copy(from, COPIES))?)
    }
}

fn open_direct(path: &Path, flags: OFlags) -> Result<File> {
    let fd = rustix::fs::open(path, flags | OFlags::DIRECT | OFlags::CLOEXEC, Mode::from(0o600));
    Ok(fd
        .context("the disk's limit needs O_DIRECT; try --only cached,calls,ranges,model,cpus,kv")?
        .into())
}

/// Moves each block of the first `size` bytes of `file` with `transfer`.
fn transfer_blocks(
    host: &Device,
    file: &File,
    size: usize,
    Tuning { threads, block }: Tuning,
    transfer: fn(&mut Worker, Range<usize>) -> Result<()>,
) -> Result<()> {
    in_parallel(0..threads, blocks(size, block), |_, mut queue| {
        let mut worker = Worker::new(host, file.try_clone()?, block)?;
        queue.try_for_each(|range| transfer(&mut worker, range))
    })
}

/// The seconds to `pwrite` a new file into the page cache.
pub(super) fn cache_write(path: &Path, size: usize, from: &[u8]) -> Result<f64> {
    let file = File::create_new(path)?;
    let write = |range: Range<usize>| file.write_all_at(&from[..range.len()], range.start as u64);
    time(|| blocks(size, from.len()).try_for_each(write))
}

/// How plain code reads random pages.
#[derive(Clone, Copy)]
pub(super) enum PageReader {
    /// From the cache on every CPU, all through one descriptor.
    Shared,
    /// The same with a descriptor for each, which is much faster.
    Separate,
    /// With `O_DIRECT`, on this many threads.
    Direct(usize),
}

impl Bench<'_> {
    /// The disk's rate at reading the input with `O_DIRECT`.
    pub(super) fn disk_read(&self, tuning: Tuning) -> Result<f64> {
        let host = Device::host()?;
        let file = open_direct(&self.input.path, OFlags::RDONLY)?;
        let read = |worker: &mut Worker, range| worker.read([range]).map(drop);
        Ok(gigabytes(self.size) / time(|| transfer_blocks(&host, &file, self.size, tuning, read))?)
    }

    /// The disk's rate at writing a new file with `O_DIRECT`, and syncing it.
    pub(super) fn disk_write(&self, tuning: Tuning) -> Result<f64> {
        let write = |worker: &mut Worker, range| worker.write(range);
        let seconds = self.to_new_file(|path| {
            let host = Device::host()?;
            let file = open_direct(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            time(|| {
                let _ = fallocate(&file, FallocateFlags::empty(), 0, self.size as u64);
                transfer_blocks(&host, &file, self.size, tuning, write)?;
                anyhow::Ok(file.sync_data()?)
            })
        })?;
        Ok(gigabytes(self.size) / seconds)
    }

    /// The seconds to `pread` these pages of the input into host memory.
    pub(super) fn page_reads(&self, pages: &[usize], reader: PageReader) -> Result<f64> {
        const SHARE: usize = 64;
        let host = Device::host()?;
        let shared = File::open(&self.input.path)?;
        let open = || match reader {
            PageReader::Shared => Ok(shared.try_clone()?),
            PageReader::Separate => Ok(File::open(&self.input.path)?),
            PageReader::Direct(_) => open_direct(&self.input.path, OFlags::RDONLY),
        };
        let range_of = |page: &usize| page * PAGE..(page + 1) * PAGE;
        let threads = if let PageReader::Direct(threads) = reader { threads } else { cpu_count() };
        time(|| {
            in_parallel(0..threads, pages.chunks(SHARE), |_, mut queue| {
                let mut worker = Worker::new(&host, open()?, SHARE * PAGE)?;
                queue.try_for_each(|share| worker.read(share.iter().map(range_of)).map(drop))
            })
        })
    }
}
