//! Rows by their indices.

use std::fs;
use std::sync::Arc;

use hipfile::internals::core::store::file::File;
use hipfile::internals::core::store::file::interceptor::Method;
use hipfile::safetensors::{Checkpoint, Dtype, Model};
use hipfile::{CachePolicy, Error, ReadBatch, RegisteredFile, Table, internals};
use rustix::fs::OFlags;

use crate::support::cache::{Counted, cached_percent, needs_a_disk};
use crate::support::*;

/// Where each table starts in its file. It is aligned to nothing.
const START: usize = 1001;

fn indices(seed: u64, count: usize, rows: usize) -> Vec<u64> {
    let mut random = Random(seed);
    (0..count).map(|_| random.below(rows) as u64).collect()
}

fn rows_of(data: &[u8], row_bytes: usize, indices: &[u64]) -> Vec<u8> {
    let row = |index: &u64| &data[START + *index as usize * row_bytes..][..row_bytes];
    indices.iter().map(row).collect::<Vec<_>>().concat()
}

fn table(file: &RegisteredFile, rows: usize, row_bytes: usize) -> Result<Table> {
    Ok(Table::new(file, START as u64, rows as u64, row_bytes)?)
}

pub fn rows_come_in_any_order_and_with_repeats(fx: &Fixture) -> Outcome {
    for (row_bytes, rows, count) in [
        (1, 500, 3),
        (256, 4000, 16),
        (256, 4000, 0),
        (250, 4000, 20_000),
        (5000, 300, 700),
        (70_001, 9, 20),
    ] {
        let data = pattern(row_bytes, START + rows * row_bytes);
        let (file, path) = fx.file_with(&data)?;
        let table = table(&file, rows, row_bytes)?;
        let mut chosen = indices(1, count, rows);
        chosen.iter_mut().zip([0, rows as u64 - 1]).for_each(|(index, edge)| *index = edge);
        let expected = rows_of(&data, row_bytes, &chosen);
        evict(&path)?;
        for way in WAYS {
            let buffer = fx.buffer(expected.len() + 2)?;
            let inside = buffer.slice(1..=expected.len())?;
            match way {
                Way::Blocking => table.read_rows(inside, &chosen)?,
                Way::Background => {
                    let read = table.read_rows_background(inside, &chosen)?;
                    assert_eq!(read.wait()?, expected.len());
                }
                Way::Ordered => {
                    let mut batch = ReadBatch::new(&fx.gpu);
                    let entries = batch.read_rows(&table, inside, chosen.iter().copied())?;
                    let results = batch.run_async(&fx.stream)?.wait()?;
                    assert_eq!(results.total_of(entries)?, expected.len());
                }
            }
            assert_same(&buffer.to_vec()?, &[&[UNTOUCHED], &expected[..], &[UNTOUCHED]].concat());
        }
        let mut on_host = fx.gpu.alloc_host::<u8>(expected.len())?;
        table.read_rows(&mut on_host, &chosen)?;
        assert_same(on_host.as_slice()?, &expected);
    }
    Ok(())
}

pub fn cached_rows_are_mapped_and_cold_ones_are_read_many_at_once(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    needs_a_disk(fx)?;
    let (rows, count) = (256 * KIB, 500);
    let data = pattern(2, START + rows * 256);
    let path = fx.path_with(&data)?;
    for (is_cached, method) in [(true, Method::Mapped), (false, Method::Uring)] {
        if !is_cached {
            evict(&path)?;
        }
        let disk = Arc::new(Counted::default());
        let file =
            internals::file(File::open(&path, OFlags::RDONLY)?.with_interceptor(disk.clone()));
        let (chosen, buffer) = (indices(3, count, rows), fx.buffer(count * 256)?);
        table(&file, rows, 256)?.read_rows(&buffer, &chosen)?;
        assert_same(&buffer.to_vec()?, &rows_of(&data, 256, &chosen));
        skip_unless(is_cached || io_uring::IoUring::new(1).is_ok(), "io_uring is denied")?;
        assert_eq!((disk.bytes(method), disk.bytes(Method::Plain)), (count * 256, 0));
    }
    Ok(())
}

pub fn cold_rows_stay_out_of_the_cache_if_asked(fx: &Fixture) -> Outcome {
    fx.only_once_per_runtime()?;
    needs_a_disk(fx)?;
    let (rows, count) = (4000, 1000);
    let data = pattern(4, START + (rows + 20) * 250);
    let (file, path) = fx.file_with(&data)?;
    evict(&path)?;
    let (chosen, buffer) = (indices(5, count, rows), fx.buffer(count * 250)?);
    table(&file, rows, 250)?.with_cache_policy(CachePolicy::Bypass).read_rows(&buffer, &chosen)?;
    assert_same(&buffer.to_vec()?, &rows_of(&data, 250, &chosen));
    assert_eq!(cached_percent(&path)?, 0);
    Ok(())
}

pub fn bad_indices_and_sizes_are_refused_before_any_byte_moves(fx: &Fixture) -> Outcome {
    let (file, _) = fx.file_with(&pattern(6, START + 40))?;
    let (table, buffer) = (table(&file, 10, 4)?, fx.buffer(8)?);
    let past = table.read_rows(&buffer, &[9, 10]);
    assert_invalid!(past, "10, at position 1", "10 rows");
    assert_invalid!(table.read_rows(&buffer, &[0, u64::MAX]));
    assert_invalid!(table.read_rows(&buffer, &[1]), "not 1 rows of 4");
    assert_fails!(Table::new(&file, 0, u64::MAX, 4), Error::OffsetOverflow);
    assert_same(&buffer.to_vec()?, &[UNTOUCHED; 8]);
    Ok(())
}

pub fn a_file_cut_short_is_an_error_and_never_a_signal(fx: &Fixture) -> Outcome {
    let (rows, count) = (1000, 600);
    let data = pattern(7, START + rows * 100);
    let (file, _) = fx.file_with(&data)?;
    let (table, buffer) = (table(&file, rows, 100)?, fx.buffer(count * 100)?);
    let mut chosen = indices(8, count, rows / 2);
    chosen[400] = rows as u64 - 1;
    table.read_rows(&buffer, &chosen)?;
    // The first cut leaves the last row's page, whose end then reads as zeros through a mapping.
    for len in [data.len() - 1, START + rows * 60] {
        file.set_len(len as u64)?;
        let error = assert_fails!(table.read_rows(&buffer, &chosen), Error::UnexpectedEof);
        assert_eq!(error.bytes_done(), 400 * 100);
    }
    chosen[400] = 0;
    table.read_rows(&buffer, &chosen)?;
    assert_same(&buffer.to_vec()?, &rows_of(&data, 100, &chosen));
    Ok(())
}

pub fn a_file_that_is_cut_and_restored_during_reads_gives_no_wrong_row(fx: &Fixture) -> Outcome {
    use std::os::unix::fs::FileExt;
    fx.only_once_per_runtime()?;
    let (rows, count) = (400, 300);
    let data = pattern(9, START + rows * 100);
    let (file, path) = fx.file_with(&data)?;
    let (table, buffer) = (table(&file, rows, 100)?, fx.buffer(count * 100)?);
    let chosen = indices(10, count, rows);
    let other = fs::OpenOptions::new().write(true).open(path)?;
    std::thread::scope(|scope| {
        let cutter = scope.spawn(|| -> Outcome {
            for cut in (0..2000).map(|turn| data.len() - 1 - turn * 13) {
                other.set_len(cut as u64)?;
                other.write_all_at(&data[cut..], cut as u64)?;
            }
            Ok(())
        });
        while !cutter.is_finished() {
            match table.read_rows(&buffer, &chosen) {
                Ok(()) => assert_same(&buffer.to_vec()?, &rows_of(&data, 100, &chosen)),
                failed => _ = assert_fails!(failed, Error::UnexpectedEof),
            }
        }
        cutter.join().unwrap()
    })
}

pub fn a_table_follows_a_file_that_has_grown(fx: &Fixture) -> Outcome {
    let data = pattern(11, START + 20_000 * 16);
    let (file, path) = fx.file_with(&data[..START + 160])?;
    let buffer = fx.buffer(50 * 16)?;
    for rows in [10, 20_000] {
        let chosen = indices(12, 50, rows);
        table(&file, rows, 16)?.read_rows(&buffer, &chosen)?;
        assert_same(&buffer.to_vec()?, &rows_of(&data, 16, &chosen));
        fs::write(&path, &data)?;
    }
    Ok(())
}

pub fn rows_wait_for_earlier_writes_to_their_table(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (file, _) = fx.file_with(&pattern(13, START + 4000))?;
    let (new_row, buffer) = (fx.gpu.alloc_from(b"new!")?, fx.buffer(4)?);
    let gate = Gate::hold(&fx.stream)?;
    file.write_at_async(&new_row, START as u64 + 999 * 4, &fx.stream)?;
    let read = table(&file, 1000, 4)?.read_rows_background(&buffer, &[999])?;
    assert!(read.wait_timeout(std::time::Duration::from_millis(30)).is_none());
    gate.open()?;
    read.wait()?;
    assert_eq!(buffer.to_vec()?, b"new!");
    Ok(())
}

pub fn a_models_tensor_is_a_table(fx: &Fixture) -> Outcome {
    let (path, mut checkpoint) = (fx.path(), Checkpoint::new(&fx.gpu));
    checkpoint.add_bytes("embedding", Dtype::U16, &[3, 2, 1], b"aaaabbbbcccc")?;
    checkpoint.add_bytes("scalar", Dtype::U8, &[], b"s")?;
    checkpoint.add_bytes("nibbles", "F4".parse()?, &[2, 1], b"n")?;
    checkpoint.add_bytes("no columns", Dtype::U8, &[5, 0], b"")?;
    checkpoint.save(&path)?;
    let (model, buffer) = (Model::open(&path)?, fx.buffer(8)?);
    let table = model.table("embedding")?;
    assert_eq!((table.rows(), table.row_bytes()), (3, 4));
    table.read_rows(&buffer, &[2, 0])?;
    assert_eq!(buffer.to_vec()?, b"ccccaaaa");
    model.table("no columns")?.read_rows(buffer.slice(..0)?, &[4, 4])?;
    for (name, why) in [("scalar", "scalar"), ("nibbles", "whole bytes"), ("other", "none called")]
    {
        assert_invalid!(model.table(name), why);
    }
    Ok(())
}
