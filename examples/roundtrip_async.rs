//! A file goes to the GPU and back to another file, in order on the default stream, with one wait.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use hipfile::{Device, RegisteredFile, Runtime};
use twox_hash::XxHash64;

const USAGE: &str = "usage: roundtrip_async [READ_FILE WRITE_FILE [GPUID]]

Both files are overwritten: READ_FILE with a 1 MiB pattern, and WRITE_FILE with its copy.
With no arguments, temporary files are used. GPUID defaults to 0.";

const PAYLOAD: usize = 1 << 20;

/// What is transferred: the payload in whole blocks.
const PADDED: usize = PAYLOAD.next_multiple_of(4096);

fn open_direct(path: &Path, options: &mut OpenOptions) -> Result<RegisteredFile> {
    let file = match options.custom_flags(libc::O_DIRECT).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            eprintln!(
                "{} is on a file system with no O_DIRECT; opening it without",
                path.display()
            );
            options.custom_flags(0).open(path)
        }
        other => other,
    };
    Ok(RegisteredFile::from_fd(file.with_context(|| format!("cannot open {path:?}"))?)?)
}

fn round_trip(read_path: &Path, write_path: &Path, index: usize) -> Result<()> {
    let gpu = Device::builder().index(index).allow_host(true).open()?;
    if gpu.runtime() == Runtime::Host {
        eprintln!("no GPU in use: running on the host device");
    }

    for path in [read_path, write_path] {
        // Opening a pipe would block, and writing to a disk would destroy it.
        ensure!(
            fs::metadata(path).is_ok_and(|found| found.is_file()) || !path.exists(),
            "{path:?} is not a regular file"
        );
    }
    let pattern: Vec<u8> = (0..PADDED).map(|index| (index % 251) as u8).collect();
    fs::write(read_path, pattern).with_context(|| format!("cannot write {read_path:?}"))?;
    ensure!(!same_file(read_path, write_path), "READ_FILE and WRITE_FILE are the same file");

    let stream = gpu.default_stream();
    let buffer = gpu.alloc::<u8>(PADDED)?;
    buffer.fill_async(0, &stream)?;
    buffer.register()?;

    let source = open_direct(read_path, OpenOptions::new().read(true))?;
    let target = open_direct(
        write_path,
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o644),
    )?;
    let read = source.read_at_async(&buffer, 0, &stream)?;
    let write = target.write_at_async(&buffer, 0, &stream)?;
    stream.synchronize()?;
    let (read, written) = (read.wait()?, write.wait()?);
    ensure!(
        (read, written) == (PADDED, PADDED),
        "read {read} and wrote {written} of {PADDED} bytes"
    );

    target.set_len(PAYLOAD as u64)?;
    drop((source, target));

    let hash = |bytes: &[u8]| XxHash64::oneshot(0, bytes);
    let expected = hash(fs::read(read_path)?.get(..PAYLOAD).context("READ_FILE has shrunk")?);
    ensure!(expected == hash(&fs::read(write_path)?), "the files differ");
    println!(
        "OK  {} == {}  ({PAYLOAD} bytes, hash {expected:#018x})",
        read_path.display(),
        write_path.display()
    );
    Ok(())
}

fn same_file(a: &Path, b: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    identity(a) == identity(b)
}

fn main() -> ExitCode {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let result = match &arguments[..] {
        _ if arguments
            .iter()
            .any(|argument| matches!(argument.to_str(), Some("-h" | "--help"))) =>
        {
            println!("{USAGE}");
            Ok(())
        }
        [] => tempfile::tempdir().context("cannot make a temporary folder").and_then(|folder| {
            round_trip(&folder.path().join("read.bin"), &folder.path().join("write.bin"), 0)
        }),
        [read, write] => round_trip(read, write, 0),
        [read, write, id] => match id.to_str().and_then(|id| id.parse().ok()) {
            Some(index) => round_trip(read, write, index),
            None => Err(anyhow::anyhow!("GPUID must be a number from 0 up, not {id:?}")),
        },
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    result.map_or_else(
        |error| {
            match error.downcast_ref::<hipfile::Error>() {
                // Its one sentence already names its causes.
                Some(sentence) => eprintln!("error: {sentence}"),
                None => eprintln!("error: {error:#}"),
            }
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
