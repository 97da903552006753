//! The steps of a run.

use std::ffi::OsString;
use std::path::PathBuf;

use hipfile::Error;
use hipfile::internals::core::base::error;
use hipfile::internals::{self, Catalog};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::waiting::cancellably;

/// A step, and the newer ones that were passed over, each with its fault.
type Resumed = (u64, Vec<(u64, String)>);

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Steps(internals::Steps);

#[pymethods]
impl Steps {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        internals::Steps::new(&path).map(Self).or_raise()
    }

    fn path_of(&self, step: u64) -> PyResult<OsString> {
        self.0.path_of(step).map(Into::into).or_raise()
    }

    fn begin(&self, py: Python<'_>, step: u64) -> PyResult<()> {
        cancellably(py, || self.0.begin(step))
    }

    fn finish(&self, py: Python<'_>, step: u64, keep: Option<usize>) -> PyResult<()> {
        cancellably(py, || self.0.finish(step, keep))
    }

    /// `load` is given a step and its save's id. It returns `None`, or the damage that it has found.
    fn resume(&self, py: Python<'_>, load: Py<PyAny>) -> PyResult<Option<Resumed>> {
        let mut raised = None;
        let attempt = |step: u64, catalog: &Catalog| {
            let call = |py: Python<'_>| load.call1(py, (step, &catalog.save_id))?.extract(py);
            match Python::attach::<_, PyResult<Option<String>>>(call) {
                Ok(None) => Ok(()),
                Ok(Some(damage)) => Err(error::corrupt("checkpoint", damage)),
                Err(exception) => {
                    raised = Some(exception);
                    Err(Error::Cancelled)
                }
            }
        };
        let resumed = cancellably(py, || self.0.resume(attempt));
        let described = |(step, fault): (u64, Error)| (step, fault.to_string());
        let resumed = raised.map_or(resumed, Err)?;
        Ok(resumed.map(|it| (it.step, it.passed_over.into_iter().map(described).collect())))
    }
}
