//! Checks that a program written for the release still builds, in Rust and in C.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// The commit whose public API is kept.
const RELEASE: &str = "b17edb1";

/// The features that are stable API. The inner crates and `__internals` promise nothing.
const STABLE_FEATURES: [&str; 2] = ["cudarc", "safetensors"];

/// It must understand the JSON of the toolchain's rustdoc, so a new Rust may need a new version.
const SEMVER_CHECKS_VERSION: &str = "0.51.0";

const CLIENT: &str = "dev/compat/client.rs";
const EXPORTS: &str = "dev/compat/exports.txt";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    /// The C library exports each symbol of the release
    Exports,
    /// The frozen client compiles, against the release and against this tree
    Client,
    /// cargo-semver-checks finds no break
    Semver,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which checks to run
    #[arg(default_values = ["exports", "client", "semver"])]
    checks: Vec<Check>,
}

fn check_exports(shell: &Shell) -> Result<()> {
    cmd!(shell, "cargo build --quiet --locked --package hipfile-capi --target-dir target").run()?;
    let exported =
        cmd!(shell, "nm --dynamic --defined-only --just-symbols target/debug/libhipfile.so")
            .read()?;
    let promised = shell.read_file(EXPORTS)?;
    let is_missing = |symbol: &&str| !exported.lines().any(|line| line == *symbol);
    let missing: Vec<_> = promised.lines().filter(is_missing).collect();
    ensure!(missing.is_empty(), "libhipfile.so no longer exports {}", missing.join(", "));
    Ok(())
}

/// Returns a folder that holds the release's files.
fn unpack_release(shell: &Shell) -> Result<PathBuf> {
    let archive = shell.create_dir("target/api")?.join("release.tar");
    cmd!(shell, "git archive --output {archive} {RELEASE}")
        .run()
        .context("this needs a clone with the full history")?;
    let folder = shell.create_dir(format!("target/api/{RELEASE}"))?;
    cmd!(shell, "tar -xf {archive} -C {folder}").run()?;
    Ok(folder)
}

/// Compiles the client against the `hipfile` in `tree`. It is a project of its own, because the
/// workspace would turn `__internals` on.
fn compile_client(shell: &Shell, tree: &Path) -> Result<()> {
    let source = shell.current_dir().join(CLIENT);
    let library = tree.join("hipfile");
    let manifest = format!(
        r#"[workspace]

[package]
name = "frozen-client"
edition = "2024"

[lib]
path = {source:?}

[dependencies]
bytemuck = "1"
hipfile = {{ path = {library:?}, features = {STABLE_FEATURES:?} }}
"#
    );
    let project = shell.create_dir("target/api/client")?;
    shell.write_file(project.join("Cargo.toml"), manifest)?;
    // With the workspace's versions, most dependencies have been compiled already.
    shell.copy_file("Cargo.lock", &project)?;
    cmd!(shell, "cargo check --quiet --manifest-path {project}/Cargo.toml --target-dir target")
        .run()?;
    Ok(())
}

fn check_client(shell: &Shell) -> Result<()> {
    // This shows that the client asks for nothing but what the release had.
    compile_client(shell, &unpack_release(shell)?)
        .with_context(|| format!("{CLIENT} does not compile against {RELEASE}"))?;
    compile_client(shell, &shell.current_dir())
        .with_context(|| format!("{CLIENT} no longer compiles: the public API has changed"))
}

/// Builds cargo-semver-checks under `target/`, unless it is there, and returns its path.
fn install_semver_checks(shell: &Shell) -> Result<PathBuf> {
    let root = shell.create_dir(format!("target/cargo-semver-checks-{SEMVER_CHECKS_VERSION}"))?;
    let program = root.join("bin/cargo-semver-checks");
    if !shell.path_exists(&program) {
        // Its own profile optimises every dependency, which takes far longer than our one run.
        cmd!(shell, "cargo install --quiet --locked --debug --root {root}")
            .args(["--config", r#"profile.dev.package."*".opt-level=0"#])
            .args(["--config", "profile.dev.debug=false"])
            .arg(format!("cargo-semver-checks@{SEMVER_CHECKS_VERSION}"))
            .run()?;
    }
    Ok(program)
}

fn check_semver(shell: &Shell) -> Result<()> {
    let program = install_semver_checks(shell)?;
    cmd!(shell, "{program} semver-checks --package hipfile --baseline-rev {RELEASE}")
        .args(["--only-explicit-features", "--features", &STABLE_FEATURES.join(",")])
        // Otherwise a new version number would excuse any break.
        .args(["--release-type", "minor"])
        .run()?;
    Ok(())
}

pub(crate) fn run(shell: &Shell, Args { checks }: Args) -> Result<()> {
    for check in checks {
        match check {
            Check::Exports => check_exports(shell)?,
            Check::Client => check_client(shell)?,
            Check::Semver => check_semver(shell)?,
        }
    }
    Ok(())
}
