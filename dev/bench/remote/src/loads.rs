//! hipfile's loaders, all at their defaults. Each run opens the model and allocates its tensors.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hipfile::safetensors::{Checkpoint, LoadOptions, LoadPlan, Model, Tensor};
use hipfile::{Device, DeviceBuffer, DeviceSlice, Stream};

use crate::client::{Checked, Loader};
use crate::content::{self, Loaded};
use crate::layout::{self, BUCKET, Layout};

pub(crate) const RANK: usize = 3;
pub(crate) const RANKS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Share {
    Whole,
    /// One rank's rows of each matrix, and all of each vector.
    OneRank,
}

impl Share {
    fn options(self) -> LoadOptions<'static> {
        match self {
            Self::Whole => LoadOptions::new(),
            Self::OneRank => {
                LoadOptions::new().split(RANK, RANKS, |info| (info.shape().len() == 2).then_some(0))
            }
        }
    }

    /// The share's place within the tensor's bytes.
    fn of(self, tensor: &layout::Tensor) -> Range<usize> {
        let (Self::OneRank, &[rows, _]) = (self, tensor.shape.as_slice()) else {
            return 0..tensor.bytes;
        };
        let start =
            |rank: usize| (rows / RANKS * rank + rank.min(rows % RANKS)) * (tensor.bytes / rows);
        start(RANK)..start(RANK + 1)
    }
}

/// Checks and erases each tensor that `find` gives, and returns how many bytes they have.
fn check<'a>(
    layout: &'a Layout,
    share: Share,
    find: impl Fn(&str) -> Option<DeviceSlice<'a, u8>>,
) -> Result<usize> {
    let mut parts = Vec::new();
    for (shard, tensor) in layout.tensors() {
        let name = &tensor.name;
        let data = find(name).with_context(|| format!("{name} was not loaded"))?;
        let range = share.of(tensor);
        ensure!(data.len() == range.len(), "{name} has {} bytes, not {}", data.len(), range.len());
        parts.push(Loaded { data, shard, offset: tensor.offset + range.start });
    }
    content::check_and_erase(&parts)?;
    Ok(parts.iter().map(|part| part.data.len()).sum())
}

/// Gives dropped tensors back to the driver, so that the next run allocates as the first did.
fn release(device: &Device) -> Result<()> {
    device.synchronize()?;
    Ok(device.release_dropped_memory()?)
}

/// `Model::open` and `load`.
pub(crate) struct Load<'a> {
    device: Device,
    layout: &'a Layout,
    url: String,
    share: Share,
    tensors: BTreeMap<String, Tensor>,
    opening_seconds: Option<f64>,
}

impl<'a> Load<'a> {
    pub(crate) fn new(device: &Device, layout: &'a Layout, url: String, share: Share) -> Self {
        let tensors = BTreeMap::new();
        Self { device: device.clone(), layout, url, share, tensors, opening_seconds: None }
    }
}

impl Loader for Load<'_> {
    fn run(&mut self) -> Result<()> {
        let began = Instant::now();
        let model = Model::open(&self.url)?;
        self.opening_seconds = Some(began.elapsed().as_secs_f64());
        self.tensors = model.load_with(&self.device, &self.share.options())?;
        Ok(())
    }

    fn check(&mut self) -> Result<Checked> {
        let bytes =
            check(self.layout, self.share, |name| self.tensors.get(name).map(Tensor::data))?;
        self.tensors.clear();
        release(&self.device)?;
        Ok(Checked { bytes, opening_seconds: self.opening_seconds, memory: None })
    }
}

/// One `LoadPlan` on a stream.
pub(crate) struct Plan<'a> {
    stream: Stream,
    layout: &'a Layout,
    url: String,
    buffers: BTreeMap<String, DeviceBuffer<u8>>,
    opening_seconds: Option<f64>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(device: &Device, layout: &'a Layout, url: String) -> Result<Self> {
        let stream = device.stream()?;
        Ok(Self { stream, layout, url, buffers: BTreeMap::new(), opening_seconds: None })
    }
}

impl Loader for Plan<'_> {
    fn run(&mut self) -> Result<()> {
        let began = Instant::now();
        let model = Model::open(&self.url)?;
        self.opening_seconds = Some(began.elapsed().as_secs_f64());
        let device = self.stream.device();
        for info in model.tensors() {
            self.buffers.insert(info.name().to_owned(), device.alloc(info.bytes())?);
        }
        let mut plan = LoadPlan::new(&model, device);
        for info in model.tensors() {
            plan.read(info, &self.buffers[info.name()])?;
        }
        let completion = plan.run_async(&self.stream)?;
        self.stream.synchronize()?;
        completion.wait()?;
        Ok(())
    }

    fn check(&mut self) -> Result<Checked> {
        let find = |name: &str| self.buffers.get(name).map(|buffer| buffer.as_bytes());
        let bytes = check(self.layout, Share::Whole, find)?;
        self.buffers.clear();
        release(self.stream.device())?;
        Ok(Checked { bytes, opening_seconds: self.opening_seconds, memory: None })
    }
}

/// `Checkpoint::save` of the model, as one object. It is checked by being loaded back.
pub(crate) struct Upload<'a> {
    tensors: BTreeMap<String, Tensor>,
    saved: Load<'a>,
}

impl<'a> Upload<'a> {
    pub(crate) fn new(device: &Device, layout: &'a Layout, model_url: &str) -> Result<Self> {
        let tensors = Model::open(model_url)?.load(device)?;
        let url = format!("s3://{BUCKET}/saved.safetensors");
        Ok(Self { tensors, saved: Load::new(device, layout, url, Share::Whole) })
    }
}

impl Loader for Upload<'_> {
    fn run(&mut self) -> Result<()> {
        let mut checkpoint = Checkpoint::new(&self.saved.device);
        for (name, tensor) in &self.tensors {
            checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())?;
        }
        Ok(checkpoint.save(&self.saved.url)?)
    }

    fn check(&mut self) -> Result<Checked> {
        self.saved.run()?;
        let bytes = self.saved.check()?.bytes;
        hipfile::remote::remove(&self.saved.url)?;
        Ok(Checked { bytes, ..Checked::default() })
    }
}
