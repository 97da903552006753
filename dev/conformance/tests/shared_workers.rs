//! A process's devices share their disk workers. This has a process to itself, to count threads.

use std::fs;

use hipfile::{Device, RegisteredFile, Runtime};

/// The process's threads, less those that have not named themselves yet or are not disk workers.
fn disk_workers() -> anyhow::Result<usize> {
    let mut count = 0;
    for task in fs::read_dir("/proc/self/task")? {
        // A thread may end while the folder is read.
        let name = fs::read_to_string(task?.path().join("comm")).unwrap_or_default();
        count += usize::from(name.trim() == "hipfile-disk");
    }
    Ok(count)
}

#[test]
fn eight_devices_have_the_threads_of_one() -> anyhow::Result<()> {
    const LEN: usize = 8 << 20;
    let file = RegisteredFile::from_fd(tempfile::tempfile()?)?;
    // Settings that differ make devices that differ.
    let open = |number: usize| {
        Device::builder().runtime(Runtime::Host).pinned_limit((8 + number) << 20).open()
    };
    let devices = (0..8).map(open).collect::<Result<Vec<_>, _>>()?;
    for device in &devices {
        device.alloc::<u8>(LEN)?.register()?;
    }
    // More start only once pieces wait for storage.
    assert!(disk_workers()? <= std::thread::available_parallelism()?.get().clamp(4, 16));
    for device in &devices {
        assert_eq!(file.write_at(&device.alloc::<u8>(LEN)?, 0)?, LEN);
    }
    assert_ne!(devices[0], devices[1]);
    assert!((1..=devices[0].settings().workers).contains(&disk_workers()?));
    Ok(())
}
