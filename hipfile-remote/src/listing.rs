//! Listing and deleting objects.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use hipfile_core::base::error::Result;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::failure::Failure;
use crate::location::{Key, Location};
use crate::origin::Origin;
use crate::retry::{Attempts, within};

/// An object under a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listed {
    /// Its key, less the prefix and the slash after that.
    pub name: String,
    /// Its length in bytes.
    pub len: u64,
}

/// How far a listing goes.
#[derive(Clone, Copy, Debug)]
pub enum Depth {
    /// Objects whose names have no slash.
    Top,
    /// All of them.
    All,
}

/// The objects under `prefix`, in the order of their names.
pub fn list(prefix: &Path, depth: Depth) -> Result<Vec<Listed>> {
    let location = Location::parse(prefix)?;
    let origin = Origin::of(&location)?;
    origin.network.run(async move {
        let store = origin.client.store()?;
        let prefix = location.key()?;
        let attempt = |timeout| list_once(&**store, prefix, depth, timeout);
        let found = Attempts::new(&origin).run(origin.metadata_timeout(), attempt).await?;
        let listed = |meta: ObjectMeta| {
            let parts: Vec<_> = meta.location.prefix_match(prefix)?.collect();
            let name = parts.iter().map(AsRef::as_ref).collect::<Vec<&str>>().join("/");
            // A console's marker for the prefix itself has no name.
            (!name.is_empty()).then_some(Listed { name, len: meta.size })
        };
        let mut all: Vec<_> = found.into_iter().filter_map(listed).collect();
        all.sort_unstable_by(|first, second| first.name.cmp(&second.name));
        Ok(all)
    })
}

async fn list_once(
    store: &dyn ObjectStore,
    prefix: &Key,
    depth: Depth,
    timeout: Duration,
) -> Result<Vec<ObjectMeta>, Failure> {
    let prefix = Some(prefix).filter(|prefix| !prefix.is_root());
    if let Depth::Top = depth {
        return Ok(within(timeout, store.list_with_delimiter(prefix)).await?.objects);
    }
    let mut pages = store.list(prefix);
    let mut found = Vec::new();
    while let Some(meta) = within(timeout, pages.try_next()).await? {
        found.push(meta);
    }
    Ok(found)
}

/// Deletes as many of the objects as it can, several at once. One that is not there is no error.
pub fn remove(urls: &[PathBuf]) -> Result<()> {
    const AT_ONCE: usize = 32;
    let locate = |url: &PathBuf| {
        let location = Location::of_object(url)?;
        Ok((Origin::of(&location)?, location))
    };
    let objects: Vec<_> = urls.iter().map(locate).collect::<Result<_>>()?;
    let Some(network) = objects.first().map(|(origin, _)| origin.network) else { return Ok(()) };
    let removals: Vec<_> = objects.into_iter().map(|(origin, at)| remove_one(origin, at)).collect();
    network.run(async move {
        let results: Vec<_> = stream::iter(removals).buffer_unordered(AT_ONCE).collect().await;
        results.into_iter().collect()
    })
}

async fn remove_one(origin: Arc<Origin>, location: Location) -> Result<()> {
    let store = origin.client.store()?;
    let key = location.key()?;
    let attempt = |timeout| within(timeout, store.delete(key));
    match Attempts::new(&origin).run(origin.metadata_timeout(), attempt).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
