//! The commands that read checkpoints. They use only the CPUs, so they take no GPU from a job.

pub(crate) mod deltas;
pub(crate) mod export;
pub(crate) mod inspect;
pub(crate) mod verify;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hipfile::internals::{Catalog, Steps};
use hipfile::remote::redact;

/// A path or a URL for a report. It has no key or signature.
fn shown(path: &Path) -> String {
    redact(path).display().to_string()
}

/// Has `read` read the checkpoint at `path`. Of a run, that is the newest step that is not damaged.
fn read_newest<T>(
    path: &Path,
    mut read: impl FnMut(PathBuf, &Catalog) -> hipfile::Result<T>,
) -> Result<T> {
    crate::url::check_scheme(path)?;
    let Some(steps) = Steps::find(path) else {
        return Ok(read(path.into(), &Catalog::open(path)?)?);
    };
    let resumed = steps.resume(|step, catalog| read(steps.path_of(step)?, catalog))?;
    let resumed = resumed.with_context(|| format!("the run {:?} has no step yet", shown(path)))?;
    for (step, fault) in &resumed.passed_over {
        crate::tell(format_args!("passed over step {step}: {fault}"));
    }
    Ok(resumed.value)
}
