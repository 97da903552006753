//! The child process of the `cpus` group. It keeps to some CPUs, and times a transfer each turn.
#![allow(unsafe_code)]

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use hipfile::safetensors::Model;
use hipfile::{Backend, Device, DeviceBuffer, Direction, Lending, RegisteredFile, Stream};
use serde::{Deserialize, Serialize};

use super::await_release;
use super::model::{self, Tensors};
use super::probe::Probe;
use crate::harness::{Input, Run, cpu_count, cpu_seconds, time};

/// Enough to start a device's threads and pin its slots, which no turn should pay for.
const WARM_UP: usize = 256 << 20;

/// For some milliseconds after gigabytes have been freed, copies are slower.
const AFTER_FREEING: Duration = Duration::from_millis(20);

/// What to time. All read the cached input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Turn {
    /// A blocking read with default settings, until the data is there.
    File,
    /// A model's load with default settings, until the data is there.
    Model,
    /// Reads back to back, until nothing is lent.
    Files,
    /// Loads back to back, until nothing is lent.
    Models,
    /// A blocking read with lending forced on.
    Lent,
    /// A blocking read with lending off.
    Staged,
    /// A read on a stream with lending off.
    StagedOnStream,
    /// The plain `pread` probe.
    Probe,
}

/// How many transfers of `size` go back to back. That is 16 GiB, unless `size` is under 2 GiB.
pub(super) fn repeats(size: usize) -> usize {
    (16usize << 30).div_ceil(size).clamp(2, 8)
}

/// Times `work`, which moves `bytes`. Its CPU time counts until nothing is lent.
fn time_run(gpu: &Device, bytes: usize, work: impl FnOnce() -> Result<()>) -> Result<Run> {
    let lent = || gpu.stats().totals(Backend::Lent, Direction::Read).bytes;
    let lent_before = lent();
    let cpu_before = cpu_seconds();
    let seconds = time(work)?;
    await_release(gpu)?;
    let cpu_seconds = cpu_seconds() - cpu_before;
    Ok(Run { bytes, seconds, cpu_seconds, lent_bytes: lent() - lent_before, disk_bytes: 0 })
}

pub(super) struct Confined<'a> {
    input: &'a Input,
    size: usize,
    file: RegisteredFile,
    default: Device,
    lending: Device,
    staging: Device,
    /// On the device that stages.
    stream: Stream,
}

impl<'a> Confined<'a> {
    pub(super) fn new(default: Device, input: &'a Input, size: usize) -> Result<Self> {
        let settings = || Device::builder().index(default.index()).allow_host(true);
        let lending = settings().lending(Lending::Always).open()?;
        let staging = settings().lending(Lending::Off).open()?;
        let stream = staging.stream()?;

        let file = RegisteredFile::open(&input.path)?;
        for gpu in [&default, &lending, &staging] {
            file.read_exact_at(&gpu.alloc::<u8>(size.min(WARM_UP))?, 0)?;
            await_release(gpu)?;
            gpu.release_dropped_memory()?;
        }
        file.read_exact_at_async(&staging.alloc::<u8>(size.min(WARM_UP))?, 0, &stream)?;
        stream.synchronize()?;
        staging.release_dropped_memory()?;
        Ok(Self { input, size, file, default, lending, staging, stream })
    }

    /// Times `work`, which fills a new buffer `times` times, and checks the buffer.
    fn time_reads(
        &self,
        gpu: &Device,
        times: usize,
        work: impl FnOnce(&DeviceBuffer<u8>) -> Result<()>,
    ) -> Result<Run> {
        let buffer = gpu.alloc(self.size)?;
        let run = time_run(gpu, times * self.size, || work(&buffer))?;
        self.input.check_samples(buffer.as_bytes(), 0)?;
        // A load may get this memory next, and must not find the file's bytes in it.
        buffer.fill(0)?;
        drop(buffer);
        gpu.release_dropped_memory()?;
        Ok(run)
    }

    /// Times `work`, which loads the model `times` times, and checks the loads that it kept.
    fn time_loads(
        &self,
        times: usize,
        work: impl FnOnce(&mut Vec<Tensors>) -> Result<()>,
    ) -> Result<Run> {
        let mut loads = Vec::new();
        let run = time_run(&self.default, times * self.input.len, || work(&mut loads))?;
        for tensors in loads {
            model::check_samples(self.input, &tensors)?;
            model::discard(&self.default, tensors)?;
        }
        Ok(run)
    }

    pub(super) fn take(&self, turn: Turn) -> Result<Run> {
        let Self { input, file, default, lending, staging, stream, .. } = self;
        let read = |buffer: &DeviceBuffer<u8>| anyhow::Ok(file.read_exact_at(buffer, 0)?);
        let load = || anyhow::Ok(Model::open(&input.path)?.load(default)?);
        let repeats = repeats(self.size);
        let run = match turn {
            Turn::File => self.time_reads(default, 1, read),
            Turn::Model => self.time_loads(1, |loads| load().map(|tensors| loads.push(tensors))),
            Turn::Files => self.time_reads(default, repeats, |buffer| {
                (0..repeats).try_for_each(|_| read(buffer))?;
                await_release(default)
            }),
            Turn::Models => {
                // As with the shards of a large model, all are kept, where there is room to spare.
                let keeps_all = default.free_bytes()? / 2 > repeats * input.len;
                self.time_loads(repeats, |loads| {
                    for _ in 0..repeats {
                        if !keeps_all {
                            loads.clear();
                        }
                        loads.push(load()?);
                    }
                    await_release(default)
                })
            }
            Turn::Lent => self.time_reads(lending, 1, read),
            Turn::Staged => self.time_reads(staging, 1, read),
            Turn::StagedOnStream => self.time_reads(staging, 1, |buffer| {
                file.read_exact_at_async(buffer, 0, stream)?;
                Ok(stream.synchronize()?)
            }),
            Turn::Probe => {
                let plain = File::open(&input.path)?;
                let mut probe = Probe::new(staging, cpu_count())?;
                // SAFETY: the buffer is new, and its fill has ended.
                let run = self.time_reads(staging, 1, |to| unsafe { probe.read(&plain, to) })?;
                drop(probe);
                staging.release_dropped_memory()?;
                Ok(run)
            }
        };
        std::thread::sleep(AFTER_FREEING);
        run
    }
}
