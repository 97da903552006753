//! Calls straight to the GPU's driver, against which the library's own are measured.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use anyhow::{Result, bail};
use hip_sys::hip::{Hip, hipMemcpyKind};
use hipfile::{Device, DeviceSlice, Runtime, Stream};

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

/// Queues a copy of `from` to the start of `to`. The stream's GPU must be current.
///
/// # Safety
/// Until the stream has been waited for, both ranges stay allocated, and no other work uses them.
pub(super) unsafe fn queue_upload(
    to: DeviceSlice<'_, u8>,
    from: &[u8],
    stream: &Stream,
) -> Result<()> {
    let len = from.len();
    let to = to.slice(..len)?.as_ptr();
    let from = from.as_ptr();
    let raw = stream.as_raw();
    match stream.device().runtime() {
        Runtime::Hip => {
            let kind = hipMemcpyKind::hipMemcpyHostToDevice;
            // SAFETY: the stream is live, and the caller keeps both ranges for the copy.
            unsafe { Hip::load()?.hipMemcpyAsync(to.cast(), from.cast(), len, kind, raw.cast()) }?;
        }
        Runtime::Cuda => {
            let cuda = hip_sys::cuda::load()?;
            // SAFETY: the stream is live, and the caller keeps both ranges for the copy.
            unsafe { cuda.cuMemcpyHtoDAsync_v2(to as u64, from.cast(), len, raw.cast()) }?;
        }
        // SAFETY: the host device's memory is ordinary memory, which nothing else is using.
        Runtime::Host => unsafe { std::hint::black_box(to).copy_from_nonoverlapping(from, len) },
        other => bail!("the benchmark has no raw copy for the {other} runtime"),
    }
    Ok(())
}

/// Waits for the copies that [`queue_upload`] has put on `stream`.
pub(super) fn wait(stream: &Stream) -> Result<()> {
    let raw = stream.as_raw();
    match stream.device().runtime() {
        // SAFETY: the stream is borrowed for the call.
        Runtime::Hip => unsafe { Hip::load()?.hipStreamSynchronize(raw.cast()) }?,
        // SAFETY: the stream is borrowed for the call.
        Runtime::Cuda => unsafe { hip_sys::cuda::load()?.cuStreamSynchronize(raw.cast()) }?,
        _ => {}
    }
    Ok(())
}
