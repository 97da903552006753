//! Times a cold read through a FUSE mount that delays each read, beside the best plain reader.
//!
//! It uses the host runtime. The server is a second process on the same CPUs, which `taskset` can
//! choose. Each run opens the file again, and the kernel then drops what it had cached of it.

pub(crate) mod server;

use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use clap::value_parser;
use hipfile::{Device, RegisteredFile};
use hipfile_cli::harness::{
    Child, Row, TIMEOUT, Tuning, Worker, gigabytes, in_parallel, median, own_command, time,
};
use rustix::fs::{Mode, OFlags};

use self::server::{Content, FILE_NAME, Storage};

/// How many of the plain readers go on from one trial each to the rounds.
const FINALISTS: usize = 3;

/// A trial reads no more than this.
const TRIAL: usize = 1 << 30;

/// The most memory that the threads of a reader that copies may have together.
const SCRATCH: usize = 256 << 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    storage: Storage,
    /// How many runs each median is of
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Buffered,
    Direct,
    /// With `O_DIRECT` into the thread's own memory, and from there by a copy. A read to the host
    /// runtime's device makes that copy too, where a GPU would fetch the bytes itself.
    DirectAndCopy,
}

/// A plain reader, and its rate in each round.
struct Reader {
    way: Way,
    tuning: Tuning,
    rates: Vec<f64>,
}

impl Reader {
    /// Fills `memory`, which is aligned to a page, from the start of the file. Returns the rate.
    fn read(&self, host: &Device, path: &Path, memory: &mut [u8]) -> Result<f64> {
        let Tuning { threads, block } = self.tuning;
        let flags = if self.way == Way::Buffered { OFlags::empty() } else { OFlags::DIRECT };
        let copies = self.way == Way::DirectAndCopy;
        // Each thread has a descriptor, and so a readahead window, of its own. All are opened
        // first, because an open empties the file's cache.
        let open = |_| {
            let file = rustix::fs::open(path, flags, Mode::empty())?;
            Worker::new(host, file.into(), if copies { block } else { 0 })
        };
        let mut workers = (0..threads).map(open).collect::<Result<Vec<_>>>()?;
        memory.fill(0);
        let seconds = time(|| {
            let blocks = (0..).step_by(block).zip(memory.chunks_mut(block));
            in_parallel(&mut workers, blocks, |worker, queue| {
                for (offset, to) in queue {
                    if copies {
                        to.copy_from_slice(worker.read(Some(offset..offset + to.len()))?);
                    } else {
                        worker.file.read_exact_at(to, offset as u64)?;
                    }
                }
                Ok(())
            })
        })?;
        Content::new().check(memory).map(|()| gigabytes(memory.len()) / seconds)
    }
}

/// The fastest plain readers of these ways, by one trial of each.
fn finalists(ways: &[Way], mut trial: impl FnMut(&Reader) -> Result<f64>) -> Result<Vec<Reader>> {
    let mut tried = Vec::new();
    for &way in ways {
        for tuning in Tuning::grid(&[16, 32, 64, 128, 256], &[128 << 10, 1 << 20, 4 << 20]) {
            if way != Way::DirectAndCopy || tuning.threads * tuning.block <= SCRATCH {
                let reader = Reader { way, tuning, rates: Vec::new() };
                tried.push((trial(&reader)?, reader));
            }
        }
    }
    tried.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    Ok(tried.into_iter().take(FINALISTS).map(|(_, reader)| reader).collect())
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let setup = (folder.path(), options.storage);
    let mut server = Child::start(&mut own_command("fuse-server")?, &setup)?;
    let path = folder.path().join(FILE_NAME);
    let compared = server.receive(TIMEOUT).and_then(|()| compare(&path, options));
    // A server that was killed would leave its mount behind.
    compared.and(server.finish())
}

fn compare(path: &Path, options: &Options) -> Result<()> {
    let size = options.storage.size();
    let content = Content::new();
    let host = Device::host()?;
    let on_device = host.alloc::<u8>(size)?;
    let mut in_host = host.alloc_host::<u8>(size)?;

    let trial_memory = &mut in_host.as_mut_slice()?[..size.min(TRIAL)];
    let mut trial = |reader: &Reader| reader.read(&host, path, trial_memory);
    let mut readers = finalists(&[Way::Direct, Way::Buffered], &mut trial)?;
    readers.extend(finalists(&[Way::DirectAndCopy], &mut trial)?);

    let mut to_device = Vec::new();
    let mut to_host = Vec::new();
    for _ in 0..options.rounds {
        for reader in &mut readers {
            reader.rates.push(reader.read(&host, path, in_host.as_mut_slice()?)?);
        }
        on_device.fill(0)?;
        to_device.push(time(|| RegisteredFile::open(path)?.read_exact_at(&on_device, 0))?);
        on_device.download(in_host.as_mut_slice()?)?;
        content.check(in_host.as_slice()?)?;

        in_host.as_mut_slice()?.fill(0);
        to_host.push(time(|| RegisteredFile::open(path)?.read_exact_at(&mut in_host, 0))?);
        content.check(in_host.as_slice()?)?;
    }

    for (id, workload, seconds) in [
        ("fuse_host", "Cold file into host memory", to_host),
        ("fuse_device", "Cold file into the host device", to_device),
    ] {
        let mut row = Row::rate(id, workload, gigabytes(size) / median(seconds));
        for Reader { way, tuning, rates } in &readers {
            row = row.against(&format!("plain, {tuning}, {way:?}"), median(rates.clone()), None);
        }
        print!("{row}");
    }
    Ok(())
}
