//! Requests whose size and offsets are only known at their turn, as the C ABI allows.
//!
//! Such a request is planned for the most bytes that it may move. A job ahead of it asks for the
//! real values. Workers then shift their file offsets, and the copy kernel reads from pinned memory
//! how far to shift its addresses and where to stop.

use std::sync::OnceLock;

use crate::base::error::{self, Result};
use crate::engine::tally::Tally;
use crate::plan::request::{Request, Store};

/// Where a late request's bytes are, once its turn has come.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// In the file.
    pub offset: u64,
    /// In memory.
    pub address: usize,
    /// How many: no more than it was queued with.
    pub len: usize,
}

/// Gives a placement. It runs on a worker, so it must not block.
pub type Resolver = Box<dyn Fn() -> Result<Placement> + Send + Sync>;

pub(in crate::engine) struct Late {
    resolver: Resolver,
    /// What to add, wrapping, to the planned offsets and addresses.
    shift: OnceLock<(u64, usize)>,
}

impl Late {
    pub(super) fn new(resolver: Resolver) -> Self {
        Self { resolver, shift: OnceLock::new() }
    }

    /// Places the request's one entry, and cuts it to its real size and to the file's length.
    pub(in crate::engine) fn resolve(
        &self,
        request: &Request,
        tally: &Tally,
        file_len: &Result<u64>,
    ) {
        let (entry, Store::File(access)) = (&request.entries[0], &request.stores[0]) else {
            return;
        };
        let place = || {
            let Placement { offset, address, len } = (self.resolver)()?;
            if len > entry.len {
                return Err(error::invalid("size", "it has grown since the request was queued"));
            }
            access.file.check(request.direction, offset, len as u128)?;
            let _ = self
                .shift
                .set((offset.wrapping_sub(entry.offset), address.wrapping_sub(entry.address)));
            Ok(file_len.clone()?.saturating_sub(offset).min(len as u64) as usize)
        };
        match place() {
            Ok(len) => tally.end(0, len),
            Err(cause) => tally.fail(0, 0, &cause),
        }
    }

    pub(in crate::engine) fn shift(&self) -> (u64, usize) {
        self.shift.get().copied().unwrap_or_default()
    }
}
