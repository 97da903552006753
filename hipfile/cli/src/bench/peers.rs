//! Other libraries' figures, from a program that prints one JSON object for each.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(serde::Deserialize)]
pub(super) struct Peer {
    /// The row that it belongs to, whose unit it has.
    pub(super) id: String,
    pub(super) peer: String,
    pub(super) value: f64,
    /// It is our own C library, which should keep up with the Rust API.
    #[serde(default)]
    pub(super) own: bool,
}

pub(super) fn measure(program: &Path, group: &str, file: &Path, size: usize) -> Result<Vec<Peer>> {
    let output = Command::new(program)
        .arg(group)
        .arg(file)
        .arg(size.to_string())
        .stderr(Stdio::inherit())
        .output();
    let output = output.with_context(|| format!("cannot run {program:?}"))?;
    ensure!(output.status.success(), "{program:?} failed: {}", output.status);
    let peers =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<_, _>>();
    peers.with_context(|| format!("{program:?} printed something other than results"))
}
