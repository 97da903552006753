//! Rows of a table in a file, read by their indices.

use std::ops::Range;
use std::sync::Arc;

use hipfile_core::base::{error, heap};
use hipfile_core::order::Operand;
use hipfile_core::plan::Item;
use hipfile_core::store;
use hipfile_core::store::file::ChosenRows;

use crate::{
    CachePolicy, Completion, Destination, Device, DirectMode, Priority, ReadBatch, RegisteredFile,
    Result, operand,
};

/// From this size on, a row is best read as a range of its own, which any backend can carry.
const LARGE_ROW: usize = 64 << 10;

/// Rows of equal size that lie one after another in a file, such as embeddings or tokens. Any of
/// them can be read into one buffer, in any order and with repeats.
///
/// Cached rows are copied out of a mapping of the file, which lasts until the file is closed. Cold
/// ones are read many at once. A file that has been cut short is an error, and never a signal.
///
/// ```
/// # let mut scratch = tempfile::tempfile()?;
/// # std::io::Write::write_all(&mut scratch, b"-aabbcc")?;
/// # let file = hipfile::RegisteredFile::from_fd(scratch)?;
/// // Three rows of two bytes, from offset 1 on.
/// let table = hipfile::Table::new(&file, 1, 3, 2)?;
/// let rows = hipfile::Device::auto()?.alloc::<u8>(6)?;
/// table.read_rows(&rows, &[2, 0, 2])?;
/// assert_eq!(rows.to_vec()?, b"ccaacc");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Table {
    file: RegisteredFile,
    offset: u64,
    rows: u64,
    row_bytes: usize,
}

impl Table {
    /// The `rows` rows of `row_bytes` bytes each that start at `offset`. It has the file's cache
    /// policy and priority. Whether the file holds a row is found out when that row is read.
    ///
    /// # Errors
    /// The table would pass the largest offset of a file.
    pub fn new(file: &RegisteredFile, offset: u64, rows: u64, row_bytes: usize) -> Result<Self> {
        store::check_reach(offset, u128::from(rows) * row_bytes as u128)?;
        Ok(Self { file: file.clone(), offset, rows, row_bytes })
    }

    /// How many rows it has.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// The size of each.
    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// A clone whose reads have this priority.
    #[must_use]
    pub fn with_priority(&self, priority: Priority) -> Self {
        Self { file: self.file.with_priority(priority), ..*self }
    }

    /// A clone whose reads treat the page cache this way.
    #[must_use]
    pub fn with_cache_policy(&self, policy: CachePolicy) -> Self {
        Self { file: self.file.with_cache_policy(policy), ..*self }
    }

    /// Fills `buffer` with the rows that have these indices, after earlier work on its bytes and on
    /// the table's.
    ///
    /// # Errors
    /// As for [`ReadBatch::read_rows`], and then as for [`RegisteredFile::read_exact_at`].
    pub fn read_rows<'a>(&self, buffer: impl Destination<'a>, indices: &[u64]) -> Result<()> {
        self.batch(buffer, indices)?.run()?.total().map(drop)
    }

    /// The same without blocking, as [`RegisteredFile::read_at_background`] reads. The indices have
    /// been copied when this returns.
    ///
    /// # Errors
    /// As for [`ReadBatch::read_rows`]. Later failures go to the completion.
    pub fn read_rows_background<'a>(
        &self,
        buffer: impl Destination<'a>,
        indices: &[u64],
    ) -> Result<Completion> {
        let handle = self.batch(buffer, indices)?.spawn()?;
        Ok(Completion::new(handle, |outcome| outcome.total()))
    }

    fn batch<'a>(&self, buffer: impl Destination<'a>, indices: &[u64]) -> Result<ReadBatch<'a>> {
        let device = Device { engine: Arc::clone(operand::view(&buffer).engine) };
        let mut batch = ReadBatch::new(&device);
        batch.set_priority(self.file.priority);
        batch.read_rows(self, buffer, indices.iter().copied())?;
        Ok(batch)
    }

    /// The indices, if each is in the table and their rows fill `size` bytes.
    fn check(&self, indices: impl Iterator<Item = u64>, size: usize) -> Result<Vec<u64>> {
        let mut checked = heap::vec_for(indices.size_hint().0, "keep the rows' indices")?;
        checked.extend(indices);
        if let Some(position) = checked.iter().position(|index| *index >= self.rows) {
            let (index, rows) = (checked[position], self.rows);
            let reason = format!("{index}, at position {position}, is past a table of {rows} rows");
            return Err(error::invalid("row index", reason));
        }
        if checked.len().checked_mul(self.row_bytes) != Some(size) {
            let (count, row_bytes) = (checked.len(), self.row_bytes);
            let reason = format!("it has {size} bytes, which is not {count} rows of {row_bytes}");
            return Err(error::invalid("buffer", reason));
        }
        Ok(checked)
    }
}

/// # Rows by index
impl<'a> ReadBatch<'a> {
    /// Adds a read like [`Table::read_rows`]. Returns the indexes of its entries, for
    /// [`BatchResults::total_of`](crate::BatchResults::total_of).
    ///
    /// # Errors
    /// An index is past the table's end, or the buffer's size is not that of the rows. The batch is
    /// then as it was.
    pub fn read_rows(
        &mut self,
        table: &Table,
        buffer: impl Destination<'a>,
        indices: impl IntoIterator<Item = u64>,
    ) -> Result<Range<usize>> {
        let Table { file, offset, rows, row_bytes } = table;
        let destination = operand::writable(&buffer);
        let indices = table.check(indices.into_iter(), operand::view(&buffer).size())?;
        let first = self.len();
        // Only a range of a file can take the direct path, which strict mode insists on.
        let is_strict = operand::view(&buffer).engine.config().direct == DirectMode::Strict;
        match file.local().filter(|_| (1..LARGE_ROW).contains(row_bytes) && !is_strict) {
            Some(local) => {
                let store = file.store.alias(Arc::new(ChosenRows {
                    file: Arc::clone(local),
                    table: *offset..offset + rows * *row_bytes as u64,
                    row_bytes: *row_bytes,
                    indices,
                }));
                let whole = file.exact_item(Operand::Destination(destination), *offset);
                self.request.push(Item { store: &store, ..whole });
            }
            None => {
                for (position, index) in indices.into_iter().enumerate() {
                    let row = destination.part(position * row_bytes..(position + 1) * row_bytes);
                    let row_offset = offset + index * *row_bytes as u64;
                    self.request.push(file.exact_item(Operand::Destination(row), row_offset));
                }
            }
        }
        Ok(first..self.len())
    }
}
