//! 64 threads and 32 streams of seeded, mixed work against a model, with everything that deadlocks
//! drivers going on beside it. `cargo xtask soak` runs it for longer.

use std::fs;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use hipfile::{CachePolicy, Completion, Priority, ReadBatch, Stream};

use crate::batches::run;
use crate::support::*;

const THREADS: usize = 64;
const STREAMS: usize = 32;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

pub(crate) fn duration() -> Duration {
    Duration::from_secs(setting("HIPFILE_SOAK_SECONDS", 1))
}

struct Soak<'a> {
    fx: &'a Fixture,
    streams: Vec<Stream>,
    stop: AtomicBool,
    operations: AtomicUsize,
}

/// Stands for a fixture in the macro that runs batches.
struct On<'a> {
    stream: &'a Stream,
}

fn range(random: &mut Random, room: usize) -> Range<usize> {
    let longest = [5000, 5000, 300 * KIB, room][random.below(4)];
    let len = 1 + random.below(longest);
    let start = random.below(room - len + 1) & [!0, !4095][random.below(2)];
    start..start + len
}

impl Soak<'_> {
    /// Runs `round` until told to stop, and at least once.
    fn repeat(&self, mut round: impl FnMut() -> Outcome) -> Outcome {
        loop {
            round()?;
            if self.stop.load(Relaxed) {
                return Ok(());
            }
        }
    }

    /// One user, with a file and a buffer of its own, on streams that it shares.
    fn user(&self, number: usize) -> Outcome {
        let mut random = Random(setting("HIPFILE_TEST_SEED", 1) << 32 | number as u64);
        let room = if number.is_multiple_of(16) { 10 * MIB } else { MIB };
        let (mut memory, mut disk) = (pattern(number, room), pattern(number + THREADS, room));
        let ((file, path), mut buffer) =
            (self.fx.file_with(&disk)?, self.fx.gpu.alloc_from(&memory)?);
        self.repeat(|| {
            let (stream, mut pending) =
                (&self.streams[random.below(STREAMS)], Vec::<Completion>::new());
            for _ in 0..8 {
                let file = file.with_cache_policy(
                    [CachePolicy::Auto, CachePolicy::Use, CachePolicy::Use, CachePolicy::Bypass]
                        [random.below(4)],
                );
                let file = file.with_priority(
                    [Priority::High, Priority::Normal, Priority::Normal, Priority::Low]
                        [random.below(4)],
                );
                let (at, way) = (range(&mut random, room), WAYS[random.below(3)]);
                let offset = random.below(room - at.len() + 1) & [!0, !4095][random.below(2)];
                let (part, in_file, action) =
                    (buffer.slice(at.clone())?, offset..offset + at.len(), random.below(8));
                match (action, way) {
                    (0..3, Way::Blocking) => file.read_exact_at(part, offset as u64)?,
                    (0..3, Way::Background) => {
                        _ = file.read_exact_at_background(part, offset as u64)?.wait()?
                    }
                    (0..3, Way::Ordered) => {
                        pending.push(file.read_exact_at_async(part, offset as u64, stream)?)
                    }
                    (3, _) => {
                        let (mut batch, step) =
                            (ReadBatch::new(&self.fx.gpu), at.len().div_ceil(20));
                        for start in (0..at.len()).step_by(step).rev() {
                            let to = part.slice(start..at.len().min(start + step))?;
                            batch.read_exact_at(&file, to, (offset + start) as u64);
                        }
                        run!((On { stream }), way, batch)?.total()?;
                    }
                    (4..7, Way::Blocking) => _ = file.write_at(part, offset as u64)?,
                    (4..7, Way::Background) => {
                        _ = file.write_at_background(part, offset as u64)?.wait()?
                    }
                    (4..7, Way::Ordered) => {
                        pending.push(file.write_at_async(part, offset as u64, stream)?)
                    }
                    _ => part.upload_async(&pattern(offset, at.len()), stream)?,
                }
                match action {
                    0..4 => memory[at].copy_from_slice(&disk[in_file]),
                    4..7 => disk[in_file].copy_from_slice(&memory[at]),
                    _ => memory[at.clone()].copy_from_slice(&pattern(offset, at.len())),
                }
                self.operations.fetch_add(1, Relaxed);
            }
            // The old buffer is freed with its work still in flight.
            let next = self.fx.gpu.alloc(room)?;
            next.copy_from_async(&std::mem::replace(&mut buffer, self.fx.gpu.alloc(0)?), stream)?;
            buffer = next;
            assert_same(&buffer.to_vec()?, &memory);
            pending.into_iter().try_for_each(|request| request.wait().map(drop))?;
            assert_same(&fs::read(&path)?, &disk);
            Ok(())
        })
    }

    /// Long kernels on the users' streams.
    fn hold_streams(&self) -> Outcome {
        let mut random = Random(7);
        self.repeat(|| {
            Gate::hold(&self.streams[random.below(STREAMS)])?.open_soon();
            std::thread::sleep(Duration::from_millis(100));
            Ok(())
        })
    }

    /// Up to 10,000 operations on one stream before each wait.
    fn flood(&self) -> Outcome {
        let (data, stream) = (pattern(9, 10_000 * 16), self.fx.gpu.stream()?);
        let ((file, _), buffer) = (self.fx.file_with(&data)?, self.fx.buffer(data.len())?);
        self.repeat(|| {
            buffer.fill(0)?;
            let mut end = 0;
            while end < data.len() && !self.stop.load(Relaxed) {
                file.read_exact_at_async(buffer.slice(end..end + 16)?, end as u64, &stream)?;
                end += 16;
            }
            stream.synchronize()?;
            assert_same(&buffer.to_vec()?[..end], &data[..end]);
            self.operations.fetch_add(end / 16, Relaxed);
            Ok(())
        })
    }
}

pub fn mixed_work_matches_a_model(fx: &Fixture) -> Outcome {
    let streams = (1..STREAMS)
        .map(|_| fx.gpu.stream())
        .chain([Ok(fx.gpu.default_stream())])
        .collect::<Result<_, _>>()?;
    let soak = &Soak { fx, streams, stop: false.into(), operations: 0.into() };
    let (start, mut sizes) = (Instant::now(), Vec::new());
    std::thread::scope(|scope| {
        let users = (0..THREADS).map(|number| scope.spawn(move || soak.user(number)));
        let threads: Vec<_> = users
            .chain([scope.spawn(|| soak.hold_streams()), scope.spawn(|| soak.flood())])
            .collect();
        while start.elapsed() < duration() && !threads.iter().any(|thread| thread.is_finished()) {
            std::thread::sleep(Duration::from_millis(250));
            sizes.extend(resident_bytes().map(|bytes| bytes / MIB));
        }
        soak.stop.store(true, Relaxed);
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    fx.gpu.synchronize()?;
    assert!(fx.gpu.pinned_bytes() <= fx.target.config.pinned_limit);

    if duration() >= Duration::from_secs(60) {
        // The first third is the pools filling up.
        let [_, middle, last] = [0, 1, 2].map(|third| {
            let mut part = sizes[third * sizes.len() / 3..(third + 1) * sizes.len() / 3].to_vec();
            part.sort_unstable();
            part[part.len() / 2]
        });
        eprintln!(
            "{} operations on {}; resident {middle} MiB, then {last} MiB",
            soak.operations.load(Relaxed),
            fx.gpu
        );
        ensure!(last <= middle + middle / 10, "memory grew");
    }
    Ok(())
}

pub fn allocating_cannot_outrun_freeing(fx: &Fixture) -> Outcome {
    const EACH: usize = 4096;
    skip_unless(fx.target.name == "host", "free memory must be this device's alone")?;
    let before = fx.gpu.free_bytes()?;
    for round in 0..3000 {
        let start = Instant::now();
        let buffer = fx.gpu.alloc::<u8>(EACH)?;
        // A reaper that is stuck for long is not waited for.
        skip_unless(start.elapsed() < Duration::from_millis(200), "the machine is too busy")?;
        if round % 1000 == 0 {
            // This one takes a while to free, and the rest queue up behind it.
            Gate::hold(&fx.stream)?.open_soon();
            buffer.fill_async(0, &fx.stream)?;
        }
        assert!(before - fx.gpu.free_bytes()? <= 270 * EACH.max(rustix::param::page_size()));
    }
    Ok(())
}
