//! Replacing a small object only if nobody else has meanwhile. That stands in for a lock.

use std::fmt;
use std::io::ErrorKind::{AlreadyExists, NotFound, Unsupported};
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error::{self, Error, Result};
use object_store::{ObjectStoreExt, PutMode, PutPayload, UpdateVersion};

use crate::location::{Key, Location};
use crate::object::Object;
use crate::origin::Origin;
use crate::retry::{Attempts, within};

/// What was at a URL at some moment: one version of an object, or none.
#[derive(Clone)]
pub struct Stamp {
    origin: Arc<Origin>,
    key: Key,
    version: Option<UpdateVersion>,
}

impl Stamp {
    /// Takes it for granted that nothing is at `url`.
    pub fn absent(url: &Path) -> Result<Self> {
        let location = Location::of_object(url)?;
        Ok(Self { origin: Origin::of(&location)?, key: location.key()?.clone(), version: None })
    }

    /// Asks what is at `url` now.
    pub fn take(url: &Path) -> Result<Self> {
        let absent = Self::absent(url)?;
        absent
            .origin
            .network
            .run(async move { Ok(Self { version: absent.look().await?, ..absent }) })
    }

    async fn look(&self) -> Result<Option<UpdateVersion>> {
        let store = self.origin.client.store()?;
        let attempt = |timeout| within(timeout, store.head(&self.key));
        match Attempts::new(&self.origin).run(self.origin.metadata_timeout(), attempt).await {
            Ok(meta) => Ok(Some(UpdateVersion { e_tag: meta.e_tag, version: meta.version })),
            Err(error) if error.kind() == NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes `bytes` the object. Fails with [`Error::Replaced`] if the stamp is out of date, which an
    /// attempt of our own that seemed to fail may have caused.
    pub fn replace(self, bytes: Vec<u8>) -> Result<()> {
        self.origin.network.run(async move {
            let payload = PutPayload::from(bytes);
            let mode = self.version.clone().map_or(PutMode::Create, PutMode::Update);
            match self.put(&payload, mode).await {
                Err(error) if may_be_the_condition(&error) => {}
                result => return result,
            }
            if self.look().await? != self.version {
                return Err(Error::Replaced);
            }
            // The condition holds, so this store does not understand conditions.
            self.put(&payload, PutMode::Overwrite).await
        })
    }

    async fn put(&self, payload: &PutPayload, mode: PutMode) -> Result<()> {
        let store = self.origin.client.store()?;
        let attempt = |timeout| {
            within(timeout, store.put_opts(&self.key, payload.clone(), mode.clone().into()))
        };
        Attempts::new(&self.origin).run(self.origin.settings.deadline / 2, attempt).await.map(drop)
    }
}

/// Makes `bytes` the object at `url`, unless that has other bytes.
pub fn create_new(url: &Path, bytes: &[u8]) -> Result<()> {
    match Stamp::absent(url)?.replace(bytes.to_vec()) {
        Err(Error::Replaced) => {}
        result => return result,
    }
    // The object may be our own, from an attempt whose answer was lost.
    let (_, start) = Object::open(url, bytes.len() + 1)?;
    if start == bytes {
        return Ok(());
    }
    Err(error::remote(AlreadyExists, None, "an object with other bytes is there already"))
}

fn may_be_the_condition(error: &Error) -> bool {
    match error {
        Error::Remote { status: Some(status), .. } => matches!(status, 304 | 400 | 404 | 412 | 501),
        _ => matches!(error, Error::Replaced) || error.kind() == Unsupported,
    }
}

impl fmt::Debug for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stamp").field("version", &self.version).finish_non_exhaustive()
    }
}
