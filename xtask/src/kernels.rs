//! Builds the GPU kernels. What it makes is checked in, so users need no compiler.
//!
//! Each source becomes PTX for NVIDIA, and an offload bundle for AMD. The compiler is pinned, so
//! the same source always gives the same bytes.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::tools;

pub(crate) const LIBRARY_KERNELS: &str = "hipfile-core/kernels";
const TEST_KERNELS: &str = "examples/kernels/kernels.c";

const LLVM: [&str; 3] = ["clang-20=20.1.8", "lld=20.1.8", "llvm-tools-20=20.1.8"];

/// AMD has no portable form like PTX, so each architecture gets a code object of its own.
#[rustfmt::skip]
const AMD_ARCHITECTURES: [&str; 20] = [
    // Instinct MI100 to MI350
    "gfx908", "gfx90a", "gfx942", "gfx950",
    // RDNA 2
    "gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036",
    // RDNA 3 and 3.5
    "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152",
    // RDNA 4
    "gfx1200", "gfx1201",
];

const OPTIMISE: [&str; 2] = ["-O2", "-fno-unroll-loops"];

const FOR_AMD: [&str; 4] = [
    "--target=amdgcn-amd-amdhsa",
    "-nogpulib",
    // Every ROCm from 6.0 on loads this version.
    "-mcode-object-version=5",
    // HIP finds kernels among the dynamic symbols, and clang would hide them.
    "-fvisibility=protected",
];

/// The driver compiles PTX for an old architecture to whichever GPU it has.
const FOR_NVIDIA: [&str; 3] =
    ["--target=nvptx64-nvidia-cuda", "-march=sm_52", "--cuda-feature=+ptx60"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Change nothing, and fail if a checked-in kernel does not match its source
    #[arg(long)]
    check: bool,
    /// Build only the example and test kernels, for an AMD architecture that is not shipped
    #[arg(long, value_name = "ARCH", conflicts_with = "check")]
    amd: Option<String>,
}

pub(crate) fn run(shell: &Shell, Args { check, amd }: Args) -> Result<()> {
    if let Some(architecture) = amd {
        println!("HIPFILE_KERNELS={}", build_test_kernels(shell, &architecture)?.display());
        return Ok(());
    }
    let llvm = Llvm::install(shell)?;
    let mut sources = shell.read_dir(LIBRARY_KERNELS)?;
    sources.retain(|path| path.extension() == Some("c".as_ref()));
    sources.push(TEST_KERNELS.into());
    for source in &sources {
        let ptx = (source.with_extension("ptx"), llvm.ptx(source)?.into_bytes());
        let bundle = (source.with_extension("hipfb"), llvm.bundle(source)?);
        for (path, built) in [ptx, bundle] {
            if check {
                let is_current = shell.read_binary_file(&path)? == built;
                ensure!(is_current, "{} is stale; run `cargo xtask kernels`", path.display());
            } else {
                shell.write_file(path, built)?;
            }
        }
    }
    Ok(())
}

pub(crate) fn is_shipped_for(architecture: &str) -> bool {
    AMD_ARCHITECTURES.contains(&architecture)
}

/// Builds the example and test kernels for one AMD architecture, and returns the object's path.
pub(crate) fn build_test_kernels(shell: &Shell, architecture: &str) -> Result<PathBuf> {
    // ROCm's own clang knows architectures that are newer than the pinned one.
    let rocm = shell.var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".into());
    let rocm_clang = Path::new(&rocm).join("llvm/bin/clang");
    let clang = match shell.var("CLANG") {
        Ok(chosen) => chosen.into(),
        Err(_) if rocm_clang.exists() => rocm_clang,
        Err(_) => Llvm::install(shell)?.clang,
    };
    code_object(shell, &clang, Path::new(TEST_KERNELS), architecture)
}

fn code_object(shell: &Shell, clang: &Path, source: &Path, architecture: &str) -> Result<PathBuf> {
    let name = source.with_extension(format!("{architecture}.hsaco"));
    let object = shell.create_dir("target/kernels")?.join(name.file_name().unwrap_or_default());
    cmd!(shell, "{clang} {FOR_AMD...} -mcpu={architecture} {OPTIMISE...} {source} -o {object}")
        .quiet()
        .run()?;
    Ok(object)
}

/// The pinned tools.
pub(crate) struct Llvm<'a> {
    shell: &'a Shell,
    clang: PathBuf,
    objcopy: PathBuf,
}

impl<'a> Llvm<'a> {
    pub(crate) fn install(shell: &'a Shell) -> Result<Self> {
        let tools = tools::conda(shell, "llvm", &LLVM)?.join("bin");
        Ok(Self { shell, clang: tools.join("clang-20"), objcopy: tools.join("llvm-objcopy-20") })
    }

    /// The PTX, without the compiler's comments.
    fn ptx(&self, source: &Path) -> Result<String> {
        let Self { shell, clang, .. } = self;
        let listing =
            cmd!(shell, "{clang} {FOR_NVIDIA...} {OPTIMISE...} -S {source} -o -").read()?;
        let mut ptx = String::from("// Made by `cargo xtask kernels`. Do not edit.\n");
        for line in listing.lines() {
            let code = line.split("//").next().unwrap_or_default().trim_end();
            if !code.is_empty() {
                ptx.push_str(code);
                ptx.push('\n');
            }
        }
        Ok(ptx)
    }

    /// A code object for each AMD architecture, in one file from which HIP picks its own.
    fn bundle(&self, source: &Path) -> Result<Vec<u8>> {
        let Self { shell, clang, objcopy } = self;
        // HIP's own bundles open with an empty entry for the host.
        let mut entries = vec![Entry { id: "host-x86_64-unknown-linux--".into(), code: vec![] }];
        for architecture in AMD_ARCHITECTURES {
            let object = code_object(shell, clang, source, architecture)?;
            // That section names the compiler's build, which the pinned version does not fix.
            cmd!(shell, "{objcopy} --remove-section=.comment {object}").quiet().run()?;
            entries.push(Entry {
                id: format!("hipv4-amdgcn-amd-amdhsa--{architecture}"),
                code: shell.read_binary_file(object)?,
            });
        }
        Ok(offload_bundle(&entries))
    }
}

struct Entry {
    id: String,
    code: Vec<u8>,
}

/// Lays out a clang offload bundle: a magic string, a count, an index, and then the code.
fn offload_bundle(entries: &[Entry]) -> Vec<u8> {
    const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
    /// HIP looks for the index in this many bytes.
    const INDEX_LEN: usize = 4096;
    /// This keeps the fields of each ELF header aligned.
    const CODE_ALIGNMENT: usize = 16;
    let word = |number: usize| (number as u64).to_le_bytes();

    let mut bundle = MAGIC.to_vec();
    bundle.extend(word(entries.len()));
    let mut code = Vec::new();
    for entry in entries {
        code.resize(code.len().next_multiple_of(CODE_ALIGNMENT), 0);
        bundle.extend(word(INDEX_LEN + code.len()));
        bundle.extend(word(entry.code.len()));
        bundle.extend(word(entry.id.len()));
        bundle.extend(entry.id.bytes());
        code.extend(&entry.code);
    }
    assert!(bundle.len() <= INDEX_LEN, "the bundle has too many entries");
    bundle.resize(INDEX_LEN, 0);
    bundle.extend(code);
    bundle
}
