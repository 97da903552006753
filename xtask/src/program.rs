//! Runs one of dev/bench's benchmarks. That is a package of its own, so that no other chore has to
//! build its FUSE server or its HTTP client.

use anyhow::Result;
use xshell::{Shell, cmd};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Passed on to the program; try --help
    #[arg(allow_hyphen_values = true)]
    options: Vec<String>,
}

pub(crate) fn run(shell: &Shell, benchmark: &str, Args { options }: Args) -> Result<()> {
    Ok(cmd!(shell, "cargo run --release --package hipfile-bench -- {benchmark} {options...}")
        .run()?)
}
