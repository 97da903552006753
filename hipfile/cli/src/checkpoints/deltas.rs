//! `diff` and `patch`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hipfile::internals::{Layout, Rewrite, directory, is_named_packed};
use hipfile::remote::is_url;
use hipfile::safetensors::{Model, OpenOptions};
use hipfile::{Device, Draft};
use indicatif::HumanBytes;

use super::shown;
use crate::url;

#[derive(clap::Args)]
pub(crate) struct DiffArgs {
    /// A model's file, folder or index, plain or packed. Each of the three may be a URL
    old: PathBuf,
    /// Another
    new: PathBuf,
    /// The file to write, such as step.hipack
    delta: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct PatchArgs {
    /// A model's file, folder or index, plain or packed. Each path may be a URL
    old: PathBuf,
    /// Its delta, or several in order
    #[arg(required = true)]
    delta: Vec<PathBuf>,
    /// The file to write, which is packed if it ends in .hipack. A folder gets a model.safetensors
    new: PathBuf,
}

pub(crate) fn diff(DiffArgs { old, new, delta }: &DiffArgs) -> Result<()> {
    [old, new, delta].into_iter().try_for_each(|path| url::check_scheme(path))?;
    let (old, new) = (Model::open(old)?, Model::open(new)?);
    // A delta in place of its own base would leave neither model.
    let identity = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let mut files: Vec<_> = old.tensors().iter().chain(new.tensors()).map(|it| it.path()).collect();
    files.dedup();
    let is_input = files.into_iter().any(|file| identity(file) == identity(delta));
    ensure!(!is_input, "{:?} is a file of one of the two models", shown(delta));
    write(&Rewrite::of_delta(&Device::host()?, old, new)?, delta, true)
}

pub(crate) fn patch(PatchArgs { old, delta, new }: &PatchArgs) -> Result<()> {
    delta.iter().chain([old, new]).try_for_each(|path| url::check_scheme(path))?;
    let model = Model::open_with(old, &delta.iter().fold(OpenOptions::new(), OpenOptions::delta))?;
    let rewrite = Rewrite::of_model(&Device::host()?, model)?;
    let is_named_as_file = is_named_packed(new) || new.extension() == Some("safetensors".as_ref());
    let is_folder = url::is_prefix(new) || new.is_dir() || (old.is_dir() && !is_named_as_file);
    if !is_folder {
        return write(&rewrite, new, is_named_packed(new));
    }
    let folder = directory(new)?;
    let record = folder.names()?.into_iter().find(|name| Layout::of_record(name).is_some());
    ensure!(
        record.is_none(),
        "{:?} has a checkpoint, with {}",
        shown(new),
        record.unwrap_or_default()
    );
    if !is_url(new) {
        std::fs::create_dir_all(new)?;
    }
    write(&rewrite, &folder.path_of("model.safetensors")?, false)
}

fn write(rewrite: &Rewrite, path: &Path, is_packed: bool) -> Result<()> {
    let (draft, progress) = (Draft::new(path)?, crate::progress_bar(rewrite.bytes()));
    let advance = |bytes| progress.inc(bytes);
    let len = match is_packed {
        true => rewrite.write_packed(draft.file(), advance)?,
        false => rewrite.write_plain(draft.file(), advance)?,
    };
    draft.commit()?;
    drop(progress);
    let (len, plain) = (HumanBytes(len), HumanBytes(rewrite.bytes()));
    crate::print_text(&format!("{}: {len}, for tensors of {plain}\n", shown(path)))
}
