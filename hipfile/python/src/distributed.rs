//! Publishing and opening a distributed checkpoint.

use std::ffi::OsString;
use std::path::PathBuf;

use hipfile::internals::distributed::{self, Opened, Role, Save};
use hipfile::internals::{Chunk, REMOTE_THREADS, assemble, try_map};
use hipfile::safetensors;
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::model::Model;
use crate::waiting::{cancellably, interruptibly};

/// One rank's part in a save.
#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct DistributedSave(Mutex<Option<Save>>);

#[pymethods]
impl DistributedSave {
    #[new]
    #[pyo3(signature = (path, *, is_coordinator, overwrite))]
    fn new(py: Python<'_>, path: PathBuf, is_coordinator: bool, overwrite: bool) -> PyResult<Self> {
        let save = cancellably(py, || Save::begin(&path, Role { is_coordinator, overwrite }))?;
        Ok(Self(Mutex::new(Some(save))))
    }

    /// The name of each, and its path or URL.
    fn new_files(&self, rank: usize, count: usize) -> PyResult<Vec<(String, OsString)>> {
        let files = self.0.lock().as_ref().ok_or_else(ended)?.new_files(rank, count).or_raise()?;
        Ok(files.into_iter().map(|(name, path)| (name, path.into())).collect())
    }

    fn commit(&self, py: Python<'_>, files_by_rank: Vec<Vec<String>>) -> PyResult<()> {
        let save = self.0.lock().take().ok_or_else(ended)?;
        cancellably(py, || save.commit(&files_by_rank))
    }
}

fn ended() -> PyErr {
    PyValueError::new_err("the save has ended")
}

/// The files of one whole save, and its id. Anything else at `path` is opened as one model.
#[pyfunction]
pub(crate) fn open_distributed(
    py: Python<'_>,
    path: PathBuf,
) -> PyResult<(Vec<Model>, Option<String>)> {
    let open = |path: &PathBuf| safetensors::Model::open(path).map(Model);
    let open_all = move |paths: &[PathBuf]| try_map(paths, REMOTE_THREADS, open);
    interruptibly(py, move || match distributed::open(&path, open_all)? {
        Some(Opened { files, save_id }) => Ok((files, save_id)),
        None => Ok((vec![open(&path)?], None)),
    })
}

/// The shape that chunks fill, but for `gap` elements. Each is its file, its offsets and its shape.
#[pyfunction]
pub(crate) fn assemble_chunks(
    chunks: Vec<(String, Vec<i64>, Vec<usize>)>,
    recorded: Option<Vec<usize>>,
    gap: u128,
) -> PyResult<Vec<usize>> {
    // A negative offset is as much outside the tensor as one past its end.
    let index = |offset: i64| offset.try_into().unwrap_or(usize::MAX);
    let chunk = |(file, offsets, shape): (_, Vec<i64>, _)| Chunk {
        file,
        offsets: offsets.into_iter().map(index).collect(),
        shape,
    };
    let chunks: Vec<_> = chunks.into_iter().map(chunk).collect();
    assemble(&chunks, recorded.as_deref(), gap).map_err(PyValueError::new_err)
}
