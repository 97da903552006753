//! Loads a safetensors model, and prints its tensors and the rate.

use std::time::Instant;

use anyhow::{Context, Result};
use hipfile::Device;
use hipfile::safetensors::Model;

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("usage: load_model FILE | INDEX | FOLDER")?;
    let gpu = Device::auto()?;

    let start = Instant::now();
    let tensors = Model::open(path)?.load(&gpu)?;
    let seconds = start.elapsed().as_secs_f64();

    for (name, tensor) in &tensors {
        println!("{name}  {} {:?}", tensor.dtype(), tensor.shape());
    }
    let bytes: usize = tensors.values().map(|tensor| tensor.data().len()).sum();
    println!(
        "{} tensors, {bytes} bytes, {:.2} GB/s, to {gpu}",
        tensors.len(),
        bytes as f64 / seconds / 1e9
    );
    Ok(())
}
