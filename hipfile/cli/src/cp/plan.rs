//! Lists what a copy is to make, and refuses a bad one before anything has been written.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hipfile::RegisteredFile;
use hipfile::internals::{Listing, list_with_folders};
use hipfile::remote::{self, Listed, is_url, redact};
use walkdir::WalkDir;

use super::copier::status_of;
use super::models::Folder;
use crate::url::{self, Found, Url};

/// Objects have no permissions, so their copies get all that the umask allows.
const NEW_FILE_MODE: u32 = 0o666;
const NEW_FOLDER_MODE: u32 = 0o777;

/// One file or folder to copy.
pub(super) struct Item {
    pub(super) src: PathBuf,
    pub(super) dst: PathBuf,
    /// The original's permissions.
    pub(super) mode: u32,
    /// A file's length when it was listed.
    pub(super) len: u64,
    /// A file that the plan has had to open. The copy is of that version.
    pub(super) opened: Option<RegisteredFile>,
}

impl Item {
    pub(super) fn of_open(src: PathBuf, dst: PathBuf, file: RegisteredFile) -> Result<Self> {
        let mode = status_of(&src, &file).map_or(NEW_FILE_MODE, |status| status.mode() & 0o777);
        Ok(Self { src, dst, mode, len: file.len()?, opened: Some(file) })
    }

    pub(super) fn open(&self) -> Result<RegisteredFile> {
        Ok(self.opened.clone().map_or_else(|| RegisteredFile::open(&self.src), Ok)?)
    }
}

/// Equal for two names of one file or folder.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    fn of(status: &Metadata) -> Self {
        Self { device: status.dev(), inode: status.ino() }
    }
}

#[derive(Default)]
pub(super) struct Plan {
    /// The local folders to make. Each comes after the one that holds it.
    pub(super) folders: Vec<Item>,
    /// What each folder or prefix holds.
    pub(super) contents: Vec<Folder>,
    /// The files that are no part of a checkpoint, and are not named like an index.
    pub(super) data: Vec<Item>,
    pub(super) indexes: Vec<Item>,
    /// Whether either side is a URL.
    pub(super) is_remote: bool,
    /// Each of the local originals, none of which may be written.
    originals: HashMap<Identity, PathBuf>,
}

impl Plan {
    pub(super) fn new(src: &Path, dst: &Path) -> Result<Self> {
        let is_folder = if is_url(dst) { url::is_prefix(dst) } else { dst.is_dir() };
        let dst = match own_name(src) {
            Some(name) if is_folder => join(dst, &name)?,
            _ => dst.into(),
        };
        let mut plan = Self { is_remote: is_url(src) || is_url(&dst), ..Self::default() };
        if is_url(src) {
            plan.add_url(src, dst)?;
        } else if src.is_dir() {
            plan.add_tree(src, &dst)?;
        } else {
            plan.add_file(src, dst)?;
        }
        plan.folders.retain(|folder| !is_url(&folder.dst));
        Ok(plan)
    }

    /// Refuses a copy that would write over an original, or that cannot be made.
    pub(super) fn check(&self) -> Result<()> {
        self.folders.iter().try_for_each(|folder| self.check_folder(folder))?;
        self.files().try_for_each(|file| self.check_file(file))
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Item> {
        let models = self.contents.iter().flat_map(|folder| &folder.models);
        self.data.iter().chain(&self.indexes).chain(models.flat_map(|model| model.files.values()))
    }

    /// Adds the files of a tree, whose local ones have not been looked at yet.
    fn add_listed(&mut self, files: Vec<Item>) -> Result<()> {
        let mut by_folder = BTreeMap::<_, BTreeMap<_, _>>::new();
        let mut plain = Vec::new();
        for file in files {
            let parent = |path: &Path| path.parent().unwrap_or(path).to_owned();
            match file.src.file_name().and_then(|name| name.to_str()).map(String::from) {
                Some(name) => {
                    let ends = (parent(&file.src), parent(&file.dst));
                    by_folder.entry(ends).or_default().insert(name, file);
                }
                None => plain.push(file),
            }
        }
        for ((src, dst), mut files) in by_folder {
            let folder = Folder::new(&src, &dst, &mut files)?;
            for model in folder.models.iter().filter(|_| !is_url(&src)) {
                let names = model.files.keys().map(String::as_str).chain([model.layout.record()]);
                // A save may have deleted one since it was opened.
                let identify = |path: PathBuf| Some((Identity::of(&path.metadata().ok()?), path));
                self.originals.extend(names.filter_map(|name| identify(src.join(name))));
            }
            self.contents.push(folder);
            plain.extend(files.into_values());
        }
        for file in plain {
            if is_url(&file.src) {
                self.push_file(file)
            } else {
                self.add_file(&file.src, file.dst)?
            }
        }
        Ok(())
    }

    fn push_file(&mut self, file: Item) {
        let list = if is_index(&file.src) { &mut self.indexes } else { &mut self.data };
        list.push(file);
    }

    fn add_url(&mut self, src: &Path, dst: PathBuf) -> Result<()> {
        let src = without_final_dot(src);
        if url::is_prefix(src) {
            return self.add_prefix(src, list_with_folders(src)?, &dst);
        }
        match url::find(src)? {
            Found::Prefix(listed) => self.add_prefix(src, listed, &dst),
            Found::Object(object) => {
                self.push_file(Item::of_open(src.into(), dst, object)?);
                Ok(())
            }
        }
    }

    fn add_prefix(&mut self, src: &Path, listed: Listing, dst: &Path) -> Result<()> {
        let shown = redact(src);
        ensure!(!listed.is_empty(), "there is no object under {shown:?}");
        let Listing { objects, folders } = listed;
        // Leaving such an object out would make an incomplete copy look whole.
        if let Some(odd) = objects.iter().find(|object| remote::join(src, &object.name).is_err()) {
            bail!(
                "{shown:?} lists {:?}, which cannot be copied: it has an empty part, a . or .., or \
                 a control character",
                odd.name
            );
        }
        let folder = |src, dst| Item { src, dst, mode: NEW_FOLDER_MODE, len: 0, opened: None };
        self.folders.push(folder(src.into(), dst.into()));
        for name in &folders {
            // An odd marker holds nothing that could be lost.
            let Ok(url) = remote::join(src, name) else { continue };
            self.folders.push(folder(url, join(dst, name.as_ref())?));
        }
        let mut files = Vec::new();
        for Listed { name, len, .. } in objects {
            let url = remote::join(src, &name)?;
            ensure!(
                is_url(dst) || !folders.contains(&name),
                "{:?} is both an object and a prefix, and a folder cannot hold both",
                redact(url)
            );
            let copy = join(dst, name.as_ref())?;
            let ends = Url::parse(&copy).zip(Url::parse(src));
            let is_inside = ends.is_some_and(|(copy, prefix)| copy.is_under(&prefix));
            ensure!(!is_inside, "cannot copy {shown:?} into itself, as {:?}", redact(dst));
            // If a save replaces an index from now on, the copy fails. It does not end with an index
            // whose shards were never listed.
            let opened = is_index(&url).then(|| RegisteredFile::open(&url)).transpose()?;
            files.push(Item { src: url, dst: copy, mode: NEW_FILE_MODE, len, opened });
        }
        self.add_listed(files)
    }

    /// Links are followed, since a model in a hub's cache is a folder of them.
    fn add_tree(&mut self, src: &Path, dst: &Path) -> Result<()> {
        let mut files = Vec::new();
        for entry in WalkDir::new(src).follow_links(true).sort_by_file_name() {
            let entry = entry.map_err(|cause| anyhow!("cannot copy {src:?}: {cause}"))?;
            let (from, kind) = (entry.path(), entry.file_type());
            let to = match entry.depth() {
                0 => dst.into(),
                _ => join(dst, from.strip_prefix(src)?)?,
            };
            if entry.depth() == 0 || kind.is_dir() {
                let folder = self.note_original(from, to, 0)?;
                self.folders.push(folder);
            } else {
                ensure!(kind.is_file(), "{from:?} is not a regular file");
                files.push(Item { src: from.into(), dst: to, mode: 0, len: 0, opened: None });
            }
        }
        self.add_listed(files)
    }

    fn add_file(&mut self, src: &Path, dst: PathBuf) -> Result<()> {
        let len = RegisteredFile::open(src)?.len()?;
        let file = self.note_original(src, dst, len)?;
        self.push_file(file);
        Ok(())
    }

    fn note_original(&mut self, src: &Path, dst: PathBuf, len: u64) -> Result<Item> {
        let status = fs::metadata(src).with_context(|| format!("cannot read {src:?}"))?;
        self.originals.insert(Identity::of(&status), src.into());
        Ok(Item { src: src.into(), dst, mode: status.mode() & 0o777, len, opened: None })
    }

    fn original_at(&self, path: &Path) -> Option<&PathBuf> {
        self.originals.get(&Identity::of(&fs::metadata(path).ok()?))
    }

    fn check_folder(&self, Item { src, dst, .. }: &Item) -> Result<()> {
        let is_free = fs::symlink_metadata(dst).is_err();
        ensure!(is_free || dst.is_dir(), "{:?} is a directory, and {dst:?} is not", redact(src));
        // The folder may not exist yet, and then lies in the nearest one that does.
        let absolute = path::absolute(dst)?;
        let nearest = absolute.ancestors().find_map(|folder| fs::canonicalize(folder).ok());
        let mut around = nearest.iter().flat_map(|folder| folder.ancestors());
        match around.find_map(|folder| self.original_at(folder)) {
            Some(original) => Err(anyhow!("cannot copy {original:?} into itself, as {dst:?}")),
            None => Ok(()),
        }
    }

    fn check_file(&self, Item { src, dst, .. }: &Item) -> Result<()> {
        if let Some(copy) = Url::parse(dst) {
            let is_same = Url::parse(src) == Some(copy);
            ensure!(!is_same, "{:?} and {:?} are the same object", redact(src), redact(dst));
            return Ok(());
        }
        ensure!(dst.is_file() || !dst.exists(), "{dst:?} is not a regular file");
        ensure!(!ends_with(dst, "/"), "there is no folder {dst:?}");
        match self.original_at(dst) {
            Some(original) => Err(anyhow!("{original:?} and {dst:?} are the same file")),
            None => Ok(()),
        }
    }
}

pub(super) fn is_index(path: &Path) -> bool {
    ends_with(path, ".index.json") || ends_with(path, "/.metadata")
}

/// The place of `name` in a folder or under a prefix.
fn join(folder: &Path, name: &Path) -> Result<PathBuf> {
    if !is_url(folder) {
        return Ok(folder.join(name));
    }
    let key = name.to_str().with_context(|| format!("{name:?} is not UTF-8, as a key must be"))?;
    Ok(remote::join(folder, key)?)
}

/// The name that a copy gets inside a folder. `FOLDER/.` has none, and nor has a bucket.
fn own_name(src: &Path) -> Option<PathBuf> {
    if let Some(url) = Url::parse(src) {
        return url.name().map(PathBuf::from);
    }
    let is_contents = ends_with(src, "/.") || ends_with(src, "/./");
    src.file_name().filter(|_| !is_contents).map(PathBuf::from)
}

/// Turns `PREFIX/.` into `PREFIX/`, since a key cannot have a dot for a part.
fn without_final_dot(url: &Path) -> &Path {
    let text = url.to_str().filter(|text| text.ends_with("/.") || text.ends_with("/./"));
    text.and_then(|text| text.rsplit_once('.')).map_or(url, |(prefix, _)| prefix.as_ref())
}

/// [`Path::ends_with`] compares whole components, and drops a final `/` or `/.`.
fn ends_with(path: &Path, ending: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes())
}
