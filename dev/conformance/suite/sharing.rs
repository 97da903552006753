//! The library as one tenant of a process: descriptors, signals, memory and settings.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use hipfile::safetensors::{Checkpoint, Dtype, Model};
use hipfile::{CachePolicy, Device, Error, RegisteredFile, Runtime};
use rustix::process::Resource;
use serde_json::json;

use crate::safetensors::{bytes_of, file_of, framed, write_index};
use crate::support::*;
use crate::system::round_trips;

/// How many of this process's descriptors are open on `path`.
fn descriptors_of(path: &Path) -> Result<usize> {
    let path = path.canonicalize()?;
    let links = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(links.filter(|link| fs::read_link(link.path()).is_ok_and(|target| target == path)).count())
}

pub fn many_open_files_leave_the_program_its_descriptors(fx: &Fixture) -> Outcome {
    const FILES: usize = 600;
    const LIMIT: usize = 1024;
    run_alone(fx)?;
    let data = pattern(1, 512 * KIB);
    let path = fx.path_with(&data)?;
    // This skips the case where there is no `O_DIRECT`.
    drop(open(&path, libc::O_DIRECT)?);
    set_limit(Resource::Nofile, LIMIT)?;
    let buffer = fx.buffer(data.len())?;

    // The second round shows that closed files give their share back.
    for _ in 0..2 {
        let mut files = Vec::new();
        for _ in 0..FILES {
            let file = RegisteredFile::open(&path)?.with_cache_policy(CachePolicy::Bypass);
            assert_reads(&file, &buffer, &data)?;
            files.push(file);
        }
        assert_eq!(descriptors_of(&path)?, FILES + LIMIT / 8);
        File::open(&path)?;
        drop(files);
        eventually("the files are closed", || descriptors_of(&path).is_ok_and(|count| count == 0))?;
    }
    Ok(())
}

pub fn a_model_with_more_shards_than_descriptors_loads(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let names: Vec<_> = (100..500).map(|number| format!("shard-{number}")).collect();
    let mut weight_map = json!({});
    for name in &names {
        fs::write(fx.folder().join(name), file_of(&[(name, "U8", &[5000])]))?;
        weight_map[name] = json!(name);
    }
    write_index(fx.folder(), weight_map)?;
    set_limit(Resource::Nofile, 256)?;

    std::env::set_current_dir(fx.folder())?;
    let model = Model::open(".")?;
    std::env::set_current_dir("/")?;
    // The first shards are kept open, and so outlive their names.
    fs::remove_file(fx.folder().join(&names[1]))?;
    let tensors = model.load(&fx.gpu)?;
    for name in &names {
        assert_same(&tensors[name].data().to_vec()?, &bytes_of((name, "U8", &[5000])));
    }

    let last = names.last().unwrap();
    let other = fx.path_with(&file_of(&[(last, "I8", &[5000])]))?;
    fs::rename(other, fx.folder().join(last))?;
    assert_invalid!(model.load(&fx.gpu), last, "has changed");
    Ok(())
}

pub fn a_block_device_is_read_with_no_descriptor_to_spare(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    run_alone(fx)?;
    let data = pattern(2, MIB);
    let backing = fx.path_with(&data)?;
    let attached = Command::new("losetup").args(["--find", "--show"]).arg(&backing).output();
    let Some(attached) = attached.ok().filter(|output| output.status.success()) else {
        return skip_unless(false, "needs leave to make a loop device");
    };
    let device = PathBuf::from(String::from_utf8(attached.stdout)?.trim());
    let file = RegisteredFile::open(&device);
    // The kernel puts this off until the device is closed.
    Command::new("losetup").arg("--detach").arg(&device).status()?;
    let file = file?;
    let buffer = fx.buffer(2 * MIB)?;
    round_trips(fx, &fx.file_with(&[])?.0)?;

    set_limit(Resource::Nofile, 256)?;
    let _hoard: Vec<_> = std::iter::from_fn(|| File::open(&backing).ok()).collect();
    assert_eq!(file.len()?, MIB as u64);
    assert_eq!(file.read_at(&buffer, 0)?, MIB);
    assert_same(&buffer.slice(..MIB)?.to_vec()?, &data);
    Ok(())
}

pub fn a_file_is_closed_once_reported_and_dropped(fx: &Fixture) -> Outcome {
    let buffer = fx.buffer(MIB)?;
    let path = fx.path();
    for round in 0..50 {
        for way in WAYS {
            let file = RegisteredFile::open_or_create(&path)?;
            let is_write = round % 2 == 0;
            // The completion outlives the file, and no stream is synchronised.
            let completion = match (way, is_write) {
                (Way::Blocking, true) => file.write_at(&buffer, 0).map(|_| None),
                (Way::Blocking, false) => file.read_at(&buffer, 0).map(|_| None),
                (Way::Background, true) => file.write_at_background(&buffer, 0).map(Some),
                (Way::Background, false) => file.read_at_background(&buffer, 0).map(Some),
                (Way::Ordered, true) => file.write_at_async(&buffer, 0, &fx.stream).map(Some),
                (Way::Ordered, false) => file.read_at_async(&buffer, 0, &fx.stream).map(Some),
            }?;
            if let Some(completion) = &completion {
                let report = completion.wait_timeout(std::time::Duration::from_secs(60));
                assert_eq!(report.transpose()?, Some(MIB));
            }
            drop(file);
            assert_eq!(descriptors_of(&path)?, 0, "{way:?} in round {round}");
        }
    }
    Ok(())
}

/// Says whether the thread with this folder in `/proc` blocks a signal.
fn signal_mask(thread: &Path) -> Option<impl Fn(i32) -> bool + use<>> {
    let status = fs::read_to_string(thread.join("status")).ok()?;
    let digits = status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?;
    let mask = u64::from_str_radix(digits.trim(), 16).ok()?;
    Some(move |signal: i32| mask >> (signal - 1) & 1 == 1)
}

pub fn our_threads_block_the_programs_signals(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    round_trips(fx, &fx.file_with(&[])?.0)?;
    let handled = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGCHLD, libc::SIGRTMIN()];
    let mut checked = 0;
    for thread in fs::read_dir("/proc/self/task")? {
        let thread = thread?.path();
        // These kinds of thread last as long as the device, so none is caught while it ends.
        let name = fs::read_to_string(thread.join("comm")).unwrap_or_default();
        if ["hipfile-disk", "hipfile-pump", "hipfile-watch"].contains(&name.trim()) {
            let blocks = signal_mask(&thread).unwrap();
            assert!(handled.into_iter().all(&blocks), "{name}");
            let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGXFSZ];
            assert!(!faults.into_iter().any(&blocks), "{name}");
            checked += 1;
        }
    }
    assert!(checked > 0);
    let caller_blocks = signal_mask("/proc/thread-self".as_ref()).unwrap();
    assert!(!caller_blocks(libc::SIGTERM));
    Ok(())
}

pub fn blocks_of_a_pinned_buffer_are_independent(fx: &Fixture) -> Outcome {
    const BLOCK: usize = 300 * KIB + 1;
    let data = pattern(3, 3 * BLOCK + 7);
    let mut whole = fx.gpu.alloc_pinned::<u8>(data.len())?;
    let (file, _) = fx.file_with(&data)?;
    // A read from before the split is still waited for.
    std::mem::forget(file.read_exact_at_background(&mut whole, 0)?);
    let mut blocks = whole.into_blocks(BLOCK)?;
    assert_eq!(blocks.len(), 4);
    for (block, expected) in blocks.iter().zip(data.chunks(BLOCK)) {
        assert_same(block.as_slice()?, expected);
    }

    let fresh = pattern(4, BLOCK);
    let (stalled, disk) = fx.stalled_file(&fresh)?;
    let mut filling = blocks.remove(1);
    std::mem::forget(stalled.read_exact_at_background(&mut filling, 0)?);
    blocks[0].as_mut_slice()?.fill(1);
    file.read_exact_at(&mut blocks[2], 0)?;
    assert_same(blocks[1].as_slice()?, &data[2 * BLOCK..3 * BLOCK]);
    assert_same(blocks[2].as_slice()?, &data[..7]);

    drop(blocks);
    let reader = std::thread::spawn(move || filling.as_slice().map(<[u8]>::to_vec));
    disk.resume();
    assert_same(&reader.join().unwrap()?, &fresh);

    assert_invalid!(fx.gpu.alloc_pinned::<u8>(1)?.into_blocks(0), "is 0");
    assert_eq!(fx.gpu.alloc_host::<u32>(5)?.into_blocks(usize::MAX)?[0].len(), 5);
    assert_eq!(fx.gpu.alloc_host::<u32>(5)?.into_blocks(2)?[2].len(), 1);
    assert!(fx.gpu.alloc_pinned::<u8>(0)?.into_blocks(1)?.is_empty());
    Ok(())
}

pub fn a_file_is_opened_for_writing_without_being_emptied(fx: &Fixture) -> Outcome {
    let path = fx.path();
    RegisteredFile::open_or_create(&path)?.write_at(&fx.gpu.alloc_from(b"first")?, 0)?;
    let file = RegisteredFile::open_or_create(&path)?;
    file.write_at(&fx.gpu.alloc_from(b"ma")?, 3)?;
    assert_reads(&file, &fx.buffer(5)?, b"firma")?;
    assert_fails!(RegisteredFile::open_or_create(fx.folder()), Error::NotAFile { .. });
    Ok(())
}

pub fn the_environment_sets_workers_and_the_pinned_limit(fx: &Fixture) -> Outcome {
    if role().is_none() {
        let variables = [("HIPFILE_WORKERS", "3"), ("HIPFILE_PINNED_LIMIT", "0.5 GB")];
        return passes(fx.child("alone")?.envs(variables));
    }
    let builder = Device::builder().runtime(Runtime::Host);
    let inherited = builder.clone().open()?.settings();
    assert_eq!((inherited.workers, inherited.pinned_limit), (3, 500_000_000));
    let explicit = builder.workers(5).pinned_limit(9 * MIB).open()?.settings();
    assert_eq!((explicit.workers, explicit.pinned_limit), (5, 9 * MIB));
    Ok(())
}

pub fn input_that_memory_cannot_hold_is_an_error(fx: &Fixture) -> Outcome {
    const MOST_ROWS: usize = 1 << 26;
    skip_unless(fx.target.name == "host", "a GPU's driver needs more address space")?;
    run_alone(fx)?;
    let json = format!(r#"{{"a":[{}0]}}"#, "0,".repeat(49_000_000));
    let models = [fx.path_with(&framed(&json, &[]))?, fx.path_with(json.as_bytes())?];
    drop(json);
    let (file, _) = fx.file_with(&[])?;
    file.set_len(2 * MOST_ROWS as u64)?;
    let column = fx.gpu.alloc::<u8>(MOST_ROWS)?;
    let host = fx.gpu.alloc_host::<u8>(MOST_ROWS)?;

    let sizes = fs::read_to_string("/proc/self/statm")?;
    let pages: usize = sizes.split(' ').next().unwrap().parse()?;
    set_limit(Resource::As, pages * rustix::param::page_size() + (1 << 30))?;
    for model in models {
        assert_fails!(Model::open(model), Error::OutOfMemory { .. }, "JSON");
    }
    assert_fails!(file.read_strided_at(&column, 0, 1, 2), Error::OutOfMemory { .. }, "rows");
    assert_fails!(host.into_blocks(1), Error::OutOfMemory { .. }, "blocks");
    file.read_strided_at(column.slice(..100_000)?, 0, 1, 2)?;
    Ok(())
}

pub fn a_files_control_characters_are_escaped_in_errors(fx: &Fixture) -> Outcome {
    let hostile = "a\u{1b}[2J\n\u{9b}\u{202e}";
    let tensor =
        |dtype, start| json!({"dtype": dtype, "shape": [0], "data_offsets": [start, start]});
    let files = [
        framed(&json!({hostile: tensor("U8", 1)}).to_string(), &[0]),
        framed(&json!({hostile.repeat(9000): tensor("U8", 1)}).to_string(), &[0]),
        framed(&json!({"a": tensor(hostile, 0)}).to_string(), &[]),
        json!({"weight_map": {hostile: 1}}).to_string().into_bytes(),
        json!({"weight_map": {"a": hostile}}).to_string().into_bytes(),
    ];
    for bytes in files {
        let text = Model::open(fx.path_with(&bytes)?).unwrap_err().to_string();
        assert!(text.contains(r"a\u{1b}[2J\n\u{9b}\u{202e}"), "{text:?}");
        assert!(!text.contains(char::is_control) && text.len() < 20_000, "{text:?}");
    }
    Ok(())
}

pub fn saving_over_a_link_gives_away_no_access(fx: &Fixture) -> Outcome {
    let mode = |path: &Path| fs::metadata(path).map(|found| found.permissions().mode() & 0o777);
    let plain = fx.path_with(b"")?;
    let private = fx.path_with(b"old")?;
    fs::set_permissions(&private, fs::Permissions::from_mode(0o600))?;
    let weight = fx.buffer(1)?;
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    checkpoint.add("weight", Dtype::U8, &[1], &weight)?;

    for (target, expected) in [(&private, 0o600), (&fx.path(), mode(&plain)?)] {
        let link = fx.path();
        symlink(target, &link)?;
        checkpoint.save(&link)?;
        assert_eq!(mode(&link)?, expected);
        assert_eq!(Model::open(&link)?.tensors().len(), 1);
    }
    assert_eq!(fs::read(&private)?, b"old");
    Ok(())
}
