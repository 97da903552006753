//! The kernel that copies many small ranges: a GPU uses it only if it works there.

use hipfile::{Device, ReadBatch, Runtime};

use crate::support::flaky::flaky_device;
use crate::support::*;

/// Reads many small ranges in reverse order, which is the kernel's job where there is one.
fn small_ranges_arrive(fx: &Fixture, gpu: &Device) -> Outcome {
    const EACH: usize = 1000;
    const COUNT: usize = 300;
    let data = pattern(1, EACH * COUNT);
    let (file, _) = fx.file_with(&data)?;
    let buffer = gpu.alloc::<u8>(data.len())?;
    let mut batch = ReadBatch::new(gpu);
    for (index, at) in (0..data.len()).step_by(EACH).rev().enumerate() {
        batch.read_exact_at(&file, buffer.slice(at..at + EACH)?, (index * EACH) as u64);
    }
    batch.run()?.total()?;
    assert_same(&buffer.to_vec()?, &data.rchunks(EACH).collect::<Vec<_>>().concat());
    Ok(())
}

pub fn every_runtime_has_a_working_kernel(fx: &Fixture) -> Outcome {
    let (gpu, driver) = flaky_device(&fx.target.config, usize::MAX)?;
    assert!(gpu.load_copy_kernel());
    let launches_before = driver.calls("launch");
    small_ranges_arrive(fx, &gpu)?;
    assert!(driver.calls("launch") > launches_before, "the kernel did not run");
    assert!(driver.calls("copy") < 30, "the driver copied the ranges one by one");
    Ok(())
}

pub fn a_gpu_works_without_a_kernel_that_it_cannot_use(fx: &Fixture) -> Outcome {
    if role().is_some() {
        assert!(!fx.engine().load_copy_kernel());
        return small_ranges_arrive(fx, &fx.gpu);
    }
    let faults: &[_] = match fx.gpu.runtime() {
        Runtime::Hip if double::is_loaded() => {
            &[("HIP_DOUBLE", "broken-copy"), ("HIP_DOUBLE", "unknown-gpu")]
        }
        Runtime::Hip if is_simulated() => &[("HIPFILE_SIM_BROKEN_COPY", "1")],
        _ => &[],
    };
    skip_unless(!faults.is_empty(), "only the double and the simulator can break the kernel")?;
    for (variable, value) in faults {
        passes(fx.child("broken")?.env(variable, value))?;
    }
    Ok(())
}
