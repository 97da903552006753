//! Tests the Python package's plug-ins against vLLM's own wheel on the CPU, or bundles them for a GPU.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{python, tools};

const VLLM: &str = "vllm==0.36.0";

/// PyPI's PyTorch would bring several gigabytes of CUDA with it.
const FROM_CONDA: [&str; 3] = ["python=3.13", "pip", "pytorch-cpu=2.14"];

/// How the names start of vLLM's requirements that conda-forge gives, or that need a GPU.
const LEFT_OUT: [&str; 12] = [
    "PyNvVideoCodec",
    "apache-tvm-ffi",
    "fastsafetensors",
    "flashinfer",
    "humming-kernels",
    "instanttensor",
    "nvidia-",
    "nvtx",
    "quack-kernels",
    "tilelang",
    "tokenspeed-mla",
    "torch",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Instead, put vLLM, the wheel and the GPU's tests in this folder, for a machine with no network
    #[arg(long, value_name = "FOLDER")]
    gpu: Option<PathBuf>,
}

pub(crate) fn run(shell: &Shell, args: &Args) -> Result<()> {
    let wheel = python::build_wheel(shell)?;
    match &args.gpu {
        Some(folder) => bundle(shell, &wheel, &std::path::absolute(folder)?),
        None => python::test(shell, &install(shell)?, &wheel, "vllm_tests"),
    }
}

fn bundle(shell: &Shell, wheel: &Path, folder: &Path) -> Result<()> {
    shell.create_dir(folder)?;
    let archive = folder.join(format!("{}.tar.xz", VLLM.replace("==", "-")));
    if !archive.exists() {
        cmd!(shell, "python3 dev/vllm-gpu/bundle.py {VLLM} {archive}").run()?;
    }
    let sources = shell.read_dir("dev/vllm-gpu")?;
    for file in sources.iter().map(PathBuf::as_path).chain([wheel]).filter(|it| it.is_file()) {
        shell.copy_file(file, folder)?;
    }
    println!("Copy {} to the GPU's machine, and there run: ./run.sh FOLDER", folder.display());
    Ok(())
}

/// Returns a Python under `target/` that has vLLM, without its CUDA kernels.
fn install(shell: &Shell) -> Result<PathBuf> {
    let prefix = tools::conda(shell, "vllm", &FROM_CONDA)?;
    let python = prefix.join("bin/python");
    // It is written last, so an installation that was cut short is finished the next time.
    let stamp = prefix.join("vllm.txt");
    if shell.read_file(&stamp).is_ok_and(|installed| installed == VLLM) {
        return Ok(python);
    }
    tools::pip(shell, &python, &["--no-cache-dir", "--no-deps", VLLM])?;
    let package = prefix.join("lib/python3.13/site-packages/vllm");
    // Its compiled parts link against CUDA.
    cmd!(shell, "find {package} -name *.so -delete").run()?;

    let list = "from importlib.metadata import requires; print(*requires('vllm'), sep='\\n')";
    let requirements = cmd!(shell, "{python} -c {list}").read()?;
    let mut wanted = vec!["--no-cache-dir", "--no-warn-conflicts", "pytest", "triton"];
    wanted.extend(requirements.lines().filter(|requirement| is_wanted(requirement)));
    tools::pip(shell, &python, &wanted)?;
    shell.write_file(stamp, VLLM)?;
    Ok(python)
}

fn is_wanted(requirement: &str) -> bool {
    let is_optional = requirement.contains("extra ==");
    !is_optional && !LEFT_OUT.iter().any(|name| requirement.starts_with(name))
}
