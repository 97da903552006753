//! Makes a plain model out of a checkpoint.

use std::path::PathBuf;

use anyhow::Result;
use hipfile::Device;
use hipfile::internals::Export;
use indicatif::HumanBytes;

use super::shown;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A distributed checkpoint, a model, or a run for its newest step that is not damaged. It may be
    /// a URL
    source: PathBuf,
    /// The local folder in which to write, or replace, model.safetensors
    folder: PathBuf,
    /// The key of the saved state that holds the model, such as app.ema. '' exports every tensor
    /// [default: model, if the state is nested]
    #[arg(long)]
    key: Option<String>,
}

pub(crate) fn run(Args { source, folder, key }: &Args) -> Result<()> {
    crate::url::check_local(folder)?;
    let device = Device::host()?;
    let summary = super::read_newest(source, |path, catalog| {
        let export = Export::new(catalog, key.as_deref())?;
        let (tensors, bytes) = (export.tensors(), export.bytes());
        let progress = crate::progress_bar(bytes);
        let file = export.write(folder, &device, |bytes| progress.inc(bytes))?;
        let (file, bytes, path) = (file.display(), HumanBytes(bytes), shown(&path));
        Ok(format!("{file}: {tensors} tensors with {bytes}, from {path}\n"))
    })?;
    crate::print_text(&summary)
}
