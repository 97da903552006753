//! The native half of `hipfile_rs`. It turns descriptions of memory into requests of the `hipfile`
//! crate. What a tensor is, and how to wait for a request, is the Python half's affair.

mod delta;
mod devices;
mod distributed;
mod errors;
mod file;
mod hints;
mod memory;
mod model;
mod profile;
mod raw;
mod remote;
mod reports;
mod request;
mod run;
mod save;
mod schedule;
mod swap;
mod table;
mod waiting;

use std::ffi::OsString;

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

/// Runs the `hipfile` tool, and gives its exit status. `own_command` runs it in another process.
#[pyfunction]
fn run_tool(py: Python<'_>, arguments: Vec<OsString>, own_command: Vec<OsString>) -> u8 {
    hipfile_cli::harness::set_own_command(own_command);
    py.detach(|| hipfile_cli::run(&arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        check_process,
        delta::{Delta, Feed, Held, Tracker, Update, version_of},
        devices::Gpu,
        distributed::{DistributedSave, assemble_chunks, open_distributed},
        errors::ChecksumError,
        file::File,
        hints::{Checking, Hints},
        is_forked,
        memory::Memory,
        model::Model,
        raw::transfer_raw,
        remote::{Upload, is_url, join, list_objects, redact, register_bucket, remove_objects},
        reports::{bytes_moved, stats},
        request::{Inbox, Request},
        run::Steps,
        run_tool,
        save::{PinnedMemory, SnapshotPool, check_unpinned, pinned_budget, save},
        schedule::{Group, Schedule},
        swap::Swap,
        table::Table,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        hipfile::internals::profile::set_finder(super::profile::find);
        Ok(())
    }
}
