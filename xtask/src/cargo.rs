//! The ways in which chores call Cargo, so that each dependency is compiled as seldom as can be.
//!
//! Choosing packages with `--package` changes the features of their dependencies, which are then
//! compiled again. So a chore chooses the whole workspace, as the README's test command does.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

/// Builds the libraries, the programs and the examples, and returns their folder.
pub(crate) fn build(shell: &Shell) -> Result<PathBuf> {
    cmd!(shell, "cargo build --quiet --locked --workspace --lib --bins --examples").run()?;
    Ok(shell.current_dir().join("target/debug"))
}

pub(crate) fn test(shell: &Shell) -> Cmd<'_> {
    cmd!(shell, "cargo test --locked --workspace")
}

/// The option that has Cargo start each test under `program`, which comes with its arguments.
pub(crate) fn runner(program: &[&str]) -> String {
    format!("--config=target.'cfg(unix)'.runner={program:?}")
}

/// Runs the conformance cases that have `filter` in their names. There must be some.
pub(crate) fn conformance(shell: &Shell, options: &[String], filter: &str) -> Result<()> {
    let cases = || test(shell).args(options).args(["--test", "conformance", "--", filter]);
    ensure!(cases().arg("--list").read()?.contains(filter), "no case is named {filter}");
    Ok(cases().run()?)
}

/// A shell in which another project reuses the dependencies that the workspace has compiled. What
/// that project builds is in `target/outside`.
pub(crate) fn outside(shell: &Shell) -> Shell {
    let (outside, target) = (shell.clone(), shell.current_dir().join("target"));
    outside.set_var("CARGO_TARGET_DIR", target.join("outside"));
    outside.set_var("CARGO_BUILD_BUILD_DIR", target);
    // The workspace compiles its dependencies so, and its own crates otherwise. That difference
    // keeps Cargo from taking the crates of a clone for those of this checkout.
    outside.set_var("CARGO_PROFILE_DEV_DEBUG", "false");
    outside
}
