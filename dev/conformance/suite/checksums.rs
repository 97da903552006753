//! Checksums: a save takes them, and a load notices any byte that is not the one that was saved.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hipfile::safetensors::{
    Checking, Checkpoint, Dtype, LoadOptions, LoadPlan, Model, SnapshotPool, Target,
};
use hipfile::{Device, Error, Runtime, internals};

use crate::plans::{box_of, run_on};
use crate::support::flaky::{FlakyDriver, flaky_device, flaky_device_with_no_direct_path};
use crate::support::served::{Protocol, Served};
use crate::support::*;

const BLOCK: usize = 256 * KIB;

/// Its rows do not divide a block, and its last block is short.
const SHAPE: [usize; 2] = [900, 1501];
const BYTES: usize = SHAPE[0] * SHAPE[1];

/// CRC-32C as its definition has it.
fn crc(bytes: &[u8]) -> u32 {
    let shift = |value: u32, _| (value >> 1) ^ (0x82f6_3b78 * (value & 1));
    let table: Vec<u32> = (0..256).map(|byte| (0..8).fold(byte, shift)).collect();
    !bytes.iter().fold(!0, |value, byte| (value >> 8) ^ table[usize::from(value as u8 ^ byte)])
}

/// Saves `w`, which has [`SHAPE`], between two small tensors.
fn save(gpu: &Device, target: &Target) -> Outcome {
    let weight = gpu.alloc_from(&pattern(0, BYTES))?;
    let mut checkpoint = Checkpoint::new(gpu);
    checkpoint.add_bytes("a", Dtype::U8, &[3], b"abc")?;
    checkpoint.add("w", Dtype::U8, &SHAPE, &weight)?;
    checkpoint.add_bytes("z", Dtype::U8, &[0], b"")?;
    Ok(checkpoint.save_to(target)?)
}

fn saved(fx: &Fixture) -> Result<PathBuf> {
    let path = fx.path();
    save(&fx.gpu, &Target::file(&path)).map(|()| path)
}

pub(crate) fn flip(path: &Path, offset: u64, bit: usize) -> Outcome {
    let file = fs::File::options().read(true).write(true).open(path)?;
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset)?;
    Ok(file.write_all_at(&[byte[0] ^ (1 << bit)], offset)?)
}

/// A model whose `w` has a wrong bit at this byte.
fn damaged_at(fx: &Fixture, byte: usize) -> Result<Model> {
    let model = Model::open(saved(fx)?)?;
    let info = model.get("w").unwrap();
    flip(info.path(), info.offset() + byte as u64, 0)?;
    Ok(model)
}

/// A device whose every byte is copied by the driver, and that has its kernel if there is one.
fn watched_device(fx: &Fixture) -> Result<(Device, std::sync::Arc<FlakyDriver>)> {
    let (gpu, driver) = flaky_device_with_no_direct_path(fx)?;
    assert_eq!(load_kernel(&gpu), gpu.runtime() != Runtime::Host);
    Ok((gpu, driver))
}

fn load_kernel(gpu: &Device) -> bool {
    internals::engine(gpu).checksums.load_kernel()
}

/// Runs `case` while the CPUs sum device memory, and then with the kernel, if there is one.
fn with_cpus_and_kernel(fx: &Fixture, case: impl Fn() -> Outcome) -> Outcome {
    case()?;
    if load_kernel(&fx.gpu) { case() } else { Ok(()) }
}

#[track_caller]
pub(crate) fn assert_mismatch<T>(result: hipfile::Result<T>, name: &str, number: usize) {
    let error = assert_fails!(result, Error::Checksum { .. }, name, &format!("block {number} "));
    let Error::Checksum { tensor, block, .. } = error.root_cause() else { unreachable!() };
    assert_eq!((tensor.as_deref(), *block), (Some(name), number as u64));
    assert_eq!(error.kind(), std::io::ErrorKind::InvalidData);
}

pub fn the_header_has_the_standard_crc_of_each_block_and_others_read_past_it(
    fx: &Fixture,
) -> Outcome {
    with_cpus_and_kernel(fx, || {
        let file = fs::read(saved(fx)?)?;
        let header: serde_json::Value = serde_json::from_slice(&file[8..4096])?;
        let weight = pattern(0, BYTES);
        let sums: String = weight.chunks(BLOCK).map(|it| format!("{:08x}", crc(it))).collect();
        assert_eq!(header["w"]["hipfile_crc32c"], format!("1:{sums}"));
        assert_eq!(header["a"]["hipfile_crc32c"], "1:364b3fb7");
        assert_eq!(header["z"]["hipfile_crc32c"], "1:");
        assert!(header.get("__metadata__").is_none());
        assert_same(safetensors::SafeTensors::deserialize(&file)?.tensor("w")?.data(), &weight);
        Ok(())
    })
}

pub fn a_file_with_none_loads_unchecked(fx: &Fixture) -> Outcome {
    let path = fx.path();
    save(&fx.gpu, &Target::file(&path).checksums(false))?;
    assert!(!String::from_utf8_lossy(&fs::read(&path)?[8..4096]).contains("crc"));
    let model = Model::open(&path)?;
    let tensors = model.load_with(&fx.gpu, &LoadOptions::new().checking(Checking::All))?;
    assert_same(&tensors["w"].data().to_vec()?, &pattern(0, BYTES));
    assert!(!model.get("w").unwrap().has_checksums());
    assert_eq!((model.checked_bytes(), fx.gpu.stats().checks().bytes), (0, 0));
    Ok(())
}

pub fn a_bit_flipped_anywhere_is_noticed_and_named(fx: &Fixture) -> Outcome {
    let model = Model::open(saved(fx)?)?;
    let (first, path) = (model.get("a").unwrap().offset(), model.get("a").unwrap().path());
    load_kernel(&fx.gpu);
    let flips = if fx.narrow_to(Scope::Host).is_ok() { 1000 } else { 30 };
    let mut random = Random(25);
    for flipped in 0..flips {
        let byte = [0, 2, 3, BYTES + 2].get(flipped).copied().unwrap_or(random.below(BYTES + 3));
        let bit = random.below(8);
        flip(path, first + byte as u64, bit)?;
        let (name, block) = byte.checked_sub(3).map_or(("a", 0), |byte| ("w", byte / BLOCK));
        assert_mismatch(model.load(&fx.gpu), name, block);
        flip(path, first + byte as u64, bit)?;
    }
    let checks = fx.gpu.stats().checks();
    assert_eq!((checks.rereads, checks.failures, checks.bytes), (flips as u64, flips as u64, 0));
    model.load(&fx.gpu)?;
    assert_eq!(model.checked_bytes(), BYTES as u64 + 3);
    assert_eq!(fx.gpu.stats().checks().bytes, BYTES as u64 + 3);
    Ok(())
}

pub fn each_way_checks_device_and_host_memory(fx: &Fixture) -> Outcome {
    let (sound, damaged) = (Model::open(saved(fx)?)?, damaged_at(fx, 2 * BLOCK + 5)?);
    with_cpus_and_kernel(fx, || {
        for (way, is_on_host) in pairs(WAYS, [false, true]) {
            let (buffer, mut host) = (fx.buffer(BYTES + 1)?, fx.gpu.alloc_host::<u8>(BYTES)?);
            let mut load = |model: &Model| {
                let mut plan = LoadPlan::new(model, &fx.gpu);
                match is_on_host {
                    true => plan.read(model.get("w").unwrap(), &mut host)?,
                    false => plan.read(model.get("w").unwrap(), buffer.slice(1..)?)?,
                }
                run_on(&fx.stream, plan, way)
            };
            let before = sound.checked_bytes();
            assert_eq!(load(&sound)?, BYTES);
            assert_eq!(sound.checked_bytes() - before, BYTES as u64);
            assert_mismatch(load(&damaged), "w", 2);
            assert_eq!(fx.stream.synchronize().is_err(), way == Way::Ordered);
        }
        let options = LoadOptions::new();
        assert_mismatch(damaged.stream(&fx.gpu, &options, 4 * MIB)?.next_tensor(), "w", 2);
        Ok(())
    })
}

pub fn a_write_behind_a_mismatch_on_its_stream_fails(fx: &Fixture) -> Outcome {
    let model = damaged_at(fx, 7)?;
    let (buffer, (file, path)) = (fx.buffer(BYTES)?, fx.file_with(b"")?);
    with_cpus_and_kernel(fx, || {
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(model.get("w").unwrap(), &buffer)?;
        drop(plan.run_async(&fx.stream)?);
        assert_fails!(file.write_at_async(&buffer, 0, &fx.stream)?.wait(), Error::Poisoned(_));
        assert_mismatch(fx.stream.synchronize(), "w", 0);
        assert_eq!(fs::read(&path)?, b"");
        Ok(())
    })
}

pub fn a_later_request_on_the_same_bytes_waits_for_the_check(fx: &Fixture) -> Outcome {
    let model = Model::open(saved(fx)?)?;
    let (buffer, (other, _)) = (fx.buffer(BYTES)?, fx.file_with(&pattern(1, BYTES))?);
    with_cpus_and_kernel(fx, || {
        for _ in 0..10 {
            let mut plan = LoadPlan::new(&model, &fx.gpu);
            plan.read(model.get("w").unwrap(), &buffer)?;
            let (load, later) = (plan.run_background()?, other.read_at_background(&buffer, 0)?);
            later.wait()?;
            assert_eq!(load.try_wait().transpose()?, Some(BYTES));
            assert_same(&buffer.to_vec()?, &pattern(1, BYTES));
        }
        assert_eq!(fx.gpu.stats().checks().rereads, 0);
        Ok(())
    })
}

/// Reads a box of `w` with `gap` bytes after each row, and gives its bytes and how many were checked.
fn read_box(
    fx: &Fixture,
    model: &Model,
    ranges: &[Range<usize>; 2],
    gap: usize,
    (checking, way): (Checking, Way),
) -> hipfile::Result<(Vec<u8>, usize)> {
    let [rows, columns] = ranges.clone();
    let pitch = columns.len() + gap;
    let buffer = fx.gpu.alloc::<u8>(rows.len() * pitch)?;
    let mut plan = LoadPlan::new(model, &fx.gpu);
    plan.set_checking(checking);
    plan.read_pitched(
        model.get("w").unwrap().narrow(0, rows)?.narrow(1, columns)?,
        &buffer,
        pitch,
    )?;
    let before = model.checked_bytes();
    let result = run_on(&fx.stream, plan, way);
    let _ = fx.stream.synchronize();
    result?;
    let packed =
        buffer.to_vec()?.chunks(pitch).flat_map(|row| &row[..pitch - gap]).copied().collect();
    Ok((packed, (model.checked_bytes() - before) as usize))
}

pub fn a_slice_is_checked_as_far_as_its_option_says(fx: &Fixture) -> Outcome {
    let (sound, weight) = (Model::open(saved(fx)?)?, pattern(0, BYTES));
    // Each has the bytes that its whole blocks hold, a byte in those, and a byte outside them.
    let boxes = [
        ([0..900, 0..1501], BYTES, Some(BYTES - 1), None),
        ([100..800, 0..1501], 3 * BLOCK, Some(BLOCK), Some(BLOCK - 1)),
        ([400..900, 0..1501], BYTES - 3 * BLOCK, Some(BYTES - 1), Some(400 * 1501)),
        ([0..900, 700..900], 0, None, Some(899 * 1501 + 899)),
        ([5..6, 3..4], 0, None, Some(5 * 1501 + 3)),
    ];
    with_cpus_and_kernel(fx, || {
        for (index, ((ranges, whole, inside, outside), gap)) in pairs(&boxes, [0, 9]).enumerate() {
            let way = WAYS[index % 3];
            let read = |model, checking| read_box(fx, model, ranges, gap, (checking, way));
            let expected = box_of(&weight, &SHAPE, ranges);
            assert!(read(&sound, Checking::Auto)? == (expected.clone(), *whole));
            assert!(read(&sound, Checking::All)? == (expected.clone(), expected.len()));
            for (byte, is_inside) in [(inside, true), (outside, false)] {
                let Some(byte) = *byte else { continue };
                let damaged = damaged_at(fx, byte)?;
                let read = |checking| read_box(fx, &damaged, ranges, gap, (checking, way));
                assert_mismatch(read(Checking::All), "w", byte / BLOCK);
                assert_eq!(read(Checking::Auto).is_err(), is_inside);
                assert_eq!(read(Checking::Off)?.1, 0);
            }
        }
        Ok(())
    })
}

pub fn a_block_that_the_link_has_spoilt_is_read_again_and_counted(fx: &Fixture) -> Outcome {
    let model = Model::open(saved(fx)?)?;
    let (gpu, driver) = watched_device(fx)?;
    let stream = gpu.stream()?;
    let rows = [(0..900, Checking::Auto), (3..9, Checking::All)];
    for (count, (way, (rows, checking))) in (1..).zip(pairs([Way::Blocking, Way::Background], rows))
    {
        let expected = box_of(&pattern(0, BYTES), &SHAPE, std::slice::from_ref(&rows));
        let buffer = gpu.alloc::<u8>(expected.len())?;
        let mut plan = LoadPlan::new(&model, &gpu);
        plan.set_checking(checking);
        plan.read(model.get("w").unwrap().narrow(0, rows)?, &buffer)?;
        let launches = driver.calls("launch");
        driver.spoil_next_copy();
        run_on(&stream, plan, way)?;
        assert_eq!(driver.calls("launch") > launches, gpu.runtime() != Runtime::Host);
        assert_same(&buffer.to_vec()?, &expected);
        let checks = gpu.stats().checks();
        assert_eq!((checks.rereads, checks.failures), (count, 0));
    }
    Ok(())
}

pub fn a_snapshot_in_any_memory_gets_the_same_checksums(fx: &Fixture) -> Outcome {
    let weight = fx.gpu.alloc_from(&pattern(0, BYTES))?;
    let mut host = fx.gpu.alloc_host::<u8>(BLOCK + 1)?;
    host.as_mut_slice()?.copy_from_slice(&pattern(1, BLOCK + 1));
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    checkpoint.add("h", Dtype::U8, &[BLOCK + 1], &host)?;
    checkpoint.add("s", Dtype::U8, &[5], host.slice(..5)?)?;
    checkpoint.add("v", Dtype::U8, &[7], weight.slice(..7)?)?;
    checkpoint.add("w", Dtype::U8, &SHAPE, &weight)?;
    let first = fx.path();
    checkpoint.save(&first)?;
    Model::open(&first)?.load(&fx.gpu)?;
    with_cpus_and_kernel(fx, || {
        for (device, pinned) in pairs([0, 300_001, 2 * MIB], [0, 100_003, 700_005, 2 * MIB]) {
            let (pool, path) = (SnapshotPool::new(&fx.gpu, device, pinned)?, fx.path());
            checkpoint.save_async(&Target::file(&path), &pool, &fx.stream)?.wait()?;
            assert_same(&fs::read(path)?, &fs::read(&first)?);
        }
        Ok(())
    })
}

pub fn bytes_that_the_link_spoils_during_a_save_fail_their_checksums(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device has no checksum kernel")?;
    let (gpu, driver) = watched_device(fx)?;
    let (weight, stream) = (gpu.alloc_from(&pattern(0, BLOCK))?, gpu.stream()?);
    let mut checkpoint = Checkpoint::new(&gpu);
    checkpoint.add("w", Dtype::U8, &[BLOCK], &weight)?;
    for (device, pinned) in [(MIB, 0), (0, MIB), (0, 0)] {
        let (pool, path) = (SnapshotPool::new(&gpu, device, pinned)?, fx.path());
        driver.spoil_next_copy();
        checkpoint.save_async(&Target::file(&path), &pool, &stream)?.wait()?;
        assert_mismatch(Model::open(&path)?.load(&gpu), "w", 0);
    }
    Ok(())
}

pub fn a_save_sums_a_tensor_after_the_read_that_fills_it(fx: &Fixture) -> Outcome {
    let (file, disk) = fx.stalled_file(&pattern(2, BLOCK))?;
    let (buffer, path) = (fx.buffer(BLOCK)?, fx.path());
    let _read = file.read_at_background(&buffer, 0)?;
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    checkpoint.add("w", Dtype::U8, &[BLOCK], &buffer)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            disk.resume();
        });
        checkpoint.save(&path)
    })?;
    assert_same(&Model::open(&path)?.load(&fx.gpu)?["w"].data().to_vec()?, &pattern(2, BLOCK));
    Ok(())
}

pub fn a_large_load_brings_the_kernel_by_itself(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "the host device has no checksum kernel")?;
    let model = Model::open(saved(fx)?)?;
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    let load = || {
        let launches = driver.calls("launch");
        model.load(&gpu).map(|_| driver.calls("launch") - launches)
    };
    assert_eq!(load()?, 0);
    (0..64 * MIB / BYTES).try_for_each(|_| load().map(drop))?;
    eventually("one launch checks a load", || load().is_ok_and(|launches| launches == 1))
}

pub fn a_kernel_that_fails_its_test_leaves_the_work_to_the_cpus(fx: &Fixture) -> Outcome {
    skip_unless(double::is_loaded(), "only the double can break the kernel")?;
    if role().is_none() {
        return passes(fx.child("broken")?.env("HIP_DOUBLE", "broken-checksum"));
    }
    assert!(!load_kernel(&fx.gpu));
    Model::open(saved(fx)?)?.load(&fx.gpu)?;
    assert_mismatch(damaged_at(fx, BYTES - 1)?.load(&fx.gpu), "w", BYTES / BLOCK);
    Ok(())
}

pub fn a_checked_load_ends_while_another_stream_is_held(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let model = Model::open(saved(fx)?)?;
    let buffer = fx.buffer(BYTES)?;
    with_cpus_and_kernel(fx, || {
        let gate = Gate::hold(&fx.stream)?;
        let mut plan = LoadPlan::new(&model, &fx.gpu);
        plan.read(model.get("w").unwrap(), &buffer)?;
        plan.run_background()?.wait()?;
        gate.open()
    })
}

pub fn a_damaged_field_is_an_error_unless_checking_is_off(fx: &Fixture) -> Outcome {
    let file = fs::read(saved(fx)?)?;
    let field = "\"1:364b3fb7\"";
    let at = file.windows(field.len()).position(|it| it == field.as_bytes()).unwrap();
    for other in
        ["\"2:364b3fb7\"", "\"1:364b3fbg\"", "\"1:+64b3fb7\"", "\"1:364b3fb\" ", "[1, 2,    3]"]
    {
        let mut changed = file.clone();
        changed[at..at + field.len()].copy_from_slice(other.as_bytes());
        let model = Model::open(fx.path_with(&changed)?)?;
        assert_invalid!(model.load(&fx.gpu), "checksums of \"a\"", "damaged");
        let rescued = model.load_with(&fx.gpu, &LoadOptions::new().checking(Checking::Off))?;
        assert_eq!(rescued["a"].data().to_vec()?, b"abc");
    }
    Ok(())
}

pub fn shards_on_a_prefix_are_checked_and_a_check_can_be_cancelled(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    let url = served.url(Protocol::S3, "model");
    save(&fx.gpu, &Target::shards(&url, 1))?;
    let model = Model::open(&url)?;
    model.load(&fx.gpu)?;
    assert_eq!(model.checked_bytes(), BYTES as u64 + 3);

    let (info, buffer) = (model.get("w").unwrap(), fx.buffer(1501)?);
    let mut plan = LoadPlan::new(&model, &fx.gpu);
    plan.set_checking(Checking::All);
    plan.read(info.narrow(0, 1..2)?, &buffer)?;
    let block_start = info.offset();
    let is_block = move |it: &hipfile_test_server::Request| {
        it.range.as_ref().is_some_and(|range| range.start == block_start)
    };
    served.server.clear_requests();
    let hold = served.hold(is_block);
    let load = plan.run_background()?;
    eventually("the block is asked for", || served.server.requests().iter().any(is_block))?;
    load.cancel();
    assert_fails!(load.wait(), Error::Cancelled);
    drop(hold);

    let key = "model/model-g1-00002-of-00003.safetensors";
    let mut object = served.get(key).unwrap();
    *object.last_mut().unwrap() ^= 4;
    served.put(key, &object);
    let result = Model::open(&url)?.load(&fx.gpu);
    assert!(result.as_ref().is_err_and(|error| error.to_string().contains(key)));
    assert_mismatch(result, "w", BYTES / BLOCK);
    Ok(())
}
