//! Bundles the benchmark for a GPU machine that has Python, PyTorch and CuPy, but no Rust or network.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

const PEER_WHEELS: [&str; 8] = [
    "kvikio-cu13==26.10.0",
    "libkvikio-cu13==26.10.0",
    "rapids-logger==0.3.0",
    "fastsafetensors==0.5.0",
    "instanttensor==0.2.2",
    "runai-model-streamer==0.18.0",
    "safetensors==0.9.0rc1",
    "zstandard==0.26.0",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to put the bundle, relative to the workspace
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// The Python version of the machine that will run it
    #[arg(long, default_value = "3.12")]
    python: String,
    /// Instead, draw docs/chart.svg from what `run.sh FOLDER --save RESULTS` wrote on each host
    #[arg(long, value_name = "RESULTS", num_args = 1..)]
    chart: Vec<PathBuf>,
}

fn read_results(path: &Path) -> Result<Value> {
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    read().with_context(|| format!("cannot read results from {path:?}"))
}

pub(crate) fn run(shell: &Shell, Args { out, python, chart }: Args) -> Result<()> {
    if !chart.is_empty() {
        let hosts = chart.iter().map(|path| read_results(path)).collect::<Result<Vec<_>>>()?;
        return Ok(shell.write_file("docs/chart.svg", crate::chart::draw(&hosts)?)?);
    }
    cmd!(
        shell,
        "cargo build --release --package hipfile-cli --package hipfile-capi --target-dir target"
    )
    .run()?;
    shell.create_dir(&out)?;

    for name in ["hipfile", "libhipfile.so"] {
        cmd!(shell, "strip target/release/{name} -o {out}/{name}").run()?;
    }
    for script in shell.read_dir("dev/bench/peers")? {
        if script.is_file() {
            shell.copy_file(script, &out)?;
        }
    }

    let wheels = out.join("wheels");
    shell.remove_path(&wheels)?;
    // pip matches a platform's glibc version exactly, so each one in use is named.
    let platforms = [17, 24, 27, 28].map(|minor| format!("--platform=manylinux_2_{minor}_x86_64"));
    cmd!(shell, "python3 -m pip download --quiet --no-deps --only-binary=:all:")
        .args(["--implementation=cp", "--python-version", &python])
        .args(platforms)
        .args(PEER_WHEELS)
        .arg("--dest")
        .arg(&wheels)
        .run()?;

    shell.copy_file(crate::python::build_wheel(shell)?, &wheels)?;

    eprintln!("Copy {} to the GPU machine, and there: ./run.sh FOLDER", out.display());
    Ok(())
}
