//! A model's headers, and loads of its slices.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use hipfile::internals::core::store::draft::is_on_local_volume;
use hipfile::internals::{REMOTE_THREADS, are_equal, try_map};
use hipfile::safetensors::{self, LoadOptions, LoadPlan, OpenOptions, TensorInfo, TensorSlice};
use hipfile::{Caching, Direction, remote};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::devices;
use crate::errors::OrRaise;
use crate::file::File;
use crate::hints::{Checking, Hints};
use crate::memory::{Memory, gpu_of, with_bytes};
use crate::reports::{self, Explanation};
use crate::request::Request;
use crate::table::Table;
use crate::waiting::{Signals, interruptibly};

/// A smaller model is read in a few milliseconds, and then does not depend on its file.
const MAPPED_FROM: usize = 64 << 20;

/// A tensor's name, type, shape, file, offset and size.
type Description<'a> = (&'a str, String, &'a [usize], Bound<'a, PyAny>, u64, usize);

/// A tensor's file, as Python is told it.
#[derive(IntoPyObject)]
enum Location<'a> {
    Path(&'a Path),
    /// It is text, since `pathlib` would drop a slash. It is redacted, since a `repr` shows it.
    Url(OsString),
}

impl<'a> Location<'a> {
    fn of(path: &'a Path) -> Self {
        if remote::is_url(path) { Self::Url(remote::redact(path).into()) } else { Self::Path(path) }
    }
}

/// One slice to load.
#[derive(FromPyObject)]
pub(crate) struct Read {
    name: String,
    /// The start and the end on each of the first axes.
    bounds: Vec<(usize, usize)>,
    memory: Py<Memory>,
    /// The bytes from one row along the last axis to the next, unless they are packed.
    pitch: Option<usize>,
    /// Whether it is one of several reads of a range of rows, whose cuts must not go unchecked.
    is_cut: bool,
    /// The type to convert it to, if any.
    dtype: Option<String>,
}

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Model(pub(crate) safetensors::Model);

impl Model {
    pub(crate) fn whole(&self, name: &str) -> PyResult<TensorSlice<'_>> {
        let missing = || PyKeyError::new_err(format!("the model has no tensor {name:?}"));
        self.0.get(name).map(TensorSlice::from).ok_or_else(missing)
    }

    fn slice(&self, read: &Read) -> PyResult<TensorSlice<'_>> {
        let mut whole = self.whole(&read.name)?;
        if let Some(dtype) = &read.dtype {
            whole = dtype.parse().and_then(|dtype| whole.cast(dtype)).or_raise()?;
        }
        let mut axes = read.bounds.iter().enumerate();
        axes.try_fold(whole, |slice, (axis, (start, end))| slice.narrow(axis, *start..*end))
            .or_raise()
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        skip_missing_shards: bool,
        deltas: Vec<PathBuf>,
    ) -> PyResult<Self> {
        let options = OpenOptions::new().skip_missing_shards(skip_missing_shards);
        let options = deltas.iter().fold(options, OpenOptions::delta);
        let is_url = deltas.iter().chain([&path]).any(remote::is_url);
        let open = move || safetensors::Model::open_with(path, &options).map(Self);
        if is_url {
            return interruptibly(py, open);
        }
        hipfile::check_process().or_raise()?;
        py.detach(open).or_raise()
    }

    /// Opens one local file, even in a forked process. It keeps no descriptor of its own.
    #[staticmethod]
    fn open_cached(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| safetensors::Model::open_cached(&path)).map(Self).or_raise()
    }

    /// Opens many models at once, so that their round trips overlap.
    #[staticmethod]
    fn open_each(py: Python<'_>, urls: Vec<PathBuf>) -> PyResult<Vec<Self>> {
        let open = |url: &PathBuf| safetensors::Model::open(url).map(Self);
        interruptibly(py, move || try_map(&urls, REMOTE_THREADS, open))
    }

    fn tensors<'a>(&'a self, py: Python<'a>) -> PyResult<Vec<Description<'a>>> {
        let mut all = Vec::new();
        // The tensors of a file share one `Path`, which is slow to make.
        for infos in self.0.tensors().chunk_by(|a, b| a.path() == b.path()) {
            let file = Location::of(infos[0].path()).into_pyobject(py)?;
            all.extend(infos.iter().map(|info| {
                let dtype = info.dtype().to_string();
                (info.name(), dtype, info.shape(), file.clone(), info.offset(), info.bytes())
            }));
        }
        Ok(all)
    }

    fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.0.has_metadata().then(|| self.0.metadata())
    }

    fn version(&self) -> Option<String> {
        self.0.version().map(|version| version.to_string())
    }

    fn is_packed(&self, name: &str) -> PyResult<bool> {
        Ok(self.whole(name)?.info().is_packed())
    }

    fn file_of(&self, name: &str) -> PyResult<File> {
        self.0.file_of(name).map(File).or_raise()
    }

    /// A tensor's table, with its count of rows and their size.
    fn table(&self, name: &str) -> PyResult<(Table, u64, usize)> {
        let table = self.0.table(name).or_raise()?;
        let (rows, row_bytes) = (table.rows(), table.row_bytes());
        Ok((Table(table), rows, row_bytes))
    }

    fn explain(&self, py: Python<'_>, memory: &Memory, hints: Hints) -> PyResult<Explanation> {
        let options = LoadOptions::new().cache_policy(hints.cache.unwrap_or_default());
        py.detach(|| {
            reports::explain(memory, |borrowed| {
                with_bytes!(borrowed, |bytes| self.0.explain(bytes, &options))
            })
        })
    }

    /// Whether mapping it serves the CPU better than a read would, which would only add a copy of the
    /// page cache. A network's latency makes page faults slow, and checksums need a read.
    fn is_better_mapped(&self, py: Python<'_>) -> PyResult<bool> {
        let tensors = self.0.tensors();
        let bytes: usize = tensors.iter().map(TensorInfo::bytes).sum();
        if bytes < MAPPED_FROM || tensors.iter().any(TensorInfo::has_checksums) {
            return Ok(false);
        }
        let explain = || {
            let buffer = devices::open(None)?.alloc_host::<u8>(MAPPED_FROM)?;
            self.0.explain(&buffer, &LoadOptions::new())
        };
        Ok(match py.detach(explain).or_raise()?.caching() {
            Some(Caching::Cached) => true,
            Some(Caching::Fits) => is_on_local_volume(tensors[0].path()),
            _ => false,
        })
    }

    fn are_equal(&self, py: Python<'_>, first: &str, second: &str) -> PyResult<bool> {
        let signals = Signals::during(Direction::Read);
        let result = signals.run(py, || are_equal(&self.0, first, second));
        signals.finish(py, result)
    }

    fn checked_bytes(&self) -> u64 {
        self.0.checked_bytes()
    }

    /// Fills the host memory of a new tensor from a tensor's byte `start` on, even in a forked process.
    fn read_plain(
        &self,
        py: Python<'_>,
        name: &str,
        start: usize,
        memory: &Memory,
        checking: Checking,
    ) -> PyResult<()> {
        memory.check_writable()?;
        let bytes = match memory {
            Memory { gpu: Some(_), .. } => return Err(hipfile::Error::Forked).or_raise(),
            Memory { nbytes: 0, .. } => &mut [],
            // SAFETY: its owner keeps this host memory, and has given it to nobody else yet.
            _ => unsafe {
                std::slice::from_raw_parts_mut(memory.address as *mut u8, memory.nbytes)
            },
        };
        py.detach(|| self.0.read_plain(name, start, bytes, checking.0)).or_raise()
    }

    /// Starts reading slices into memory of the host and of one GPU, after the work on `stream`.
    fn load(
        &self,
        py: Python<'_>,
        reads: Vec<Read>,
        stream: usize,
        hints: Hints,
        checking: Checking,
    ) -> PyResult<Request> {
        let start = || -> PyResult<_> {
            let gpu = gpu_of(reads.iter().map(|read| read.memory.get()))?;
            let device = devices::open(gpu).or_raise()?;
            let borrow = |read: &Read| {
                read.memory.get().check_writable()?;
                // SAFETY: it is writable, and the request keeps it.
                unsafe { read.memory.get().borrow(&device) }.or_raise()
            };
            let mut destinations = reads.iter().map(borrow).collect::<PyResult<Vec<_>>>()?;
            let mut plan = LoadPlan::new(&self.0, &device);
            plan.set_cache_policy(hints.cache.unwrap_or_default());
            plan.set_priority(hints.priority);
            for (read, destination) in reads.iter().zip(&mut destinations) {
                let slice = self.slice(read)?;
                plan.set_checking(match checking.0 {
                    safetensors::Checking::Auto if read.is_cut => safetensors::Checking::All,
                    chosen => chosen,
                });
                with_bytes!(destination, |bytes| match read.pitch {
                    Some(pitch) => plan.read_pitched(slice, bytes, pitch),
                    None => plan.read(slice, bytes),
                })
                .or_raise()?;
            }
            let event = devices::event_behind(&device, stream).or_raise()?;
            event.iter().try_for_each(|event| plan.start_after(event)).or_raise()?;
            let progress = plan.progress();
            Ok((plan.run_background().or_raise()?, event, progress))
        };
        let (completion, event, progress) = py.detach(start)?;
        let memories = reads.into_iter().map(|read| read.memory).collect();
        Ok(Request::new(completion, Direction::Read, event, memories).with_progress(progress))
    }
}
