//! Saves device tensors as a safetensors checkpoint, loads it again, and compares.
//!
//! Usage: `checkpoint [FILE [MODEL]]`. FILE is replaced, atomically; with none, a temporary one is
//! used. The tensors are MODEL's, or else made up.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Dtype, Model};

/// Saves a few layers of weights, to stand for a model.
fn make_up(gpu: &Device, path: &Path) -> Result<()> {
    const SHAPE: [usize; 2] = [1023, 1025];
    let weights = gpu.alloc::<f32>(SHAPE[0] * SHAPE[1])?;
    weights.fill(0.5)?;
    let mut checkpoint = Checkpoint::new(gpu);
    checkpoint.set_metadata("step", "1000");
    for layer in 0..8 {
        checkpoint.add(format!("layer.{layer}.weight"), Dtype::F32, &SHAPE, &weights)?;
    }
    Ok(checkpoint.save(path)?)
}

fn main() -> Result<()> {
    let (gpu, folder) = (Device::auto()?, tempfile::tempdir()?);
    let mut arguments = std::env::args_os().skip(1).map(PathBuf::from);
    let path = arguments.next().unwrap_or_else(|| folder.path().join("checkpoint.safetensors"));
    let model = match arguments.next() {
        Some(given) => Model::open(given)?,
        None => {
            make_up(&gpu, &folder.path().join("model.safetensors"))?;
            Model::open(folder.path())?
        }
    };
    let tensors = model.load(&gpu)?;

    let start = Instant::now();
    let mut checkpoint = Checkpoint::new(&gpu);
    model.metadata().iter().for_each(|(key, value)| checkpoint.set_metadata(key, value));
    for (name, tensor) in &tensors {
        checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())?;
    }
    checkpoint.save(&path)?;
    let elapsed = start.elapsed();

    for (name, loaded) in Model::open(&path)?.load(&gpu)? {
        ensure!(loaded.data().to_vec()? == tensors[&name].data().to_vec()?, "{name} differs");
    }
    println!(
        "OK  {} tensors saved to {} in {elapsed:.1?}, from {gpu}",
        tensors.len(),
        path.display()
    );
    Ok(())
}
