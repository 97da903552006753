//! A model's life as a user meets it. Each step is a new process, and from one step to the next
//! nothing but the library under test touches the file.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::Bench;
use super::cpus::{FEW, on_cpus};
use super::limits::{DEEP, SHALLOW};
use super::peers::Peer;
use super::subprocess::{Action, Step};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Baseline, Input, Row, Run, Target, allowed_cpus, gigabytes, median};

const RANKS: usize = 8;

/// The name of a shard of a model that no machine has the memory for.
const ONE_OF_MANY: &str = "model-00001-of-9999999.safetensors";

/// The peers' program has reported its own failure, and the scenario is given up.
#[derive(Debug, thiserror::Error)]
#[error("the peer failed")]
struct PeerFailed;

/// Who takes a scenario's steps, and where.
struct Actor<'a> {
    bench: &'a Bench<'a>,
    /// A library in the peers' program, such as our wheel. With none, it is the Rust API.
    peer: Option<&'a Peer>,
    cpus: &'a [usize],
}

impl Actor<'_> {
    fn take(&self, action: Action, path: &Path, processes: usize) -> Result<Vec<Run>> {
        let step = Step { action, path: path.into(), cpus: self.cpus.to_vec(), processes };
        match self.peer {
            None => self.bench.take(&step),
            Some(peer) => self.bench.peers.take(peer, &step).context(PeerFailed),
        }
    }

    /// The rate of one process's step.
    fn rate(&self, action: Action, path: &Path) -> Result<f64> {
        Ok(self.take(action, path, 1)?.first().context(PeerFailed)?.rate())
    }
}

/// One figure of a scenario, from each who has run it.
#[derive(Default)]
struct Figure {
    rust: Vec<f64>,
    python: Vec<f64>,
    peers: Vec<Baseline>,
}

impl Figure {
    fn add(&mut self, peer: Option<&Peer>, value: f64) {
        match peer {
            None => self.rust.push(value),
            Some(peer) if peer.own => self.python.push(value),
            Some(peer) => self.peers.push(peer.single(value)),
        }
    }

    /// The row that `row` makes of Rust's median, and another for Python if it ran.
    fn rows(mut self, peer_target: Option<Target>, row: impl Fn(f64) -> Row) -> Vec<Row> {
        self.peers.sort_by(|first, second| second.value.total_cmp(&first.value));
        let mut rows = vec![row(median(self.rust)).against_peers(&self.peers, peer_target)];
        if !self.python.is_empty() {
            self.peers.truncate(1);
            let mut python = row(median(self.python)).against_peers(&self.peers, peer_target);
            python.id += "_python";
            python.workload = "The same, from Python".into();
            rows.push(python);
        }
        rows
    }
}

impl Bench<'_> {
    /// Runs a scenario in each round for us, and in the first for the peers of `workload`. `limit`
    /// is measured in each round too, and its median is returned beside the scenario's figures.
    fn scenario<const N: usize>(
        &self,
        workload: &'static str,
        cpus: &[usize],
        limit: impl Fn() -> Result<f64>,
        run: impl Fn(Actor<'_>) -> Result<[f64; N]>,
    ) -> Result<([Figure; N], f64)> {
        let libraries = self.peers.of(workload, cpus);
        let mut figures: [Figure; N] = std::array::from_fn(|_| Figure::default());
        let mut limits = Vec::new();
        for round in 0..self.rounds {
            limits.push(limit()?);
            let peers = libraries.iter().filter(|peer| peer.own || round == 0);
            for peer in std::iter::once(None).chain(peers.map(Some)) {
                let values = match run(Actor { bench: self, peer, cpus }) {
                    Err(error) if error.is::<PeerFailed>() => continue,
                    values => values?,
                };
                figures.iter_mut().zip(values).for_each(|(figure, value)| figure.add(peer, value));
            }
        }
        Ok((figures, median(limits)))
    }

    fn first_and_second_load(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let path = &self.input.path;
        let disk = || Ok(self.disk_read(SHALLOW)?.max(self.disk_read(DEEP)?));
        let ([first, second], disk) = self.scenario("life_load", cpus, disk, |actor| {
            self.input.evict()?;
            Ok([actor.rate(Action::Load, path)?, actor.rate(Action::Load, path)?])
        })?;
        let link = self.link.rate()?;
        let link_target = AtLeast(if cpus.len() <= FEW { 0.4 } else { 0.75 });
        let mut rows = first.rows(None, |rate| {
            let workload = on_cpus(cpus.len(), "The first load, cold");
            Row::rate("life_first", &workload, rate).against("disk", disk, AtLeast(0.92))
        });
        rows.extend(second.rows(Some(AtLeast(1.0)), |rate| {
            let workload = on_cpus(cpus.len(), "The second load");
            Row::rate("life_second", &workload, rate).against("link", link, link_target)
        }));
        Ok(rows)
    }

    fn ranks(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let size = || Ok(gigabytes(self.input.len));
        let ([read, slowest], size) = self.scenario("life_load", cpus, size, |actor| {
            self.input.evict()?;
            let runs = actor.take(Action::Load, &self.input.path, RANKS)?;
            let slowest = runs.iter().map(Run::rate).fold(f64::INFINITY, f64::min);
            Ok([gigabytes(runs.iter().map(|run| run.disk_bytes).sum()), slowest])
        })?;
        let mut rows = read.rows(None, |read| {
            let workload = format!("{RANKS} processes load it cold: read from the disk");
            Row::new("life_ranks", &workload, read, "GB").against("its size", size, AtMost(1.15))
        });
        let workload = "The slowest of those loads";
        rows.extend(slowest.rows(None, |rate| Row::rate("life_ranks_rate", workload, rate)));
        Ok(rows)
    }

    fn save_and_load(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let disk = || Ok(self.disk_write(SHALLOW)?.max(self.disk_write(DEEP)?));
        let ([save, load], disk) = self.scenario("life_save", cpus, disk, |actor| {
            self.to_new_file(|path| {
                Ok([actor.rate(Action::Save, path)?, actor.rate(Action::Load, path)?])
            })
        })?;
        let link = self.link.rate()?;
        let mut rows = save.rows(None, |rate| {
            let workload = "A save, until durable";
            Row::rate("life_save", workload, rate).against("disk", disk, AtLeast(0.95))
        });
        rows.extend(load.rows(None, |rate| {
            Row::rate("life_saved", "The load after it", rate).against("link", link, AtLeast(0.75))
        }));
        Ok(rows)
    }

    fn too_large(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let shard = self.folder.join(ONE_OF_MANY);
        std::os::unix::fs::symlink(&self.input.path, &shard)?;
        let disk = || Ok(self.disk_read(SHALLOW)?.max(self.disk_read(DEEP)?));
        let ([load, cached], disk) = self.scenario("life_ours", cpus, disk, |actor| {
            self.input.evict()?;
            Ok([actor.rate(Action::Load, &shard)?, 100.0 * self.input.cached_share()?])
        })?;
        let mut rows = load.rows(None, |rate| {
            let workload = "A shard of a model larger than memory, cold";
            Row::rate("life_large", workload, rate).against("disk", disk, AtLeast(0.97))
        });
        rows.extend(cached.rows(None, |share| {
            let row =
                Row::new("life_large_cached", "The share of it that is left cached", share, "%");
            row.against("its header and edges", 1.0, AtMost(1.0))
        }));
        Ok(rows)
    }

    /// A first load of a file that something else has put in memory, in small pages.
    fn in_small_pages(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let link = || self.link.rate();
        let ([read], link) = self.scenario("life_load", cpus, link, |actor| {
            self.input.evict()?;
            self.input.warm()?;
            Ok([actor.rate(Action::Load, &self.input.path)?])
        })?;
        let beside_link = |figure: Figure, id, workload| {
            figure.rows(Some(AtLeast(1.0)), |rate| {
                Row::rate(id, &on_cpus(cpus.len(), workload), rate).against("link", link, None)
            })
        };
        let mut rows = beside_link(read, "life_pread", "A first load, cached by plain pread");

        let Ok(folder) = super::make_folder("/dev/shm".as_ref(), self.size) else {
            crate::tell("/dev/shm has no room for the model, so loads from there are left out");
            return Ok(rows);
        };
        let path = folder.path().join("model.safetensors");
        let same_link = || Ok(link);
        let ([shared], _) = self.scenario("life_load", cpus, same_link, |actor| {
            Input::create(&path, self.size)?;
            let rate = actor.rate(Action::Load, &path);
            fs::remove_file(&path)?;
            Ok([rate?])
        })?;
        rows.extend(beside_link(shared, "life_shm", "A first load from /dev/shm"));
        Ok(rows)
    }

    pub(super) fn life(&self, mut publish: impl FnMut(Vec<Row>) -> Result<()>) -> Result<()> {
        let all = allowed_cpus()?;
        let mut sets = vec![&all[..], &all[..all.len().min(FEW)]];
        sets.dedup();
        sets.iter().try_for_each(|cpus| publish(self.first_and_second_load(cpus)?))?;
        publish(self.ranks(&all)?)?;
        publish(self.save_and_load(&all)?)?;
        publish(self.too_large(&all)?)?;
        sets.iter().try_for_each(|cpus| publish(self.in_small_pages(cpus)?))
    }
}
