//! Rate and CPU cost by CPU count. For each count, a child process that is kept to so many CPUs
//! takes turns with the link, and with the peers on the same CPUs.

use std::collections::BTreeMap;
use std::hint::black_box;

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::confined::{Turn, repeats};
use super::peers::Race;
use super::subprocess::Job;
use crate::harness::Target::AtLeast;
use crate::harness::{
    Baseline, Child, Row, Run, TIMEOUT, Target, allowed_cpus, median, set_affinity, under_load,
};

const COUNTS: [usize; 5] = [1, 2, 4, 8, 16];

/// What a rank often has. Long transfers, and staging alone, are measured on this many CPUs.
pub(super) const FEW: usize = 2;

/// How many CPUs read while as many others stream through memory, if the machine has enough.
const CONTENDED: usize = 8;

/// Puts the count of CPUs before the name of a workload.
pub(super) fn on_cpus(count: usize, workload: &str) -> String {
    format!("{count} CPU{}: {workload}", if count == 1 { "" } else { "s" })
}

/// The CPU counts to measure: those `asked` for, or else the usual ones that the machine has.
pub(super) fn counts(asked: &[usize]) -> Result<Vec<usize>> {
    let most = allowed_cpus()?.len();
    if asked.is_empty() {
        return Ok(COUNTS.into_iter().filter(|count| *count <= most).collect());
    }
    let fits = |count| (1..=most).contains(count);
    ensure!(asked.iter().all(fits), "--cpus takes counts from 1 to this machine's {most}");
    Ok(asked.to_vec())
}

/// The share of the link that a cached file or model should reach on `count` CPUs.
fn link_target(turn: Turn, count: usize) -> Option<Target> {
    match (turn, count) {
        (_, FEW) => Some(AtLeast(0.5)),
        (_, 4) => Some(AtLeast(0.6)),
        (Turn::Model, 16) => Some(AtLeast(0.93)),
        (_, 16) => Some(AtLeast(0.95)),
        _ => None,
    }
}

/// Keeps this thread to `cpu`, and gives it a copy between buffers too large for its caches.
fn memory_streamer(cpu: usize) -> Result<impl FnMut() -> Result<()>> {
    const BYTES: usize = 128 << 20;
    set_affinity(&[cpu])?;
    let from = vec![1u8; BYTES];
    let mut to = vec![2u8; BYTES];
    Ok(move || {
        black_box(&mut to).copy_from_slice(black_box(&from));
        Ok(())
    })
}

/// What was timed in turns on one set of CPUs.
struct Figures {
    count: usize,
    ours: BTreeMap<Turn, Vec<Run>>,
    link: f64,
    /// The fastest comes first.
    peers: Vec<Baseline>,
}

impl Figures {
    fn row(&self, turn: Turn, id: &str, workload: &str) -> Row {
        Row::with_cost(id, &on_cpus(self.count, workload), self.count, &self.ours[&turn])
    }

    fn fastest_peer(&self) -> &[Baseline] {
        &self.peers[..self.peers.len().min(1)]
    }

    /// The cached file and model with default settings, and the file with lending on and off.
    fn single_rows(&self) -> Vec<Row> {
        let peer_target = AtLeast(if self.count == FEW { 2.5 } else { 1.0 });
        let lent = self.row(Turn::Lent, "cpus_lent", "Cached file, lending forced on");
        let mut rows = vec![
            self.row(Turn::File, "cpus_file", "Cached file")
                .against("link", self.link, link_target(Turn::File, self.count))
                .against_peers(&self.peers, peer_target),
            self.row(Turn::Model, "cpus_model", "Cached model")
                .against("link", self.link, link_target(Turn::Model, self.count))
                .against_peers(self.fastest_peer(), peer_target),
            lent.against_runs("lending off", &self.ours[&Turn::Staged], None),
        ];
        let staged = [
            (Turn::Staged, "cpus_staged", "Cached file, lending off"),
            (Turn::StagedOnStream, "cpus_staged_ordered", "The same, on a stream"),
        ];
        for (turn, id, workload) in staged {
            if let Some(probe) = self.ours.get(&Turn::Probe) {
                let limit = "pread into two slots a thread";
                let row =
                    self.row(turn, id, workload).against_runs(limit, probe, Some(AtLeast(0.95)));
                rows.push(row.against_peers(self.fastest_peer(), AtLeast(1.0)));
            } else if self.ours.contains_key(&turn) {
                rows.push(self.row(turn, id, workload));
            }
        }
        rows
    }

    fn sustained_rows(&self, size: usize) -> [Row; 2] {
        let row = |turn, id, what: &str| {
            self.row(turn, id, &format!("Cached {what} {} times, and the release", repeats(size)))
                .against("link", self.link, AtLeast(0.35))
                .against_peers(self.fastest_peer(), AtLeast(2.0))
        };
        [row(Turn::Files, "cpus_files", "file"), row(Turn::Models, "cpus_models", "model")]
    }

    fn contended_row(&self) -> Row {
        let workload = format!("Cached file while {} stream memory", self.count);
        self.row(Turn::File, "cpus_contended", &workload)
            .against("link", self.link, None)
            .against_runs("lending forced on", &self.ours[&Turn::Lent], None)
            .against_runs("lending off", &self.ours[&Turn::Staged], None)
            .against_peers(self.fastest_peer(), (self.count == CONTENDED).then_some(AtLeast(1.1)))
    }
}

impl Bench<'_> {
    /// In each round, `child` takes each of `turns`, and then the link and the peers have theirs.
    fn take_turns(&self, child: &mut Child, turns: &[Turn], race: &mut Race) -> Result<Figures> {
        let mut ours = BTreeMap::<Turn, Vec<Run>>::new();
        let mut link = Vec::new();
        for _ in 0..self.rounds {
            for turn in turns {
                let run = child.ask(turn).context("cannot measure on fewer CPUs")?;
                ours.entry(*turn).or_default().push(run);
            }
            link.push(self.link.rate()?);
            race.round();
        }
        Ok(Figures { count: race.cpu_count(), ours, link: median(link), peers: race.standings() })
    }

    pub(super) fn by_cpus(&self, count: usize) -> Result<Vec<Row>> {
        let allowed = allowed_cpus()?;
        let (cpus, others) = allowed.split_at(count);
        let mut child = self.start(&Job::Turns(cpus.to_vec()))?;

        let mut turns = vec![Turn::File, Turn::Model, Turn::Lent, Turn::Staged];
        if count == FEW {
            turns.extend([Turn::StagedOnStream, Turn::Probe]);
        }
        let mut race = self.peers.race_on("cpus", cpus);
        child.receive::<()>(TIMEOUT).context("cannot measure on fewer CPUs")?;
        let mut rows = self.take_turns(&mut child, &turns, &mut race)?.single_rows();

        if count == FEW {
            let mut race = race.rematch(repeats(self.size));
            let figures = self.take_turns(&mut child, &[Turn::Files, Turn::Models], &mut race)?;
            rows.extend(figures.sustained_rows(self.size));
        }
        if count == CONTENDED.min(allowed.len() / 2) {
            let turns = [Turn::File, Turn::Lent, Turn::Staged];
            let mut race = self.peers.race_on("cpus", cpus);
            let measure = || self.take_turns(&mut child, &turns, &mut race);
            rows.push(under_load(&others[..count], memory_streamer, measure)?.contended_row());
        }
        Ok(rows)
    }
}
