//! Loads GPT-2 into candle through a `VarBuilder`, and checks it against candle's own load.
//!
//! `cargo xtask candle MODEL [--cpu]`

mod gpt2;
mod load;

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use hipfile::safetensors::{Model, TensorInfo};

/// "Hello, my name is", in GPT-2's tokens.
const PROMPT: [u32; 5] = [15496, 11, 616, 1438, 318];

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (path, device) = match &arguments[..] {
        [path] => (path, Device::new_cuda(0)?),
        [path, flag] if flag == "--cpu" => (path, Device::Cpu),
        _ => bail!("usage: candle-example MODEL [--cpu]"),
    };
    let model = Model::open(path)?;
    let ours = timed("hipfile", &device, || load::var_builder(&model, DType::F32, &device))?;
    let theirs = timed("candle", &device, || candles_own(&model, &device))?;

    for info in model.tensors() {
        ensure!(bits(&ours, info)? == bits(&theirs, info)?, "{:?} differs", info.name());
    }
    println!(
        "{} tensors are equal, bit for bit, on {:?}",
        model.tensors().len(),
        device.location()
    );

    let scores = gpt2::next_token_scores(&ours, &PROMPT)?;
    ensure!(scores == gpt2::next_token_scores(&theirs, &PROMPT)?, "the models' scores differ");
    let best = scores.iter().enumerate().max_by(|(_, a), (_, b)| a.total_cmp(b));
    let (token, score) = best.context("the vocabulary is empty")?;
    println!("both models choose token {token}, with a score of {score:.3}");
    Ok(())
}

/// Candle's own load of the same files. Its list of tensors is checked against the model's.
fn candles_own(model: &Model, device: &Device) -> Result<VarBuilder<'static>> {
    let files: BTreeSet<_> = model.tensors().iter().map(TensorInfo::path).collect();
    let mut tensors = HashMap::new();
    for file in files {
        tensors.extend(candle_core::safetensors::load(file, device)?);
    }
    ensure!(tensors.len() == model.tensors().len(), "candle finds {} tensors", tensors.len());
    Ok(VarBuilder::from_tensors(tensors, DType::F32, device))
}

/// Runs `load` twice and times the second, so that neither loader pays for starting up.
fn timed<T>(name: &str, device: &Device, load: impl Fn() -> Result<T>) -> Result<T> {
    drop(load()?);
    device.synchronize()?;
    let start = Instant::now();
    let loaded = load()?;
    device.synchronize()?;
    println!("{name} loads it in {:.1?}", start.elapsed());
    Ok(loaded)
}

fn bits(weights: &VarBuilder, info: &TensorInfo) -> Result<Vec<u32>> {
    let values: Vec<f32> = weights.get(info.shape(), info.name())?.flatten_all()?.to_vec1()?;
    Ok(bytemuck::cast_vec(values))
}
