//! Checks against AMD's real software: its runtime with no GPU, and everything on an AMD card.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{cargo, kernels, tools};

const RUNTIME: &str = "hip-runtime-amd=6.3.3";

/// Installs AMD's HIP runtime under `target/`, and returns its folder.
pub(crate) fn install(shell: &Shell) -> Result<PathBuf> {
    tools::conda(shell, "rocm", &[RUNTIME])
}

/// Loads the real HIP runtime where it finds no GPU.
pub(crate) fn without_gpu(shell: &Shell) -> Result<()> {
    // Only the test gets that library path: the folder has its own C++ runtime, and more.
    let path = format!("LD_LIBRARY_PATH={}/lib", install(shell)?.display());
    let test = cargo::test(shell).arg(cargo::runner(&["env", &path]));
    Ok(test.args(["--test", "real_hip", "--", "--ignored", "--nocapture"]).run()?)
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A folder on the disk to measure, with 9 GB free
    folder: PathBuf,
    /// Run only a small part of the suite, and a benchmark too small to measure anything
    #[arg(long)]
    brief: bool,
}

/// How much of the conformance suite to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    Whole,
    /// The cases that load kernels, copy by the driver and by our kernel, hold streams, go direct,
    /// take checksums, and convert floats.
    Brief,
}

/// Runs the conformance suite on the HIP runtime's GPU.
pub(crate) fn conformance(shell: &Shell, extent: Extent) -> Result<()> {
    let filters: &[&str] = match extent {
        Extent::Whole => &["hip::"],
        Extent::Brief => &[
            "hip::modules::",
            "hip::copies::",
            "hip::batches::",
            "hip::order::",
            "hip::events::",
            "hip::direct::",
            "hip::checksums::",
            "hip::casts::each_",
            "hip::packing::a_kernel_packs",
            "hip::deltas::kernels_",
        ],
    };
    filters.iter().try_for_each(|filter| cargo::conformance(shell, &[], filter))
}

/// The first GPU's architecture. The kernel writes gfx90a as 90010, and gfx1100 as 110000.
fn architecture(shell: &Shell) -> Result<String> {
    let nodes =
        shell.read_dir("/sys/class/kfd/kfd/topology/nodes").context("found no AMD GPU driver")?;
    let version = |properties: String| {
        let line = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?;
        line.parse::<u32>().ok().filter(|version| *version > 0)
    };
    let version = nodes
        .iter()
        .find_map(|node| version(shell.read_file(node.join("properties")).ok()?))
        .context("found no AMD GPU")?;
    Ok(format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100))
}

/// Runs the conformance suite and the benchmark on an AMD card.
pub(crate) fn with_gpu(shell: &Shell, Args { folder, brief }: Args) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let architecture = architecture(shell)?;
    if !kernels::is_shipped_for(&architecture) {
        shell.set_var("HIPFILE_KERNELS", kernels::build_test_kernels(shell, &architecture)?);
    }
    shell.set_var("HIPFILE_RUNTIME", "hip");
    let tool = if brief {
        cargo::build(shell)?.join("hipfile")
    } else {
        cmd!(shell, "cargo build --release --package hipfile-cli").run()?;
        "target/release/hipfile".into()
    };
    cmd!(shell, "{tool} check {folder}").run()?;
    conformance(shell, if brief { Extent::Brief } else { Extent::Whole })?;
    let size: &[&str] = if brief { &["--size=8MiB", "--rounds=1"] } else { &[] };
    Ok(cmd!(shell, "{tool} bench {size...} {folder}").run()?)
}
