//! Says what this machine and a path can do, and tries it.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hipfile::internals::core::config::Config;
use hipfile::internals::core::engine::direct::mounts;
use hipfile::{Device, Direction, Error, Explanation, RegisteredFile, Runtime};
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

/// Large enough for every backend to want it.
const PROBE: usize = 8 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file, which is only read, or a folder, in which a temporary file is made
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Found {
    runtime: String,
    devices: usize,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Why {
    reason: String,
    remedy: &'static str,
}

#[derive(Serialize)]
struct Verdict {
    backend: String,
    score: Option<u8>,
    bytes: usize,
    refusals: Vec<Why>,
}

#[derive(Serialize)]
struct Route {
    direction: String,
    backend: Option<String>,
    backends: Vec<Verdict>,
    #[serde(skip)]
    explanation: Explanation,
}

#[derive(Serialize)]
struct Findings {
    runtimes: Vec<Found>,
    device: String,
    free_device_bytes: usize,
    workers: usize,
    pinned_limit: usize,
    open_files_limit: Option<u64>,
    locked_memory_limit: Option<u64>,
    path: String,
    file_system: Option<String>,
    /// Of offsets and of memory. Zero means no direct I/O, and `None` that the kernel does not say.
    direct_alignment: Option<(u32, u32)>,
    transfers: Vec<Route>,
    verified_bytes: usize,
}

/// Counts a runtime's devices by asking for one that cannot exist, which opens none.
fn count(runtime: Runtime) -> Found {
    let (devices, problem) = match Device::builder().runtime(runtime).index(usize::MAX).open() {
        Err(Error::NoSuchDevice { count, .. }) => (count, None),
        Err(Error::NoGpu { tried, .. }) => (0, tried.split_once(": ").map(|(_, why)| why.into())),
        other => (0, other.err().map(|error| error.to_string())),
    };
    Found { runtime: runtime.to_string(), devices, problem }
}

fn route(direction: Direction, explanation: Explanation) -> Route {
    let verdict = |view: &hipfile::Assessment| Verdict {
        backend: view.backend.to_string(),
        score: view.score,
        bytes: view.bytes,
        refusals: view
            .reasons
            .iter()
            .map(|reason| Why { reason: reason.to_string(), remedy: reason.remedy() })
            .collect(),
    };
    let (backend, backends) = (
        explanation.chosen().map(|backend| backend.to_string()),
        explanation.assessments().iter().map(verdict).collect(),
    );
    Route { direction: direction.to_string(), backend, backends, explanation }
}

/// Looks at `path`. The second result is that of the round trip, which can fail on its own.
fn examine(gpu: &Device, path: &Path) -> Result<(Findings, Result<()>)> {
    let is_folder = path.is_dir();
    let plain = match is_folder {
        true => tempfile::tempfile_in(path).with_context(|| {
            format!("cannot make a file in {path:?}; name a file there instead")
        })?,
        false => RegisteredFile::open(path).map(|_| File::open(path))??,
    };
    let file = RegisteredFile::duplicate(&plain)?;
    let mut expected: Vec<u8> = (0..PROBE).map(|index| (index % 251) as u8).collect();
    if is_folder {
        file.set_len(PROBE as u64)?;
    } else {
        expected.truncate(file.len()?.min(PROBE as u64) as usize);
    }
    let buffer = gpu.alloc_from(&expected)?;
    let directions =
        if is_folder { &[Direction::Read, Direction::Write][..] } else { &[Direction::Read] };
    let transfers = directions
        .iter()
        .map(|&direction| Ok(route(direction, file.explain(direction, &buffer, 0)?)))
        .collect::<Result<_>>()?;
    let alignment = statx(&plain, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .ok()
        .filter(|found| found.stx_mask & StatxFlags::DIOALIGN.bits() != 0);

    let round_trip = || {
        let (stream, mut on_disk) = (gpu.stream()?, vec![0; expected.len()]);
        if is_folder {
            file.write_at_async(&buffer, 0, &stream)?;
        }
        buffer.fill_async(0, &stream)?;
        file.read_exact_at_async(&buffer, 0, &stream)?;
        stream.synchronize()?;
        plain.read_exact_at(&mut on_disk, 0)?;
        ensure!(
            buffer.to_vec()? == on_disk && (!is_folder || on_disk == expected),
            "the round trip changed the bytes"
        );
        Ok(())
    };
    let verified = round_trip();
    let findings = Findings {
        runtimes: [Runtime::Hip, Runtime::Cuda, Runtime::Host].map(count).into(),
        device: gpu.to_string(),
        free_device_bytes: gpu.free_bytes()?,
        workers: hipfile::internals::engine(gpu).worker_count(),
        pinned_limit: Config::default().pinned_limit,
        open_files_limit: getrlimit(Resource::Nofile).current,
        locked_memory_limit: getrlimit(Resource::Memlock).current,
        path: path.display().to_string(),
        file_system: mounts::describe(plain.metadata()?.dev()).map(|(kind, _)| kind),
        direct_alignment: alignment
            .map(|found| (found.stx_dio_offset_align, found.stx_dio_mem_align)),
        transfers,
        verified_bytes: if verified.is_ok() { expected.len() } else { 0 },
    };
    Ok((findings, verified))
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Found { runtime, devices, problem } in &self.runtimes {
            writeln!(
                f,
                "{runtime:<12} {}",
                problem.clone().unwrap_or_else(|| format!("{devices} found"))
            )?;
        }
        let limit =
            |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
        writeln!(f, "using        {}, {} MiB free", self.device, self.free_device_bytes >> 20)?;
        writeln!(
            f,
            "engine       {} workers, at most {} MiB pinned",
            self.workers,
            self.pinned_limit >> 20
        )?;
        writeln!(
            f,
            "limits       open files {}, locked bytes {}",
            limit(self.open_files_limit),
            limit(self.locked_memory_limit)
        )?;
        writeln!(
            f,
            "file system  {} at {}",
            self.file_system.as_deref().unwrap_or("unknown"),
            self.path
        )?;
        match self.direct_alignment {
            Some((0, _)) => writeln!(f, "direct I/O   not supported"),
            Some((offset, memory)) => {
                writeln!(f, "direct I/O   offsets aligned to {offset}, memory to {memory}")
            }
            None => writeln!(f, "direct I/O   alignment not stated; a page is assumed"),
        }?;
        for Route { direction, backend, explanation, .. } in &self.transfers {
            writeln!(f, "\na {direction} would go: {}", backend.as_deref().unwrap_or("nowhere"))?;
            explanation.to_string().lines().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        writeln!(f, "\nround trip   {} bytes verified", self.verified_bytes)
    }
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    let (findings, verified) = examine(&crate::open(index)?, &args.path)?;
    crate::print(&findings, args.json)?;
    verified
}
