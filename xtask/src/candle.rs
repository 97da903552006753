//! Builds and runs the candle example, which needs NVIDIA's compiler and libraries.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::tools;

const TOOLKIT: [&str; 9] = [
    "cuda-version=13.0",
    "cuda-cccl",
    "cuda-cudart-dev",
    "cuda-driver-dev",
    "cuda-nvcc-dev_linux-64",
    "cuda-nvcc-tools",
    "cuda-nvrtc-dev",
    "libcublas-dev",
    "libcurand-dev",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GPT-2 model's file or folder. Without one, the example is only built
    model: Option<PathBuf>,
    /// Run on candle's CPU device, which needs no GPU or driver
    #[arg(long, requires = "model")]
    cpu: bool,
}

pub(crate) fn run(shell: &Shell, args: Args) -> Result<()> {
    let toolkit = tools::conda(shell, "cuda", &TOOLKIT)?;
    let libraries = toolkit.join("lib");
    let stubs = libraries.join("stubs");
    let example = shell.current_dir().join("examples/candle");
    let manifest = example.join("Cargo.toml");
    cmd!(shell, "cargo build --manifest-path {manifest} --target-dir target/candle")
        .env("PATH", put_first(vec![toolkit.join("bin")], "PATH")?)
        .env("LIBRARY_PATH", put_first(vec![libraries.clone(), stubs.clone()], "LIBRARY_PATH")?)
        .env("NVCC", example.join("few-kernels.sh"))
        // The kernels are PTX, which the driver compiles for any GPU from Ampere on.
        .env("CUDA_COMPUTE_CAP", "80")
        .env("CUDARC_CUDA_VERSION", "13000")
        .run()?;

    let Some(model) = args.model else { return Ok(()) };
    let model = std::path::absolute(model)?;
    let mut search = vec![libraries];
    // Candle links against the driver even where it does not use it.
    let no_driver = shell.create_temp_dir()?;
    if args.cpu {
        shell.copy_file(stubs.join("libcuda.so"), no_driver.path().join("libcuda.so.1"))?;
        search.push(no_driver.path().to_owned());
    }
    cmd!(shell, "target/candle/debug/candle-example {model}")
        .args(args.cpu.then_some("--cpu"))
        .env("LD_LIBRARY_PATH", put_first(search, "LD_LIBRARY_PATH")?)
        .run()?;
    Ok(())
}

/// The value for a search path's `variable` that has `folders` before those that it has now.
fn put_first(mut folders: Vec<PathBuf>, variable: &str) -> Result<OsString> {
    folders.extend(env::var_os(variable).iter().flat_map(env::split_paths));
    Ok(env::join_paths(folders)?)
}
