//! The server's process, and the handle to it. The shards are memory files, so that sending them
//! copies nothing and leaves the CPUs to the client.

use std::fs::File;
use std::io::Write;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use hipfile_test_server::{Fault, Server};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::child::{self, Child};
use crate::content;
use crate::layout::{BUCKET, INDEX, Layout, PREFIX, Shard};

pub(crate) const STALL_ONE_IN: usize = 100;
pub(crate) const STALL: Duration = Duration::from_secs(5);
/// Small enough to stay in the CPU's cache between being made and being written.
const FILL_STEP_BYTES: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) layout: Layout,
    pub(crate) latency: Duration,
    pub(crate) bytes_per_second: u64,
}

#[derive(Serialize, Deserialize)]
enum Order {
    TakeTraffic,
    BeginStalls,
}

/// What the server has done since it was last asked.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub(crate) requests: usize,
    pub(crate) most_at_once: usize,
    pub(crate) bytes_sent: u64,
    pub(crate) stalls: usize,
    pub(crate) cpu_seconds: f64,
}

pub(crate) struct ServerProcess {
    child: Child,
    pub(crate) setup: Setup,
    pub(crate) url: String,
}

impl ServerProcess {
    pub(crate) fn start(setup: Setup) -> Result<Self> {
        let mut child = Child::spawn(Child::own_command("server")?)?;
        let url = child.ask(&setup).context("cannot start the server")?;
        Ok(Self { child, setup, url })
    }

    pub(crate) fn take_traffic(&mut self) -> Result<Traffic> {
        self.child.ask(&Order::TakeTraffic)
    }

    pub(crate) fn begin_stalls(&mut self) -> Result<()> {
        self.child.ask(&Order::BeginStalls)
    }

    /// Points a client at this server and at nothing else. Without static keys, an S3 client would
    /// ask the cloud's metadata address for some.
    pub(crate) fn confine(&self, client: &mut Command) {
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
pub(crate) fn serve() -> Result<()> {
    let setup: Setup = child::next_order()?.context("the server was given no model")?;
    // A client may open more connections than the usual limit of 1024 descriptors allows.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let server = Server::start();
    server.set_pace(setup.latency, setup.bytes_per_second);
    server.put(&format!("{BUCKET}/{PREFIX}/{INDEX}"), setup.layout.index());
    content::in_parallel(&setup.layout.shards, |shard| {
        server.put_file(&shard.path(), memory_file(shard)?);
        Ok(())
    })?;
    child::answer(Ok(server.url()))?;

    let stalls = Arc::new(AtomicUsize::new(0));
    let mut cpu_before = child::cpu_seconds();
    while let Some(order) = child::next_order()? {
        match order {
            Order::BeginStalls => {
                begin_stalls(&server, stalls.clone());
                child::answer(Ok(()))?;
            }
            Order::TakeTraffic => {
                let traffic = Traffic {
                    requests: server.requests().len(),
                    most_at_once: server.most_at_once(),
                    bytes_sent: server.bytes_sent(),
                    stalls: stalls.swap(0, Relaxed),
                    cpu_seconds: child::cpu_seconds() - cpu_before,
                };
                server.clear_requests();
                cpu_before = child::cpu_seconds();
                child::answer(Ok(traffic))?;
            }
        }
    }
    Ok(())
}

fn memory_file(shard: &Shard) -> Result<File> {
    let mut file = File::from(memfd_create(&shard.name, MemfdFlags::CLOEXEC)?);
    file.write_all(&shard.head())?;
    let mut buffer = vec![0; FILL_STEP_BYTES];
    for offset in (shard.data_start()..shard.bytes).step_by(FILL_STEP_BYTES) {
        let bytes = &mut buffer[..FILL_STEP_BYTES.min(shard.bytes - offset)];
        content::fill(bytes, shard, offset);
        file.write_all(bytes)?;
    }
    Ok(file)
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
