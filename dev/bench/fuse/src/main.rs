//! Times a cold read through a FUSE mount that delays each read, beside the best plain reader.
//!
//! It uses the host runtime. The server is a second process on the same CPUs, which `taskset` can
//! choose. Each run opens the file again, and the kernel then drops what it had cached of it.

mod content;
mod plain;
mod server;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use hipfile::{Device, RegisteredFile};

use self::content::{Content, LARGEST_READ};
use self::plain::{Reader, SCRATCH, Way};

/// How many of the plain readers go on from one run each to the rounds.
const FINALISTS: usize = 3;

/// That one run reads no more than this.
const TRIAL: usize = 1 << 30;

#[derive(Clone, Copy, clap::Args)]
struct Storage {
    /// The size of the file, in MiB. Twice as much memory is needed
    #[arg(long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    size_mib: u32,
    /// What the server adds to each read, in milliseconds
    #[arg(long, default_value_t = 5)]
    delay_ms: u64,
    /// The most that the kernel asks of the server in one read, in KiB
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(4..=LARGEST_READ as i64 >> 10))]
    largest_read_kib: u32,
}

impl Storage {
    fn size(self) -> usize {
        (self.size_mib as usize) << 20
    }
}

/// Times a cold read through a FUSE mount that delays each read, beside the best plain reader
#[derive(Parser)]
#[command(bin_name = "cargo xtask fuse")]
struct Args {
    #[command(flatten)]
    storage: Storage,
    /// How many runs each median is of
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Only serve the file in this folder, until standard input ends
    #[arg(long, value_name = "FOLDER")]
    serve: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(folder) = &args.serve {
        return server::run(folder, args.storage);
    }
    let folder = tempfile::tempdir()?;
    let mut server = Command::new(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .arg("--serve")
        .arg(folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = server.stdout.take().context("the server has no output")?;
    let is_mounted = BufReader::new(output).lines().next().is_some();
    let compared = is_mounted.then(|| compare(&folder.path().join(server::FILE_NAME), &args));
    // Waiting closes the server's input first.
    ensure!(server.wait()?.success(), "the server failed");
    compared.context("the server did not start")?
}

/// The rate of `read`, which reads `size` bytes, in GB/s.
fn rate(size: usize, read: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    read()?;
    Ok(size as f64 / 1e9 / start.elapsed().as_secs_f64())
}

fn median(rates: &[f64]) -> f64 {
    let mut sorted = rates.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// A plain reader, and its rate in each round.
struct Finalist {
    reader: Reader,
    rates: Vec<f64>,
}

/// The fastest plain readers of these ways, by one run of each.
fn finalists(ways: &[Way], mut read: impl FnMut(Reader) -> Result<f64>) -> Result<Vec<Finalist>> {
    let tried = Reader::all(ways).into_iter().map(|reader| Ok((read(reader)?, reader)));
    let mut tried = tried.collect::<Result<Vec<_>>>()?;
    tried.sort_by(|first, second| second.0.total_cmp(&first.0));
    let fastest = tried.into_iter().take(FINALISTS);
    Ok(fastest.map(|(_, reader)| Finalist { reader, rates: Vec::new() }).collect())
}

/// Prints the finalists' medians, and returns the best.
fn report(finalists: &[Finalist]) -> f64 {
    let mut best: f64 = 0.0;
    for Finalist { reader, rates } in finalists {
        println!("{:5.2} GB/s  plain: {reader}", median(rates));
        best = best.max(median(rates));
    }
    best
}

fn compare(path: &Path, args: &Args) -> Result<()> {
    let size = args.storage.size();
    let content = Content::new();
    let device = Device::host()?;
    let on_device = device.alloc::<u8>(size)?;
    let mut in_host = device.alloc_host::<u8>(size)?;
    let mut scratch = device.alloc_host::<u8>(SCRATCH)?;
    let scratch = scratch.as_mut_slice()?;
    scratch.fill(1);

    let mut read_plain = |reader: Reader, memory: &mut [u8]| {
        memory.fill(0);
        let rate = rate(memory.len(), || reader.read(path, memory, scratch))?;
        content.check(memory).map(|()| rate)
    };
    let trial_memory = &mut in_host.as_mut_slice()?[..size.min(TRIAL)];
    let mut trial = |reader| read_plain(reader, trial_memory);
    let mut in_place = finalists(&[Way::Direct, Way::Buffered], &mut trial)?;
    let mut copying = finalists(&[Way::DirectAndCopy], &mut trial)?;

    let mut to_device = Vec::new();
    let mut to_host = Vec::new();
    for _ in 0..args.rounds {
        for Finalist { reader, rates } in in_place.iter_mut().chain(&mut copying) {
            rates.push(read_plain(*reader, in_host.as_mut_slice()?)?);
        }
        on_device.fill(0)?;
        to_device
            .push(rate(size, || Ok(RegisteredFile::open(path)?.read_exact_at(&on_device, 0)?))?);
        on_device.download(in_host.as_mut_slice()?)?;
        content.check(in_host.as_slice()?)?;

        in_host.as_mut_slice()?.fill(0);
        to_host
            .push(rate(size, || Ok(RegisteredFile::open(path)?.read_exact_at(&mut in_host, 0)?))?);
        content.check(in_host.as_slice()?)?;
    }

    let best = report(&in_place);
    let best_copying = report(&copying);
    let to_host = median(&to_host);
    let to_device = median(&to_device);
    println!("{to_host:5.2} GB/s  hipfile to host memory: {:.2} of the best", to_host / best);
    println!(
        "{to_device:5.2} GB/s  hipfile to the host runtime's device: {:.2} of the best, {:.2} of the best that copies",
        to_device / best,
        to_device / best_copying,
    );
    Ok(())
}
