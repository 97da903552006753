//! The benchmark. Each workload is timed beside its limit in the same run, and its bytes are
//! checked. docs/performance.md has the method.

mod calls;
mod checks;
mod confined;
mod cpus;
mod driver;
mod kv;
mod life;
mod limits;
mod model;
mod packed;
mod peers;
mod plans;
mod probe;
mod ranges;
mod report;
mod rows;
mod save;
mod server;
mod subprocess;
mod whole;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hipfile::{Device, DeviceBuffer, RegisteredFile};

use self::peers::{Peers, Race};
use self::report::Report;
use crate::harness::{Input, Row, child, medians};

/// How many times as often a cached workload runs as one that waits for the disk.
const CACHED_FACTOR: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder on the disk to measure. Only temporary files are made there
    path: PathBuf,
    /// How much to move. The disk needs twice this free, and so does the device
    #[arg(long, default_value = "4GiB", value_parser = crate::size)]
    size: usize,
    /// Runs of each workload that waits for the disk or has few CPUs. Others get three times as many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Run only these groups
    #[arg(long, value_delimiter = ',', value_name = "GROUPS")]
    only: Vec<Group>,
    /// The CPU counts of the `cpus` and `packed` groups [default: 1,2,4,8,16, as far as the machine has them]
    #[arg(long, value_delimiter = ',', value_name = "COUNTS")]
    cpus: Vec<usize>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Keep the results so far in this file, as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Keep the input in this file on the disk to measure, and use it again if it is there
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// A program that measures other libraries on the same file, from `cargo xtask bench`
    #[arg(long, value_name = "PROGRAM")]
    peers: Option<PathBuf>,
    /// Give up on a peer when one of its runs takes this long
    #[arg(long, default_value_t = 20, value_name = "SECONDS")]
    peer_timeout: u16,
    /// Do the job on standard input with the file PATH, for the process that started this one
    #[arg(long, hide = true)]
    child: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    /// One large cached read, and one small
    Cached,
    /// The cost of a copy, a launch and a plan
    Calls,
    /// Batches of cached ranges, and rows by index
    Ranges,
    /// Loading a cached model
    Model,
    /// Loading slices of a cached model into existing buffers
    Plans,
    /// Rate and CPU cost by CPU count, with lending on and off
    Cpus,
    /// Cold reads
    Cold,
    /// Writes
    Write,
    /// Asynchronous checkpoints: the stall, and the time until they are durable
    Save,
    /// Loads with their checksums checked, beside the same unchecked
    Checks,
    /// Packed loads and saves, beside plain ones
    Packed,
    /// Making a delta, and applying it in place. The device needs four times --size
    Deltas,
    /// A KV cache: many small files by path, and urgent reads beside other work
    Kv,
    /// A model's first load, its second, eight at once and a save, each in a new process
    Life,
}

/// What every workload needs.
struct Bench<'a> {
    gpu: Device,
    input: Input,
    file: RegisteredFile,
    /// As large as the first `size` bytes of the file.
    buffer: DeviceBuffer<u8>,
    folder: &'a Path,
    size: usize,
    rounds: usize,
    link: limits::Link,
    peers: Peers,
}

/// Waits until nothing is lent. Releasing slows other copies, and lent pages cannot be evicted.
fn await_release(gpu: &Device) -> Result<()> {
    const LIMIT: Duration = Duration::from_secs(10);
    let start = Instant::now();
    while gpu.lent_bytes() > 0 {
        ensure!(start.elapsed() < LIMIT, "{} bytes are lent after {LIMIT:?}", gpu.lent_bytes());
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

impl<'a> Bench<'a> {
    fn new(index: usize, args: &Args, size: usize, folder: &'a Path) -> Result<Self> {
        let path = match &args.input {
            Some(path) => std::path::absolute(path)?,
            None => folder.join("model.safetensors"),
        };
        let gpu = crate::open(index)?;
        let buffer = gpu.alloc(size).context("try a smaller --size")?;
        let mut command = args.peers.as_ref().map(Command::new);
        if let Some(command) = &mut command {
            command.arg(&path).arg(size.to_string()).arg(folder);
        }
        let timeout = Duration::from_secs(args.peer_timeout.into());
        // The peers' imports take about as long as making the input, so the two overlap.
        let (peers, input) = Peers::start(command, timeout, || Input::reuse(&path, size))?;
        let file = RegisteredFile::open(&path)?;
        let link = limits::Link::new(&gpu, size)?;
        Ok(Self { gpu, input, file, buffer, folder, size, rounds: args.rounds.into(), link, peers })
    }

    fn cached_rounds(&self) -> usize {
        CACHED_FACTOR * self.rounds
    }

    /// The medians of a cached workload. Its peers run only as often as they do for the disk.
    fn cached_medians<const N: usize>(
        &self,
        race: &mut Race,
        mut round: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<[f64; N]> {
        let mut turns = (0..CACHED_FACTOR).cycle();
        medians(self.cached_rounds(), || {
            if turns.next() == Some(0) {
                race.round();
            }
            round()
        })
    }

    /// Runs `write` on a new file's path, and removes the file.
    fn to_new_file<T>(&self, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let path = self.folder.join("output");
        let result = write(&path);
        if path.exists() {
            fs::remove_file(path)?;
        }
        // Freeing the blocks is work for the disk, which must not fall in the next run.
        File::open(self.folder)?.sync_all()?;
        result
    }

    /// Hands the rows of `group` to `publish` as they come.
    fn measure(
        &self,
        group: Group,
        cpu_counts: &[usize],
        mut publish: impl FnMut(Vec<Row>) -> Result<()>,
    ) -> Result<()> {
        let name = group.to_possible_value().context("the group has no name")?;
        crate::tell(format_args!("measuring {}", name.get_name()));
        if !matches!(group, Group::Life | Group::Checks | Group::Deltas) {
            self.input.warm()?;
        }
        match group {
            Group::Cached => publish(self.cached()?),
            Group::Calls => publish(self.calls()?),
            Group::Ranges => {
                publish(self.cached_ranges()?)?;
                publish(self.cached_rows()?)
            }
            Group::Model => publish(self.cached_model()?),
            Group::Plans => publish(self.plans()?),
            Group::Cpus => cpu_counts.iter().try_for_each(|count| publish(self.by_cpus(*count)?)),
            Group::Cold => {
                publish(self.cold_reads()?)?;
                publish(self.cold_ranges()?)?;
                publish(self.cold_rows()?)
            }
            Group::Write => publish(self.writes()?),
            Group::Save => publish(self.saves()?),
            Group::Checks => self.checks(publish),
            Group::Packed => self.packed(cpu_counts, publish),
            Group::Deltas => publish(self.deltas()?),
            Group::Kv => publish(self.kv_cache()?),
            Group::Life => self.life(publish),
        }
    }
}

/// Makes a folder in `path` for the temporary files, if there is room for them.
fn make_folder(path: &Path, size: usize) -> Result<tempfile::TempDir> {
    ensure!(!path.is_file(), "{path:?} is a file, which is never written over; give a folder");
    let folder = tempfile::Builder::new()
        .prefix("hipfile-bench-")
        .tempdir_in(path)
        .with_context(|| format!("cannot use {path:?}"))?;
    let free = rustix::fs::statvfs(folder.path())
        .map(|space| space.f_bavail.saturating_mul(space.f_frsize))?;
    ensure!(free / 21 * 10 > size as u64, "{path:?} has {free} bytes free, and needs twice --size");
    Ok(folder)
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    let paths = [Some(&args.path), args.save.as_ref(), args.input.as_ref()];
    paths.into_iter().flatten().try_for_each(|path| crate::url::check_local(path))?;
    ensure!(args.size >= 8 << 20, "--size must be at least 8 MiB");
    let size = args.size >> 20 << 20;
    if args.child {
        return child::run(|job| subprocess::main(index, &Input::new(&args.path, size), size, job));
    }

    let cpu_counts = cpus::counts(&args.cpus)?;
    let folder = make_folder(&args.path, size)?;
    let bench = Bench::new(index, args, size, folder.path())?;
    let mut report = Report::new(&bench.gpu, size);
    let show = |lines: &str| if args.json { Ok(()) } else { crate::print_text(lines) };
    show(&report.heading())?;
    let mut publish = |rows| {
        show(&report.add(rows))?;
        report.peer_failures = bench.peers.failures();
        args.save.iter().try_for_each(|path| report.save(path))
    };
    // A file that cannot be saved is better found before the measuring.
    publish(Vec::new())?;

    let measured = Group::value_variants()
        .iter()
        .filter(|group| args.only.is_empty() || args.only.contains(group))
        .try_for_each(|group| bench.measure(*group, &cpu_counts, &mut publish));
    // What was measured before a failure is still worth having.
    publish(bench.resources().into())?;
    for failure in &report.peer_failures {
        show(&format!("{failure}\n"))?;
    }
    if args.json {
        crate::print_text(&report.json()?)?;
    }
    measured
}
