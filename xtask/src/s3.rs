//! Runs the tests that need a real S3 server, or any command, against one on loopback.

mod server;

use std::ffi::OsString;

use anyhow::Result;
use xshell::{Shell, cmd};

pub(crate) use self::server::Server;
use crate::outside;

/// Naming no package selects the same features as a plain `cargo test`, whose build is then reused.
const TESTS: [&str; 6] = ["test", "--locked", "--test", "s3", "--test", "urls"];

const FETCH_GPT2: &str = "
from huggingface_hub import hf_hub_download
print(hf_hub_download('openai-community/gpt2', 'model.safetensors'))
";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to run, with the server's address, keys and HIPFILE_TEST_BUCKET in its environment. By
    /// default: every test that needs the server, and a round trip of GPT-2
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(shell: &Shell, args: Args) -> Result<()> {
    let Some((program, arguments)) = args.command.split_first() else { return run_tests(shell) };
    let server = Server::start(shell)?;
    Ok(server.client(shell.cmd(program)).args(arguments).run()?)
}

fn run_tests(shell: &Shell) -> Result<()> {
    // Whatever needs the network comes first, while the user's proxy variables are still set.
    cmd!(shell, "cargo {TESTS...} --quiet --no-run").run()?;
    let python = outside::python(shell, "models", &["huggingface_hub", "safetensors", "numpy"])?;
    let model = cmd!(shell, "{python} -c {FETCH_GPT2}").read()?;

    let server = Server::start(shell)?;
    let tests = || server.client(cmd!(shell, "cargo {TESTS...} -- --ignored"));
    tests().args(["--skip", "gpt2"]).run()?;
    Ok(tests()
        .arg("gpt2")
        .env("HIPFILE_TEST_MODEL", model)
        .env("HIPFILE_TEST_PYTHON", python)
        .run()?)
}
