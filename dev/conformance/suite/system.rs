//! Real faults: limits, filters, fork, exit and kill, each in a child process of its own.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hipfile::internals::core::base::HostBytes;
use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use hipfile::safetensors::{Checkpoint, Dtype, Model};
use hipfile::{Backend, CachePolicy, Direction, Error, RegisteredFile};
use rustix::process::Resource;
use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::support::*;

/// Writes a large, unaligned range each way, and reads it back from the disk.
pub(crate) fn round_trips(fx: &Fixture, file: &RegisteredFile) -> Outcome {
    let data = pattern(1, 5 * MIB + 1);
    for way in WAYS {
        let (source, target) = (fx.gpu.alloc_from(&data)?, fx.buffer(data.len())?);
        file.set_len(0)?;
        way.write(fx, file, &source, 0)?;
        assert_eq!(way.read(fx, file, &target, 0)?, data.len());
        assert_same(&target.to_vec()?, &data);
    }
    Ok(())
}

pub fn a_size_limit_gives_an_error_with_the_bytes_done(fx: &Fixture) -> Outcome {
    const LIMIT: usize = 3 * MIB + 100;
    run_alone(fx)?;
    let (gpu, data) = (fx.device_with_workers(8)?, pattern(2, 9 * MIB));
    let (buffer, wide, saved) =
        (fx.gpu.alloc_from(&data)?, gpu.alloc_from(&data)?, fx.path_with(b"the old checkpoint")?);
    // SAFETY: ignoring a signal runs no code. It is the program's to choose, as with `pwrite`.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    set_limit(Resource::Fsize, LIMIT)?;
    let check = |result: hipfile::Result<usize>, path| {
        let error = assert_fails!(result, Error::Os { .. }, "cannot write 9437184 bytes");
        assert_eq!(error.bytes_done(), LIMIT, "{error}");
        assert_eq!(error.raw_os_error(), Some(libc::EFBIG), "{error}");
        assert_same(&fs::read(path).unwrap()[..error.bytes_done()], &data[..error.bytes_done()]);
    };
    for way in WAYS {
        let (file, path) = fx.file_with(&[])?;
        check(way.write(fx, &file, &buffer, 0), path);
        assert_eq!(fx.gpu.stats().totals(Backend::Direct, Direction::Write).bytes, 0);
    }
    let (file, path) = fx.file_with(&[])?;
    check(file.with_cache_policy(CachePolicy::Use).write_at(&wide, 0), path);

    let (mut checkpoint, files) = (Checkpoint::new(&fx.gpu), fs::read_dir(fx.folder())?.count());
    checkpoint.add("weight", Dtype::U8, &[data.len()], &buffer)?;
    assert_fails!(checkpoint.save(&saved), Error::Os { .. }, "cannot save");
    assert_eq!(fs::read(saved)?, b"the old checkpoint");
    assert_eq!(fs::read_dir(fx.folder())?.count(), files);
    Ok(())
}

pub fn transfers_go_on_with_no_descriptor_to_spare(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let (file, path) = fx.file_with(&[])?;
    // A GPU driver needs descriptors of its own to start things, so let it do that first.
    round_trips(fx, &fx.file_with(&[])?.0)?;
    set_limit(Resource::Nofile, 256)?;
    let hoard: Vec<_> = std::iter::from_fn(|| File::open(&path).ok()).collect();
    assert_fails!(RegisteredFile::open(&path), Error::Os { .. }, "Too many open files");
    round_trips(fx, &file)?;
    drop(hoard);
    round_trips(fx, &file)
}

pub fn transfers_go_on_with_no_lockable_memory(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    set_limit(Resource::Memlock, 0)?;
    round_trips(fx, &fx.file_with(&[])?.0)?;
    crate::batches::cold_small_ranges_arrive(fx)
}

pub fn a_file_cut_short_during_a_read_is_an_error(fx: &Fixture) -> Outcome {
    for way in WAYS {
        let (disk, data) = (SlowDisk::stalled(), pattern(3, 4 * MIB));
        let ((file, path), buffer) = (fx.file_on(disk.clone(), &data)?, fx.buffer(data.len())?);
        let result = std::thread::scope(|scope| {
            let read = scope.spawn(|| way.read(fx, &file, &buffer, 0));
            eventually("the read has started", || disk.calls.load(SeqCst) > 0)?;
            File::options().write(true).open(path)?.set_len(MIB as u64 + 7)?;
            disk.resume();
            anyhow::Ok(read.join().unwrap())
        })?;
        assert_eq!(assert_fails!(result, Error::FileShrank).bytes_done(), MIB + 7);
        assert_same(&buffer.to_vec()?[..MIB + 7], &data[..MIB + 7]);
    }
    Ok(())
}

/// Makes these system calls fail with `errno` in this process, where the rules, if any, match.
fn deny(calls: impl IntoIterator<Item = (i64, Vec<SeccompRule>)>, errno: i32) -> Outcome {
    let (allow, fail) = (SeccompAction::Allow, SeccompAction::Errno(errno as u32));
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(calls.into_iter().collect(), allow, fail, architecture)?;
    let program = seccompiler::BpfProgram::try_from(filter)?;
    skip_unless(seccompiler::apply_filter_all_threads(&program).is_ok(), "seccomp is not available")
}

pub fn threads_take_over_where_io_uring_is_denied(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    // The first workers have rings and lose the use of them. Later ones never get any.
    crate::batches::cold_small_ranges_arrive(fx)?;
    let calls = [libc::SYS_io_uring_enter, libc::SYS_io_uring_setup, libc::SYS_process_vm_readv];
    deny(calls.map(|call| (call, vec![])), libc::EPERM)?;
    crate::batches::cold_small_ranges_arrive(fx)?;
    crate::files::many_workers_extend_a_file_through_the_page_cache(fx)
}

pub fn a_file_system_that_refuses_o_direct_is_buffered(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let direct = libc::O_DIRECT as u64;
    let has_flag = |argument| {
        let masked = SeccompCmpOp::MaskedEq(direct);
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, masked, direct)?;
        SeccompRule::new(vec![condition])
    };
    #[cfg(target_arch = "x86_64")]
    deny([(libc::SYS_open, vec![has_flag(1)?])], libc::EINVAL)?;
    deny([(libc::SYS_openat, vec![has_flag(2)?])], libc::EINVAL)?;
    let (file, path) = fx.file_with(&[])?;
    assert!(open(&path, libc::O_DIRECT).is_err());
    round_trips(fx, &file.with_cache_policy(CachePolicy::Bypass))
}

pub fn a_hundred_thousand_opens_leak_no_descriptor(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let (path, buffer) = (fx.path_with(&pattern(4, 8192))?, fx.buffer(4096)?);
    let read = |file: RegisteredFile, round: usize| {
        WAYS[round % 3].read(fx, &file.with_cache_policy(CachePolicy::Bypass), &buffer, 0)
    };
    (0..3).try_for_each(|round| read(RegisteredFile::open(&path)?, round).map(drop))?;
    let before = count_own("fd");
    for round in 0..25_000 {
        let files = [RegisteredFile::open(&path)?, open(&path, libc::O_DIRECT)?];
        assert!(RegisteredFile::open(fx.folder()).is_err());
        assert!(RegisteredFile::open(fx.folder().join("absent")).is_err());
        files
            .into_iter()
            .filter(|_| round % 100 == 0)
            .try_for_each(|file| read(file, round).map(drop))?;
    }
    eventually("every descriptor is closed", || count_own("fd") <= before)
}

pub fn a_file_can_be_descriptor_zero(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let path = fx.path_with(&[])?;
    // SAFETY: nothing in this process reads standard input.
    unsafe { libc::close(0) };
    let own = File::options().read(true).write(true).open(&path)?;
    assert_eq!(own.as_raw_fd(), 0);
    round_trips(fx, &RegisteredFile::duplicate(&own)?)?;
    assert!(own.metadata()?.len() > 0, "it is still open");
    let file = RegisteredFile::from_fd(own)?;
    assert_eq!(file.as_fd().as_raw_fd(), 0);
    round_trips(fx, &file)
}

pub fn use_after_fork_is_an_error_and_never_a_hang(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let (disk, data) = (SlowDisk::stalled(), pattern(5, MIB));
    let ((file, _), buffer, stream) =
        (fx.file_on(disk.clone(), &data)?, fx.buffer(MIB)?, fx.gpu.stream()?);
    let (pinned, event) = (fx.gpu.alloc_pinned::<u8>(8)?, fx.gpu.event()?);
    let pending = file.read_at_async(&buffer, 0, &stream)?;
    // SAFETY: the child only calls the library under test, and then exits without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        pending.cancel();
        let results = [
            pending.wait().map(drop),
            file.read_at(&buffer, 0).map(drop),
            file.read_at_async(&buffer, 0, &stream).map(drop),
            file.write_at_background(&buffer, 0).map(drop),
            file.sync_data(),
            buffer.fill(0),
            buffer.to_vec().map(drop),
            pinned.as_slice().map(drop),
            event.record(&stream),
            stream.synchronize(),
            fx.gpu.synchronize(),
            fx.gpu.alloc::<u8>(1).map(drop),
            hipfile::Device::auto().map(drop),
        ];
        let refused = results.iter().all(
            |result| matches!(result, Err(error) if matches!(error.root_cause(), Error::Forked)),
        );
        drop((file, buffer, stream, pinned, event));
        std::process::exit(i32::from(!refused));
    }
    let mut status = -1;
    // SAFETY: the output is a live integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    disk.resume();
    pending.wait()?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

/// A disk that notes where in memory its reads go.
#[derive(Debug, Default)]
struct SpyingDisk(std::sync::Mutex<Vec<usize>>);

impl Interceptor for SpyingDisk {
    fn admit(&self, _: Method, run: Run<'_>) -> std::io::Result<Admission> {
        if let HostBytes::Destination(bytes) = run.bytes {
            self.0.lock().unwrap().push(bytes.address().0);
        }
        Ok(Admission::Make(run.bytes.size()))
    }
}

/// Inherited pages become copy-on-write. AMD's driver then stops the GPU and copies them, and a
/// read in flight lands in the old ones.
pub fn a_forked_child_inherits_no_memory_that_a_disk_writes_to(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let disk = Arc::new(SpyingDisk::default());
    let data = pattern(7, 9 * MIB);
    let (file, _) = fx.file_on(disk.clone(), &data)?;
    let buffer = fx.buffer(data.len())?;
    let mut pinned = fx.gpu.alloc_pinned::<u8>(MIB)?;
    for way in WAYS {
        way.read(fx, &file, &buffer, 0)?;
        way.read(fx, &file, buffer.slice(..4096)?, 0)?;
        way.read(fx, &file, &mut pinned, 0)?;
    }
    let addresses = disk.0.lock().unwrap().clone();
    let page = rustix::param::page_size();
    // SAFETY: the call changes nothing, and fails for a page that is not mapped.
    let is_mapped = |address: &usize| unsafe {
        libc::msync((address / page * page) as _, page, libc::MS_ASYNC) == 0
    };
    assert!(addresses.len() >= 9 && addresses.iter().all(is_mapped));

    buffer.fill(0)?;
    let read = file.read_exact_at_background(&buffer, 0)?;
    // SAFETY: the child only makes system calls.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: this ends the child without running any of its parent's code.
        unsafe { libc::_exit(addresses.iter().any(is_mapped).into()) };
    }
    let mut status = -1;
    // SAFETY: the output is a live integer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    read.wait()?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

/// Whether nothing was printed but the warning that HIP 6.4 gives any program with live streams.
fn is_silent(stderr: &[u8]) -> bool {
    let is_hips = |line: &str| line.contains("Resource leak detected by SharedSignalPool");
    String::from_utf8_lossy(stderr).lines().all(is_hips)
}

pub fn exit_with_work_in_flight_is_clean_and_silent(fx: &Fixture) -> Outcome {
    let Some(path) = role() else {
        let path = fx.path_with(&pattern(6, 16 * MIB))?;
        for _ in 0..3 {
            let output = fx.child(path.to_str().unwrap())?.current_dir(fx.folder()).output()?;
            assert!(output.status.success(), "{output:?}");
            assert!(output.stdout.is_empty() && is_silent(&output.stderr), "{output:?}");
        }
        assert_eq!(fs::read_dir(fx.folder())?.count(), 1, "no log file is left");
        return Ok(());
    };
    fs::remove_dir(fx.folder())?;
    let file = open(path.as_ref(), 0)?;
    for _ in 0..4 {
        let (buffer, stream) = (fx.gpu.alloc::<u8>(16 * MIB)?, fx.gpu.stream()?);
        file.read_at_async(&buffer, 0, &stream)?;
        file.write_at_background(&buffer, 0)?;
        file.read_at_background(&fx.gpu.alloc::<u8>(16 * MIB)?, 0)?;
    }
    std::process::exit(0)
}

pub fn a_killed_checkpoint_leaves_a_whole_file(fx: &Fixture) -> Outcome {
    const LEN: usize = 12 * MIB;
    fx.only_once_per_runtime()?;
    if let Some(path) = role() {
        fs::remove_dir(fx.folder())?;
        let weight = fx.gpu.alloc::<u8>(LEN)?;
        for step in (1..=255).cycle() {
            weight.fill(step)?;
            let mut checkpoint = Checkpoint::new(&fx.gpu);
            checkpoint.set_metadata("step", step.to_string());
            checkpoint.add("weight", Dtype::U8, &[LEN], &weight)?;
            checkpoint.save(&path)?;
        }
    }
    for delay in [0, 3, 7, 13] {
        let path = fx.path();
        let child = fx.child(path.to_str().unwrap())?.spawn()?;
        eventually("a first checkpoint is there", || path.exists())?;
        std::thread::sleep(Duration::from_millis(delay));
        kill(child)?;
        let model = Model::open(&path)?;
        let step = model.metadata()["step"].parse()?;
        assert_same(&model.load(&fx.gpu)?["weight"].data().to_vec()?, &vec![step; LEN]);
    }
    Ok(())
}

pub fn too_many_background_requests_are_refused(fx: &Fixture) -> Outcome {
    skip_unless(fx.target.name == "host", "the limit is the same everywhere")?;
    const LIMIT: usize = 1 << 16;
    let (file, disk) = fx.stalled_file(&[1])?;
    let mut pinned = fx.gpu.alloc_pinned::<u8>(LIMIT + 1)?;
    let all = pinned.slice_mut(..)?;
    let read = |at: usize| file.read_at_background(all.slice(at..=at)?, 0);
    (0..LIMIT).try_for_each(|at| read(at).map(drop))?;
    assert_fails!(read(LIMIT), Error::Busy { limit: LIMIT, .. });
    disk.resume();
    fx.gpu.synchronize()?;
    read(LIMIT)?.wait()?;
    assert_same(pinned.as_slice()?, &vec![1; LIMIT + 1]);
    Ok(())
}

pub fn an_idle_device_has_no_thread_awake(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    round_trips(fx, &fx.file_with(&[])?.0)?;
    // A thread that is never scheduled has counts of context switches that never change.
    let ours = || {
        let statuses = fs::read_dir("/proc/self/task")
            .unwrap()
            .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
        let telling = |status: String| {
            status
                .lines()
                .filter(|line| line.starts_with("State") || line.contains("ctxt_switches"))
                .collect::<String>()
        };
        statuses
            .filter(|status| status.starts_with("Name:\thipfile-"))
            .map(telling)
            .collect::<Vec<_>>()
    };
    eventually("our threads all sleep", || {
        let before = ours();
        std::thread::sleep(Duration::from_millis(300));
        before.len() >= 3
            && before.iter().all(|thread| thread.contains("sleeping"))
            && before == ours()
    })
}
