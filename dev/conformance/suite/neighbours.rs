//! Sharing a process with an application that uses the GPU too: its captures, errors and memory.
#![allow(unsafe_code)]

use std::fs;
use std::time::Duration;

use hipfile::internals::core::device::StreamKind;
use hipfile::{Backend, DeviceBuffer, Direction, Error, Priority, Reason, Runtime};

use crate::support::vendor::{Name, Vendor};
use crate::support::*;

pub fn no_call_ends_another_threads_capture(fx: &Fixture) -> Outcome {
    let vendor = Vendor::of(&fx.gpu)?;
    let theirs = fx.engine().gpu().driver().create_stream(StreamKind::default())?;
    let everything = || {
        // A new device, so that each thing is also set up during the capture.
        let gpu = fx.other_device(|_| {})?;
        let stream = gpu.stream()?;
        let event = gpu.event()?;
        for len in [4 * KIB, 3 * MIB] {
            let data = pattern(len, len);
            let (file, _) = fx.file_with(&data)?;
            let buffer = gpu.alloc_from(&data)?;
            let mut pinned = gpu.alloc_pinned::<u8>(len)?;
            buffer.register()?;
            file.read_exact_at(&buffer, 0)?;
            file.write_at_background(&buffer, 0)?.wait()?;
            file.read_exact_at_async(&buffer, 0, &stream)?;
            buffer.copy_to_async(&mut pinned, &stream)?;
            event.record(&stream)?;
            event.query()?;
            event.synchronize()?;
            assert_same(pinned.as_slice()?, &data);
            assert_same(&buffer.to_vec()?, &data);
        }
        crate::kernels::load(&gpu)?.function("add")?;
        stream.is_idle()?;
        stream.synchronize()?;
        gpu.free_bytes()?;
        drop((gpu, stream, event));
        fx.engine().gpu().flush_reaper();
        Ok(())
    };
    vendor.capturing(theirs.0, || on_another_thread(everything))
}

pub fn no_call_ends_the_capture_of_a_stream_that_we_have_used(fx: &Fixture) -> Outcome {
    let vendor = Vendor::of(&fx.gpu)?;
    let theirs = fx.engine().gpu().driver().create_stream(StreamKind::default())?;
    // SAFETY: the stream is never destroyed.
    let borrowed = unsafe { fx.gpu.borrow_stream(theirs.0 as _) }?;
    let buffer = fx.buffer(MIB)?;
    let event = fx.gpu.event()?;
    buffer.fill_async(1, &borrowed)?;
    event.record(&borrowed)?;
    let meddle = || {
        assert_fails!(fx.gpu.synchronize(), Error::Capturing);
        assert!(matches!(event.query(), Ok(_) | Err(Error::Capturing)));
        let pause = Duration::from_millis(40);
        drop(buffer);
        std::thread::sleep(pause);
        drop(borrowed);
        std::thread::sleep(pause);
        Ok(())
    };
    vendor.capturing(theirs.0, || on_another_thread(meddle))?;
    // The buffer's work can no longer be followed by an event, and it is still released.
    fx.engine().gpu().flush_reaper();
    Ok(())
}

pub fn querying_leaves_the_applications_pending_error_alone(fx: &Fixture) -> Outcome {
    const INVALID_DEVICE: u32 = 101;
    let vendor = Vendor::of(&fx.gpu)?;
    let keeps_errors =
        fx.gpu.runtime() == Runtime::Hip && hip_sys::hip::Hip::load()?.version().parts().0 >= 7;
    skip_unless(keeps_errors, "only HIP 7 keeps an error past the next call")?;
    let event = fx.gpu.event()?;
    let gate = Gate::hold(&fx.stream)?;
    event.record(&fx.stream)?;
    // SAFETY: the first takes a number, and the second nothing.
    unsafe {
        assert_eq!(vendor.status_here(Name(c"hipSetDevice", c""), &[999]), INVALID_DEVICE);
        assert!(!event.query()? && !fx.stream.is_idle()?);
        assert_eq!(vendor.status_here(Name(c"hipGetLastError", c""), &[]), INVALID_DEVICE);
    }
    gate.open()
}

/// Moves bytes both ways, with a file that would go direct if the memory allowed it. The stream
/// goes first, since it has nothing to fall back on.
fn transfers_work(fx: &Fixture, buffer: &DeviceBuffer<u8>) -> Outcome {
    buffer.register()?;
    for (seed, way) in WAYS.into_iter().rev().enumerate() {
        let data = pattern(seed, buffer.len());
        let source = open(&fx.path_with(&data)?, libc::O_DIRECT)?;
        let target = fx.path_with(&[])?;
        assert_eq!(way.read(fx, &source, buffer, 0)?, data.len());
        assert_same(&buffer.to_vec()?, &data);
        way.write(fx, &open(&target, libc::O_DIRECT)?, buffer, 0)?;
        assert_same(&fs::read(target)?, &data);
    }
    if !double::plays("ais") {
        return Ok(());
    }
    let direct_bytes = || fx.gpu.stats().totals(Backend::Direct, Direction::Read).bytes as usize;
    if double::plays("ais-takes-mappings") {
        assert_eq!(direct_bytes(), WAYS.len() * buffer.len());
        return Ok(());
    }
    let fallbacks: Vec<_> = fx.gpu.stats().fallbacks(Direction::Read).collect();
    assert_eq!(fallbacks, [(Reason::BufferRefused, WAYS.len() as u64)]);
    // The refusal is of that buffer alone.
    open(&fx.path_with(&pattern(9, MIB))?, libc::O_DIRECT)?.read_exact_at(&fx.buffer(MIB)?, 0)?;
    assert_eq!(direct_bytes(), MIB);
    Ok(())
}

pub fn expandable_segments_are_read_into_and_written_from(fx: &Fixture) -> Outcome {
    const SEGMENT: usize = 2 * MIB;
    const COUNT: usize = 5;
    let start = Vendor::of(&fx.gpu)?.expandable_segment(SEGMENT, COUNT)? as *mut u8;
    // SAFETY: the memory is never freed.
    let borrow = |len| unsafe { fx.gpu.borrow_buffer(start.wrapping_add(8192), len - 8192) };
    if fx.gpu.runtime() == Runtime::Hip {
        assert_invalid!(borrow(COUNT * SEGMENT + 1), "allocation ends");
    }
    transfers_work(fx, &borrow(COUNT * SEGMENT)?)
}

pub fn pool_memory_is_read_into_and_written_from(fx: &Fixture) -> Outcome {
    const LEN: usize = 6 * MIB;
    let start = Vendor::of(&fx.gpu)?.pool_memory(LEN)?;
    // SAFETY: the memory is never freed.
    transfers_work(fx, &unsafe { fx.gpu.borrow_buffer(start as *mut u8, LEN) }?)
}

pub fn two_allocations_side_by_side_are_not_taken_for_one(fx: &Fixture) -> Outcome {
    const LEN: usize = 64 * KIB;
    let buffers: Vec<_> = (0..32).map(|_| fx.gpu.alloc::<u8>(LEN)).collect::<Result<_, _>>()?;
    let starts: Vec<_> = buffers.iter().map(DeviceBuffer::as_ptr).collect();
    let lower = starts.iter().find(|start| starts.contains(&start.wrapping_add(LEN)));
    let lower = lower.ok_or_else(|| Skip("the runtime leaves gaps between allocations".into()))?;
    // SAFETY: it is refused.
    let borrowed = unsafe { fx.gpu.borrow_buffer(*lower, 2 * LEN) };
    assert_invalid!(borrowed, "allocation ends");
    Ok(())
}

pub fn a_stream_can_synchronize_with_the_default_one(fx: &Fixture) -> Outcome {
    let created = fx.gpu.stream_builder().synchronize_with_default(true).create()?;
    let default = fx.gpu.default_stream();
    let buffer = fx.buffer(4096)?;
    buffer.register()?;
    for (byte, first, second) in [(1, &created, &default), (2, &default, &created)] {
        let (file, path) = fx.file_with(&[])?;
        let gate = Gate::hold(first)?;
        buffer.fill_async(byte, first)?;
        let write = file.write_at_async(&buffer, 0, second)?;
        assert!(write.wait_timeout(Duration::from_millis(30)).is_none());
        gate.open()?;
        write.wait()?;
        assert_eq!(fs::read(path)?, [byte; 4096]);
    }
    Ok(())
}

pub fn streams_of_each_priority_carry_transfers(fx: &Fixture) -> Outcome {
    let data = pattern(3, MIB);
    let (file, _) = fx.file_with(&data)?;
    let mut numbers = Vec::new();
    for priority in [Priority::High, Priority::Normal, Priority::Low] {
        let stream = fx.gpu.stream_builder().priority(priority).create()?;
        let buffer = fx.buffer(MIB)?;
        file.read_exact_at_async(&buffer, 0, &stream)?.wait()?;
        assert_same(&buffer.to_vec()?, &data);
        if let Ok(vendor) = Vendor::of(&fx.gpu) {
            let mut number = i32::MAX;
            let arguments = [stream.as_raw() as usize, &raw mut number as usize];
            // SAFETY: the call takes a stream and an output.
            unsafe {
                vendor.call(Name(c"hipStreamGetPriority", c"cuStreamGetPriority"), &arguments)
            }?;
            numbers.push(number);
        }
    }
    // A lower number goes first.
    match (fx.gpu.runtime(), &numbers[..]) {
        (Runtime::Hip, &[high, normal, low]) => assert!(high < normal && normal < low),
        (Runtime::Cuda, &[high, normal, low]) => assert!(high < normal && normal == low),
        _ => {}
    }
    Ok(())
}
