//! `pack` and `unpack`: copies in which each model's file changes its form. They use only the CPUs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hipfile::internals::{Rewrite, is_packed};
use hipfile::remote::is_url;
use hipfile::{Device, RegisteredFile};
use indicatif::ProgressBar;
use parking_lot::Mutex;

use super::plan::Plan;
use crate::url::{self, Found};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A model's file, or a folder with any models, checkpoints and other files. It may be a URL
    source: PathBuf,
    /// The new file, or the folder for all that SOURCE holds. It may be a URL
    target: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Packed,
    Plain,
}

/// Which files of a copy are rewritten, and as what.
#[derive(Clone, Copy)]
pub(super) struct Conversion {
    pub(super) form: Form,
    /// In a folder, only the files that are named as models' are.
    is_of_folder: bool,
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|its| its == ending)
}

impl Conversion {
    pub(super) fn applies_to(self, path: &Path, file: &RegisteredFile) -> Result<bool> {
        let is_model =
            !self.is_of_folder || has_ending(path, "safetensors") || has_ending(path, "hipack");
        // A lone file that is neither packed nor safetensors is read, so that it gets an error.
        Ok(is_model && (!self.is_of_folder || is_packed(file)? != (self.form == Form::Packed)))
    }

    /// Fills `target` from the file that was opened at `path`, and gives its new length.
    pub(super) fn write(
        self,
        (path, source): (&Path, &RegisteredFile),
        target: &RegisteredFile,
        progress: &ProgressBar,
    ) -> Result<u64> {
        // Each takes all the CPUs, and 0.5 GB of memory.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        let rewrite = Rewrite::of_file(&Device::host()?, path, source)?;
        let scale = source.len()? as f64 / rewrite.bytes().max(1) as f64;
        let advance = |bytes| progress.inc((bytes as f64 * scale) as u64);
        Ok(match self.form {
            Form::Packed => rewrite.write_packed(target, advance)?,
            Form::Plain => rewrite.write_plain(target, advance)?,
        })
    }

    /// Gives plain files the ending that other readers look for, unless another file has that name.
    pub(super) fn rename(self, plan: &mut Plan, target: &Path) {
        let taken: HashSet<_> = plan.files().map(|file| file.dst.clone()).collect();
        let is_renamed =
            |path: &Path| self.form == Form::Plain && path != target && has_ending(path, "hipack");
        for file in plan.data.iter_mut().filter(|file| is_renamed(&file.dst)) {
            let plain = file.dst.with_extension("safetensors");
            if !taken.contains(&plain) {
                file.dst = plain;
            }
        }
    }
}

pub(crate) fn run(Args { source, target }: &Args, form: Form) -> Result<()> {
    url::check_scheme(source)?;
    let is_of_folder = match is_url(source) {
        true => url::is_prefix(source) || matches!(url::find(source)?, Found::Prefix(_)),
        false => source.is_dir(),
    };
    // With the dot, a second run fills the same folder, and makes none inside it.
    let src = if is_of_folder { source.join(".") } else { source.clone() };
    let conversion = Some(Conversion { form, is_of_folder });
    let args = super::Args { src, dst: target.clone(), conversion, ..Default::default() };
    super::copy(|| Ok(Device::host()?), &args)
}
