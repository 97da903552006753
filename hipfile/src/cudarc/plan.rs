//! Slices of a model, read into `cudarc`'s views.
#![allow(unsafe_code)]

use ::cudarc::driver::CudaViewMut;

use super::SharedStream;
use super::loans::Loans;
use crate::safetensors::{Checking, LoadPlan, Model, Progress, TensorSlice};
use crate::{CachePolicy, Completion, Pod, Result};

/// A [`LoadPlan`] into `cudarc`'s views, which it borrows until it is run. Needs the `safetensors`
/// feature too.
///
/// ```no_run
/// let theirs = cudarc::driver::CudaContext::new(0)?.per_thread_stream();
/// let stream = hipfile::cudarc::SharedStream::new(&theirs)?;
/// let model = hipfile::safetensors::Model::open("gpt2")?;
/// let embedding = model.get("wte.weight").ok_or("no such tensor")?;
///
/// let mut first_rows = theirs.alloc_zeros::<f32>(100 * 768)?;
/// let mut plan = stream.load_plan(&model);
/// plan.read(embedding.narrow(0, 0..100)?, first_rows.as_view_mut())?;
/// plan.run_async()?.wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "a plan does nothing until it is run"]
pub struct SharedLoadPlan<'a> {
    plan: LoadPlan<'a>,
    loans: Loans<'a>,
}

impl SharedStream {
    /// An empty plan to read `model` on this stream.
    pub fn load_plan<'a>(&'a self, model: &'a Model) -> SharedLoadPlan<'a> {
        SharedLoadPlan { plan: LoadPlan::new(model, self.ours.device()), loans: Loans::new(self) }
    }
}

impl<'a> SharedLoadPlan<'a> {
    /// As [`LoadPlan::set_cache_policy`].
    pub fn set_cache_policy(&mut self, policy: CachePolicy) {
        self.plan.set_cache_policy(policy);
    }

    /// As [`LoadPlan::set_checking`].
    pub fn set_checking(&mut self, checking: Checking) {
        self.plan.set_checking(checking);
    }

    /// As [`LoadPlan::progress`].
    pub fn progress(&self) -> Progress {
        self.plan.progress()
    }

    /// As [`LoadPlan::read`].
    ///
    /// # Errors
    /// The same, or the view is from another `CudaContext` object than the stream.
    pub fn read<'t, T: Pod>(
        &mut self,
        slice: impl Into<TensorSlice<'t>>,
        view: CudaViewMut<'a, T>,
    ) -> Result<()> {
        // SAFETY: the plan takes the buffer, and is only run inside `enqueue`.
        let buffer = unsafe { self.loans.add(view)?.buffer() }?;
        self.plan.read(slice, buffer)
    }

    /// As [`LoadPlan::read_pitched`], for any number of slices whose rows share one view. Each comes
    /// with the place of its first row in the view. Places and the pitch are in bytes.
    ///
    /// # Errors
    /// The same, or the view is from another `CudaContext` object than the stream. The slices before
    /// the one that failed stay in the plan.
    pub fn read_pitched<'t, T: Pod>(
        &mut self,
        slices: impl IntoIterator<Item = (impl Into<TensorSlice<'t>>, usize)>,
        view: CudaViewMut<'a, T>,
        pitch: usize,
    ) -> Result<()> {
        let lent = self.loans.add(view)?;
        for (slice, place) in slices {
            // SAFETY: the plan takes the buffer, and is only run inside `enqueue`.
            let buffer = unsafe { lent.skip(place)?.buffer() }?;
            self.plan.read_pitched(slice, buffer, pitch)?;
        }
        Ok(())
    }

    /// Runs it in order on its stream.
    ///
    /// # Errors
    /// As for [`LoadPlan::run_async`].
    pub fn run_async(self) -> Result<Completion> {
        self.loans.enqueue(|stream| self.plan.run_async(stream))
    }
}
