//! Dropping holds up nobody. A driver's release waits for every stream and blocks other threads
//! meanwhile, so it must be put off while a stream is busy.
#![allow(unsafe_code)]

use std::time::Duration;

use hipfile::internals::core::device::StreamKind;
use hipfile::{Device, EventFlags, Runtime, Stream, internals};

use crate::support::flaky::flaky_device;
use crate::support::*;

/// Long enough for the reaper to have begun whatever it was going to.
fn let_the_reaper_run() {
    std::thread::sleep(Duration::from_millis(60));
}

/// Runs `case` with each kind of stream that the library can see.
fn on_each_kind_of_stream(gpu: &Device, case: impl Fn(&Stream) -> Outcome) -> Outcome {
    case(&gpu.stream()?)?;
    case(&gpu.default_stream())?;
    let raw = internals::engine(gpu).gpu().driver().create_stream(StreamKind::default())?;
    // SAFETY: the stream is never destroyed.
    case(&unsafe { gpu.borrow_stream(raw.0 as _) }?)
}

pub fn dropping_blocks_no_queueing_on_a_held_stream(fx: &Fixture) -> Outcome {
    let data = pattern(1, 64 * KIB);
    let (file, _) = fx.file_with(&data)?;
    let buffer = fx.buffer(data.len())?;
    on_each_kind_of_stream(&fx.gpu, |stream| {
        let event = fx.gpu.event()?;
        // A driver may wait for every stream when it first loads what a call needs.
        buffer.fill_async(0, stream)?;
        file.read_exact_at_async(&buffer, 0, stream)?.wait()?;
        let doomed = (
            fx.gpu.alloc::<u8>(MIB)?,
            fx.gpu.alloc_pinned::<u8>(MIB)?,
            fx.gpu.stream()?,
            fx.gpu.event()?,
            fx.kernels()?,
        );
        let gate = Gate::hold(stream)?;
        drop(doomed);
        let_the_reaper_run();
        buffer.fill_async(0, stream)?;
        let read = file.read_exact_at_async(&buffer, 0, stream)?;
        event.record(stream)?;
        gate.open()?;
        read.wait()?;
        assert_same(&buffer.to_vec()?, &data);
        Ok(())
    })
}

pub fn memory_is_released_once_the_streams_are_idle_and_no_sooner(fx: &Fixture) -> Outcome {
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    let releases_wait = internals::engine(&gpu).gpu().driver().identity().quirks;
    skip_unless(releases_wait.releases_wait_for_streams, "releasing waits for nothing here")?;
    on_each_kind_of_stream(&gpu, |stream| {
        let pinned = gpu.alloc_pinned::<u8>(MIB)?;
        let gate = Gate::hold(stream)?;
        let calls_before = driver.releases_begun();
        drop(pinned);
        let_the_reaper_run();
        assert_eq!(driver.releases_begun(), calls_before);
        gate.open()?;
        eventually("nothing is left pinned", || driver.pinned_bytes() == 0)
    })
}

pub fn dropped_device_memory_goes_back_to_the_driver(fx: &Fixture) -> Outcome {
    const LEN: usize = 256 * MIB;
    let buffer = fx.gpu.alloc::<u8>(LEN)?;
    let while_held = fx.gpu.free_bytes()?;
    drop(buffer);
    eventually("it is free", || fx.gpu.free_bytes().is_ok_and(|free| free > while_held + LEN / 2))
}

pub fn memory_that_is_not_released_yet_is_reused_and_zeroed(fx: &Fixture) -> Outcome {
    let quirks = fx.engine().gpu().driver().identity().quirks;
    skip_unless(quirks.releases_wait_for_streams, "memory is released at once here")?;
    // This stands for a busy GPU, and holds up none of the queues that the fills need.
    let _busy = fx.engine().gpu().queueing();
    let mut addresses = std::collections::BTreeSet::new();
    for _ in 0..20 {
        let buffer = fx.gpu.alloc::<u8>(MIB)?;
        let mut pinned = fx.gpu.alloc_pinned::<u8>(MIB)?;
        assert_same(&buffer.to_vec()?, &vec![0; MIB]);
        assert_same(pinned.as_slice()?, &vec![0; MIB]);
        buffer.fill(7)?;
        pinned.as_mut_slice()?.fill(7);
        addresses.extend([buffer.as_ptr() as usize, pinned.as_slice()?.as_ptr() as usize]);
    }
    assert_eq!(addresses.len(), 2);
    Ok(())
}

pub fn thousands_of_drops_do_not_fill_a_held_stream(fx: &Fixture) -> Outcome {
    // With an event for each drop, these would pass the thousand entries that a queue takes.
    const COUNT: usize = 700;
    let buffers: Vec<_> = (0..COUNT).map(|_| fx.gpu.alloc::<u8>(8)).collect::<Result<_, _>>()?;
    let kept = fx.buffer(8)?;
    let gate = Gate::hold(&fx.stream)?;
    buffers.iter().try_for_each(|buffer| buffer.fill_async(1, &fx.stream))?;
    drop(buffers);
    let_the_reaper_run();
    kept.fill_async(2, &fx.stream)?;
    gate.open()?;
    assert_eq!(kept.to_vec()?, [2; 8]);
    Ok(())
}

pub fn a_dropped_busy_stream_does_not_stall_other_requests(fx: &Fixture) -> Outcome {
    let data = pattern(2, MIB);
    let (file, _) = fx.file_with(&data)?;
    let behind_stream = fx.buffer(MIB)?;
    let mut pinned = fx.gpu.alloc_pinned::<u8>(MIB)?;
    let (slow_file, disk) = fx.stalled_file(&data)?;

    let stream = fx.gpu.stream()?;
    let gate = Gate::hold(&stream)?;
    behind_stream.fill_async(0, &stream)?;
    drop(stream);
    let_the_reaper_run();
    let waiting = file.read_exact_at_background(&behind_stream, 0)?;
    let_the_reaper_run();

    // The pump starts a request that had to wait for another. These need no queue of the GPU.
    slow_file.read_exact_at_background(&mut pinned, 0)?;
    let through_pump = file.read_exact_at_background(&mut pinned, 0)?;
    disk.resume();
    through_pump.wait()?;
    assert!(waiting.try_wait().is_none());
    gate.open()?;
    waiting.wait()?;
    assert_same(&behind_stream.to_vec()?, &data);
    Ok(())
}

/// HIP reads that stream whenever the event is used. The double ends the process if it is gone.
pub fn an_event_outlives_the_stream_that_it_was_recorded_on(fx: &Fixture) -> Outcome {
    let event = fx.gpu.event()?;
    event.record(&fx.gpu.stream()?)?;
    let_the_reaper_run();
    event.synchronize()?;
    assert!(event.query()?);
    Ok(fx.stream.wait_event(&event)?)
}

pub fn waiting_for_an_event_does_not_block_a_query_of_it(fx: &Fixture) -> Outcome {
    skip_unless(fx.gpu.runtime() != Runtime::Host, "only drivers lock their events")?;
    let event = fx.gpu.event_with(EventFlags::BLOCKING_SYNC)?;
    let gate = Gate::hold(&fx.stream)?;
    event.record(&fx.stream)?;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| event.synchronize());
        std::thread::sleep(Duration::from_millis(30));
        assert!(!event.query()?);
        gate.open()?;
        Ok(waiter.join().unwrap()?)
    })
}
