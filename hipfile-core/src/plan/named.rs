//! Adds a file to a request by its path. Its ranges become entries in a row.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::{Item, Request};
use crate::base::crc::CheckCounters;
use crate::base::error::{self, Error};
use crate::base::{Direction, url};
use crate::order::{Operand, SharedStore};
use crate::store::{CachePolicy, NamedFile};

impl Request {
    /// Adds an entry for each buffer and offset of the file at `path`, and returns their indexes.
    /// With `checks`, the file is given a checksum, or is held to the one that it has.
    pub fn push_named<'a>(
        &mut self,
        path: &Path,
        policy: CachePolicy,
        checks: Option<Arc<CheckCounters>>,
        ranges: impl Iterator<Item = (Operand<'a>, u64)>,
    ) -> Range<usize> {
        let store = SharedStore::new(Arc::new(NamedFile::new(path, self.direction, checks)));
        let first = self.entry_count();
        for (operand, offset) in ranges {
            self.push(Item { store: &store, policy, offset, operand, rows: None, exact: true });
        }
        let entries = first..self.entry_count();
        let mut obstacle = url::refuse(path, "open it as a RegisteredFile or a Draft").err();
        if obstacle.is_none() && self.direction == Direction::Write {
            obstacle = self.obstacle_to_writing(entries.clone());
        }
        if let Some(cause) = obstacle {
            entries.clone().for_each(|index| self.reject(index, cause.clone()));
        }
        entries
    }

    /// Why the file with these entries must not be written at all. It would otherwise be published
    /// without a rejected entry's bytes, or be reported as written though no worker ever made it.
    fn obstacle_to_writing(&self, entries: Range<usize>) -> Option<Error> {
        if let Some((_, cause)) = self.rejections.range(entries.clone()).next() {
            return Some(cause.clone());
        }
        let is_empty = self.entries[entries].iter().all(|entry| entry.len == 0);
        is_empty.then(|| error::invalid("file", "one that is written by path cannot be empty"))
    }
}
