//! Small rows by their indices, with the input as one table.

use anyhow::Result;
use hipfile::{RegisteredFile, Table};

use super::Bench;
use super::limits::PAGE;
use crate::harness::{Row, medians, shuffled, time};

const ROW: usize = 256;

/// How many rows share a page.
const PER_PAGE: usize = PAGE / ROW;

impl Bench<'_> {
    /// The table has a file of its own, whose mapping ends with it and so keeps no page cached.
    fn table(&self) -> Result<Table> {
        Ok(Table::new(&RegisteredFile::open(&self.input.path)?, 0, (self.size / ROW) as u64, ROW)?)
    }

    /// The seconds to read these rows.
    fn read_rows(&self, table: &Table, indices: &[u64]) -> Result<f64> {
        let rows = self.buffer.slice(..indices.len() * ROW)?;
        let seconds = time(|| table.read_rows(rows, indices))?;
        let found = rows.to_vec()?;
        let mut pairs = indices.iter().zip(found.chunks(ROW));
        pairs.try_for_each(|(index, row)| self.input.check_bytes(*index as usize * ROW, row))?;
        Ok(seconds)
    }

    /// A random row of each of these pages.
    fn rows_in(pages: &[usize]) -> Vec<u64> {
        pages.iter().map(|page| (page * PER_PAGE + page % PER_PAGE) as u64).collect()
    }

    pub(super) fn cached_rows(&self) -> Result<Vec<Row>> {
        let table = self.table()?;
        let mut pages = shuffled(self.size / PAGE, 5).into_iter().cycle();
        let mut rows = Vec::new();
        for (id, count) in [("rows_few", 16), ("rows_many", 32_768), ("rows_million", 1 << 20)] {
            let count = count.min(self.size / ROW);
            let rounds = if count == 16 { 100 * self.rounds } else { self.cached_rounds() };
            let [seconds] = medians(rounds, || {
                let chosen: Vec<_> = pages.by_ref().take(count).collect();
                Ok([self.read_rows(&table, &Self::rows_in(&chosen))?])
            })?;
            let workload = format!("{count} cached, random rows of {ROW} bytes");
            rows.push(Row::new(id, &workload, seconds * 1e3, "ms"));
        }
        Ok(rows)
    }

    pub(super) fn cold_rows(&self) -> Result<Vec<Row>> {
        let mut pages = shuffled(self.size / PAGE, 6);
        pages.truncate((pages.len() / 32).max(1));
        let workload = format!("Cold random rows of {ROW} bytes");
        let read = || self.read_rows(&self.table()?, &Self::rows_in(&pages));
        Ok(vec![self.cold_pages("cold_rows", &workload, &pages, read)?])
    }
}
