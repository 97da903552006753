//! Files that a batch names by path.
#![allow(unsafe_code)]

use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hipfile::{
    Backend, DeviceBuffer, DeviceSlice, DirectMode, Direction, Error, ReadBatch, Reason, WriteBatch,
};
use rustix::process::Resource;

use crate::batches::run;
use crate::support::*;

/// These pages of `cache`, one after the other in a file.
fn pages<'a>(
    cache: &'a DeviceBuffer<u8>,
    page: usize,
    numbers: &[usize],
) -> Result<Vec<(DeviceSlice<'a, u8>, u64)>> {
    let range = |(position, number): (usize, &usize)| {
        Ok((cache.slice(number * page..(number + 1) * page)?, (position * page) as u64))
    };
    numbers.iter().enumerate().map(range).collect()
}

/// What is in a folder, sorted.
fn listing(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

pub fn scattered_pages_go_to_new_folders_and_come_back(fx: &Fixture) -> Outcome {
    const FILES: usize = 3;
    const PAGES_IN_A_FILE: usize = 8;
    // A file is a part of one piece, then several pieces, and then large enough to avoid the cache.
    for page in [1001, 64 * KIB, 640 * KIB] {
        let data = pattern(page, FILES * PAGES_IN_A_FILE * page);
        let source = fx.gpu.alloc_from(&data)?;
        let numbers = Random(page as u64).shuffled(FILES * PAGES_IN_A_FILE);
        for way in WAYS {
            let root = fx.path();
            let path = |file: usize| root.join(format!("{file}/deeper/blocks"));
            let target = fx.buffer(data.len())?;
            let mut write = WriteBatch::new(&fx.gpu);
            let mut read = ReadBatch::new(&fx.gpu);
            for (file, numbers) in numbers.chunks(PAGES_IN_A_FILE).enumerate() {
                let entries = file * PAGES_IN_A_FILE..(file + 1) * PAGES_IN_A_FILE;
                assert_eq!(write.write_file(path(file), pages(&source, page, numbers)?), entries);
                assert_eq!(read.read_file(path(file), pages(&target, page, numbers)?), entries);
            }

            assert_eq!(run!(fx, way, write)?.total()?, data.len());
            for (file, numbers) in numbers.chunks(PAGES_IN_A_FILE).enumerate() {
                let expected: Vec<_> =
                    numbers.iter().map(|number| &data[number * page..][..page]).collect();
                assert_same(&fs::read(path(file))?, &expected.concat());
                assert_eq!(listing(&root.join(format!("{file}/deeper")))?, [path(file)]);
            }
            assert_eq!(run!(fx, way, read)?.total()?, data.len());
            assert_same(&target.to_vec()?, &data);
        }
    }
    let stats = fx.gpu.stats();
    assert_eq!(stats.totals(Backend::Staged, Direction::Read).operations, 9);
    assert_eq!(stats.fallbacks(Direction::Read).collect::<Vec<_>>(), [(Reason::ByPath, 9)]);
    Ok(())
}

pub fn a_missing_or_short_file_fails_alone(fx: &Fixture) -> Outcome {
    const PAGE: usize = 4 * KIB;
    let data = pattern(1, 2 * PAGE);
    let whole_path = fx.path_with(&data)?;
    let short_path = fx.path_with(&data[..PAGE + 10])?;
    let missing_path = fx.path().join("missing");
    for way in WAYS {
        let cache = fx.buffer(7 * PAGE)?;
        let mut batch = ReadBatch::new(&fx.gpu);
        let missing = batch.read_file(&missing_path, pages(&cache, PAGE, &[2, 3])?);
        let whole = batch.read_file(&whole_path, pages(&cache, PAGE, &[0, 1])?);
        let short = batch.read_file(&short_path, pages(&cache, PAGE, &[4, 5])?);
        let folder = batch.read_file(fx.folder(), pages(&cache, PAGE, &[6])?);
        let results = run!(fx, way, batch)?;

        for entry in missing {
            let error = assert_fails!(results.get(entry).unwrap(), Error::Os { .. }, "missing");
            assert_eq!(error.kind(), ErrorKind::NotFound);
        }
        assert_eq!(results.total_of(whole)?, data.len());
        assert_same(&cache.slice(..2 * PAGE)?.to_vec()?, &data);
        assert_eq!(results.get(short.start).unwrap()?, PAGE);
        assert_eq!(assert_fails!(results.total_of(short), Error::UnexpectedEof).bytes_done(), 10);
        assert_fails!(results.total_of(folder), Error::NotAFile { .. });
        assert_invalid!(results.total_of(0..8), "a batch of 7");
    }
    Ok(())
}

pub fn nothing_is_touched_before_the_batch_has_its_turn(fx: &Fixture) -> Outcome {
    for way in [Way::Background, Way::Ordered] {
        let source = fx.buffer(KIB)?;
        let target = fx.buffer(KIB)?;
        let folder = fx.path();
        let late_path = fx.path();
        let mut write = WriteBatch::new(&fx.gpu);
        write.write_file(folder.join("written"), [(&source, 0)]);
        let mut read = ReadBatch::new(&fx.gpu);
        read.read_file(&late_path, [(&target, 0)]);

        let gate = Gate::hold(&fx.stream)?;
        source.fill_async(1, &fx.stream)?;
        target.fill_async(2, &fx.stream)?;
        let completions = match way {
            Way::Ordered => [write.run_async(&fx.stream)?, read.run_async(&fx.stream)?],
            _ => [write.run_background()?, read.run_background()?],
        };
        assert!(!folder.exists());
        fs::write(&late_path, [3; KIB])?;
        gate.open()?;

        for completion in completions {
            assert_eq!(completion.wait()?.total()?, KIB);
        }
        assert_eq!(fs::read(folder.join("written"))?, [1; KIB]);
        assert_eq!(target.to_vec()?, [3; KIB]);
    }
    Ok(())
}

pub fn a_reader_finds_a_file_whole_or_absent(fx: &Fixture) -> Outcome {
    const LEN: usize = 2 * MIB;
    let versions = [pattern(1, LEN), pattern(2, LEN)];
    let sources = [fx.gpu.alloc_from(&versions[0])?, fx.gpu.alloc_from(&versions[1])?];
    let path = fx.path();
    let is_written = AtomicBool::new(false);
    let read_until_written = || loop {
        let is_last = is_written.load(SeqCst);
        match fs::read(&path) {
            Ok(found) => assert!(versions.contains(&found), "a reader saw a part of a file"),
            Err(error) => assert!(error.kind() == ErrorKind::NotFound && !is_last, "{error}"),
        }
        if is_last {
            break;
        }
    };
    let write_both_versions = |_| {
        let mut batch = WriteBatch::new(&fx.gpu);
        sources.iter().for_each(|source| _ = batch.write_file(&path, [(source, 0)]));
        batch.run()?.total().map(drop)
    };
    std::thread::scope(|scope| {
        scope.spawn(read_until_written);
        let written = (0..10).try_for_each(write_both_versions);
        is_written.store(true, SeqCst);
        written
    })?;
    assert_eq!(listing(fx.folder())?, [path]);
    Ok(())
}

pub fn a_failed_write_fails_its_whole_file_and_leaves_the_old_one(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let cache = fx.gpu.alloc_from(&pattern(1, 3 * MIB))?;
    let old_path = fx.path_with(b"old")?;
    let small_path = fx.path();
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    set_limit(Resource::Fsize, 2 * MIB + 100)?;
    for way in WAYS {
        let mut batch = WriteBatch::new(&fx.gpu);
        let too_large = batch.write_file(&old_path, pages(&cache, MIB, &[0, 1, 2])?);
        let small = batch.write_file(&small_path, pages(&cache, MIB, &[2])?);
        let results = run!(fx, way, batch)?;

        for entry in too_large {
            let error = assert_fails!(results.get(entry).unwrap(), Error::Os { .. }, "file-0");
            assert_eq!((error.raw_os_error(), error.bytes_done()), (Some(libc::EFBIG), 0));
        }
        assert_eq!(results.total_of(small)?, MIB);
        assert_eq!(fs::read(&old_path)?, b"old");
        assert_eq!(listing(fx.folder())?, [&*old_path, &*small_path]);
    }
    Ok(())
}

pub fn a_file_that_cannot_be_made_fails_alone(fx: &Fixture) -> Outcome {
    let bytes = fx.gpu.alloc_from(b"ab")?;
    let folder = fx.path();
    fs::create_dir(&folder)?;
    let plain_file = fx.path_with(b"")?;
    let good_path = fx.path();
    let refused_path = fx.path();
    for way in WAYS {
        let mut batch = WriteBatch::new(&fx.gpu);
        let onto_folder = batch.write_file(&folder, [(&bytes, 0), (&bytes, MIB as u64)]);
        let under_file = batch.write_file(plain_file.join("file"), [(&bytes, 0)]);
        let nameless = batch.write_file(folder.join(".."), [(&bytes, 0)]);
        let overflowing = batch.write_file(&refused_path, [(&bytes, 0), (&bytes, u64::MAX)]);
        let empty = batch.write_file(&refused_path, [(bytes.slice(..0)?, 0)]);
        let good = batch.write_file(&good_path, [(&bytes, 3), (&bytes, 0)]);
        let results = run!(fx, way, batch)?;

        for entry in onto_folder {
            assert_fails!(results.get(entry).unwrap(), Error::Os { .. }, "Is a directory");
        }
        assert_eq!(results.total_of(under_file).unwrap_err().kind(), ErrorKind::NotADirectory);
        assert_invalid!(results.total_of(nameless), "no file name");
        for entry in overflowing {
            assert_fails!(results.get(entry).unwrap(), Error::OffsetOverflow);
        }
        assert_invalid!(results.total_of(empty), "cannot be empty");
        assert_eq!(results.total_of(good)?, 4);
        assert_eq!(fs::read(&good_path)?, b"ab\0ab");
        assert_eq!(listing(fx.folder())?, [&*folder, &*plain_file, &*good_path]);
    }

    let mut overlapping = WriteBatch::new(&fx.gpu);
    overlapping.write_file(&refused_path, [(&bytes, 0), (&bytes, 1)]);
    assert_fails!(overlapping.run(), Error::Overlap { .. });
    Ok(())
}

pub fn a_cancelled_batch_leaves_whole_files_and_no_drafts(fx: &Fixture) -> Outcome {
    let data = pattern(1, 3 * MIB);
    let cache = fx.gpu.alloc_from(&data)?;
    let mut batch = WriteBatch::new(&fx.gpu);
    let mut files = Vec::new();
    for _ in 0..30 {
        let path = fx.path();
        files.push((batch.write_file(&path, pages(&cache, MIB, &[0, 1, 2])?), path));
    }
    let completion = batch.run_background()?;
    eventually("a file is begun", || listing(fx.folder()).is_ok_and(|paths| !paths.is_empty()))?;
    completion.cancel();
    let results = completion.wait()?;

    let mut written = Vec::new();
    for (entries, path) in files {
        if results.total_of(entries.clone()).is_ok() {
            assert_same(&fs::read(&path)?, &data);
            written.push(path);
        } else {
            entries
                .for_each(|entry| _ = assert_fails!(results.get(entry).unwrap(), Error::Cancelled));
        }
    }
    written.sort();
    assert_eq!(listing(fx.folder())?, written);
    Ok(())
}

pub fn more_files_than_the_process_may_open_go_in_one_batch(fx: &Fixture) -> Outcome {
    const FILES: usize = 600;
    run_alone(fx)?;
    let data = pattern(1, FILES * KIB);
    let source = fx.gpu.alloc_from(&data)?;
    let target = fx.buffer(data.len())?;
    let past_the_end = fx.buffer(data.len())?;
    let path = |file: usize| fx.folder().join(file.to_string());
    // A driver may open descriptors of its own at the first transfer.
    fx.file_with(&[])?.0.write_at(&source, 0)?;
    let open_before = count_own("fd");
    set_limit(Resource::Nofile, open_before + 100)?;

    let mut write = WriteBatch::new(&fx.gpu);
    let mut read = ReadBatch::new(&fx.gpu);
    for file in 0..FILES {
        let page = file * KIB..(file + 1) * KIB;
        write.write_file(path(file), [(source.slice(page.clone())?, 0)]);
        // The second range fails, so the file stays half done until the batch ends.
        let ranges = [(target.slice(page.clone())?, 0), (past_the_end.slice(page)?, MIB as u64)];
        read.read_file(path(file), ranges);
    }
    assert_eq!(write.run_background()?.wait()?.total()?, data.len());
    let results = read.run_background()?.wait()?;
    for second_range in results.iter().skip(1).step_by(2) {
        assert_fails!(second_range, Error::UnexpectedEof);
    }
    assert_same(&target.to_vec()?, &data);

    let open_files = listing("/proc/self/fd".as_ref())?.into_iter().flat_map(fs::read_link);
    assert_eq!(open_files.filter(|path| path.starts_with(fx.folder())).count(), 0);
    Ok(())
}

pub fn a_relative_path_is_fixed_when_it_is_named(fx: &Fixture) -> Outcome {
    run_alone(fx)?;
    let bytes = fx.gpu.alloc_from(b"ab")?;
    let elsewhere = fx.path();
    fs::create_dir(&elsewhere)?;
    std::env::set_current_dir(fx.folder())?;
    let mut batch = WriteBatch::new(&fx.gpu);
    batch.write_file("relative", [(&bytes, 0)]);
    std::env::set_current_dir(elsewhere)?;
    batch.run()?.total()?;
    assert_eq!(fs::read(fx.folder().join("relative"))?, b"ab");
    Ok(())
}

pub fn strict_mode_refuses_to_stage_a_named_file(fx: &Fixture) -> Outcome {
    let gpu = fx.other_device(|config| config.direct = DirectMode::Strict)?;
    let path = fx.path_with(b"ab")?;
    let on_device = gpu.alloc::<u8>(2)?;
    let mut pinned = gpu.alloc_pinned::<u8>(2)?;
    let mut batch = ReadBatch::new(&gpu);
    let staged = batch.read_file(&path, [(&on_device, 0)]);
    let in_place = batch.read_file(&path, [(&mut pinned, 0)]);
    let results = batch.run()?;
    assert_fails!(results.total_of(staged), Error::NotDirect(Reason::ByPath), "RegisteredFile");
    assert_eq!(results.total_of(in_place)?, 2);
    assert_eq!(pinned.as_slice()?, b"ab");
    Ok(())
}

fn set_checksum(path: &Path, value: &str) -> Outcome {
    let flags = rustix::fs::XattrFlags::empty();
    let set = rustix::fs::setxattr(path, "user.hipfile.crc32c", value.as_bytes(), flags);
    skip_unless(set.is_ok(), "this file system has no extended attributes")
}

/// Writes two ranges with a gap between them, of which the second is several pieces.
fn write_with_checksum(fx: &Fixture, path: &Path, way: Way) -> Result<Vec<u8>> {
    let data = pattern(9, 5 * MIB);
    let buffer = fx.gpu.alloc_from(&data)?;
    let mut batch = WriteBatch::new(&fx.gpu);
    batch.set_checksums(true);
    batch.write_file(path, [(buffer.slice(100..)?, 300), (buffer.slice(..100)?, 0)]);
    run!(fx, way, batch)?.total()?;
    Ok([&data[..100], &[0; 200], &data[100..]].concat())
}

/// The result of each range of a checked read.
fn read_checked(
    fx: &Fixture,
    path: &Path,
    ranges: &[Range<usize>],
    way: Way,
) -> Result<Vec<hipfile::Result<usize>>> {
    let buffers: Result<Vec<_>> = ranges.iter().map(|range| fx.buffer(range.len())).collect();
    let buffers = buffers?;
    let mut batch = ReadBatch::new(&fx.gpu);
    batch.set_checksums(true);
    batch.read_file(path, buffers.iter().zip(ranges.iter().map(|range| range.start as u64)));
    let results = run!(fx, way, batch)?.iter().collect();
    let _ = fx.stream.synchronize();
    Ok(results)
}

pub fn a_file_that_a_power_cut_has_left_incomplete_fails_its_checksum(fx: &Fixture) -> Outcome {
    set_checksum(&fx.path_with(b"")?, "")?;
    for way in WAYS {
        let path = fx.path();
        let expected = write_with_checksum(fx, &path, way)?;
        assert_same(&fs::read(&path)?, &expected);
        let len = expected.len();
        let reads = [[0..7, 7..len], [300..len, 0..100], [10..3 * MIB, 5..MIB]];
        for ranges in &reads {
            let before = fx.gpu.stats().checks().bytes;
            let count: hipfile::Result<usize> =
                read_checked(fx, &path, ranges, way)?.into_iter().sum();
            assert_eq!(fx.gpu.stats().checks().bytes - before, count? as u64);
        }

        let file = fs::File::options().write(true).open(&path)?;
        // The last page is lost, and then it is there with zeros.
        for len in [len - 4096, len] {
            file.set_len(len as u64)?;
            for ranges in &reads {
                for result in read_checked(fx, &path, ranges, way)? {
                    assert_fails!(result, Error::Checksum { tensor: None, .. }, "checksum");
                }
            }
        }
        set_checksum(&path, "1:x")?;
        assert_invalid!(read_checked(fx, &path, &reads[0], way)?.remove(0), "damaged");
    }
    Ok(())
}

pub fn a_file_is_checked_only_if_it_has_the_attribute(fx: &Fixture) -> Outcome {
    let path = fx.path_with(b"123456789")?;
    let checked_bytes = || {
        let results = read_checked(fx, &path, &[0..2, 2..9], Way::Background)?;
        assert_eq!(results.into_iter().sum::<hipfile::Result<usize>>()?, 9);
        anyhow::Ok(fx.gpu.stats().checks().bytes)
    };
    assert_eq!(checked_bytes()?, 0);
    // This is the format's stored sample, since git keeps no attributes.
    set_checksum(&path, "1:9:e3069283")?;
    assert_eq!(checked_bytes()?, 9);
    Ok(())
}
