//! Times loads from a loopback server that is paced like S3, beside other loaders.
//!
//! This process only directs. The server and each row's client are child processes, so that a row
//! starts with no connection open and its CPU time and memory are its own.

mod child;
mod client;
mod content;
mod layout;
mod loads;
mod measure;
mod memory;
mod peers;
mod plain;
mod rows;
mod server;
mod table;
mod tuning;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum, value_parser};

/// Times loads from a loopback server that is paced like S3, beside other loaders
#[derive(Parser)]
#[command(bin_name = "cargo xtask remote")]
struct Args {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(clap::Args)]
struct Options {
    /// About how large the model is. The memory row also uses one that is four times as large
    #[arg(long, default_value = "4GB", value_parser = |text: &str| parse_size::parse_size(text))]
    size: u64,
    /// The rows to run, with commas between them [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// How many runs follow the first in each row
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
    /// What the server waits before each answer, in milliseconds
    #[arg(long, default_value_t = 30)]
    latency_ms: u64,
    /// The speed of each connection, in MB/s
    #[arg(long, default_value_t = 90, value_parser = value_parser!(u64).range(1..))]
    connection_mb_s: u64,
    /// The seconds after which a peer's load is stopped
    #[arg(long, default_value_t = 10)]
    peer_limit_s: u64,
    /// The Python that has PyTorch and the peers
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// The script that runs the peers
    #[arg(long, default_value = "dev/bench/peers/remote.py")]
    peers: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Row {
    /// hipfile: Model::open and load, from s3://
    Load,
    /// hipfile: one LoadPlan on a stream
    Plan,
    /// hipfile: as load, from http://
    Http,
    /// hipfile: rank 3 of 8, split by rows
    Rank,
    /// hipfile: saving a checkpoint
    Upload,
    /// The best plain downloader, into host memory
    Plain,
    /// The best plain downloader, through pinned memory to the device
    PlainGpu,
    /// Run:ai's model streamer, at its defaults and at its best
    Runai,
    /// KvikIO's RemoteFile, at its defaults and at its best
    Kvikio,
    /// hipfile: as load, with one request in 100 stalled for 5 s
    Stalls,
    /// hipfile: the peak of host memory, at two sizes
    Memory,
}

/// What this program is when it is its own child.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Server,
    #[command(hide = true)]
    Client,
}

fn main() -> Result<()> {
    let Args { options, role } = Args::parse();
    match role {
        Some(Role::Server) => server::serve(),
        Some(Role::Client) => client::serve(),
        None => rows::run(&options),
    }
}
