//! Runs programs on AMD's real runtime, over the simulated driver in `dev/hip-sim`.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::install::symlink;
use crate::rocm::{self, Extent};
use crate::{cargo, kernels, outside};

const SOURCES: &str = "dev/hip-sim";

/// Each example, with its arguments. The pipeline's default work would take a CPU hours.
const EXAMPLES: [(&str, &[&str]); 4] = [
    ("roundtrip_async", &[]),
    ("pipeline", &["16", "4"]),
    ("kv_offload", &[]),
    ("checkpoint", &[]),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The card to simulate
    #[arg(long, default_value = "mi300x")]
    gpu: Card,
    /// How many of them
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    gpus: u8,
    /// With no command, run only a small part of the conformance suite
    #[arg(long, conflicts_with = "command")]
    brief: bool,
    /// What to run. By default: the examples, the tool, the C programs and the conformance suite
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Card {
    /// gfx942
    Mi300x,
    /// gfx90a
    Mi200,
    /// gfx1100, with a small BAR, so that the CPU cannot touch its memory
    Radeon,
    /// gfx906, for which no copy kernel is shipped
    Mi50,
}

impl Card {
    fn architecture(self) -> &'static str {
        match self {
            Self::Mi300x => "gfx942",
            Self::Mi200 => "gfx90a",
            Self::Radeon => "gfx1100",
            Self::Mi50 => "gfx906",
        }
    }
}

pub(crate) fn run(shell: &Shell, Args { gpu, gpus, brief, command }: Args) -> Result<()> {
    let simulator = Simulator::build(shell)?;
    simulator.switch_on(shell, gpu, gpus)?;

    if let [program, arguments @ ..] = command.as_slice() {
        // The command replaces this process, so the caller gets its exit status or its signal.
        let mut command = Command::from(shell.cmd(program).args(arguments));
        let error = command.current_dir(std::env::current_dir()?).exec();
        return Err(error).with_context(|| format!("cannot run {}", program.display()));
    }

    let work = work_folder(shell)?;
    simulator.test_itself(shell, &work)?;
    let built = cargo::build(shell)?;
    for (example, arguments) in EXAMPLES {
        cmd!(shell, "{built}/examples/{example} {arguments...}").run()?;
    }
    for device in 0..gpus {
        run_tool(shell, &built.join("hipfile"), device, &work)?;
    }
    run_c_programs(shell, &work)?;
    rocm::conformance(shell, if brief { Extent::Brief } else { Extent::Whole })?;
    Ok(shell.remove_path(work)?)
}

/// An empty folder under `target/`, where the file system is more likely a disk's than in `/tmp`.
fn work_folder(shell: &Shell) -> Result<PathBuf> {
    let folder = format!("target/sim/work-{}", std::process::id());
    shell.remove_path(&folder)?;
    Ok(shell.create_dir(folder)?)
}

/// Runs `hipfile check`, and copies a file with `hipfile cp`.
fn run_tool(shell: &Shell, tool: &Path, device: u8, work: &Path) -> Result<()> {
    /// This is larger than a staging block, and is no whole number of pages.
    const FILE_LEN: u32 = 20_000_003;
    let device = device.to_string();
    cmd!(shell, "{tool} --device {device} check {work}").run()?;

    let source = work.join("source");
    let copy = work.join(format!("copy-{device}"));
    let scramble = |index: u32| (index.wrapping_mul(0x9e37_79b1) >> 24) as u8;
    let bytes: Vec<u8> = (0..FILE_LEN).map(scramble).collect();
    shell.write_file(&source, &bytes)?;
    cmd!(shell, "{tool} --device {device} cp {source} {copy}").run()?;
    ensure!(shell.read_binary_file(copy)? == bytes, "`hipfile cp` changed the bytes");
    Ok(())
}

fn run_c_programs(shell: &Shell, work: &Path) -> Result<()> {
    let prefix = work.join("prefix");
    for program in outside::build_c_programs(shell, &prefix)? {
        cmd!(shell, "{program} {work}")
            .env("LD_LIBRARY_PATH", prefix.join("lib"))
            .env("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", "true")
            .run()?;
    }
    Ok(())
}

struct Simulator {
    /// Where ROCm is installed.
    rocm: PathBuf,
    /// The library to preload.
    library: PathBuf,
    /// The compiler's flags, for the library and for its test.
    flags: Vec<String>,
}

impl Simulator {
    /// Installs ROCm and builds the library, unless that has been done.
    fn build(shell: &Shell) -> Result<Self> {
        let rocm = rocm::install(shell)?;
        // Linux's KFD header includes <drm/drm.h>, which comes with ROCm under another name.
        let include = shell.create_dir("target/sim/include")?;
        symlink(shell, rocm.join("include/libdrm"), &include.join("drm"))?;
        let headers = [include, rocm.join("include"), rocm.join("include/libdrm")];

        let mut flags = Vec::from(["-O3", "-g", "-Wall", "-Wextra", "-Werror"].map(String::from));
        // Fortified headers define `open` themselves.
        flags.extend(["-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-pthread"].map(String::from));
        flags.extend(headers.map(|folder| format!("-isystem{}", folder.display())));

        // Each version of the sources has its own folder, so a build disturbs no running program.
        let files: Vec<_> =
            shell.read_dir(SOURCES)?.into_iter().filter(|path| path.is_file()).collect();
        let mut version = DefaultHasher::new();
        flags.hash(&mut version);
        for file in &files {
            shell.read_binary_file(file)?.hash(&mut version);
        }
        let folder = shell.create_dir(format!("target/sim/{:016x}", version.finish()))?;
        let library = folder.join("libhipfile_sim.so");

        if !library.exists() {
            let sources = files.iter().filter(|file| file.extension() == Some("c".as_ref()));
            let draft = library.with_extension(std::process::id().to_string());
            cmd!(shell, "cc -shared -fPIC -fvisibility=hidden -o {draft}")
                .args(&flags)
                .args(sources)
                .arg("-ldl")
                .quiet()
                .run()?;
            std::fs::rename(draft, &library)?;
        }
        Ok(Self { rocm, library, flags })
    }

    /// Makes the shell's later commands run on the simulator.
    fn switch_on(&self, shell: &Shell, card: Card, count: u8) -> Result<()> {
        let architecture = card.architecture();
        if !kernels::is_shipped_for(architecture) {
            shell.set_var("HIPFILE_KERNELS", kernels::build_test_kernels(shell, architecture)?);
        }
        shell.set_var("HIPFILE_SIM", "1");
        shell.set_var("HIPFILE_SIM_GFX", architecture);
        shell.set_var("HIPFILE_SIM_GPUS", count.to_string());
        if card == Card::Radeon {
            shell.set_var("HIPFILE_SIM_SMALL_BAR", "1");
        }
        shell.set_var("HIPFILE_RUNTIME", "hip");
        // On the library path, ROCm's folder would give its libstdc++ and zlib to compilers too.
        shell.set_var("ROCM_PATH", &self.rocm);

        let mut preloads = self.library.clone().into_os_string();
        if let Some(others) = shell.var_os("LD_PRELOAD") {
            preloads.push(":");
            preloads.push(others);
        }
        shell.set_var("LD_PRELOAD", preloads);
        Ok(())
    }

    fn test_itself(&self, shell: &Shell, work: &Path) -> Result<()> {
        let flags = &self.flags;
        let libraries = self.rocm.join("lib");
        let program = work.join("simulator");
        cmd!(shell, "cc {flags...} {SOURCES}/tests/simulator.c -o {program}")
            .arg(libraries.join("libamdhip64.so"))
            .arg(format!("-Wl,-rpath,{}", libraries.display()))
            .quiet()
            .run()?;
        Ok(cmd!(shell, "{program} hipfile-core/kernels/copy.hipfb").run()?)
    }
}
