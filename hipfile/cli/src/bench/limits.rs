//! What the machine can do with no help from us: the link by plain pinned copies, and the disk by
//! plain system calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use hipfile::{Device, DeviceBuffer, HostBuffer, PinnedBuffer, Stream};
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};

use super::data::{cpus, in_parallel};
use super::runs::await_release;
use super::{driver, time};

/// The threads and block sizes with which the disk is tried. The best is its limit.
pub(super) const DISK_SETTINGS: [(usize, usize); 2] = [(4, 8 << 20), (16, 2 << 20)];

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
        Ok(super::gigabytes(COPIES * from.len()) / time(|| self.copy(from, COPIES))?)
    }
}

/// Memory that suits `O_DIRECT`, in huge pages where it is large enough: a disk is faster with them.
struct Aligned(HostBuffer<u8>);

impl Aligned {
    fn new(host: &Device, len: usize) -> Result<Self> {
        let mut memory = Self(host.alloc_host(len)?);
        memory.get()?.fill(0x5a);
        Ok(memory)
    }

    fn get(&mut self) -> Result<&mut [u8]> {
        Ok(self.0.as_mut_slice()?)
    }
}

fn open_direct(path: &Path, flags: OFlags) -> Result<File> {
    let fd = rustix::fs::open(path, flags | OFlags::DIRECT | OFlags::CLOEXEC, Mode::from(0o600));
    Ok(fd
        .context("the disk's limit needs O_DIRECT; try --only cached,calls,ranges,model,cpus,kv")?
        .into())
}

/// The seconds to read `size` bytes with `O_DIRECT`.
pub(super) fn disk_read(path: &Path, size: usize, (threads, block): (usize, usize)) -> Result<f64> {
    let host = Device::host()?;
    let file = open_direct(path, OFlags::RDONLY)?;
    let read = |memory: &mut Aligned, index: usize| {
        Ok(file.read_exact_at(
            &mut memory.get()?[..block.min(size - index * block)],
            (index * block) as u64,
        )?)
    };
    time(|| in_parallel(threads, size.div_ceil(block), || Aligned::new(&host, block), read))
}

/// The seconds to write a new file with `O_DIRECT`, and sync it.
pub(super) fn disk_write(
    path: &Path,
    size: usize,
    (threads, block): (usize, usize),
) -> Result<f64> {
    let host = Device::host()?;
    let file = open_direct(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let write = |memory: &mut Aligned, index: usize| {
        Ok(file.write_all_at(
            &memory.get()?[..block.min(size - index * block)],
            (index * block) as u64,
        )?)
    };
    time(|| {
        let _ = fallocate(&file, FallocateFlags::empty(), 0, size as u64);
        in_parallel(threads, size.div_ceil(block), || Aligned::new(&host, block), write)?;
        anyhow::Ok(file.sync_data()?)
    })
}

/// The seconds to `pwrite` a new file into the page cache.
pub(super) fn cache_write(path: &Path, size: usize, from: &[u8]) -> Result<f64> {
    let file = File::create_new(path)?;
    time(|| {
        (0..size)
            .step_by(from.len())
            .try_for_each(|at| file.write_all_at(&from[..from.len().min(size - at)], at as u64))
    })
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

/// The seconds to `pread` these 4 KiB pages into host memory.
pub(super) fn page_reads(path: &Path, pages: &[usize], reader: PageReader) -> Result<f64> {
    const SHARE: usize = 64;
    let host = Device::host()?;
    let shared = File::open(path)?;
    let shares: Vec<_> = pages.chunks(SHARE).collect();
    let open = || match reader {
        PageReader::Shared => Ok(shared.try_clone()?),
        PageReader::Separate => Ok(File::open(path)?),
        PageReader::Direct(_) => open_direct(path, OFlags::RDONLY),
    };
    let read = |(file, memory): &mut (File, Aligned), index: usize| {
        let mut reads = shares[index].iter().zip(memory.get()?.chunks_mut(4096));
        Ok(reads.try_for_each(|(page, to)| file.read_exact_at(to, *page as u64 * 4096))?)
    };
    let threads = if let PageReader::Direct(threads) = reader { threads } else { cpus() };
    time(|| {
        in_parallel(
            threads,
            shares.len(),
            || Ok((open()?, Aligned::new(&host, SHARE * 4096)?)),
            read,
        )
    })
}
