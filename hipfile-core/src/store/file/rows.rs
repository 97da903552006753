//! Chosen rows of a table in a file, as a store whose bytes are those rows, one after another.
//!
//! The engine then sees one plain range, however many rows there are: it plans nothing for each, and
//! a piece crosses the link in one copy.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::row_map::RowMap;
use super::scattered::{MANY_RUNS, read_all_at_once, read_cold_runs};
use super::{File, FileSession};
use crate::base::Direction;
use crate::base::error::{Error, Result};
use crate::store::{CachePolicy, Demand, Run, Session, Stopped, Store, StoreId};

/// The rows start at the offset at which their table does, so that errors name that.
#[derive(Debug)]
pub struct ChosenRows {
    /// The file that has the table.
    pub file: Arc<File>,
    /// Where the table lies in it.
    pub table: Range<u64>,
    /// The size of each row, which is not zero.
    pub row_bytes: usize,
    /// The rows' numbers. Each is in the table.
    pub indices: Vec<u64>,
}

impl ChosenRows {
    /// The file's runs that make up `run`: one for each row, or for the part of it that `run` has.
    fn runs_of<'a>(&self, run: Run<'a>) -> Vec<Run<'a>> {
        let position = (run.offset - self.table.start) as usize;
        let mut skipped = position % self.row_bytes;
        let mut runs = Vec::with_capacity(run.bytes.size() / self.row_bytes + 2);
        let mut done = 0;
        for index in &self.indices[position / self.row_bytes..] {
            let len = (self.row_bytes - skipped).min(run.bytes.size() - done);
            if len == 0 {
                break;
            }
            let offset = self.table.start + index * self.row_bytes as u64 + skipped as u64;
            runs.push(Run { offset, bytes: run.bytes.slice(done..done + len) });
            done += len;
            skipped = 0;
        }
        runs
    }
}

impl Store for ChosenRows {
    fn name(&self) -> Option<&Arc<Path>> {
        self.file.name()
    }

    fn id(&self) -> StoreId {
        self.file.id
    }

    fn claim(&self) -> Option<Range<u64>> {
        Some(self.table.clone())
    }

    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()> {
        match direction {
            Direction::Read => self.file.check(direction, offset, reach),
            Direction::Write => Err(Error::ReadOnly),
        }
    }

    fn current_len(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn alignment(&self) -> usize {
        1
    }

    fn open_session(self: Arc<Self>, demand: Demand) -> Box<dyn Session> {
        let may_map = demand.policy != CachePolicy::Bypass
            && self.indices.len() >= MANY_RUNS
            && self.file.takes_short_cuts();
        let map = may_map.then(|| RowMap::of(&self.file, self.table.clone())).flatten();
        let demand = Demand { hull: self.table.clone(), ..demand };
        let file = FileSession::new(Arc::clone(&self.file), demand);
        map.iter().for_each(|map| file.look_through(map.mapping()));
        Box::new(RowSession { rows: self, file, map })
    }
}

#[derive(Debug)]
struct RowSession {
    rows: Arc<ChosenRows>,
    file: FileSession,
    map: Option<RowMap>,
}

impl RowSession {
    /// Reads what the short cuts can of `runs`, and returns the others.
    fn take_short_cuts<'a>(&'a self, mut runs: Vec<Run<'a>>) -> Vec<Run<'a>> {
        let mut is_done = read_cold_runs(&runs, |_| &self.file);
        if let (None, Some(map)) = (&is_done, &self.map) {
            runs.drain(..map.copy_while_cached(&self.rows.file, &runs));
            is_done = read_all_at_once(&runs, &self.file);
        }
        let mut is_done = is_done.into_iter().flatten();
        runs.retain(|_| is_done.next() != Some(true));
        runs
    }
}

impl Session for RowSession {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let rest = self.take_short_cuts(self.rows.runs_of(run));
        let mut first_failure = None;
        self.file.transfer_each(&rest, &mut |index, result| {
            let row = rest[index].bytes;
            let cause = match result {
                Ok(done) if done == row.size() => return,
                Ok(_) => Error::UnexpectedEof,
                Err(stopped) => stopped.cause,
            };
            let done = row.address().0 - run.bytes.address().0;
            first_failure.get_or_insert(Stopped { done, cause });
        });
        first_failure.map_or(Ok(run.bytes.size()), Err)
    }
}
