//! Checks a URL. An object is only read, and a prefix gets a temporary one.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use hipfile::{Device, Draft, RegisteredFile, remote};

use super::findings::{self, Findings};
use super::steps::{Action, Steps};
use super::trips::{self, Content, Mode, Subject, TRIP_BYTES};
use crate::url::{self, Found};

pub(super) fn examine(gpu: &Device, url: &Path, steps: &mut Steps) -> Result<Findings> {
    if url::is_prefix(url) {
        return examine_prefix(gpu, url, steps);
    }
    let opened = match url::find(url) {
        Ok(Found::Prefix(_)) => return examine_prefix(gpu, url, steps),
        Ok(Found::Object(file)) => Ok(file),
        Err(error) => Err(error),
    };
    let file = steps.note(Action::Open, opened)?;
    findings::examine(gpu, url, &Subject { plain: None, file, content: Content::Users })
}

fn examine_prefix(gpu: &Device, prefix: &Path, steps: &mut Steps) -> Result<Findings> {
    let temporary = remote::join(prefix, &format!(".hipfile-{:032x}.tmp", fastrand::u128(..)))?;
    // Nothing lies under that name, so this is quick however much the prefix holds.
    match steps.note(Action::List, remote::list(&temporary)) {
        // Keys that may not list may still write. Any other failure would only be repeated.
        Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error.into()),
        _ => {}
    }
    let draft = match write_pattern(gpu, &temporary) {
        Ok(draft) => draft,
        Err(error) => steps.note(Action::Upload, Err(error))?,
    };
    let findings = match steps.note(Action::Upload, draft.commit()) {
        Ok(()) => read_back(gpu, prefix, &temporary, steps),
        // A refusal leaves no object, whether a write or the commit is the first to hear of it.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error.into()),
        Err(error) => Err(error.into()),
    };
    // A commit that has failed otherwise may have made the object. The step reports a failure here.
    let _ = steps.note(Action::Remove, remote::remove(&temporary));
    findings
}

/// Writes each trip's part in that trip's mode. Together they need a multipart upload.
fn write_pattern(gpu: &Device, url: &Path) -> hipfile::Result<Draft> {
    let buffer = gpu.alloc_from(&trips::pattern(TRIP_BYTES))?;
    let stream = gpu.stream()?;
    let draft = Draft::new(url)?;
    draft.file().write_all_at(&buffer, Mode::Blocking.offset())?;
    draft.file().write_at_async(&buffer, Mode::Ordered.offset(), &stream)?;
    stream.synchronize()?;
    Ok(draft)
}

fn read_back(gpu: &Device, prefix: &Path, temporary: &Path, steps: &mut Steps) -> Result<Findings> {
    let file = steps.note(Action::Open, RegisteredFile::open(temporary))?;
    findings::examine(gpu, prefix, &Subject { plain: None, file, content: Content::Uploaded })
}
