//! hipfile's rows, all at default settings. Each load opens the model and allocates its tensors.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use hipfile::safetensors::{Checkpoint, LoadOptions, LoadPlan, Model, Tensor};
use hipfile::{Device, DeviceBuffer, Stream};
use hipfile_cli::harness::{self, timed};

use super::Work;
use super::client::{Job, Loader, check_and_erase};
use super::server::{BUCKET, INDEX};

const RANK: usize = 3;
const RANKS: usize = 8;

/// A rank has its own rows of each matrix, and all of each norm.
fn is_split(name: &str) -> bool {
    !name.ends_with("norm")
}

pub(super) struct Hipfile<'a> {
    job: &'a Job,
    device: &'a Device,
    stream: Stream,
    /// Of the model to load, or of the one object to save.
    url: String,
    /// What the upload saves. It is checked by being loaded back.
    to_save: BTreeMap<String, Tensor>,
    tensors: BTreeMap<String, Tensor>,
    /// What a plan has filled, in place of `tensors`.
    buffers: BTreeMap<String, DeviceBuffer<u8>>,
}

impl<'a> Hipfile<'a> {
    pub(super) fn new(device: &'a Device, job: &'a Job) -> Result<Self> {
        let mut url = format!("s3://{}", job.folder);
        let mut to_save = BTreeMap::new();
        if job.work == Work::Http {
            url = format!("{}/{}/{INDEX}", job.endpoint, job.folder);
        } else if job.work == Work::Upload {
            to_save = Model::open(&url)?.load(device)?;
            url = format!("s3://{BUCKET}/saved.safetensors");
        }
        let (tensors, buffers) = Default::default();
        Ok(Self { job, device, stream: device.stream()?, url, to_save, tensors, buffers })
    }

    fn save(&self) -> Result<()> {
        let mut checkpoint = Checkpoint::new(self.device);
        for (name, tensor) in &self.to_save {
            checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())?;
        }
        Ok(checkpoint.save(&self.url)?)
    }

    fn load_on_stream(&mut self, model: &Model) -> Result<()> {
        for info in model.tensors() {
            self.buffers.insert(info.name().to_owned(), self.device.alloc(info.bytes())?);
        }
        let mut plan = LoadPlan::new(model, self.device);
        for info in model.tensors() {
            plan.read(info, &self.buffers[info.name()])?;
        }
        let completion = plan.run_async(&self.stream)?;
        self.stream.synchronize()?;
        Ok(completion.wait().map(drop)?)
    }

    /// The part of the tensor's bytes that is loaded.
    fn share(&self, tensor: &harness::Tensor) -> Range<usize> {
        if self.job.work != Work::Rank || !is_split(&tensor.name) {
            return 0..tensor.bytes();
        }
        let rows = tensor.shape[0];
        let start =
            |rank: usize| (rows / RANKS * rank + rank.min(rows % RANKS)) * (tensor.bytes() / rows);
        start(RANK)..start(RANK + 1)
    }
}

impl Loader for Hipfile<'_> {
    fn run(&mut self) -> Result<Option<f64>> {
        if self.job.work == Work::Upload {
            return self.save().map(|()| None);
        }
        let (model, opening_seconds) = timed(|| Model::open(&self.url))?;
        match self.job.work {
            Work::Plan => self.load_on_stream(&model)?,
            Work::Rank => {
                let options = LoadOptions::new()
                    .split(RANK, RANKS, |info| is_split(info.name()).then_some(0));
                self.tensors = model.load_with(self.device, &options)?;
            }
            _ => self.tensors = model.load(self.device)?,
        }
        Ok(Some(opening_seconds))
    }

    fn check(&mut self) -> Result<usize> {
        if self.job.work == Work::Upload {
            self.tensors = Model::open(&self.url)?.load(self.device)?;
            hipfile::remote::remove(&self.url)?;
        }
        let mut bytes = 0;
        for shard in &self.job.shards {
            for tensor @ harness::Tensor { name, offset, .. } in &shard.tensors {
                let planned = self.buffers.get(name).map(|buffer| buffer.as_bytes());
                let data = planned.or(self.tensors.get(name).map(Tensor::data));
                let data = data.with_context(|| format!("{name} was not loaded"))?;
                let share = self.share(tensor);
                let (found, expected) = (data.len(), share.len());
                ensure!(found == expected, "{name} has {found} bytes, not {expected}");
                check_and_erase(shard, data, offset + share.start)?;
                bytes += found;
            }
        }
        // The memory goes back to the driver, so that the next run allocates as the first did.
        self.tensors.clear();
        self.buffers.clear();
        self.device.synchronize()?;
        self.device.release_dropped_memory()?;
        Ok(bytes)
    }
}
