//! Copies a file through device memory, a few chunks at a time.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use hipfile::{Completion, RegisteredFile};
use indicatif::{ProgressBar, ProgressStyle};

/// One is being read while another is written, and the third covers the gap between them.
const BUFFERS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file to copy
    src: PathBuf,
    /// The file to make or replace, or a folder to put it in
    dst: PathBuf,
    /// The size of each of the three device buffers
    #[arg(long, default_value = "64MiB", value_parser = crate::size)]
    chunk: usize,
}

pub(crate) fn run(index: usize, Args { src, dst, chunk }: &Args) -> Result<()> {
    ensure!(*chunk > 0, "--chunk cannot be 0");
    let source = RegisteredFile::open(src)?;
    let (len, original) = (source.len()?, fs::metadata(src)?);
    let dst = match src.file_name() {
        Some(name) if dst.is_dir() => dst.join(name),
        _ => dst.clone(),
    };
    let existing = fs::metadata(&dst).ok();
    if let Some(existing) = &existing {
        ensure!(
            (existing.dev(), existing.ino()) != (original.dev(), original.ino()),
            "{src:?} and {dst:?} are the same file"
        );
        ensure!(existing.is_file(), "{dst:?} is not a regular file");
    }
    ensure!(!dst.as_os_str().as_encoded_bytes().ends_with(b"/"), "there is no folder {dst:?}");
    // As `cp` does, write to what a link points at.
    let dst = fs::canonicalize(&dst).unwrap_or(dst);
    let mut options = AtomicWriteFile::options();
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, original.permissions().mode() & 0o777);
    // A link that points at nothing is replaced, and its own mode lets everyone write.
    atomic_write_file::unix::OpenOptionsExt::preserve_mode(&mut options, !dst.is_symlink());
    let draft = options.open(&dst).with_context(|| format!("cannot create {dst:?}"))?;
    let target = RegisteredFile::duplicate(draft.as_file())?;

    let (gpu, chunk) = (crate::open(index)?, len.clamp(1, *chunk as u64) as usize);
    let buffers = (0..BUFFERS).map(|_| gpu.alloc::<u8>(chunk)).collect::<Result<Vec<_>, _>>()?;
    // It draws nothing unless standard error is a terminal.
    let progress = ProgressBar::new(len).with_style(ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?);
    let finish = |(read, write): (Completion, Completion)| {
        read.wait()?;
        progress.inc(
            write
                .wait()
                .map_err(|error| error.root_cause().clone())
                .with_context(|| format!("cannot write {dst:?}"))? as u64,
        );
        anyhow::Ok(())
    };
    let mut in_flight = VecDeque::new();
    for (offset, buffer) in (0..len).step_by(chunk).zip(buffers.iter().cycle()) {
        if in_flight.len() == BUFFERS {
            in_flight.pop_front().map(finish).transpose()?;
        }
        // The write waits for the read, since they use the same bytes.
        let part = buffer.slice(..(len - offset).min(chunk as u64) as usize)?;
        in_flight.push_back((
            source.read_exact_at_background(part, offset)?,
            target.write_at_background(part, offset)?,
        ));
    }
    in_flight.into_iter().try_for_each(finish)?;
    progress.finish_and_clear();
    ensure!(
        File::open(src)?.read_at(&mut [0], len)? == 0,
        "{src:?} has more than the {len} bytes that it had at the start"
    );
    draft.commit().with_context(|| format!("cannot put {dst:?} in place"))
}
