//! What the safe API adds to a driver call, and what scoring and planning cost.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::ptr::null_mut;

use anyhow::{Result, anyhow, ensure};
use hipfile::internals::core::memory::Place;
use hipfile::internals::core::plan::{Cut, Plan, Span};
use hipfile::internals::core::score::{Facts, Pairing, Reasons, score};
use hipfile::internals::engine;
use hipfile::{Backend, CachePolicy, Direction, Launch, Runtime};

use super::report::Row;
use super::report::Target::{AtLeast, AtMost};
use super::{Bench, gigabytes, medians, time};

/// Few enough to fit a hardware queue, so that only the calls are timed.
const CALLS: usize = 200;

const KERNEL: &std::ffi::CStr = c".version 6.0\n.target sm_52\n.address_size 64
    .visible .entry idle(.param .u64 to, .param .u64 from, .param .u64 count) { ret; }";

fn planning() -> Result<Row> {
    let pairing = Pairing {
        obstacles: Reasons::default(),
        align: 512,
        policy: CachePolicy::Bypass,
        strict: false,
        file_len: 1 << 30,
    };
    let facts = Facts {
        pairing,
        direction: Direction::Read,
        place: Place::Device,
        offset: 100,
        address: 100,
        len: 16 << 10,
    };
    let span =
        Span { entry: 0, store: 0, offset: facts.offset, address: facts.address, len: facts.len };
    let cut = Cut { piece_bytes: 256 << 10, piece_extents: 16, align: 4096 };
    let once = || {
        black_box(
            [Backend::Direct, Backend::InPlace, Backend::Staged]
                .map(|backend| score(backend, black_box(&facts))),
        );
        black_box(Plan::new(black_box(&[span]), cut));
    };
    let [seconds] = medians(9, || {
        Ok([time(|| anyhow::Ok(std::iter::repeat_with(once).take(10_000).count()))?])
    })?;
    Ok(Row::new("plan", "Scoring and planning a small request", seconds * 1e5, "ns").against(
        "one microsecond",
        1000.0,
        AtMost(1.0),
    ))
}

impl Bench<'_> {
    pub(super) fn calls(&self) -> Result<Vec<Row>> {
        let (target, pageable) = (&self.link.device, self.link.pinned.as_slice()?.to_vec());
        let [ours, driver] = medians(self.cached_rounds(), || {
            let driver = time(|| self.link.copy(&pageable, 1))?;
            target.fill(0)?;
            Ok([time(|| target.upload(&pageable))?, driver]
                .map(|seconds| gigabytes(pageable.len()) / seconds))
        })?;
        ensure!(target.to_vec()? == pageable, "WRONG BYTES after an upload");
        let name = format!("Upload of {} MiB of pageable memory", pageable.len() >> 20);
        let mut rows = vec![
            planning()?,
            Row::new("upload", name, ours, "GB/s").against(
                "the driver's own",
                driver,
                AtLeast(4.0),
            ),
        ];
        if self.gpu.runtime() == Runtime::Cuda {
            // On a thread whose context is current, as the raw calls need it to be.
            rows.extend(
                std::thread::scope(|scope| scope.spawn(|| self.cuda_calls()).join())
                    .map_err(|_| anyhow!("a thread panicked"))??,
            );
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
        engine(&self.gpu).gpu().driver().adopt_thread();
        let (cuda, stream) = (hip_sys::cuda::load()?, &self.link.stream);
        let (to, from, other) = (
            self.link.device.slice(..4096)?,
            self.link.pinned.slice(..4096)?,
            self.buffer.slice(..4096)?,
        );
        let (host, raw_stream) =
            (self.link.pinned.as_slice()?.as_ptr().cast(), stream.as_raw().cast());
        let mut arguments = [to.as_ptr() as u64, other.as_ptr() as u64, 4096];
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        let (mut module, mut raw_kernel) = (null_mut(), null_mut());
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
        Ok([
            Row::new("copy", "Queueing a 4 KiB pinned copy", copy, "us").against(
                "the raw driver call",
                raw_copy,
                AtMost(1.15),
            ),
            Row::new("launch", "Queueing a kernel", launch, "us").against(
                "the raw driver call",
                raw_launch,
                AtMost(1.15),
            ),
        ])
    }
}
