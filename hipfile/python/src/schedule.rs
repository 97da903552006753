//! Which tensors a load allocates and reads next.

use hipfile::safetensors;
use pyo3::prelude::*;

use crate::model::Model;

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Group(safetensors::Group);

#[pyclass(module = "hipfile_rs._native")]
pub(crate) struct Schedule(safetensors::Schedule<Py<PyAny>>);

#[pymethods]
impl Schedule {
    #[new]
    fn new(budget: usize) -> Self {
        Self(safetensors::Schedule::for_framework(budget))
    }

    fn push(&mut self, model: &Model, name: &str, member: Py<PyAny>) -> PyResult<()> {
        self.0.push(&model.0, &model.whole(name)?, member);
        Ok(())
    }

    fn flush(&mut self) {
        self.0.flush();
    }

    fn start_next(&mut self) -> Option<(Group, Vec<Py<PyAny>>)> {
        self.0.start_next().map(|(group, members)| (Group(group), members))
    }

    fn finish(&mut self, group: &Group) {
        self.0.finish(group.0);
    }
}
