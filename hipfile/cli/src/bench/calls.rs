//! What the safe API adds to a driver call, and what choosing a path costs.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use hipfile::{CachePolicy, Direction, Launch, Runtime};

use super::{Bench, driver};
use crate::harness::Target::{AtLeast, AtMost};
use crate::harness::{Row, gigabytes, join, medians, time};

/// Few enough to fit a hardware queue, so that only the calls are timed.
const CALLS: usize = 200;

const KERNEL: &std::ffi::CStr = c".version 6.0\n.target sm_52\n.address_size 64
    .visible .entry idle(.param .u64 to, .param .u64 from, .param .u64 count) { ret; }";

impl Bench<'_> {
    /// Times `explain`, which checks and routes a request as a transfer does, and moves nothing.
    fn planning(&self) -> Result<Row> {
        const REPEATS: u32 = 10_000;
        const OFFSET: usize = 100;
        let file = self.file.with_cache_policy(CachePolicy::Bypass);
        let target = self.buffer.slice(OFFSET..OFFSET + (16 << 10))?;
        let explain = |_| black_box(file.explain(Direction::Read, target, OFFSET as u64)).map(drop);
        let [seconds] = medians(9, || Ok([time(|| (0..REPEATS).try_for_each(explain))?]))?;
        let nanoseconds = seconds * 1e9 / f64::from(REPEATS);
        Ok(Row::new("plan", "Explaining a small request", nanoseconds, "ns"))
    }

    pub(super) fn calls(&self) -> Result<Vec<Row>> {
        let target = &self.link.device;
        let pageable = self.link.pinned.as_slice()?.to_vec();
        let [ours, driver] = medians(self.cached_rounds(), || {
            let driver = time(|| self.link.copy(&pageable, 1))?;
            target.fill(0)?;
            Ok([time(|| target.upload(&pageable))?, driver]
                .map(|seconds| gigabytes(pageable.len()) / seconds))
        })?;
        ensure!(target.to_vec()? == pageable, "WRONG BYTES after an upload");
        let workload = format!("Upload of {} MiB of pageable memory", pageable.len() >> 20);
        let upload = Row::rate("upload", &workload, ours);
        let upload = upload.against("the driver's own", driver, AtLeast(4.0));
        let mut rows = vec![self.planning()?, upload];
        if self.gpu.runtime() == Runtime::Cuda {
            // On a thread whose context is current, as the raw calls need it to be.
            rows.extend(std::thread::scope(|scope| join(scope.spawn(|| self.cuda_calls())))?);
        }
        Ok(rows)
    }

    /// The microseconds of one call that queues work.
    fn per_call<E: Into<anyhow::Error>>(
        &self,
        mut call: impl FnMut() -> Result<(), E>,
    ) -> Result<f64> {
        let seconds = time(|| (0..CALLS).try_for_each(|_| call()))?;
        self.link.stream.synchronize()?;
        Ok(seconds * 1e6 / CALLS as f64)
    }

    fn cuda_calls(&self) -> Result<[Row; 2]> {
        driver::make_current(&self.gpu)?;
        let cuda = hip_sys::cuda::load()?;
        let stream = &self.link.stream;
        let to = self.link.device.slice(..4096)?;
        let from = self.link.pinned.slice(..4096)?;
        let other = self.buffer.slice(..4096)?;
        let host = from.as_ptr().cast_const().cast();
        let raw_stream = stream.as_raw().cast();
        let mut arguments = [to.as_ptr() as u64, other.as_ptr() as u64, 4096];
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        let mut module = null_mut();
        let mut raw_kernel = null_mut();
        // SAFETY: the kernel takes these three arguments and does nothing. The buffers and the
        // stream outlive each batch of calls, which is waited for.
        let [copy, raw_copy, launch, raw_launch] = unsafe {
            let kernel = self.gpu.load_module(KERNEL.to_bytes())?.function("idle")?;
            cuda.cuModuleLoadData(&mut module, KERNEL.as_ptr().cast())?;
            cuda.cuModuleGetFunction(&mut raw_kernel, module, c"idle".as_ptr())?;
            let figures = medians(100 * self.rounds, || {
                Ok([
                    self.per_call(|| to.copy_from_async(from, stream))?,
                    self.per_call(|| {
                        cuda.cuMemcpyHtoDAsync_v2(to.as_ptr() as u64, host, 4096, raw_stream)
                    })?,
                    self.per_call(|| {
                        kernel.launch(stream, Launch::new(1, 32), (to, other, 4096u64))
                    })?,
                    self.per_call(|| {
                        cuda.cuLaunchKernel(
                            raw_kernel,
                            1,
                            1,
                            1,
                            32,
                            1,
                            1,
                            0,
                            raw_stream,
                            pointers.as_mut_ptr(),
                            null_mut(),
                        )
                    })?,
                ])
            })?;
            cuda.cuModuleUnload(module)?;
            figures
        };
        let row = |id, workload, ours, raw| {
            Row::new(id, workload, ours, "us").against("the raw driver call", raw, AtMost(1.15))
        };
        Ok([
            row("copy", "Queueing a 4 KiB pinned copy", copy, raw_copy),
            row("launch", "Queueing a kernel", launch, raw_launch),
        ])
    }
}
