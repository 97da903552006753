//! The benchmarks that need a server of their own. They are built from `hipfile bench`'s harness.

mod fuse;
mod remote;

use anyhow::Result;
use clap::Parser;
use hipfile_cli::harness::child;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Program {
    /// Times loads from a loopback server that is paced like S3, beside other loaders
    Remote(remote::Options),
    /// Times a cold read through a FUSE mount that delays each read, beside the best plain reader
    Fuse(fuse::Options),
    #[command(hide = true)]
    RemoteServer,
    #[command(hide = true)]
    RemoteClient,
    #[command(hide = true)]
    FuseServer,
}

fn main() -> Result<()> {
    match Program::parse() {
        Program::Remote(options) => remote::rows::run(&options),
        Program::Fuse(options) => fuse::run(&options),
        Program::RemoteServer => child::run(remote::server::main),
        Program::RemoteClient => child::run(remote::client::main),
        Program::FuseServer => child::run(fuse::server::main),
    }
}
