//! The workspace's chores: `cargo xtask --help`.

mod bench;
mod bindings;
mod kernels;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Make hip-sys's bindings again from the vendors' headers (needs libclang)
    Bindgen(bindings::Args),
    /// Bundle the benchmark and its peers for a machine with no Rust
    Bench(bench::Args),
    /// Build the kernels again (needs clang 17 or later)
    Kernels(kernels::Args),
}

fn main() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    match Task::parse() {
        Task::Bindgen(args) => bindings::run(&shell, args),
        Task::Bench(args) => bench::run(&shell, args),
        Task::Kernels(args) => kernels::run(&shell, args),
    }
}
