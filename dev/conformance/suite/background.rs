//! Background requests: completions, priorities and cancelling.

use std::fs;
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use hipfile::{Error, Priority};

use crate::support::*;

pub fn a_completion_can_be_polled_timed_out_and_awaited(fx: &Fixture) -> Outcome {
    let data = pattern(1, MIB);
    let ((file, disk), buffer) = (fx.stalled_file(&data)?, fx.buffer(MIB)?);
    let read = file.read_at_background(&buffer, 0)?;
    assert!(read.try_wait().is_none() && read.wait_timeout(Duration::from_millis(10)).is_none());
    disk.resume();
    assert_eq!(read.wait_timeout(Duration::MAX).transpose()?, Some(MIB));
    assert_eq!(std::thread::spawn(move || pollster::block_on(read)).join().unwrap()?, MIB);
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn a_waker_that_blocks_holds_up_no_transfer(fx: &Fixture) -> Outcome {
    struct Stuck(Mutex<(mpsc::Sender<()>, mpsc::Receiver<()>)>);
    impl Wake for Stuck {
        fn wake(self: Arc<Self>) {
            let (woken, release) = &*self.0.lock().unwrap();
            let _ = (woken.send(()), release.recv());
        }
    }
    let ((woken, was_woken), (_release, release)) = (mpsc::channel(), mpsc::channel());
    let ((file, disk), buffer) = (fx.stalled_file(&pattern(2, MIB))?, fx.buffer(MIB)?);
    let read = pin!(file.read_at_async(&buffer, 0, &fx.stream)?);
    let waker = Waker::from(Arc::new(Stuck(Mutex::new((woken, release)))));
    assert!(read.poll(&mut Context::from_waker(&waker)).is_pending());
    disk.resume();
    was_woken.recv()?;
    for way in WAYS {
        assert_eq!(way.read(fx, &file, &buffer, 0)?, MIB);
    }
    Ok(())
}

pub fn a_stalled_read_holds_up_no_stream(fx: &Fixture) -> Outcome {
    let (file, disk) = fx.stalled_file(&pattern(3, MIB))?;
    let (target, other) = (fx.buffer(MIB)?, fx.buffer(8)?);
    let read = file.read_at_background(&target, 0)?;
    for stream in (0..12).map(|_| fx.gpu.stream()).chain([Ok(fx.gpu.default_stream())]) {
        let stream = stream?;
        other.fill_async(1, &stream)?;
        stream.synchronize()?;
    }
    disk.resume();
    assert_eq!(read.wait()?, MIB);
    Ok(())
}

pub fn an_urgent_read_passes_a_stalled_bulk_write(fx: &Fixture) -> Outcome {
    let (gpu, disk, data) = (fx.device_with_workers(4)?, SlowDisk::stalled(), pattern(4, MIB));
    let ((slow, _), (cached, _)) = (fx.file_on(disk.clone(), &[])?, fx.file_with(&data)?);
    let (bulk, small) = (gpu.alloc::<u8>(80 * MIB)?, gpu.alloc::<u8>(MIB)?);
    let write = slow.write_at_background(&bulk, 0)?;
    eventually("the write has all the workers it may", || disk.calls.load(SeqCst) == 3)?;
    assert_eq!(cached.with_priority(Priority::High).read_at_background(&small, 0)?.wait()?, MIB);
    assert_eq!(disk.calls.load(SeqCst), 3);
    disk.resume();
    assert_eq!(write.wait()?, 80 * MIB);
    assert_same(&small.to_vec()?, &data);
    Ok(())
}

pub fn higher_priority_goes_first_under_a_cap_of_one_worker(fx: &Fixture) -> Outcome {
    let (gpu, disk) = (fx.device_with_workers(1)?, SlowDisk::stalled());
    let ((file, _), buffer) = (fx.file_on(disk.clone(), &pattern(5, 100))?, gpu.alloc::<u8>(400)?);
    let read = |index: usize, priority| {
        file.with_priority(priority)
            .read_at_background(buffer.slice(index * 100..index * 100 + 100)?, 0)
    };
    let first = read(0, Priority::Low)?;
    let (low, normal, high) =
        (read(1, Priority::Low)?, read(2, Priority::Normal)?, read(3, Priority::High)?);
    for next in [first, high, normal, low] {
        disk.allow(1);
        assert_eq!(next.wait()?, 100);
    }
    Ok(())
}

pub fn a_blocking_batch_can_be_interrupted_whether_it_runs_or_waits(fx: &Fixture) -> Outcome {
    let gpu = fx.device_with_workers(2)?;
    let data = pattern(4, 20 * MIB);
    let (file, disk) = fx.stalled_file(&data)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    let run = |is_interrupted: &mut dyn FnMut() -> bool| {
        let mut batch = hipfile::ReadBatch::new(&gpu);
        batch.read_exact_at(&file, &buffer, 0);
        batch.run_unless(is_interrupted)?.total()
    };

    let earlier = file.read_at_background(&buffer, 0)?;
    assert_fails!(run(&mut || true), Error::Cancelled);
    disk.resume();
    earlier.wait()?;
    gpu.synchronize()?;

    disk.allow(0);
    let slow_disk = disk.clone();
    let resume_soon = move || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        slow_disk.resume();
    };
    let mut resumer = Some(resume_soon);
    let interrupted = run(&mut || resumer.take().map(std::thread::spawn).is_some());
    assert_fails!(interrupted, Error::Cancelled);

    assert_eq!(run(&mut || false)?, data.len());
    assert_same(&buffer.to_vec()?, &data);
    Ok(())
}

pub fn cancelling_stops_at_the_next_piece(fx: &Fixture) -> Outcome {
    const WORKERS: usize = 4;
    let gpu = fx.device_with_workers(WORKERS)?;
    let buffer = gpu.alloc::<u8>(80 * MIB)?;
    for writing in [false, true] {
        let (file, disk) = fx.stalled_file(&[])?;
        file.set_len(80 * MIB as u64)?;
        let request = if writing {
            file.write_at_background(&buffer, 0)
        } else {
            file.read_at_background(&buffer, 0)
        }?;
        eventually("it has started", || disk.calls.load(SeqCst) > 0)?;
        request.cancel();
        disk.resume();
        assert!(assert_fails!(request.wait(), Error::Cancelled).bytes_done() < buffer.len());
        assert!(disk.calls.load(SeqCst) <= WORKERS);
    }
    Ok(())
}

pub fn cancelling_a_request_that_waits_its_turn_ends_it_at_once(fx: &Fixture) -> Outcome {
    let data = pattern(6, 4096);
    let (slow, disk) = fx.stalled_file(&data)?;
    let ((target, path), buffer) = (fx.file_with(&[])?, fx.buffer(4096)?);
    let read = slow.read_at_background(&buffer, 0)?;
    let (cancelled, kept) =
        (target.write_at_background(&buffer, 4096)?, target.write_at_background(&buffer, 0)?);
    cancelled.cancel();
    assert_fails!(cancelled.wait(), Error::Cancelled);
    disk.resume();
    assert_eq!((read.wait()?, kept.wait()?), (4096, 4096));
    assert_same(&fs::read(path)?, &data);
    Ok(())
}

pub fn requests_on_the_same_bytes_run_in_the_order_given(fx: &Fixture) -> Outcome {
    const LEN: usize = 3000;
    let data = pattern(7, 500 * LEN);
    let ((source, _), (target, path), buffer) =
        (fx.file_with(&data)?, fx.file_with(&[])?, fx.buffer(LEN)?);
    for at in (0..data.len() as u64).step_by(LEN) {
        source.read_exact_at_background(&buffer, at)?;
        target.write_at_background(&buffer, at)?;
    }
    fx.gpu.synchronize()?;
    assert_same(&fs::read(path)?, &data);
    Ok(())
}

pub fn a_dropped_completions_failure_reaches_the_device(fx: &Fixture) -> Outcome {
    let ((full, _), buffer) =
        (fx.file_on(SlowDisk::failing_at(50, libc::ENOSPC), &[])?, fx.buffer(100)?);
    assert_fails!(full.write_at_background(&buffer, 0)?.wait(), Error::Os { .. });
    fx.gpu.synchronize()?;
    drop(full.write_at_background(&buffer, 0)?);
    let error = assert_fails!(fx.gpu.synchronize(), Error::Os { .. }, "No space left");
    assert_eq!(error.bytes_done(), 50);
    Ok(fx.gpu.synchronize()?)
}
