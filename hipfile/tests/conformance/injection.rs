//! Fails the Nth disk or driver call, for every N. Each run ends in the right bytes or a true
//! error, shows nobody else's data, leaks nothing, and leaves the device working.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hipfile::internals::core::device as runtime;
use hipfile::internals::core::engine::Engine;
use hipfile::internals::core::engine::config::{Config, DirectMode, MIN_PINNED_LIMIT};
use hipfile::{
    CachePolicy, Device, DeviceBuffer, Error, ReadBatch, RegisteredFile, Stream, WriteBatch,
    internals,
};

use crate::support::flaky::{DiskFault, FlakyDisk, FlakyDriver, Fuse};
use crate::support::*;

cases![
    every_disk_call_can_fail,
    every_driver_call_can_fail,
    little_or_no_memory_can_be_pinned,
    a_lost_device_fails_what_is_in_flight
];

/// What earlier transfers leave in the staging memory. No pattern has this byte.
const SECRET: u8 = 0xfd;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    way: Way,
    writing: bool,
    len: usize,
    entries: usize,
}

/// The larger size goes round a small ring, and takes several slots.
fn scenarios() -> impl Iterator<Item = Scenario> {
    let shapes = [
        (Way::Blocking, 9000, 1),
        (Way::Blocking, 300 * KIB, 1),
        (Way::Background, 300 * KIB, 1),
        (Way::Ordered, 2200 * KIB, 1),
    ];
    let batches = [(Way::Blocking, 300 * KIB, 6), (Way::Ordered, 300 * KIB, 6)];
    shapes.into_iter().chain(batches).flat_map(|(way, len, entries)| {
        [false, true].map(|writing| Scenario { way, writing, len, entries })
    })
}

fn small(fx: &Fixture) -> Config {
    let workers = fx.target.config.workers.or(Some(3));
    Config {
        pinned_limit: MIN_PINNED_LIMIT,
        workers,
        direct: DirectMode::Off,
        ..fx.target.config.clone()
    }
}

impl Scenario {
    /// Each entry's place in the buffer and in the file. They go in opposite orders.
    fn places(self) -> impl Iterator<Item = (usize, usize)> {
        let each = self.len / self.entries;
        (0..self.entries).map(move |entry| (entry * each, (self.entries - 1 - entry) * each + 1))
    }

    /// Each entry's result.
    fn run(
        self,
        file: &RegisteredFile,
        buffer: &DeviceBuffer<u8>,
        stream: &Stream,
    ) -> hipfile::Result<Vec<hipfile::Result<usize>>> {
        if (self.way, self.entries) == (Way::Blocking, 1) {
            return Ok(vec![if self.writing {
                file.write_at(buffer, 1)
            } else {
                file.read_at(buffer, 1)
            }]);
        }
        let (mut reads, mut writes) =
            (ReadBatch::new(stream.device()), WriteBatch::new(stream.device()));
        for (at, offset) in self.places() {
            let part = buffer.slice(at..at + self.len / self.entries)?;
            reads.read_at(file, part, offset as u64);
            writes.write_at(file, part, offset as u64);
        }
        let results = match (self.way, self.writing) {
            (Way::Blocking, false) => reads.run(),
            (Way::Blocking, true) => writes.run(),
            (Way::Background, false) => reads.run_background()?.wait(),
            (Way::Background, true) => writes.run_background()?.wait(),
            (Way::Ordered, false) => reads.run_async(stream)?.wait(),
            (Way::Ordered, true) => writes.run_async(stream)?.wait(),
        };
        Ok(results?.iter().collect())
    }

    /// Runs it with the fuse armed, and checks every claim made. Returns whether the fuse blew,
    /// and the errors.
    fn attempt(
        self,
        stream: &Stream,
        file: &RegisteredFile,
        path: &std::path::Path,
        fuse: &Fuse,
        calls_before: usize,
    ) -> Result<(bool, Vec<Error>)> {
        let (old, new) = (vec![UNTOUCHED; self.len + 1], pattern(calls_before, self.len + 1));
        let (on_disk, in_memory) = if self.writing { (&old, &new) } else { (&new, &old) };
        fs::write(path, on_disk)?;
        let buffer = stream.device().alloc_from(&in_memory[..self.len])?;

        fuse.arm(calls_before);
        let results = self.run(file, &buffer, stream);
        let blew = fuse.disarm();
        let reported = stream.synchronize();
        let results = results.unwrap_or_else(|error| vec![Err(error); self.entries]);
        let errors: Vec<_> = results.iter().filter_map(|result| result.clone().err()).collect();
        ensure!(reported.is_ok() || !errors.is_empty(), "only the stream failed: {reported:?}");

        let (memory, disk) = (buffer.to_vec()?, fs::read(path)?);
        ensure!(
            !memory.contains(&SECRET) && !disk.contains(&SECRET),
            "another transfer's bytes showed"
        );
        for ((at, offset), result) in self.places().zip(results) {
            let done = result
                .inspect(|count| assert_eq!(*count, self.len / self.entries))
                .unwrap_or_else(|error| error.bytes_done());
            assert_same(&memory[at..at + done], &disk[offset..offset + done]);
        }
        assert_same(
            if self.writing { &memory } else { &disk },
            &new[..self.len + usize::from(!self.writing)],
        );
        Ok((blew, errors))
    }

    /// Leaves [`SECRET`] in the staging memory that it uses.
    fn leave_secrets(self, fx: &Fixture, stream: &Stream) -> Outcome {
        let (file, path) = fx.file_with(&vec![SECRET; self.len + 1])?;
        Self { writing: false, ..self }
            .run(&file, &stream.device().alloc(self.len)?, stream)?
            .into_iter()
            .try_for_each(|result| result.map(drop))?;
        Ok(fs::remove_file(path)?)
    }
}

/// Runs `sweep`, and checks that it leaves no thread or descriptor behind.
fn without_leaks(fx: &Fixture, sweep: impl FnOnce() -> Outcome) -> Outcome {
    // A driver starts threads of its own at first use, and keeps them.
    let warm = fx.other_device(|config| config.force_callbacks = true)?;
    for stream in (0..8).map(|_| fx.gpu.stream()).chain([warm.stream()]) {
        let stream = stream?;
        stream.device().alloc::<u8>(2 * MIB)?.to_vec_async(&stream)?.wait()?;
    }
    let before = ["task", "fd"].map(count_own);
    sweep()?;
    eventually("no thread or descriptor is left", || {
        ["task", "fd"].map(count_own).iter().zip(before).all(|(now, before)| *now <= before)
    })
}

fn every_disk_call_can_fail(fx: &Fixture) -> Outcome {
    if delegated(fx)? {
        return Ok(());
    }
    use DiskFault::{Errno, Panic, ShortCount};
    without_leaks(fx, || {
        let stream = internals::device(Engine::open(&small(fx))?).stream()?;
        for (scenario, fault) in scenarios().flat_map(|it| {
            [ShortCount, Errno(libc::EINTR), Errno(libc::EIO), Errno(libc::ENOSPC), Panic]
                .map(|fault| (it, fault))
        }) {
            let disk = Arc::new(FlakyDisk(fault, Fuse::default()));
            let (file, path) = fx.file_on(disk.clone(), &[])?;
            // Around the cache, a piece is up to three calls.
            let file =
                file.with_cache_policy(if scenario.len < MIB && fault != Errno(libc::ENOSPC) {
                    CachePolicy::Bypass
                } else {
                    CachePolicy::Use
                });
            for call in 0.. {
                scenario.leave_secrets(fx, &stream)?;
                let (blew, errors) = scenario.attempt(&stream, &file, &path, &disk.1, call)?;
                let is_true = |error: &Error| match fault {
                    Errno(errno) => errno != libc::EINTR && error.raw_os_error() == Some(errno),
                    Panic => {
                        matches!(error.root_cause(), Error::Internal(text) if text.contains("planted"))
                    }
                    ShortCount => false,
                };
                ensure!(
                    errors.iter().all(|error| blew && is_true(error)),
                    "{scenario:?}, {fault:?} at {call}: {errors:?}"
                );
                // A merged call that fails is made again for each of its entries.
                let must_fail = blew
                    && scenario.entries == 1
                    && ![ShortCount, Errno(libc::EINTR)].contains(&fault);
                ensure!(!must_fail || !errors.is_empty(), "{scenario:?} hid {fault:?} at {call}");
                if !blew {
                    ensure!(call > 0, "{scenario:?} made no call");
                    break;
                }
            }
        }
        Ok(())
    })
}

fn flaky_device(config: &Config, largest_pin: usize) -> Result<(Device, Arc<FlakyDriver>)> {
    let driver = FlakyDriver::new(runtime::open(config)?, largest_pin);
    Ok((internals::device(Engine::with_driver(config, driver.clone())), driver))
}

fn every_driver_call_can_fail(fx: &Fixture) -> Outcome {
    if delegated(fx)? {
        return Ok(());
    }
    without_leaks(fx, || {
        let (file, path) = fx.file_with(&[])?;
        // A new engine's first request makes the calls that allocate and pin. A used one has secrets.
        for (scenario, used) in scenarios().flat_map(|it| [(it, false), (it, true)]) {
            // Polling makes calls without end, which are all alike.
            for call in 0..60 {
                let (gpu, driver) = flaky_device(&small(fx), usize::MAX)?;
                let stream = gpu.stream()?;
                if used {
                    internals::engine(&gpu).load_copy_kernel();
                    scenario.leave_secrets(fx, &stream)?;
                }
                let (blew, errors) = scenario.attempt(&stream, &file, &path, &driver.fuse, call)?;
                ensure!(
                    errors.iter().all(|error| blew && error.to_string().contains("planted")),
                    "{scenario:?} at {call}: {errors:?}"
                );
                let (_, errors) = scenario.attempt(&stream, &file, &path, &Fuse::default(), 0)?;
                ensure!(errors.is_empty(), "after {scenario:?} at {call}: {errors:?}");
                drop((gpu, stream));
                eventually("nothing is left pinned", || driver.pinned_bytes() == 0)?;
                if !blew {
                    break;
                }
            }
        }
        Ok(())
    })
}

fn little_or_no_memory_can_be_pinned(fx: &Fixture) -> Outcome {
    let (file, path) = fx.file_with(&[])?;
    for (largest_pin, scenario) in scenarios().flat_map(|it| [(64 * KIB, it), (0, it)]) {
        let (gpu, _) = flaky_device(
            &Config { direct: DirectMode::Off, ..fx.target.config.clone() },
            largest_pin,
        )?;
        let (_, errors) = scenario.attempt(&gpu.stream()?, &file, &path, &Fuse::default(), 0)?;
        // Only a stream cannot do without: it has to wait on pinned words.
        assert_eq!(
            errors.is_empty(),
            largest_pin > 0 || scenario.way != Way::Ordered,
            "{scenario:?}: {errors:?}"
        );
        assert!(
            errors.iter().all(|error| matches!(
                error.root_cause(),
                Error::OutOfMemory { kind: "pinned", .. }
            ))
        );
    }
    Ok(())
}

fn a_lost_device_fails_what_is_in_flight(fx: &Fixture) -> Outcome {
    // The stream stays held for good, as a dead device's would, so this has a process to itself.
    skip_unless(fx.target.name == "host", "a real device cannot be lost on demand")?;
    if delegated(fx)? {
        return Ok(());
    }
    let ((gpu, driver), (file, path)) =
        (flaky_device(&fx.target.config, usize::MAX)?, fx.file_with(b"kept")?);
    let (buffer, stream) = (gpu.alloc::<u8>(MIB)?, gpu.stream()?);
    std::mem::forget(Gate::hold(&stream)?);
    let (read, write) =
        (file.read_at_async(&buffer, 0, &stream)?, file.write_at_async(&buffer, 0, &stream)?);
    driver.lost.store(true, SeqCst);
    for result in
        [read.wait(), write.wait(), file.read_at(&buffer, 0), stream.synchronize().map(|()| 0)]
    {
        assert_fails!(result, Error::Driver { .. });
    }
    assert_eq!(fs::read(path)?, b"kept");
    Ok(())
}
