//! A prefix on a server. It has no lock and no rename, so conditional writes keep rivals apart.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hipfile_core::base::Use;
use hipfile_core::base::url::Discreet;

use super::lock::Lock;
use super::{Directory, Names};
use crate::objects::{self, Stamp};
use crate::{DraftBuilder, Error, Result};

/// In this time a reader at 100 MB/s loads 90 GB. Each save within it costs a checkpoint's storage.
const GRACE_PERIOD: Duration = Duration::from_secs(15 * 60);

#[derive(Debug)]
pub(super) struct Prefix(pub(super) Discreet);

fn is_first(written: Result<()>) -> Result<bool> {
    match written {
        Err(Error::Replaced) => Ok(false),
        other => other.map(|()| true),
    }
}

impl Directory for Prefix {
    fn path(&self) -> &Path {
        &self.0
    }

    fn path_of(&self, name: &str) -> Result<PathBuf> {
        objects::join(&self.0, name)
    }

    fn names(&self) -> Result<Names> {
        objects::names(&self.0).map(Names::from_iter)
    }

    fn folders(&self) -> Result<Names> {
        objects::folders(&self.0).map(Names::from_iter)
    }

    fn read(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        match objects::open(&self.path_of(name)?, limit) {
            Err(cause) if cause.kind() == NotFound => Ok(None),
            opened => Ok(Some(opened?.start)),
        }
    }

    fn create_if_absent(&self, name: &str) -> Result<bool> {
        is_first(Stamp::absent(&self.path_of(name)?)?.replace(Vec::new()))
    }

    fn replace(
        &self,
        name: &str,
        _: &DraftBuilder,
        content: &mut dyn FnMut() -> Result<Vec<u8>>,
    ) -> Result<bool> {
        let stamp = Stamp::take(&self.path_of(name)?)?;
        is_first(stamp.replace(content()?))
    }

    fn remove(&self, names: &Names) -> Result<()> {
        let urls: Result<Vec<_>> = names.iter().map(|name| self.path_of(name)).collect();
        objects::remove(&urls?)
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }

    fn lock(&self, _: Use) -> Result<Option<Lock>> {
        Ok(None)
    }

    fn grace_period(&self) -> Option<Duration> {
        Some(GRACE_PERIOD)
    }

    fn mode(&self, _: &str) -> Option<u32> {
        None
    }

    fn modified(&self, _: &str) -> Option<SystemTime> {
        None
    }
}
