//! The server's process, and the handle to it. The shards are memory files, so that sending them
//! copies nothing and leaves the CPUs to the client.

use std::fs::File;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use hipfile::internals::Rewrite;
use hipfile::{Device, RegisteredFile};
use hipfile_cli::harness::{Child, Input, TIMEOUT, Values, child, cpu_seconds, on_threads};
use hipfile_test_server::{Fault, Server};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Options, Work};

pub(super) const BUCKET: &str = "bench";
pub(super) const FOLDER: &str = "bench/model";
pub(super) const INDEX: &str = "model.safetensors.index.json";

const SHARDS: usize = 4;
const STALL_ONE_IN: usize = 100;
const STALL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(super) shards: Vec<Input>,
    pub(super) latency: Duration,
    pub(super) bytes_per_second: u64,
    has_stalls: bool,
    is_packed: bool,
}

impl Setup {
    pub(super) fn bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.len).sum()
    }
}

/// What the server has done since it was last asked.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Traffic {
    pub(super) requests: usize,
    pub(super) most_at_once: usize,
    pub(super) bytes_sent: usize,
    pub(super) stalls: usize,
    pub(super) cpu_seconds: f64,
}

pub(super) struct ServerProcess<'a> {
    pub(super) options: &'a Options,
    child: Mutex<Child>,
    pub(super) setup: Setup,
    pub(super) url: String,
}

impl<'a> ServerProcess<'a> {
    pub(super) fn start(options: &'a Options, work: Work, size: usize) -> Result<Self> {
        let is_packed = work == Work::Packed;
        let values = if is_packed { Values::Weights } else { Values::Noise };
        let setup = Setup {
            is_packed,
            shards: Input::shards(size, SHARDS).iter().map(|shard| shard.with(values)).collect(),
            latency: Duration::from_millis(options.latency_ms),
            bytes_per_second: options.connection_mb_s * 1_000_000,
            has_stalls: work == Work::Stalls,
        };
        let mut child = Child::start(&mut child::own_command("remote-server")?, &setup)?;
        let url = child.receive(TIMEOUT).context("cannot start the server")?;
        Ok(Self { options, child: Mutex::new(child), setup, url })
    }

    pub(super) fn take_traffic(&self) -> Result<Traffic> {
        self.child.lock().ask(&())
    }

    /// Points a client at this server and at nothing else. Without static keys, an S3 client would
    /// ask the cloud's metadata address for some.
    pub(super) fn confine(&self, client: &mut Command) {
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("AWS_") || upper.ends_with("_PROXY") {
                client.env_remove(name);
            }
        }
        client.envs([
            ("AWS_ACCESS_KEY_ID", "bench"),
            ("AWS_SECRET_ACCESS_KEY", "bench"),
            ("AWS_ENDPOINT_URL", &self.url),
            ("AWS_REGION", "us-east-1"),
            ("AWS_DEFAULT_REGION", "us-east-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.url),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
            ("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "0"),
        ]);
    }
}

/// The child's side.
pub(crate) fn main(setup: Setup) -> Result<()> {
    // A client may open more connections than the usual limit of 1024 descriptors allows.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let server = Server::start();
    server.set_pace(setup.latency, setup.bytes_per_second);
    on_threads(&setup.shards, |shard| {
        let new_file = || memfd_create(&shard.path, MemfdFlags::CLOEXEC).map(File::from);
        let mut file = new_file()?;
        shard.write(&file)?;
        if setup.is_packed {
            let plain = RegisteredFile::from_fd(std::mem::replace(&mut file, new_file()?))?;
            let rewrite = Rewrite::of_file(&Device::host()?, &shard.path, &plain)?;
            rewrite.write_packed(&RegisteredFile::duplicate(&file)?, drop)?;
        }
        server.put_file(&format!("{FOLDER}/{}", shard.path.display()), file);
        Ok(())
    })?;
    let mut index = json!({"metadata": {}, "weight_map": {}});
    for shard in &setup.shards {
        for tensor in &shard.tensors {
            index["weight_map"][&tensor.name] = json!(shard.path);
        }
    }
    server.put(&format!("{FOLDER}/{INDEX}"), index.to_string());

    let stalls = Arc::new(AtomicUsize::new(0));
    if setup.has_stalls {
        begin_stalls(&server, stalls.clone());
    }
    let mut cpu_before = cpu_seconds();
    child::serve(server.url(), |()| {
        let traffic = Traffic {
            requests: server.requests().len(),
            most_at_once: server.most_at_once(),
            bytes_sent: server.bytes_sent().try_into()?,
            stalls: stalls.swap(0, Relaxed),
            cpu_seconds: cpu_seconds() - cpu_before,
        };
        server.clear_requests();
        cpu_before = cpu_seconds();
        Ok(traffic)
    })
}

/// The count runs on from load to load, so the stalls fall on other requests each time, those that
/// open the model among them. They take turns to come before the head and halfway through the body.
fn begin_stalls(server: &Server, stalls: Arc<AtomicUsize>) {
    let arrivals = AtomicUsize::new(1);
    server.set_faults(move |request| {
        let arrival = arrivals.fetch_add(1, Relaxed);
        if !arrival.is_multiple_of(STALL_ONE_IN) {
            return None;
        }
        stalls.fetch_add(1, Relaxed);
        let is_in_body = arrival.is_multiple_of(2 * STALL_ONE_IN);
        let bytes = match &request.range {
            Some(range) if is_in_body && range.end < u64::MAX => (range.end - range.start) / 2,
            _ => 0,
        };
        Some(Fault::StallAfter { bytes: bytes as usize, time: STALL })
    });
}
