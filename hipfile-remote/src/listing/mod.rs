//! Listing and deleting objects.

mod page;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use hipfile_core::base::error::Result;
use object_store::list::PaginatedListOptions;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use self::page::Page;
use crate::client::{Client, Cloud, CloudStore};
use crate::failure::Failure;
use crate::health::Health;
use crate::location::{Key, Location};
use crate::origin::Origin;
use crate::retry::Attempts;
use crate::watchdog;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Objects whose names have no slash, and the folders beside them.
    Top,
    /// All of them.
    All,
}

/// What lies under a prefix.
#[derive(Debug)]
pub struct Listing {
    /// In the order of their names. Markers of folders are left out.
    pub objects: Vec<Listed>,
    /// Each folder that has an object or a marker, with no slash at its end.
    pub folders: BTreeSet<String>,
}

impl Listing {
    /// Whether there is neither an object nor a folder.
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.folders.is_empty()
    }

    /// Consoles mark a folder with an empty object whose key ends in a slash, and some mounts with one
    /// that has the folder's own name.
    fn of(found: BTreeMap<String, u64>, prefix: &str) -> Self {
        let under_prefix = |(key, len): (String, u64)| {
            Some(Listed { name: key.strip_prefix(prefix)?.to_owned(), len })
        };
        let mut objects: Vec<_> = found.into_iter().filter_map(under_prefix).collect();
        let mut folders = BTreeSet::new();
        for Listed { name, .. } in &objects {
            folders.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()));
        }
        objects.retain(|Listed { name, len }| {
            let is_marker = *len == 0 && (name.ends_with('/') || folders.contains(name));
            !is_marker && !name.is_empty()
        });
        Self { objects, folders }
    }
}

/// Lists `prefix`. A name is given as it is, even if no URL of ours can have it.
pub fn list(prefix: &Path, depth: Depth) -> Result<Listing> {
    let location = Location::parse(prefix)?;
    let origin = Origin::of(&location)?;
    origin.client.check_is_store()?;
    origin.network.run(async move {
        let key = location.key()?;
        let prefix = if key.is_root() { String::new() } else { format!("{key}/") };
        let found = match &origin.client {
            Client::Cloud(cloud) => list_by_pages(cloud, &origin.health, &prefix, depth).await?,
            _ => {
                let timeout = origin.health.deadline;
                origin.request(timeout, |store| list_at_once(store, key, depth)).await?
            }
        };
        Ok(Listing::of(found, &prefix))
    })
}

/// Gives each key's length. Each page has attempts, and a deadline, of its own.
async fn list_by_pages(
    cloud: &Cloud,
    health: &Health,
    prefix: &str,
    depth: Depth,
) -> Result<BTreeMap<String, u64>> {
    let mut found = BTreeMap::new();
    let mut tokens = HashSet::new();
    let mut options = PaginatedListOptions {
        delimiter: (depth == Depth::Top).then_some("/".into()),
        ..PaginatedListOptions::default()
    };
    loop {
        let attempt = || cloud.call(|store| fetch_page(store, prefix, options.clone()));
        let Page { objects, next } =
            Attempts::new(health).run(health.metadata_timeout(), attempt).await?;
        let is_known = |object: &Listed| found.contains_key(&object.name);
        // A server may name one folder on several pages.
        let mut files = objects.iter().filter(|object| !object.name.ends_with('/')).peekable();
        let is_repeated = files.peek().is_some() && files.all(is_known);
        found.extend(objects.into_iter().map(|object| (object.name, object.len)));
        let Some(token) = next else { return Ok(found) };
        if is_repeated || !tokens.insert(token.clone()) {
            return Err(Failure::wrong_answer("the listing's pages go round in a loop").error);
        }
        options.page_token = Some(token);
    }
}

async fn fetch_page(
    store: Arc<dyn CloudStore>,
    prefix: &str,
    options: PaginatedListOptions,
) -> Result<Page, Failure> {
    let listed = store.list_paginated(Some(prefix).filter(|it| !it.is_empty()), options).await;
    match (watchdog::outcome(), listed) {
        (Some(Ok(reply)), _) if reply.status.is_success() => Page::parse(&reply.body),
        (_, Err(cause)) => Err(cause.into()),
        (_, Ok(_)) => Err(Failure::wrong_answer("the listing had no answer")),
    }
}

/// The same from a user's store, which turns the pages itself.
async fn list_at_once(
    store: Arc<dyn ObjectStore>,
    prefix: &Key,
    depth: Depth,
) -> object_store::Result<BTreeMap<String, u64>> {
    let prefix = Some(prefix).filter(|prefix| !prefix.is_root());
    let (objects, folders) = match depth {
        Depth::Top => {
            let listed = store.list_with_delimiter(prefix).await?;
            (listed.objects, listed.common_prefixes)
        }
        Depth::All => {
            let objects = store.list(prefix).inspect(|_| watchdog::note_progress());
            (objects.try_collect().await?, Vec::new())
        }
    };
    let objects = objects.into_iter().map(|meta: ObjectMeta| (meta.location.into(), meta.size));
    Ok(objects.chain(folders.into_iter().map(|folder| (format!("{folder}/"), 0))).collect())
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
    let key = location.key()?;
    let delete = |store: Arc<dyn ObjectStore>| async move { store.delete(key).await };
    match origin.request(origin.health.metadata_timeout(), delete).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
