//! A large batch moves bytes while it is still being planned. This has a process to itself, to set
//! the global `tracing` subscriber, which holds the planning thread after each stretch.

use std::io::Write;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use hipfile::{Backend, Device, Direction, Error, ReadBatch, RegisteredFile};
use hipfile_conformance::observe_tracing;

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_batch_moves_bytes_and_can_be_cancelled_while_it_is_planned() -> anyhow::Result<()> {
    const ENTRIES: usize = 40_000;
    let (started, stretches) = mpsc::channel();
    let (hold, resume) = mpsc::channel::<()>();
    let resume = Mutex::new(resume);
    // This reports each stretch, and then waits until `hold` has been dropped.
    observe_tracing(move |line| {
        if line.starts_with("event") && line.contains("stretch") {
            let _ = started.send(());
            let _ = resume.lock().unwrap().recv();
        }
    });

    let mut scratch = tempfile::tempfile()?;
    scratch.write_all(&[7; ENTRIES])?;
    let file = RegisteredFile::from_fd(scratch)?;
    let gpu = Device::host()?;
    let buffer = gpu.alloc::<u8>(ENTRIES)?;
    let mut batch = ReadBatch::new(&gpu);
    for entry in 0..ENTRIES {
        batch.read_exact_at(&file, buffer.slice(entry..=entry)?, (entry * 7919 % ENTRIES) as u64);
    }
    let read = batch.run_background()?;

    stretches.recv_timeout(PATIENCE)?;
    let deadline = Instant::now() + PATIENCE;
    while gpu.stats().totals(Backend::Staged, Direction::Read).bytes == 0 {
        ensure!(Instant::now() < deadline, "no byte moves while the rest is unplanned");
        thread::sleep(Duration::from_millis(1));
    }
    read.cancel();
    drop(hold);

    let results = read.wait()?;
    assert_eq!(stretches.try_iter().count(), 3, "these stretches came after the cancellation");
    let arrived = results.iter().filter(Result::is_ok).count();
    assert!((1..ENTRIES / 3).contains(&arrived), "{arrived} entries arrived");
    for (result, byte) in results.iter().zip(buffer.to_vec()?) {
        match result {
            Ok(count) => assert_eq!((count, byte), (1, 7)),
            Err(error) => {
                assert!(matches!(error.root_cause(), Error::Cancelled), "{error}");
                assert_eq!(byte, 0);
            }
        }
    }
    Ok(())
}
