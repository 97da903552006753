//! Fails the Nth disk or driver call, for every N. Each run ends in the right bytes or a true
//! error, shows nobody else's data, leaks nothing, and leaves the device working.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use hipfile::internals::core::engine::{Config, Engine};
use hipfile::internals::core::pool::MIN_PINNED_LIMIT;
use hipfile::internals::core::store::file::interceptor::Method;
use hipfile::{
    CachePolicy, DeviceBuffer, DirectMode, Error, ReadBatch, RegisteredFile, Stream, WriteBatch,
    internals,
};

use crate::support::flaky::{DiskFault, FlakyDisk, Fuse, flaky_device};
use crate::support::*;

/// What earlier transfers leave in the staging memory. No pattern has this byte.
const SECRET: u8 = 0xfd;

/// No request of a scenario makes this many calls. A sweep that gets here fails, and so cannot
/// leave calls untried in silence.
const MOST_CALLS: usize = 1000;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    way: Way,
    writing: bool,
    len: usize,
    entries: usize,
    /// Where the first range starts in the file.
    start: usize,
    /// The bytes between entries in the file. With none, they merge into one call.
    gap: usize,
    /// Whether a write's file starts out empty.
    extends_file: bool,
}

impl Scenario {
    fn read(way: Way, len: usize, entries: usize) -> Self {
        Self { way, writing: false, len, entries, start: 1, gap: 0, extends_file: false }
    }

    fn and_write(self) -> [Self; 2] {
        [self, Self { writing: true, ..self }]
    }
}

/// The larger size goes round a small ring, and takes several slots.
fn scenarios() -> impl Iterator<Item = Scenario> {
    let reads = [
        Scenario::read(Way::Blocking, 9000, 1),
        Scenario::read(Way::Blocking, 300 * KIB, 1),
        Scenario::read(Way::Background, 300 * KIB, 1),
        Scenario::read(Way::Ordered, 2200 * KIB, 1),
        Scenario::read(Way::Blocking, 300 * KIB, 6),
        Scenario::read(Way::Ordered, 300 * KIB, 6),
    ];
    reads.into_iter().flat_map(Scenario::and_write)
}

/// Many small ranges that do not merge, which are io_uring's and the copy kernel's job.
fn scattered() -> [Scenario; 2] {
    [Way::Blocking, Way::Ordered].map(|way| Scenario { gap: 24, ..Scenario::read(way, 12_000, 12) })
}

/// Has `attempt` fail each call in turn, until it says that there was no such call.
fn sweep(scenario: Scenario, mut attempt: impl FnMut(usize) -> Result<bool>) -> Outcome {
    for call in 0..MOST_CALLS {
        if !attempt(call)? {
            ensure!(call > 0, "{scenario:?} made no call");
            return Ok(());
        }
    }
    anyhow::bail!("{scenario:?} made over {MOST_CALLS} calls")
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
    fn file_len(self) -> usize {
        self.len + self.entries * self.gap + self.start
    }

    /// Each entry's place in the buffer and in the file. They go in opposite orders.
    fn places(self) -> impl Iterator<Item = (usize, usize)> {
        let each = self.len / self.entries;
        (0..self.entries).map(move |entry| {
            (entry * each, (self.entries - 1 - entry) * (each + self.gap) + self.start)
        })
    }

    /// Each entry's result.
    fn run(
        self,
        file: &RegisteredFile,
        buffer: &DeviceBuffer<u8>,
        stream: &Stream,
    ) -> hipfile::Result<Vec<hipfile::Result<usize>>> {
        if (self.way, self.entries) == (Way::Blocking, 1) {
            let result =
                if self.writing { file.write_at(buffer, 1) } else { file.read_at(buffer, 1) };
            return Ok(vec![result]);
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
        let old = vec![UNTOUCHED; self.file_len()];
        let new = pattern(calls_before, self.file_len());
        let (on_disk, in_memory) = if self.writing { (&old, &new) } else { (&new, &old) };
        fs::write(path, if self.extends_file { &[] } else { &on_disk[..] })?;
        let buffer = stream.device().alloc_from(&in_memory[..self.len])?;

        fuse.arm(calls_before);
        let results = self.run(file, &buffer, stream);
        let blew = fuse.disarm();
        let reported = stream.synchronize();
        let results = results.unwrap_or_else(|error| vec![Err(error); self.entries]);
        let errors: Vec<_> = results.iter().filter_map(|result| result.clone().err()).collect();
        ensure!(reported.is_ok() || !errors.is_empty(), "only the stream failed: {reported:?}");

        let memory = buffer.to_vec()?;
        let mut disk = fs::read(path)?;
        if self.extends_file {
            disk.resize(self.file_len(), UNTOUCHED);
        }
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
            &new[..if self.writing { self.len } else { self.file_len() }],
        );
        Ok((blew, errors))
    }

    /// A file that is full of [`SECRET`].
    fn secrets(self, fx: &Fixture) -> Result<RegisteredFile> {
        Ok(fx.file_with(&vec![SECRET; self.file_len()])?.0)
    }

    /// Leaves that file's bytes in the staging memory that it uses.
    fn leave(self, secrets: &RegisteredFile, stream: &Stream) -> Outcome {
        let buffer = stream.device().alloc(self.len)?;
        let results = Self { writing: false, ..self }.run(secrets, &buffer, stream)?;
        Ok(results.into_iter().try_for_each(|result| result.map(drop))?)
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

const DISK_FAULTS: [DiskFault; 5] = [
    DiskFault::ShortCount,
    DiskFault::Errno(libc::EINTR),
    DiskFault::Errno(libc::EIO),
    DiskFault::Errno(libc::ENOSPC),
    DiskFault::Panic,
];

/// Whether `error` is what `fault` should be reported as.
fn is_true_report(error: &Error, fault: DiskFault) -> bool {
    match fault {
        DiskFault::Errno(errno) => errno != libc::EINTR && error.raw_os_error() == Some(errno),
        DiskFault::Panic => {
            matches!(error.root_cause(), Error::Internal(text) if text.contains("planted"))
        }
        DiskFault::ShortCount => false,
    }
}

pub fn every_disk_call_can_fail(fx: &Fixture) -> Outcome {
    fx.narrow_to(Scope::Host)?;
    run_alone(fx)?;
    without_leaks(fx, || {
        let stream = internals::device(Engine::open(&small(fx))?).stream()?;
        for (scenario, fault) in pairs(scenarios(), DISK_FAULTS) {
            let disk = FlakyDisk::new(fault, Method::Plain);
            let (file, path) = fx.file_on(disk.clone(), &[])?;
            // Around the cache, a piece is up to three calls.
            let bypasses = scenario.len < MIB && fault != DiskFault::Errno(libc::ENOSPC);
            let policy = if bypasses { CachePolicy::Bypass } else { CachePolicy::Use };
            let file = file.with_cache_policy(policy);
            let secrets = scenario.secrets(fx)?;
            sweep(scenario, |call| {
                scenario.leave(&secrets, &stream)?;
                let (blew, errors) = scenario.attempt(&stream, &file, &path, &disk.fuse, call)?;
                ensure!(
                    errors.iter().all(|error| blew && is_true_report(error, fault)),
                    "{scenario:?}, {fault:?} at {call}: {errors:?}"
                );
                // A merged call that fails is made again for each of its entries.
                let is_harmless =
                    [DiskFault::ShortCount, DiskFault::Errno(libc::EINTR)].contains(&fault);
                let must_fail = blew && scenario.entries == 1 && !is_harmless;
                ensure!(!must_fail || !errors.is_empty(), "{scenario:?} hid {fault:?} at {call}");
                Ok(blew)
            })?;
        }
        Ok(())
    })
}

/// Checks that `method` moves most of a scenario's bytes, and that plain calls make up for each of
/// its failures. Only a panic fails the request.
fn sweep_short_cut(
    fx: &Fixture,
    stream: &Stream,
    scenario: Scenario,
    method: Method,
    policy: CachePolicy,
) -> Outcome {
    for fault in [DiskFault::ShortCount, DiskFault::Errno(libc::EIO), DiskFault::Panic] {
        let disk = FlakyDisk::new(fault, method);
        let (file, path) = fx.file_on(disk.clone(), &[])?;
        let file = file.with_cache_policy(policy);
        sweep(scenario, |call| {
            disk.moved.store(0, SeqCst);
            let (blew, errors) = scenario.attempt(stream, &file, &path, &disk.fuse, call)?;
            let must_fail = blew && fault == DiskFault::Panic;
            ensure!(
                errors.is_empty() != must_fail,
                "{scenario:?}, {fault:?} at {call}: {errors:?}"
            );
            ensure!(errors.iter().all(|error| is_true_report(error, fault)), "{errors:?}");
            let moved = disk.moved.load(SeqCst);
            ensure!(
                blew || moved > scenario.len / 2,
                "{method:?} moved only {moved} bytes of {scenario:?}"
            );
            Ok(blew)
        })?;
    }
    Ok(())
}

pub fn io_uring_serves_cold_scattered_reads_and_may_fail(fx: &Fixture) -> Outcome {
    skip_unless(io_uring::IoUring::new(1).is_ok(), "io_uring is forbidden here")?;
    let stream = internals::device(Engine::open(&small(fx))?).stream()?;
    // Whatever goes around the cache counts as cold. Unaligned ranges would be gathered instead.
    let aligned = |scenario| Scenario { len: 48 * KIB, start: 0, gap: 4 * KIB, ..scenario };
    let sweep =
        |scenario| sweep_short_cut(fx, &stream, scenario, Method::Uring, CachePolicy::Bypass);
    scattered().map(aligned).into_iter().try_for_each(sweep)
}

pub fn a_mapping_serves_a_large_write_and_may_fail(fx: &Fixture) -> Outcome {
    fx.narrow_to(Scope::Host)?;
    fx.only_once_per_runtime()?;
    let file_system = fx.file_with(&[])?.0.mount().map(|mount| mount.file_system);
    let is_mapped = matches!(file_system.as_deref(), Some("ext4" | "xfs"));
    skip_unless(is_mapped, "only ext4 and XFS are mapped")?;
    let stream =
        internals::device(Engine::open(&Config { workers: Some(8), ..small(fx) })?).stream()?;
    // The size is the smallest that is mapped.
    let write = Scenario {
        writing: true,
        extends_file: true,
        ..Scenario::read(Way::Background, 4 * MIB, 1)
    };
    sweep_short_cut(fx, &stream, write, Method::Mapped, CachePolicy::Use)
}

/// How a device has been used before the request that meets a failure.
#[derive(Clone, Copy, PartialEq)]
enum History {
    /// The request makes the calls that allocate and pin.
    New,
    /// The copy kernel is loaded, and the staging memory holds secrets.
    Used,
}

/// Fails each of a scenario's driver calls in turn. Returns how many launches it makes when none fails.
fn sweep_driver(fx: &Fixture, scenario: Scenario, history: History) -> Result<usize> {
    let (file, path) = fx.file_with(&[])?;
    let secrets = scenario.secrets(fx)?;
    let mut launches = 0;
    sweep(scenario, |call| {
        let (gpu, driver) = flaky_device(&small(fx), usize::MAX)?;
        let stream = gpu.stream()?;
        if history == History::Used {
            gpu.load_copy_kernel();
            scenario.leave(&secrets, &stream)?;
        }
        let launches_before = driver.calls("launch");
        let (blew, errors) = scenario.attempt(&stream, &file, &path, &driver.fuse, call)?;
        launches = driver.calls("launch") - launches_before;
        ensure!(
            errors.iter().all(|error| blew && error.to_string().contains("planted")),
            "{scenario:?} at {call}: {errors:?}"
        );
        let (_, errors) = scenario.attempt(&stream, &file, &path, &Fuse::default(), 0)?;
        ensure!(errors.is_empty(), "after {scenario:?} at {call}: {errors:?}");
        drop((gpu, stream));
        eventually("nothing is left pinned", || driver.pinned_bytes() == 0)?;
        Ok(blew)
    })?;
    Ok(launches)
}

pub fn every_driver_call_can_fail(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    // The kernel's test keeps its pinned memory for good, which must not count as a leak.
    fx.gpu.load_copy_kernel();
    without_leaks(fx, || {
        for scenario in scenarios() {
            sweep_driver(fx, scenario, History::New)?;
            sweep_driver(fx, scenario, History::Used)?;
        }
        Ok(())
    })
}

pub fn every_launch_of_the_copy_kernel_can_fail(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.load_copy_kernel(), "this runtime has no copy kernel")?;
    for scenario in scattered().into_iter().flat_map(Scenario::and_write) {
        ensure!(sweep_driver(fx, scenario, History::Used)? > 0, "{scenario:?} launched nothing");
    }
    Ok(())
}

pub fn little_or_no_memory_can_be_pinned(fx: &Fixture) -> Outcome {
    let (file, path) = fx.file_with(&[])?;
    for (scenario, largest_pin) in pairs(scenarios(), [64 * KIB, 0]) {
        let config = Config { direct: DirectMode::Off, ..fx.target.config.clone() };
        let (gpu, _) = flaky_device(&config, largest_pin)?;
        let (_, errors) = scenario.attempt(&gpu.stream()?, &file, &path, &Fuse::default(), 0)?;
        // Only a stream cannot do without: it has to wait on pinned words.
        let works = largest_pin > 0 || scenario.way != Way::Ordered;
        assert_eq!(errors.is_empty(), works, "{scenario:?}: {errors:?}");
        for error in errors {
            assert!(matches!(error.root_cause(), Error::OutOfMemory { kind: "pinned", .. }));
        }
    }
    Ok(())
}

pub fn a_lost_device_fails_what_is_in_flight(fx: &Fixture) -> Outcome {
    // The stream stays held for good, as a dead device's would, so this has a process to itself.
    skip_unless(fx.target.name == "host", "a real device cannot be lost on demand")?;
    run_alone(fx)?;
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
