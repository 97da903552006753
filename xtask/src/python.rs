//! Builds the Python wheel, and tests it as an outsider would get it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{conda, glibc, s3};

const MATURIN: &str = "maturin==1.16.0";

/// conda-forge has a PyTorch for the CPU alone, where PyPI's brings gigabytes of CUDA.
const FROM_CONDA: [&str; 4] = ["python=3.13", "pytorch-cpu=2.14.1", "numpy", "pip"];

const FROM_PYPI: [&str; 6] = [
    "accelerate==1.16.0",
    "mypy==2.5.0",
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
}

/// Makes a virtual environment, and returns its interpreter.
fn environment(shell: &Shell, folder: &Path) -> Result<PathBuf> {
    cmd!(shell, "python3 -m venv {folder}").quiet().run()?;
    Ok(folder.join("bin/python"))
}

fn install(shell: &Shell, python: &Path, arguments: &[&str]) -> Result<()> {
    let quietly = ["--quiet", "--disable-pip-version-check"];
    Ok(cmd!(shell, "{python} -m pip install {quietly...} {arguments...}").run()?)
}

/// Builds the one wheel for every Python from 3.11 on and every Linux from glibc 2.28 on.
pub(crate) fn build_wheel(shell: &Shell) -> Result<PathBuf> {
    let python = environment(shell, &shell.current_dir().join("target/python/maturin"))?;
    install(shell, &python, &[MATURIN])?;
    let flags = glibc::link_flags(shell)?;
    // TLS brings C code, in which a newer glibc's headers would name functions that 2.28 lacks.
    let _headers = shell.push_env("CFLAGS", glibc::sysroot_flag(&flags)?);
    shell.remove_path("target/wheels")?;
    // The audit fails on a newer symbol, and on a link to any library but the system's own.
    cmd!(shell, "{python} -m maturin build --quiet --locked --release --out target/wheels")
        .args(["--manifest-path", "hipfile/python/Cargo.toml"])
        .args(["--compatibility", "manylinux_2_28", "--auditwheel", "check", "--"])
        .args(flags)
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
    let python = environment(shell, folder)?;
    install(shell, &python, &[requirement])?;
    let _inside = shell.push_dir(folder);
    Ok(cmd!(shell, "{python} -c {ROUND_TRIP}").quiet().run()?)
}

pub(crate) fn run(shell: &Shell, args: Args) -> Result<()> {
    let wheel = build_wheel(shell)?.to_string_lossy().into_owned();
    println!("built {wheel}");
    if args.build {
        return Ok(());
    }
    let root = shell.current_dir();
    let scratch = shell.create_temp_dir()?;
    let outside = scratch.path();
    check_alone(shell, &outside.join("from-wheel"), &wheel)?;
    {
        // An unoptimised build shows as much, and shares the dependencies that `dist` has built.
        let _folder = shell.push_env("CARGO_TARGET_DIR", root.join("target/dist"));
        let _profile = shell.push_env("MATURIN_PEP517_ARGS", "--profile dev");
        let url = format!("git+file://{}#subdirectory=hipfile/python", root.display());
        check_alone(shell, &outside.join("from-git"), &url)?;
    }

    let python = conda::install(shell, "python/torch", &FROM_CONDA)?.join("bin/python");
    install(shell, &python, &FROM_PYPI)?;
    install(shell, &python, &["--force-reinstall", "--no-deps", &wheel])?;
    cmd!(shell, "{python} -m mypy hipfile/python/hipfile_rs").run()?;
    // The tests run from a copy, so that they cannot import the checkout's sources.
    cmd!(shell, "cp -r hipfile/python/tests hipfile/python/pyproject.toml {outside}")
        .quiet()
        .run()?;
    cmd!(shell, "cargo build --quiet --locked --package hipfile-hip-double").run()?;
    let _double =
        shell.push_env("HIP_DOUBLE_LIBRARY", root.join("target/debug/libhipfile_hip_double.so"));
    let server = s3::Server::start(shell)?;
    let _outside = shell.push_dir(outside);
    Ok(server.client(cmd!(shell, "{python} -m pytest --quiet")).run()?)
}
