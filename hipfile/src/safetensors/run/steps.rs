//! Which of a run's steps to resume from, and which to remove. Each is a distributed checkpoint.

use std::collections::BTreeSet;
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hipfile_core::base::error;

use super::Resumed;
use super::history::{self, History};
use crate::checkpoint::{Directory, Layout, Record, directory, distributed};
use crate::safetensors::Checking;
use crate::safetensors::catalog::Catalog;
use crate::safetensors::verify::is_damage;
use crate::{Device, Error, Result};

/// The steps in a folder or under a prefix.
#[derive(Clone, Debug)]
pub struct Steps(Arc<dyn Directory>);

/// What a step's folder holds.
#[derive(Debug)]
pub enum Found {
    /// Nothing, or the files of a save that never ended.
    Unfinished,
    /// A checkpoint that lacks a file, or has a damaged header.
    Damaged(Error),
    /// One whose headers are sound. Only reading it can tell whether its bytes are.
    Whole(Catalog),
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok().filter(|step| name_of(*step) == name)
}

fn name_of(step: u64) -> String {
    format!("step-{step}")
}

impl Steps {
    /// Nothing is read or made yet.
    pub fn new(path: &Path) -> Result<Self> {
        directory(path).map(Self)
    }

    /// The steps at `path`, if a run has saved there.
    pub fn find(path: &Path) -> Option<Self> {
        let has_history = |steps: &Self| matches!(steps.0.read(history::NAME, 1), Ok(Some(_)));
        Self::new(path).ok().filter(has_history)
    }

    /// The folder or the prefix.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The same of one step.
    pub fn path_of(&self, step: u64) -> Result<PathBuf> {
        self.0.path_of(&name_of(step))
    }

    /// Every step that is there or should be, the newest first.
    fn numbers(&self, history: &History) -> Result<Vec<u64>> {
        let mut steps: BTreeSet<_> =
            self.0.folders()?.iter().filter_map(|it| step_of(it)).collect();
        steps.extend(history.steps.keys());
        Ok(steps.into_iter().rev().collect())
    }

    /// Opens each step in turn, the newest first.
    pub fn each(&self) -> Result<impl Iterator<Item = Result<(u64, Found)>>> {
        let history = History::read(&*self.0)?;
        let steps = self.numbers(&history)?.into_iter();
        Ok(steps.map(move |step| self.open(step, &history).map(|found| (step, found))))
    }

    fn open(&self, step: u64, history: &History) -> Result<Found> {
        let path = self.path_of(step)?;
        let names = directory(&path)?.names()?;
        let layout = Layout::Manifest;
        if !names.contains(layout.record()) {
            let has_ended = matches!(history.steps.get(&step), Some(Some(_)));
            if !has_ended && names.iter().all(|name| layout.is_generated(name)) {
                return Ok(Found::Unfinished);
            }
            let reason = match names.is_empty() {
                true => "it was saved, and is gone".to_owned(),
                false => format!("it has no {}", layout.record()),
            };
            return Ok(Found::Damaged(error::file("load", path, error::corrupt("step", reason))));
        }
        let open = || {
            let catalog = Catalog::open(&path)?;
            catalog.values()?;
            catalog.stored().try_for_each(|it| it.info.checksums(Checking::Auto).map(drop))?;
            Ok::<_, Error>(catalog)
        };
        match open() {
            Ok(catalog) => Ok(Found::Whole(catalog)),
            Err(cause) if is_damage(&cause) || cause.kind() == NotFound => {
                Ok(Found::Damaged(cause))
            }
            Err(cause) => Err(cause),
        }
    }

    /// Has `load` try each whole step, the newest first, until one does not fail as damaged.
    pub fn resume<T>(
        &self,
        mut load: impl FnMut(u64, &Catalog) -> Result<T>,
    ) -> Result<Option<Resumed<T>>> {
        let mut passed_over = Vec::new();
        for found in self.each()? {
            match found? {
                (_, Found::Unfinished) => {}
                (step, Found::Damaged(cause)) => passed_over.push((step, cause)),
                (step, Found::Whole(catalog)) => match load(step, &catalog) {
                    Ok(value) => return Ok(Some(Resumed { step, value, passed_over })),
                    Err(cause) if is_damage(&cause) => {
                        self.note_damage(step, &catalog);
                        passed_over.push((step, cause));
                    }
                    Err(cause) => return Err(cause),
                },
            }
        }
        if passed_over.is_empty() {
            return Ok(None);
        }
        let each: Vec<_> =
            passed_over.iter().map(|(step, why)| format!("step {step}: {why}")).collect();
        let reason = format!(
            "every step is damaged; to start afresh, remove the folder or use another. {}",
            each.join("; ")
        );
        Err(error::file("resume", self.path(), error::corrupt("run", reason)))
    }

    /// Whoever cannot write this down cannot save or remove anything either.
    fn note_damage(&self, step: u64, catalog: &Catalog) {
        let id = catalog.save_id.clone().unwrap_or_default();
        let _ = History::update(&*self.0, |history| _ = history.damaged.insert(step, id.clone()));
    }

    /// Whether a step could be resumed from, as far as is known. Its bytes are read only if one of its
    /// files has been changed since its save.
    fn is_sound(&self, step: u64, catalog: &Catalog, history: &History) -> Result<bool> {
        if history.damaged.get(&step) == catalog.save_id.as_ref() {
            return Ok(false);
        }
        let folder = directory(&self.path_of(step)?)?;
        let saved_at = folder.modified(Layout::Manifest.record());
        let files =
            Record::read(&*folder, &Layout::Manifest)?.map(|it| it.files()).unwrap_or_default();
        if files.iter().all(|name| folder.modified(name) <= saved_at) {
            return Ok(true);
        }
        Ok(catalog.verify(&Device::host()?, drop)?.damage.is_empty())
    }

    /// Whether the run has written what the step's folder holds.
    fn owns(&self, step: u64, history: &History) -> Result<bool> {
        let path = self.path_of(step)?;
        // A link is the user's, who has moved the step elsewhere to keep it.
        let Some(saved) = history.steps.get(&step).filter(|_| !path.is_symlink()) else {
            return Ok(false);
        };
        let present = Record::read_sound(&*directory(&path)?, &Layout::Manifest)?;
        Ok(match (saved, present) {
            (Some(_), Some(record)) => record.save_id() == *saved,
            (None, None) => matches!(self.open(step, history)?, Found::Unfinished),
            // Its manifest has been lost, or the run was killed just after it wrote that.
            (Some(_), None) | (None, Some(_)) => true,
        })
    }

    /// Claims `step`, which may then be saved over whatever is there.
    pub fn begin(&self, step: u64) -> Result<()> {
        let history = History::read(&*self.0)?;
        for later in self.numbers(&history)?.into_iter().take_while(|later| *later > step) {
            if let Found::Whole(catalog) = self.open(later, &history)?
                && self.is_sound(later, &catalog, &history)?
            {
                let reason = format!(
                    "{step} is before {later}, which the run has and would resume from; \
                     resume first, remove the later steps, or use another folder"
                );
                return Err(error::invalid("step", reason));
            }
        }
        if !self.owns(step, &history)? && !matches!(self.open(step, &history)?, Found::Unfinished) {
            let reason = format!("{} is there, and this run did not write it", name_of(step));
            return Err(error::remote(AlreadyExists, None, reason));
        }
        History::update(&*self.0, |history| _ = history.steps.insert(step, None))
    }

    /// Notes that `step` is durable, and removes what that outdates. `None` keeps every step.
    pub fn finish(&self, step: u64, keep: Option<usize>) -> Result<()> {
        let Found::Whole(catalog) = self.open(step, &History::default())? else {
            return Err(error::corrupt("step", format!("{step} cannot be opened after its save")));
        };
        History::update(&*self.0, |history| {
            history.steps.insert(step, catalog.save_id.clone());
            history.damaged.remove(&step);
        })?;
        let action = "remove old steps, though the new one is saved, from";
        self.prune(step, keep).map_err(|cause| error::file(action, self.path(), cause))
    }

    fn prune(&self, newest: u64, keep: Option<usize>) -> Result<()> {
        let history = History::read(&*self.0)?;
        let mut kept = 1;
        let mut gone = BTreeSet::new();
        for (&step, saved) in history.steps.range(..newest).rev() {
            let path = self.path_of(step)?;
            let is_needed = keep.is_none_or(|keep| kept < keep);
            if saved.is_none() {
                distributed::remove_draft(&path);
            } else if keep.is_none() {
                continue;
            }
            if !self.owns(step, &history)? {
                gone.insert(step);
                continue;
            }
            match is_needed.then(|| self.open(step, &history)).transpose()? {
                Some(Found::Whole(it)) => kept += usize::from(self.is_sound(step, &it, &history)?),
                Some(Found::Damaged(_)) => {}
                Some(Found::Unfinished) | None => {
                    distributed::remove(&path, saved.is_some())?;
                    gone.insert(step);
                }
            }
        }
        if gone.is_empty() {
            return Ok(());
        }
        History::update(&*self.0, |history| {
            history.steps.retain(|step, _| !gone.contains(step));
            history.damaged.retain(|step, _| !gone.contains(step));
        })
    }
}
