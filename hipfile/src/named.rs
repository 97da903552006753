//! Files that a batch names by path, and that its workers open and close.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error;

use crate::{BatchResults, Destination, ReadBatch, Result, Source, WriteBatch, operand};

/// # Files named by path
impl<'a> ReadBatch<'a> {
    /// Sets whether the files that are named by path from now on must match the checksums that they
    /// were [written with](WriteBatch::set_checksums). The default is false.
    ///
    /// A file's entries then succeed or fail together, and a mismatch is
    /// [`Error::Checksum`](crate::Error::Checksum). A checksum is of a whole file, so whatever its
    /// entries leave out is read too. A file that has none is read unchecked.
    pub fn set_checksums(&mut self, checksums: bool) {
        self.uses_checksums = checksums;
    }

    /// Adds reads from the file at `path`: for each buffer and offset, one entry like
    /// [`read_exact_at`](Self::read_exact_at). Returns their indexes, for
    /// [`BatchResults::total_of`].
    ///
    /// The file is not touched until the batch runs. A worker then opens it, and closes it as soon
    /// as it has been read, so a batch may name more files than the process could keep open. If it
    /// is missing, its entries alone fail, with the [kind](crate::Error::kind) `NotFound`. On a
    /// stream, that counts as any failed read does, and may leave zeros in their buffers. An empty
    /// range succeeds without a look at the file.
    ///
    /// All the entries read one file, even if another is renamed to the path meanwhile. Those that
    /// can no longer reach it fail. A path orders nothing: the read does not wait for another
    /// request's write to it, unless both are on one stream. The bytes never take the
    /// [direct path](crate::Backend::Direct). A URL is refused, here and in `write_file`.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let folder = folder.path();
    /// # std::fs::write(folder.join("hit"), "abcd")?;
    /// let gpu = hipfile::Device::auto()?;
    /// let cache = gpu.alloc::<u8>(6)?;
    /// let page = |number: usize| cache.slice(2 * number..2 * number + 2);
    ///
    /// let mut batch = hipfile::ReadBatch::new(&gpu);
    /// let hit = batch.read_file(folder.join("hit"), [(page(1)?, 0), (page(0)?, 2)]);
    /// let miss = batch.read_file(folder.join("miss"), [(page(2)?, 0)]);
    /// let results = batch.run_background()?.wait()?;
    ///
    /// assert_eq!(results.total_of(hit)?, 4);
    /// assert_eq!(cache.slice(..4)?.to_vec()?, b"cdab");
    /// assert_eq!(results.total_of(miss).unwrap_err().kind(), std::io::ErrorKind::NotFound);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_file(
        &mut self,
        path: impl AsRef<Path>,
        ranges: impl IntoIterator<Item = (impl Destination<'a>, u64)>,
    ) -> Range<usize> {
        let ranges: Vec<_> = ranges.into_iter().collect();
        let operands =
            ranges.iter().map(|(buffer, offset)| (operand::destination(buffer).operand, *offset));
        let checks = self.uses_checksums.then(|| Arc::clone(&self.engine.checks));
        self.request.push_named(path.as_ref(), self.policy, checks, operands)
    }
}

/// # Files named by path
impl<'a> WriteBatch<'a> {
    /// Sets whether the files that are named by path from now on get a checksum, for a reader that
    /// [asks for it](ReadBatch::set_checksums). The default is false.
    ///
    /// It is an extended attribute, so the file's bytes are the same. On a mount that has no such
    /// attributes, the file is synced instead. Either way, a power cut leaves no file that passes
    /// for whole and is not.
    pub fn set_checksums(&mut self, checksums: bool) {
        self.uses_checksums = checksums;
    }

    /// Adds a whole new file at `path`, with one entry for each buffer and its offset in the file.
    /// Gaps between them hold zeros. Returns their indexes, for [`BatchResults::total_of`].
    ///
    /// Nothing is touched until the batch runs. Workers then make any missing folders and write a
    /// draft, `.hipfile-*.tmp`, beside `path`. As soon as that is whole they rename it, which
    /// replaces any file there. So a reader finds the old file, the new one or none, and never a
    /// part. If a path is written twice, by this batch or by two, either file may be the one left.
    /// The old file's access, and a link, are treated as by [`Draft::new`](crate::Draft::new).
    ///
    /// The entries succeed or fail together. If they fail or are cancelled, the draft is removed
    /// before the batch ends; only a process that ends sooner leaves one. A file needs at least one
    /// byte: entries that are all empty fail, and no ranges at all add nothing to the batch. On a
    /// mount that cannot rename, they fail before a byte is written.
    ///
    /// The file is not synced, so it may be incomplete after a power cut, which a
    /// [checksum](Self::set_checksums) shows. The bytes never take the
    /// [direct path](crate::Backend::Direct).
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let folder = folder.path();
    /// let gpu = hipfile::Device::auto()?;
    /// let cache = gpu.alloc_from(b"abcd")?;
    /// let path = folder.join("3f/a9/blocks.bin");
    ///
    /// let mut batch = hipfile::WriteBatch::new(&gpu);
    /// let file = batch.write_file(&path, [(cache.slice(2..)?, 0), (cache.slice(..2)?, 2)]);
    /// batch.run_background()?.wait()?.total_of(file)?;
    /// assert_eq!(std::fs::read(path)?, b"cdab");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write_file(
        &mut self,
        path: impl AsRef<Path>,
        ranges: impl IntoIterator<Item = (impl Source<'a>, u64)>,
    ) -> Range<usize> {
        // Collecting first keeps a panic in the caller's iterator from adding half of a file.
        let ranges: Vec<_> = ranges.into_iter().collect();
        let operands =
            ranges.iter().map(|(buffer, offset)| (operand::source(buffer).operand, *offset));
        let checks = self.uses_checksums.then(|| Arc::clone(&self.engine.checks));
        self.request.push_named(path.as_ref(), self.policy, checks, operands)
    }
}

impl BatchResults {
    /// The bytes that these entries moved. It is one file's result, given the indexes from
    /// [`ReadBatch::read_file`] or [`WriteBatch::write_file`].
    ///
    /// # Errors
    /// That of the first of them that failed, or the batch has no such entries.
    pub fn total_of(&self, entries: Range<usize>) -> Result<usize> {
        let Some(counts) = self.0.counts.get(entries.clone()) else {
            let reason = format!("{entries:?} is not within a batch of {}", self.len());
            return Err(error::invalid("range of entries", reason));
        };
        match self.0.errors.range(entries).next() {
            Some((_, failure)) => Err(failure.clone()),
            None => Ok(counts.iter().sum()),
        }
    }
}
