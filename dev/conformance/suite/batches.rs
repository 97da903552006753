//! Batches and strided reads.

use std::sync::{Arc, Mutex};
use std::{fs, io};

use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use hipfile::{
    Backend, BatchResults, CachePolicy, Direction, Error, Priority, ReadBatch, RegisteredFile,
    WriteBatch,
};

use crate::support::*;

macro_rules! run {
    ($fx:expr, $way:expr, $batch:expr) => {
        match $way {
            Way::Blocking => $batch.run(),
            Way::Background => $batch.run_background().and_then(hipfile::Completion::wait),
            Way::Ordered => $batch.run_async(&$fx.stream).and_then(|batch| {
                let (results, reported) = (batch.wait()?, $fx.stream.synchronize());
                assert_eq!(results.total().is_ok(), reported.is_ok());
                Ok(results)
            }),
        }
    };
}

pub(crate) use run;

/// Ranges of `len` bytes or a few fewer: a file offset, a buffer offset and a length for each.
fn scatter(len: usize, count: usize, ragged: bool) -> Vec<(usize, usize, usize)> {
    let mut random = Random(len as u64);
    let places = random.shuffled(2 * count).into_iter().zip(random.shuffled(2 * count)).take(count);
    let range = |(from, to): (usize, usize)| {
        let [a, b, short] =
            [(); 3].map(|()| if ragged { random.below(len.min(40) / 3 + 1) } else { 0 });
        (from * len + a, to * len + b, len - a.max(b) - short)
    };
    places.map(range).collect()
}

fn read_scattered(
    fx: &Fixture,
    way: Way,
    file: &RegisteredFile,
    data: &[u8],
    ranges: &[(usize, usize, usize)],
) -> Outcome {
    let (buffer, mut expected, mut batch) =
        (fx.buffer(data.len())?, vec![UNTOUCHED; data.len()], ReadBatch::new(&fx.gpu));
    for &(offset, at, len) in ranges {
        batch.read_exact_at(file, buffer.slice(at..at + len)?, offset as u64);
        expected[at..at + len].copy_from_slice(&data[offset..offset + len]);
    }
    let results: BatchResults = run!(fx, way, batch)?;
    assert!(results.iter().map(Result::ok).eq(ranges.iter().map(|range| Some(range.2))));
    assert_same(&buffer.to_vec()?, &expected);
    Ok(())
}

pub fn scattered_ranges_arrive_with_and_without_the_copy_kernel(fx: &Fixture) -> Outcome {
    let shapes = [
        (7, 2000, true),
        (512, 1500, false),
        (4096, 700, true),
        (4096, 700, false),
        (144 * KIB, 30, false),
        (100_000, 30, true),
    ];
    for (round, (len, count, ragged)) in [(4096, 50, true)].into_iter().chain(shapes).enumerate() {
        if round == 1 {
            assert!(fx.engine().load_copy_kernel() || fx.gpu.runtime() == hipfile::Runtime::Hip);
        }
        let (data, ranges) = (pattern(len, 2 * len * count), scatter(len, count, ragged));
        let ((source, _), buffer) = (fx.file_with(&data)?, fx.gpu.alloc_from(&data)?);
        for way in WAYS {
            read_scattered(fx, way, &source, &data, &ranges)?;

            let mut expected = vec![UNTOUCHED; data.len()];
            let ((target, path), mut batch) = (fx.file_with(&expected)?, WriteBatch::new(&fx.gpu));
            for &(offset, at, len) in &ranges {
                batch.write_at(&target, buffer.slice(at..at + len)?, offset as u64);
                expected[offset..offset + len].copy_from_slice(&data[at..at + len]);
            }
            run!(fx, way, batch)?.total()?;
            assert_same(&fs::read(path)?, &expected);
        }
    }
    Ok(())
}

pub fn cold_small_ranges_arrive(fx: &Fixture) -> Outcome {
    let data = pattern(1, 2 * 4096 * 1500);
    let (file, path) = fx.file_with(&data)?;
    for (way, policy) in
        WAYS.into_iter().zip([CachePolicy::Auto, CachePolicy::Use, CachePolicy::Bypass])
    {
        let file = file.with_cache_policy(policy);
        for ragged in [false, true] {
            evict(&path)?;
            read_scattered(fx, way, &file, &data, &scatter(4096, 1500, ragged))?;
        }
    }
    Ok(())
}

pub fn a_batch_spans_files_buffers_and_kinds_of_memory(fx: &Fixture) -> Outcome {
    let lens = [0, 1, 5000, 3 * MIB + 1];
    let files = lens.map(|len| fx.file_with(&pattern(len, len)).unwrap().0);
    for way in WAYS {
        let buffers = lens.map(|len| fx.buffer(len + 10).unwrap());
        let (mut pinned, mut batch) = (fx.gpu.alloc_pinned::<u8>(200)?, ReadBatch::new(&fx.gpu));
        files.iter().zip(&buffers).for_each(|(file, buffer)| _ = batch.read_at(file, buffer, 0));
        let both = pinned.slice_mut(..)?;
        batch.read_exact_at(&files[2], both.slice(..100)?, 0);
        assert_eq!(batch.read_exact_at(&files[3], both.slice(100..)?, 0), 5);
        let counts = run!(fx, way, batch)?.iter().collect::<Result<Vec<_>, _>>()?;
        assert_eq!(counts, [&lens[..], &[100, 100]].concat());
        for (len, buffer) in lens.into_iter().zip(&buffers) {
            assert_same(&buffer.to_vec()?, &[pattern(len, len), vec![UNTOUCHED; 10]].concat());
        }
        assert_same(pinned.as_slice()?, &[pattern(lens[2], 100), pattern(lens[3], 100)].concat());
        assert_eq!(run!(fx, way, ReadBatch::new(&fx.gpu))?.total()?, 0);
    }
    Ok(())
}

pub fn neighbouring_allocations_are_not_copied_as_one(fx: &Fixture) -> Outcome {
    const LEN: usize = 64 * KIB;
    let data = pattern(5, 32 * LEN);
    let mut buffers = (0..32).map(|_| fx.buffer(LEN)).collect::<Result<Vec<_>>>()?;
    buffers.sort_by_key(|buffer| buffer.as_ptr());
    let touch = buffers.array_windows().any(|[a, b]| a.as_ptr().wrapping_add(LEN) == b.as_ptr());
    skip_unless(touch, "no two allocations are neighbours")?;
    for way in WAYS {
        let ((source, _), (target, path)) = (fx.file_with(&data)?, fx.file_with(&[])?);
        let (mut reads, mut writes) = (ReadBatch::new(&fx.gpu), WriteBatch::new(&fx.gpu));
        for (offset, buffer) in (0..).step_by(LEN).zip(&buffers) {
            buffer.fill(0)?;
            reads.read_exact_at(&source, buffer, offset);
            writes.write_at(&target, buffer, offset);
        }
        run!(fx, way, reads)?.total()?;
        run!(fx, way, writes)?.total()?;
        assert_same(&fs::read(path)?, &data);
    }
    Ok(())
}

pub fn one_bad_entry_fails_alone(fx: &Fixture) -> Outcome {
    let data = pattern(2, 10_000);
    let (file, path) = fx.file_on(SlowDisk::failing_at(3500, libc::EIO), &data)?;
    let write_only = RegisteredFile::from_fd(fs::File::options().write(true).open(path)?)?;
    let theirs = fx.other_device(|_| {})?.alloc::<u8>(1)?;
    for way in WAYS {
        let (buffer, mut batch) = (fx.buffer(13_000)?, ReadBatch::new(&fx.gpu));
        let part = |index: usize| buffer.slice(index * 1000..(index + 1) * 1000).unwrap();
        // These are neighbours, so they start out as one system call.
        (0..11).for_each(|index| _ = batch.read_exact_at(&file, part(index), index as u64 * 1000));
        batch.read_at(&write_only, part(11), 0);
        batch.read_at(&file, part(12), u64::MAX);
        batch.read_at(&file, &theirs, 0);
        let (results, found) = (run!(fx, way, batch)?, buffer.to_vec()?);
        let result = |index| results.get(index).unwrap();
        assert_eq!(assert_fails!(result(3), Error::Os { .. }, "at offset 3000").bytes_done(), 500);
        assert_fails!(result(10), Error::UnexpectedEof);
        assert_fails!(result(11), Error::WriteOnly);
        assert_fails!(result(12), Error::OffsetOverflow);
        assert_fails!(result(13), Error::DeviceMismatch(_));
        assert!(results.get(14).is_none() && results.iter().filter(Result::is_ok).count() == 9);
        assert_same(&found[..3500], &data[..3500]);
        assert_same(&found[4000..], &[&data[4000..], &[UNTOUCHED; 3000]].concat());
    }
    Ok(())
}

pub fn an_entry_is_not_taken_for_valid_by_its_likeness_to_the_last(fx: &Fixture) -> Outcome {
    let (file, _) = fx.file_with(b"abcdefgh")?;
    let (other_file, _) = fx.file_with(b"ABCDEFGH")?;
    let buffer = fx.buffer(8)?;
    let other_buffer = fx.buffer(1)?;
    let foreign = fx.other_device(|_| {})?.alloc::<u8>(2)?;
    let mut batch = ReadBatch::new(&fx.gpu);
    // The others lie between the first two, or try to.
    batch.read_at(&file, buffer.slice(0..1)?, 0);
    batch.read_at(&file, buffer.slice(1..2)?, 100);
    batch.read_exact_at(&file, buffer.slice(2..3)?, 50);
    batch.read_at(&file, buffer.slice(3..4)?, u64::MAX);
    batch.read_at(&file, foreign.slice(..1)?, 1);
    batch.read_at(&file, foreign.slice(1..)?, 1);
    batch.read_at(&file, buffer.slice(4..5)?, 2);
    batch.read_at(&file, &other_buffer, 3);
    batch.read_at(&file, buffer.slice(5..5)?, 3);
    batch.read_strided_at(&file, buffer.slice(5..7)?, 4, 1, 2);
    batch.read_at(&other_file, buffer.slice(7..)?, 5);
    let counts: Vec<_> = batch.run()?.iter().map(Result::ok).collect();
    assert_eq!(counts[..6], [Some(1), Some(0), None, None, None, None]);
    assert_eq!(counts[6..], [1, 1, 0, 2, 1].map(Some));
    assert_eq!(buffer.to_vec()?[4..], *b"cegF");
    assert_eq!(other_buffer.to_vec()?, b"d");
    Ok(())
}

pub fn overlapping_destinations_are_refused_with_both_named(fx: &Fixture) -> Outcome {
    let ((file, path), buffer) = (fx.file_with(&[1; 100])?, fx.buffer(100)?);
    let opened_again = open(&path, 0)?;
    for way in WAYS {
        let (mut reads, mut writes) = (ReadBatch::new(&fx.gpu), WriteBatch::new(&fx.gpu));
        for (file, range) in [
            (&file, 50..60),
            (&file, 0..10),
            (&file, 10..20),
            (&file, 55..55),
            (&opened_again, 41..51),
        ] {
            reads.read_at(file, buffer.slice(range.clone())?, 0);
            writes.write_at(file, buffer.slice(..range.len())?, range.start as u64);
        }
        let read = run!(fx, way, reads);
        assert_fails!(read, Error::Overlap { first: 0, second: 4, .. }, "entries 0 and 4");
        assert_fails!(run!(fx, way, writes), Error::Overlap { first: 0, second: 4, .. });
    }
    assert_eq!((fs::read(path)?, buffer.to_vec()?), (vec![1; 100], vec![UNTOUCHED; 100]));
    Ok(())
}

#[allow(unsafe_code)]
pub fn two_buffers_over_one_memory_overlap_only_where_their_bytes_do(fx: &Fixture) -> Outcome {
    let (file, _) = fx.file_with(b"abc")?;
    let owner = fx.buffer(3)?;
    // SAFETY: the owner outlives the alias, and each batch is waited for.
    let alias = unsafe { fx.gpu.borrow_buffer(owner.as_ptr(), 3) }?;
    let read_with_alias_at = |position: usize| {
        let mut batch = ReadBatch::new(&fx.gpu);
        batch.read_exact_at(&file, owner.slice(0..1)?, 0);
        batch.read_exact_at(&file, alias.slice(position..=position)?, 1);
        batch.read_exact_at(&file, owner.slice(2..3)?, 2);
        batch.run()?.total()
    };
    assert_fails!(read_with_alias_at(2), Error::Overlap { first: 1, second: 2, .. });
    assert_eq!(read_with_alias_at(1)?, 3);
    assert_eq!(owner.to_vec()?, b"abc");
    Ok(())
}

pub fn neighbours_are_merged_into_few_calls(fx: &Fixture) -> Outcome {
    let (disk, data) = (SlowDisk::stalled(), pattern(3, 4000 * 100));
    disk.resume();
    let order = Random(1).shuffled(4000).into_iter().enumerate();
    let ranges: Vec<_> = order.map(|(to, from)| (from * 100, to * 100, 100)).collect();
    read_scattered(fx, Way::Blocking, &fx.file_on(disk.clone(), &data)?.0, &data, &ranges)?;
    assert!(disk.calls.load(std::sync::atomic::Ordering::SeqCst) <= 40);
    Ok(())
}

pub fn strided_reads_gather_columns(fx: &Fixture) -> Outcome {
    let data = pattern(4, 4 * MIB);
    let (file, _) = fx.file_with(&data)?;
    let shapes = [(3, 10, 5000), (4096, 8192, 500), (100_001, 400_000, 10), (64, 64, 7)];
    for (way, (row, pitch, rows)) in pairs(WAYS, shapes) {
        let (buffer, mut batch) = (fx.buffer(row * rows)?, ReadBatch::new(&fx.gpu));
        batch.read_strided_at(&file, &buffer, 5, row, pitch as u64);
        assert_eq!(run!(fx, way, batch)?.total()?, row * rows);
        let expected: Vec<_> =
            data[5..].chunks(pitch).take(rows).map(|line| &line[..row]).collect();
        assert_same(&buffer.to_vec()?, &expected.concat());
    }
    let buffer = fx.buffer(30)?;
    let past_end = file.read_strided_at(&buffer, data.len() as u64 - 104, 10, 100);
    assert_eq!(assert_fails!(past_end, Error::UnexpectedEof).bytes_done(), 14);
    for (row, pitch) in [(7, 100), (10, 9), (0, 10)] {
        assert_invalid!(file.read_strided_at(&buffer, 0, row, pitch), "stride");
    }
    assert_fails!(file.read_strided_at(&buffer, 0, 10, u64::MAX), Error::OffsetOverflow);
    Ok(())
}

pub fn batches_on_different_bytes_of_one_buffer_do_not_wait_for_each_other(
    fx: &Fixture,
) -> Outcome {
    let (gpu, disk) = (fx.device_with_workers(4)?, SlowDisk::stalled());
    let ((slow, _), (quick, _), buffer) =
        (fx.file_on(disk.clone(), &[1; 10])?, fx.file_with(&[2; 10])?, gpu.alloc::<u8>(4)?);
    let interleaved = |file, first: usize| {
        let mut batch = ReadBatch::new(&gpu);
        [first, first + 2]
            .into_iter()
            .for_each(|at| _ = batch.read_at(file, buffer.slice(at..=at).unwrap(), 0));
        batch.run_background()
    };
    let stalled = interleaved(&slow, 0)?;
    interleaved(&quick, 1)?.wait()?.total()?;
    disk.resume();
    stalled.wait()?.total()?;
    assert_eq!(buffer.to_vec()?, [1, 2, 1, 2]);
    Ok(())
}

/// Enough entries that a batch is planned by stretches, of which it then has four.
const LARGE: usize = 33_000;

/// The size of their ranges.
const CELL: usize = 16;

/// Reads cell `order[i]` of `file` into cell `i` of `buffer`.
fn read_cells<'a>(
    gpu: &hipfile::Device,
    file: &RegisteredFile,
    buffer: &'a hipfile::DeviceBuffer<u8>,
    order: &[usize],
) -> hipfile::Result<ReadBatch<'a>> {
    let mut batch = ReadBatch::new(gpu);
    for (to, from) in order.iter().enumerate() {
        batch.read_exact_at(file, buffer.slice(to * CELL..(to + 1) * CELL)?, (from * CELL) as u64);
    }
    Ok(batch)
}

pub fn a_large_batch_gives_each_entry_its_bytes_and_its_result(fx: &Fixture) -> Outcome {
    fx.engine().load_copy_kernel();
    // The second file ends in the middle of a cell, and has a bad one before that.
    let contents = [pattern(1, LARGE * CELL), pattern(2, LARGE * CELL / 2 + 5)];
    let order = Random(3).shuffled(LARGE);
    let bad_entry = (1..LARGE).step_by(2).find(|entry| order[*entry] < LARGE / 4).unwrap();
    let disk = SlowDisk::failing_at((order[bad_entry] * CELL) as u64, libc::EIO);
    let files = [fx.file_with(&contents[0])?.0, fx.file_on(disk, &contents[1])?.0];
    for way in [Way::Blocking, Way::Background] {
        let buffer = fx.buffer(LARGE * CELL)?;
        let mut pinned = fx.gpu.alloc_pinned::<u8>(100)?;
        let mut batch = ReadBatch::new(&fx.gpu);
        let mut expected = vec![UNTOUCHED; buffer.len()];
        let mut counts = Vec::new();
        for (entry, cell) in order.iter().enumerate() {
            let to = buffer.slice(entry * CELL..(entry + 1) * CELL)?;
            batch.read_at(&files[entry % 2], to, (cell * CELL) as u64);
            let rest = contents[entry % 2].get(cell * CELL..).unwrap_or_default();
            let count = (entry != bad_entry).then_some(rest.len().min(CELL));
            let arrived = &rest[..count.unwrap_or(0)];
            expected[entry * CELL..][..arrived.len()].copy_from_slice(arrived);
            counts.push(count);
        }
        batch.read_exact_at(&files[0], &mut pinned, 70_000);
        batch.read_at(&files[0], buffer.slice(..CELL)?, u64::MAX);
        counts.extend([Some(100), None]);

        let results = run!(fx, way, batch)?;
        assert!(results.iter().map(Result::ok).eq(counts));
        assert_same(&buffer.to_vec()?, &expected);
        assert_same(pinned.as_slice()?, &contents[0][70_000..70_100]);
    }
    Ok(())
}

pub fn a_large_batch_is_written_and_read_back(fx: &Fixture) -> Outcome {
    let gpu = fx.other_device(|_| {})?;
    hipfile::internals::engine(&gpu).load_copy_kernel();
    let data = pattern(4, LARGE * CELL);
    let order = Random(5).shuffled(LARGE);
    let (file, _) = fx.file_with(&[])?;
    let source = gpu.alloc_from(&data)?;
    let found = gpu.alloc::<u8>(data.len())?;
    let mut writes = WriteBatch::new(&gpu);
    for (from, to) in order.iter().enumerate() {
        writes.write_at(&file, source.slice(from * CELL..(from + 1) * CELL)?, (to * CELL) as u64);
    }
    // The read waits for the write by their claims on the file.
    let written = writes.run_background()?;
    assert_eq!(read_cells(&gpu, &file, &found, &order)?.run()?.total()?, data.len());
    assert_eq!(written.wait()?.total()?, data.len());
    assert_same(&found.to_vec()?, &data);
    for direction in [Direction::Read, Direction::Write] {
        let totals = gpu.stats().totals(Backend::Staged, direction);
        assert_eq!((totals.operations, totals.bytes), (1, data.len() as u64));
    }
    Ok(())
}

pub fn a_large_batch_leaves_its_large_ranges_to_the_direct_path(fx: &Fixture) -> Outcome {
    const BANDS: usize = 4;
    let gpu = fx.other_device(|_| {})?;
    hipfile::internals::engine(&gpu).load_copy_kernel();
    let direct_bytes = || gpu.stats().totals(Backend::Direct, Direction::Read).bytes as usize;
    let data = pattern(9, BANDS * 2 * MIB);
    let file = open(&fx.path_with(&data)?, libc::O_DIRECT)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    file.read_exact_at(buffer.slice(..MIB)?, 0)?;
    skip_unless(direct_bytes() == MIB, "needs a direct path")?;
    buffer.fill(0)?;

    // Each band of the file has one large range, and then a stretch's worth of small ones.
    let mut batch = ReadBatch::new(&gpu);
    for band in (0..data.len()).step_by(2 * MIB).rev() {
        let small = (band + MIB..band + 2 * MIB).step_by(128).map(|start| start..start + 128);
        for range in small.chain(std::iter::once(band..band + MIB)) {
            batch.read_exact_at(&file, buffer.slice(range.clone())?, range.start as u64);
        }
    }
    assert_eq!(batch.run()?.total()?, data.len());
    assert_same(&buffer.to_vec()?, &data);
    assert_eq!(direct_bytes(), (1 + BANDS) * MIB);
    Ok(())
}

/// A disk that notes the offset of each call.
#[derive(Debug, Default)]
struct Offsets(Mutex<Vec<u64>>);

impl Interceptor for Offsets {
    fn admit(&self, _: Method, run: Run<'_>) -> io::Result<Admission> {
        self.0.lock().unwrap().push(run.offset);
        Ok(Admission::Make(run.bytes.size()))
    }
}

pub fn a_large_batch_is_read_in_file_order_with_neighbours_merged(fx: &Fixture) -> Outcome {
    let gpu = fx.device_with_workers(1)?;
    hipfile::internals::engine(&gpu).load_copy_kernel();
    let disk = Arc::new(Offsets::default());
    let (file, _) = fx.file_on(disk.clone(), &[0; LARGE * CELL])?;
    let buffer = gpu.alloc::<u8>(LARGE * CELL)?;
    read_cells(&gpu, &file, &buffer, &Random(6).shuffled(LARGE))?.run()?.total()?;
    let offsets = disk.0.lock().unwrap();
    assert!(offsets.is_sorted());
    assert!(offsets.len() < LARGE / 400, "{} calls", offsets.len());
    Ok(())
}

pub fn a_large_batch_with_one_overlap_moves_nothing(fx: &Fixture) -> Outcome {
    let disk = Arc::new(Offsets::default());
    let (file, _) = fx.file_on(disk.clone(), &[1; LARGE * CELL])?;
    let buffer = fx.buffer(LARGE * CELL)?;
    let order = Random(7).shuffled(LARGE);
    for way in WAYS {
        // The last entry shares a whole cell, or a byte of one.
        for shared in [9 * CELL..10 * CELL, 9 * CELL + 3..9 * CELL + 4] {
            let mut reads = read_cells(&fx.gpu, &file, &buffer, &order)?;
            reads.read_at(&file, buffer.slice(shared.clone())?, 0);
            assert_fails!(run!(fx, way, reads), Error::Overlap { first: 9, second: LARGE, .. });

            let mut writes = WriteBatch::new(&fx.gpu);
            for cell in 0..LARGE {
                writes.write_at(&file, buffer.slice(..CELL)?, (cell * CELL) as u64);
            }
            writes.write_at(&file, buffer.slice(..shared.len())?, shared.start as u64);
            assert_fails!(run!(fx, way, writes), Error::Overlap { first: 9, second: LARGE, .. });
        }
    }
    assert_eq!(*disk.0.lock().unwrap(), [0u64; 0]);
    assert_same(&buffer.to_vec()?, &[UNTOUCHED; LARGE * CELL]);
    Ok(())
}

pub fn a_large_batch_lets_others_by_and_can_be_cancelled(fx: &Fixture) -> Outcome {
    let gpu = fx.device_with_workers(2)?;
    hipfile::internals::engine(&gpu).load_copy_kernel();
    let data = pattern(8, LARGE * CELL);
    let (slow, disk) = fx.stalled_file(&data)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    let order: Vec<_> = (0..LARGE).collect();
    let batch = read_cells(&gpu, &slow, &buffer, &order)?.run_background()?;
    let calls = || disk.calls.load(std::sync::atomic::Ordering::SeqCst);
    eventually("a worker is in the first piece", || calls() == 1)?;

    let (fast, _) = fx.file_with(b"urgent")?;
    let urgent = fast.with_priority(Priority::High).read_at_background(gpu.alloc::<u8>(6)?, 0)?;
    assert_eq!(urgent.wait()?, 6);

    batch.cancel();
    disk.resume();
    let results = batch.wait()?;
    let arrived = results.iter().take_while(Result::is_ok).count();
    assert_eq!(calls(), 1);
    assert!((1..=512).contains(&arrived), "{arrived} entries arrived");
    for result in results.iter().skip(arrived) {
        assert_fails!(result, Error::Cancelled);
    }
    let mut expected = vec![0; data.len()];
    expected[..arrived * CELL].copy_from_slice(&data[..arrived * CELL]);
    assert_same(&buffer.to_vec()?, &expected);
    Ok(())
}
