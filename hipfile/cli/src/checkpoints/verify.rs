//! Checks a checkpoint's structure, and each byte that has a checksum.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hipfile::internals::{Catalog, Found, Steps, Verdict, check_file, describe_delta, is_damage};
use hipfile::{Device, Error, RegisteredFile};
use indicatif::HumanBytes;
use serde::Serialize;

use super::shown;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file, a model's folder or index, a distributed checkpoint, a run or a delta. It may be a URL
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Verified,
    /// Some tensors have no checksums. Their structure is sound.
    Unchecked,
    Damaged,
}

#[derive(Serialize)]
struct Fault {
    message: String,
    /// These three are known for a block that does not match its checksum.
    file: Option<String>,
    tensor: Option<String>,
    block: Option<u64>,
}

impl From<&Error> for Fault {
    fn from(error: &Error) -> Self {
        let message = error.to_string();
        let Error::Checksum { path, tensor, block, .. } = error.root_cause() else {
            return Self { message, file: None, tensor: None, block: None };
        };
        let tensor = tensor.as_deref().map(String::from);
        Self { message, file: Some(shown(path)), tensor, block: Some(*block) }
    }
}

#[derive(Serialize)]
struct Checked {
    path: String,
    status: Status,
    tensors: usize,
    checked_bytes: u64,
    unchecked_tensors: usize,
    unchecked_bytes: u64,
    faults: Vec<Fault>,
}

impl Checked {
    fn new(path: &Path, tensors: usize, verdict: &Verdict) -> Self {
        let Verdict { checked_bytes, unchecked_tensors, unchecked_bytes, .. } = *verdict;
        let status = match (&verdict.damage[..], unchecked_tensors) {
            ([], 0) => Status::Verified,
            ([], _) => Status::Unchecked,
            _ => Status::Damaged,
        };
        let faults = verdict.damage.iter().map(Fault::from).collect();
        let path = shown(path);
        Self { path, status, tensors, checked_bytes, unchecked_tensors, unchecked_bytes, faults }
    }

    fn unreadable(path: &Path, fault: Error) -> Self {
        Self::new(path, 0, &Verdict { damage: vec![fault], ..Verdict::default() })
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, tensors, unchecked_tensors, .. } = self;
        let (checked, unchecked) =
            (HumanBytes(self.checked_bytes), HumanBytes(self.unchecked_bytes));
        match self.status {
            Status::Verified => {
                writeln!(f, "{path}: all tensors match their checksums ({tensors}, with {checked})")
            }
            Status::Unchecked if unchecked_tensors == tensors => writeln!(
                f,
                "{path}: the structure is sound; it has no checksums, so its {unchecked} were not checked"
            ),
            Status::Unchecked => writeln!(
                f,
                "{path}: {checked} match their checksums; {unchecked_tensors} of {tensors} tensors \
                 have none, so {unchecked} were not checked"
            ),
            Status::Damaged => {
                writeln!(f, "{path}: DAMAGED")?;
                self.faults.iter().try_for_each(|fault| writeln!(f, "  {}", fault.message))
            }
        }
    }
}

#[derive(Serialize)]
struct Report {
    /// The worst of them.
    status: Status,
    /// A run has one for each step.
    checkpoints: Vec<Checked>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.checkpoints.iter().try_for_each(|checked| checked.fmt(f))
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let path = &args.path;
    crate::url::check_scheme(path)?;
    let device = Device::host()?;
    let checkpoints = match Steps::find(path) {
        Some(steps) => check_run(&steps, &device)?,
        None => vec![check_one(path, &device)?],
    };
    let status = checkpoints.iter().map(|checked| checked.status).max();
    let status =
        status.ok_or_else(|| anyhow::anyhow!("the run {:?} has no step yet", shown(path)))?;
    crate::print(&Report { status, checkpoints }, args.json)?;
    ensure!(status != Status::Damaged, "{:?} is damaged", shown(path));
    Ok(())
}

fn check_one(path: &Path, device: &Device) -> Result<Checked> {
    let open = || {
        let catalog = Catalog::open(path)?;
        // One rank's file can be checked alone, though its chunks fill no tensor.
        if catalog.is_distributed {
            catalog.values()?;
        }
        Ok::<_, Error>(catalog)
    };
    match open() {
        Ok(catalog) => check_bytes(path, &catalog, device),
        Err(fault) if is_damage(&fault) => Ok(Checked::unreadable(path, fault)),
        Err(error) => match describe_delta(path) {
            Some((_, tensors)) => check_delta(path, tensors.len(), device),
            None => Err(error.into()),
        },
    }
}

/// With no base, only its stored bytes can be checked.
fn check_delta(path: &Path, tensors: usize, device: &Device) -> Result<Checked> {
    match check_file(path, device) {
        Ok(()) => {
            let checked_bytes = RegisteredFile::open(path)?.len()?;
            Ok(Checked::new(path, tensors, &Verdict { checked_bytes, ..Verdict::default() }))
        }
        Err(fault) if is_damage(&fault) => Ok(Checked::unreadable(path, fault)),
        Err(error) => Err(error.into()),
    }
}

fn check_run(steps: &Steps, device: &Device) -> Result<Vec<Checked>> {
    let mut checkpoints = Vec::new();
    for found in steps.each()? {
        let (step, found) = found?;
        let path = steps.path_of(step)?;
        match found {
            Found::Unfinished => {}
            Found::Damaged(fault) => checkpoints.push(Checked::unreadable(&path, fault)),
            Found::Whole(catalog) => checkpoints.push(check_bytes(&path, &catalog, device)?),
        }
    }
    Ok(checkpoints)
}

fn check_bytes(path: &Path, catalog: &Catalog, device: &Device) -> Result<Checked> {
    let checked = catalog.stored().filter(|tensor| tensor.info.has_checksums());
    let progress = crate::progress_bar(checked.map(|tensor| tensor.info.bytes() as u64).sum());
    let verdict = catalog.verify(device, |bytes| progress.inc(bytes))?;
    Ok(Checked::new(path, catalog.stored().count(), &verdict))
}
