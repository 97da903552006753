//! Loading a cached model's slices into buffers that exist already.

use std::path::Path;

use anyhow::{Context, Result};
use hipfile::safetensors::{Checkpoint, Dtype, LoadPlan, Model, TensorInfo, TensorSlice};
use hipfile::{Device, DeviceBuffer, DeviceSlice};

use super::{Bench, await_release};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Input, Row, gigabytes, medians, time};

const RANKS: usize = 8;

/// The rank that is measured. Its shares start at no tensor's edge.
const RANK: usize = 3;

/// The size of each tensor of a model that has very many.
const SMALL_TENSOR: usize = 512;

/// The axis along which Llama splits a tensor. Each rank has all of a norm.
fn axis_of(info: &TensorInfo) -> Option<usize> {
    match info.name().rsplit('.').next()? {
        "q" | "k" | "v" | "gate" | "up" => Some(0),
        "o" | "down" => Some(1),
        _ => None,
    }
}

/// The share that `rank` of `ranks` has of a tensor, and the offset of its first byte.
fn share(info: &TensorInfo, rank: usize, ranks: usize) -> Result<(TensorSlice<'_>, usize)> {
    let offset = info.offset() as usize;
    let Some(axis) = axis_of(info) else { return Ok((info.into(), offset)) };
    let side = info.shape()[axis];
    let first = side * rank / ranks;
    let step = if axis == 0 { info.shape()[1] * 2 } else { 2 };
    Ok((info.narrow(axis, first..side * (rank + 1) / ranks)?, offset + first * step))
}

/// One rank's parameters. A layer's q, k and v are in one buffer.
struct Parameters {
    rank: usize,
    ranks: usize,
    /// Each buffer, with the names of the tensors that fill it.
    buffers: Vec<(DeviceBuffer<u8>, Vec<String>)>,
}

impl Parameters {
    fn new(gpu: &Device, input: &Input, rank: usize, ranks: usize) -> Result<Self> {
        let model = Model::open(&input.path)?;
        let is_qkv =
            |info: &TensorInfo| [".q", ".k", ".v"].iter().any(|end| info.name().ends_with(end));
        let mut buffers = Vec::new();
        for fused in model.tensors().chunk_by(|first, second| is_qkv(first) && is_qkv(second)) {
            let sizes = fused.iter().map(|info| Ok(share(info, rank, ranks)?.0.bytes()));
            let buffer = gpu.alloc(sizes.sum::<Result<usize>>()?)?;
            buffers.push((buffer, fused.iter().map(|info| info.name().into()).collect()));
        }
        Ok(Self { rank, ranks, buffers })
    }

    /// Shows `visit` each share, its destination, and the offset of its first byte.
    fn each<'a>(
        &'a self,
        model: &Model,
        mut visit: impl FnMut(TensorSlice<'_>, DeviceSlice<'a, u8>, usize) -> Result<()>,
    ) -> Result<()> {
        for (buffer, names) in &self.buffers {
            let mut start = 0;
            for name in names {
                let info = model.get(name).context("a tensor is missing")?;
                let (slice, offset) = share(info, self.rank, self.ranks)?;
                let end = start + slice.bytes();
                visit(slice, buffer.slice(start..end)?, offset)?;
                start = end;
            }
        }
        Ok(())
    }

    /// The seconds from the path until the buffers are filled.
    fn load(&self, gpu: &Device, path: &Path) -> Result<f64> {
        self.buffers.iter().try_for_each(|(buffer, _)| buffer.fill(0))?;
        let seconds = time(|| {
            let model = Model::open(path)?;
            let mut plan = LoadPlan::new(&model, gpu);
            self.each(&model, |slice, destination, _| Ok(plan.read(slice, destination)?))?;
            anyhow::Ok(plan.run()?)
        })?;
        await_release(gpu).map(|()| seconds)
    }

    fn check(&self, input: &Input) -> Result<()> {
        self.each(&Model::open(&input.path)?, |slice, loaded, offset| {
            let [row_bytes, pitch] =
                [slice.shape(), slice.info().shape()].map(|shape| shape[1] * 2);
            if row_bytes == pitch {
                return input.check(loaded, offset);
            }
            let bytes = loaded.to_vec()?;
            let mut rows = bytes.chunks(row_bytes).enumerate();
            rows.try_for_each(|(row, found)| input.check_bytes(offset + row * pitch, found))
        })
    }
}

impl Bench<'_> {
    pub(super) fn plans(&self) -> Result<Vec<Row>> {
        let Self { gpu, input, .. } = self;
        let whole = Parameters::new(gpu, input, 0, 1)?;
        let rank = Parameters::new(gpu, input, RANK, RANKS)?;
        let [whole_seconds, rank_seconds, link] = medians(self.cached_rounds(), || {
            Ok([whole.load(gpu, &input.path)?, rank.load(gpu, &input.path)?, self.link.rate()?])
        })?;
        whole.check(input)?;
        rank.check(input)?;

        let many = (self.size >> 20) * 100_000 / 4096;
        let few_seconds = self.one_by_one(many / 10)?;
        let many_seconds = self.one_by_one(many)?;
        let rate = gigabytes(input.len) / whole_seconds;
        let one_by_one = format!("{many} small tensors, one by one by name");
        let by_name = Row::new("plan_by_name", &one_by_one, 1e3 * many_seconds, "ms");
        Ok(vec![
            Row::rate("plan_fused", "Cached model into existing buffers, fused QKV", rate).against(
                "link",
                link,
                AtLeast(0.9),
            ),
            Row::new("plan_rank", "One rank of 8, by rows and columns", 1e3 * rank_seconds, "ms")
                .against("the whole model", 1e3 * whole_seconds, AtMost(0.25)),
            by_name.against("a tenth of them", 1e3 * few_seconds, AtMost(12.0)),
        ])
    }

    /// The seconds to open a model of `count` small tensors, and to load each by a plan of its own.
    fn one_by_one(&self, count: usize) -> Result<f64> {
        let place = |index: usize| index * SMALL_TENSOR..(index + 1) * SMALL_TENSOR;
        let names: Vec<_> = (0..count).map(|index| format!("experts.{index}.weight")).collect();
        let buffer = self.buffer.slice(..count * SMALL_TENSOR)?;
        self.file.read_exact_at(buffer, 0)?;
        let mut checkpoint = Checkpoint::new(&self.gpu);
        for (index, name) in names.iter().enumerate() {
            checkpoint.add(name, Dtype::U8, &[SMALL_TENSOR], buffer.slice(place(index))?)?;
        }
        let path = self.folder.join("many.safetensors");
        checkpoint.save(&path)?;
        // This brings it into the page cache.
        std::fs::read(&path)?;

        buffer.fill(0)?;
        let seconds = time(|| {
            let model = Model::open(&path)?;
            for (index, name) in names.iter().enumerate() {
                let mut plan = LoadPlan::new(&model, &self.gpu);
                let info = model.get(name).context("a tensor is missing")?;
                plan.read(info, buffer.slice(place(index))?)?;
                plan.run()?;
            }
            anyhow::Ok(model)
        })?;
        self.input.check(buffer, 0)?;
        std::fs::remove_file(path)?;
        Ok(seconds)
    }
}
