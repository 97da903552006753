//! Copies a file or a folder through device memory.

mod copier;
mod plan;
mod verify;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::copier::Copier;
use self::plan::{Item, Plan};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file or folder to copy. Links are followed, and FOLDER/. stands for what is in FOLDER
    src: PathBuf,
    /// The file or folder to make, a file to replace, or a folder to put the copy in
    dst: PathBuf,
    /// The size of each of the three device buffers
    #[arg(long, default_value = "64MiB", value_parser = crate::size)]
    chunk: usize,
    /// Read each copy back from its disk, and compare it with the original
    #[arg(long)]
    verify: bool,
    /// Write under the final names and in order, for mounts that cannot rename. A failure then
    /// loses the old file
    #[arg(long)]
    in_place: bool,
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    ensure!(args.chunk > 0, "--chunk cannot be 0");
    let plan = Plan::new(&args.src, &args.dst)?;
    let copier = Copier::new(&crate::open(index)?, &plan, args)?;
    for folder in &plan.folders {
        make_folder(folder).with_context(|| format!("cannot create {:?}", folder.dst))?;
    }
    plan.files.iter().try_for_each(|file| copier.copy(file))
}

fn make_folder(folder: &Item) -> Result<()> {
    if folder.dst.is_dir() {
        return Ok(());
    }
    // We must be able to fill it, even if the original is read-only.
    DirBuilder::new().mode(folder.mode | 0o700).create(&folder.dst)?;
    // A file's commit syncs only its own folder. Not every mount can sync one.
    let _ = File::open(folder.dst.join("..")).and_then(|parent| parent.sync_all());
    Ok(())
}
