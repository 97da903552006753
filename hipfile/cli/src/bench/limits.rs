//! What the machine can do with no help from us: the link by plain pinned copies, and the disk by
//! plain system calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use hipfile::internals::core::runtime::{RawCopy, RawStream, Way};
use hipfile::internals::core::util::region::Region;
use hipfile::internals::engine;
use hipfile::{Device, DeviceBuffer, PinnedBuffer, Stream};
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};

use super::data::{cpus, in_parallel};
use super::time;

/// The threads and block sizes with which the disk is tried. The best is its limit.
pub(super) const DISK_SETTINGS: [(usize, usize); 2] = [(4, 8 << 20), (16, 2 << 20)];

pub(super) struct Link {
    pub(super) pinned: PinnedBuffer<u8>,
    pub(super) device: DeviceBuffer<u8>,
    pub(super) stream: Stream,
}

impl Link {
    pub(super) fn new(gpu: &Device, size: usize) -> Result<Self> {
        let len = size.min(256 << 20);
        let mut pinned = gpu.alloc_pinned(len)?;
        pinned.as_mut_slice()?.fill(0x5a);
        Ok(Self { pinned, device: gpu.alloc(len)?, stream: gpu.stream()? })
    }

    /// Copies `len` bytes from `from` to the device `count` times, and waits, by the driver alone.
    pub(super) fn copy(&self, from: &[u8], count: usize) -> Result<()> {
        let (driver, stream) =
            (engine(self.stream.device()).gpu().driver(), RawStream(self.stream.as_raw() as usize));
        let to = self.device.slice(..from.len())?;
        let copy = RawCopy {
            way: Way::ToDevice,
            to: to.as_ptr() as usize,
            from: from.as_ptr() as usize,
            len: from.len(),
        };
        // SAFETY: the stream and both ranges are borrowed until the copies have been waited for.
        unsafe {
            let queued = (0..count).try_for_each(|_| driver.copy(stream, copy));
            Ok(driver.synchronize_stream(stream).and(queued)?)
        }
    }

    /// The link's rate to the device, in GB/s.
    pub(super) fn rate(&self) -> Result<f64> {
        const COPIES: usize = 8;
        let from = self.pinned.as_slice()?;
        Ok(super::gigabytes(COPIES * from.len()) / time(|| self.copy(from, COPIES))?)
    }
}

/// Memory that suits `O_DIRECT`, in huge pages where it is large enough: a disk is faster with them.
struct Aligned(Region);

impl Aligned {
    fn new(len: usize) -> Result<Self> {
        let mut memory = Self(Region::new(len)?);
        memory.get().fill(0x5a);
        Ok(memory)
    }

    fn get(&mut self) -> &mut [u8] {
        // SAFETY: the region is mapped and ours alone.
        unsafe { std::slice::from_raw_parts_mut(self.0.address() as *mut u8, self.0.size()) }
    }
}

fn open_direct(path: &Path, flags: OFlags) -> Result<File> {
    let fd = rustix::fs::open(path, flags | OFlags::DIRECT | OFlags::CLOEXEC, Mode::from(0o600));
    Ok(fd.context("the disk's limit needs O_DIRECT; try --only cached,calls,ranges,model")?.into())
}

/// The seconds to read `size` bytes with `O_DIRECT`.
pub(super) fn disk_read(path: &Path, size: usize, (threads, block): (usize, usize)) -> Result<f64> {
    let file = open_direct(path, OFlags::RDONLY)?;
    let read = |memory: &mut Aligned, index: usize| {
        Ok(file.read_exact_at(
            &mut memory.get()[..block.min(size - index * block)],
            (index * block) as u64,
        )?)
    };
    time(|| in_parallel(threads, size.div_ceil(block), || Aligned::new(block), read))
}

/// The seconds to write a new file with `O_DIRECT`, and sync it.
pub(super) fn disk_write(
    path: &Path,
    size: usize,
    (threads, block): (usize, usize),
) -> Result<f64> {
    let file = open_direct(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let write = |memory: &mut Aligned, index: usize| {
        Ok(file.write_all_at(
            &memory.get()[..block.min(size - index * block)],
            (index * block) as u64,
        )?)
    };
    time(|| {
        let _ = fallocate(&file, FallocateFlags::empty(), 0, size as u64);
        in_parallel(threads, size.div_ceil(block), || Aligned::new(block), write)?;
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
    let (shared, shares) = (File::open(path)?, pages.chunks(SHARE).collect::<Vec<_>>());
    let open = || match reader {
        PageReader::Shared => Ok(shared.try_clone()?),
        PageReader::Separate => Ok(File::open(path)?),
        PageReader::Direct(_) => open_direct(path, OFlags::RDONLY),
    };
    let read = |(file, memory): &mut (File, Aligned), index: usize| {
        let mut reads = shares[index].iter().zip(memory.get().chunks_mut(4096));
        Ok(reads.try_for_each(|(page, to)| file.read_exact_at(to, *page as u64 * 4096))?)
    };
    let threads = if let PageReader::Direct(threads) = reader { threads } else { cpus() };
    time(|| in_parallel(threads, shares.len(), || Ok((open()?, Aligned::new(SHARE * 4096)?)), read))
}
