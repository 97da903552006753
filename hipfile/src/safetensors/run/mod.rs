//! Numbered checkpoints in one folder: saving them, keeping the last few, and resuming.

mod history;
mod steps;

use std::num::NonZero;
use std::path::Path;

use hipfile_core::base::error;

pub use self::steps::{Found, Steps};
use super::catalog::Catalog;
use super::{Checkpoint, Model, SnapshotPool, Target, save};
use crate::checkpoint::NewFile;
use crate::checkpoint::distributed::{Role, Save};
use crate::{Completion, Error, Result, Stream};

/// A training run's checkpoints, as `step-100`, `step-200` and so on in a folder or under a prefix.
///
/// ```
/// use hipfile::safetensors::{Checkpoint, Dtype, LoadPlan, Run, SnapshotPool};
///
/// # let folder = tempfile::tempdir()?;
/// let gpu = hipfile::Device::auto()?;
/// let (weight, stream) = (gpu.alloc::<f32>(1000)?, gpu.stream()?);
/// let pool = SnapshotPool::new(&gpu, 1 << 20, 0)?;
/// let run = Run::new(&folder)?.keep(2)?;
///
/// let resumed = run.resume(|model| {
///     let mut plan = LoadPlan::new(model, &gpu);
///     plan.read(model.get("weight").expect("it was saved"), &weight)?;
///     plan.run()
/// })?;
/// for step in resumed.map_or(0, |resumed| resumed.step + 1)..5 {
///     weight.fill_async(step as f32, &stream)?;
///     let mut checkpoint = Checkpoint::new(&gpu);
///     checkpoint.add("weight", Dtype::F32, &[1000], &weight)?;
///     run.save(step, &checkpoint, &pool, &stream)?;
/// }
/// gpu.synchronize()?; // waits for the saves, and reports a failure
/// # assert_eq!(run.resume(|_| Ok(()))?.unwrap().step, 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Run {
    steps: Steps,
    keep: Option<NonZero<usize>>,
}

/// What [`Run::resume`] has loaded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Resumed<T> {
    /// The step.
    pub step: u64,
    /// What the load returned.
    pub value: T,
    /// The newer steps that are damaged, each with its fault. Tell your user of them.
    pub passed_over: Vec<(u64, Error)>,
}

impl Run {
    /// The run in a folder, or under a prefix. The first save makes the folder.
    ///
    /// # Errors
    /// The path is relative, and the working directory is gone.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { steps: Steps::new(folder.as_ref())?, keep: None })
    }

    /// Keeps only the newest `count` steps. The default is to keep all.
    ///
    /// Older ones are removed once a newer one is durable, and only if this run wrote them. A step
    /// does not count if it is not whole, if it has failed a resume, or if it has been changed on a
    /// disk and fails its checksums. On a prefix, a load of a step that is removed fails.
    ///
    /// # Errors
    /// The count is 0.
    pub fn keep(self, count: usize) -> Result<Self> {
        let refusal = || error::invalid("keep", "a run must keep at least one step");
        Ok(Self { keep: Some(NonZero::new(count).ok_or_else(refusal)?), ..self })
    }

    /// Saves `checkpoint` as `step`, as [`Checkpoint::save_async`] does. The completion ends once the
    /// step is durable and older ones have been removed.
    ///
    /// A step that the run has saved before is replaced. The save fails if the run has a later step
    /// that is sound, or if something else has that step's name.
    ///
    /// # Errors
    /// As for [`Checkpoint::save_async`].
    pub fn save(
        &self,
        step: u64,
        checkpoint: &Checkpoint<'_>,
        pool: &SnapshotPool,
        stream: &Stream,
    ) -> Result<Completion<()>> {
        checkpoint.save_async(&self.target(step), pool, stream)
    }

    /// Where [`save`](Self::save) puts `step`, for a blocking save or for other options.
    pub fn target(&self, step: u64) -> Target {
        Target::of_step(self.steps.path(), step, self.keep)
    }

    /// Has `load` read the newest step that is whole. If that fails because the step is damaged, it is
    /// given the next older one, so it must fill everything again. Gives `None` if no step was ever
    /// saved. It first waits for this process's saves to the run.
    ///
    /// # Errors
    /// Every step is damaged. Or something else failed, such as the network or `load` itself, which is
    /// no reason to go back. Or the step was saved by several ranks.
    pub fn resume<T>(
        &self,
        mut load: impl FnMut(&Model) -> Result<T>,
    ) -> Result<Option<Resumed<T>>> {
        drop(save::wait_for_turn(self.target(0))?);
        self.steps.resume(|step, catalog| load(only_model(step, catalog)?))
    }
}

fn only_model(step: u64, catalog: &Catalog) -> Result<&Model> {
    match &catalog.models[..] {
        [model] => Ok(model),
        all => {
            let reason = format!("{step} is in {} files; export it to make one model", all.len());
            Err(error::invalid("step", reason))
        }
    }
}

/// Has `write` make the one file of `step`, and publishes it.
pub(super) fn write_step(
    folder: &Path,
    step: u64,
    keep: Option<NonZero<usize>>,
    write: impl FnOnce(&NewFile) -> Result<()>,
) -> Result<()> {
    let steps = Steps::new(folder)?;
    steps.begin(step)?;
    let save = Save::begin(&steps.path_of(step)?, Role { is_coordinator: true, overwrite: true })?;
    let (name, path) = save.new_files(0, 1)?.remove(0);
    write(&NewFile::new(path, false))?;
    save.commit(&[vec![name]])?;
    steps.finish(step, keep.map(NonZero::get))
}
