//! Asynchronous checkpoints: how long training stalls, and how soon they are durable.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use hipfile::safetensors::{Checkpoint, Dtype, Model, SnapshotPool, Target};

use super::limits::{DEEP, SHALLOW};
use super::{Bench, await_release};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Row, blocks, gigabytes, medians, time};

/// The longest that a snapshot in device memory should hold training up, in milliseconds.
const DEVICE_STALL: f64 = 10.0;

struct Saved {
    /// From the call until the stream is free.
    stall_ms: f64,
    /// In GB/s, from the call until the checkpoint is durable.
    rate: f64,
}

impl Bench<'_> {
    /// The input's tensors, as far as they lie in the buffer. They are as aligned there as a
    /// framework's would be, whatever the length of the input's header.
    fn buffered_tensors(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        let first = self.input.tensors[0].offset;
        let starts =
            self.input.tensors.iter().map(|tensor| tensor.offset - first).chain([self.size]);
        let bounds: Vec<_> = starts.map(|start| start.min(self.size)).collect();
        let tensors = self.input.tensors.iter().enumerate();
        tensors.map(move |(index, tensor)| (tensor.name.as_str(), bounds[index]..bounds[index + 1]))
    }

    /// Saves the buffer, and clears it as soon as the stream is free.
    fn save_from(&self, pool: &SnapshotPool, path: &Path, is_checked: bool) -> Result<Saved> {
        let Self { gpu, buffer, .. } = self;
        let stream = &self.link.stream;
        self.file.read_exact_at(buffer, 0)?;
        await_release(gpu)?;
        let mut checkpoint = Checkpoint::new(gpu);
        for (name, range) in self.buffered_tensors() {
            checkpoint.add(name, Dtype::BF16, &[range.len() / 2], buffer.slice(range)?)?;
        }

        let start = Instant::now();
        let durable = checkpoint.save_async(&Target::file(path), pool, stream)?;
        stream.synchronize()?;
        let stall_ms = start.elapsed().as_secs_f64() * 1e3;
        buffer.fill_async(0, stream)?;
        durable.wait()?;
        let rate = gigabytes(self.size) / start.elapsed().as_secs_f64();

        if is_checked {
            let model = Model::open(path)?;
            let file = hipfile::RegisteredFile::open(path)?;
            for (name, range) in self.buffered_tensors() {
                let tensor = model.get(name).context("a tensor was not saved")?;
                file.read_exact_at(buffer.slice(range)?, tensor.offset())?;
            }
            self.input.check(buffer.as_bytes(), 0)?;
        }
        Ok(Saved { stall_ms, rate })
    }

    /// The milliseconds that plain copies take to bring the buffer to pinned memory.
    fn link_to_host_ms(&self) -> Result<f64> {
        let stream = &self.link.stream;
        let mut pinned = self.gpu.alloc_pinned::<u8>(self.link.pinned.len())?;
        let mut copy = || {
            for range in blocks(self.size, pinned.len()) {
                let to = pinned.slice_mut(..range.len())?;
                self.buffer.slice(range)?.copy_to_async(to, stream)?;
            }
            stream.synchronize()
        };
        copy()?;
        Ok(time(copy)? * 1e3)
    }

    pub(super) fn saves(&self) -> Result<Vec<Row>> {
        let on_device =
            SnapshotPool::new(&self.gpu, self.size, 0).context("try a smaller --size")?;
        let pinned = SnapshotPool::new(&self.gpu, 0, self.size).context("try a smaller --size")?;
        let save =
            |pool, is_checked| self.to_new_file(|path| self.save_from(pool, path, is_checked));
        let first = save(&pinned, false)?;
        let mut is_first_round = true;
        let [few, device_stall, device_rate, many, pinned_stall, pinned_rate, link] =
            medians(self.rounds, || {
                let is_checked = std::mem::take(&mut is_first_round);
                let few = self.disk_write(SHALLOW)?;
                let device = save(&on_device, is_checked)?;
                let many = self.disk_write(DEEP)?;
                let later = save(&pinned, is_checked)?;
                let link = self.link_to_host_ms()?;
                Ok([few, device.stall_ms, device.rate, many, later.stall_ms, later.rate, link])
            })?;
        drop((on_device, pinned));
        self.gpu.release_dropped_memory()?;
        let disk = few.max(many);
        let stall = |id, workload, ms| Row::new(id, workload, ms, "ms");
        let durable = |id, rate| {
            Row::rate(id, "That save, until durable", rate).against("disk", disk, AtLeast(0.95))
        };
        Ok(vec![
            stall("save_stall_device", "Stall for a save, in device memory", device_stall).against(
                "allowed",
                DEVICE_STALL,
                AtMost(1.0),
            ),
            durable("save_durable_device", device_rate),
            stall("save_stall_pinned", "Stall for a save, in pinned memory", pinned_stall).against(
                "link",
                link,
                AtMost(1.15),
            ),
            durable("save_durable_pinned", pinned_rate),
            stall("save_stall_first", "Stall for a pinned pool's first save", first.stall_ms)
                .against("link", link, None),
        ])
    }
}
