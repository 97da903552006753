//! Replacing a small object only if nobody else has meanwhile. That stands in for a lock.

use std::fmt;
use std::io::ErrorKind::{AlreadyExists, NotFound, Other, Unsupported};
use std::path::Path;
use std::sync::Arc;

use hipfile_core::base::error::{self, Error, Result};
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload, UpdateVersion};

use crate::location::{Key, Location};
use crate::object::Object;
use crate::origin::Origin;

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
        let head = |store: Arc<dyn ObjectStore>| async move { store.head(&self.key).await };
        match self.origin.request(self.origin.health.metadata_timeout(), head).await {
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
                Err(error) if self.has_lost_race(&error) => return Err(Error::Replaced),
                Err(error) if has_no_conditions(&error) => {}
                result => return result,
            }
            if self.look().await? != self.version {
                return Err(Error::Replaced);
            }
            self.put(&payload, PutMode::Overwrite).await
        })
    }

    /// Such an answer also proves that the store checks conditions.
    fn has_lost_race(&self, error: &Error) -> bool {
        let is_gone = error.kind() == NotFound && self.version.is_some();
        let has_failed =
            matches!(error, Error::Replaced | Error::Remote { status: Some(304 | 412), .. });
        has_failed || is_gone || error.kind() == AlreadyExists
    }

    async fn put(&self, payload: &PutPayload, mode: PutMode) -> Result<()> {
        let put = |store: Arc<dyn ObjectStore>| {
            let (payload, options) = (payload.clone(), mode.clone().into());
            async move { store.put_opts(&self.key, payload, options).await }
        };
        self.origin.request(self.origin.health.deadline / 2, put).await.map(drop)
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

/// Whether a store may have refused a write only for having a condition.
fn has_no_conditions(error: &Error) -> bool {
    let is_bad_request = matches!(error, Error::Remote { status: Some(400), .. });
    error.kind() == Unsupported || (is_bad_request && error.kind() == Other)
}

impl fmt::Debug for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stamp").field("version", &self.version).finish_non_exhaustive()
    }
}
