//! The kernel that converts floats in device memory to another type.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};

use super::lazy_kernel::{TestedKernel, device_view, host_bytes, launch, noise};
use super::{Kernel, LiveStream, Memory, OpenStream, RawFunction};
use crate::base::DeviceAddress;
use crate::base::cast::{Cast, Float};
use crate::base::error::Result;

/// These two are as in `kernels/cast.c`.
const BLOCK_ELEMENTS: usize = 8192;
const ROWS: usize = 127;

/// The kernel counts a range's bytes in 32 bits.
pub(crate) const MOST_ELEMENTS: usize = 1 << 29;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    source: u64,
    destination: u64,
    count: u32,
    first: u32,
    from: u32,
    to: u32,
}

/// The kernel's argument, which its source describes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Table {
    row_count: u32,
    unused: u32,
    rows: [Row; ROWS],
}

/// Elements to convert, of which there are from one to [`MOST_ELEMENTS`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Elements {
    pub(crate) cast: Cast,
    pub(crate) source: DeviceAddress,
    pub(crate) destination: DeviceAddress,
    pub(crate) count: usize,
}

/// A kernel that has passed its test on this device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CastKernel(RawFunction);

impl TestedKernel for CastKernel {
    const KIND: Kernel = Kernel::Cast;
    const TEST_BYTES: usize = 512 << 10;

    fn new(function: RawFunction) -> Self {
        Self(function)
    }

    unsafe fn passes_test(self, stream: &OpenStream, memory: &Memory) -> Result<bool> {
        use Float::{Bf16, F16, F32};
        const RESULTS_AT: usize = 64 << 10;
        let pairs = [(F16, Bf16), (F16, F32), (Bf16, F16), (Bf16, F32), (F32, F16), (F32, Bf16)];
        // They have several blocks, wide and narrow accesses, and more rows than one launch takes.
        let counts = (0..=ROWS).map(|row| if row < pairs.len() { BLOCK_ELEMENTS + 7 } else { row });

        let source = noise(RESULTS_AT);
        let mut expected = vec![0; Self::TEST_BYTES - RESULTS_AT];
        let view = device_view(memory)?;
        let (mut ranges, mut end) = (Vec::new(), 0usize);
        for ((row, count), (from, to)) in counts.enumerate().zip(pairs.into_iter().cycle()) {
            let cast = Cast { from, to };
            let start = end.next_multiple_of(16) + if row < pairs.len() { 0 } else { row % 5 };
            end = start + count * to.width();
            cast.apply(&source[16 * row..], 0, &mut expected[start..end]);
            let destination = view + RESULTS_AT + start;
            ranges.push(Elements { cast, source: view + 16 * row, destination, count });
        }

        // SAFETY: the memory is mapped, and the caller leaves it to us.
        let bytes = unsafe { host_bytes(memory) };
        bytes.slice(0..RESULTS_AT).copy_from_slice(&source);
        bytes.slice(RESULTS_AT..Self::TEST_BYTES).fill([0; 4]);
        // SAFETY: the ranges are inside the memory, and `run` waits for the kernel.
        stream.run(|stream| unsafe { self.enqueue(stream, &ranges) })?;
        let mut found = vec![0; expected.len()];
        bytes.copy_to_slice(RESULTS_AT..Self::TEST_BYTES, &mut found);
        Ok(found == expected)
    }
}

impl CastKernel {
    /// Queues the launches that convert each range.
    ///
    /// # Safety
    /// Both ends of each range stay valid until the stream has run them.
    pub(crate) unsafe fn enqueue(self, stream: LiveStream<'_>, ranges: &[Elements]) -> Result<()> {
        for ranges in ranges.chunks(ROWS) {
            let mut table = Table { row_count: ranges.len() as u32, ..Zeroable::zeroed() };
            let mut blocks = 0;
            for (row, range) in table.rows.iter_mut().zip(ranges) {
                *row = Row {
                    source: range.source.0 as u64,
                    destination: range.destination.0 as u64,
                    count: range.count as u32,
                    first: blocks,
                    from: range.cast.from as u32,
                    to: range.cast.to as u32,
                };
                blocks += range.count.div_ceil(BLOCK_ELEMENTS) as u32;
            }
            // SAFETY: the kernel takes a table, and the caller vouches for the addresses in it.
            unsafe { launch(stream, self.0, blocks, &table) }?;
        }
        Ok(())
    }
}
