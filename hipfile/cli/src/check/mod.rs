//! Says what this machine and a path can do, and tries it. There is a report even if that fails.

mod findings;
mod objects;
mod runtimes;
mod steps;
mod trips;

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use hipfile::remote::{is_url, redact};
use hipfile::{Device, Reason};
use serde::Serialize;

use self::findings::Findings;
use self::steps::Steps;
use self::trips::Trip;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file or an object, which is only read, or a folder or a prefix, which gets a temporary one
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Also print each backend's score, and why it would refuse a transfer
    #[arg(long)]
    verbose: bool,
}

#[derive(Clone, Serialize)]
struct Why {
    reason: String,
    remedy: &'static str,
}

impl From<Reason> for Why {
    fn from(reason: Reason) -> Self {
        Self { reason: reason.to_string(), remedy: reason.remedy() }
    }
}

impl Why {
    fn asks_for_action(&self) -> bool {
        !self.remedy.starts_with("nothing")
    }
}

#[derive(Serialize)]
struct Report {
    runtimes: Vec<runtimes::Found>,
    path: String,
    /// What was asked of a server. A local path has none.
    #[serde(skip_serializing_if = "Steps::is_empty")]
    steps: Steps,
    /// There are none if the device or the path cannot be opened.
    #[serde(flatten)]
    findings: Option<Findings>,
    /// The bytes of each round trip, or zero if any has failed.
    verified_bytes: usize,
    /// The first failure.
    error: Option<String>,
    #[serde(skip)]
    is_verbose: bool,
}

impl Report {
    fn verdict(&self) -> String {
        match (&self.error, &self.findings) {
            (None, Some(findings)) => format!("OK: {}", findings.verdict()),
            (error, _) => format!("FAILED: {}", error.as_deref().unwrap_or("nothing was found")),
        }
    }

    /// What the user can do something about, with each remedy once.
    fn obstacles(&self) -> Vec<Why> {
        let of_runtimes = self.runtimes.iter().flat_map(|found| &found.obstacles);
        let trips = self.findings.iter().flat_map(|findings| &findings.round_trips);
        let others = of_runtimes.chain(trips.flat_map(Trip::fallbacks)).cloned();
        let mut obstacles: Vec<_> = self.steps.obstacles().chain(others).collect();
        let mut given = HashSet::new();
        obstacles.retain(|why| why.asks_for_action() && given.insert(why.remedy));
        obstacles
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.verdict())?;
        for Why { reason, remedy } in self.obstacles() {
            writeln!(f, "- {reason}\n  remedy: {remedy}")?;
        }
        writeln!(f)?;
        self.runtimes.iter().try_for_each(|found| found.fmt(f))?;
        self.steps.fmt(f)?;
        let Some(findings) = &self.findings else { return Ok(()) };
        writeln!(f, "{findings}round trip   {} bytes verified", self.verified_bytes)?;
        if self.is_verbose { findings.describe_routes(f) } else { Ok(()) }
    }
}

fn examine(gpu: &Device, path: &Path, steps: &mut Steps) -> Result<Findings> {
    if is_url(path) {
        objects::examine(gpu, path, steps)
    } else {
        findings::examine(gpu, path, &findings::local_subject(path)?)
    }
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    crate::url::check_scheme(&args.path)?;
    let mut report = Report {
        runtimes: runtimes::survey(),
        path: redact(&args.path).display().to_string(),
        steps: Steps::default(),
        findings: None,
        verified_bytes: 0,
        error: None,
        is_verbose: args.verbose,
    };
    // The round trips are read off the counters, whatever `HIPFILE_STATS_LEVEL` says.
    let counting = Device::builder().index(index).stats(true);
    match crate::open_with(counting).and_then(|gpu| examine(&gpu, &args.path, &mut report.steps)) {
        Ok(findings) => {
            let trips = &findings.round_trips;
            report.verified_bytes = trips.iter().map(|trip| trip.verified_bytes).min().unwrap_or(0);
            report.error = trips.iter().find_map(|trip| trip.error.clone());
            report.findings = Some(findings);
        }
        Err(error) => report.error = Some(crate::describe(&error)),
    }
    report.error = report.steps.first_error().or(report.error);
    crate::print(&report, args.json)?;
    report.error.map_or(Ok(()), |error| Err(anyhow!(error)))
}
