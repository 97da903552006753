//! The benchmark. Each workload is timed beside its limit in the same run, and its bytes are
//! checked. docs/performance.md has the method.

mod affinity;
mod calls;
mod child;
mod confined;
mod cpus;
mod data;
mod driver;
mod kv;
mod life;
mod limits;
mod model;
mod peers;
mod plans;
mod probe;
mod ranges;
mod report;
mod rows;
mod runs;
mod save;
mod server;
mod step;
mod units;
mod whole;

use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hipfile::{Device, DeviceBuffer, RegisteredFile};

use self::data::Data;
use self::peers::{Peers, Program};
use self::report::{Report, Row};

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
    /// The CPU counts of the `cpus` group [default: 1,2,4,8,16, as far as the machine has them]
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
    /// Time this process's first transfer from PATH, for the process that started it
    #[arg(long, hide = true)]
    first: Option<First>,
    /// Keep to these CPUs, and time transfers from PATH for the process that started this one
    #[arg(long, hide = true, value_delimiter = ',')]
    confined: Vec<usize>,
    /// Take one step in the life of a model, for the process that started this one
    #[arg(long, hide = true)]
    step: bool,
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
    /// A KV cache: many small files by path, and urgent reads beside other work
    Kv,
    /// A model's first load, its second, eight at once and a save, each in a new process
    Life,
}

#[derive(Clone, Copy, ValueEnum)]
enum First {
    Read,
    Model,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// What every workload needs.
struct Bench<'a> {
    gpu: Device,
    data: Data,
    file: RegisteredFile,
    /// As large as the first `size` bytes of the file.
    buffer: DeviceBuffer<u8>,
    folder: &'a Path,
    size: usize,
    rounds: usize,
    link: limits::Link,
    peers: Peers,
}

/// The seconds that `work` takes.
fn time<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    let start = Instant::now();
    let kept = work().map_err(Into::into)?;
    let seconds = start.elapsed().as_secs_f64();
    drop(kept);
    Ok(seconds)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// The median of each of `round`'s figures. Taking them turn about gives all the same weather.
fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let all = (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| median(all.iter().map(|figures| figures[index]).collect())))
}

fn gigabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e9
}

impl Bench<'_> {
    fn cached_rounds(&self) -> usize {
        CACHED_FACTOR * self.rounds
    }

    /// This program again, on the same device and input.
    fn command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("bench").arg(self.data.path());
        command.args(["--size", &self.size.to_string(), "--device", &self.gpu.index().to_string()]);
        Ok(command)
    }

    /// The seconds of a first transfer, in a new process that has only opened the device.
    fn first(&self, what: First) -> Result<f64> {
        let output = self.command()?.args(["--first", &name(what)]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    }

    /// Hands the rows of `group` to `publish` as they come.
    fn measure(
        &self,
        group: Group,
        cpu_counts: &[usize],
        mut publish: impl FnMut(Vec<Row>) -> Result<()>,
    ) -> Result<()> {
        crate::tell(format_args!("measuring {}", name(group)));
        if group != Group::Life {
            self.data.warm()?;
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
            Group::Cpus => cpu_counts.iter().try_for_each(|count| publish(self.on_cpus(*count)?)),
            Group::Cold => {
                publish(self.cold_reads()?)?;
                publish(self.cold_ranges()?)?;
                publish(self.cold_rows()?)
            }
            Group::Write => publish(self.writes()?),
            Group::Save => publish(self.saves()?),
            Group::Kv => publish(self.kv_cache()?),
            Group::Life => self.life(publish),
        }
    }
}

impl<'a> Bench<'a> {
    fn new(index: usize, args: &Args, size: usize, folder: &'a Path) -> Result<Self> {
        let input = match &args.input {
            Some(input) => std::path::absolute(input)?,
            None => folder.join("model.safetensors"),
        };
        let gpu = crate::open(index)?;
        let buffer = gpu.alloc(size).context("try a smaller --size")?;
        // The peers' imports take about as long as making the input, so the two overlap.
        let peers = Peers::start(args.peers.clone().map(|path| Program {
            path,
            arguments: vec![input.clone().into(), size.to_string().into(), folder.into()],
            limit: Duration::from_secs(args.peer_timeout.into()),
        }))?;
        let data = Data::reuse(&input, size)?;
        let file = RegisteredFile::open(data.path())?;
        let link = limits::Link::new(&gpu, size)?;
        peers.await_start();
        Ok(Self { gpu, data, file, buffer, folder, size, rounds: args.rounds.into(), link, peers })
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

/// Replaces the file whole, so that a run that is killed leaves its last results readable.
fn save(report: &Report, path: &Path) -> Result<()> {
    let write = || {
        ensure!(path.is_file() || !path.exists(), "it is not a regular file");
        let draft = hipfile::Draft::new(path)?;
        let mut file = std::fs::File::from(draft.file().as_fd().try_clone_to_owned()?);
        file.write_all(report.json()?.as_bytes())?;
        anyhow::Ok(draft.commit()?)
    };
    write().with_context(|| format!("cannot save the results in {path:?}"))
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    ensure!(args.size >= 8 << 20, "--size must be at least 8 MiB");
    let size = args.size >> 20 << 20;
    if !args.confined.is_empty() {
        return confined::serve(index, Data::describe(&args.path, size), size, &args.confined);
    }
    if args.step {
        return step::serve(index, &Data::describe(&args.path, size));
    }
    if let Some(what) = args.first {
        let (gpu, data) = (crate::open(index)?, Data::describe(&args.path, size));
        let seconds = match what {
            First::Read => whole::first_read(&gpu, &data, size),
            First::Model => model::load_and_check(&gpu, &data, true),
        };
        println!("{}", seconds?);
        return Ok(());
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
        args.save.iter().try_for_each(|path| save(&report, path))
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
