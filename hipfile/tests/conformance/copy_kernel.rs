//! The kernel that copies many small ranges: a GPU uses it only if it works there.

use hipfile::{ReadBatch, Runtime};

use crate::support::*;

cases![every_runtime_has_a_working_kernel, a_gpu_works_without_a_kernel_that_it_cannot_use];

/// Reads many small ranges in reverse order, which is the kernel's job where there is one.
fn small_ranges_arrive(fx: &Fixture) -> Outcome {
    const EACH: usize = 1000;
    const COUNT: usize = 300;
    let data = pattern(1, EACH * COUNT);
    let (file, _) = fx.file_with(&data)?;
    let buffer = fx.buffer(data.len())?;
    let mut batch = ReadBatch::new(&fx.gpu);
    for (index, at) in (0..data.len()).step_by(EACH).rev().enumerate() {
        batch.read_exact_at(&file, buffer.slice(at..at + EACH)?, (index * EACH) as u64);
    }
    batch.run()?.total()?;
    assert_same(&buffer.to_vec()?, &data.rchunks(EACH).collect::<Vec<_>>().concat());
    Ok(())
}

fn every_runtime_has_a_working_kernel(fx: &Fixture) -> Outcome {
    assert!(fx.engine().load_copy_kernel());
    small_ranges_arrive(fx)
}

fn a_gpu_works_without_a_kernel_that_it_cannot_use(fx: &Fixture) -> Outcome {
    if role().is_some() {
        assert!(!fx.engine().load_copy_kernel());
        return small_ranges_arrive(fx);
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
