//! The results of one run of the benchmark.

use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipfile::{Device, Runtime};
use serde::Serialize;

use crate::harness::{Row, cpu_count};

#[derive(Default, Serialize)]
pub(super) struct Report {
    runtime: String,
    device: String,
    cpus: usize,
    size: usize,
    rows: Vec<Row>,
    /// What went wrong with peers, whose figures are missing for that reason.
    pub(super) peer_failures: Vec<String>,
    /// The targets are for a GPU, and mean nothing on the host device.
    #[serde(skip)]
    has_targets: bool,
}

impl Report {
    pub(super) fn new(gpu: &Device, size: usize) -> Self {
        let (runtime, device) = (gpu.runtime().to_string(), gpu.name().into());
        let has_targets = gpu.runtime() != Runtime::Host;
        Self { runtime, device, cpus: cpu_count(), size, has_targets, ..Self::default() }
    }

    /// Adds `rows`, and gives their lines of the table.
    pub(super) fn add(&mut self, mut rows: Vec<Row>) -> String {
        if !self.has_targets {
            rows.iter_mut().for_each(Row::drop_targets);
        }
        let lines = rows.iter().map(Row::to_string).collect();
        self.rows.extend(rows);
        lines
    }

    /// The table's first line.
    pub(super) fn heading(&self) -> String {
        let Self { device, runtime, cpus, size, .. } = self;
        format!("{device} on the {runtime} runtime, {cpus} CPUs, {} MiB; medians\n", size >> 20)
    }

    pub(super) fn json(&self) -> serde_json::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// Replaces the file whole, so that a run that is killed leaves its last results readable.
    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let write = || {
            ensure!(path.is_file() || !path.exists(), "it is not a regular file");
            let draft = hipfile::Draft::new(path)?;
            let mut file = std::fs::File::from(draft.file().as_fd().try_clone_to_owned()?);
            file.write_all(self.json()?.as_bytes())?;
            anyhow::Ok(draft.commit()?)
        };
        write().with_context(|| format!("cannot save the results in {path:?}"))
    }
}
