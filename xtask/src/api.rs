//! Checks that a program or a script written for a release still works: in Rust, in C, and with the
//! tool. `dev/compat` has a folder for each release.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::cargo;

struct Release {
    commit: &'static str,
    /// The features that are stable API. The inner crates and `__internals` promise nothing.
    features: &'static [&'static str],
}

const RELEASES: [Release; 2] = [
    Release { commit: "b17edb1", features: &["cudarc", "safetensors"] },
    Release { commit: "bc9370f", features: &["cudarc", "remote", "safetensors"] },
];

/// It must understand the JSON of the toolchain's rustdoc, so a new Rust may need a new version.
const SEMVER_CHECKS_VERSION: &str = "0.51.0";

/// Only rustdoc gets the variable that allows JSON. Build scripts watch it, and would run again.
const JSON_RUSTDOC: &str = r#"#!/bin/sh
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format=json \
    --document-private-items --document-hidden-items --cap-lints=allow
"#;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    /// The C library exports each released symbol
    Exports,
    /// The tool takes each released flag
    Flags,
    /// Each frozen client compiles, against its release and against this tree
    Client,
    /// cargo-semver-checks finds no break
    Semver,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which checks to run
    #[arg(default_values = ["exports", "flags", "client", "semver"])]
    checks: Vec<Check>,
}

fn check_exports(shell: &Shell) -> Result<()> {
    let library = cargo::build(shell)?.join("libhipfile.so");
    let exported = cmd!(shell, "nm --dynamic --defined-only --just-symbols {library}").read()?;
    let promised = shell.read_file("dev/compat/b17edb1/exports.txt")?;
    let is_missing = |symbol: &&str| !exported.lines().any(|line| line == *symbol);
    let missing: Vec<_> = promised.lines().filter(is_missing).collect();
    ensure!(missing.is_empty(), "libhipfile.so no longer exports {}", missing.join(", "));
    Ok(())
}

fn check_flags(shell: &Shell) -> Result<()> {
    let tool = cargo::build(shell)?.join("hipfile");
    for line in shell.read_file("dev/compat/bc9370f/commands.txt")?.lines() {
        // The tool parses what comes before `--help`, and then does nothing.
        let arguments = line.split_whitespace();
        cmd!(shell, "{tool} {arguments...} --help").ignore_stdout().run()?;
    }
    Ok(())
}

impl Release {
    /// Returns a folder that holds the release's files.
    fn unpack(&self, shell: &Shell) -> Result<PathBuf> {
        let commit = self.commit;
        let folder = shell.create_dir(format!("target/api/{commit}"))?;
        cmd!(shell, "git archive --output {folder}.tar {commit}")
            .run()
            .context("this needs a clone with the full history")?;
        cmd!(shell, "tar -xf {folder}.tar -C {folder}").run()?;
        Ok(folder)
    }

    /// A shell inside a project that has the release's client, and the `hipfile` of `tree`. In the
    /// workspace, `__internals` would be on.
    fn client(&self, shell: &Shell, tree: &Path) -> Result<Shell> {
        let Self { commit, features } = self;
        let source = shell.current_dir().join(format!("dev/compat/{commit}/client.rs"));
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
hipfile = {{ path = {library:?}, features = {features:?} }}
"#
        );
        let project = shell.create_dir("target/api/client")?;
        shell.write_file(project.join("Cargo.toml"), manifest)?;
        shell.copy_file("Cargo.lock", &project)?;
        let inside = cargo::outside(shell);
        inside.change_dir(project);
        Ok(inside)
    }

    fn check_client(&self, shell: &Shell) -> Result<()> {
        // The first shows that the client asks for nothing but what the release had.
        for tree in [self.unpack(shell)?, shell.current_dir()] {
            let inside = self.client(shell, &tree)?;
            cmd!(inside, "cargo check --quiet").run().with_context(|| {
                format!("the client of {} does not compile against {tree:?}", self.commit)
            })?;
        }
        Ok(())
    }

    fn check_semver(&self, shell: &Shell) -> Result<()> {
        let program = install_semver_checks(shell)?;
        let rustdoc = shell.create_dir("target/api")?.join("rustdoc");
        shell.write_file(&rustdoc, JSON_RUSTDOC)?;
        cmd!(shell, "chmod +x {rustdoc}").quiet().run()?;
        // The program can make this JSON itself, but it would compile every dependency twice more.
        for (name, tree) in [("old", self.unpack(shell)?), ("new", shell.current_dir())] {
            let inside = self.client(shell, &tree)?;
            cmd!(inside, "cargo rustdoc --quiet --package hipfile")
                .env("RUSTDOC", &rustdoc)
                .run()?;
            cmd!(shell, "mv target/outside/doc/hipfile.json target/api/{name}.json").run()?;
        }
        cmd!(shell, "{program} semver-checks")
            .args([
                "--baseline-rustdoc=target/api/old.json",
                "--current-rustdoc=target/api/new.json",
            ])
            // Otherwise a new version number would excuse any break.
            .arg("--release-type=minor")
            .run()
            .with_context(|| format!("the API of {} has changed", self.commit))
    }
}

/// Builds cargo-semver-checks under `target/`, unless it is there, and returns its path.
fn install_semver_checks(shell: &Shell) -> Result<PathBuf> {
    let root = shell.create_dir(format!("target/cargo-semver-checks-{SEMVER_CHECKS_VERSION}"))?;
    let program = root.join("bin/cargo-semver-checks");
    if !shell.path_exists(&program) {
        // Its own profile optimises every dependency, which takes far longer than our runs.
        cmd!(shell, "cargo install --quiet --locked --debug --root {root}")
            .args(["--config", r#"profile.dev.package."*".opt-level=0"#])
            .args(["--config", "profile.dev.debug=false"])
            .arg(format!("cargo-semver-checks@{SEMVER_CHECKS_VERSION}"))
            // In a folder of its own, it keeps no other build waiting.
            .env_remove("CARGO_TARGET_DIR")
            .run()?;
    }
    Ok(program)
}

pub(crate) fn run(shell: &Shell, Args { checks }: Args) -> Result<()> {
    for check in checks {
        match check {
            Check::Exports => check_exports(shell)?,
            Check::Flags => check_flags(shell)?,
            Check::Client => RELEASES.iter().try_for_each(|it| it.check_client(shell))?,
            Check::Semver => RELEASES.iter().try_for_each(|it| it.check_semver(shell))?,
        }
    }
    Ok(())
}
