//! Small rows by their indices, with the input as one table.

use anyhow::Result;
use hipfile::{RegisteredFile, Table};

use super::data::shuffled;
use super::limits::{self, PageReader};
use super::report::Row;
use super::report::Target::AtLeast;
use super::{Bench, medians, time};

const ROW: usize = 256;

/// How many rows share a page.
const PER_PAGE: usize = 4096 / ROW;

impl Bench<'_> {
    /// The table has a file of its own, whose mapping ends with it and so keeps no page cached.
    fn table(&self) -> Result<Table> {
        Ok(Table::new(&RegisteredFile::open(self.data.path())?, 0, (self.size / ROW) as u64, ROW)?)
    }

    /// The seconds to read these rows.
    fn read_rows(&self, table: &Table, indices: &[u64]) -> Result<f64> {
        let rows = self.buffer.slice(..indices.len() * ROW)?;
        let seconds = time(|| table.read_rows(rows, indices))?;
        let found = rows.to_vec()?;
        let mut pairs = indices.iter().zip(found.chunks(ROW));
        pairs.try_for_each(|(index, row)| self.data.check_bytes(*index as usize * ROW, row))?;
        Ok(seconds)
    }

    /// A random row of each of these pages.
    fn rows_in(pages: &[usize]) -> Vec<u64> {
        pages.iter().map(|page| (page * PER_PAGE + page % PER_PAGE) as u64).collect()
    }

    pub(super) fn cached_rows(&self) -> Result<Vec<Row>> {
        let table = self.table()?;
        let mut pages = shuffled(self.size / 4096, 5).into_iter().cycle();
        let mut rows = Vec::new();
        for (id, count) in [("rows_few", 16), ("rows_many", 32_768), ("rows_million", 1 << 20)] {
            let count = count.min(self.size / ROW);
            let rounds = if count == 16 { 100 * self.rounds } else { self.cached_rounds() };
            let [seconds] = medians(rounds, || {
                let chosen: Vec<_> = pages.by_ref().take(count).collect();
                Ok([self.read_rows(&table, &Self::rows_in(&chosen))?])
            })?;
            rows.push(Row::new(
                id,
                format!("{count} cached, random rows of {ROW} bytes"),
                seconds * 1e3,
                "ms",
            ));
        }
        Ok(rows)
    }

    pub(super) fn cold_rows(&self) -> Result<Vec<Row>> {
        let mut pages = shuffled(self.size / 4096, 6);
        pages.truncate((pages.len() / 32).max(1));
        let disk =
            |threads| limits::page_reads(self.data.path(), &pages, PageReader::Direct(threads));
        let seconds = medians(self.rounds, || {
            self.data.evict()?;
            Ok([disk(64)?, disk(256)?, self.read_rows(&self.table()?, &Self::rows_in(&pages))?])
        })?;
        let [some, many, ours] = seconds.map(|seconds| pages.len() as f64 / 1e3 / seconds);
        let row = Row::new("cold_rows", format!("Cold random rows of {ROW} bytes"), ours, "k/s");
        Ok(vec![row.against("disk", some.max(many), AtLeast(0.9))])
    }
}
