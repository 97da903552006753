//! URLs, the settings of buckets, listings and uploads.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use hipfile::internals::{REMOTE_THREADS, try_map};
use hipfile::{Direction, Draft, remote};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::file::File;
use crate::waiting::{Signals, interruptibly, on_another_thread};

#[pyfunction]
pub(crate) fn is_url(path: PathBuf) -> bool {
    remote::is_url(path)
}

/// The URL without its secrets. Like every URL, it goes to Python as a `str` and not as a `Path`.
#[pyfunction]
pub(crate) fn redact(url: PathBuf) -> OsString {
    remote::redact(url).into()
}

#[pyfunction]
pub(crate) fn join(prefix: PathBuf, name: &str) -> PyResult<OsString> {
    remote::join(prefix, name).map(Into::into).or_raise()
}

/// The name and the size of each object under the prefix, at any depth.
#[pyfunction]
pub(crate) fn list_objects(py: Python<'_>, prefix: PathBuf) -> PyResult<Vec<(String, u64)>> {
    let listed = interruptibly(py, || remote::list(prefix))?;
    Ok(listed.into_iter().map(|object| (object.name, object.len)).collect())
}

#[pyfunction]
pub(crate) fn remove_objects(py: Python<'_>, urls: Vec<PathBuf>) -> PyResult<()> {
    interruptibly(py, move || try_map(&urls, REMOTE_THREADS, |url| remote::remove(url)).map(drop))
}

#[pyfunction]
pub(crate) fn register_bucket(
    url: String,
    options: BTreeMap<String, String>,
    deadline: Option<f64>,
) -> PyResult<()> {
    let mut bucket = remote::Bucket::new(url);
    for (name, value) in options {
        bucket = bucket.option(&name, value);
    }
    if let Some(seconds) = deadline {
        let refuse = |_| PyValueError::new_err("the deadline is not a number of seconds above 0");
        bucket = bucket.deadline(Duration::try_from_secs_f64(seconds).map_err(refuse)?);
    }
    bucket.register().or_raise()
}

/// An object that is being written. Only `commit` publishes it.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Upload(Mutex<Option<Draft>>);

#[pymethods]
impl Upload {
    #[new]
    fn new(py: Python<'_>, url: PathBuf) -> PyResult<Self> {
        let draft = interruptibly(py, || Draft::new(url))?;
        Ok(Self(Mutex::new(Some(draft))))
    }

    fn file(&self) -> PyResult<File> {
        self.0.lock().as_ref().map(|draft| File(draft.file().clone())).ok_or_else(ended)
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        hipfile::check_process().or_raise()?;
        let draft = self.0.lock().take().ok_or_else(ended)?;
        on_another_thread(py, Signals::during(Direction::Write), || draft.commit())
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        let Some(draft) = self.0.lock().take() else { return Ok(()) };
        if hipfile::check_process().is_err() {
            // The upload is the parent's, which may still publish it.
            std::mem::forget(draft);
            return Ok(());
        }
        interruptibly(py, || {
            drop(draft);
            Ok(())
        })
    }
}

fn ended() -> PyErr {
    PyValueError::new_err("the upload has ended")
}
