//! A row of results, as text or as JSON. The text scales its units, and the JSON does not.

use std::fmt;

use serde::Serialize;

use super::timing::{Run, median_of};
use super::units::scaled;

/// What a ratio should be.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A figure that ours is compared with, in the unit of the row.
#[derive(Clone, Default, Serialize)]
pub struct Baseline {
    #[serde(rename = "with")]
    pub name: String,
    pub value: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_ms_per_gb: Option<f64>,
    /// A peer's name without its tuning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
    /// How often a peer ran. One that is far behind runs once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs: Option<usize>,
    /// It is our own C library or wheel, which should keep up with the Rust API.
    #[serde(skip)]
    pub is_own: bool,
}

impl Baseline {
    /// The median rate and CPU cost of `runs`.
    pub fn of(name: String, runs: &[Run]) -> Self {
        let cpu_ms_per_gb = Some(median_of(runs, Run::cpu_ms_per_gb));
        Self { name, value: median_of(runs, Run::rate), cpu_ms_per_gb, ..Self::default() }
    }
}

#[derive(Serialize)]
struct Comparison {
    #[serde(flatten)]
    baseline: Baseline,
    /// Our figure, as a multiple of the other.
    ratio: f64,
    target: Option<Target>,
    met: Option<bool>,
}

/// What a row of the `cpus` group has beside its rate.
#[derive(Serialize)]
struct Cost {
    cpu_ms_per_gb: f64,
    lent_share: f64,
}

#[derive(Default, Serialize)]
pub struct Row {
    pub id: String,
    pub workload: String,
    unit: &'static str,
    #[serde(rename = "hipfile")]
    value: f64,
    /// It is there if the row is one of several by CPU count.
    #[serde(skip_serializing_if = "Option::is_none")]
    cpus: Option<usize>,
    #[serde(flatten)]
    cost: Option<Cost>,
    limits: Vec<Comparison>,
    peers: Vec<Comparison>,
    /// Sentences that stand under the row.
    #[serde(skip)]
    pub notes: Vec<String>,
}

impl Row {
    pub fn new(id: &str, workload: &str, value: f64, unit: &'static str) -> Self {
        Self { id: id.into(), workload: workload.into(), unit, value, ..Self::default() }
    }

    pub fn rate(id: &str, workload: &str, value: f64) -> Self {
        Self::new(id, workload, value, "GB/s")
    }

    /// The median rate of `runs`, with what they cost the CPUs.
    pub fn with_cost(id: &str, workload: &str, cpus: usize, runs: &[Run]) -> Self {
        let cpu_ms_per_gb = median_of(runs, Run::cpu_ms_per_gb);
        let lent_share = median_of(runs, |run| run.lent_bytes as f64 / run.bytes as f64);
        let cost = Some(Cost { cpu_ms_per_gb, lent_share });
        Self { cost, ..Self::rate(id, workload, median_of(runs, Run::rate)) }.of_cpus(cpus)
    }

    pub fn of_cpus(self, count: usize) -> Self {
        Self { cpus: Some(count), ..self }
    }

    fn compare(&self, mut baseline: Baseline, target: Option<Target>) -> Comparison {
        baseline.cpu_ms_per_gb.take_if(|_| self.cost.is_none());
        let ratio = self.value / baseline.value;
        let met = target.map(|target| match target {
            Target::AtLeast(least) => ratio >= least,
            Target::AtMost(most) => ratio <= most,
        });
        Comparison { baseline, ratio, target, met }
    }

    pub fn against(mut self, limit: &str, value: f64, target: impl Into<Option<Target>>) -> Self {
        let baseline = Baseline { name: limit.into(), value, ..Baseline::default() };
        self.limits.push(self.compare(baseline, target.into()));
        self
    }

    /// Compares rates, and shows the other's CPU cost too.
    pub fn against_runs(mut self, limit: &str, runs: &[Run], target: Option<Target>) -> Self {
        self.limits.push(self.compare(Baseline::of(limit.into(), runs), target));
        self
    }

    /// `target` is for the first that is not our own library, which is the fastest.
    pub fn against_peers(mut self, peers: &[Baseline], target: impl Into<Option<Target>>) -> Self {
        let mut target = target.into();
        for peer in peers {
            let target = if peer.is_own { Some(Target::AtMost(1.05)) } else { target.take() };
            self.peers.push(self.compare(peer.clone(), target));
        }
        self
    }

    pub fn drop_targets(&mut self) {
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
        write!(f, "{}", figure(&self.workload, self.value, cpu_ms_per_gb).trim_end())?;
        if let Some(cost) = &self.cost {
            write!(f, " {:>6.0}% lent", cost.lent_share * 100.0)?;
        }
        writeln!(f)?;
        for Comparison { baseline, ratio, target, met } in self.limits.iter().chain(&self.peers) {
            let name = format!("  {}", baseline.name);
            write!(f, "{} {ratio:>6.2}x", figure(&name, baseline.value, baseline.cpu_ms_per_gb))?;
            match target {
                Some(Target::AtLeast(least)) => write!(f, "  target >= {least}")?,
                Some(Target::AtMost(most)) => write!(f, "  target <= {most}")?,
                None => {}
            }
            writeln!(f, "{}", if *met == Some(false) { "  MISSED" } else { "" })?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

#[test]
fn a_row_marks_the_targets_that_it_misses() {
    let peers = [10.0, 9.0].map(|value| Baseline { value, ..Baseline::default() });
    let row = Row::rate("id", "Workload", 20.0)
        .against("link", 40.0, Target::AtLeast(0.5))
        .against_peers(&peers, Target::AtLeast(2.5));
    let text = row.to_string();
    let endings = ["GB/s", "0.50x  target >= 0.5", "2.00x  target >= 2.5  MISSED", "2.22x"];
    assert_eq!(text.lines().count(), endings.len());
    assert!(text.lines().zip(endings).all(|(line, ending)| line.ends_with(ending)), "{text}");
}
