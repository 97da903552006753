//! Copies a file, a folder, an object or a prefix through device memory.

mod buffers;
mod copier;
mod download;
mod existing;
mod models;
pub(crate) mod packing;
mod plan;
mod summary;
mod verify;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hipfile::Device;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::copier::Copier;
use self::packing::Conversion;
use self::plan::{Item, Plan};

#[derive(clap::Args, Default)]
pub(crate) struct Args {
    /// The file, folder, object or prefix to copy. Links are followed, and FOLDER/. stands for what
    /// is in FOLDER
    src: PathBuf,
    /// The name of the copy, or a folder to put it in. A URL is a folder if it ends in a slash
    dst: PathBuf,
    /// The size of each device buffer [default: three of 64MiB; with a URL, 64 of 4MiB]
    #[arg(long, value_parser = crate::size)]
    chunk: Option<usize>,
    /// Read each copy back from its disk or server, and compare it with the original
    #[arg(long)]
    verify: bool,
    /// Write under the final names and in order, for mounts that cannot rename. A failure then
    /// loses the old file
    #[arg(long)]
    in_place: bool,
    /// Leave a copy that has the original's length, is no older, and has its bytes in 128 places.
    /// With --verify, leave one that has all of its bytes
    #[arg(long)]
    skip_existing: bool,
    #[arg(skip)]
    conversion: Option<Conversion>,
}

pub(crate) fn run(index: usize, args: &Args) -> Result<()> {
    copy(|| crate::open(index), args)
}

fn copy(open_device: impl FnOnce() -> Result<Device>, args: &Args) -> Result<()> {
    crate::url::check_scheme(&args.src)?;
    crate::url::check_scheme(&args.dst)?;
    ensure!(args.chunk != Some(0), "--chunk cannot be 0");
    // All of a checkpoint's files are open at once.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let mut plan = Plan::new(&args.src, &args.dst)?;
    args.conversion.iter().for_each(|conversion| conversion.rename(&mut plan, &args.dst));
    plan.check()?;
    let copier = Copier::new(&open_device()?, &plan, args)?;
    for folder in &plan.folders {
        make_folder(folder).with_context(|| format!("cannot create {:?}", folder.dst))?;
    }
    let mut existing = copier.find_copies(plan.data.iter().chain(&plan.indexes));
    plan.contents.iter().try_for_each(|folder| folder.remove_old_sets(&mut existing))?;
    copier.copy_all(&plan.data, &existing)?;
    // An index goes last, so that a copy which stops half way has none that names absent files.
    copier.copy_all(&plan.indexes, &existing)?;
    plan.contents.iter().try_for_each(|folder| folder.copy_models(&copier, args.in_place))?;
    crate::tell(copier.finish());
    Ok(())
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
