//! Stream order, and what a failure does to the work behind it.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hipfile::internals::core::device::Place;
use hipfile::{Direction, Error, Placement, StreamTransfer};

use crate::support::*;

pub fn a_transfer_waits_for_earlier_work_and_later_work_sees_it(fx: &Fixture) -> Outcome {
    for (stream, len) in pairs([&fx.stream, &fx.gpu.default_stream()], [4096, 5 * MIB + 1]) {
        let data = pattern(1, len);
        let ((source, _), (target, path)) = (fx.file_with(&data)?, fx.file_with(&[])?);
        let (buffer, before, after) = (fx.buffer(len)?, fx.buffer(len)?, fx.buffer(len)?);
        buffer.register()?;
        let gate = Gate::hold(stream)?;
        buffer.fill_async(7, stream)?;
        before.copy_from_async(&buffer, stream)?;
        let write = target.write_at_async(&buffer, 0, stream)?;
        let read = source.read_at_async(&buffer, 0, stream)?;
        after.copy_from_async(&buffer, stream)?;
        assert!(
            write.wait_timeout(Duration::from_millis(20)).is_none() && read.try_wait().is_none()
        );
        assert_eq!(fs::metadata(&path)?.len(), 0);
        gate.open()?;
        stream.synchronize()?;
        assert_eq!(write.try_wait().transpose()?, Some(len));
        assert_eq!(read.try_wait().transpose()?, Some(len));
        assert_same(&fs::read(&path)?, &vec![7; len]);
        assert_same(&before.to_vec()?, &vec![7; len]);
        assert_same(&after.to_vec()?, &data);
    }
    Ok(())
}

pub fn queueing_does_not_wait_for_the_disk(fx: &Fixture) -> Outcome {
    let (disk, data) = (SlowDisk::stalled(), pattern(2, 20 * MIB));
    let ((file, path), buffer) = (fx.file_on(disk.clone(), &data)?, fx.buffer(data.len())?);
    let read = file.read_at_async(&buffer, 0, &fx.stream)?;
    let write = file.write_at_async(&buffer, data.len() as u64, &fx.stream)?;
    assert!(read.try_wait().is_none() && !fx.stream.is_idle()?);
    disk.resume();
    let moved = pollster::block_on(async { Ok::<_, Error>(write.await? + read.await?) })?;
    assert_eq!(moved, 2 * data.len());
    assert_same(&fs::read(path)?, &data.repeat(2));
    Ok(())
}

pub fn a_read_sees_what_an_earlier_write_added_to_the_file(fx: &Fixture) -> Outcome {
    for len in [100, 3 * MIB + 5, 70 * MIB] {
        let data = pattern(3, len);
        let ((file, _), source, target) =
            (fx.file_with(b"head")?, fx.gpu.alloc_from(&data)?, fx.buffer(len + 9000)?);
        target.register()?;
        let gate = Gate::hold(&fx.stream)?;
        file.write_at_async(&source, 4, &fx.stream)?;
        gate.open_soon();
        assert_eq!(file.read_at_async(&target, 0, &fx.stream)?.wait()?, len + 4);
        assert_same(&target.to_vec()?, &[&b"head"[..], &data, &[UNTOUCHED; 8996]].concat());
    }
    Ok(())
}

pub fn events_order_transfers_across_streams(fx: &Fixture) -> Outcome {
    let (disk, data) = (SlowDisk::stalled(), pattern(4, 3 * MIB));
    let ((source, _), (target, path)) = (fx.file_on(disk.clone(), &data)?, fx.file_with(&[])?);
    let (buffer, other, event) = (fx.buffer(data.len())?, fx.gpu.stream()?, fx.gpu.event()?);
    source.read_at_async(&buffer, 0, &fx.stream)?;
    event.record(&fx.stream)?;
    other.wait_event(&event)?;
    let write = target.write_at_async(&buffer, 0, &other)?;
    assert!(write.wait_timeout(Duration::from_millis(20)).is_none() && !event.query()?);
    disk.resume();
    other.synchronize()?;
    assert_same(&fs::read(path)?, &data);
    Ok(())
}

pub fn a_held_stream_delays_no_other_stream_or_call(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let data = pattern(5, 40 * MIB);
    let ((file, _), held) = (fx.file_with(&data)?, [fx.gpu.stream()?, fx.gpu.stream()?]);
    let buffers = [fx.buffer(data.len())?, fx.buffer(data.len())?, fx.buffer(data.len())?];
    // Between them, the held streams take both of the largest rings.
    let gates = [Gate::hold(&held[0])?, Gate::hold(&held[1])?];
    held.iter()
        .zip(&buffers)
        .try_for_each(|(stream, buffer)| file.read_at_async(buffer, 0, stream).map(drop))?;
    for way in WAYS {
        buffers[2].fill(0)?;
        way.read(fx, &file, &buffers[2], 0)?;
        assert_same(&buffers[2].to_vec()?, &data);
    }
    gates.into_iter().try_for_each(Gate::open)?;
    for buffer in &buffers {
        assert_same(&buffer.to_vec()?, &data);
    }
    Ok(())
}

pub fn more_streams_than_queues_and_rings_all_finish(fx: &Fixture) -> Outcome {
    for (count, len) in [(100, 70 * KIB), (12, 9 * MIB)] {
        let data = pattern(6, count * len);
        let ((source, _), (target, path), buffer) =
            (fx.file_with(&data)?, fx.file_with(&[])?, fx.buffer(data.len())?);
        for at in (0..data.len()).step_by(len) {
            let (stream, part) = (fx.gpu.stream()?, buffer.slice(at..at + len)?);
            source.read_exact_at_async(part, at as u64, &stream)?;
            target.write_at_async(part, at as u64, &stream)?;
        }
        fx.gpu.synchronize()?;
        assert_same(&fs::read(path)?, &data);
    }
    Ok(())
}

pub fn thousands_of_operations_before_one_sync_all_complete(fx: &Fixture) -> Outcome {
    const LEN: usize = 1000;
    let data = pattern(7, 5000 * LEN);
    let ((source, _), (target, path), buffer) =
        (fx.file_with(&data)?, fx.file_with(&[])?, fx.buffer(LEN)?);
    for at in (0..data.len() as u64).step_by(LEN) {
        source.read_exact_at_async(&buffer, at, &fx.stream)?;
        target.write_at_async(&buffer, at, &fx.stream)?;
    }
    fx.stream.synchronize()?;
    assert_same(&fs::read(path)?, &data);
    Ok(())
}

pub fn a_blocking_call_waits_for_pending_work_on_its_bytes(fx: &Fixture) -> Outcome {
    for (len, way) in [(4096, Way::Blocking), (MIB, Way::Blocking), (MIB, Way::Background)] {
        let data = pattern(8, len);
        let ((source, _), (target, path), buffer) =
            (fx.file_with(&data)?, fx.file_with(&[])?, fx.buffer(len)?);
        let behind_gate = |queue: &dyn Fn() -> hipfile::Result<()>| {
            let gate = Gate::hold(&fx.stream)?;
            queue()?;
            gate.open_soon();
            anyhow::Ok(())
        };
        behind_gate(&|| buffer.fill_async(3, &fx.stream))?;
        way.write(fx, &target, &buffer, 0)?;
        assert_same(&fs::read(&path)?, &vec![3; len]);

        behind_gate(&|| source.read_at_async(&buffer, 0, &fx.stream).map(drop))?;
        way.write(fx, &target, &buffer, 0)?;
        assert_same(&fs::read(&path)?, &data);

        // The same goes for the bytes of a file.
        let (zeros, found) = (fx.gpu.alloc::<u8>(len)?, fx.buffer(len)?);
        behind_gate(&|| target.write_at_async(&zeros, 0, &fx.stream).map(drop))?;
        way.read(fx, &target, &found, 0)?;
        assert_same(&found.to_vec()?, &vec![0; len]);
    }
    Ok(())
}

pub fn a_failed_read_fails_the_writes_behind_it_until_reported(fx: &Fixture) -> Outcome {
    let data = pattern(9, 2 * MIB);
    let (bad, _) = fx.file_on(SlowDisk::failing_at(MIB as u64, libc::EIO), &data)?;
    let ((good, _), (target, path), buffer) =
        (fx.file_with(&data)?, fx.file_with(b"kept")?, fx.buffer(data.len())?);
    for by_synchronize in [true, false] {
        fs::write(&path, b"kept")?;
        let failed = bad.read_at_async(&buffer, 0, &fx.stream)?;
        let behind = target.write_at_async(&buffer, 0, &fx.stream)?;
        let error = assert_fails!(failed.wait(), Error::Os { .. }, "Input/output error");
        assert_eq!((error.bytes_done(), error.raw_os_error()), (MIB, Some(libc::EIO)));

        // The failure is in the past by now, and still unreported.
        assert_eq!(good.read_at_async(&buffer, 0, &fx.stream)?.wait()?, data.len());
        for write in [behind, target.write_at_async(&buffer, 0, &fx.stream)?] {
            assert_fails!(write.wait(), Error::Poisoned(_), "Input/output error");
        }
        assert_eq!(fs::read(&path)?, b"kept");

        let report = if by_synchronize {
            fx.stream.synchronize()
        } else {
            fx.stream.take_error().map_or(Ok(()), Err)
        };
        assert_fails!(report, Error::Os { .. });
        Way::Ordered.write(fx, &target, &buffer, 0)?;
        assert_same(&fs::read(&path)?, &data);
    }
    Ok(())
}

pub fn a_failed_read_fails_writes_behind_an_event(fx: &Fixture) -> Outcome {
    let ((short, _), (target, path), buffer) =
        (fx.file_with(b"too short")?, fx.file_with(b"kept")?, fx.buffer(4096)?);
    let (other, event) = (fx.gpu.stream()?, fx.gpu.event()?);
    short.read_exact_at_async(&buffer, 0, &fx.stream)?;
    event.record(&fx.stream)?;
    other.wait_event(&event)?;
    assert_fails!(target.write_at_async(&buffer, 0, &other)?.wait(), Error::Poisoned(_));
    assert_fails!(other.synchronize(), Error::Poisoned(_));
    assert_eq!(fs::read(path)?, b"kept");
    assert_eq!(target.write_at_async(&buffer, 0, &other)?.wait()?, 4096);
    assert_fails!(fx.stream.synchronize(), Error::UnexpectedEof);
    Ok(())
}

pub fn a_failed_read_shows_no_other_operations_bytes(fx: &Fixture) -> Outcome {
    let (data, secret) = (pattern(10, 12 * MIB), vec![0xfd; 12 * MIB]);
    let (bad, _) = fx.file_on(SlowDisk::failing_at(3 * MIB as u64 + 1, libc::EIO), &data)?;
    let (other, _) = fx.file_with(&secret)?;
    for way in WAYS {
        way.read(fx, &other, &fx.buffer(secret.len())?, 0)?;
        let buffer = fx.buffer(data.len())?;
        let done = assert_fails!(way.read(fx, &bad, &buffer, 0), Error::Os { .. }).bytes_done();
        let found = buffer.to_vec()?;
        assert_eq!(done, 3 * MIB + 1);
        assert_same(&found[..done], &data[..done]);
        assert!(!found.contains(&0xfd));
    }
    Ok(())
}

pub fn a_cancelled_read_releases_its_stream(fx: &Fixture) -> Outcome {
    const WORKERS: usize = 4;
    let gpu = fx.device_with_workers(WORKERS)?;
    let stream = gpu.stream()?;
    let data = pattern(11, 80 * MIB);
    let (file, disk) = fx.stalled_file(&data)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    let start = buffer.slice(..fx.target.config.pinned_limit.min(data.len()))?;
    let read = file.read_at_async(start, 0, &stream)?;
    eventually("the read has started", || disk.calls.load(SeqCst) > 0)?;
    read.cancel();
    disk.resume();
    assert_fails!(read.wait(), Error::Cancelled);
    assert_fails!(stream.synchronize(), Error::Cancelled);
    assert!(disk.calls.load(SeqCst) <= WORKERS);
    file.read_exact_at_async(&buffer, 0, &stream)?.wait()?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn a_file_cut_short_before_a_reads_turn_is_an_error(fx: &Fixture) -> Outcome {
    let (path, buffer) = (fx.path_with(&pattern(12, 2 * MIB))?, fx.buffer(2 * MIB)?);
    buffer.register()?;
    for file in [open(&path, 0)?, open(&path, libc::O_DIRECT)?] {
        fs::write(&path, pattern(12, 2 * MIB))?;
        let gate = Gate::hold(&fx.stream)?;
        let read = file.read_at_async(&buffer, 0, &fx.stream)?;
        fs::File::options().write(true).open(&path)?.set_len(5000)?;
        gate.open()?;
        assert!(assert_fails!(read.wait(), Error::FileShrank).bytes_done() <= 5000);
        assert_fails!(fx.stream.synchronize(), Error::FileShrank);
    }
    Ok(())
}

pub fn the_device_reports_a_dropped_streams_failure(fx: &Fixture) -> Outcome {
    let (full, _) = fx.file_on(SlowDisk::failing_at(0, libc::ENOSPC), &[])?;
    full.write_at_async(&fx.buffer(100)?, 0, &fx.gpu.stream()?)?;
    assert_fails!(fx.gpu.synchronize(), Error::Os { .. }, "No space left");
    Ok(fx.gpu.synchronize()?)
}

pub fn host_callbacks_give_the_same_order(fx: &Fixture) -> Outcome {
    let (gpu, data) =
        (fx.other_device(|config| config.force_callbacks = true)?, pattern(13, 30 * MIB));
    let ((source, _), (target, path), buffer) =
        (fx.file_with(&data)?, fx.file_with(&[])?, gpu.alloc::<u8>(data.len())?);
    for at in (0..data.len()).step_by(5 * MIB) {
        let (stream, part) = (gpu.stream()?, buffer.slice(at..at + 5 * MIB)?);
        source.read_at_async(part, at as u64, &stream)?;
        target.write_at_async(part, at as u64, &stream)?;
    }
    gpu.synchronize()?;
    assert_same(&fs::read(path)?, &data);
    Ok(())
}

/// What the C ABI's asynchronous calls are made of.
pub fn a_late_request_is_placed_at_its_turn(fx: &Fixture) -> Outcome {
    const ROOM: usize = 12 * MIB;
    skip_unless(fx.engine().ordered.takes_late(Place::Device), "this runtime has no copy kernel")?;
    let (mut memory, mut disk) = (pattern(14, ROOM), pattern(15, ROOM - 100));
    let (file, path) = fx.file_with(&disk)?;
    let buffer = fx.gpu.alloc_from(&memory)?;
    let first = Placement::new(1 << 30, MIB, 10 * MIB);
    let (read, write) = (Direction::Read, Direction::Write);
    for (direction, offset, at, len) in [
        (read, 4096, 16, 9 * MIB),
        (write, 7, MIB, 5 * MIB + 1),
        (read, ROOM - 300, 3, 1000),
        (write, 0, 0, 0),
        (read, 0, 0, 10 * MIB + 1),
    ] {
        let transfer = match direction {
            Direction::Read => StreamTransfer::read(&file, &buffer, first),
            Direction::Write => StreamTransfer::write(&file, &buffer, first),
        };
        let placement = Placement::new(offset as u64, at, len);
        match transfer.place_at_turn(move || Some(placement)).enqueue(&fx.stream)?.wait() {
            grown if len > first.len => _ = assert_invalid!(grown, "grown"),
            count if direction == read => {
                let there = &disk[offset..disk.len().min(offset + len)];
                assert_eq!(count?, there.len());
                memory[at..at + there.len()].copy_from_slice(there);
            }
            count => disk[offset..offset + count?].copy_from_slice(&memory[at..at + len]),
        }
        assert_same(&buffer.to_vec()?, &memory);
        assert_same(&fs::read(&path)?, &disk);
    }
    Ok(())
}

pub fn a_panic_in_a_hook_leaves_no_stream_held(fx: &Fixture) -> Outcome {
    // Unlike `panic!`, this prints nothing.
    fn planted<T>() -> T {
        std::panic::resume_unwind(Box::new("a planted panic"))
    }
    let data = pattern(16, MIB);
    let (file, _) = fx.file_with(&data)?;
    let buffer = fx.buffer(MIB)?;
    let read = || StreamTransfer::read(&file, &buffer, Placement::new(0, 0, MIB));

    let unplaced = read().place_at_turn(planted).enqueue(&fx.stream).and_then(|read| read.wait());
    assert_invalid!(unplaced, "placement");
    let _ = fx.stream.synchronize();
    assert_same(&buffer.to_vec()?, &vec![UNTOUCHED; MIB]);

    let gate = Gate::hold(&fx.stream)?;
    let reported = read().on_result(|_| planted()).enqueue(&fx.stream)?;
    reported.on_finish(planted);
    gate.open()?;
    assert_eq!(reported.wait()?, MIB);
    fx.stream.synchronize()?;
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}
