//! The results, as a table or as JSON. The table scales its units, and the JSON does not.

use std::fmt;

use hipfile::{Device, Runtime};
use serde::Serialize;

use super::peers::Standing;
use super::runs::Runs;
use super::units::scaled;

/// What a ratio should be.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// Our figure, as a multiple of another.
#[derive(Serialize)]
struct Comparison {
    with: String,
    value: f64,
    ratio: f64,
    target: Option<Target>,
    met: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_ms_per_gb: Option<f64>,
    /// A peer's name without its tuning.
    #[serde(skip_serializing_if = "Option::is_none")]
    library: Option<String>,
    /// How often a peer ran. One that is far behind runs once.
    #[serde(skip_serializing_if = "Option::is_none")]
    runs: Option<usize>,
}

/// What a row of the `cpus` group has beside its rate.
#[derive(Serialize)]
struct Cost {
    cpus: usize,
    cpu_ms_per_gb: f64,
    lent_share: f64,
}

#[derive(Serialize)]
pub(super) struct Row {
    id: &'static str,
    workload: String,
    unit: &'static str,
    hipfile: f64,
    #[serde(flatten)]
    cost: Option<Cost>,
    limits: Vec<Comparison>,
    peers: Vec<Comparison>,
}

impl Row {
    pub(super) fn new(
        id: &'static str,
        workload: impl Into<String>,
        hipfile: f64,
        unit: &'static str,
    ) -> Self {
        Self {
            id,
            workload: workload.into(),
            unit,
            hipfile,
            cost: None,
            limits: Vec::new(),
            peers: Vec::new(),
        }
    }

    pub(super) fn on_cpus(id: &'static str, workload: &str, cpus: usize, runs: &Runs) -> Self {
        let workload = format!("{cpus} CPU{}: {workload}", if cpus == 1 { "" } else { "s" });
        let cost =
            Cost { cpus, cpu_ms_per_gb: runs.cpu_ms_per_gb(), lent_share: runs.lent_share() };
        Self { cost: Some(cost), ..Self::new(id, workload, runs.rate(), "GB/s") }
    }

    fn compare(&self, with: String, value: f64, target: Option<Target>) -> Comparison {
        let ratio = self.hipfile / value;
        let met = target.map(|target| match target {
            Target::AtLeast(least) => ratio >= least,
            Target::AtMost(most) => ratio <= most,
        });
        Comparison {
            with,
            value,
            ratio,
            target,
            met,
            cpu_ms_per_gb: None,
            library: None,
            runs: None,
        }
    }

    pub(super) fn against(
        mut self,
        limit: &str,
        value: f64,
        target: impl Into<Option<Target>>,
    ) -> Self {
        self.limits.push(self.compare(limit.into(), value, target.into()));
        self
    }

    /// Compares rates, and shows the other's CPU cost too.
    pub(super) fn against_runs(
        mut self,
        limit: &str,
        runs: &Runs,
        target: impl Into<Option<Target>>,
    ) -> Self {
        let comparison = self.compare(limit.into(), runs.rate(), target.into());
        self.limits.push(Comparison { cpu_ms_per_gb: Some(runs.cpu_ms_per_gb()), ..comparison });
        self
    }

    /// `target` is for the first that is not our own library, which is the fastest.
    pub(super) fn against_peers(
        mut self,
        standings: &[Standing],
        target: impl Into<Option<Target>>,
    ) -> Self {
        let mut target = target.into();
        for Standing { peer, value, cpu_ms_per_gb, runs } in standings {
            let target = if peer.own { Some(Target::AtMost(1.05)) } else { target.take() };
            self.peers.push(Comparison {
                cpu_ms_per_gb: self.cost.as_ref().map(|_| *cpu_ms_per_gb),
                library: Some(peer.library.clone()),
                runs: Some(*runs),
                ..self.compare(peer.name(), *value, target)
            });
        }
        self
    }

    fn drop_targets(&mut self) {
        for comparison in self.limits.iter_mut().chain(&mut self.peers) {
            comparison.target = None;
            comparison.met = None;
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figure = |name: &str, value: f64, cpu_ms_per_gb: Option<f64>| {
            let (number, unit) = scaled(value, self.unit);
            let cost = match cpu_ms_per_gb {
                Some(cost) => format!(" {cost:>5.0} CPU ms/GB"),
                None if self.cost.is_some() => " ".repeat(16),
                None => String::new(),
            };
            format!("{name:<50} {number:>6} {unit:<4}{cost}")
        };
        let cpu_ms_per_gb = self.cost.as_ref().map(|cost| cost.cpu_ms_per_gb);
        write!(f, "{}", figure(&self.workload, self.hipfile, cpu_ms_per_gb).trim_end())?;
        if let Some(cost) = &self.cost {
            write!(f, " {:>6.0}% lent", cost.lent_share * 100.0)?;
        }
        writeln!(f)?;
        for other in self.limits.iter().chain(&self.peers) {
            let figure = figure(&format!("  {}", other.with), other.value, other.cpu_ms_per_gb);
            write!(f, "{figure} {:>6.2}x", other.ratio)?;
            match other.target {
                Some(Target::AtLeast(least)) => write!(f, "  target >= {least}")?,
                Some(Target::AtMost(most)) => write!(f, "  target <= {most}")?,
                None => {}
            }
            writeln!(f, "{}", if other.met == Some(false) { "  MISSED" } else { "" })?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    runtime: String,
    device: String,
    cpus: usize,
    size: usize,
    rows: Vec<Row>,
    /// What went wrong with peers, whose figures are missing for that reason.
    pub(super) peer_failures: Vec<String>,
    /// The targets are for a GPU, and mean nothing on the host device.
    #[serde(skip)]
    has_targets: bool,
}

impl Report {
    pub(super) fn new(gpu: &Device, size: usize) -> Self {
        Self {
            runtime: gpu.runtime().to_string(),
            device: gpu.name().into(),
            cpus: super::data::cpus(),
            size,
            rows: Vec::new(),
            peer_failures: Vec::new(),
            has_targets: gpu.runtime() != Runtime::Host,
        }
    }

    /// Adds `rows`, and gives their lines of the table.
    pub(super) fn add(&mut self, mut rows: Vec<Row>) -> String {
        if !self.has_targets {
            rows.iter_mut().for_each(Row::drop_targets);
        }
        let lines = rows.iter().map(Row::to_string).collect();
        self.rows.extend(rows);
        lines
    }

    /// The table's first line.
    pub(super) fn heading(&self) -> String {
        let Self { device, runtime, cpus, size, .. } = self;
        format!("{device} on the {runtime} runtime, {cpus} CPUs, {} MiB; medians\n", size >> 20)
    }

    pub(super) fn json(&self) -> serde_json::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }
}

#[test]
fn a_row_marks_the_targets_that_it_misses() {
    let standing = |library: &str, value| Standing {
        peer: super::peers::Peer { library: library.into(), tuning: "default".into(), own: false },
        value,
        cpu_ms_per_gb: 0.0,
        runs: 1,
    };
    let row = Row::new("id", "Workload", 20.0, "GB/s")
        .against("link", 40.0, Target::AtLeast(0.5))
        .against_peers(&[standing("fast", 10.0), standing("slow", 9.0)], Target::AtLeast(2.5));
    let text = row.to_string();
    let endings = ["GB/s", "0.50x  target >= 0.5", "2.00x  target >= 2.5  MISSED", "2.22x"];
    assert_eq!(text.lines().count(), endings.len());
    assert!(text.lines().zip(endings).all(|(line, ending)| line.ends_with(ending)), "{text}");
}
