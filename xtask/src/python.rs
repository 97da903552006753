//! Builds the Python wheel, and tests it as an outsider would get it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{cargo, glibc, stores, tools};

const MATURIN: &str = "maturin==1.16.0";

/// conda-forge has a PyTorch for the CPU alone, where PyPI's brings gigabytes of CUDA.
const FROM_CONDA: [&str; 4] = ["python=3.13", "pytorch-cpu=2.14.1", "numpy", "pip"];

const FROM_PYPI: [&str; 11] = [
    "accelerate==1.16.0",
    "botocore==1.45.11",
    "diffusers==0.44.0",
    "jax==0.12.2",
    "jaxlib==0.12.2",
    "mypy==2.5.0",
    "peft==0.22.0",
    "pytest==9.2.0",
    "safetensors==0.8.0",
    "tqdm==4.70.2",
    "transformers==5.27.1",
];

/// Shows that the package works with nothing but Python.
const ROUND_TRIP: &str = "
import sys, hipfile_rs
with hipfile_rs.File('round-trip', 'w') as file:
    file.write(b'there and back')
    found = bytearray(4)
    assert file.read(found, 10) == 4 and found == b'back'
assert 'torch' not in sys.modules and 'numpy' not in sys.modules
";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only build the wheel, into target/wheels
    #[arg(long)]
    build: bool,
    /// Test an optimised wheel, such as --build makes
    #[arg(long)]
    release: bool,
}

pub(crate) fn with_maturin(shell: &Shell) -> Result<PathBuf> {
    tools::python(shell, "target/python/maturin", &[MATURIN])
}

pub(crate) fn with_torch(shell: &Shell) -> Result<PathBuf> {
    let python = tools::conda(shell, "python/torch", &FROM_CONDA)?.join("bin/python");
    tools::pip(shell, &python, &FROM_PYPI)?;
    Ok(python)
}

/// Builds the one wheel for every Python from 3.11 on and every Linux from glibc 2.28 on.
pub(crate) fn build_wheel(shell: &Shell) -> Result<PathBuf> {
    build_with_profile(shell, "release")
}

fn build_with_profile(shell: &Shell, profile: &str) -> Result<PathBuf> {
    let python = with_maturin(shell)?;
    let _headers = glibc::use_old_headers(shell)?;
    shell.remove_path("target/wheels")?;
    // The audit fails on a newer symbol, and on a link to any library but the system's own.
    cmd!(shell, "{python} -m maturin build --quiet --locked --profile {profile}")
        .args(["--manifest-path", "hipfile/python/Cargo.toml", "--out", "target/wheels"])
        .args(["--compatibility", "manylinux_2_28", "--auditwheel", "check", "--"])
        .args(glibc::link_flags(shell)?)
        .quiet()
        .run()?;
    let wheel = shell.read_dir("target/wheels")?.pop().context("maturin made no wheel")?;
    let name = wheel.to_string_lossy();
    ensure!(name.contains("-cp311-abi3-manylinux_2_28_"), "{name} has the wrong tags");
    check_symbols_are_bound(shell, &python, &wheel)?;
    Ok(wheel)
}

/// Fails on a function that the oldest glibc lacks. The linker leaves one to the loader, as it must
/// leave Python's own, and it then has no version for the audit to refuse.
fn check_symbols_are_bound(shell: &Shell, python: &Path, wheel: &Path) -> Result<()> {
    let scratch = shell.create_temp_dir()?;
    let unpacked = scratch.path();
    cmd!(shell, "{python} -m zipfile --extract {wheel} {unpacked}").quiet().run()?;
    let module = unpacked.join("hipfile_rs/_native.abi3.so");
    let symbols = cmd!(shell, "nm --dynamic --undefined-only {module}").read()?;
    for symbol in symbols.lines().filter_map(|line| line.trim_start().strip_prefix("U ")) {
        let is_pythons = symbol.trim_start_matches('_').starts_with("Py");
        ensure!(
            is_pythons || symbol.contains('@'),
            "the wheel needs {symbol}, which glibc 2.28 lacks"
        );
    }
    Ok(())
}

/// Installs the package into a new environment that has nothing else, and uses it there.
fn check_alone(shell: &Shell, folder: &Path, requirement: &str) -> Result<()> {
    let python = tools::python(shell, folder, &[requirement])?;
    let _inside = shell.push_dir(folder);
    cmd!(shell, "{python} -c {ROUND_TRIP}").quiet().run()?;
    let tool = python.with_file_name("hipfile");
    Ok(cmd!(shell, "{tool} cp round-trip copy").quiet().run()?)
}

/// Runs pytest on a folder of `hipfile/python`, with `wheel` installed and an S3 server.
pub(crate) fn test(shell: &Shell, python: &Path, wheel: &Path, folder: &str) -> Result<()> {
    tools::pip(shell, python, &["--force-reinstall", "--no-deps", &wheel.to_string_lossy()])?;
    // The tests run from a copy, so that they cannot import the checkout's sources.
    let scratch = shell.create_temp_dir()?;
    cmd!(shell, "cp -r --parents hipfile/python/{folder} hipfile/python/pyproject.toml dev/compat")
        .args(["examples/resume.py", "examples/follow.py"])
        .arg(scratch.path())
        .run()?;
    let server = stores::Kind::Seaweedfs.start(shell)?;
    let _outside = shell.push_dir(scratch.path().join("hipfile/python"));
    Ok(server.client(cmd!(shell, "{python} -m pytest --quiet {folder}")).run()?)
}

pub(crate) fn run(shell: &Shell, Args { build, release }: Args) -> Result<()> {
    if build {
        println!("built {}", build_wheel(shell)?.display());
        return Ok(());
    }
    shell.set_var("HIP_DOUBLE_LIBRARY", cargo::build(shell)?.join("libhipfile_hip_double.so"));
    let wheel = build_with_profile(shell, if release { "release" } else { "dev" })?;
    let (scratch, outside) = (shell.create_temp_dir()?, cargo::outside(shell));
    check_alone(&outside, &scratch.path().join("from-wheel"), &wheel.to_string_lossy())?;
    outside.set_var("MATURIN_PEP517_ARGS", "--profile dev");
    let url = format!("git+file://{}#subdirectory=hipfile/python", shell.current_dir().display());
    check_alone(&outside, &scratch.path().join("from-git"), &url)?;

    let python = with_torch(shell)?;
    cmd!(shell, "{python} -m mypy hipfile/python/hipfile_rs").run()?;
    test(shell, &python, &wheel, "tests")
}
