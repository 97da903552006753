//! Sorts the objects under a prefix into files and folders.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use hipfile::RegisteredFile;
use hipfile::internals::{REMOTE_THREADS, try_map};
use hipfile::remote::{self, Listed, redact};

use super::plan::is_index;

pub(super) struct Object {
    /// Its key, less the prefix. It leads down from a folder, and nowhere else.
    pub(super) name: String,
    pub(super) url: PathBuf,
    pub(super) len: u64,
    pub(super) opened: OnceLock<RegisteredFile>,
}

pub(super) struct Tree {
    pub(super) objects: Vec<Object>,
    /// Each comes after the one that holds it.
    pub(super) folders: BTreeSet<String>,
}

impl Tree {
    pub(super) fn new(prefix: &Path, listed: Vec<Listed>) -> Result<Self> {
        let mut objects = Vec::new();
        let mut folders = BTreeSet::new();
        for Listed { name, len, .. } in listed {
            let leads_down = |part| matches!(part, Component::Normal(_));
            ensure!(
                Path::new(&name).components().all(leads_down),
                "{:?} lists {name:?}, whose copy would lie outside the target",
                redact(prefix)
            );
            folders.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()));
            let url = remote::join(prefix, &name)?;
            objects.push(Object { name, url, len, opened: OnceLock::new() });
        }

        // A console marks a folder with an empty object whose key ends in a slash. A listing drops
        // that slash, so a marker is known by the objects under it, or by not opening.
        objects.retain(|object| object.len > 0 || !folders.contains(&object.name));
        // An object and a marker may have one name, and then both would open the object.
        objects.sort_by(|one, other| one.name.cmp(&other.name).then(other.len.cmp(&one.len)));
        objects.dedup_by(|later, earlier| later.name == earlier.name);
        try_map(&objects, REMOTE_THREADS, Object::open_early)?;
        let is_marker = |object: &mut Object| object.len == 0 && object.opened.get().is_none();
        folders.extend(objects.extract_if(.., is_marker).map(|marker| marker.name));
        Ok(Self { objects, folders })
    }
}

impl Object {
    /// An index is opened now too. If a save replaces it meanwhile, the copy then fails, and does
    /// not end with an index whose shards were never listed.
    fn open_early(&self) -> Result<()> {
        if self.len > 0 && !is_index(&self.url) {
            return Ok(());
        }
        match RegisteredFile::open(&self.url) {
            Ok(file) => _ = self.opened.set(file),
            Err(error) if self.len == 0 && error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
