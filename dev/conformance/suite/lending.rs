//! Lending the page cache to the GPU, and its hazards.

use std::fs::OpenOptions;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hipfile::internals::core::engine::Config;
use hipfile::safetensors::{Checkpoint, Dtype, Model};
use hipfile::{
    Backend, CachePolicy, Device, DeviceBuffer, DirectMode, Direction, Error, Lending, ReadBatch,
    Reason, RegisteredFile, Runtime,
};

use crate::support::flaky::{FlakyDriver, Moment, flaky_device};
use crate::support::*;

/// Enough to be lent by default.
const LARGE: usize = 72 * MIB;

/// A device that lends, with a cached file and a buffer of its length.
struct Lender {
    gpu: Device,
    driver: Arc<FlakyDriver>,
    file: RegisteredFile,
    path: PathBuf,
    data: Vec<u8>,
    buffer: DeviceBuffer<u8>,
}

impl Lender {
    fn new(fx: &Fixture, len: usize, change: impl FnOnce(&mut Config)) -> Result<Self> {
        // Two workers never stage fast enough to make lending needless. The limit makes windows of 4 MiB.
        let mut config = Config {
            lending: Lending::Always,
            lent_limit: Some(16 * MIB),
            workers: Some(2),
            direct: DirectMode::Off,
            lends_on_any_runtime: true,
            ..fx.target.config.clone()
        };
        change(&mut config);
        let (gpu, driver) = flaky_device(&config, usize::MAX)?;
        let data = pattern(13, len);
        let (file, path) = fx.file_with(&data)?;
        let buffer = gpu.alloc(len)?;
        Ok(Self { gpu, driver, file, path, data, buffer })
    }

    fn forced(fx: &Fixture) -> Result<Self> {
        Self::new(fx, 12 * MIB + 4321, |_| {})
    }

    fn automatic(fx: &Fixture) -> Result<Self> {
        Self::new(fx, LARGE, |config| config.lending = Lending::Auto)
    }

    fn moved(&self, backend: Backend) -> usize {
        self.gpu.stats().totals(backend, Direction::Read).bytes as usize
    }

    /// Reads and checks the whole file. Returns how many bytes were lent.
    fn read(&self) -> Result<usize> {
        let before = self.moved(Backend::Lent);
        assert_reads(&self.file, &self.buffer, &self.data)?;
        Ok(self.moved(Backend::Lent) - before)
    }

    fn reasons(&self) -> Result<Vec<Reason>> {
        Ok(self.file.explain(Direction::Read, &self.buffer, 0)?.of(Backend::Lent).reasons.clone())
    }

    fn lets_go(&self) -> Outcome {
        eventually("nothing is lent", || self.gpu.lent_bytes() == 0)?;
        assert_eq!(self.driver.windows(), 0);
        let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
        eventually("the file is not mapped", || !maps().contains(self.path.to_str().unwrap()))
    }

    fn needs_releases_that_wait(&self) -> Outcome {
        let quirks = hipfile::internals::engine(&self.gpu).gpu().driver().identity().quirks;
        skip_unless(quirks.releases_wait_for_streams, "releasing waits for nothing here")
    }

    /// Has `change` alter the file once, at this moment of the first window.
    fn change_file(&self, at: Moment, change: impl FnOnce(&std::fs::File) + Send + 'static) {
        let file = OpenOptions::new().write(true).open(&self.path).unwrap();
        self.driver.once(at, move || change(&file));
    }
}

/// For a case that cuts a file short under a window, which would end the process on AMD's driver.
fn needs_windows_that_keep_their_pages(fx: &Fixture) -> Outcome {
    let is_amds_driver = fx.gpu.runtime() == Runtime::Hip && !double::is_loaded();
    skip_unless(!is_amds_driver, "a cut under a window faults an AMD GPU")
}

pub fn blocking_and_background_reads_are_lent_and_then_let_go(fx: &Fixture) -> Outcome {
    let lender = Lender::forced(fx)?;
    let Lender { file, buffer, data, .. } = &lender;
    assert_eq!(file.explain(Direction::Read, buffer, 0)?.chosen(), Some(Backend::Lent));
    for way in [Way::Blocking, Way::Background] {
        buffer.fill(UNTOUCHED)?;
        let before = [Backend::Lent, Backend::Staged].map(|backend| lender.moved(backend));
        // Neither end is aligned, and the read passes the end of the file.
        let count = way.read(fx, file, buffer.slice(3..)?, 1001)?;
        assert_eq!(count, data.len() - 1001);
        let expected = [&[UNTOUCHED; 3], &data[1001..], &[UNTOUCHED; 998]].concat();
        assert_same(&buffer.to_vec()?, &expected);

        let lent = lender.moved(Backend::Lent) - before[0];
        assert!(lent > 0);
        assert_eq!(lent + lender.moved(Backend::Staged) - before[1], count);
        lender.lets_go()?;
    }
    assert_eq!(lender.gpu.stats().totals(Backend::Lent, Direction::Read).operations, 2);
    Ok(())
}

pub fn a_batch_lends_its_large_ranges_and_stages_the_rest(fx: &Fixture) -> Outcome {
    let lender = Lender::forced(fx)?;
    // Neighbours with a small one between them, one that overlaps them, and one far off.
    let ranges = [
        (7, 3 * MIB),
        (3 * MIB + 7, 5000),
        (3 * MIB + 5007, 4 * MIB),
        (2 * MIB, 2 * MIB + 1),
        (9 * MIB + 1, 3 * MIB),
    ];
    let buffers = ranges.map(|(_, len)| lender.gpu.alloc::<u8>(len).unwrap());
    let mut batch = ReadBatch::new(&lender.gpu);
    for ((offset, _), buffer) in ranges.iter().zip(&buffers).rev() {
        batch.read_at(&lender.file, buffer, *offset as u64);
    }
    batch.run()?.total()?;
    for ((offset, len), buffer) in ranges.into_iter().zip(&buffers) {
        assert_same(&buffer.to_vec()?, &lender.data[offset..offset + len]);
    }
    assert!(lender.moved(Backend::Lent) > 0 && lender.moved(Backend::Staged) >= 5000);
    lender.lets_go()
}

pub fn a_model_is_lent(fx: &Fixture) -> Outcome {
    let lender = Lender::forced(fx)?;
    lender.read()?;
    let parts = [("a", 0..5 * MIB), ("b", 5 * MIB..5 * MIB + 10), ("c", 6 * MIB..12 * MIB)];
    let mut checkpoint = Checkpoint::new(&lender.gpu);
    for (name, range) in parts.clone() {
        checkpoint.add(name, Dtype::U8, &[range.len()], lender.buffer.slice(range)?)?;
    }
    let path = fx.path();
    checkpoint.save(&path)?;
    std::fs::read(&path)?;

    let before = lender.moved(Backend::Lent);
    let tensors = Model::open(&path)?.load(&lender.gpu)?;
    for (name, range) in parts {
        assert_same(&tensors[name].data().to_vec()?, &lender.data[range]);
    }
    assert!(lender.moved(Backend::Lent) > before);
    lender.lets_go()
}

pub fn explain_says_why_a_read_is_not_lent(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let off = Lender::new(fx, 8 * MIB, |config| config.lending = Lending::Off)?;
    assert_eq!((off.reasons()?, off.read()?), (vec![Reason::LendingOff], 0));

    let by_default = Lender::new(fx, LARGE, |config| {
        config.lending = Lending::Auto;
        config.lends_on_any_runtime = false;
    })?;
    if fx.gpu.runtime() == Runtime::Cuda {
        assert!(by_default.reasons()?.is_empty() && by_default.read()? > 0);
    } else {
        assert_eq!((by_default.reasons()?, by_default.read()?), (vec![Reason::LendingOff], 0));
    }

    let short = Lender::new(fx, 8 * MIB, |config| config.lending = Lending::Auto)?;
    assert_eq!((short.reasons()?, short.read()?), (vec![Reason::Short], 0));

    let mut lender = Lender::forced(fx)?;
    evict(&lender.path)?;
    assert_eq!((lender.reasons()?, lender.read()?), (vec![Reason::NotCached], 0));
    std::fs::read(&lender.path)?;
    let stream = lender.gpu.stream()?;
    lender.file.read_exact_at_async(&lender.buffer, 0, &stream)?.wait()?;
    lender.file = lender.file.with_cache_policy(CachePolicy::Bypass);
    assert_eq!((lender.reasons()?, lender.read()?), (vec![Reason::NotLendable], 0));
    assert_eq!(lender.moved(Backend::Lent), 0);
    Ok(())
}

pub fn by_default_nothing_is_lent_while_the_gpu_is_busy(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let lender = Lender::automatic(fx)?;
    assert!(lender.read()? > 0);
    lender.lets_go()?;
    let gate = Gate::hold(&lender.gpu.stream()?)?;
    assert_eq!((lender.reasons()?, lender.read()?), (vec![Reason::GpuBusy], 0));
    gate.open()
}

pub fn the_check_of_one_read_does_not_stop_the_next_from_lending(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device runs no kernel")?;
    let lender = Arc::new(Lender::automatic(fx)?);
    let (sender, objections) = std::sync::mpsc::channel();
    let ask_at_next_launch = || {
        let (own, sender) = (Arc::clone(&lender), sender.clone());
        lender.driver.once(Moment::BeforeLaunch, move || _ = sender.send(own.reasons().unwrap()));
    };
    ask_at_next_launch();
    assert!(hipfile::internals::engine(&lender.gpu).checksums.load_kernel());
    assert_eq!(objections.try_recv()?, []);

    let (weight, path) = (lender.gpu.alloc::<u8>(MIB)?, fx.path());
    let mut checkpoint = Checkpoint::new(&lender.gpu);
    checkpoint.add("w", Dtype::U8, &[MIB], &weight)?;
    checkpoint.save(&path)?;
    ask_at_next_launch();
    Model::open(&path)?.load(&lender.gpu)?;
    assert_eq!(objections.try_recv()?, []);
    Ok(())
}

pub fn a_gpu_that_becomes_busy_keeps_its_windows_and_the_rest_is_staged(fx: &Fixture) -> Outcome {
    let lender = Lender::automatic(fx)?;
    lender.needs_releases_that_wait()?;
    // It stands for a stream that is held, and leaves the hardware queues free.
    let engine = Arc::clone(hipfile::internals::engine(&lender.gpu));
    let (end_work, work_ended) = std::sync::mpsc::channel::<()>();
    lender.driver.once(Moment::AfterPin, move || {
        let (begun, has_begun) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let _busy = engine.gpu().queueing();
            let _ = begun.send(());
            let _ = work_ended.recv();
        });
        let _ = has_begun.recv();
    });
    assert!(lender.read()? > 0);
    assert_eq!(lender.driver.calls("pin_read_only"), 1);

    std::thread::sleep(Duration::from_millis(60));
    assert!(lender.gpu.lent_bytes() > 0 && lender.driver.releases_begun() == 0);
    drop(end_work);
    lender.lets_go()
}

/// How many bytes of the file at `path` are in this process's page tables.
fn mapped_bytes(path: &std::path::Path) -> usize {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let resident_kib = |fields: &str| {
        let line = fields.lines().find_map(|line| line.strip_prefix("Rss:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let name = format!("{}\n", path.canonicalize().unwrap().display());
    mappings.split(&name).skip(1).map(resident_kib).sum::<usize>() * KIB
}

/// AMD's driver would answer the removal of those pages by stopping every queue of the process.
pub fn a_released_window_stays_mapped_only_where_the_driver_follows_it(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let lender = Lender::new(fx, 8 * MIB, |_| {})?;
    let (sender, receiver) = std::sync::mpsc::channel();
    let (driver, path) = (Arc::clone(&lender.driver), lender.path.clone());
    let before_second = move || _ = sender.send(mapped_bytes(&path));
    let before_first = move || driver.once(Moment::BeforeUnpin, before_second);
    lender.driver.once(Moment::BeforeUnpin, before_first);
    // No window is released before both have been read.
    let hold = hipfile::internals::hold_releases(&lender.gpu);
    assert_eq!(lender.read()?, 8 * MIB);
    drop(hold);
    lender.lets_go()?;
    let is_followed = fx.engine().gpu().driver().identity().quirks.pins_hold_no_pages;
    let mapped = receiver.try_recv()?;
    skip_unless(mapped > 0, "the kernel does not say what is mapped")?;
    assert_eq!(mapped > 6 * MIB, is_followed, "{mapped} bytes were mapped");
    Ok(())
}

pub fn a_release_that_was_held_up_stops_lending_for_a_while(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let lender = Lender::automatic(fx)?;
    // This is what a kernel on a stream that the library cannot see does to a release.
    lender.driver.once(Moment::BeforeUnpin, || std::thread::sleep(Duration::from_millis(80)));
    assert!(lender.read()? > 0);
    lender.lets_go()?;
    assert_eq!((lender.reasons()?, lender.read()?), (vec![Reason::GpuBusy], 0));
    Ok(())
}

/// What each of NCCL's communicators has, until it is dropped.
fn communicator() -> Result<UnixDatagram> {
    let name = format!("tmp/nccl-socket-0-{:x}", std::process::id());
    Ok(UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?)
}

pub fn nothing_is_lent_beside_an_nccl_group(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let lender = Lender::forced(fx)?;
    let comes_to = |reasons: &[Reason]| {
        eventually("the group is noticed", || lender.reasons().is_ok_and(|now| now == reasons))
    };
    let socket = communicator()?;
    comes_to(&[Reason::CollectiveGroup])?;
    assert_eq!(lender.read()?, 0);
    drop(socket);
    comes_to(&[])?;
    assert!(lender.read()? > 0);
    lender.lets_go()?;

    let watchdog = std::thread::Builder::new().name("pt_nccl_watchdg".into());
    watchdog.spawn(|| std::thread::sleep(Duration::MAX))?;
    comes_to(&[Reason::CollectiveGroup])?;
    assert_eq!(lender.read()?, 0);
    Ok(())
}

pub fn nothing_is_lent_once_a_second_gpu_is_open(fx: &Fixture) -> Outcome {
    skip_unless(double::plays("thorough"), "needs the double's several GPUs")?;
    run_alone(fx)?;
    let lender = Lender::forced(fx)?;
    assert!(lender.read()? > 0);
    lender.lets_go()?;
    let _second = fx.other_device(|config| config.index = 1)?;
    assert_eq!((lender.reasons()?, lender.read()?), (vec![Reason::SeveralGpus], 0));
    Ok(())
}

pub fn a_window_that_meets_a_new_group_waits_for_the_program(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let lender = Lender::forced(fx)?;
    lender.driver.once(Moment::AfterPin, || {
        std::mem::forget(communicator());
        // No collective runs this soon after its communicator was begun.
        std::thread::sleep(Duration::from_millis(40));
    });
    assert!(lender.read()? > 0);
    std::thread::sleep(Duration::from_millis(100));
    assert!(lender.gpu.lent_bytes() > 0 && lender.driver.releases_begun() == 0);
    lender.gpu.release_dropped_memory()?;
    lender.lets_go()
}

pub fn lent_bytes_keep_to_their_limit(fx: &Fixture) -> Outcome {
    const LIMIT: usize = 9 * MIB;
    let lender = Lender::new(fx, 40 * MIB, |config| config.lent_limit = Some(LIMIT))?;
    let mut lent = 0;
    eventually("more has been lent than fits at once", || {
        lent += lender.read().unwrap();
        lent > 2 * LIMIT
    })?;
    assert!((1..=LIMIT).contains(&lender.driver.most_lent_bytes()));
    lender.lets_go()?;

    let none = Lender::new(fx, 8 * MIB, |config| config.lent_limit = Some(0))?;
    assert_eq!(none.read()?, 0);
    Ok(())
}

pub fn a_window_serves_one_request(fx: &Fixture) -> Outcome {
    let mut lender = Lender::new(fx, 8 * MIB, |config| config.lent_limit = Some(64 * MIB))?;
    // The first read's windows stay pinned, with pages that the direct write takes out of the cache.
    let gpu = lender.gpu.clone();
    let busy = hipfile::internals::engine(&gpu).gpu().queueing();
    assert!(lender.read()? > 0);
    lender.data = pattern(14, lender.data.len());
    let source = lender.gpu.alloc_from(&lender.data)?;
    lender.file.with_cache_policy(CachePolicy::Bypass).write_at(&source, 0)?;
    std::fs::read(&lender.path)?;
    assert!(lender.read()? > 0);
    drop(busy);
    lender.lets_go()
}

pub fn a_file_cut_short_is_an_error(fx: &Fixture) -> Outcome {
    needs_windows_that_keep_their_pages(fx)?;
    for moment in [Moment::BeforePin, Moment::AfterPin] {
        let lender = Lender::forced(fx)?;
        lender.change_file(moment, |file| file.set_len(MIB as u64 + 100).unwrap());
        assert_fails!(lender.file.read_exact_at(&lender.buffer, 0), Error::FileShrank);
        assert!(lender.driver.calls("pin_read_only") > 0);
        assert_eq!(lender.moved(Backend::Lent), 0);
        lender.lets_go()?;
    }
    Ok(())
}

pub fn a_file_that_changes_under_a_window_is_read_again(fx: &Fixture) -> Outcome {
    needs_windows_that_keep_their_pages(fx)?;
    let lender = Lender::new(fx, 3 * MIB, |config| config.workers = Some(1))?;
    let data = lender.data.clone();
    // The cut zeroes the end of a page that is lent, and the file then gets its bytes back.
    lender.change_file(Moment::AfterPin, move |file| {
        std::thread::sleep(Duration::from_millis(20));
        file.set_len(MIB as u64 + 100).unwrap();
        file.write_all_at(&data, 0).unwrap();
    });
    assert_eq!(lender.read()?, 0);
    assert_eq!(lender.driver.calls("pin_read_only"), 1);
    lender.lets_go()
}

pub fn a_driver_that_refuses_is_a_quiet_fallback(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let lender = Lender::automatic(fx)?;
    lender.driver.refuses_windows.store(true, SeqCst);
    assert_eq!(lender.read()?, 0);
    assert_eq!(lender.reasons()?, [Reason::LendingRefused]);
    assert_eq!(lender.read()?, 0);
    assert_eq!(lender.driver.calls("pin_read_only"), 1);
    lender.lets_go()
}

pub fn no_failed_call_loses_a_byte_or_a_window(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    let lender = Lender::new(fx, 6 * MIB, |_| {})?;
    lender.read()?;
    for calls_before in 0.. {
        lender.lets_go()?;
        lender.buffer.fill(UNTOUCHED)?;
        lender.driver.fuse.arm(calls_before);
        let result = lender.file.read_exact_at(&lender.buffer, 0);
        let has_blown = lender.driver.fuse.disarm();
        match result {
            Ok(()) => assert_same(&lender.buffer.to_vec()?, &lender.data),
            Err(error) => assert!(matches!(error.root_cause(), Error::Driver { .. }), "{error}"),
        }
        if !has_blown {
            break;
        }
    }
    lender.lets_go()
}

pub fn a_cancelled_read_lets_go_of_its_windows(fx: &Fixture) -> Outcome {
    let lender = Lender::new(fx, 40 * MIB, |config| config.workers = Some(1))?;
    let step = Arc::new(AtomicUsize::new(0));
    let pump_step = Arc::clone(&step);
    lender.driver.once(Moment::AfterPin, move || {
        pump_step.store(1, SeqCst);
        let _ = eventually("the read is cancelled", || pump_step.load(SeqCst) == 2);
    });
    let read = lender.file.read_at_background(&lender.buffer, 0)?;
    eventually("a window is pinned", || step.load(SeqCst) == 1)?;
    read.cancel();
    step.store(2, SeqCst);
    assert_fails!(read.wait(), Error::Cancelled);
    assert_eq!(lender.driver.calls("pin_read_only"), 1);
    lender.lets_go()
}
