//! Workloads that move one range.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use hipfile::safetensors::{Checkpoint, Model};
use hipfile::{CachePolicy, Priority, RegisteredFile};

use super::limits::{self, DEEP, SHALLOW};
use super::model::{self, Tensors};
use super::peers::Race;
use super::subprocess::Job;
use super::{Bench, await_release};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Row, Target, cpu_seconds, gigabytes, median, medians, shuffled, time};

/// The share of the disk's rate that a transfer around the page cache should reach.
const AROUND_CACHE: Target = AtLeast(0.97);

/// The same for a read, and for a save, that is left cached.
const CACHING_READ: Target = AtLeast(0.92);
const CACHING_SAVE: Target = AtLeast(0.95);

/// Sets a row that waits for the disk against the better of the disk's limit and the fastest peer.
fn beside_disk(row: Row, disk: f64, race: &Race, target: Target) -> Row {
    row.against("disk", disk, target).against_peers(&race.standings(), target)
}

impl Bench<'_> {
    /// The rate of `read`, which fills the buffer from the start of the file.
    fn read_rate(&self, read: impl FnOnce() -> hipfile::Result<()>) -> Result<f64> {
        self.buffer.fill(0)?;
        let seconds = time(read)?;
        await_release(&self.gpu)?;
        Ok(gigabytes(self.size) / seconds)
    }

    /// Medians of a cached read's rate and the link's, after one run that is not counted.
    fn beside_link(
        &self,
        race: &mut Race,
        read: impl Fn() -> hipfile::Result<()>,
    ) -> Result<[f64; 2]> {
        self.read_rate(&read)?;
        let rates =
            self.cached_medians(race, || Ok([self.read_rate(&read)?, self.link.rate()?]))?;
        self.input.check(self.buffer.as_bytes(), 0).map(|()| rates)
    }

    pub(super) fn cached(&self) -> Result<Vec<Row>> {
        let Self { file, buffer, size, .. } = self;
        let stream = self.gpu.stream()?;
        let mut race = self.peers.race("cached");
        let [blocking, link] = self.beside_link(&mut race, || file.read_exact_at(buffer, 0))?;
        let [first] =
            medians(self.rounds, || Ok([gigabytes(*size) / self.first(&Job::FirstRead)?]))?;
        let mut ordered_race = self.peers.race("ordered");
        let [ordered, ordered_link] = self.beside_link(&mut ordered_race, || {
            file.read_exact_at_async(buffer, 0, &stream).and_then(|_| stream.synchronize())
        })?;

        let part = buffer.slice(..(*size).min(1 << 30))?;
        let [enqueue, read] = medians(self.cached_rounds(), || {
            let read = time(|| file.read_exact_at_async(part, 0, &stream)?.wait())?;
            file.read_exact_at_async(part, 0, &stream)?;
            let enqueue = time(|| file.read_exact_at_async(part, 0, &stream))?;
            Ok(stream.synchronize().map(|()| [enqueue * 1e3, read * 1e3])?)
        })?;
        await_release(&self.gpu)?;
        let [small, floor] = self.small_read()?;
        let queueing = format!("Queueing a {} MiB read on a busy stream", part.len() >> 20);
        let small = Row::new("small", "One cached 4 KiB read", small, "us");
        Ok(vec![
            Row::rate("cached", "Cached file to GPU, blocking", blocking)
                .against("link", link, AtLeast(0.95))
                .against_peers(&race.standings(), AtLeast(1.0)),
            Row::rate("first", "The same, as a process's first call", first)
                .against("link", link, AtLeast(0.75))
                .against_peers(&race.firsts(), AtLeast(1.0)),
            Row::rate("ordered", "The same, stream-ordered", ordered)
                .against("link", ordered_link, AtLeast(0.93))
                .against_peers(&ordered_race.standings(), AtLeast(1.0)),
            Row::new("enqueue", &queueing, enqueue, "ms").against("the read", read, AtMost(0.05)),
            small.against("pread + pinned copy + sync", floor, AtMost(1.3)),
        ])
    }

    fn small_read(&self) -> Result<[f64; 2]> {
        let (page, plain) = (self.buffer.slice(..4096)?, File::open(&self.input.path)?);
        let mut pinned = self.gpu.alloc_pinned::<u8>(4096)?;
        let pinned = pinned.as_mut_slice()?;
        let (pages, mut last) = (shuffled(self.size / 4096, 1), 0);
        let mut offsets = pages.iter().cycle().map(|page| *page as u64 * 4096);
        let micros = medians(1000 * self.rounds, || {
            let floor = time(|| {
                plain.read_exact_at(pinned, offsets.next().unwrap_or(0))?;
                self.link.copy(pinned, 1)
            })?;
            last = offsets.next().unwrap_or(0);
            Ok([time(|| self.file.read_exact_at(page, last))? * 1e6, floor * 1e6])
        })?;
        self.input.check(page, last as usize).map(|()| micros)
    }

    pub(super) fn cold_reads(&self) -> Result<Vec<Row>> {
        let Self { input, buffer, .. } = self;
        let mut race = self.peers.race("cold");
        let [few, file, many, model] = medians(self.rounds, || {
            race.round();
            input.evict()?;
            let few = self.disk_read(SHALLOW)?;
            let file = self.read_rate(|| self.file.read_exact_at(buffer, 0))?;
            input.check(buffer.as_bytes(), 0)?;
            input.evict()?;
            let many = self.disk_read(DEEP)?;
            let model = gigabytes(input.len) / model::load(&self.gpu, input, model::check)?;
            Ok([few, file, many, model])
        })?;
        let disk = few.max(many);
        Ok(vec![
            beside_disk(Row::rate("cold", "Cold file to GPU", file), disk, &race, CACHING_READ),
            beside_disk(Row::rate("model_cold", "Cold model", model), disk, &race, CACHING_READ),
        ])
    }

    /// The rate at which the buffer is written and synced.
    fn write_rate(&self, path: &Path, is_checked: bool) -> Result<f64> {
        let output = RegisteredFile::create(path)?;
        let seconds = time(|| output.write_at(&self.buffer, 0).and_then(|_| output.sync_data()))?;
        is_checked.then(|| self.input.check_copy(path, self.size)).transpose()?;
        Ok(gigabytes(self.size) / seconds)
    }

    /// The rate at which `tensors` are saved durably.
    fn save_rate(&self, tensors: &Tensors, path: &Path, is_checked: bool) -> Result<f64> {
        let seconds = time(|| {
            let mut checkpoint = Checkpoint::new(&self.gpu);
            for (name, tensor) in tensors {
                checkpoint.add(name, tensor.dtype(), tensor.shape(), tensor.data())?;
            }
            checkpoint.save(path)
        })?;
        if is_checked {
            model::check(&self.input, &Model::open(path)?.load(&self.gpu)?)?;
        }
        await_release(&self.gpu)?;
        self.gpu.release_dropped_memory()?;
        Ok(gigabytes(self.input.len) / seconds)
    }

    pub(super) fn writes(&self) -> Result<Vec<Row>> {
        let Self { buffer, size, input, .. } = self;
        self.file.read_exact_at(buffer, 0)?;
        let tensors = Model::open(&input.path)?.load(&self.gpu)?;
        await_release(&self.gpu)?;
        let mut is_first_round = true;
        let mut race = self.peers.race("write");
        let [few, file, many, saved] = medians(self.rounds, || {
            race.round();
            let is_checked = std::mem::take(&mut is_first_round);
            Ok([
                self.disk_write(SHALLOW)?,
                self.to_new_file(|path| self.write_rate(path, is_checked))?,
                self.disk_write(DEEP)?,
                self.to_new_file(|path| self.save_rate(&tensors, path, is_checked))?,
            ])
        })?;

        let part = buffer.slice(..(*size).min(1 << 30))?;
        let [cached, pwrite] = medians(self.cached_rounds(), || {
            let ours = self.to_new_file(|path| {
                let output = RegisteredFile::create(path)?.with_cache_policy(CachePolicy::Use);
                let seconds = time(|| output.write_at(part, 0))?;
                input.check_copy(path, part.len()).map(|()| seconds)
            })?;
            let plain = self.to_new_file(|path| {
                limits::cache_write(path, part.len(), self.link.pinned.as_slice()?)
            })?;
            Ok([ours, plain].map(|seconds| gigabytes(part.len()) / seconds))
        })?;
        let [loaded, alone] = self.urgent_read()?;
        let write = Row::rate("write", "GPU to file, synced", file);
        let checkpoint = Row::rate("checkpoint", "Checkpoint, synced", saved);
        let into_cache = format!("{} MiB into the page cache", part.len() >> 20);
        Ok(vec![
            beside_disk(write, few.max(many), &race, AROUND_CACHE),
            beside_disk(checkpoint, few.max(many), &race, CACHING_SAVE),
            Row::rate("stall", &into_cache, cached).against("pwrite", pwrite, AtLeast(2.0)),
            Row::new("urgent", "Urgent cached 1 MiB read during a large write", loaded, "us")
                .against("alone", alone, AtMost(3.0)),
        ])
    }

    fn urgent_read(&self) -> Result<[f64; 2]> {
        let (urgent, target) =
            (self.file.with_priority(Priority::High), self.gpu.alloc::<u8>(1 << 20)?);
        let read = || {
            std::thread::sleep(Duration::from_millis(2));
            anyhow::Ok(time(|| urgent.read_exact_at_background(&target, 0)?.wait())? * 1e6)
        };
        let [alone] = medians(100, || Ok([read()?]))?;
        let loaded = self.to_new_file(|path| {
            let write = RegisteredFile::create(path)?.write_at_background(&self.buffer, 0)?;
            let mut times = vec![read()?];
            while write.try_wait().transpose()?.is_none() {
                times.push(read()?);
            }
            Ok(median(times))
        })?;
        self.input.check(target.as_bytes(), 0).map(|()| [loaded, alone])
    }

    /// What the engine holds and burns once the work is over.
    pub(super) fn resources(&self) -> [Row; 2] {
        const REST: Duration = Duration::from_millis(500);
        // This fails only in a forked or exiting process, which the benchmark is not.
        let _ = self.gpu.release_dropped_memory();
        // The reaper's thread ends a little after its last release, which is not idle time.
        std::thread::sleep(REST / 2);
        let before = cpu_seconds();
        std::thread::sleep(REST);
        let share = (cpu_seconds() - before) / REST.as_secs_f64();
        let mib = self.gpu.pinned_bytes() as f64 / f64::from(1 << 20);
        let pinned = Row::new("pinned", "Pinned memory held", mib, "MiB");
        [
            pinned.against("limit", 256.0, AtMost(1.0)),
            Row::new("idle", "CPU use when idle, the driver's included", share * 100.0, "%"),
        ]
    }
}
