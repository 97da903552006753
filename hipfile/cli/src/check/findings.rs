//! What a device and a path can do together: the limits, the routes, and the round trips.

use std::fmt;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use hipfile::remote::redact;
use hipfile::{Assessment, Backend, Device, Direction, Explanation, RegisteredFile};
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::Why;
use super::trips::{self, Content, Mode, Subject, TRIP_BYTES, Trip};
use crate::DIRECT_BLOCK;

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
pub(super) struct Findings {
    device: String,
    free_device_bytes: usize,
    workers: usize,
    pinned_limit: usize,
    open_files_limit: Option<u64>,
    locked_memory_limit: Option<u64>,
    #[serde(skip)]
    path: String,
    #[serde(skip)]
    is_object: bool,
    file_system: Option<String>,
    /// Of offsets and of memory. Zero means no direct I/O, and `None` that the kernel does not say.
    direct_alignment: Option<(u32, u32)>,
    transfers: Vec<Route>,
    pub(super) round_trips: Vec<Trip>,
}

fn route(direction: Direction, explanation: Explanation) -> Route {
    let verdict = |view: &Assessment| Verdict {
        backend: view.backend.to_string(),
        score: view.score,
        bytes: view.bytes,
        refusals: view.reasons.iter().copied().map(Why::from).collect(),
    };
    Route {
        direction: direction.to_string(),
        backend: explanation.chosen().map(|backend| backend.to_string()),
        backends: explanation.assessments().iter().map(verdict).collect(),
        explanation,
    }
}

/// Opens the file at `path`, or makes a temporary one if that is a folder.
pub(super) fn local_subject(path: &Path) -> Result<Subject> {
    let is_temporary = path.is_dir();
    let plain = if is_temporary {
        tempfile::tempfile_in(path)
            .with_context(|| format!("cannot make a file in {path:?}; name a file there instead"))?
    } else {
        // This refuses a pipe, whose plain opening would wait.
        RegisteredFile::open(path)?;
        File::open(path)?
    };
    let file = RegisteredFile::duplicate(&plain)?;
    if is_temporary {
        file.set_len((Mode::ALL.len() * TRIP_BYTES) as u64)?;
    }
    let content = if is_temporary { Content::WrittenByTrips } else { Content::Users };
    Ok(Subject { plain: Some(plain), file, content })
}

/// Looks at the subject for `path`. A round trip that fails is a finding, and no error.
pub(super) fn examine(gpu: &Device, path: &Path, subject: &Subject) -> Result<Findings> {
    // A read that ended inside the file's last block would be blamed for that, so it goes on past it.
    let buffer = gpu.alloc::<u8>(subject.trip_len()?.next_multiple_of(DIRECT_BLOCK))?;
    let unverified = Mode::ALL.map(|mode| trips::make(gpu, subject, &buffer, mode));
    // By now the engine knows what the driver refuses, and verifying has not yet filled the cache.
    let mut transfers = Vec::new();
    for &direction in subject.directions() {
        transfers.push(route(direction, subject.file.explain(direction, &buffer, 0)?));
    }
    let round_trips = unverified.map(|trip| trip.verify(gpu, subject)).into();

    let alignment = subject
        .plain
        .as_ref()
        .and_then(|plain| statx(plain, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok())
        .filter(|found| found.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    let settings = gpu.settings();
    Ok(Findings {
        device: gpu.to_string(),
        free_device_bytes: gpu.free_bytes()?,
        workers: settings.workers,
        pinned_limit: settings.pinned_limit,
        open_files_limit: getrlimit(Resource::Nofile).current,
        locked_memory_limit: getrlimit(Resource::Memlock).current,
        path: redact(path).display().to_string(),
        is_object: subject.plain.is_none(),
        file_system: subject.file.mount().map(|mount| mount.file_system),
        direct_alignment: alignment
            .map(|found| (found.stx_dio_offset_align, found.stx_dio_mem_align)),
        transfers,
        round_trips,
    })
}

impl Findings {
    /// Which way the round trips have gone.
    pub(super) fn verdict(&self) -> String {
        let backends = || self.round_trips.iter().flat_map(Trip::backends);
        let is_direct = |backend: &str| backend == Backend::Direct.to_string();
        let way = match (backends().any(is_direct), backends().all(is_direct)) {
            (false, _) => "transfers go through host memory",
            (true, true) => "transfers go directly",
            (true, false) => "some bytes go directly, and the rest through host memory,",
        };
        format!("{way} between {} and {}", self.path, self.device)
    }

    pub(super) fn describe_routes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Route { direction, backend, explanation, .. } in &self.transfers {
            writeln!(f, "\na {direction} would go: {}", backend.as_deref().unwrap_or("nowhere"))?;
            explanation.to_string().lines().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        Ok(())
    }

    fn describe_storage(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_object {
            return writeln!(f, "storage      a server at {}", self.path);
        }
        let file_system = self.file_system.as_deref().unwrap_or("unknown");
        writeln!(f, "file system  {file_system} at {}", self.path)?;
        match self.direct_alignment {
            Some((0, _)) => writeln!(f, "direct I/O   not supported"),
            Some((offset, memory)) => {
                writeln!(f, "direct I/O   offsets aligned to {offset}, memory to {memory}")
            }
            None => writeln!(f, "direct I/O   alignment not stated; a page is assumed"),
        }
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit =
            |limit: Option<u64>| limit.map_or("unlimited".into(), |limit| limit.to_string());
        writeln!(f, "using        {}, {} MiB free", self.device, self.free_device_bytes >> 20)?;
        writeln!(
            f,
            "engine       at most {} workers and {} MiB pinned",
            self.workers,
            self.pinned_limit >> 20
        )?;
        writeln!(
            f,
            "limits       open files {}, locked bytes {}",
            limit(self.open_files_limit),
            limit(self.locked_memory_limit)
        )?;
        self.describe_storage(f)?;
        self.round_trips.iter().try_for_each(|trip| trip.fmt(f))
    }
}
