//! Tests the Python package's plug-ins against vLLM's own wheel, on the CPU.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{python, tools};

const VLLM: &str = "vllm==0.35.0";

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

pub(crate) fn run(shell: &Shell) -> Result<()> {
    python::test(shell, &install(shell)?, &python::build_wheel(shell)?, "vllm_tests")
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
