//! The conformance cases that are also run for longer, or under valgrind.

use anyhow::Result;
use xshell::{Shell, cmd};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long to run. From 60 on, memory must stay flat too
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    /// host, host-strict, host-meagre, hip or cuda
    #[arg(long, default_value = "host-strict")]
    on: String,
}

pub(crate) fn soak(shell: &Shell, Args { seconds, on }: Args) -> Result<()> {
    shell.set_var("HIPFILE_SOAK_SECONDS", seconds.to_string());
    shell.set_var("HIPFILE_RUNTIME", on.split('-').next().unwrap_or_default());
    let case = format!("{on}::soak::mixed");
    Ok(cmd!(shell, "cargo test --all-features --test conformance -- {case}").run()?)
}

pub(crate) fn memcheck(shell: &Shell) -> Result<()> {
    shell.set_var("HIPFILE_RUNTIME", "host");
    // Forgetting leaks by design, and valgrind runs one thread at a time.
    let runner = "target.'cfg(unix)'.runner=['valgrind', '--quiet', '--error-exitcode=9', '--leak-check=no', '--fair-sched=yes']";
    Ok(cmd!(
        shell,
        "cargo test --config {runner} --all-features --test conformance -- host::lifetimes::"
    )
    .run()?)
}
