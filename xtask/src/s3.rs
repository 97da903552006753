//! Runs commands against a real S3 server on loopback.

mod server;

use std::ffi::OsString;

use anyhow::{Context, Result};
use xshell::Shell;

pub(crate) use self::server::Server;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to run, with the server's address, keys and HIPFILE_TEST_BUCKET in its environment
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(shell: &Shell, args: Args) -> Result<()> {
    let (program, arguments) = args.command.split_first().context("name a command after `--`")?;
    let server = Server::start(shell)?;
    Ok(server.client(shell.cmd(program)).args(arguments).run()?)
}
