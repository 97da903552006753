//! Runs the tests that need a real object store, or any command, against one on loopback.

mod azurite;
mod minio;
mod seaweedfs;
mod server;

use std::ffi::OsString;
use std::path::Path;
use std::slice;

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};

use self::server::Server;
use crate::{cargo, outside};

const FETCH_GPT2: &str = "
from huggingface_hub import hf_hub_download
print(hf_hub_download('openai-community/gpt2', 'model.safetensors'))
";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Kind {
    /// It speaks S3
    Seaweedfs,
    /// It speaks S3, and insists on its region
    Minio,
    /// Microsoft's emulator of Azure
    Azurite,
}

impl Kind {
    /// Returns once the server takes uploads.
    pub(crate) fn start(self, shell: &Shell) -> Result<Server> {
        match self {
            Self::Seaweedfs => seaweedfs::start(shell),
            Self::Minio => minio::start(shell),
            Self::Azurite => azurite::start(shell),
        }
    }
}

pub(crate) fn install_all(shell: &Shell) -> Result<()> {
    seaweedfs::install(shell)?;
    minio::install(shell)?;
    azurite::install(shell).map(drop)
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The one server to start [default: each in turn for the tests, and seaweedfs for a command]
    #[arg(long)]
    server: Option<Kind>,
    /// What to run, with the server's address, keys and HIPFILE_TEST_BUCKET in its environment. By
    /// default: every test that needs a server, and a round trip of GPT-2
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(shell: &Shell, Args { server, command }: Args) -> Result<()> {
    let Some((program, arguments)) = command.split_first() else {
        return run_tests(shell, server.as_ref().map_or(Kind::value_variants(), slice::from_ref));
    };
    let server = server.unwrap_or(Kind::Seaweedfs).start(shell)?;
    Ok(server.client(shell.cmd(program)).args(arguments).run()?)
}

/// Downloads GPT-2, unless that has been done, and returns its path.
pub(crate) fn gpt2(shell: &Shell, python: &Path) -> Result<String> {
    Ok(cmd!(shell, "{python} -c {FETCH_GPT2}").read()?)
}

fn run_tests(shell: &Shell, kinds: &[Kind]) -> Result<()> {
    let cargo_test = || cargo::test(shell).args(["--test", "stores", "--test", "urls"]);
    // Whatever needs the network comes first, while the user's proxy variables are still set.
    cargo_test().args(["--quiet", "--no-run"]).run()?;
    let python = outside::python_for_models(shell)?;
    let model = gpt2(shell, &python)?;

    for kind in kinds {
        println!("Testing against {kind:?}");
        let server = kind.start(shell)?;
        let tests = || server.client(cargo_test().args(["--", "--ignored"]));
        tests().args(["--skip", "gpt2"]).run()?;
        // A real model shows the same on each server, and takes longer than all the other tests.
        if *kind == kinds[0] {
            let gpt2 = tests().arg("gpt2").env("HIPFILE_TEST_MODEL", &model);
            gpt2.env("HIPFILE_TEST_PYTHON", &python).run()?;
        }
    }
    Ok(())
}
