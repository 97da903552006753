//! Moves files through device memory, a few chunks at a time.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipfile::{Completion, Device, DeviceBuffer, Draft, RegisteredFile};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::plan::{Item, Plan};
use super::{Args, verify};

/// One is being read while another is written, and the third covers the gap between them.
const BUFFERS: usize = 3;

pub(super) struct Copier<'a> {
    args: &'a Args,
    /// The size of each buffer.
    chunk: usize,
    buffers: Vec<DeviceBuffer<u8>>,
    /// It draws nothing unless standard error is a terminal.
    progress: ProgressBar,
}

impl<'a> Copier<'a> {
    pub(super) fn new(gpu: &Device, plan: &Plan, args: &'a Args) -> Result<Self> {
        let lengths = || plan.files.iter().map(|file| file.len);
        let chunk = lengths().max().unwrap_or(0).clamp(1, args.chunk as u64) as usize;
        let buffers = (0..BUFFERS).map(|_| gpu.alloc(chunk)).collect::<Result<_, _>>()?;
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let progress = ProgressBar::new(lengths().fold(0, u64::saturating_add))
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self { args, chunk, buffers, progress })
    }

    pub(super) fn copy(&self, Item { src, dst, mode, .. }: &Item) -> Result<()> {
        let source = RegisteredFile::open(src)?;
        let len = source.len()?;
        // As `cp` does, write to what a link points at.
        let options = Draft::builder().follow_link(true).in_place(self.args.in_place).mode(*mode);
        let draft = options.open(dst)?;
        self.move_bytes(&source, draft.file(), len, dst)?;

        let original = plain(&source)?;
        ensure!(
            original.read_at(&mut [0], len)? == 0,
            "{src:?} has more than the {len} bytes that it had at the start"
        );
        if !self.args.verify {
            return Ok(draft.commit()?);
        }
        let verify = |copy: Result<File>| {
            let compared = copy.and_then(|copy| verify::compare(&original, &copy));
            compared.with_context(|| format!("cannot verify {dst:?} against {src:?}"))
        };
        if self.args.in_place {
            // An object store only shows a file once it has been closed.
            draft.commit()?;
            verify(File::open(dst).map_err(Into::into))
        } else {
            // A bad copy must not take the old file's place.
            draft.file().sync_data()?;
            verify(plain(draft.file()))?;
            Ok(draft.commit()?)
        }
    }

    fn move_bytes(
        &self,
        source: &RegisteredFile,
        target: &RegisteredFile,
        len: u64,
        dst: &Path,
    ) -> Result<()> {
        let finish = |(read, write): (Completion, Completion)| {
            read.wait()?;
            let written = write.wait().map_err(|error| error.root_cause().clone());
            self.progress.inc(written.with_context(|| format!("cannot write {dst:?}"))? as u64);
            anyhow::Ok(())
        };
        let mut in_flight = VecDeque::new();
        for (offset, buffer) in (0..len).step_by(self.chunk).zip(self.buffers.iter().cycle()) {
            if in_flight.len() == BUFFERS {
                in_flight.pop_front().map(finish).transpose()?;
            }
            // The write waits for the read, since they use the same bytes.
            let part = buffer.slice(..(len - offset).min(self.chunk as u64) as usize)?;
            in_flight.push_back((
                source.read_exact_at_background(part, offset)?,
                target.write_at_background(part, offset)?,
            ));
        }
        in_flight.into_iter().try_for_each(finish)
    }
}

/// The same open file, for reads that do not involve the device.
fn plain(file: &RegisteredFile) -> Result<File> {
    Ok(file.as_fd().try_clone_to_owned()?.into())
}
