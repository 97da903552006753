//! Links the C library, the tool and an example against the oldest glibc that we support.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{PushEnv, Shell, cmd};

use crate::tools;

/// The glibc of RHEL 8 and of manylinux_2_28.
const OLDEST: &str = "2.28";

/// Something that we link.
struct Product {
    file: &'static str,
    /// The arguments by which Cargo selects it.
    selection: &'static [&'static str],
}

const PRODUCTS: [Product; 3] = [
    Product { file: "libhipfile.so", selection: &["--package", "hipfile-capi", "--lib"] },
    Product { file: "hipfile", selection: &["--package", "hipfile-cli", "--bin", "hipfile"] },
    Product {
        file: "checkpoint",
        selection: &["--package", "hipfile-examples", "--example", "checkpoint"],
    },
];

/// Installs the oldest glibc, and returns its folder.
pub(crate) fn sysroot(shell: &Shell) -> Result<PathBuf> {
    ensure!(cfg!(target_arch = "x86_64"), "this task's sysroot is for x86-64");
    let package = format!("sysroot_linux-64={OLDEST}");
    Ok(tools::conda(shell, "sysroot", &[&package])?.join("x86_64-conda-linux-gnu/sysroot"))
}

/// The compiler's flags that link against the oldest glibc and no other.
pub(crate) fn link_flags(shell: &Shell) -> Result<Vec<String>> {
    let sysroot = sysroot(shell)?;
    let sysroot = sysroot.display();
    let arguments = [
        format!("--sysroot={sysroot}"),
        // A native `cc` looks in the machine's own folders before those of the sysroot.
        format!("-B{sysroot}/usr/lib64"),
        format!("-L{sysroot}/usr/lib64"),
        // This machine's libgcc_s needs this machine's glibc. An old system has its own.
        "-Wl,--allow-shlib-undefined".into(),
    ];
    Ok(arguments.iter().map(|argument| format!("-Clink-arg={argument}")).collect())
}

/// Turns "2.2.5" into numbers, which compare as versions do.
fn parse_version(version: &str) -> Result<Vec<u32>> {
    let numbers: Result<_, _> = version.split('.').map(str::parse).collect();
    numbers.with_context(|| format!("GLIBC_{version} is not a numbered version"))
}

/// Fails if `file` asks for a newer glibc, as it would if the linker had passed over the sysroot.
fn check_symbol_versions(shell: &Shell, file: &Path) -> Result<()> {
    let symbols = cmd!(shell, "nm --dynamic --undefined-only {file}").read()?;
    let oldest = parse_version(OLDEST)?;
    ensure!(symbols.contains("@GLIBC_"), "nm shows no symbol of glibc in {}", file.display());
    for symbol in symbols.split_whitespace() {
        if let Some((_, version)) = symbol.split_once("@GLIBC_") {
            ensure!(parse_version(version)? <= oldest, "{} needs {symbol}", file.display());
        }
    }
    Ok(())
}

/// Compiles the C code of TLS against the oldest glibc's headers, where this machine's own would
/// not do: from 2.38 on they rename `strtol` and `sscanf`. Elsewhere that code is not built again.
pub(crate) fn use_old_headers(shell: &Shell) -> Result<Option<PushEnv<'_>>> {
    let own = cmd!(shell, "getconf GNU_LIBC_VERSION").read()?;
    let renames = parse_version(own.trim_start_matches("glibc "))? >= parse_version("2.38")?;
    let flag = format!("--sysroot={}", sysroot(shell)?.display());
    Ok(renames.then(|| shell.push_env("CFLAGS", flag)))
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    let _headers = use_old_headers(shell)?;
    let mut flags = link_flags(shell)?;
    // A shared library could otherwise leave a missing symbol for the loader to trip over.
    flags.push("-Clink-arg=-Wl,--no-undefined".into());
    let flags = &flags;
    shell.remove_path("target/glibc")?;
    let folder = shell.create_dir("target/glibc")?;
    for Product { file, selection } in PRODUCTS {
        let output = folder.join(file);
        // `cargo rustc` gives the flags to the last crate alone, so its dependencies are shared
        // with ordinary builds. `--emit` keeps the result from replacing theirs.
        cmd!(
            shell,
            "cargo rustc --quiet --locked {selection...} -- {flags...} --emit=link={output}"
        )
        .quiet()
        .run()
        .with_context(|| format!("{file} does not link against glibc {OLDEST}"))?;
        check_symbol_versions(shell, &output)?;
        println!("{file} links against glibc {OLDEST}");
    }
    Ok(())
}
