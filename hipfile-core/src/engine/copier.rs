//! Queues the copies between staging memory and device memory.
//!
//! A driver copy costs microseconds whatever its size. So many small ranges go to a kernel instead,
//! which reads or writes the pinned block across the link itself.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;

use super::kernel_test;
use crate::base::error::{Error, Result};
use crate::base::{process, thread};
use crate::device::gpu::{Gpu, Staging};
use crate::device::table::{Row, Table};
use crate::device::{RawCopy, RawFunction, RawStream, Shape, Way};
use crate::plan::pieces::Extent;
use crate::plan::request::Request;

/// From this size on, a driver copy is as fast as the kernel, and leaves the GPU's cores alone.
const KERNEL_BELOW: usize = 1 << 20;

/// The same where the two ends differ in alignment, so that the kernel's loads are narrow.
const KERNEL_BELOW_MISALIGNED: usize = 16 << 10;

/// A launch costs about as much as two copies.
const FEW: usize = 3;

/// Loading the kernel takes as long as about this many small copies.
const WORTH_LOADING: usize = 2048;

/// At 16 bytes each, one block's threads move a page at a time.
const THREADS: u32 = 256;

/// This many blocks have a MiB in flight, which fills the link.
const BLOCKS: u32 = 256;

/// Bytes that are contiguous both in a block of staging memory and on the device.
#[derive(Clone, Copy, Debug)]
struct Segment {
    /// From the start of the block.
    staged_at: usize,
    address: usize,
    len: usize,
    /// Which buffer of which request. Two can be neighbours, and no driver copy may span both.
    buffer: (usize, u32),
}

/// A list of segments, with neighbours joined.
#[derive(Debug, Default)]
pub(super) struct Segments(Vec<Segment>);

impl Segments {
    /// Adds the first `len` bytes of an extent whose piece is staged at `base` in its block.
    pub(super) fn push(&mut self, request: &Request, base: usize, extent: &Extent, len: usize) {
        let buffer =
            (std::ptr::from_ref(request) as usize, request.entries[extent.entry as usize].memory);
        self.add(Segment {
            staged_at: base + extent.staged_at as usize,
            address: extent.address,
            len,
            buffer,
        });
    }

    fn add(&mut self, next: Segment) {
        match self.0.last_mut() {
            _ if next.len == 0 => {}
            Some(last)
                if (last.staged_at + last.len, last.address + last.len, last.buffer)
                    == (next.staged_at, next.address, next.buffer) =>
            {
                last.len += next.len;
            }
            _ => self.0.push(next),
        }
    }

    pub(super) fn join(mut lists: impl Iterator<Item = Self>) -> Self {
        let mut joined = lists.next().unwrap_or_default();
        lists.flat_map(|list| list.0).for_each(|segment| joined.add(segment));
        joined
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The geometry of a launch that copies `rows`, of which there is at least one.
pub(super) fn shape_for(rows: &[Row]) -> Shape {
    let count = rows.len() as u32;
    let longest = rows.iter().map(|row| row.len).max().unwrap_or(0);
    let depth = longest.div_ceil(16 * THREADS).min(BLOCKS.div_ceil(count));
    Shape { grid: [count, depth, 1], block: [THREADS, 1, 1], shared_bytes: 0 }
}

/// The device's copy kernel, if it has one that works.
fn load(gpu: &Arc<Gpu>) -> Option<RawFunction> {
    let kernel = gpu.driver().copy_kernel()?;
    let is_trusted = !gpu.driver().identity().quirks.copy_kernel_needs_test;
    (is_trusted || kernel_test::passes(gpu, kernel)).then_some(kernel)
}

#[derive(Debug)]
pub(super) struct Copier {
    gpu: Arc<Gpu>,
    kernel: Arc<OnceLock<Option<RawFunction>>>,
    /// Small copies that went to the driver for want of the kernel.
    missed: AtomicUsize,
}

impl Copier {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), kernel: Arc::default(), missed: AtomicUsize::new(0) }
    }

    /// Loads the kernel now, and says whether there is one.
    pub(super) fn load_kernel(&self) -> bool {
        self.kernel.get_or_init(|| load(&self.gpu)).is_some()
    }

    /// The kernel, for `count` copies. Loading may wait for every stream, so it is done on a thread
    /// of its own, while the driver goes on with the copies.
    fn kernel(&self, count: usize) -> Option<RawFunction> {
        if let Some(kernel) = self.kernel.get() {
            return *kernel;
        }
        let before = self.missed.fetch_add(count, Relaxed);
        if before < WORTH_LOADING && before + count >= WORTH_LOADING {
            let (gpu, kernel) = (Arc::clone(&self.gpu), Arc::clone(&self.kernel));
            let work = move || Ok(*kernel.get_or_init(|| load(&gpu)));
            let _ = thread::spawn("load", || _ = process::unless_exiting(work));
        }
        None
    }

    /// `late` is where the device sees a late request's two words.
    ///
    /// # Safety
    /// The stream is live, and both ends of each segment stay valid until it has run the copies.
    pub(super) unsafe fn enqueue(
        &self,
        stream: RawStream,
        way: Way,
        block: &Staging,
        segments: &Segments,
        late: Option<usize>,
    ) -> Result<()> {
        let suits_kernel = |segment: &&Segment| {
            let in_step = (segment.address ^ segment.staged_at).is_multiple_of(16);
            late.is_some()
                || segment.len < if in_step { KERNEL_BELOW } else { KERNEL_BELOW_MISALIGNED }
        };
        let small = segments.0.iter().filter(suits_kernel).count();
        let kernel = block
            .view()
            .filter(|_| small >= FEW || late.is_some())
            .and_then(|view| Some((view, self.kernel(small)?)));
        if late.is_some() && kernel.is_none() {
            return Err(Error::Internal("a late request needs the copy kernel".into()));
        }
        for segment in
            segments.0.iter().filter(|segment| kernel.is_none() || !suits_kernel(segment))
        {
            let (staged, len) = (block.address() + segment.staged_at, segment.len);
            let (to, from) = if way == Way::ToDevice {
                (segment.address, staged)
            } else {
                (staged, segment.address)
            };
            // SAFETY: passed on from the caller.
            unsafe { self.gpu.driver().copy(stream, RawCopy { way, to, from, len }) }?;
        }
        let Some((view, kernel)) = kernel else { return Ok(()) };

        let mut table = Table {
            block: view as u64,
            late: late.unwrap_or(0) as u64,
            to_device: u64::from(way == Way::ToDevice),
            ..Zeroable::zeroed()
        };
        let mut rest = segments.0.iter().filter(suits_kernel);
        let launches = small.div_ceil(Table::ROWS);
        for _ in 0..launches {
            let mut rows = 0;
            for (row, segment) in
                table.rows.iter_mut().take(small.div_ceil(launches)).zip(&mut rest)
            {
                *row = Row {
                    address: segment.address as u64,
                    staged_at: segment.staged_at as u32,
                    len: segment.len as u32,
                };
                rows += 1;
            }
            let shape = shape_for(&table.rows[..rows]);
            // SAFETY: the kernel takes a table, and the caller vouches for the ranges in it.
            unsafe { self.gpu.driver().launch(stream, kernel, shape, bytemuck::bytes_of(&table)) }?;
        }
        Ok(())
    }
}
