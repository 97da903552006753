//! Workloads that move one range.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::Result;
use hipfile::{CachePolicy, Device, Priority, RegisteredFile};

use super::data::{Data, shuffled};
use super::limits::{self, DISK_SETTINGS};
use super::peers::Race;
use super::report::Row;
use super::report::Target::{self, AtLeast, AtMost};
use super::runs::{await_release, cpu_time};
use super::{Bench, CACHED_FACTOR, First, gigabytes, median, medians, model, time};

/// A process's first transfer, with all that the engine must start for it.
pub(super) fn first_read(gpu: &Device, data: &Data, size: usize) -> Result<f64> {
    let buffer = gpu.alloc::<u8>(size)?;
    let seconds = time(|| RegisteredFile::open(data.path())?.read_exact_at(&buffer, 0))?;
    data.check(buffer.as_bytes(), 0).map(|()| seconds)
}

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
        let rates = medians(self.cached_rounds(), || {
            race.round();
            Ok([self.read_rate(&read)?, self.link.rate()?])
        })?;
        self.data.check(self.buffer.as_bytes(), 0).map(|()| rates)
    }

    pub(super) fn cached(&self) -> Result<Vec<Row>> {
        let Self { file, buffer, size, .. } = self;
        let stream = self.gpu.stream()?;
        let mut race = self.peers.race("cached").every(CACHED_FACTOR);
        let [blocking, link] = self.beside_link(&mut race, || file.read_exact_at(buffer, 0))?;
        let [first] = medians(self.rounds, || Ok([gigabytes(*size) / self.first(First::Read)?]))?;
        let mut ordered_race = self.peers.race("ordered").every(CACHED_FACTOR);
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
        Ok(vec![
            Row::new("cached", "Cached file to GPU, blocking", blocking, "GB/s")
                .against("link", link, AtLeast(0.95))
                .against_peers(&race.standings(), AtLeast(1.0)),
            Row::new("first", "The same, as a process's first call", first, "GB/s")
                .against("link", link, AtLeast(0.75))
                .against_peers(&race.firsts(), AtLeast(1.0)),
            Row::new("ordered", "The same, stream-ordered", ordered, "GB/s")
                .against("link", ordered_link, AtLeast(0.93))
                .against_peers(&ordered_race.standings(), AtLeast(1.0)),
            Row::new(
                "enqueue",
                format!("Queueing a {} MiB read on a busy stream", part.len() >> 20),
                enqueue,
                "ms",
            )
            .against("the read", read, AtMost(0.05)),
            Row::new("small", "One cached 4 KiB read", small, "us").against(
                "pread + pinned copy + sync",
                floor,
                AtMost(1.3),
            ),
        ])
    }

    fn small_read(&self) -> Result<[f64; 2]> {
        let (page, plain) = (self.buffer.slice(..4096)?, File::open(self.data.path())?);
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
        self.data.check(page, last as usize).map(|()| micros)
    }

    pub(super) fn cold_reads(&self) -> Result<Vec<Row>> {
        let disk = |setting| {
            anyhow::Ok(
                gigabytes(self.size) / limits::disk_read(self.data.path(), self.size, setting)?,
            )
        };
        let mut race = self.peers.race("cold");
        let [few, file, many, model] = medians(self.rounds, || {
            race.round();
            self.data.evict()?;
            let (few, file) = (
                disk(DISK_SETTINGS[0])?,
                self.read_rate(|| self.file.read_exact_at(&self.buffer, 0))?,
            );
            self.data.check(self.buffer.as_bytes(), 0)?;
            self.data.evict()?;
            Ok([
                few,
                file,
                disk(DISK_SETTINGS[1])?,
                gigabytes(self.data.len) / model::load_and_check(&self.gpu, &self.data, true)?,
            ])
        })?;
        Ok(vec![
            beside_disk(
                Row::new("cold", "Cold file to GPU", file, "GB/s"),
                few.max(many),
                &race,
                CACHING_READ,
            ),
            beside_disk(
                Row::new("model_cold", "Cold model", model, "GB/s"),
                few.max(many),
                &race,
                CACHING_READ,
            ),
        ])
    }

    /// Runs `write` on a new file's path, and removes the file.
    pub(super) fn to_new_file<T>(
        &self,
        write: impl FnOnce(&std::path::Path) -> Result<T>,
    ) -> Result<T> {
        let path = self.folder.join("output");
        let result = write(&path);
        if path.exists() {
            fs::remove_file(path)?;
        }
        // Freeing the blocks is work for the disk, which must not fall in the next run.
        File::open(self.folder)?.sync_all()?;
        result
    }

    pub(super) fn writes(&self) -> Result<Vec<Row>> {
        let Self { buffer, size, data, .. } = self;
        self.file.read_exact_at(buffer, 0)?;
        let tensors = hipfile::safetensors::Model::open(data.path())?.load(&self.gpu)?;
        let disk = |setting| {
            self.to_new_file(
                |path| Ok(gigabytes(*size) / limits::disk_write(path, *size, setting)?),
            )
        };
        let mut checks = [true].into_iter().chain(std::iter::repeat(false));
        await_release(&self.gpu)?;
        let mut race = self.peers.race("write");
        let [few, file, many, saved] = medians(self.rounds, || {
            race.round();
            let check = checks.next() == Some(true);
            let file = |path: &std::path::Path| {
                let output = RegisteredFile::create(path)?;
                let seconds = time(|| output.write_at(buffer, 0).and_then(|_| output.sync_data()))?;
                check.then(|| data.check_copy(path, *size)).transpose()?;
                Ok(gigabytes(*size) / seconds)
            };
            let saved = |path: &std::path::Path| {
                Ok(gigabytes(data.len) / model::save(self, &tensors, path, check)?)
            };
            Ok([
                disk(DISK_SETTINGS[0])?,
                self.to_new_file(file)?,
                disk(DISK_SETTINGS[1])?,
                self.to_new_file(saved)?,
            ])
        })?;

        let part = buffer.slice(..(*size).min(1 << 30))?;
        let [cached, pwrite] = medians(self.cached_rounds(), || {
            let ours = self.to_new_file(|path| {
                let output = RegisteredFile::create(path)?.with_cache_policy(CachePolicy::Use);
                let seconds = time(|| output.write_at(part, 0))?;
                data.check_copy(path, part.len()).map(|()| seconds)
            })?;
            let plain = self.to_new_file(|path| {
                limits::cache_write(path, part.len(), self.link.pinned.as_slice()?)
            })?;
            Ok([ours, plain].map(|seconds| gigabytes(part.len()) / seconds))
        })?;
        let [loaded, alone] = self.urgent_read()?;
        Ok(vec![
            beside_disk(
                Row::new("write", "GPU to file, synced", file, "GB/s"),
                few.max(many),
                &race,
                AROUND_CACHE,
            ),
            beside_disk(
                Row::new("checkpoint", "Checkpoint, synced", saved, "GB/s"),
                few.max(many),
                &race,
                CACHING_SAVE,
            ),
            Row::new(
                "stall",
                format!("{} MiB into the page cache", part.len() >> 20),
                cached,
                "GB/s",
            )
            .against("pwrite", pwrite, AtLeast(2.0)),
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
        self.data.check(target.as_bytes(), 0).map(|()| [loaded, alone])
    }

    /// What the engine holds and burns once the work is over.
    pub(super) fn resources(&self) -> [Row; 2] {
        const REST: Duration = Duration::from_millis(500);
        // This fails only in a forked or exiting process, which the benchmark is not.
        let _ = self.gpu.release_dropped_memory();
        // The reaper's thread ends a little after its last release, which is not idle time.
        std::thread::sleep(REST / 2);
        let before = cpu_time();
        std::thread::sleep(REST);
        let share = (cpu_time() - before).div_duration_f64(REST);
        [
            Row::new(
                "pinned",
                "Pinned memory held",
                self.gpu.pinned_bytes() as f64 / f64::from(1 << 20),
                "MiB",
            )
            .against("limit", 256.0, AtMost(1.0)),
            Row::new("idle", "CPU use when idle, the driver's included", share * 100.0, "%"),
        ]
    }
}
