//! A call's choice of cache policy, priority and checking.

use hipfile::{CachePolicy, Priority, RegisteredFile, safetensors};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// Each priority, by its name in Python.
pub(crate) const PRIORITIES: [(&str, Priority); 3] =
    [("high", Priority::High), ("normal", Priority::Normal), ("low", Priority::Low)];

#[pyclass(frozen, from_py_object, module = "hipfile_rs._native")]
#[derive(Clone, Copy)]
pub(crate) struct Hints {
    /// It is `None` if the call keeps its own default.
    pub(crate) cache: Option<CachePolicy>,
    pub(crate) priority: Priority,
}

#[pymethods]
impl Hints {
    #[new]
    #[pyo3(signature = (*, cache = None, priority = "normal"))]
    fn new(cache: Option<&str>, priority: &str) -> PyResult<Self> {
        let refusal = || {
            PyValueError::new_err(format!("the priority {priority:?} is not high, normal or low"))
        };
        let named = PRIORITIES.into_iter().find(|(name, _)| *name == priority);
        let (_, priority) = named.ok_or_else(refusal)?;
        Ok(Self { cache: cache.map(str::parse).transpose().or_raise()?, priority })
    }
}

impl Hints {
    /// `file` with the cache policy, if one was chosen.
    pub(crate) fn for_file(self, file: &RegisteredFile) -> RegisteredFile {
        self.cache.map_or_else(|| file.clone(), |policy| file.with_cache_policy(policy))
    }
}

/// A load's choice of which bytes to check.
#[pyclass(frozen, from_py_object, module = "hipfile_rs._native")]
#[derive(Clone, Copy)]
pub(crate) struct Checking(pub(crate) safetensors::Checking);

#[pymethods]
impl Checking {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        name.parse().map(Self).or_raise()
    }
}
