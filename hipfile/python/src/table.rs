//! Rows by their indices.
#![allow(unsafe_code)]

use hipfile::ReadBatch;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::devices;
use crate::errors::OrRaise;
use crate::file::{Order, Submitted, integers, submit};
use crate::memory::{Memory, with_bytes};

#[pyclass(frozen, module = "hipfile_rs._native")]
pub(crate) struct Table(pub(crate) hipfile::Table);

#[pymethods]
impl Table {
    /// A negative index counts from the table's end.
    fn read_rows(
        &self,
        py: Python<'_>,
        memory: Py<Memory>,
        indices: PyBuffer<i64>,
        order: Order,
    ) -> PyResult<Submitted> {
        let target = memory.get();
        target.check_writable()?;
        let device = py.detach(|| devices::open(target.gpu)).or_raise()?;
        // SAFETY: it is writable, and `submit` keeps it until the batch has ended.
        let mut borrowed = unsafe { target.borrow(&device) }.or_raise()?;
        let table = order.hints.cache.map(|policy| self.0.with_cache_policy(policy));
        let table = table.as_ref().unwrap_or(&self.0);
        let rows = table.rows();
        let mut first_outside = None;
        let indices = integers(&indices)?.map(|index| {
            let row = if index < 0 { rows.wrapping_add_signed(index) } else { index as u64 };
            if row >= rows {
                first_outside.get_or_insert(index);
            }
            row
        });
        let mut batch = ReadBatch::new(&device);
        let added = with_bytes!(&mut borrowed, |bytes| batch.read_rows(table, bytes, indices));
        if let Some(index) = first_outside {
            let message = format!("index {index} is out of bounds for a table of {rows} rows");
            return Err(PyIndexError::new_err(message));
        }
        added.or_raise()?;
        submit(py, batch, &device, memory, order)
    }
}
