//! Which bytes of which buffers and files a request uses, and whether it uses any twice.

use std::ops::Range;
use std::sync::Arc;

use super::{Entry, Numbering, Request, Store};
use crate::base::error::{Direction, Error, Result};
use crate::order::ledger::{Footprint, normalize};

impl Request {
    /// The bytes used of each buffer, in the order of `memories`, and then of each file. Unless
    /// `exact`, each is only one range that covers them, which takes no sorting.
    pub(crate) fn footprints(&self, exact: bool) -> Vec<Footprint> {
        let (memory_use, file_use) = Self::uses(self.direction);
        let mut ledgers: Vec<_> = self
            .memories
            .iter()
            .map(|memory| (&memory.ledger, memory_use, Vec::<Range<u64>>::new()))
            .collect();
        // A file is two stores if it is named with two cache policies.
        let mut files = Numbering::default();
        let mut ledger_of = Vec::new();
        for store in &self.stores {
            ledger_of.push(match store {
                Store::File(access) => {
                    Some(files.number((Arc::as_ptr(&access.file) as usize, 0), || {
                        ledgers.push((&access.file.ledger, file_use, Vec::new()));
                        ledgers.len() - 1
                    }))
                }
                Store::Pageable => None,
            });
        }
        let mut add = |ledger: u32, range: Range<u64>| match &mut ledgers[ledger as usize].2[..] {
            [only] if !exact => {
                *only = Range { start: range.start.min(only.start), end: range.end.max(only.end) }
            }
            _ => ledgers[ledger as usize].2.push(range),
        };
        for (_, entry) in self.live() {
            add(entry.memory, entry.address as u64..(entry.address + entry.len) as u64);
            if let Some(file) = ledger_of[entry.store as usize] {
                add(file, entry.hull());
            }
        }
        let footprint = |(ledger, kind, ranges)| Footprint {
            ledger: Arc::clone(ledger),
            ranges: normalize(ranges),
            kind,
        };
        ledgers.into_iter().map(footprint).collect()
    }

    /// Refuses entries whose destinations overlap: which bytes arrived there would be chance.
    pub(crate) fn refuse_overlap(&self) -> Result<()> {
        if self.entries.len() < 2 {
            return Ok(());
        }
        // Files are told apart by inode, so that two opens of one are one. Memory is all one space.
        let writing = self.direction == Direction::Write;
        let inode = |store: &Store| match store {
            Store::File(access) if writing => access.file.inode,
            _ => (0, 0),
        };
        let mut inodes: Vec<_> = self.stores.iter().map(inode).collect();
        inodes.sort_unstable();
        inodes.dedup();
        let space_of: Vec<_> = self
            .stores
            .iter()
            .map(|store| inodes.partition_point(|known| *known < inode(store)))
            .collect();
        let destination = |entry: &Entry| {
            let start = if writing { entry.offset } else { entry.address as u64 };
            (space_of[entry.store as usize], start..start + entry.len as u64)
        };

        let mut spaces = vec![Vec::new(); inodes.len()];
        spaces[0].reserve(self.entries.len());
        for (space, range) in self.live().map(|(_, entry)| destination(entry)) {
            spaces[space].push(range);
        }
        for (space, ranges) in spaces.iter_mut().enumerate() {
            crate::base::sort_by_key(ranges, |range| range.start);
            let Some([_, second]) =
                ranges.array_windows().find(|[first, second]| second.start < first.end)
            else {
                continue;
            };
            let mut holders = self.live().filter_map(|(index, entry)| {
                let (its_space, range) = destination(entry);
                (its_space == space && range.contains(&second.start)).then_some(index)
            });
            return Err(Error::Overlap {
                first: holders.next().unwrap_or(0),
                second: holders.next().unwrap_or(0),
            });
        }
        Ok(())
    }
}
