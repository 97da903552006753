//! Finds the best settings of the plain clients and of the peers.

use anyhow::{Context, Result};
use hipfile_cli::harness::Tuning;

use super::Work;
use super::measure::Client;
use super::server::{ServerProcess, Setup};

const CONNECTIONS: [usize; 6] = [32, 64, 128, 192, 256, 512];
const REQUEST_MIB: [usize; 6] = [2, 4, 8, 16, 32, 64];
/// One run can be lucky, so this many of the fastest tunings are run twice more.
const FINALISTS: usize = 3;
/// A peer's setting whose first run takes this many times the best one's first gets no second run.
const HOPELESS: f64 = 2.0;

/// Each trial is a setting and its seconds.
fn fastest<T>(trials: Vec<(T, f64)>) -> Result<T> {
    let best = trials.into_iter().min_by(|(_, one), (_, other)| one.total_cmp(other));
    Ok(best.context("it failed with every setting")?.0)
}

pub(super) fn best_tuning(mut client: Client<'_>, setup: &Setup, work: Work) -> Result<Tuning> {
    let mut time = |tuning| {
        client.tuning = Some(tuning);
        let seconds = client.trial()?.seconds();
        eprintln!("  plain, {tuning}: {seconds:.3} s");
        anyhow::Ok(seconds)
    };
    let mut tunings = Tuning::grid(&CONNECTIONS, &REQUEST_MIB.map(|mib| mib << 20));
    // A store takes no smaller parts.
    tunings.retain(|tuning| work != Work::PlainUpload || tuning.block >= 5 << 20);
    // Once each request has a connection, any further one would be idle.
    let is_enough = |threads: usize, block: usize| threads * block >= setup.bytes();
    tunings.retain(|tuning| {
        !CONNECTIONS.iter().any(|&fewer| fewer < tuning.threads && is_enough(fewer, tuning.block))
    });
    // In this order, the sweep can end at the first that could not win on infinitely fast CPUs.
    tunings.sort_by(|one, other| least_seconds(setup, one).total_cmp(&least_seconds(setup, other)));

    let mut trials = Vec::new();
    for tuning in tunings {
        if trials.iter().any(|(_, seconds)| *seconds < least_seconds(setup, &tuning)) {
            break;
        }
        trials.push((tuning, time(tuning)?));
    }
    trials.sort_by(|(_, one), (_, other)| one.total_cmp(other));
    trials.truncate(FINALISTS);
    for (tuning, seconds) in &mut trials {
        *seconds += time(*tuning)? + time(*tuning)?;
    }
    fastest(trials)
}

/// The time of the listing and of the busiest connection's full requests, at the server's pace.
fn least_seconds(setup: &Setup, tuning: &Tuning) -> f64 {
    let full_requests: usize = setup.shards.iter().map(|shard| shard.len / tuning.block).sum();
    let latency = setup.latency.as_secs_f64();
    let request_seconds = latency + tuning.block as f64 / setup.bytes_per_second as f64;
    latency + full_requests.div_ceil(tuning.threads) as f64 * request_seconds
}

/// A peer reads its environment variables once, so each setting has a process of its own.
pub(super) fn best_setting(server: &ServerProcess<'_>, peer: Work) -> Result<String> {
    let settings = if peer == Work::Runai { runai_settings() } else { kvikio_settings() };
    // Importing PyTorch takes seconds, so all do it at once, and before any of them is timed.
    let starting = settings.each_ref().map(|setting| Client::start(server, peer, setting));
    let clients = starting.into_iter().map(|client| client?.ready()).collect::<Result<Vec<_>>>()?;

    let mut best_first = f64::INFINITY;
    let mut trials = Vec::new();
    for (setting, mut client) in settings.into_iter().zip(clients) {
        let trial = client.trial().and_then(|first| {
            best_first = best_first.min(first.seconds());
            if first.seconds() > HOPELESS * best_first { Ok(first) } else { client.trial() }
        });
        match trial {
            Ok(trial) => {
                let at_once = trial.traffic.most_at_once;
                eprintln!("  {setting}: {:.3} s, {at_once} at once", trial.seconds());
                trials.push((setting, trial.seconds()));
            }
            Err(error) => eprintln!("  {setting}: {error:#}"),
        }
    }
    fastest(trials)
}

fn runai_settings() -> [String; 8] {
    let setting = |clients: usize, chunk_mib: usize| {
        let chunk = chunk_mib << 20;
        format!("RUNAI_STREAMER_OBJ_CONCURRENCY={clients} RUNAI_STREAMER_CHUNK_BYTESIZE={chunk}")
    };
    let unordered = |clients| setting(clients, 8) + " RUNAI_STREAMER_ORDERED_YIELD=0";
    [
        setting(4, 8),
        setting(16, 8),
        setting(32, 8),
        setting(16, 16),
        setting(2, 8) + " RUNAI_STREAMER_S3_TARGET_GBPS=50",
        unordered(8),
        unordered(16),
        unordered(16) + " RUNAI_STREAMER_DEVICE_RING_SLOTS=16",
    ]
}

fn kvikio_settings() -> [String; 8] {
    // Each request in flight pins a bounce buffer, which need be no larger than the request.
    let tasks =
        |mib: usize| format!("KVIKIO_TASK_SIZE={0} KVIKIO_BOUNCE_BUFFER_SIZE={0}", mib << 20);
    let pool = |threads: usize, task_mib| format!("{} KVIKIO_NTHREADS={threads}", tasks(task_mib));
    let reactors = |requests: usize, task_mib| {
        let backend = "KVIKIO_REMOTE_IO_BACKEND=MULTI_POLL KVIKIO_REMOTE_IO_NUM_REACTORS=8";
        format!("{} {backend} KVIKIO_REMOTE_IO_MAX_CONCURRENT_REQUESTS={requests}", tasks(task_mib))
    };
    [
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
