//! Moves files through device memory, a few chunks at a time.

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use hipfile::internals::{REMOTE_THREADS, try_map};
use hipfile::remote::{is_url, redact};
use hipfile::{Completion, Device, DeviceBuffer, DirectMode, Draft, RegisteredFile};
use indicatif::ProgressBar;

use super::buffers::Buffers;
use super::download::Downloads;
use super::plan::{Item, Plan};
use super::summary::Summary;
use super::{Args, verify};
use crate::DIRECT_BLOCK;

pub(super) struct Copier<'a> {
    pub(super) args: &'a Args,
    pub(super) gpu: Device,
    buffers: Buffers,
    /// How many files are copied at once.
    threads: usize,
    /// Whether a file's last chunk is filled up to whole blocks, and its copy is then cut to length.
    /// Strict mode can move no less.
    pads: bool,
    downloads: Downloads,
    progress: ProgressBar,
    summary: Summary,
}

/// A part of a file on its way through a buffer.
struct Chunk {
    buffer: DeviceBuffer<u8>,
    /// How many of its bytes are the file's.
    len: usize,
    read: Completion,
    write: Completion,
}

impl<'a> Copier<'a> {
    pub(super) fn new(gpu: &Device, plan: &Plan, args: &'a Args) -> Result<Self> {
        let buffers = Buffers::new(gpu, plan, args.chunk)?;
        let progress =
            crate::progress_bar(plan.files().map(|it| it.len).fold(0, u64::saturating_add));
        let threads = if plan.is_remote { REMOTE_THREADS } else { 1 };
        let pads = gpu.settings().direct == DirectMode::Strict && !args.in_place;
        let (downloads, summary) = (Downloads::new(gpu), Summary::begin());
        Ok(Self { args, gpu: gpu.clone(), buffers, threads, pads, downloads, progress, summary })
    }

    /// Takes the progress bar away.
    pub(super) fn finish(self) -> Summary {
        self.summary
    }

    /// The destinations of the items that need no copying.
    pub(super) fn find_copies<'i>(
        &self,
        items: impl Iterator<Item = &'i Item>,
    ) -> HashSet<PathBuf> {
        let items: Vec<_> = items.filter(|_| self.args.skip_existing).collect();
        let find = |item: &&Item| Ok(self.has_copy(item, &item.dst).then(|| item.dst.clone()));
        let Ok(found) = try_map::<_, _, Infallible>(&items, self.threads, find);
        found.into_iter().flatten().collect()
    }

    pub(super) fn skip(&self, item: &Item) {
        self.progress.inc(item.len);
        self.summary.skipped.add(item.len);
    }

    /// Returns once each of the files has been committed, or given up after a failure.
    pub(super) fn copy_all(&self, files: &[Item], existing: &HashSet<PathBuf>) -> Result<()> {
        self.for_each(files, |item| {
            if existing.contains(&item.dst) {
                self.skip(item);
                return Ok(());
            }
            // As `cp` does, write to what a link points at.
            let options = Draft::builder().follow_link(true).in_place(self.args.in_place);
            // An old file that is written in place must not be lost for a source that is gone.
            let source = item.open()?;
            let draft = options.mode(item.mode).expected_len(source.len()?).open(&item.dst)?;
            self.copy(&item.src, &source, &item.dst, draft)
        })
    }

    /// Has `copy` work on as many files at once as pays, and gives the first failure.
    pub(super) fn for_each<T: Sync>(
        &self,
        files: &[T],
        copy: impl Fn(&T) -> Result<()> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        let fail = |error| {
            // The failure is noted first, so that the errors of interrupted copies cannot hide it.
            let _ = failure.set(error);
            self.buffers.close();
        };
        let _ = try_map(files, self.threads, |file| copy(file).map_err(fail));
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Fills `draft`, which is for `dst`, from the file that was opened at `src`, and commits it.
    pub(super) fn copy(
        &self,
        src: &Path,
        source: &RegisteredFile,
        dst: &Path,
        draft: Draft,
    ) -> Result<()> {
        let len = source.len()?;
        if let Some(conversion) = self.args.conversion
            && conversion.applies_to(src, source)?
        {
            let written = conversion.write((src, source), draft.file(), &self.progress)?;
            self.summary.copied.add(len);
            self.summary.note_conversion(len, written);
            return Ok(draft.commit()?);
        }
        self.move_bytes(source, draft.file(), len, dst)?;

        // An object cannot grow, since each read is of the version that was opened.
        ensure!(
            is_url(src) || plain(source)?.read_at(&mut [0], len)? == 0,
            "{src:?} has more than the {len} bytes that it had at the start"
        );
        self.summary.copied.add(len);
        if self.args.verify {
            self.commit_verified(src, source, dst, draft)
        } else {
            Ok(draft.commit()?)
        }
    }

    fn commit_verified(
        &self,
        src: &Path,
        source: &RegisteredFile,
        dst: &Path,
        draft: Draft,
    ) -> Result<()> {
        let verify = |copy: Result<Box<dyn Read + '_>>| {
            let compared = copy.and_then(|copy| verify::compare(self.reader(src, source)?, copy));
            compared.with_context(|| {
                format!("cannot verify {:?} against {:?}", redact(dst), redact(src))
            })
        };
        // An object store only shows a file once it has been closed.
        if is_url(dst) {
            draft.commit()?;
            let copy = RegisteredFile::open(dst).map_err(Into::into);
            verify(copy.and_then(|copy| self.reader(dst, &copy)))
        } else if self.args.in_place {
            draft.commit()?;
            verify(File::open(dst).map(verify::from_disk).map_err(Into::into))
        } else {
            // A bad copy must not take the old file's place.
            draft.file().sync_data()?;
            verify(plain(draft.file()).map(verify::from_disk))?;
            Ok(draft.commit()?)
        }
    }

    /// Reads the file that was opened at `path`, without the device's memory.
    pub(super) fn reader(&self, path: &Path, file: &RegisteredFile) -> Result<Box<dyn Read + '_>> {
        if is_url(path) {
            Ok(Box::new(self.downloads.start(file)?))
        } else {
            Ok(Box::new(plain(file)?))
        }
    }

    fn move_bytes(
        &self,
        source: &RegisteredFile,
        target: &RegisteredFile,
        len: u64,
        dst: &Path,
    ) -> Result<()> {
        let finish = |Chunk { buffer, len, read, write }| {
            ensure!(read.wait()? >= len, "the source has been cut short");
            let written = write.wait().map_err(|error| error.root_cause().clone());
            written.with_context(|| format!("cannot write {:?}", redact(dst)))?;
            self.progress.inc(len as u64);
            anyhow::Ok(buffer)
        };
        let chunk = self.buffers.chunk;
        let pads = self.pads && !is_url(dst);
        let mut in_flight = VecDeque::new();
        for offset in (0..len).step_by(chunk) {
            let buffer = match self.buffers.try_take()? {
                Some(free) => free,
                None => in_flight.pop_front().map_or_else(|| self.buffers.take(), finish)?,
            };
            let len = (len - offset).min(chunk as u64) as usize;
            let padded = if pads { len.next_multiple_of(DIRECT_BLOCK).min(chunk) } else { len };
            let part = buffer.slice(..padded)?;
            let read = if padded == len {
                source.read_exact_at_background(part, offset)?.cancel_on_drop()
            } else {
                source.read_at_background(part, offset)?.cancel_on_drop()
            };
            // The write waits for the read, since they use the same bytes.
            let write = target.write_at_background(part, offset)?.cancel_on_drop();
            in_flight.push_back(Chunk { buffer, len, read, write });
        }
        for chunk in in_flight {
            self.buffers.give_back(finish(chunk)?);
        }
        if pads {
            target.set_len(len)?;
        }
        Ok(())
    }
}

/// The same open file, for reads that do not involve the device.
fn plain(file: &RegisteredFile) -> Result<File> {
    Ok(file.as_fd().try_clone_to_owned()?.into())
}

/// The status of the file that was opened at `path`. An object has none.
pub(super) fn status_of(path: &Path, file: &RegisteredFile) -> Option<Metadata> {
    plain(file).ok().filter(|_| !is_url(path))?.metadata().ok()
}
