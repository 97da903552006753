//! The results, as a table or as JSON.

use std::fmt;

use hipfile::Device;
use serde::Serialize;

use super::peers::Peer;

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
}

#[derive(Serialize)]
pub(super) struct Row {
    id: &'static str,
    workload: String,
    unit: &'static str,
    hipfile: f64,
    limits: Vec<Comparison>,
    peers: Vec<Comparison>,
    #[serde(skip)]
    peer_target: Option<Target>,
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
            limits: Vec::new(),
            peers: Vec::new(),
            peer_target: None,
        }
    }

    fn compare(&self, with: String, value: f64, target: Option<Target>) -> Comparison {
        let ratio = self.hipfile / value;
        let met = target.map(|target| match target {
            Target::AtLeast(least) => ratio >= least,
            Target::AtMost(most) => ratio <= most,
        });
        Comparison { with, value, ratio, target, met }
    }

    pub(super) fn against(mut self, limit: &str, value: f64, target: Target) -> Self {
        self.limits.push(self.compare(limit.into(), value, Some(target)));
        self
    }

    /// Sets the multiple of every peer's figure that ours should reach.
    pub(super) fn peers(self, least: f64) -> Self {
        Self { peer_target: Some(Target::AtLeast(least)), ..self }
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    runtime: String,
    device: String,
    cpus: usize,
    size: usize,
    pub(super) rows: Vec<Row>,
}

impl Report {
    pub(super) fn new(gpu: &Device, size: usize) -> Self {
        Self {
            runtime: gpu.runtime().to_string(),
            device: gpu.name().into(),
            cpus: super::data::cpus(),
            size,
            rows: Vec::new(),
        }
    }

    pub(super) fn add_peers(&mut self, peers: Vec<Peer>) {
        for Peer { id, peer, value, own } in peers {
            if let Some(row) = self.rows.iter_mut().find(|row| row.id == id) {
                row.peers.push(row.compare(
                    peer,
                    value,
                    if own { Some(Target::AtMost(1.05)) } else { row.peer_target },
                ));
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} on the {} runtime, {} CPUs, {} MiB; medians",
            self.device,
            self.runtime,
            self.cpus,
            self.size >> 20
        )?;
        for row in &self.rows {
            writeln!(f, "{:<50} {:>9.2} {}", row.workload, row.hipfile, row.unit)?;
            for Comparison { with, value, ratio, target, met } in
                row.limits.iter().chain(&row.peers)
            {
                write!(f, "  {with:<48} {value:>9.2} {:<5} {ratio:>6.2}x", row.unit)?;
                match target {
                    Some(Target::AtLeast(least)) => write!(f, "  target >= {least}")?,
                    Some(Target::AtMost(most)) => write!(f, "  target <= {most}")?,
                    None => {}
                }
                writeln!(f, "{}", if *met == Some(false) { "  MISSED" } else { "" })?;
            }
        }
        Ok(())
    }
}
