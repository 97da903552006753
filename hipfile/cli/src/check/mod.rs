//! Says what this machine and a path can do, and tries it. There is a report even if that fails.

mod findings;
mod runtimes;
mod trips;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use hipfile::{Device, Reason};
use serde::Serialize;

use self::findings::Findings;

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
struct Why {
    reason: String,
    remedy: &'static str,
}

impl From<Reason> for Why {
    fn from(reason: Reason) -> Self {
        Self { reason: reason.to_string(), remedy: reason.remedy() }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (remedy: {})", self.reason, self.remedy)
    }
}

#[derive(Serialize)]
struct Report {
    runtimes: Vec<runtimes::Found>,
    path: String,
    /// There are none if the device or the path cannot be opened.
    #[serde(flatten)]
    findings: Option<Findings>,
    /// The bytes of each round trip, or zero if any has failed.
    verified_bytes: usize,
    /// The first failure.
    error: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.runtimes.iter().try_for_each(|found| found.fmt(f))?;
        let Some(findings) = &self.findings else { return Ok(()) };
        writeln!(f, "{findings}\nround trip   {} bytes verified", self.verified_bytes)
    }
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    let mut report = Report {
        runtimes: runtimes::survey(),
        path: args.path.display().to_string(),
        findings: None,
        verified_bytes: 0,
        error: None,
    };
    // The round trips are read off the counters, whatever `HIPFILE_STATS_LEVEL` says.
    let counting = Device::builder().index(index).stats(true);
    match crate::open_with(counting).and_then(|gpu| findings::examine(&gpu, &args.path)) {
        Ok(findings) => {
            let trips = &findings.round_trips;
            report.verified_bytes = trips.iter().map(|trip| trip.verified_bytes).min().unwrap_or(0);
            report.error = trips.iter().find_map(|trip| trip.error.clone());
            report.findings = Some(findings);
        }
        Err(error) => report.error = Some(crate::describe(&error)),
    }
    crate::print(&report, args.json)?;
    report.error.map_or(Ok(()), |error| Err(anyhow!(error)))
}
