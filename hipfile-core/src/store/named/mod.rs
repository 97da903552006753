//! A file that one request names by its path. The thread that submits the request makes no system
//! call on it: the first worker that needs the file opens it, and the last one closes it.
//!
//! A write goes to a draft, which takes the file's name once it has every byte. So whoever opens
//! the path finds a whole file or none.

mod checksum;
mod original;
mod permit;
mod session;

use std::path::{self, Path};
use std::sync::Arc;

use self::session::NamedSession;
use super::{Demand, Session, Store, StoreId, check_reach};
use crate::base::crc::CheckCounters;
use crate::base::error::Result;
use crate::base::{Direction, url};

/// A path, and which way one request moves its bytes.
#[derive(Debug)]
pub(crate) struct NamedFile {
    path: Arc<Path>,
    direction: Direction,
    id: StoreId,
    /// It is `None` unless the file is to be given a checksum, or held to the one that it has.
    checks: Option<Arc<CheckCounters>>,
}

impl NamedFile {
    pub(crate) fn new(
        path: &Path,
        direction: Direction,
        checks: Option<Arc<CheckCounters>>,
    ) -> Self {
        // The working directory may have changed by the time that a worker opens the file. A path
        // that cannot be made absolute cannot be opened either, and the worker will say why.
        let is_relative = path.is_relative() && !url::is_url(path);
        let absolute = is_relative.then(|| path::absolute(path).ok()).flatten();
        // A URL is refused, and serves only to name the file in that error.
        let path = url::redact(absolute.as_deref().unwrap_or(path).into());
        Self { path, direction, id: StoreId::unique(), checks }
    }
}

impl Store for NamedFile {
    fn name(&self) -> Option<&Arc<Path>> {
        Some(&self.path)
    }

    /// Each is distinct, since two writes to one path have a draft each.
    fn id(&self) -> StoreId {
        self.id
    }

    fn is_by_path(&self) -> bool {
        true
    }

    fn checks_reads(&self) -> bool {
        self.checks.is_some()
    }

    #[inline]
    fn check(&self, _: Direction, offset: u64, reach: u128) -> Result<()> {
        check_reach(offset, reach)
    }

    /// No limit is known. A read that meets the end of the file fails there.
    fn current_len(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn alignment(&self) -> usize {
        rustix::param::page_size()
    }

    fn open_session(self: Arc<Self>, demand: Demand) -> Box<dyn Session> {
        Box::new(NamedSession::new(self, demand))
    }
}
