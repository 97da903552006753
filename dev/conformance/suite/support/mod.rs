//! What the cases share: a device and a folder each, data, and ways to run a transfer.

pub(crate) mod cache;
pub(crate) mod double;
pub(crate) mod flaky;
pub(crate) mod gate;
pub(crate) mod harness;
pub(crate) mod object_mount;
pub(crate) mod served;
pub(crate) mod vendor;
pub(crate) mod weights;

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

pub(crate) use anyhow::{Result, ensure};
use hipfile::internals::core::engine::{Config, Engine};
use hipfile::internals::core::store::file::File;
use hipfile::internals::core::store::file::interceptor::Interceptor;
use hipfile::{
    CachePolicy, Destination, Device, DeviceBuffer, RegisteredFile, Runtime, Source, Stream,
    internals,
};
use rustix::fs::OFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

pub(crate) use self::gate::{Gate, SlowDisk};
pub(crate) use self::harness::Scope;
use self::harness::Target;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// What a buffer holds where nothing should have been put.
pub(crate) const UNTOUCHED: u8 = 0xee;

pub(crate) type Outcome = Result<()>;

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) run: fn(&Fixture) -> Outcome,
}

/// Asserts that a result is an error whose root cause matches, and whose message has these words.
macro_rules! assert_fails {
    ($result:expr, $cause:pat $(, $words:expr)*) => {{
        let error: hipfile::Error = $result.map(drop).expect_err("it should fail");
        assert!(matches!(error.root_cause(), $cause), "{error:?}");
        $(assert!(error.to_string().contains($words), "{error}");)*
        error
    }};
}

/// The same for the commonest cause, [`Invalid`](hipfile::Error::Invalid).
macro_rules! assert_invalid {
    ($result:expr $(, $words:expr)*) => {
        assert_fails!($result, hipfile::Error::Invalid { .. } $(, $words)*)
    };
}

pub(crate) use {assert_fails, assert_invalid};

/// Ends a case as ignored.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Skip(pub(crate) String);

pub(crate) fn skip_unless(condition: bool, reason: &str) -> Outcome {
    if condition { Ok(()) } else { Err(Skip(reason.into()).into()) }
}

pub(crate) struct Fixture {
    pub(crate) gpu: Device,
    pub(crate) stream: Stream,
    pub(crate) target: Target,
    case: &'static str,
    folder: TempDir,
    files: AtomicUsize,
}

impl Fixture {
    fn new(target: Target, case: &'static str) -> Result<Self> {
        // The build's folder is on a real disk, where the system's temporary one may not be.
        let built = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let folder =
            if built.is_dir() { tempfile::tempdir_in(built) } else { tempfile::tempdir() }?;
        let gpu = internals::device(Engine::open(&target.config)?);
        Ok(Self { stream: gpu.stream()?, gpu, target, case, folder, files: 0.into() })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        internals::engine(&self.gpu)
    }

    /// Another device on the same GPU.
    pub(crate) fn other_device(&self, change: impl FnOnce(&mut Config)) -> Result<Device> {
        let mut config = self.target.config.clone();
        change(&mut config);
        Ok(internals::device(Engine::open(&config)?))
    }

    /// The same, with this many workers.
    pub(crate) fn device_with_workers(&self, count: usize) -> Result<Device> {
        self.other_device(|config| config.workers = Some(count))
    }

    /// For a case in which one stream must move while another is held.
    pub(crate) fn needs_separate_queues(&self) -> Outcome {
        skip_unless(
            self.target.config.host_limits.shared_queues.is_none()
                && self.gpu.runtime() != Runtime::Hip,
            "streams share queues here",
        )
    }

    /// For a slow case whose scope is narrower than its module's.
    pub(crate) fn narrow_to(&self, scope: Scope) -> Outcome {
        skip_unless(scope >= self.target.scope(), "its result cannot differ here")
    }

    /// For a case that is slow, and gains nothing from the host device's variants.
    pub(crate) fn only_once_per_runtime(&self) -> Outcome {
        skip_unless(
            ["host", "hip", "cuda"].contains(&self.target.name) || double::plays("thorough"),
            "run once for each runtime",
        )
    }

    /// The test kernels. An AMD GPU needs them built for it first.
    pub(crate) fn kernels(&self) -> Result<hipfile::Module> {
        match crate::kernels::image(&self.gpu) {
            Err(why) if self.gpu.runtime() == Runtime::Hip => Err(Skip(format!("{why:#}")).into()),
            _ => crate::kernels::load(&self.gpu),
        }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A path that nothing has yet.
    pub(crate) fn path(&self) -> PathBuf {
        self.folder().join(format!("file-{}", self.files.fetch_add(1, Ordering::Relaxed)))
    }

    pub(crate) fn path_with(&self, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.path();
        fs::write(&path, bytes)?;
        Ok(path)
    }

    /// A file that can be read and written, and its path.
    pub(crate) fn file_with(&self, bytes: &[u8]) -> Result<(RegisteredFile, PathBuf)> {
        let path = self.path_with(bytes)?;
        Ok((open(&path, 0)?, path))
    }

    /// The same, with `disk` between it and the kernel. It never takes the direct path around that.
    pub(crate) fn file_on(
        &self,
        disk: Arc<impl Interceptor + 'static>,
        bytes: &[u8],
    ) -> Result<(RegisteredFile, PathBuf)> {
        let path = self.path_with(bytes)?;
        let file = internals::file(File::open(&path, OFlags::RDWR)?.with_interceptor(disk));
        Ok((file.with_cache_policy(CachePolicy::Use), path))
    }

    /// A file whose reads and writes wait until its disk allows them.
    pub(crate) fn stalled_file(&self, bytes: &[u8]) -> Result<(RegisteredFile, Arc<SlowDisk>)> {
        let disk = SlowDisk::stalled();
        Ok((self.file_on(disk.clone(), bytes)?.0, disk))
    }

    /// A buffer of [`UNTOUCHED`] bytes.
    pub(crate) fn buffer(&self, len: usize) -> Result<DeviceBuffer<u8>> {
        let buffer = self.gpu.alloc(len)?;
        buffer.fill(UNTOUCHED)?;
        Ok(buffer)
    }

    /// This same case in a process of its own, where [`role`] gives `role`.
    pub(crate) fn child(&self, role: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(harness::CHILD, format!("{}::{}", self.target.name, self.case)).env(ROLE, role);
        Ok(command)
    }
}

/// Ends a case that has passed in a child.
#[derive(Debug, thiserror::Error)]
#[error("it has passed in a child")]
struct PassedInChild;

/// Runs this case in a process of its own. Only that process gets past the `?` after this call.
pub(crate) fn run_alone(fx: &Fixture) -> Outcome {
    if role().is_some() {
        return Ok(());
    }
    passes(&mut fx.child("alone")?)?;
    Err(PassedInChild.into())
}

/// Runs a [child](Fixture::child), and checks that its case passes there.
pub(crate) fn passes(child: &mut Command) -> Outcome {
    let output = child.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    if let Some(reason) = said.strip_prefix(harness::SKIPPED) {
        return Err(Skip(reason.trim().into()).into());
    }
    ensure!(
        output.status.success() && output.stdout.is_empty(),
        "the child ended with {}: {said}",
        output.status
    );
    Ok(())
}

pub(crate) fn kill(mut child: Child) -> Outcome {
    child.kill()?;
    child.wait()?;
    Ok(())
}

/// Whether AMD's real runtime runs on the simulated driver.
pub(crate) fn is_simulated() -> bool {
    std::env::var_os("HIPFILE_SIM").is_some()
}

/// How many threads (`task`) or descriptors (`fd`) this process has.
pub(crate) fn count_own(what: &str) -> usize {
    fs::read_dir(format!("/proc/self/{what}")).map_or(0, Iterator::count)
}

/// Sets one of this process's soft limits.
pub(crate) fn set_limit(resource: Resource, limit: usize) -> Outcome {
    Ok(setrlimit(resource, Rlimit { current: Some(limit as u64), ..getrlimit(resource) })?)
}

pub(crate) fn resident_bytes() -> Result<usize> {
    let sizes = fs::read_to_string("/proc/self/statm")?;
    let pages: usize = sizes.split(' ').nth(1).unwrap_or_default().parse()?;
    Ok(pages * rustix::param::page_size())
}

const ROLE: &str = "HIPFILE_TEST_ROLE";

/// What the parent asked of this process, if it is a [child](Fixture::child).
pub(crate) fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// Opens a file for reading and writing, with more flags.
pub(crate) fn open(path: &Path, flags: i32) -> Result<RegisteredFile> {
    match OpenOptions::new().read(true).write(true).custom_flags(flags).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            Err(Skip("this file system has no O_DIRECT".into()).into())
        }
        file => Ok(RegisteredFile::from_fd(file?)?),
    }
}

/// Drops a file from the page cache.
pub(crate) fn evict(path: &Path) -> Outcome {
    let file = fs::File::open(path)?;
    file.sync_data()?;
    Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
}

/// A small generator, so that a failing case can be run again.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 24) as usize % bound
    }

    pub(crate) fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut numbers: Vec<_> = (0..count).collect();
        (1..count).for_each(|index| numbers.swap(index, self.below(index + 1)));
        numbers
    }
}

/// Bytes that differ with `seed`, in which a misplaced range shows. None is zero or [`UNTOUCHED`].
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    /// The length is prime, so no aligned shift maps the bytes onto themselves.
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = Random(1);
        (0..1_000_003).map(|_| 1 + random.below(0xe0) as u8).collect()
    });
    let mut bytes = Vec::with_capacity(len);
    let mut noise = &NOISE[seed * 7919 % NOISE.len()..];
    while bytes.len() < len {
        bytes.extend_from_slice(&noise[..noise.len().min(len - bytes.len())]);
        noise = &NOISE;
    }
    bytes
}

#[track_caller]
pub(crate) fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap_or(0);
        panic!("byte {at} of {} is {:#x}, not {:#x}", found.len(), found[at], expected[at]);
    }
}

/// Overwrites `buffer`, and checks that a read from the start of `file` then gives `expected`.
#[track_caller]
pub(crate) fn assert_reads(
    file: &RegisteredFile,
    buffer: &DeviceBuffer<u8>,
    expected: &[u8],
) -> Outcome {
    buffer.fill(UNTOUCHED)?;
    file.read_exact_at(buffer, 0)?;
    assert_same(&buffer.to_vec()?, expected);
    Ok(())
}

/// Waits for something that another thread is about to bring about.
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) -> Outcome {
    let start = Instant::now();
    while !holds() {
        ensure!(start.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub(crate) fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Runs `work` on every input at once, each on a thread of its own.
pub(crate) fn on_threads<T: Send>(
    inputs: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Outcome + Sync,
) -> Outcome {
    let work = &work;
    std::thread::scope(|scope| {
        let start = |input| scope.spawn(move || work(input));
        let threads: Vec<_> = inputs.into_iter().map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Each of `firsts` with each of `seconds`.
pub(crate) fn pairs<A: Clone, B: Clone, const N: usize>(
    firsts: impl IntoIterator<Item = A>,
    seconds: [B; N],
) -> impl Iterator<Item = (A, B)> {
    firsts.into_iter().flat_map(move |first| seconds.clone().map(|second| (first.clone(), second)))
}

/// The three ways to run a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    Blocking,
    Background,
    Ordered,
}

pub(crate) const WAYS: [Way; 3] = [Way::Blocking, Way::Background, Way::Ordered];

/// Waits for an ordered request, and checks that its stream says the same of it.
fn ordered(
    stream: &Stream,
    queued: hipfile::Result<hipfile::Completion>,
) -> hipfile::Result<usize> {
    let result = queued.and_then(hipfile::Completion::wait);
    let reported = stream.synchronize();
    assert!(result.is_err() || reported.is_ok(), "{reported:?}");
    result
}

impl Way {
    pub(crate) fn read<'a>(
        self,
        fx: &Fixture,
        file: &RegisteredFile,
        to: impl Destination<'a>,
        offset: usize,
    ) -> hipfile::Result<usize> {
        match self {
            Self::Blocking => file.read_at(to, offset as u64),
            Self::Background => file.read_at_background(to, offset as u64)?.wait(),
            Self::Ordered => ordered(&fx.stream, file.read_at_async(to, offset as u64, &fx.stream)),
        }
    }

    pub(crate) fn write<'a>(
        self,
        fx: &Fixture,
        file: &RegisteredFile,
        from: impl Source<'a>,
        offset: usize,
    ) -> hipfile::Result<usize> {
        match self {
            Self::Blocking => file.write_at(from, offset as u64),
            Self::Background => file.write_at_background(from, offset as u64)?.wait(),
            Self::Ordered => {
                ordered(&fx.stream, file.write_at_async(from, offset as u64, &fx.stream))
            }
        }
    }
}
