//! Dropping and forgetting things with work in flight. `cargo xtask memcheck` runs this under
//! valgrind.

use std::any::Any;
use std::fs;

use hipfile::internals::core::pool::MIN_PINNED_LIMIT;

use crate::support::*;

const LEN: usize = 300 * KIB;

/// Starts work that cannot end yet, hands all that it uses to `dispose`, and checks the result.
/// That is a device, buffers, files, a stream and completions.
fn with_work_in_flight(
    fx: &Fixture,
    gpu: hipfile::Device,
    dispose: impl FnOnce([Box<dyn Any>; 5]),
) -> Outcome {
    let (disk, data) = (SlowDisk::stalled(), pattern(1, LEN));
    let ((source, source_path), (target, path)) =
        (fx.file_on(disk.clone(), &data)?, fx.file_with(&[])?);
    let (first, second, mut pinned, stream) =
        (gpu.alloc::<u8>(LEN)?, gpu.alloc::<u8>(LEN)?, gpu.alloc_pinned::<u8>(LEN)?, gpu.stream()?);
    let mut on_host = gpu.alloc_host::<u8>(LEN)?;
    let read = source.read_exact_at_async(&first, 0, &stream)?;
    second.copy_from_async(&first, &stream)?;
    second.copy_to_async(&mut pinned, &stream)?;
    let completions = [
        read,
        target.write_at_async(&pinned, 0, &stream)?,
        target.write_at_background(&second, LEN as u64)?,
        source.read_at_background(&mut on_host, 0)?,
        target.write_at_background(&on_host, 2 * LEN as u64)?,
    ];
    let download = second.to_vec_async(&stream)?;
    dispose([
        Box::new(gpu),
        Box::new((first, second, pinned, on_host)),
        Box::new((source, target)),
        Box::new(stream),
        Box::new((completions, download)),
    ]);
    disk.resume();
    let expected = data.repeat(3);
    eventually("the work has ended", || fs::read(&path).is_ok_and(|found| found == expected))?;
    Ok(fs::remove_file(path).and(fs::remove_file(source_path))?)
}

pub fn everything_can_be_dropped_in_every_order(fx: &Fixture) -> Outcome {
    for order in 0..120 {
        // A device of its own, so that the work in flight is its last owner.
        let gpu = fx.other_device(|config| {
            (config.workers, config.pinned_limit) = (Some(2), MIN_PINNED_LIMIT)
        })?;
        with_work_in_flight(fx, gpu, |things| {
            let (mut left, mut digits) = (Vec::from(things), order);
            while let count @ 1.. = left.len() {
                drop(left.remove(digits % count));
                digits /= count;
            }
        })?;
    }
    Ok(())
}

pub fn everything_can_be_forgotten(fx: &Fixture) -> Outcome {
    for forgotten in 1..32 {
        with_work_in_flight(fx, fx.gpu.clone(), |things| {
            (0..)
                .zip(things)
                .filter(|(index, _)| forgotten >> index & 1 != 0)
                .for_each(std::mem::forget);
        })?;
    }
    Ok(fx.gpu.synchronize()?)
}

pub fn a_panic_with_work_in_flight_loses_nothing(fx: &Fixture) -> Outcome {
    with_work_in_flight(fx, fx.other_device(|_| {})?, |things| {
        let unwind = std::panic::AssertUnwindSafe(move || {
            let _dropped_while_unwinding = things;
            std::panic::resume_unwind(Box::new(()))
        });
        assert!(std::panic::catch_unwind(unwind).is_err());
    })
}
