//! Whether two of a model's tensors hold the same values, as tied weights must.

use super::options::absence;
use super::walk::{self, WINDOW_BYTES};
use super::{Checking, LoadPlan, Model};
use crate::{Device, Result};

/// Their checksums decide, if both have some. Otherwise both are read.
pub fn are_equal(model: &Model, first: &str, second: &str) -> Result<bool> {
    let find = |name| model.get(name).ok_or_else(|| absence(model, name));
    let (first, second) = (find(first)?, find(second)?);
    if (first.dtype(), first.shape()) != (second.dtype(), second.shape()) {
        return Ok(false);
    }
    let sums = [first, second].map(|info| info.checksums(Checking::Auto));
    if let [Ok(Some(first)), Ok(Some(second))] = sums {
        return Ok(first == second);
    }

    let device = Device::host()?;
    let mut buffer = device.alloc_host::<u8>(2 * WINDOW_BYTES.min(first.bytes()))?;
    for start in (0..first.bytes()).step_by(WINDOW_BYTES) {
        let len = WINDOW_BYTES.min(first.bytes() - start);
        let mut plan = LoadPlan::new(model, &device);
        plan.set_checking(Checking::Off);
        let both = buffer.slice_mut(..)?;
        plan.read_bytes(first, start..start + len, both.slice(..len)?)?;
        plan.read_bytes(second, start..start + len, both.slice(len..2 * len)?)?;
        walk::wait(&plan.run_background()?.cancel_on_drop())?;
        let bytes = buffer.as_slice()?;
        if bytes[..len] != bytes[len..2 * len] {
            return Ok(false);
        }
    }
    Ok(true)
}
