//! A model's life as a user meets it. Each step is a new process, and from one step to the next
//! nothing but the library under test touches the file.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::cpus::FEW;
use super::data::Data;
use super::limits::{self, DISK_SETTINGS};
use super::peers::{Peer, Standing};
use super::report::Row;
use super::report::Target::{self, AtLeast, AtMost};
use super::step::{Action, Step, Taken};
use super::{Bench, affinity, gigabytes, median};

const RANKS: usize = 8;

/// The name of a shard of a model that no machine has the memory for.
const ONE_OF_MANY: &str = "model-00001-of-9999999.safetensors";

/// Who takes a step: the Rust API, or a library in the peers' program. Our wheel is one of those.
#[derive(Clone, Copy)]
enum Who<'a> {
    Rust,
    Python(&'a Peer),
}

/// One figure of a scenario, from each who has run it.
#[derive(Default)]
struct Figure {
    rust: Vec<f64>,
    python: Vec<f64>,
    peers: Vec<Standing>,
}

impl Figure {
    /// A row for Rust, and one for Python if it ran. `compare` adds the limits to each.
    fn rows(
        mut self,
        id: [&'static str; 2],
        workload: &str,
        unit: &'static str,
        peer_target: Option<Target>,
        compare: impl Fn(Row) -> Row,
    ) -> Vec<Row> {
        self.peers.sort_by(|first, second| second.value.total_cmp(&first.value));
        let row =
            |id, workload: &str, values| compare(Row::new(id, workload, median(values), unit));
        let mut rows =
            vec![row(id[0], workload, self.rust).against_peers(&self.peers, peer_target)];
        if !self.python.is_empty() {
            let fastest = &self.peers[..self.peers.len().min(1)];
            rows.push(
                row(id[1], "The same, from Python", self.python)
                    .against_peers(fastest, peer_target),
            );
        }
        rows
    }
}

/// Makes the ids of a figure's two rows.
macro_rules! ids {
    ($id:literal) => {
        [concat!("life_", $id), concat!("life_", $id, "_python")]
    };
}

fn step(action: Action, path: &Path, cpus: &[usize]) -> Step {
    Step { action, path: path.into(), cpus: cpus.to_vec(), processes: 1 }
}

fn on(cpus: &[usize]) -> String {
    format!("{} CPU{}", cpus.len(), if cpus.len() == 1 { "" } else { "s" })
}

/// The peers' program has reported its own failure, and the scenario is given up.
#[derive(Debug)]
struct PeerFailed;

impl std::fmt::Display for PeerFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the peer failed")
    }
}

impl Bench<'_> {
    fn take_as(&self, who: Who<'_>, step: &Step) -> Result<Vec<Taken>> {
        match who {
            Who::Rust => self.take(step),
            Who::Python(peer) => self.peers.take(peer, step).context(PeerFailed),
        }
    }

    /// The rate of one process's step, in GB/s.
    fn rate(&self, who: Who<'_>, action: Action, path: &Path, cpus: &[usize]) -> Result<f64> {
        let taken = self.take_as(who, &step(action, path, cpus))?;
        Ok(gigabytes(self.data.len) / taken[0].seconds)
    }

    /// Runs a scenario in each round for us, and in the first for the peers of `workload`. `limit`
    /// is measured in each round too, and its median is returned beside the scenario's figures.
    fn scenario<const N: usize>(
        &self,
        workload: &'static str,
        cpus: &[usize],
        limit: impl Fn() -> Result<f64>,
        run: impl Fn(Who<'_>) -> Result<[f64; N]>,
    ) -> Result<([Figure; N], f64)> {
        let libraries = self.peers.of(workload, cpus);
        let mut figures: [Figure; N] = std::array::from_fn(|_| Figure::default());
        let mut limits = Vec::new();
        for round in 0..self.rounds {
            limits.push(limit()?);
            figures
                .iter_mut()
                .zip(run(Who::Rust)?)
                .for_each(|(figure, value)| figure.rust.push(value));
            for peer in libraries.iter().filter(|peer| peer.own || round == 0) {
                let values = match run(Who::Python(peer)) {
                    Err(error) if error.is::<PeerFailed>() => continue,
                    values => values?,
                };
                for (figure, value) in figures.iter_mut().zip(values) {
                    match peer.own {
                        true => figure.python.push(value),
                        false => figure.peers.push(Standing::of_one(peer, value)),
                    }
                }
            }
        }
        Ok((figures, median(limits)))
    }

    /// The disk's rate with `O_DIRECT`, in GB/s, at the better of its settings.
    fn disk_rate(&self, seconds: impl Fn((usize, usize)) -> Result<f64>) -> Result<f64> {
        let [few, many] = DISK_SETTINGS;
        Ok(gigabytes(self.size) / seconds(few)?.min(seconds(many)?))
    }

    fn disk_read_rate(&self) -> Result<f64> {
        self.disk_rate(|setting| limits::disk_read(self.data.path(), self.size, setting))
    }

    fn first_and_second_load(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let path = self.data.path();
        let ([first, second], disk) = self.scenario(
            "life_load",
            cpus,
            || self.disk_read_rate(),
            |who| {
                self.data.evict()?;
                Ok([
                    self.rate(who, Action::Load, path, cpus)?,
                    self.rate(who, Action::Load, path, cpus)?,
                ])
            },
        )?;
        let link = self.link.rate()?;
        let link_target = AtLeast(if cpus.len() <= FEW { 0.4 } else { 0.75 });
        let mut rows = first.rows(
            ids!("first"),
            &format!("{}: The first load, cold", on(cpus)),
            "GB/s",
            None,
            |row| row.against("disk", disk, AtLeast(0.92)),
        );
        rows.extend(second.rows(
            ids!("second"),
            &format!("{}: The second load", on(cpus)),
            "GB/s",
            Some(AtLeast(1.0)),
            |row| row.against("link", link, link_target),
        ));
        Ok(rows)
    }

    fn ranks(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let together = Step { processes: RANKS, ..step(Action::Load, self.data.path(), cpus) };
        let ([read, rate], size) = self.scenario(
            "life_load",
            cpus,
            || Ok(gigabytes(self.data.len)),
            |who| {
                self.data.evict()?;
                let taken = self.take_as(who, &together)?;
                let disk_bytes: u64 = taken.iter().map(|taken| taken.disk_bytes).sum();
                let slowest = taken.iter().map(|taken| taken.seconds).fold(0.0, f64::max);
                Ok([gigabytes(disk_bytes as usize), gigabytes(self.data.len) / slowest])
            },
        )?;
        let workload = format!("{RANKS} processes load it cold: read from the disk");
        let mut rows = read.rows(ids!("ranks"), &workload, "GB", None, |row| {
            row.against("its size", size, AtMost(1.15))
        });
        rows.extend(rate.rows(
            ids!("ranks_rate"),
            "The slowest of those loads",
            "GB/s",
            None,
            |row| row,
        ));
        Ok(rows)
    }

    fn save_and_load(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let disk = || {
            self.disk_rate(|setting| {
                self.to_new_file(|path| limits::disk_write(path, self.size, setting))
            })
        };
        let ([save, load], disk) = self.scenario("life_save", cpus, disk, |who| {
            self.to_new_file(|path| {
                Ok([
                    self.rate(who, Action::Save, path, cpus)?,
                    self.rate(who, Action::Load, path, cpus)?,
                ])
            })
        })?;
        let link = self.link.rate()?;
        let mut rows = save.rows(ids!("save"), "A save, until durable", "GB/s", None, |row| {
            row.against("disk", disk, AtLeast(0.95))
        });
        rows.extend(load.rows(ids!("saved"), "The load after it", "GB/s", None, |row| {
            row.against("link", link, AtLeast(0.75))
        }));
        Ok(rows)
    }

    fn too_large(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let shard = self.folder.join(ONE_OF_MANY);
        std::os::unix::fs::symlink(self.data.path(), &shard)?;
        let ([rate, cached], disk) = self.scenario(
            "life_ours",
            cpus,
            || self.disk_read_rate(),
            |who| {
                self.data.evict()?;
                Ok([self.rate(who, Action::Load, &shard, cpus)?, 100.0 * self.data.cached_share()?])
            },
        )?;
        let mut rows = rate.rows(
            ids!("large"),
            "A shard of a model larger than memory, cold",
            "GB/s",
            None,
            |row| row.against("disk", disk, AtLeast(0.97)),
        );
        rows.extend(cached.rows(
            ids!("large_cached"),
            "The share of it that is left cached",
            "%",
            None,
            |row| row.against("its header and edges", 1.0, AtMost(1.0)),
        ));
        Ok(rows)
    }

    /// A first load of a file that something else has put in memory, in small pages.
    fn in_small_pages(&self, cpus: &[usize]) -> Result<Vec<Row>> {
        let target = Some(AtLeast(1.0));
        let ([read], link) = self.scenario(
            "life_load",
            cpus,
            || self.link.rate(),
            |who| {
                self.data.evict()?;
                self.data.warm()?;
                Ok([self.rate(who, Action::Load, self.data.path(), cpus)?])
            },
        )?;
        let beside_link = |row: Row| row.against("link", link, None);
        let workload = format!("{}: A first load, cached by plain pread", on(cpus));
        let mut rows = read.rows(ids!("pread"), &workload, "GB/s", target, beside_link);

        let Ok(folder) = super::make_folder("/dev/shm".as_ref(), self.size) else {
            crate::tell("/dev/shm has no room for the model, so loads from there are left out");
            return Ok(rows);
        };
        let path = folder.path().join("model.safetensors");
        let ([shared], _) = self.scenario(
            "life_load",
            cpus,
            || Ok(link),
            |who| {
                Data::create(&path, self.size)?;
                let rate = self.rate(who, Action::Load, &path, cpus);
                fs::remove_file(&path)?;
                Ok([rate?])
            },
        )?;
        let workload = format!("{}: A first load from /dev/shm", on(cpus));
        rows.extend(shared.rows(ids!("shm"), &workload, "GB/s", target, beside_link));
        Ok(rows)
    }

    pub(super) fn life(&self, mut publish: impl FnMut(Vec<Row>) -> Result<()>) -> Result<()> {
        let all = affinity::allowed()?;
        let mut sets = vec![&all[..], &all[..all.len().min(FEW)]];
        sets.dedup();
        sets.iter().try_for_each(|cpus| publish(self.first_and_second_load(cpus)?))?;
        publish(self.ranks(&all)?)?;
        publish(self.save_and_load(&all)?)?;
        publish(self.too_large(&all)?)?;
        sets.iter().try_for_each(|cpus| publish(self.in_small_pages(cpus)?))
    }
}
