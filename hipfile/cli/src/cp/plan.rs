//! Lists what a copy is to make, and refuses a bad one before anything has been written.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hipfile::RegisteredFile;
use walkdir::WalkDir;

/// One file or folder to copy.
pub(super) struct Item {
    pub(super) src: PathBuf,
    pub(super) dst: PathBuf,
    /// The original's permissions.
    pub(super) mode: u32,
    /// A file's length when it was listed.
    pub(super) len: u64,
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
    /// Each comes after the one that holds it.
    pub(super) folders: Vec<Item>,
    pub(super) files: Vec<Item>,
    /// Each of the originals, none of which may be written.
    originals: HashMap<Identity, PathBuf>,
}

impl Plan {
    pub(super) fn new(src: &Path, dst: &Path) -> Result<Self> {
        let dst = match own_name(src) {
            Some(name) if dst.is_dir() => dst.join(name),
            _ => dst.into(),
        };
        let mut plan = Self::default();
        if src.is_dir() {
            plan.add_tree(src, &dst)?;
        } else {
            plan.add_file(src, dst)?;
        }
        plan.folders.iter().try_for_each(|folder| plan.check_folder(folder))?;
        plan.files.iter().try_for_each(|file| plan.check_file(file))?;
        // An index goes last, so that a copy which stops half way has none that names absent shards.
        plan.files.sort_by_key(|file| ends_with(&file.src, ".index.json"));
        Ok(plan)
    }

    /// Links are followed, since a model in a hub's cache is a folder of them.
    fn add_tree(&mut self, src: &Path, dst: &Path) -> Result<()> {
        for entry in WalkDir::new(src).follow_links(true).sort_by_file_name() {
            let entry = entry.map_err(|cause| anyhow!("cannot copy {src:?}: {cause}"))?;
            let (from, kind) = (entry.path(), entry.file_type());
            let to = match entry.depth() {
                0 => dst.into(),
                _ => dst.join(from.strip_prefix(src)?),
            };
            if entry.depth() == 0 || kind.is_dir() {
                let folder = self.note_original(from, to, 0)?;
                self.folders.push(folder);
            } else {
                ensure!(kind.is_file(), "{from:?} is not a regular file");
                self.add_file(from, to)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, src: &Path, dst: PathBuf) -> Result<()> {
        let len = RegisteredFile::open(src)?.len()?;
        let file = self.note_original(src, dst, len)?;
        self.files.push(file);
        Ok(())
    }

    fn note_original(&mut self, src: &Path, dst: PathBuf, len: u64) -> Result<Item> {
        let status = fs::metadata(src).with_context(|| format!("cannot read {src:?}"))?;
        self.originals.insert(Identity::of(&status), src.into());
        Ok(Item { src: src.into(), dst, mode: status.mode() & 0o777, len })
    }

    fn original_at(&self, path: &Path) -> Option<&PathBuf> {
        self.originals.get(&Identity::of(&fs::metadata(path).ok()?))
    }

    fn check_folder(&self, Item { src, dst, .. }: &Item) -> Result<()> {
        let is_free = fs::symlink_metadata(dst).is_err();
        ensure!(is_free || dst.is_dir(), "{src:?} is a directory, and {dst:?} is not");
        // The folder may not exist yet, and then lies in the nearest one that does.
        let absolute = path::absolute(dst)?;
        let nearest = absolute.ancestors().find_map(|folder| fs::canonicalize(folder).ok());
        let mut around = nearest.iter().flat_map(|folder| folder.ancestors());
        match around.find_map(|folder| self.original_at(folder)) {
            Some(original) => Err(anyhow!("cannot copy {original:?} into itself, as {dst:?}")),
            None => Ok(()),
        }
    }

    fn check_file(&self, Item { dst, .. }: &Item) -> Result<()> {
        ensure!(dst.is_file() || !dst.exists(), "{dst:?} is not a regular file");
        ensure!(!ends_with(dst, "/"), "there is no folder {dst:?}");
        match self.original_at(dst) {
            Some(original) => Err(anyhow!("{original:?} and {dst:?} are the same file")),
            None => Ok(()),
        }
    }
}

/// The name that a copy gets inside a folder. `FOLDER/.` has none.
fn own_name(src: &Path) -> Option<&Path> {
    let is_contents = ends_with(src, "/.") || ends_with(src, "/./");
    src.file_name().filter(|_| !is_contents).map(Path::new)
}

/// [`Path::ends_with`] compares whole components, and drops a final `/` or `/.`.
fn ends_with(path: &Path, ending: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes())
}
