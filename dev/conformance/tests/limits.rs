//! The limits of docs/guarantees.md that are the same on every runtime.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Result, ensure};
use hipfile::{Device, Error, ReadBatch, RegisteredFile, Runtime};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::NamedTempFile;

const MIB: usize = 1 << 20;

fn file_with(bytes: &[u8]) -> Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    Ok(file)
}

/// Whether a POSIX lock is held on `file`. Unlike `F_GETLK`, this sees the process's own locks.
fn is_locked(file: &File) -> Result<bool> {
    // SAFETY: `flock` is plain integers, and zeros make its range the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as libc::c_short;
    // SAFETY: the descriptor is open, and this command takes a pointer to a `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &raw mut lock) };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(lock.l_type != libc::F_UNLCK as libc::c_short)
}

#[test]
fn posix_locks_last_until_the_file_is_closed() -> Result<()> {
    const ROWS: usize = 512;
    const ROW_BYTES: usize = 4096;
    const PITCH: usize = 4 * ROW_BYTES;
    let scratch = file_with(&vec![1; ROWS * PITCH])?;
    fcntl_lock(&scratch, FlockOperation::LockExclusive)?;

    // Many small reads make the workers open more descriptors, and none of those may close yet.
    let file = RegisteredFile::open(&scratch)?;
    let buffer = Device::host()?.alloc::<u8>(ROWS * ROW_BYTES)?;
    file.read_strided_at(&buffer, 0, ROW_BYTES, PITCH as u64)?;
    assert!(is_locked(scratch.as_file())?);

    // No worker has used this one, so it closes as it is dropped.
    drop(RegisteredFile::open(&scratch)?);
    assert!(!is_locked(scratch.as_file())?);
    Ok(())
}

#[test]
fn opening_a_model_keeps_posix_locks() -> Result<()> {
    let scratch = file_with(b"\x02\0\0\0\0\0\0\0{}")?;
    fcntl_lock(&scratch, FlockOperation::LockExclusive)?;
    let _model = hipfile::safetensors::Model::open(&scratch)?;
    assert!(is_locked(scratch.as_file())?);
    Ok(())
}

#[test]
fn a_file_in_proc_reads_as_empty_or_whole() -> Result<()> {
    const PATH: &str = "/proc/version";
    let text = fs::read(PATH)?;
    let file = RegisteredFile::open(PATH)?;
    assert!(!text.is_empty());
    assert_eq!(file.len()?, 0);

    let gpu = Device::host()?;
    for len in [4096, MIB] {
        let buffer = gpu.alloc::<u8>(len)?;
        let count = file.read_at(&buffer, 0)?;
        let found = buffer.slice(..count)?.to_vec()?;
        assert!(found.is_empty() || found == text, "a read of {len} bytes gave {found:?}");
    }
    Ok(())
}

#[test]
fn a_write_past_the_size_limit_raises_sigxfsz() -> Result<()> {
    // The signal ends the process, so this test runs itself again, with the write's size here.
    const CHILD: &str = "HIPFILE_TEST_WRITE_BYTES";
    if let Ok(len) = std::env::var(CHILD) {
        let file = RegisteredFile::from_fd(tempfile::tempfile()?)?;
        let buffer = Device::host()?.alloc::<u8>(len.parse()?)?;
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        setrlimit(Resource::Fsize, Rlimit { current: Some(100), maximum: Some(100) })?;
        // SAFETY: the default action runs no code of ours. The parent may have had it ignored.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_DFL) };
        file.write_at(&buffer, 0)?;
        return Ok(());
    }

    // The caller's thread makes the small write, and workers make the large one.
    for len in [4096, 8 * MIB] {
        let child = Command::new(std::env::current_exe()?)
            .args(["--exact", "a_write_past_the_size_limit_raises_sigxfsz"])
            .env(CHILD, len.to_string())
            .output()?;
        assert_eq!(child.status.signal(), Some(libc::SIGXFSZ), "{len} bytes: {child:?}");
    }
    Ok(())
}

#[test]
fn an_entry_past_the_most_ranges_fails_alone() -> Result<()> {
    const MOST_RANGES: usize = 1 << 26;
    let scratch = file_with(b"data")?;
    let file = RegisteredFile::open(&scratch)?;
    let gpu = Device::host()?;
    let word = gpu.alloc::<u8>(4)?;
    let column = gpu.alloc::<u8>(MOST_RANGES)?;

    // The column's one-byte rows would just fit, but the first entry is a range too.
    let mut batch = ReadBatch::new(&gpu);
    let within = batch.read_exact_at(&file, &word, 0);
    let past = batch.read_strided_at(&file, &column, 0, 1, 2);
    let results = batch.run()?;

    assert_eq!(results.get(within).transpose()?, Some(4));
    assert_eq!(word.to_vec()?, b"data");
    let error = results.get(past).expect("the entry has a result").unwrap_err();
    assert!(matches!(error.root_cause(), Error::Invalid { .. }), "{error}");
    assert!(error.to_string().contains(&MOST_RANGES.to_string()), "{error}");
    Ok(())
}

#[test]
fn settings_are_taken_up_to_their_bounds() -> Result<()> {
    let host = || Device::builder().runtime(Runtime::Host);
    for within in [host().workers(1), host().workers(256), host().pinned_limit(8 * MIB)] {
        within.open()?;
    }
    for past in [host().workers(0), host().workers(257), host().pinned_limit(8 * MIB - 1)] {
        let opened = past.clone().open();
        assert!(matches!(opened, Err(Error::Invalid { .. })), "{past:?} gave {opened:?}");
    }
    Ok(())
}

#[test]
fn only_a_stream_passes_a_failure_on() -> Result<()> {
    let gpu = Device::host()?;
    let stream = gpu.stream()?;
    let buffer = gpu.alloc::<u8>(4096)?;
    let empty = RegisteredFile::from_fd(tempfile::tempfile()?)?;
    let target = RegisteredFile::from_fd(tempfile::tempfile()?)?;

    let read = empty.read_exact_at_async(&buffer, 0, &stream)?;
    assert_eq!(target.write_at(&buffer, 0)?, 4096);
    assert_eq!(target.write_at_background(&buffer, 0)?.wait()?, 4096);
    let ordered = target.write_at_async(&buffer, 0, &stream)?;

    assert!(matches!(read.wait().unwrap_err().root_cause(), Error::UnexpectedEof));
    assert!(matches!(ordered.wait().unwrap_err().root_cause(), Error::Poisoned(_)));
    Ok(())
}
