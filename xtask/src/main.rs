//! The workspace's chores: `cargo xtask --help`.

mod abi;
mod bench;
mod bindings;
mod headers;
mod kernels;
mod rocm;

use std::path::Path;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Make hip-sys's bindings again from the vendors' headers (needs libclang)
    Bindgen(bindings::Args),
    /// Build the kernels again (needs clang 17 or later)
    Kernels(kernels::Args),
    /// Check the bindings against the ROCm 6 and 7 headers with a C compiler
    Abi,
    /// Install AMD's real HIP runtime, and check that we load it (needs micromamba, and no GPU)
    Rocm,
    /// Run the conformance suite and the benchmark on an AMD GPU
    Amd(rocm::Args),
    /// Bundle the benchmark and its peers for a machine with no Rust
    Bench(bench::Args),
}

fn main() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask is in a workspace")?,
    );
    match Task::parse() {
        Task::Bindgen(args) => bindings::run(&shell, args),
        Task::Kernels(args) => kernels::run(&shell, args),
        Task::Abi => abi::run(&shell),
        Task::Rocm => rocm::without_gpu(&shell),
        Task::Amd(args) => rocm::with_gpu(&shell, args),
        Task::Bench(args) => bench::run(&shell, args),
    }
}
