//! Saves device tensors as a safetensors checkpoint while a stream goes on, loads it again, and compares.
//!
//! Usage: `checkpoint [FILE [MODEL]]`. FILE is replaced, atomically; with none, a temporary one is
//! used. The tensors are MODEL's, or else made up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use hipfile::Device;
use hipfile::safetensors::{Checkpoint, Dtype, Model, SnapshotPool, Target};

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

    // A trainer makes its pool once. This one has device memory for half, and pinned memory for the rest.
    let half = model.tensors().iter().map(|tensor| tensor.bytes()).sum::<usize>().div_ceil(2);
    let pool = SnapshotPool::new(&gpu, half, half)?;
    let stream = gpu.stream()?;

    let start = Instant::now();
    let mut checkpoint = Checkpoint::new(&gpu);
    model.metadata().iter().for_each(|(key, value)| checkpoint.set_metadata(key, value));
    for (name, tensor) in &tensors {
        checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())?;
    }
    let durable = checkpoint.save_async(&Target::file(&path), &pool, &stream)?;
    stream.synchronize()?;
    let stall = start.elapsed();

    // The tensors may change now. Their old values are kept only to compare with.
    let mut expected = BTreeMap::new();
    for (name, tensor) in &tensors {
        expected.insert(name, tensor.data().to_vec()?);
        tensor.data().fill_async(0, &stream)?;
    }
    durable.wait()?;

    for (name, loaded) in Model::open(&path)?.load(&gpu)? {
        ensure!(loaded.data().to_vec()? == expected[&name], "{name} differs");
    }
    println!(
        "OK  {} tensors saved to {} with a stall of {stall:.1?}, from {gpu}",
        tensors.len(),
        path.display()
    );
    Ok(())
}
