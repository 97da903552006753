//! Saves device tensors as a safetensors checkpoint, loads it again, and compares.
//!
//! Usage: `checkpoint [FILE]`. The file is replaced, atomically; with none, a temporary one is used.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Dtype, Model};

const SHAPE: [usize; 2] = [1023, 1025];

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = std::env::args_os()
        .nth(1)
        .map_or_else(|| folder.path().join("model.safetensors"), PathBuf::from);
    let gpu = Device::auto()?;
    let layers = (0..8).map(|layer| {
        let weights = gpu.alloc::<f32>(SHAPE[0] * SHAPE[1])?;
        weights.fill(layer as f32 + 0.5).map(|()| (format!("layer.{layer}.weight"), weights))
    });
    let layers = layers.collect::<Result<Vec<_>, _>>()?;

    let start = Instant::now();
    let mut checkpoint = Checkpoint::new(&gpu);
    checkpoint.set_metadata("step", "1000");
    for (name, weights) in &layers {
        checkpoint.add(name, Dtype::F32, &SHAPE, weights)?;
    }
    checkpoint.save(&path)?;
    let elapsed = start.elapsed();

    let loaded = Model::open(&path)?.load(&gpu)?;
    for (name, weights) in &layers {
        ensure!(loaded[name].data().to_vec()? == weights.as_bytes().to_vec()?, "{name} differs");
    }
    println!(
        "OK  {} tensors saved to {} in {elapsed:.1?}, from {gpu}",
        layers.len(),
        path.display()
    );
    Ok(())
}
