//! The right bytes, at any offset, length and address, whichever way they travel.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hipfile::internals::core::base::HostBytes;
use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use hipfile::{CachePolicy, Error, RegisteredFile};

use crate::support::*;

/// File offsets, buffer offsets and lengths around each boundary that the engine has.
const RANGES: [(usize, usize, usize); 12] = [
    (0, 0, 1),
    (4095, 1, 2),
    (0, 0, 4096),
    (512, 4096, 1536),
    (1, 3, 4096),
    (4097, 1, 64 * KIB),
    (0, 0, 256 * KIB),
    (7, 0, 256 * KIB),
    (8192, 0, MIB),
    (123, 4096 + 123, 2 * MIB + 1),
    (4096, 5, 5 * MIB),
    (99_999, 77, 9 * MIB + 4321),
];

const ROOM: usize = 10 * MIB;

fn every_opening(path: &std::path::Path) -> Result<[RegisteredFile; 3]> {
    Ok([
        open(path, 0)?,
        open(path, libc::O_DIRECT)?,
        open(path, 0)?.with_cache_policy(CachePolicy::Use),
    ])
}

pub fn reads_at_any_offset_length_and_address(fx: &Fixture) -> Outcome {
    let data = pattern(1, ROOM);
    let path = fx.path_with(&data)?;
    for (file, way) in pairs(&every_opening(&path)?, WAYS) {
        evict(&path)?;
        for (offset, at, len) in RANGES {
            let buffer = fx.buffer(at + len + 5000)?;
            assert_eq!(way.read(fx, file, buffer.slice(at..at + len)?, offset)?, len);
            assert_same(
                &buffer.to_vec()?,
                &[&vec![UNTOUCHED; at], &data[offset..offset + len], &[UNTOUCHED; 5000]].concat(),
            );
        }
    }
    Ok(())
}

pub fn writes_at_any_offset_length_and_address(fx: &Fixture) -> Outcome {
    let (data, path) = (pattern(2, ROOM), fx.path_with(&[])?);
    let buffer = fx.gpu.alloc_from(&data)?;
    for (file, way) in pairs(&every_opening(&path)?, WAYS) {
        for (round, (offset, at, len)) in RANGES.into_iter().enumerate() {
            // The write lies inside the file, or extends it, by turns.
            let is_inside = (round + way as usize).is_multiple_of(2);
            let mut expected = pattern(3, if is_inside { offset + len + 5000 } else { offset / 2 });
            fs::write(&path, &expected)?;
            assert_eq!(way.write(fx, file, buffer.slice(at..at + len)?, offset)?, len);
            expected.resize(expected.len().max(offset + len), 0);
            expected[offset..offset + len].copy_from_slice(&data[at..at + len]);
            assert_same(&fs::read(&path)?, &expected);
        }
    }
    Ok(())
}

pub fn pinned_buffers_are_sources_and_destinations(fx: &Fixture) -> Outcome {
    let data = pattern(4, 6 * MIB + 100);
    let (source, mut pinned) = (fx.path_with(&data)?, fx.gpu.alloc_pinned::<u8>(ROOM)?);
    for (flags, way) in pairs([0, libc::O_DIRECT], WAYS) {
        for (offset, at, len) in
            [(3, 5, 9000), (0, 0, ROOM), (4097, 2, 7 * MIB), (data.len() - 5000, 0, 8192)]
        {
            pinned.as_mut_slice()?.fill(UNTOUCHED);
            let count =
                way.read(fx, &open(&source, flags)?, pinned.slice_mut(at..at + len)?, offset)?;
            assert_eq!(count, len.min(data.len() - offset));
            let read = &data[offset..offset + count];
            assert_same(
                pinned.as_slice()?,
                &[&vec![UNTOUCHED; at], read, &vec![UNTOUCHED; ROOM - at - count]].concat(),
            );

            let target = fx.path_with(&[])?;
            way.write(fx, &open(&target, flags)?, pinned.slice(at..at + count)?, 1)?;
            assert_same(&fs::read(&target)?[1..], read);
        }
    }
    Ok(())
}

pub fn read_past_end_returns_true_count_and_leaves_the_rest(fx: &Fixture) -> Outcome {
    let data = pattern(5, 3 * MIB + 777);
    let path = fx.path_with(&data)?;
    for (file, way) in pairs(&every_opening(&path)?, WAYS) {
        for (offset, len) in [
            (0, 7 * MIB),
            (3 * MIB, 4096),
            (data.len(), 100),
            (data.len() - 1, MIB),
            (1 << 40, MIB),
        ] {
            let (buffer, before) = (fx.gpu.alloc_from(&pattern(6, len))?, pattern(6, len));
            let there = data.get(offset..).unwrap_or_default();
            assert_eq!(way.read(fx, file, &buffer, offset)?, there.len());
            assert_same(&buffer.to_vec()?, &[there, &before[there.len()..]].concat());
        }
    }
    Ok(())
}

pub fn exact_read_past_end_fails_with_the_count(fx: &Fixture) -> Outcome {
    let (file, _) = fx.file_with(&pattern(7, 1000))?;
    for len in [4096, MIB] {
        let buffer = fx.buffer(len)?;
        let results = [
            file.read_exact_at(&buffer, 10).map(|()| 0),
            file.read_exact_at_background(&buffer, 10)?.wait(),
            file.read_exact_at_async(&buffer, 10, &fx.stream)?.wait(),
            fx.stream.synchronize().map(|()| 0),
        ];
        for result in results {
            let error = assert_fails!(result, Error::UnexpectedEof, "at offset 10", "file-0");
            assert_eq!(error.bytes_done(), 990);
            assert_eq!(io::Error::from(error).kind(), io::ErrorKind::UnexpectedEof);
        }
    }
    Ok(())
}

pub fn zero_bytes_succeed_and_start_nothing(fx: &Fixture) -> Outcome {
    let ((file, path), empty) = (fx.file_with(b"kept")?, fx.gpu.alloc::<u64>(0)?);
    for way in WAYS {
        assert_eq!(way.read(fx, &file, &empty, 0)?, 0);
        assert_eq!(way.write(fx, &file, &empty, 1 << 30)?, 0);
    }
    assert_eq!((fs::read(path)?, fx.gpu.pinned_bytes()), (b"kept".into(), 0));
    Ok(())
}

pub fn odd_length_written_with_o_direct_is_exact(fx: &Fixture) -> Outcome {
    let data = pattern(8, 28_824_000);
    let buffer = fx.gpu.alloc_from(&data)?;
    for way in WAYS {
        let path = fx.path_with(&[])?;
        way.write(fx, &open(&path, libc::O_DIRECT)?, &buffer, 0)?;
        assert_same(&fs::read(path)?, &data);
    }
    Ok(())
}

/// Leaves a hole for whatever starts and ends with zeros, so that gigabytes cost no disk.
#[derive(Debug)]
struct Sparse;

impl Interceptor for Sparse {
    fn admit(&self, _: Method, run: Run<'_>) -> io::Result<Admission> {
        let len = run.bytes.size();
        // SAFETY: the byte is in a slot, which is the calling worker's alone.
        let is_zero =
            |index: usize| unsafe { *((run.bytes.address() + index).0 as *const u8) } == 0;
        let is_hole = matches!(run.bytes, HostBytes::Source(_)) && is_zero(0) && is_zero(len - 1);
        Ok(if is_hole { Admission::Pretend } else { Admission::Make(len) })
    }
}

pub fn one_call_moves_more_than_4_gib(fx: &Fixture) -> Outcome {
    const LEN: usize = (4 << 30) + 6 * MIB + 1;
    fx.only_once_per_runtime()?;
    skip_unless(fx.gpu.free_bytes()? > 3 * LEN, "the device has too little memory")?;
    // Each is longer than a piece, and they straddle the powers of two at which counts overflow.
    let marks = [0, (2 << 30) - 2 * MIB, LEN - 9 * MIB].map(|at| (at, pattern(at >> 20, 9 * MIB)));
    let (path, buffer) = (fx.path_with(&[])?, fx.gpu.alloc::<u8>(LEN)?);
    let plain = File::options().write(true).open(&path)?;
    marks.iter().try_for_each(|(at, bytes)| plain.write_all_at(bytes, *at as u64 + 3))?;

    for way in [Way::Blocking, Way::Ordered] {
        buffer.fill(UNTOUCHED)?;
        assert_eq!(way.read(fx, &open(&path, libc::O_DIRECT)?, &buffer, 3)?, LEN);
        let (copy, copy_path) = fx.file_on(Arc::new(Sparse), &[])?;
        assert_eq!(way.write(fx, &copy, &buffer, 5)?, LEN);
        assert_eq!(copy.len()?, LEN as u64 + 5);
        for (at, bytes) in &marks {
            assert_same(&buffer.slice(*at..at + bytes.len())?.to_vec()?, bytes);
            let mut found = vec![0; bytes.len()];
            File::open(&copy_path)?.read_exact_at(&mut found, *at as u64 + 5)?;
            assert_same(&found, bytes);
        }
        assert_same(&buffer.slice(3 << 30..(3 << 30) + MIB)?.to_vec()?, &vec![0; MIB]);
    }
    Ok(())
}

pub fn transfers_larger_than_the_pinned_limit_stay_within_it(fx: &Fixture) -> Outcome {
    let gpu = fx.other_device(|config| config.pinned_limit = 16 * MIB)?;
    let data = pattern(9, 40 * MIB);
    let ((file, _), buffer) = (fx.file_with(&data)?, gpu.alloc::<u8>(data.len())?);
    buffer.register()?;
    file.read_exact_at(&buffer, 0)?;
    let streams = (0..8).map(|_| gpu.stream()).collect::<Result<Vec<_>, _>>()?;
    buffer.fill(0)?;
    for (start, stream) in (0..).step_by(5 * MIB).zip(&streams) {
        file.read_exact_at_async(buffer.slice(start..start + 5 * MIB)?, start as u64, stream)?;
    }
    gpu.synchronize()?;
    assert_same(&buffer.to_vec()?, &data);
    assert!((1..=16 * MIB).contains(&gpu.pinned_bytes()));
    Ok(())
}

pub fn typed_buffers_slice_by_element(fx: &Fixture) -> Outcome {
    let (file, _) = fx.file_with(bytemuck::cast_slice(&[1.5f32, 2.5, 3.5]))?;
    let buffer = fx.gpu.alloc::<f32>(5)?;
    assert_eq!(file.read_at(buffer.slice(1..)?.slice(1..=2)?, 4)?, 8);
    assert_eq!(buffer.to_vec()?, [0.0, 0.0, 2.5, 3.5, 0.0]);
    assert_eq!(buffer.slice(2..4)?.cast::<u64>()?.len(), 1);
    assert_invalid!(buffer.slice(1..3)?.cast::<u64>(), "u64");
    Ok(())
}

pub fn length_and_sync_wait_for_pending_writes(fx: &Fixture) -> Outcome {
    let ((file, path), buffer) = (fx.file_with(&[])?, fx.buffer(MIB)?);
    let checks: [&dyn Fn() -> hipfile::Result<()>; 3] =
        [&|| file.len().map(drop), &|| file.sync_data(), &|| file.set_len(2 * MIB as u64 + 9)];
    for (round, check) in checks.into_iter().enumerate() {
        let gate = Gate::hold(&fx.stream)?;
        let write = file.write_at_async(&buffer, (round * MIB) as u64, &fx.stream)?;
        gate.open_soon();
        check()?;
        assert_eq!(write.try_wait().transpose()?, Some(MIB));
    }
    assert_same(&fs::read(path)?, &vec![UNTOUCHED; 2 * MIB + 9]);
    Ok(())
}

pub fn a_duplicate_leaves_the_callers_descriptor_alone(fx: &Fixture) -> Outcome {
    let (path, buffer) = (fx.path_with(&pattern(10, 5 * MIB))?, fx.buffer(5 * MIB - 1)?);
    open(&path, libc::O_DIRECT)?;
    for flags in [0, libc::O_DIRECT] {
        let mut own = File::options().read(true).write(true).custom_flags(flags).open(&path)?;
        let before = rustix::fs::fcntl_getfl(&own)?;
        let file = RegisteredFile::duplicate(&own)?;
        file.read_exact_at(&buffer, 1)?;
        file.write_at(&buffer, 1)?;
        assert_eq!(rustix::fs::fcntl_getfl(&file)?, before);
        drop(file);
        assert_eq!((rustix::fs::fcntl_getfl(&own)?, own.stream_position()?), (before, 0));
    }
    Ok(())
}

pub fn a_renamed_or_unlinked_file_is_still_the_one_used(fx: &Fixture) -> Outcome {
    let data = pattern(11, MIB);
    let (file, path) = fx.file_with(&data)?;
    fs::rename(fx.path_with(&pattern(12, MIB))?, path)?;
    assert_reads(&file.with_cache_policy(CachePolicy::Bypass), &fx.buffer(MIB)?, &data)
}

pub fn slow_storage_gets_a_deep_queue_whatever_the_cpus(fx: &Fixture) -> Outcome {
    let gpu = fx.other_device(|config| {
        config.workers = None;
        config.pinned_limit = 256 * MIB;
    })?;
    let data = pattern(17, 48 * MIB);
    let (file, disk) = fx.stalled_file(&data)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    let read = file.read_exact_at_background(&buffer, 0)?;
    let deepened = eventually("sixteen calls wait at once", || disk.calls.load(SeqCst) >= 16);
    disk.resume();
    deepened?;
    read.wait()?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn unaligned_neighbours_from_many_threads_never_damage_each_other(fx: &Fixture) -> Outcome {
    for (len, count) in [(1001, 400), (300_007, 24), (4 * MIB + 13, 6)] {
        let (data, path) = (pattern(14, len * count), fx.path_with(&[])?);
        let (files, buffer) = (every_opening(&path)?, fx.gpu.alloc_from(&data)?);
        let write = |index: usize| {
            let part = buffer.slice(index * len..(index + 1) * len)?;
            WAYS[index / 3 % 3].write(fx, &files[index % 3], part, index * len)
        };
        let write_share = |first| (first..count).step_by(6).try_for_each(|at| write(at).map(drop));
        on_threads(0..6, |first| Ok(write_share(first)?))?;
        assert_same(&fs::read(path)?, &data);
    }
    Ok(())
}

pub fn a_thread_that_never_touched_the_gpu_can_do_everything(fx: &Fixture) -> Outcome {
    let data = pattern(15, MIB);
    let (file, _) = fx.file_with(&data)?;
    for (way, len) in pairs(WAYS, [4096, MIB]) {
        let buffer = fx.buffer(len)?;
        on_another_thread(|| way.read(fx, &file, &buffer, 0))?;
        assert_same(&std::thread::spawn(move || buffer.to_vec()).join().unwrap()?, &data[..len]);
    }
    Ok(())
}

pub fn many_workers_extend_a_file_through_the_page_cache(fx: &Fixture) -> Outcome {
    let (gpu, data) = (fx.device_with_workers(8)?, pattern(16, 21 * MIB + 5));
    let buffer = gpu.alloc_from(&data)?;
    for (old_len, offset) in [(0, 0), (5 * MIB + 3, 1001), (100, 9000)] {
        let mut expected = pattern(17, old_len);
        let (file, path) = fx.file_with(&expected)?;
        file.with_cache_policy(CachePolicy::Use).write_at(&buffer, offset as u64)?;
        expected.resize(offset, 0);
        // What is read back has been to the disk.
        evict(&path)?;
        assert_same(&fs::read(path)?, &[&expected[..], &data].concat());
    }
    Ok(())
}

pub fn a_small_call_watches_a_word_where_that_is_faster(fx: &Fixture) -> Outcome {
    let quirks = fx.engine().gpu().driver().identity().quirks;
    let watches = quirks.words_tell_sooner && !fx.target.config.force_callbacks;
    skip_unless(watches, "it asks the driver here")?;
    let (gpu, driver) = flaky::flaky_device(&fx.target.config, usize::MAX)?;
    let data = pattern(21, 4096);
    let (file, path) = fx.file_with(&data)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    file.read_exact_at(&buffer, 0)?;
    file.write_all_at(&buffer, data.len() as u64)?;
    assert_eq!(driver.calls("write_word"), 2);
    assert_same(&fs::read(path)?, &data.repeat(2));
    Ok(())
}
