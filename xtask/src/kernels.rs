//! Builds the kernels with clang 17 or later. The PTX is checked in, so users need no compiler.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const SOURCES: [&str; 2] = ["hipfile-core/kernels/copy.c", "examples/kernels/kernels.c"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Build the example and test kernels for this AMD architecture instead, such as gfx942
    #[arg(long, value_name = "ARCH")]
    amd: Option<String>,
}

/// ROCm's own clang knows the newest architectures.
fn clang(shell: &Shell) -> Result<String> {
    let candidates = std::env::var("CLANG")
        .into_iter()
        .chain(["/opt/rocm/llvm/bin/clang", "clang-19", "clang"].map(Into::into));
    let works =
        |name: &String| cmd!(shell, "{name} --version").quiet().ignore_stdout().run().is_ok();
    { candidates }.find(works).context("found no clang; install it, or set CLANG")
}

/// Builds the AMD code object, and returns its path.
pub(crate) fn build_amd(shell: &Shell, arch: &str) -> Result<PathBuf> {
    let (clang, source) = (clang(shell)?, SOURCES[1]);
    let object = shell.create_dir("target/kernels")?.join(format!("kernels-{arch}.hsaco"));
    cmd!(
        shell,
        "{clang} --target=amdgcn-amd-amdhsa -mcpu={arch} -nogpulib -O2 {source} -o {object}"
    )
    .run()?;
    Ok(object)
}

pub(crate) fn run(shell: &Shell, args: Args) -> Result<()> {
    if let Some(arch) = args.amd {
        println!("HIPFILE_KERNELS={}", build_amd(shell, &arch)?.display());
        return Ok(());
    }
    let clang = clang(shell)?;
    for source in SOURCES {
        // The driver compiles PTX for an old architecture to whichever GPU it has.
        let ptx = cmd!(shell, "{clang} --target=nvptx64-nvidia-cuda -march=sm_52 --cuda-feature=+ptx60 -O2 -fno-unroll-loops -S {source} -o -").read()?;
        let code = ptx
            .lines()
            .map(|line| line.split("//").next().unwrap_or("").trim_end())
            .filter(|line| !line.is_empty());
        let text: String = code.map(|line| format!("{line}\n")).collect();
        shell.write_file(
            source.replace(".c", ".ptx"),
            format!("// Made by `cargo xtask kernels`. Do not edit.\n{text}"),
        )?;
    }
    Ok(())
}
