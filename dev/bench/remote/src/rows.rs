//! Runs the chosen rows, and works out the figures that compare them.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::client::Work;
use crate::layout::Layout;
use crate::loads::{RANK, RANKS};
use crate::measure::{Client, Runs};
use crate::peers::{Peer, Setting};
use crate::plain::Destination;
use crate::server::{STALL, STALL_ONE_IN, ServerProcess, Setup};
use crate::table::Table;
use crate::{Options, Row, tuning};

/// The memory row's second model is this many times as large as the first.
const LARGER: u64 = 4;
/// A later load can reach a higher peak than the first, and each is slow at the larger size.
const MEMORY_REPEATS: u32 = 1;

struct Bench<'a> {
    options: &'a Options,
    server: ServerProcess,
    table: Table,
    /// Of the `load` row, which the others are compared with.
    load: Option<Runs>,
    /// The rows that failed. A peer's failure is only reported.
    failures: usize,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let server = start_server(options, options.size)?;
    let layout = &server.setup.layout;
    println!(
        "{:.2} GB in {} tensors and {} shards, over loopback with {} ms and {} MB/s a connection, \
         on {} CPUs\n",
        layout.bytes() as f64 / 1e9,
        layout.tensors().count(),
        layout.shards.len(),
        options.latency_ms,
        options.connection_mb_s,
        std::thread::available_parallelism()?,
    );
    let mut bench = Bench { options, server, table: Table::begin(), load: None, failures: 0 };
    for &row in Row::value_variants() {
        if options.rows.is_empty() || options.rows.contains(&row) {
            bench.run(row)?;
        }
    }
    bench.table.end();
    ensure!(bench.failures == 0, "{} of the rows failed", bench.failures);
    Ok(())
}

fn start_server(options: &Options, size: u64) -> Result<ServerProcess> {
    ServerProcess::start(Setup {
        layout: Layout::llama(size.try_into()?),
        latency: Duration::from_millis(options.latency_ms),
        bytes_per_second: options.connection_mb_s * 1_000_000,
    })
}

impl Bench<'_> {
    fn run(&mut self, row: Row) -> Result<()> {
        match row {
            Row::Load => self.load = self.own("hipfile, load", Work::Load),
            Row::Plan => _ = self.own("hipfile, a plan on a stream", Work::Plan),
            Row::Http => _ = self.own("hipfile, load over http://", Work::Http),
            Row::Upload => _ = self.own("hipfile, saving a checkpoint", Work::Upload),
            Row::Rank => self.rank(),
            Row::Plain => self.plain("plain, to the host", Destination::Host),
            Row::PlainGpu => self.plain("plain, to the device", Destination::Device),
            Row::Runai => self.peer(Peer::Runai),
            Row::Kvikio => self.peer(Peer::Kvikio),
            Row::Stalls => self.stalls()?,
            Row::Memory => self.memory()?,
        }
        Ok(())
    }

    fn record(&mut self, name: &str, runs: Result<Runs>) -> Option<Runs> {
        self.table.row(name, &runs);
        self.failures += usize::from(runs.is_err());
        runs.ok()
    }

    fn own(&mut self, name: &str, work: Work) -> Option<Runs> {
        let client = Client::own(&self.server, work);
        let runs = client.and_then(|client| client.runs(&mut self.server, self.options.repeats));
        self.record(name, runs)
    }

    fn compare(&mut self, name: &str, other: &Runs) {
        let Some(load) = &self.load else { return };
        let median = other.median().timing.seconds / load.median().timing.seconds;
        let first = other.first.timing.seconds / load.first.timing.seconds;
        self.table.note(format!(
            "hipfile's load has {median:.2} x the speed of \"{name}\" ({first:.2} x in the first run)."
        ));
    }

    fn rank(&mut self) {
        let name = format!("hipfile, rank {RANK} of {RANKS}");
        let Some(runs) = self.own(&name, Work::Rank) else { return };
        let share = runs.first.checked.bytes as f64;
        let sent = runs.later.iter().map(|run| run.traffic.bytes_sent);
        let most_sent = sent.fold(runs.first.traffic.bytes_sent, u64::max) as f64;
        self.table.note(format!(
            "Rank {RANK} of {RANKS} was sent at most {:.3} x its share of {:.1} MB.",
            most_sent / share,
            share / 1e6,
        ));
    }

    fn plain(&mut self, name: &str, destination: Destination) {
        let runs = tuning::best(&mut self.server, destination).and_then(|tuning| {
            self.table.note(format!("\"{name}\" is best with {tuning}."));
            let mut client = Client::own(&self.server, Work::Plain(destination))?;
            client.tune(tuning)?;
            client.runs(&mut self.server, self.options.repeats)
        });
        if let Some(runs) = self.record(name, runs) {
            self.compare(name, &runs);
        }
    }

    fn peer(&mut self, peer: Peer) {
        self.peer_with(peer, "defaults", Ok(Setting::default()));
        let best = peer.best(&mut self.server, self.options);
        if let Ok(setting) = &best {
            self.table.note(format!("{} is tuned with {setting}.", peer.name()));
        }
        self.peer_with(peer, "tuned", best);
    }

    fn peer_with(&mut self, peer: Peer, label: &str, setting: Result<Setting>) {
        let name = format!("{}, {label}", peer.name());
        let client = setting.and_then(|setting| peer.start(&self.server, self.options, &setting));
        let runs = client.and_then(|client| client.runs(&mut self.server, self.options.repeats));
        self.table.row(&name, &runs);
        if let Ok(runs) = runs {
            self.compare(&name, &runs);
        }
    }

    /// The server stalls from here on, so only the memory row, which has its own, may follow.
    fn stalls(&mut self) -> Result<()> {
        if self.load.is_none() {
            self.run(Row::Load)?;
        }
        self.server.begin_stalls()?;
        let name = format!("hipfile, 1 request in {STALL_ONE_IN} stalled for {STALL:?}");
        let stalled = self.own(&name, Work::Load);
        let (Some(stalled), Some(load)) = (stalled, &self.load) else { return Ok(()) };
        let usual = load.median().timing.seconds;
        let slowest = stalled.later.last().unwrap_or(&stalled.first);
        self.table.note(format!(
            "With stalls the median load takes {:.2} x the time without, and the slowest {:.2} x. \
             The median one met {}. That row's \"At once\" counts requests that the client has left.",
            stalled.median().timing.seconds / usual,
            slowest.timing.seconds / usual,
            stalled.median().traffic.stalls,
        ));
        Ok(())
    }

    fn memory(&mut self) -> Result<()> {
        for size in [self.options.size, self.options.size * LARGER] {
            let mut server = start_server(self.options, size)?;
            let gigabytes = server.setup.layout.bytes() as f64 / 1e9;
            let client = Client::own(&server, Work::Memory);
            let runs = client.and_then(|client| client.runs(&mut server, MEMORY_REPEATS));
            let runs = self.record(&format!("hipfile, memory at {gigabytes:.2} GB"), runs);
            let Some(growth) = runs.and_then(|runs| runs.median().checked.memory) else { continue };
            self.table.note(format!(
                "At {gigabytes:.2} GB, host memory peaks {} MiB beyond {} MiB of pinned staging. On \
                 the host device that includes the model.",
                growth.resident_bytes.saturating_sub(growth.pinned_bytes) >> 20,
                growth.pinned_bytes >> 20,
            ));
        }
        Ok(())
    }
}
