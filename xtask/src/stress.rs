//! The conformance cases that are also run for longer, or under valgrind.

use anyhow::Result;
use xshell::Shell;

use crate::cargo;

/// How the names start of the cases that give raw memory to other threads: buffers of each kind
/// with work in flight, snapshots, and the page cache.
const UNDER_VALGRIND: [&str; 4] = [
    "host::lifetimes::",
    "host::saving::a_snapshot_is_of_its_point",
    "host::saving::borrowed_host_tensors",
    "host::lending::blocking_and_background_reads",
];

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
    cargo::conformance(shell, &[], &format!("{on}::soak::mixed"))
}

pub(crate) fn memcheck(shell: &Shell) -> Result<()> {
    shell.set_var("HIPFILE_RUNTIME", "host");
    // Forgetting leaks by design, and valgrind runs one thread at a time.
    let valgrind = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=no", "--fair-sched=yes"];
    let options = [cargo::runner(&valgrind)];
    UNDER_VALGRIND.iter().try_for_each(|filter| cargo::conformance(shell, &options, filter))
}
