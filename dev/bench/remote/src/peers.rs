//! Runs the other loaders, and finds their best settings.
//!
//! They read their variables once, so each setting has a process of its own.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::Options;
use crate::client::Work;
use crate::measure::Client;
use crate::server::ServerProcess;

const MIB: usize = 1 << 20;
/// A setting whose first run takes this many times the best one's first gets no second run.
const HOPELESS: f64 = 2.0;

#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Runai,
    Kvikio,
}

/// Environment variables. With none, a peer is at its defaults.
#[derive(Clone, Default)]
pub(crate) struct Setting(Vec<(&'static str, String)>);

impl Setting {
    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.push((name, value.to_string()));
        self
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        formatter.write_str(&pairs.join(" "))
    }
}

impl Peer {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Runai => "Run:ai",
            Self::Kvikio => "KvikIO",
        }
    }

    fn settings(self) -> Vec<Setting> {
        match self {
            Self::Runai => runai_settings(),
            Self::Kvikio => kvikio_settings(),
        }
    }

    pub(crate) fn start(
        self,
        server: &ServerProcess,
        options: &Options,
        setting: &Setting,
    ) -> Result<Client> {
        let mut command = Command::new(&options.python);
        command.arg(&options.peers).envs(setting.0.iter().cloned());
        let work = match self {
            Self::Runai => Work::Runai,
            Self::Kvikio => Work::Kvikio,
        };
        Client::start(server, command, work, Duration::from_secs(options.peer_limit_s))
    }

    pub(crate) fn best(self, server: &mut ServerProcess, options: &Options) -> Result<Setting> {
        // Importing PyTorch takes seconds, so all do it at once, and before any of them is timed.
        let settings = self.settings();
        let clients = settings.iter().map(|setting| self.start(server, options, setting));
        let mut clients = clients.collect::<Result<Vec<_>>>()?;
        for client in &mut clients {
            client.ready()?;
        }

        let mut best_first = f64::INFINITY;
        let mut trials = Vec::new();
        for (setting, mut client) in settings.into_iter().zip(clients) {
            let trial = client.run(server).and_then(|first| {
                best_first = best_first.min(first.timing.seconds);
                if first.timing.seconds > HOPELESS * best_first {
                    return Ok(first);
                }
                client.run(server)
            });
            match trial {
                Ok(run) => {
                    let seconds = run.timing.seconds;
                    eprintln!("  {setting}: {seconds:.3} s, {} at once", run.traffic.most_at_once);
                    trials.push((setting, seconds));
                }
                Err(error) => eprintln!("  {setting}: {error:#}"),
            }
        }
        let best = trials.into_iter().min_by(|(_, one), (_, other)| one.total_cmp(other));
        Ok(best.context("it failed with every setting")?.0)
    }
}

fn runai_settings() -> Vec<Setting> {
    let setting = |clients: usize, chunk_mib: usize| {
        Setting::default()
            .with("RUNAI_STREAMER_OBJ_CONCURRENCY", clients)
            .with("RUNAI_STREAMER_CHUNK_BYTESIZE", chunk_mib * MIB)
    };
    let unordered = |setting: Setting| setting.with("RUNAI_STREAMER_ORDERED_YIELD", 0);
    vec![
        setting(4, 8),
        setting(16, 8),
        setting(32, 8),
        setting(16, 16),
        setting(2, 8).with("RUNAI_STREAMER_S3_TARGET_GBPS", 50),
        unordered(setting(8, 8)),
        unordered(setting(16, 8)),
        unordered(setting(16, 8)).with("RUNAI_STREAMER_DEVICE_RING_SLOTS", 16),
    ]
}

fn kvikio_settings() -> Vec<Setting> {
    // Each request in flight pins a bounce buffer, which need be no larger than the request.
    let tasks = |mib: usize| {
        Setting::default()
            .with("KVIKIO_TASK_SIZE", mib * MIB)
            .with("KVIKIO_BOUNCE_BUFFER_SIZE", mib * MIB)
    };
    let pool = |threads: usize, task_mib| tasks(task_mib).with("KVIKIO_NTHREADS", threads);
    let reactors = |requests: usize, task_mib| {
        tasks(task_mib)
            .with("KVIKIO_REMOTE_IO_BACKEND", "MULTI_POLL")
            .with("KVIKIO_REMOTE_IO_NUM_REACTORS", 8)
            .with("KVIKIO_REMOTE_IO_MAX_CONCURRENT_REQUESTS", requests)
    };
    vec![
        pool(64, 16),
        pool(128, 8),
        pool(128, 16),
        pool(256, 4),
        pool(256, 16),
        pool(512, 8),
        reactors(256, 8),
        reactors(512, 4),
    ]
}
