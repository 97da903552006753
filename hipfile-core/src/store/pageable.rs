//! Ordinary memory as a store. A large upload is a read from it, and a download is a write to it:
//! a driver copies pageable memory on one thread, and our workers do it on many.

use std::path::Path;
use std::sync::Arc;

use super::{Demand, Run, Session, Stopped, Store, StoreId};
use crate::base::error::{Error, Result};
use crate::base::{Direction, HostBytes};

/// The copy's source if it is an upload, and its destination if it is a download.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pageable(pub(crate) HostBytes<'static>);

impl Store for Pageable {
    fn name(&self) -> Option<&Arc<Path>> {
        None
    }

    fn id(&self) -> StoreId {
        StoreId::default()
    }

    fn check(&self, _: Direction, _: u64, _: u128) -> Result<()> {
        Ok(())
    }

    fn current_len(&self) -> Result<u64> {
        Ok(self.0.size() as u64)
    }

    fn alignment(&self) -> usize {
        const CACHE_LINE: usize = 64;
        CACHE_LINE
    }

    fn open_session(self: Arc<Self>, _: Demand) -> Box<dyn Session> {
        Box::new(*self)
    }
}

impl Session for Pageable {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let start = run.offset as usize;
        let len = run.bytes.size();
        match (run.bytes, self.0.slice(start..start + len)) {
            (HostBytes::Destination(staged), own) => staged.copy_from(*own),
            (HostBytes::Source(staged), HostBytes::Destination(own)) => own.copy_from(staged),
            (HostBytes::Source(_), HostBytes::Source(_)) => {
                return Err(Stopped { done: 0, cause: Error::ReadOnly });
            }
        }
        Ok(len)
    }
}
