//! Runs the chosen rows, and prints each with the figures that explain it.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hipfile_cli::harness::{Row, Target, cpu_count, gigabytes};

use super::client::Outcome;
use super::measure::{Client, Trial, Trials};
use super::server::ServerProcess;
use super::{Options, Work, sweep};

/// The memory row's second model is this many times as large as the first.
const LARGER: usize = 4;
/// A later load can reach a higher peak than the first, and each is slow at the larger size.
const MEMORY_REPEATS: u32 = 1;

struct Bench<'a> {
    server: ServerProcess<'a>,
    /// Of the `load` row, which the others are compared with.
    load: Option<Trials>,
    /// The same of the `upload` row.
    upload: Option<Trials>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Options { size, latency_ms, connection_mb_s, rows, .. } = options;
    ensure!(*size >= 8 << 20, "--size must be at least 8 MiB");
    let server = ServerProcess::start(options, Work::Load, *size)?;
    let (size, shards) = (gigabytes(server.setup.bytes()), server.setup.shards.len());
    println!(
        "{size:.2} GB in {shards} shards, over loopback with {latency_ms} ms and {connection_mb_s} \
         MB/s a connection, on {} CPUs; medians",
        cpu_count(),
    );
    let mut bench = Bench { server, load: None, upload: None };
    let mut failures = 0;
    for &work in Work::value_variants() {
        let is_needed =
            work == Work::Load && rows.iter().any(|row| matches!(row, Work::Stalls | Work::Packed));
        let is_chosen = rows.is_empty() || rows.contains(&work) || is_needed;
        if is_chosen && let Err(error) = bench.measure(work) {
            println!("{work:?} failed: {error:#}");
            failures += usize::from(!work.is_peer());
        }
    }
    ensure!(failures == 0, "{failures} of the rows failed");
    Ok(())
}

impl Bench<'_> {
    fn measure(&mut self, work: Work) -> Result<()> {
        let Options { size, repeats, .. } = *self.server.options;
        let client = |setting| Client::start(&self.server, work, setting)?.ready();
        match work {
            Work::Load | Work::Plan | Work::Http | Work::Upload => {
                let trials = client("")?.trials(repeats)?;
                self.print(work, &trials, None)?;
                match work {
                    Work::Load => self.load = Some(trials),
                    Work::Upload => self.upload = Some(trials),
                    _ => {}
                }
                Ok(())
            }
            Work::Packed => self.print(work, &self.on_new_server(work, size, repeats)?, None),
            Work::Rank => {
                let trials = client("")?.trials(repeats)?;
                let share = trials.first.outcome.run.bytes as f64;
                let sent = trials.later.iter().map(|trial| trial.traffic.bytes_sent);
                let most = sent.fold(trials.first.traffic.bytes_sent, usize::max) as f64 / share;
                let note = format!("It was sent at most {most:.3} x its {:.1} MB.", share / 1e6);
                self.print(work, &trials, Some(note))
            }
            Work::Plain | Work::PlainGpu | Work::PlainUpload => {
                let tuning = sweep::best_tuning(client("")?, &self.server.setup, work)?;
                let mut tuned = client("")?;
                tuned.tuning = Some(tuning);
                self.print(work, &tuned.trials(repeats)?, Some(format!("It is tuned to {tuning}.")))
            }
            Work::Runai | Work::Kvikio => {
                match client("").and_then(|client| client.trials(repeats)) {
                    Ok(trials) => self.print(work, &trials, Some("It is not tuned.".into()))?,
                    Err(error) => println!("{work:?} failed at its defaults: {error:#}"),
                }
                let setting = sweep::best_setting(&self.server, work)?;
                let note = format!("It is tuned with {setting}.");
                self.print(work, &client(&setting)?.trials(repeats)?, Some(note))
            }
            Work::Stalls => {
                let usual = self.load.as_ref().context("it needs the load row")?.median().seconds();
                let trials = self.on_new_server(work, size, repeats)?;
                let note = format!(
                    "The median run met {} stalls and took {:.2} x the time without, and the \
                     slowest {:.2} x. Requests that the client has left count as in flight.",
                    trials.median().traffic.stalls,
                    trials.median().seconds() / usual,
                    trials.slowest().seconds() / usual,
                );
                self.print(work, &trials, Some(note))
            }
            Work::Memory => self.memory(size).and_then(|()| self.memory(size * LARGER)),
        }
    }

    fn on_new_server(&self, work: Work, size: usize, repeats: u32) -> Result<Trials> {
        let server = ServerProcess::start(self.server.options, work, size)?;
        Client::start(&server, work, "")?.ready()?.trials(repeats)
    }

    fn memory(&self, size: usize) -> Result<()> {
        let trials = self.on_new_server(Work::Memory, size, MEMORY_REPEATS)?;
        let Outcome { run, memory, .. } = trials.median().outcome;
        let growth = memory.context("the memory was not measured")?;
        let note = format!(
            "At {:.2} GB, host memory peaks {} MiB beyond {} MiB of pinned staging. On the host \
             device that includes the model.",
            gigabytes(run.bytes),
            growth.resident_bytes.saturating_sub(growth.pinned_bytes) >> 20,
            growth.pinned_bytes >> 20,
        );
        self.print(Work::Memory, &trials, Some(note))
    }

    fn print(&self, work: Work, trials: &Trials, note: Option<String>) -> Result<()> {
        let Trial { outcome: Outcome { run, opening_seconds, .. }, traffic } = trials.median();
        let name = work.to_possible_value().context("the row has no name")?;
        let workload = name.get_help().context("the row has no description")?.to_string();
        let mut row = Row::rate(name.get_name(), &workload, run.rate());
        let [first, fastest, slowest] =
            [&trials.first, &trials.later[0], trials.slowest()].map(Trial::seconds);
        let opening = opening_seconds.map(|seconds| format!(", {seconds:.3} s of it to open"));
        row.notes.push(format!(
            "On {}, the first run took {first:.3} s, and the others {fastest:.3} to {slowest:.3} s.",
            trials.device,
        ));
        row.notes.push(format!(
            "The median run took {:.3} s{}. It used {:.2} s of CPU and {:.2} s of the server's, \
             for {} requests with up to {} in flight.",
            run.seconds,
            opening.unwrap_or_default(),
            run.cpu_seconds,
            traffic.cpu_seconds,
            traffic.requests,
            traffic.most_at_once,
        ));
        row.notes.extend(note);
        if let Some(plain) = self.load.as_ref().filter(|_| work == Work::Packed) {
            row = row.against("plain", plain.median().outcome.run.rate(), Target::AtLeast(1.35));
        }
        let ours = match work {
            Work::Plain | Work::PlainGpu | Work::Runai | Work::Kvikio => &self.load,
            Work::PlainUpload => &self.upload,
            _ => &None,
        };
        if let Some(ours) = ours {
            let later = run.seconds / ours.median().seconds();
            let first = first / ours.first.seconds();
            row.notes
                .push(format!("hipfile has {later:.2} x its speed, and {first:.2} x at first."));
        }
        print!("{row}");
        Ok(())
    }
}
