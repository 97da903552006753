//! What a server needs: inherited priority, prompt cancelling, starting after events, leases, and
//! hearing of every failure.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use hipfile::internals::core::order::MAX_UNREPORTED;
use hipfile::{
    Completion, Device, DeviceBuffer, Error, Priority, ReadBatch, RegisteredFile, WriteBatch,
};

use crate::support::*;

const PAGE: usize = 4 * KIB;

/// A device whose one worker is stuck in the first of many normal reads.
struct Crowded {
    gpu: Device,
    disk: Arc<SlowDisk>,
    reads: Vec<Completion>,
}

impl Crowded {
    fn new(fx: &Fixture) -> Result<Self> {
        let gpu = fx.device_with_workers(1)?;
        let (file, disk) = fx.stalled_file(&[0; PAGE])?;
        let read = |_| Ok(file.read_at_background(gpu.alloc_pinned::<u8>(PAGE)?, 0)?);
        let reads = (0..100).map(read).collect::<Result<_>>()?;
        eventually("the worker is in a read", || disk.calls.load(SeqCst) == 1)?;
        Ok(Self { gpu, disk, reads })
    }

    /// Lets the normal reads end one at a time until `urgent` has, and says how many that took.
    fn reads_ended_before(self, urgent: &Completion) -> Result<usize> {
        let mut allowed = 0;
        while urgent
            .wait_timeout(Duration::from_millis(if allowed == 0 { 0 } else { 300 }))
            .is_none()
        {
            ensure!(allowed < 20, "the urgent request is waiting for the normal ones");
            self.disk.allow(1);
            allowed += 1;
        }
        self.disk.resume();
        self.reads.into_iter().try_for_each(|read| read.wait().map(drop))?;
        Ok(allowed)
    }
}

pub fn an_urgent_read_lends_its_priority_down_a_chain(fx: &Fixture) -> Outcome {
    let crowd = Crowded::new(fx)?;
    let data = pattern(1, PAGE);
    let (source, _) = fx.file_with(&data)?;
    let (store, _) = fx.file_with(&[])?;
    let [page, found] = [crowd.gpu.alloc::<u8>(PAGE)?, crowd.gpu.alloc(PAGE)?];

    // The first link is the page, and the second is the store.
    source.with_priority(Priority::Low).read_at_background(&page, 0)?;
    store.with_priority(Priority::Low).write_at_background(&page, 0)?;
    let urgent = store.with_priority(Priority::High).read_exact_at_background(&found, 0)?;
    assert!(crowd.reads_ended_before(&urgent)? < 20);
    assert_same(&found.to_vec()?, &data);
    Ok(())
}

pub fn an_urgent_request_on_a_stream_lends_its_priority_to_those_ahead(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let crowd = Crowded::new(fx)?;
    let (file, _) = fx.file_with(&[7; PAGE])?;
    let buffer = crowd.gpu.alloc::<u8>(PAGE)?;
    let stream = crowd.gpu.stream()?;
    for _ in 0..2 {
        file.with_priority(Priority::Low).read_at_async(&buffer, 0, &stream)?;
    }
    let urgent = file.with_priority(Priority::High).read_at_async(&buffer, 0, &stream)?;
    assert!(crowd.reads_ended_before(&urgent)? < 20);
    Ok(stream.synchronize()?)
}

pub fn cancelling_needs_no_worker(fx: &Fixture) -> Outcome {
    let crowd = Crowded::new(fx)?;
    let (file, path) = fx.file_with(&[7; MIB])?;
    let file = file.with_priority(Priority::Low).with_cache_policy(hipfile::CachePolicy::Use);
    let buffer = crowd.gpu.alloc::<u8>(MIB)?;
    for start in [read_all, write_all] {
        let request = start(&file, &buffer)?;
        request.cancel();
        assert_fails!(request.wait(), Error::Cancelled);
    }
    // Their claims are gone too, or this would wait for the worker.
    assert_same(&buffer.to_vec()?, &[0; MIB]);
    assert_same(&fs::read(path)?, &[7; MIB]);
    assert_eq!(crowd.disk.calls.load(SeqCst), 1);
    crowd.disk.resume();
    Ok(())
}

fn read_all(file: &RegisteredFile, buffer: &DeviceBuffer<u8>) -> hipfile::Result<Completion> {
    file.read_at_background(buffer, 0)
}

fn write_all(file: &RegisteredFile, buffer: &DeviceBuffer<u8>) -> hipfile::Result<Completion> {
    file.write_at_background(buffer, 0)
}

/// A write of all of `buffer` that starts after `event`.
fn write_after<'a>(
    fx: &Fixture,
    file: &RegisteredFile,
    buffer: &'a DeviceBuffer<u8>,
    event: &hipfile::Event,
) -> Result<WriteBatch<'a>> {
    let mut batch = WriteBatch::new(&fx.gpu);
    batch.write_at(file, buffer, 0);
    batch.start_after(event)?;
    Ok(batch)
}

pub fn a_batch_starts_after_its_event_and_waits_for_nothing_later(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (file, path) = fx.file_with(&[])?;
    let (other, _) = fx.file_with(&[3; PAGE])?;
    let page = fx.buffer(PAGE)?;
    let event = fx.gpu.event()?;

    let before = Gate::hold(&fx.stream)?;
    page.fill_async(1, &fx.stream)?;
    event.record(&fx.stream)?;
    let after = Gate::hold(&fx.stream)?;
    page.fill_async(2, &fx.stream)?;
    other.read_at_async(&page, 0, &fx.stream)?;

    assert_invalid!(write_after(fx, &file, &page, &event)?.run_async(&fx.stream), "wait_event");
    let write = write_after(fx, &file, &page, &event)?.run_background()?;
    assert!(write.wait_timeout(Duration::from_millis(30)).is_none());
    before.open()?;
    assert_eq!(write.wait()?.total()?, PAGE);
    assert_eq!(write_after(fx, &file, &page, &event)?.run()?.total()?, PAGE);
    assert_same(&fs::read(path)?, &[1; PAGE]);
    after.open()?;
    Ok(fx.stream.synchronize()?)
}

#[allow(unsafe_code)]
pub fn a_batch_keeps_to_its_record_whatever_becomes_of_the_event(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (file, path) = fx.file_with(&[])?;
    let page = fx.buffer(PAGE)?;
    let idle = fx.gpu.stream()?;
    for (value, is_borrowed) in [(1, false), (2, true)] {
        let event = fx.gpu.event()?;
        let gate = Gate::hold(&fx.stream)?;
        page.fill_async(value, &fx.stream)?;
        event.record(&fx.stream)?;
        let batch = if is_borrowed {
            // SAFETY: the event outlives the borrow.
            let borrowed = unsafe { fx.gpu.borrow_event(event.as_raw().expect("it is ours")) }?;
            write_after(fx, &file, &page, &borrowed)?
        } else {
            write_after(fx, &file, &page, &event)?
        };
        let write = batch.run_background()?;
        // This record is reached at once, and must not start the batch.
        event.record(&idle)?;
        event.synchronize()?;
        drop(event);
        assert!(write.wait_timeout(Duration::from_millis(30)).is_none());
        gate.open()?;
        write.wait()?.total()?;
        assert_same(&fs::read(&path)?, &[value; PAGE]);
    }
    Ok(())
}

pub fn a_write_after_an_event_behind_a_failed_read_fails(fx: &Fixture) -> Outcome {
    let (file, path) = fx.file_with(b"kept")?;
    let page = fx.buffer(PAGE)?;
    let event = fx.gpu.event()?;
    file.read_exact_at_async(&page, 0, &fx.stream)?;
    event.record(&fx.stream)?;
    let background = write_after(fx, &file, &page, &event)?.run_background()?;
    assert_fails!(background.wait()?.total(), Error::Poisoned(_));
    assert_fails!(write_after(fx, &file, &page, &event)?.run(), Error::Poisoned(_));
    assert_eq!(fs::read(path)?, b"kept");
    assert_fails!(fx.stream.synchronize(), Error::UnexpectedEof);
    Ok(())
}

pub fn an_event_that_is_reached_frees_the_bytes_before_it_and_no_others(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (file, path) = fx.file_with(&[])?;
    let cache = fx.buffer(3 * PAGE)?;
    let page = |number: usize| cache.slice(number * PAGE..(number + 1) * PAGE);
    let event = fx.gpu.event()?;
    page(1)?.fill_async(1, &fx.stream)?;
    event.record(&fx.stream)?;
    let gate = Gate::hold(&fx.stream)?;
    page(0)?.fill_async(2, &fx.stream)?;
    page(2)?.fill_async(2, &fx.stream)?;
    event.synchronize()?;

    file.write_all_at(page(1)?, 0)?;
    let later = file.write_at_background(page(2)?, PAGE as u64)?;
    assert!(later.wait_timeout(Duration::from_millis(30)).is_none());
    gate.open()?;
    later.wait()?;
    assert_same(&fs::read(path)?, &[[1; PAGE], [2; PAGE]].concat());
    Ok(())
}

pub fn events_and_syncs_can_be_awaited(fx: &Fixture) -> Outcome {
    let event = fx.gpu.event()?;
    pollster::block_on(event.reached()?)?;
    let gate = Gate::hold(&fx.stream)?;
    event.record(&fx.stream)?;
    let reached = event.reached()?;
    assert!(!reached.is_finished());
    gate.open()?;
    pollster::block_on(reached)?;

    let (file, disk) = fx.stalled_file(&[])?;
    let write = file.write_at_background(fx.buffer(PAGE)?, 0)?;
    let [synced, cancelled] =
        [file.sync_data_background(&fx.gpu)?, file.sync_data_background(&fx.gpu)?];
    cancelled.cancel();
    assert_fails!(cancelled.wait(), Error::Cancelled);
    assert!(!synced.is_finished());
    disk.resume();
    pollster::block_on(synced)?;
    assert!(write.is_finished());
    Ok(())
}

/// Says on which thread it is dropped.
struct Lease(Sender<Option<String>>);

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.0.send(std::thread::current().name().map(String::from));
    }
}

pub fn a_held_value_outlives_the_last_piece_of_a_dropped_request(fx: &Fixture) -> Outcome {
    const LEN: usize = 16 * MIB;
    let gpu = fx.device_with_workers(1)?;
    let (file, disk) = fx.stalled_file(&vec![7; LEN])?;
    let block = gpu.alloc::<u8>(LEN)?;
    let (sender, dropped) = mpsc::channel();

    let read = file.read_at_background(&block, 0)?.hold(Lease(sender)).cancel_on_drop();
    eventually("a piece has started", || disk.calls.load(SeqCst) == 1)?;
    drop(read);
    assert!(dropped.recv_timeout(Duration::from_millis(30)).is_err());
    disk.resume();
    assert_eq!(dropped.recv()?.as_deref(), Some("hipfile-drop"));
    assert_eq!(disk.calls.load(SeqCst), 1, "dropping did not cancel the other pieces");
    Ok(gpu.synchronize()?)
}

pub fn every_unseen_failure_is_reported_or_counted(fx: &Fixture) -> Outcome {
    let (file, _) = fx.file_with(&[])?;
    let byte = fx.buffer(1)?;
    for (failures, counted) in [(3, 0), (MAX_UNREPORTED + 5, 5)] {
        for offset in 0..failures {
            file.read_exact_at_background(&byte, offset as u64)?;
        }
        let errors: Vec<_> = std::iter::from_fn(|| fx.gpu.synchronize().err()).collect();
        let kept = errors.iter().filter(|error| matches!(error.root_cause(), Error::UnexpectedEof));
        assert_eq!(kept.count(), failures - counted);
        match errors.last() {
            Some(Error::MoreFailures { count, .. }) => assert_eq!(*count, counted as u64),
            _ => assert_eq!(counted, 0),
        }
    }
    Ok(())
}

pub fn stats_count_depth_errors_and_latency_by_priority(fx: &Fixture) -> Outcome {
    let (file, disk) = fx.stalled_file(&[7; PAGE])?;
    let page = fx.buffer(PAGE)?;
    let low = file.with_priority(Priority::Low);
    let [first, second] = [low.read_at_background(&page, 0)?, low.read_at_background(&page, 0)?];
    assert_eq!(fx.gpu.stats().queue(Priority::Low).depth, 2);
    second.cancel();
    std::thread::sleep(Duration::from_millis(20));
    disk.resume();
    first.wait()?;
    let mut past_end = ReadBatch::new(&fx.gpu);
    past_end.read_exact_at(&file, &page, 1);
    past_end.set_priority(Priority::High);
    assert!(past_end.run()?.total().is_err());
    file.read_at_async(&page, 0, &fx.stream)?.wait()?;

    let stats = fx.gpu.stats();
    let counts = |priority| {
        let queue = stats.queue(priority);
        [queue.depth, queue.latency.count(), queue.errors, queue.cancelled]
    };
    assert_eq!(counts(Priority::Low), [0, 2, 0, 1]);
    assert_eq!(counts(Priority::Normal), [0, 1, 0, 0]);
    assert_eq!(counts(Priority::High), [0, 1, 1, 0]);
    assert!(stats.queue(Priority::Low).latency.quantile(1.0) > Some(Duration::from_millis(20)));
    Ok(())
}

/// Passes one round's bytes from a buffer to a file and on to another buffer, at random priorities,
/// and cancels some of that. Whatever claims success must have moved the right bytes.
fn random_chain(
    gpu: &Device,
    file: &RegisteredFile,
    stream: &hipfile::Stream,
    round: u8,
    random: &mut Random,
) -> Outcome {
    // The larger count makes a request that planners start and end.
    let entries = [1, 40, 1500][random.below(3)];
    let each = 600 * KIB / entries;
    let [source, found] = [gpu.alloc::<u8>(entries * each)?, gpu.alloc(entries * each)?];
    let mut write = WriteBatch::new(gpu);
    let mut read = ReadBatch::new(gpu);
    for start in (0..source.len()).step_by(each) {
        write.write_at(file, source.slice(start..start + each)?, start as u64);
        read.read_exact_at(file, found.slice(start..start + each)?, start as u64);
    }
    let priorities = [Priority::Low, Priority::Normal, Priority::High];
    write.set_priority(priorities[random.below(3)]);
    read.set_priority(priorities[random.below(3)]);
    source.fill_async(round, stream)?;
    if random.below(2) == 0 {
        let filled = gpu.event()?;
        filled.record(stream)?;
        write.start_after(&filled)?;
    }

    let requests = [write.run_background()?, read.run_background()?];
    std::thread::sleep(Duration::from_micros(random.below(2000) as u64));
    if let Some(victim) = requests.get(random.below(3)) {
        victim.cancel();
    }
    let [written, read] = requests.map(|request| request.wait()?.total());
    for error in [&written, &read].into_iter().filter_map(|result| result.as_ref().err()) {
        ensure!(matches!(error.root_cause(), Error::Cancelled), "{error}");
    }
    if written.is_ok() && read.is_ok() {
        assert_same(&found.to_vec()?, &vec![round; found.len()]);
    }
    Ok(())
}

pub fn chains_that_are_raised_and_cancelled_at_random_all_end_truly(fx: &Fixture) -> Outcome {
    let gpu = fx.device_with_workers(3)?;
    let client = |seed: u64| {
        let (file, _) = fx.file_with(&[0; 600 * KIB])?;
        let stream = gpu.stream()?;
        let mut random = Random(seed);
        (1..=40).try_for_each(|round| random_chain(&gpu, &file, &stream, round, &mut random))
    };
    on_threads([1, 2, 3, 4], client)?;
    let stats = gpu.stats();
    let depths = [Priority::Low, Priority::Normal, Priority::High].map(|it| stats.queue(it).depth);
    assert_eq!(depths, [0; 3]);
    Ok(())
}

pub fn a_record_that_the_driver_loses_track_of_starts_no_batch(fx: &Fixture) -> Outcome {
    let (gpu, driver) = flaky::flaky_device(&fx.target.config, usize::MAX)?;
    let (file, path) = fx.file_with(b"kept")?;
    let page = gpu.alloc::<u8>(PAGE)?;
    let stream = gpu.stream()?;
    let event = gpu.event()?;
    event.record(&stream)?;
    let mut batch = WriteBatch::new(&gpu);
    batch.write_at(&file, &page, 0);
    batch.start_after(&event)?;

    driver.lost.store(true, SeqCst);
    assert_fails!(event.record(&stream), Error::Driver { .. });
    driver.lost.store(false, SeqCst);
    assert_fails!(batch.run(), Error::Driver { .. }, "planted");
    assert_eq!(fs::read(path)?, b"kept");
    Ok(())
}
