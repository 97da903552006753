//! Runs the tests that need a real S3 server, or any command, against one on loopback.

mod server;

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

pub(crate) use self::server::Server;
use crate::{cargo, outside};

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

/// Downloads GPT-2, unless that has been done, and returns its path.
pub(crate) fn gpt2(shell: &Shell, python: &Path) -> Result<String> {
    Ok(cmd!(shell, "{python} -c {FETCH_GPT2}").read()?)
}

fn run_tests(shell: &Shell) -> Result<()> {
    let cargo_test = || cargo::test(shell).args(["--test", "s3", "--test", "urls"]);
    // Whatever needs the network comes first, while the user's proxy variables are still set.
    cargo_test().args(["--quiet", "--no-run"]).run()?;
    let python = outside::python_for_models(shell)?;
    let model = gpt2(shell, &python)?;

    let server = Server::start(shell)?;
    let tests = || server.client(cargo_test().args(["--", "--ignored"]));
    tests().args(["--skip", "gpt2"]).run()?;
    Ok(tests()
        .arg("gpt2")
        .env("HIPFILE_TEST_MODEL", model)
        .env("HIPFILE_TEST_PYTHON", python)
        .run()?)
}
