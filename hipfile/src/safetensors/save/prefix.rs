//! What keeps two saves to one prefix apart, where a folder on a disk has a lock.
//!
//! Each claims a generation that no other has, so their shards never share a name. An index only ever
//! gives way to a later one, and the shards of a generation are deleted only after that.

use std::collections::BTreeSet;

use hipfile_core::base::error;

use super::folder::{Folder, INDEX, NewIndex, ShardName};
use super::output;
use crate::objects::Stamp;
use crate::{Error, Result};

/// Each further attempt means that another process has got in between.
const MOST_ATTEMPTS: usize = 20;

/// The shard that no checkpoint has, whose marker claims `generation`.
pub(super) fn claim_of(generation: u64) -> ShardName {
    ShardName { generation, index: 0, count: 0 }
}

fn rivalry(reason: impl std::fmt::Display) -> Error {
    error::invalid("prefix", format!("{reason}; another process is saving there"))
}

impl Folder<'_> {
    /// A generation that is above all that were here, and is this save's alone.
    pub(super) fn claim_generation(&self) -> Result<u64> {
        for _ in 0..MOST_ATTEMPTS {
            let generation = self.next_generation()?;
            let claim = self.path.join(output::marker_for(&claim_of(generation).to_string()));
            match Stamp::absent(&claim)?.replace(Vec::new()) {
                Err(Error::Replaced) => continue,
                claimed => claimed?,
            }
            // Since our listing, another save may have claimed it, finished and withdrawn its claim.
            let is_used = |name: &String| {
                ShardName::parse(name).is_some_and(|it| it.generation == generation)
            };
            if !self.file_names()?.iter().any(is_used) {
                return Ok(generation);
            }
        }
        Err(rivalry("no generation could be claimed"))
    }

    /// Makes `index` the prefix's, unless a later generation's has come first.
    pub(super) fn swap_index(&self, index: &NewIndex, generation: u64) -> Result<()> {
        for _ in 0..MOST_ATTEMPTS {
            let stamp = Stamp::take(&self.path.join(INDEX))?;
            if let Some(later) = self.current_generation()?.filter(|last| *last > generation) {
                return Err(rivalry(format_args!("generation {later} has been saved meanwhile")));
            }
            let names: BTreeSet<_> = self.file_names()?;
            if let Some(lost) = index.shards().find(|shard| !names.contains(*shard)) {
                return Err(rivalry(format_args!("{lost} is gone")));
            }
            match stamp.replace(index.text().into_bytes()) {
                Err(Error::Replaced) => {}
                swapped => return swapped,
            }
        }
        Err(rivalry("the index keeps changing"))
    }
}
