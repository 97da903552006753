//! The benchmark. Each workload is timed beside its limit in the same run, and its bytes are
//! checked. docs/performance.md has the method.

mod calls;
mod data;
mod driver;
mod kv;
mod limits;
mod model;
mod peers;
mod ranges;
mod report;
mod server;
mod whole;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hipfile::{Device, DeviceBuffer, RegisteredFile};

use self::data::Data;
use self::report::Report;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder on the disk to measure. Only temporary files are made there
    path: PathBuf,
    /// How much to move. The disk needs twice this free, and the device once
    #[arg(long, default_value = "4GiB", value_parser = crate::size)]
    size: usize,
    /// Runs of each workload that waits for the disk. Cached ones get three times as many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Run only these groups
    #[arg(long, value_delimiter = ',', value_name = "GROUPS")]
    only: Vec<Group>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// A program that measures other libraries on the same file, from `cargo xtask bench`
    #[arg(long, value_name = "PROGRAM")]
    peers: Option<PathBuf>,
    /// Time this process's first transfer from PATH, for the process that started it
    #[arg(long, hide = true)]
    first: Option<First>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    /// One large cached read, and one small
    Cached,
    /// The cost of a copy, a launch and a plan
    Calls,
    /// Batches of cached ranges
    Ranges,
    /// Loading a cached model
    Model,
    /// Cold reads
    Cold,
    /// Writes
    Write,
    /// A KV cache: many small files by path, and urgent reads beside other work
    Kv,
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
        3 * self.rounds
    }

    /// The seconds of a first transfer, in a new process that has only opened the device.
    fn first(&self, what: First) -> Result<f64> {
        let output = Command::new(std::env::current_exe()?)
            .args([
                "bench",
                "--first",
                &name(what),
                "--size",
                &self.size.to_string(),
                "--device",
                &self.gpu.index().to_string(),
            ])
            .arg(self.data.path())
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    }
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    ensure!(args.size >= 8 << 20, "--size must be at least 8 MiB");
    let size = args.size >> 20 << 20;
    if let Some(what) = args.first {
        let (gpu, data) = (crate::open(index)?, Data::describe(&args.path, size));
        let seconds = match what {
            First::Read => whole::first_read(&gpu, &data, size),
            First::Model => model::load_and_check(&gpu, &data, true),
        };
        println!("{}", seconds?);
        return Ok(());
    }

    let path = &args.path;
    ensure!(!path.is_file(), "{path:?} is a file, which is never written over; give a folder");
    let folder = tempfile::Builder::new()
        .prefix("hipfile-bench-")
        .tempdir_in(path)
        .with_context(|| format!("cannot use {path:?}"))?;
    let free = rustix::fs::statvfs(folder.path())
        .map(|space| space.f_bavail.saturating_mul(space.f_frsize))?;
    ensure!(free / 21 * 10 > size as u64, "{path:?} has {free} bytes free, and needs twice --size");
    let gpu = crate::open(index)?;
    let buffer = gpu.alloc(size).context("try a smaller --size")?;
    let data = Data::create(&folder.path().join("model.safetensors"), size)?;
    let (file, link) = (RegisteredFile::open(data.path())?, limits::Link::new(&gpu, size)?);
    let bench = Bench {
        gpu,
        data,
        file,
        buffer,
        folder: folder.path(),
        size,
        rounds: args.rounds.into(),
        link,
    };

    let mut report = Report::new(&bench.gpu, size);
    let groups = Group::value_variants()
        .iter()
        .copied()
        .filter(|group| args.only.is_empty() || args.only.contains(group));
    let measure = |group| {
        crate::tell(format_args!("measuring {}", name(group)));
        bench.data.warm()?;
        let rows = match group {
            Group::Cached => bench.cached()?,
            Group::Calls => bench.calls()?,
            Group::Ranges => bench.cached_ranges()?,
            Group::Model => bench.cached_model()?,
            Group::Cold => bench.cold_reads()?.into_iter().chain(bench.cold_ranges()?).collect(),
            Group::Write => bench.writes()?,
            Group::Kv => bench.kv_cache()?,
        };
        report.rows.extend(rows);
        if let Some(program) = &args.peers {
            report.add_peers(peers::measure(program, &name(group), bench.data.path(), size)?);
        }
        anyhow::Ok(())
    };
    // What was measured before a failure is still worth having.
    let measured = { groups }.try_for_each(measure);
    report.rows.extend(bench.resources());
    crate::print(&report, args.json)?;
    measured
}
