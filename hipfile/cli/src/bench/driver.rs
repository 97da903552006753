//! Calls straight to the GPU's driver, against which the library's own are measured.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use anyhow::{Result, bail};
use hip_sys::hip::{Hip, hipMemcpyKind};
use hipfile::{Device, DeviceBuffer, Runtime, Stream};

/// Makes `gpu` the calling thread's current one, as raw calls need it to be.
pub(super) fn make_current(gpu: &Device) -> Result<()> {
    let ordinal = i32::try_from(gpu.index())?;
    match gpu.runtime() {
        // SAFETY: the runtime checks device numbers.
        Runtime::Hip => unsafe { Hip::load()?.hipSetDevice(ordinal) }?,
        Runtime::Cuda => {
            let cuda = hip_sys::cuda::load()?;
            let mut device = 0;
            let mut context = null_mut();
            // SAFETY: the outputs are live, and the primary context is never released.
            unsafe {
                cuda.cuDeviceGet(&mut device, ordinal)?;
                cuda.cuDevicePrimaryCtxRetain(&mut context, device)?;
                cuda.cuCtxSetCurrent(context)?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Copies `from` to the start of `to`, `count` times, and waits. The stream's GPU must be current.
///
/// # Safety
/// No other work is using `to`.
pub(super) unsafe fn upload(
    to: &DeviceBuffer<u8>,
    from: &[u8],
    count: usize,
    stream: &Stream,
) -> Result<()> {
    let len = from.len();
    let to = to.slice(..len)?.as_ptr();
    let from = from.as_ptr();
    let raw = stream.as_raw();
    match stream.device().runtime() {
        Runtime::Hip => {
            let hip = Hip::load()?;
            let kind = hipMemcpyKind::hipMemcpyHostToDevice;
            // SAFETY: the stream and both ranges are borrowed until the copies have been waited for.
            unsafe {
                let copy = |_| hip.hipMemcpyAsync(to.cast(), from.cast(), len, kind, raw.cast());
                let queued = (0..count).try_for_each(copy);
                hip.hipStreamSynchronize(raw.cast()).and(queued)?;
            }
        }
        Runtime::Cuda => {
            let cuda = hip_sys::cuda::load()?;
            // SAFETY: the stream and both ranges are borrowed until the copies have been waited for.
            unsafe {
                let copy = |_| cuda.cuMemcpyHtoDAsync_v2(to as u64, from.cast(), len, raw.cast());
                let queued = (0..count).try_for_each(copy);
                cuda.cuStreamSynchronize(raw.cast()).and(queued)?;
            }
        }
        Runtime::Host => {
            for _ in 0..count {
                // SAFETY: the host device's memory is ordinary memory, which nothing else is using.
                unsafe { std::hint::black_box(to).copy_from_nonoverlapping(from, len) };
            }
        }
        other => bail!("the benchmark has no raw copy for the {other} runtime"),
    }
    Ok(())
}
