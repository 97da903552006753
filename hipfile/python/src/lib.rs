//! The native half of `hipfile_rs`. It turns descriptions of memory into requests of the `hipfile`
//! crate. What a tensor is, and how to wait for a request, is the Python half's affair.

mod devices;
mod distributed;
mod errors;
mod file;
mod hints;
mod memory;
mod model;
mod raw;
mod remote;
mod reports;
mod request;
mod save;
mod schedule;
mod table;
mod waiting;

use pyo3::prelude::*;

/// Whether this process is a fork of one that had opened a device.
#[pyfunction]
fn is_forked() -> bool {
    matches!(hipfile::check_process(), Err(hipfile::Error::Forked))
}

/// Raises `RuntimeError` in such a fork.
#[pyfunction]
fn check_process() -> PyResult<()> {
    hipfile::check_process().map_err(errors::exception)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::devices::Gpu;
    #[pymodule_export]
    use super::distributed::{DistributedSave, open_distributed};
    #[pymodule_export]
    use super::file::File;
    #[pymodule_export]
    use super::hints::Hints;
    #[pymodule_export]
    use super::memory::Memory;
    #[pymodule_export]
    use super::model::Model;
    #[pymodule_export]
    use super::raw::transfer_raw;
    #[pymodule_export]
    use super::remote::{Upload, is_url, join, list_objects, redact};
    #[pymodule_export]
    use super::reports::{bytes_moved, stats};
    #[pymodule_export]
    use super::request::Request;
    #[pymodule_export]
    use super::save::{PinnedMemory, SnapshotPool, check_unpinned, pinned_budget, save};
    #[pymodule_export]
    use super::schedule::{Group, Schedule};
    #[pymodule_export]
    use super::table::Table;
    #[pymodule_export]
    use super::{check_process, is_forked};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
