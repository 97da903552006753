//! The workspace's chores: `cargo xtask --help`.

mod abi;
mod api;
mod bench;
mod bindings;
mod candle;
mod cargo;
mod chart;
mod ci;
mod dist;
mod glibc;
mod guarantees;
mod headers;
mod install;
mod kernels;
mod outside;
mod program;
mod python;
mod rocm;
mod rocm7;
mod sim;
mod stores;
mod stress;
mod tools;
mod vllm;

use std::path::Path;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run .ci/run with every case on every target, the whole simulator, and the optimised wheel
    All,
    /// Download what the chores of .ci/run need, which they otherwise do at first use
    Fetch,
    /// Make hip-sys's bindings again from the vendors' headers (needs libclang)
    Bindgen(bindings::Args),
    /// Build the kernels again, or check them (needs micromamba)
    Kernels(kernels::Args),
    /// Check the bindings against the ROCm 6 and 7 headers with a C compiler
    Abi,
    /// Install AMD's real HIP runtime, and check that we load it (needs micromamba, and no GPU)
    Rocm,
    /// Run a command, or everything, on AMD's real runtime and a simulated GPU (needs micromamba)
    Sim(sim::Args),
    /// Run the conformance suite and the benchmark on an AMD GPU
    Amd(rocm::Args),
    /// Bundle the benchmark and its peers for a machine with no Rust, or draw its results
    Bench(bench::Args),
    /// Time cold reads through a FUSE mount that delays each one (needs /dev/fuse, and no GPU)
    Fuse(program::Args),
    /// Time loads from a loopback server that is paced like S3, beside other loaders
    Remote(program::Args),
    /// Run mixed work against a model for a long time
    Soak(stress::Args),
    /// Run the cases that give raw memory to other threads, under valgrind
    Memcheck,
    /// Make the C header again
    Header,
    /// Install the C library, its header and a pkg-config file
    Install(install::Args),
    /// Run our C programs, and other people's Python bindings, on the C library
    Clients,
    /// Compare real models with Python's safetensors (downloads 1.3 GB)
    Models,
    /// Run a command, or the tests that need one, against real object stores on loopback (needs micromamba and npm)
    Stores(stores::Args),
    /// Build the candle example, and run it on a GPT-2 model (needs micromamba)
    Candle(candle::Args),
    /// Test the plug-ins for vLLM against its own wheel, on the CPU (needs micromamba; 4 GB)
    Vllm(vllm::Args),
    /// Use the committed project from outside: by git URL, packaged, and by cargo install
    Dist,
    /// Build the Python wheel, and test it from outside with PyTorch (needs micromamba)
    Python(python::Args),
    /// Link the C library, the tool and an example against glibc 2.28 (needs micromamba)
    Glibc,
    /// Check the Rust API, the C library's symbols and the tool's flags against the releases
    Api(api::Args),
    /// Check that each line of docs/guarantees.md names a test that exists, or says it has none
    Guarantees,
}

fn main() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask is in a workspace")?,
    );
    shell.set_var("CARGO_TARGET_DIR", shell.current_dir().join("target"));
    match Task::parse() {
        Task::All => ci::all(&shell),
        Task::Fetch => ci::fetch(&shell),
        Task::Bindgen(args) => bindings::run(&shell, args),
        Task::Kernels(args) => kernels::run(&shell, args),
        Task::Abi => abi::run(&shell),
        Task::Rocm => rocm::without_gpu(&shell),
        Task::Sim(args) => sim::run(&shell, args),
        Task::Amd(args) => rocm::with_gpu(&shell, args),
        Task::Bench(args) => bench::run(&shell, args),
        Task::Fuse(args) => program::run(&shell, "fuse", args),
        Task::Remote(args) => program::run(&shell, "remote", args),
        Task::Soak(args) => stress::soak(&shell, args),
        Task::Memcheck => stress::memcheck(&shell),
        Task::Header => install::header(&shell, false),
        Task::Install(args) => install::run(&shell, args),
        Task::Clients => outside::clients(&shell),
        Task::Models => outside::models(&shell),
        Task::Stores(args) => stores::run(&shell, args),
        Task::Candle(args) => candle::run(&shell, args),
        Task::Vllm(args) => vllm::run(&shell, &args),
        Task::Dist => dist::run(&shell),
        Task::Python(args) => python::run(&shell, args),
        Task::Glibc => glibc::run(&shell),
        Task::Api(args) => api::run(&shell, args),
        Task::Guarantees => guarantees::run(&shell),
    }
}
