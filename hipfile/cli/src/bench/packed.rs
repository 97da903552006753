//! Packed checkpoints and deltas, of weights that are spread as real ones are. Rates are of plain bytes.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use hipfile::safetensors::{Checkpoint, Delta, Dtype, SnapshotPool, Target, Tracker, Weights};
use hipfile::{Device, DeviceBuffer};

use super::checks::{Checker, Work};
use super::cpus::{FEW, on_cpus};
use super::{Bench, await_release};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Child, Input, Row, Values, allowed_cpus, gigabytes, medians, time, timed};

/// How many times a plain load's rate a packed one should reach, where the link is not the limit.
const LOAD_GAIN: f64 = 1.35;

/// A model in device memory.
struct Live {
    gpu: Device,
    input: Input,
    buffers: Vec<DeviceBuffer<u8>>,
}

impl Live {
    fn new(gpu: &Device, input: Input) -> Result<Self> {
        let mut buffers = Vec::new();
        for tensor in &input.tensors {
            let buffer = gpu.alloc(tensor.bytes())?;
            input.upload(buffer.as_bytes(), tensor.offset)?;
            buffers.push(buffer);
        }
        Ok(Self { gpu: gpu.clone(), input, buffers })
    }

    fn checkpoint(&self) -> Result<Checkpoint<'_>> {
        let mut checkpoint = Checkpoint::new(&self.gpu);
        for (tensor, buffer) in self.input.tensors.iter().zip(&self.buffers) {
            checkpoint.add(&tensor.name, Dtype::BF16, &tensor.shape, buffer)?;
        }
        Ok(checkpoint)
    }

    fn weights(&self) -> Result<Weights<'_>> {
        let mut weights = Weights::new(&self.gpu);
        for (tensor, buffer) in self.input.tensors.iter().zip(&self.buffers) {
            weights.add(&tensor.name, Dtype::BF16, &tensor.shape, buffer)?;
        }
        Ok(weights)
    }

    fn check_is(&self, input: &Input) -> Result<()> {
        let mut pairs = input.tensors.iter().zip(&self.buffers);
        pairs.try_for_each(|(tensor, buffer)| input.check_samples(buffer.as_bytes(), tensor.offset))
    }
}

fn milliseconds(id: &str, workload: &str, seconds: f64, allowed: Option<f64>) -> Row {
    let row = Row::new(id, workload, seconds * 1e3, "ms");
    allowed.into_iter().fold(row, |row, allowed| row.against("allowed", allowed, AtMost(1.0)))
}

impl Bench<'_> {
    pub(super) fn packed(
        &self,
        cpu_counts: &[usize],
        mut publish: impl FnMut(Vec<Row>) -> Result<()>,
    ) -> Result<()> {
        let live = Live::new(&self.gpu, self.input.with(Values::Weights))?;
        self.to_new_file(|path| {
            live.checkpoint()?.save_to(&Target::file(path).packed(true))?;
            let mut file = live.input.clone();
            (file.path, file.len) = (path.into(), path.metadata()?.len() as usize);
            file.warm()?;
            let ratio = self.input.len as f64 / file.len as f64;
            let size = Row::new("packed_size", "Packed, it is smaller by", ratio, "x");
            publish(vec![size.against("wanted", 1.47, AtLeast(1.0)), self.unpacking(&file)?])?;
            for count in cpu_counts {
                publish(vec![self.cached_packed_load(&file, *count)?])?;
            }
            publish(vec![self.cold_packed_load(&file)?])
        })?;
        publish(self.packed_saves(&live)?)
    }

    fn packed_checker(&self, file: &Input, count: usize) -> Result<Child> {
        let cpus = allowed_cpus()?[..count].into();
        self.checker(Checker { path: file.path.clone(), cpus, values: file.values })
    }

    fn unpacking(&self, file: &Input) -> Result<Row> {
        let rate = self.rate_of(&mut self.packed_checker(file, 1)?, Work::Verify)?;
        let row = Row::rate("packed_cpu", &on_cpus(1, "Unpacking and checking, with no GPU"), rate);
        Ok(row.against("wanted", 1.0, AtLeast(1.0)))
    }

    /// The rates of a packed and checked plan, and of a plain one. `prepare` is given each file first.
    fn both_plans(
        &self,
        file: &Input,
        (count, rounds): (usize, usize),
        prepare: impl Fn(&Input) -> Result<()>,
    ) -> Result<[f64; 2]> {
        let mut ways = Vec::new();
        for (file, is_checked) in [(file, true), (&self.input, false)] {
            let (mut child, work) = (self.packed_checker(file, count)?, Work::Plan { is_checked });
            self.rate_of(&mut child, work)?;
            ways.push((file, child, work));
        }
        let mut rate = |index: usize| {
            let (file, child, work) = &mut ways[index];
            prepare(file).and_then(|()| self.rate_of(child, *work))
        };
        medians(rounds, || Ok([rate(0)?, rate(1)?]))
    }

    fn cached_packed_load(&self, file: &Input, count: usize) -> Result<Row> {
        let [packed, plain] = self.both_plans(file, (count, self.cached_rounds()), |_| Ok(()))?;
        let workload = on_cpus(count, "Packed load, cached, into existing buffers");
        let row = Row::rate("packed_cached", &workload, packed).of_cpus(count);
        let row = row.against("link", self.link.rate()?, (count >= 16).then_some(AtLeast(1.25)));
        Ok(row.against("plain", plain, (count == FEW).then_some(AtLeast(LOAD_GAIN))))
    }

    fn cold_packed_load(&self, file: &Input) -> Result<Row> {
        let [packed, plain] =
            self.both_plans(file, (allowed_cpus()?.len(), self.rounds), Input::evict)?;
        Ok(Row::rate("packed_cold", "Packed load, cold", packed).against(
            "plain",
            plain,
            AtLeast(LOAD_GAIN),
        ))
    }

    fn packed_saves(&self, live: &Live) -> Result<Vec<Row>> {
        let (pool, stream) = (SnapshotPool::new(&self.gpu, self.input.len, 0)?, &self.link.stream);
        let checkpoint = live.checkpoint()?;
        let save = |is_packed| {
            self.to_new_file(|path| {
                let start = Instant::now();
                let durable =
                    checkpoint.save_async(&Target::file(path).packed(is_packed), &pool, stream)?;
                stream.synchronize()?;
                let stall = start.elapsed().as_secs_f64();
                durable.wait()?;
                Ok([stall, gigabytes(self.input.len) / start.elapsed().as_secs_f64()])
            })
        };
        let [stall, packed, plain] = medians(self.rounds, || {
            let ([stall, packed], [_, plain]) = (save(true)?, save(false)?);
            Ok([stall, packed, plain])
        })?;
        let durable = Row::rate("packed_durable", "That save, until durable", packed);
        Ok(vec![
            milliseconds(
                "packed_stall",
                "Stall for a packed save, in device memory",
                stall,
                Some(15.0),
            ),
            durable.against("plain", plain, AtLeast(1.3)),
        ])
    }

    pub(super) fn deltas(&self) -> Result<Vec<Row>> {
        let [before, after] = [Values::Weights, Values::Stepped].map(|it| self.input.with(it));
        let (served, trained) =
            (Live::new(&self.gpu, before.clone())?, Live::new(&self.gpu, after.clone())?);
        let (old, new) = (served.checkpoint()?, trained.checkpoint()?);
        let (back, mut weights) = (Delta::between(&new, &old)?, served.weights()?);
        let mut round = |path: &Path| {
            let making = time(|| Delta::between(&old, &new))?;
            let (delta, opening) = timed(|| Delta::open(path, &self.gpu))?;
            let applying = time(|| delta.apply(&mut weights))?;
            served.check_is(&after)?;
            back.apply(&mut weights)?;
            await_release(&self.gpu)?;
            Ok([making, opening + applying, applying])
        };
        let [making, both, applying] = self.to_new_file(|path| {
            Delta::between(&old, &new)?.save(path)?;
            // The first loads the kernels, and caches the file.
            round(path)?;
            medians(self.cached_rounds(), || round(path))
        })?;
        served.check_is(&before)?;

        let track = |mut tracker: Tracker| {
            tracker.update(&old)?;
            let (delta, seconds) = timed(|| tracker.update(&new))?;
            ensure!(delta.is_some_and(|delta| delta.result() == back.base()), "WRONG DELTA");
            Ok(seconds)
        };
        let (on_device, pinned) =
            (track(Tracker::new(&self.gpu))?, track(Tracker::pinned(&self.gpu))?);
        let ratio = self.input.len as f64 / back.bytes() as f64;
        Ok(vec![
            Row::new("delta_size", "With 1 % changed, a delta is smaller by", ratio, "x"),
            milliseconds("delta_making", "Making it", making, Some(40.0)),
            milliseconds(
                "delta_tracked",
                "The same, and updating a tracker's copy",
                on_device,
                None,
            ),
            milliseconds("delta_pinned", "The same, with that copy in pinned memory", pinned, None),
            milliseconds(
                "delta_applying",
                "Reading it cached, applying and checking it",
                both,
                Some(30.0),
            ),
            milliseconds("delta_pause", "Of that, the pause", applying, None),
        ])
    }
}
