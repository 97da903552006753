//! Times loads from a loopback server that is paced like S3, beside other loaders.
//!
//! This process only directs. The server and each row's client are child processes, so that a row
//! starts with no connection open and its CPU time and memory are its own.

pub(crate) mod client;
mod loads;
mod measure;
mod memory;
mod plain;
mod plain_upload;
pub(crate) mod rows;
pub(crate) mod server;
mod sweep;

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// About how large the model is. The memory row also uses one that is four times as large
    #[arg(long, default_value = "4GB", value_parser = hipfile_cli::size)]
    size: usize,
    /// The rows to run, with commas between them [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Work>,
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

/// A row. Its description here is also its name in the table.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Work {
    /// hipfile: Model::open and load, from s3://
    Load,
    /// hipfile: as load, of packed weights, in plain bytes
    Packed,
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
    /// The best plain downloader, to the device
    PlainGpu,
    /// The best plain uploader, from host memory
    PlainUpload,
    /// Run:ai's model streamer
    Runai,
    /// KvikIO's RemoteFile
    Kvikio,
    /// hipfile: as load, 1 request in 100 stalled for 5 s
    Stalls,
    /// hipfile: as load, with the peak of host memory
    Memory,
}

impl Work {
    fn is_peer(self) -> bool {
        matches!(self, Self::Runai | Self::Kvikio)
    }
}
