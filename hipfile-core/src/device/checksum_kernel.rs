//! The kernel that takes the CRC of each block of device memory, and stores it in pinned memory.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};

use super::lazy_kernel::{THREADS, TestedKernel, device_view, host_bytes, launch, noise};
use super::{Kernel, LiveStream, Memory, OpenStream, RawFunction};
use crate::base::DeviceAddress;
use crate::base::crc::{self, BLOCK};
use crate::base::error::Result;

/// These two are as in `kernels/checksum.c`.
const UNIT: usize = 16;
const ROWS: usize = 190;

/// A row's length has 32 bits, so a longer range takes several rows.
const LONGEST_ROW: usize = 4096 * BLOCK;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    start: u64,
    len: u32,
    first: u32,
}

/// The kernel's argument, which its source describes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Table {
    sums: u64,
    row_count: u32,
    lead: u32,
    shifts: [u32; THREADS + 1],
    unused: u32,
    rows: [Row; ROWS],
}

static EMPTY_TABLE: LazyLock<Table> = LazyLock::new(|| {
    let shift_back = |value: u32| match value >> 31 {
        0 => value << 1,
        _ => (value ^ crc::POLYNOMIAL) << 1 | 1,
    };
    Table {
        lead: (0..32).fold(!0, |value, _| shift_back(value)),
        shifts: std::array::from_fn(|units| crc::shifted(crc::ONE, (units * UNIT) as u64)),
        ..Zeroable::zeroed()
    }
});

/// Bytes whose blocks count from their start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summed {
    pub(crate) address: DeviceAddress,
    pub(crate) len: usize,
}

/// A kernel that has passed its test on this device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChecksumKernel(RawFunction);

impl TestedKernel for ChecksumKernel {
    const KIND: Kernel = Kernel::Checksum;
    const TEST_BYTES: usize = 4 * BLOCK;

    fn new(function: RawFunction) -> Self {
        Self(function)
    }

    unsafe fn passes_test(self, stream: &OpenStream, memory: &Memory) -> Result<bool> {
        const SUMS_AT: usize = 3 * BLOCK;
        // They have several blocks, wide and narrow loads, and each way in which a round can start.
        let long = [(0, 2 * BLOCK + 48), (7, BLOCK + 4093), (5, 4091), (16, 4096), (1, 4092)];
        let short = (1..=ROWS).map(|len| (len * 4001, len));
        let samples: Vec<(usize, usize)> = long.into_iter().chain(short).collect();

        let bytes = noise(SUMS_AT);
        let blocks = samples.iter().flat_map(|&(start, len)| bytes[start..][..len].chunks(BLOCK));
        let expected: Vec<u32> = blocks.map(crc::of).collect();

        let view = device_view(memory)?;
        // SAFETY: the memory is mapped, and the caller leaves it to us.
        unsafe { host_bytes(memory) }.slice(0..SUMS_AT).copy_from_slice(&bytes);
        let ranges = samples.iter().map(|&(start, len)| Summed { address: view + start, len });
        // SAFETY: the ranges and their sums are inside the memory, and `run` waits for the kernel.
        stream.run(|stream| unsafe { self.enqueue(stream, ranges, view + SUMS_AT) })?;
        Ok(read_sums(memory, SUMS_AT, expected.len()) == expected)
    }
}

impl ChecksumKernel {
    /// Queues the launches that store the CRC of each block of each range, one after another.
    ///
    /// # Safety
    /// The ranges, and four bytes at `sums` for each block, stay valid until the stream has run them.
    pub(crate) unsafe fn enqueue(
        self,
        stream: LiveStream<'_>,
        ranges: impl Iterator<Item = Summed>,
        mut sums: DeviceAddress,
    ) -> Result<()> {
        let cut = |Summed { address, len }| {
            let row = move |at| Summed { address: address + at, len: LONGEST_ROW.min(len - at) };
            (0..len).step_by(LONGEST_ROW).map(row)
        };
        let mut rows = ranges.flat_map(cut).peekable();
        while rows.peek().is_some() {
            let mut table = Table { sums: sums.0 as u64, ..*EMPTY_TABLE };
            let mut blocks = 0;
            for (row, Summed { address, len }) in table.rows.iter_mut().zip(&mut rows) {
                *row = Row { start: address.0 as u64, len: len as u32, first: blocks };
                table.row_count += 1;
                blocks += len.div_ceil(BLOCK) as u32;
            }
            // SAFETY: the kernel takes a table, and the caller vouches for the addresses in it.
            unsafe { launch(stream, self.0, blocks, &table) }?;
            sums = sums + blocks as usize * size_of::<u32>();
        }
        Ok(())
    }
}

/// The `count` sums at `offset` of memory that we have pinned for the kernel.
pub(crate) fn read_sums(memory: &Memory, offset: usize, count: usize) -> Vec<u32> {
    assert!(memory.device_view().is_some(), "the sums' memory is not pinned");
    let mut sums = vec![0u32; count];
    let target: &mut [u8] = bytemuck::cast_slice_mut(&mut sums);
    // SAFETY: it is host memory, to which no reference is ever made.
    unsafe { host_bytes(memory) }.copy_to_slice(offset..offset + target.len(), target);
    sums
}
