//! Finds the plain downloader's best settings.

use anyhow::{Context, Result};

use crate::client::Work;
use crate::measure::Client;
use crate::plain::{Destination, Tuning};
use crate::server::{ServerProcess, Setup};

const CONNECTIONS: [usize; 6] = [32, 64, 128, 192, 256, 512];
const REQUEST_MIB: [usize; 6] = [2, 4, 8, 16, 32, 64];
/// One run can be lucky, so this many of the fastest settings are run again.
const FINALISTS: usize = 3;
const FINAL_RUNS: usize = 2;

struct Trial {
    tuning: Tuning,
    /// Of all its runs together.
    seconds: f64,
}

pub(crate) fn best(server: &mut ServerProcess, destination: Destination) -> Result<Tuning> {
    let setup = server.setup.clone();
    let mut client = Client::own(server, Work::Plain(destination))?;
    let mut time = |tuning| {
        client.tune(tuning)?;
        let seconds = client.run(server)?.timing.seconds;
        eprintln!("  plain, {tuning}: {seconds:.3} s");
        anyhow::Ok(seconds)
    };

    let mut trials: Vec<Trial> = Vec::new();
    for tuning in candidates(&setup) {
        if trials.iter().any(|trial| trial.seconds < least_seconds(&setup, tuning)) {
            break;
        }
        trials.push(Trial { tuning, seconds: time(tuning)? });
    }
    trials.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
    trials.truncate(FINALISTS);
    for trial in &mut trials {
        for _ in 0..FINAL_RUNS {
            trial.seconds += time(trial.tuning)?;
        }
    }
    let best = trials.iter().min_by(|one, other| one.seconds.total_cmp(&other.seconds));
    Ok(best.context("there is no setting to try")?.tuning)
}

/// The settings, with those first that the server's pace allows to be fastest. The sweep can then
/// end at the first one that could not win even on infinitely fast CPUs.
fn candidates(setup: &Setup) -> Vec<Tuning> {
    let mut tunings = Vec::new();
    for mib in REQUEST_MIB {
        for connections in CONNECTIONS {
            let tuning = Tuning { connections, request_bytes: mib << 20 };
            tunings.push(tuning);
            // Any further connection would have no request to make.
            if connections * tuning.request_bytes >= setup.layout.bytes() {
                break;
            }
        }
    }
    tunings
        .sort_by(|one, other| least_seconds(setup, *one).total_cmp(&least_seconds(setup, *other)));
    tunings
}

/// The time of the listing and of the busiest connection's full requests, at the server's pace.
fn least_seconds(setup: &Setup, tuning: Tuning) -> f64 {
    let shards = setup.layout.shards.iter();
    let full_requests: usize = shards.map(|shard| shard.bytes / tuning.request_bytes).sum();
    let latency = setup.latency.as_secs_f64();
    let request_seconds = latency + tuning.request_bytes as f64 / setup.bytes_per_second as f64;
    latency + full_requests.div_ceil(tuning.connections) as f64 * request_seconds
}
