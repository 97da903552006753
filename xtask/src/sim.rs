//! Runs programs on AMD's real runtime, over the simulated driver in `dev/hip-sim`.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Cmd, Shell, cmd};

use crate::install::symlink;
use crate::rocm::{self, Extent};
use crate::rocm7::{self, Rocm7, Unavailable};
use crate::{cargo, kernels, outside};

const SOURCES: &str = "dev/hip-sim";

/// Each example, with its arguments. The pipeline's default work would take a CPU hours.
const EXAMPLES: [(&str, &[&str]); 4] = [
    ("roundtrip_async", &[]),
    ("pipeline", &["16", "4"]),
    ("kv_offload", &[]),
    ("checkpoint", &[]),
];

/// What starts each program that needs the GPU. ROCm 6 needs nothing of the kind.
const RUNNER: &str = "HIPFILE_SIM_RUNNER";

/// The values of `HIPFILE_SIM_AIS`, and the route that each leaves.
const AIS_MODES: [(&str, Route); 5] = [
    ("works", Route::Direct),
    ("unannounced", Route::Direct),
    ("no-route", Route::Staged),
    ("absent", Route::Staged),
    ("old-kernel", Route::Staged),
];

/// The way that aligned transfers must go.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Direct,
    Staged,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The major version of AMD's runtime. 7 has the direct path, and needs Debian's apt
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(6..=7))]
    rocm: u8,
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

pub(crate) fn run(shell: &Shell, Args { rocm, gpu, gpus, brief, command }: Args) -> Result<()> {
    let rocm7 = match (rocm == 7).then(|| rocm7::install(shell)).transpose() {
        Err(error) if error.is::<Unavailable>() && command.is_empty() => {
            println!("SKIPPED: {error:#}");
            return Ok(());
        }
        result => result?,
    };
    let simulator = Simulator::build(shell)?;
    simulator.switch_on(shell, gpu, gpus)?;
    rocm7.iter().for_each(|rocm7| switch_to(shell, rocm7));

    if let [program, arguments @ ..] = command.as_slice() {
        // The command replaces this process, so the caller gets its exit status or its signal.
        let mut command = Command::from(on_gpu(shell, program).args(arguments));
        let error = command.current_dir(std::env::current_dir()?).exec();
        return Err(error).with_context(|| format!("cannot run {}", program.display()));
    }

    let work = work_folder(shell)?;
    let checks = Checks {
        shell,
        built: cargo::build(shell)?,
        c_programs: outside::build_c_programs(shell, &work.join("prefix"))?,
        work,
        gpus,
    };
    let extent = if brief { Extent::Brief } else { Extent::Whole };
    if rocm7.is_some() {
        checks.run_in_each_ais_mode(extent)?;
    } else {
        simulator.test_itself(shell, &checks.work)?;
        checks.run_all(Route::Staged, extent)?;
    }
    Ok(shell.remove_path(checks.work)?)
}

/// Makes the shell's later commands use ROCm 7 in place of 6.
fn switch_to(shell: &Shell, Rocm7 { folder, version }: &Rocm7) {
    eprintln!("ROCm {version}, from Debian, on a simulated driver");
    shell.set_var("ROCM_PATH", folder);
    let runner = shell.current_dir().join(SOURCES).join("on-rocm7.sh");
    shell.set_var("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", &runner);
    shell.set_var(RUNNER, runner);
    // The simulator's direct path works on any file system.
    shell.set_var("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", "true");
}

fn on_gpu(shell: &Shell, program: impl AsRef<Path>) -> Cmd<'_> {
    match shell.var_os(RUNNER) {
        Some(runner) => shell.cmd(runner).arg(program.as_ref()),
        None => shell.cmd(program),
    }
}

/// An empty folder under `target/`, where the file system is more likely a disk's than in `/tmp`.
fn work_folder(shell: &Shell) -> Result<PathBuf> {
    let folder = format!("target/sim/work-{}", std::process::id());
    shell.remove_path(&folder)?;
    Ok(shell.create_dir(folder)?)
}

/// What is run when no command is given.
struct Checks<'a> {
    shell: &'a Shell,
    /// Where the tool and the examples are.
    built: PathBuf,
    c_programs: Vec<PathBuf>,
    work: PathBuf,
    gpus: u8,
}

impl Checks<'_> {
    /// In the brief form, all modes but the first run only what concerns the direct path.
    fn run_in_each_ais_mode(&self, extent: Extent) -> Result<()> {
        for (number, (mode, route)) in AIS_MODES.into_iter().enumerate() {
            println!("HIPFILE_SIM_AIS={mode}");
            self.shell.set_var("HIPFILE_SIM_AIS", mode);
            if route == Route::Direct {
                let example = on_gpu(self.shell, self.built.join("examples/roundtrip_async"));
                example.env("HIPFILE_ALLOW_COMPAT_MODE", "false").run()?;
            }
            if extent == Extent::Whole || number == 0 {
                self.run_all(route, extent)?;
            } else {
                self.run_tool(0, route)?;
                cargo::conformance(self.shell, &[], "hip::direct::")?;
            }
        }
        Ok(())
    }

    fn run_all(&self, route: Route, extent: Extent) -> Result<()> {
        for (example, arguments) in EXAMPLES {
            on_gpu(self.shell, self.built.join("examples").join(example)).args(arguments).run()?;
        }
        (0..self.gpus).try_for_each(|device| self.run_tool(device, route))?;
        for program in &self.c_programs {
            on_gpu(self.shell, program)
                .arg(&self.work)
                .env("LD_LIBRARY_PATH", self.work.join("prefix/lib"))
                .env("HIPFILE_UNSUPPORTED_FILE_SYSTEMS", "true")
                .run()?;
        }
        rocm::conformance(self.shell, extent)
    }

    /// Runs `hipfile check`, and copies a file with `hipfile cp`.
    fn run_tool(&self, device: u8, route: Route) -> Result<()> {
        /// This is larger than a staging block, and is no whole number of pages.
        const FILE_LEN: u32 = 20_000_003;
        let Self { shell, built, work, .. } = self;
        let tool = || on_gpu(shell, built.join("hipfile")).arg(format!("--device={device}"));
        let report = tool().arg("check").arg(work).read()?;
        println!("{report}");
        let verdict = match route {
            Route::Direct => "OK: transfers go directly",
            Route::Staged => "OK: transfers go through host memory",
        };
        ensure!(report.starts_with(verdict), "`hipfile check` should have said {verdict:?}");

        let source = work.join("source");
        let copy = work.join(format!("copy-{device}"));
        let scramble = |index: u32| (index.wrapping_mul(0x9e37_79b1) >> 24) as u8;
        let bytes: Vec<u8> = (0..FILE_LEN).map(scramble).collect();
        shell.write_file(&source, &bytes)?;
        let may_stage = (route == Route::Staged).to_string();
        tool()
            .arg("cp")
            .args([&source, &copy])
            .env("HIPFILE_ALLOW_COMPAT_MODE", may_stage)
            .run()?;
        ensure!(shell.read_binary_file(&copy)? == bytes, "`hipfile cp` changed the bytes");
        Ok(shell.remove_path(copy)?)
    }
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
        for file in files.iter().chain(&shell.read_dir(crate::kernels::LIBRARY_KERNELS)?) {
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
