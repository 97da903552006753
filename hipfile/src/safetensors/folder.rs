//! Finds the model in a folder. Where a folder could mean two models, it is refused: a wrong guess
//! would load other weights without a word.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind::{NotFound, PermissionDenied, Unsupported};
use std::path::{Component, Path, PathBuf};

use hipfile_core::base::{error, url};

use super::header::Content;
use super::names::{self, Role};
use super::parsed::{self, ParsedFile};
use crate::{Error, Result, objects};

/// These two names come before all others.
const USUAL_INDEX: &str = "model.safetensors.index.json";
const USUAL_FILE: &str = "model.safetensors";

/// The most names that an error lists.
const MOST_LISTED: usize = 20;

/// Where a model is.
pub(super) enum Found {
    /// One file, which holds the tensors or is their index.
    File(PathBuf),
    /// The same, which the search has opened already.
    Opened(PathBuf, Box<ParsedFile>),
    /// A complete set of shards with no index, in order.
    Set(Vec<PathBuf>),
}

pub(super) fn find(path: &Path) -> Result<Found> {
    if url::is_url(path) {
        return find_on_server(path);
    }
    if !path.is_dir() {
        return Ok(Found::File(path.to_owned()));
    }
    if let Some(found) = find_among_files(path)? {
        return Ok(found);
    }
    if !path.join("snapshots").is_dir() {
        return Err(no_model(path, entries(path)?));
    }
    let snapshot = current_snapshot(path)?;
    match find_among_files(&snapshot)? {
        Some(found) => Ok(found),
        None => Err(no_model(&snapshot, entries(&snapshot)?)),
    }
}

/// A URL that is not named like a model's file may be one all the same, or be a prefix. The usual
/// places are all tried at once, since each takes a round trip and not every prefix can be listed.
fn find_on_server(url: &Path) -> Result<Found> {
    let shown = url::redact(url.into());
    let shown = shown.to_string_lossy();
    if [".safetensors", ".hipack", ".json"].iter().any(|ending| shown.ends_with(ending)) {
        return Ok(Found::File(url.to_owned()));
    }
    let usual = |name| objects::join(url, name).map_err(|cause| error::file("load", url, cause));
    let (index_url, file_url) = (usual(USUAL_INDEX)?, usual(USUAL_FILE)?);
    let is_prefix = shown.ends_with('/') || shown.matches('/').count() == 2;
    let mut urls = vec![index_url.clone(), file_url.clone()];
    urls.extend((!is_prefix).then(|| url.to_owned()));
    let mut opened: Vec<_> = ParsedFile::open_each(&urls).collect();
    let index = opened.remove(0);
    let file = opened.remove(0);
    let itself = match opened.pop() {
        Some(Ok(parsed)) => return Ok(Found::Opened(url.to_owned(), Box::new(parsed))),
        itself => itself.and_then(Result::err),
    };
    let is_there = |parsed: &Result<ParsedFile>| !parsed.as_ref().is_err_and(may_mean_absent);
    if is_there(&index) {
        let index = Box::new(index?);
        if is_there(&file) {
            check_one_model(url, &index_url, &file_url)?;
        }
        return Ok(Found::Opened(index_url, index));
    }
    let absent = match file {
        Err(cause) if may_mean_absent(&cause) => itself.unwrap_or(cause),
        file => return Ok(Found::Opened(file_url, Box::new(file?))),
    };

    match objects::names(url) {
        Ok(names) if !names.is_empty() => {
            find_by_other_names(url, names.clone())?.ok_or_else(|| no_model(url, names))
        }
        Err(cause) if !matches!(cause.kind(), Unsupported | PermissionDenied) => {
            Err(error::file("load", url, cause))
        }
        _ => Err(absent),
    }
}

/// A server may refuse, and not deny, what it does not have. S3 does so to those who may not list.
fn may_mean_absent(cause: &Error) -> bool {
    let is_refusal = matches!(cause.root_cause(), Error::Remote { status: Some(400..=405), .. });
    is_refusal || matches!(cause.kind(), NotFound | PermissionDenied)
}

fn find_among_files(folder: &Path) -> Result<Option<Found>> {
    let (index, file) = (folder.join(USUAL_INDEX), folder.join(USUAL_FILE));
    // A link that leads nowhere counts, so that a missing download is reported as one.
    match (index.symlink_metadata().is_ok(), file.symlink_metadata().is_ok()) {
        (true, true) => check_one_model(folder, &index, &file).map(|()| Some(Found::File(index))),
        (true, false) => Ok(Some(Found::File(index))),
        (false, true) => Ok(Some(Found::File(file))),
        (false, false) => find_by_other_names(folder, entries(folder)?),
    }
}

/// A folder may have both of the usual names only if the file is one of the index's shards.
fn check_one_model(folder: &Path, index: &Path, file: &Path) -> Result<()> {
    if shards_of(index)?.iter().any(|shard| shard == file) {
        return Ok(());
    }
    let reason = format!(
        "it has both {USUAL_INDEX} and {USUAL_FILE}, which that index does not name; \
         remove the stale one, or open the other by its path"
    );
    Err(refuse(folder, reason))
}

fn find_by_other_names(folder: &Path, entries: Vec<String>) -> Result<Option<Found>> {
    let mut indexes = Vec::new();
    let mut files = Vec::new();
    let mut sets = BTreeMap::<String, Set>::new();
    for name in entries {
        match names::role(&name) {
            Some(Role::Index) => indexes.push(name),
            Some(Role::Whole) => files.push(name),
            Some(Role::Shard { set, number, count }) => {
                let empty = Set { count, shards: BTreeMap::new() };
                sets.entry(set).or_insert(empty).shards.insert(number, folder.join(name));
            }
            None => {}
        }
    }
    // What an index names is part of that model, and no rival to it.
    for index in &indexes {
        let named = shards_of(&folder.join(index))?;
        files.retain(|file| !named.contains(&folder.join(file)));
        sets.retain(|_, set| !set.shards.values().all(|shard| named.contains(shard)));
    }
    let candidates: Vec<_> = indexes.iter().chain(&files).chain(sets.keys()).cloned().collect();
    if candidates.len() > 1 {
        let reason = format!("it has several models: {}; open one by its path", list(&candidates));
        return Err(refuse(folder, reason));
    }
    let Some((name, set)) = sets.pop_first() else {
        return Ok(candidates.first().map(|name| Found::File(folder.join(name))));
    };
    if let Some(number) = set.first_missing() {
        let reason = format!("it has no index, and shard {number} of {name:?} is missing");
        return Err(refuse(folder, reason));
    }
    Ok(Some(Found::Set(set.shards.into_values().collect())))
}

/// The files whose names say that they are shards of one model.
struct Set {
    count: u32,
    /// By number. A few publishers have a shard 0 as well as 1 to `count`.
    shards: BTreeMap<u32, PathBuf>,
}

impl Set {
    fn first_missing(&self) -> Option<u32> {
        (1..=self.count).find(|number| !self.shards.contains_key(number))
    }
}

/// The paths of the files that an index names.
fn shards_of(index: &Path) -> Result<Vec<PathBuf>> {
    Ok(match ParsedFile::open(index)?.content {
        // A name that leaves the prefix is refused when the index is opened as a model.
        Content::Index(shards) => {
            shards.keys().flat_map(|name| parsed::sibling(index, name)).collect()
        }
        Content::Tensors { .. } | Content::Packed { .. } => Vec::new(),
    })
}

/// A hub's cache keeps each revision of a model in `snapshots`, and `refs/main` names the current
/// one. A model that was fetched by its revision has no such file.
fn current_snapshot(folder: &Path) -> Result<PathBuf> {
    let snapshots = folder.join("snapshots");
    let revisions = entries(&snapshots)?;
    let main = folder.join("refs/main");
    let reason = if main.is_file() {
        let text = fs::read_to_string(&main)
            .map_err(|cause| error::file("load", &*main, error::os("read", cause)))?;
        let revision = Path::new(text.trim());
        let is_one_name =
            matches!(revision.components().collect::<Vec<_>>()[..], [Component::Normal(_)]);
        if is_one_name && snapshots.join(revision).is_dir() {
            return Ok(snapshots.join(revision));
        }
        "refs/main names none of its snapshots"
    } else if let [only] = &revisions[..] {
        return Ok(snapshots.join(only.trim_end_matches('/')));
    } else {
        "it has no refs/main to choose among its snapshots"
    };
    Err(refuse(folder, format!("{reason}: {}", list(&revisions))))
}

/// The names in a folder, in order, less the hidden ones. Those of folders end in a slash.
fn entries(folder: &Path) -> Result<Vec<String>> {
    let fail = |cause| error::file("load", folder, error::os("readdir", cause));
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(fail)? {
        let entry = entry.map_err(fail)?;
        let mut name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') {
            continue;
        }
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            name.push('/');
        }
        names.push(name);
    }
    names.sort();
    Ok(names)
}

fn no_model(folder: &Path, mut names: Vec<String>) -> Error {
    // What may be weights comes first, as the list may be cut.
    names.sort_by_key(|name| !(name.ends_with(".safetensors") || names::is_pickle(name)));
    let mut reason = format!(
        "it has no {USUAL_INDEX} or {USUAL_FILE}, nor a model by another known name; it holds {}",
        list(&names)
    );
    if let Some(pickle) = names.iter().find(|name| names::is_pickle(name)) {
        reason += &format!("; {pickle:?} is named like a PyTorch pickle, which needs converting");
    }
    refuse(folder, reason)
}

fn list(names: &[String]) -> String {
    let quoted: Vec<_> = names.iter().take(MOST_LISTED).map(|name| format!("{name:?}")).collect();
    match names.len() - quoted.len() {
        _ if names.is_empty() => "nothing".to_owned(),
        0 => quoted.join(", "),
        more => format!("{} and {more} more", quoted.join(", ")),
    }
}

fn refuse(folder: &Path, reason: String) -> Error {
    error::file("load", folder, error::invalid("model folder", reason))
}
