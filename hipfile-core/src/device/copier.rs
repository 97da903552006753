//! Queues the copies between staging memory and device memory.
//!
//! A driver copy costs microseconds whatever its size. So many small ranges go to a kernel instead,
//! which reads or writes the pinned block across the link itself.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;

use smallvec::SmallVec;

use super::kernel_test::SelfTest;
use super::table::{Row, Table};
use super::{Gpu, Kernel, LiveStream, RawCopy, RawFunction, Shape, Staging, Way};
use crate::base::error::{Error, Result};
use crate::base::{DeviceAddress, process, thread};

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

/// Bytes that are contiguous both in staging memory and on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    /// From the start of the staging memory.
    pub(crate) staged_at: usize,
    pub(crate) address: DeviceAddress,
    pub(crate) len: usize,
    /// Where its buffer starts. Two buffers can be neighbours, and no driver copy may span both.
    pub(crate) buffer: DeviceAddress,
}

impl Segment {
    fn is_followed_by(&self, next: &Self) -> bool {
        self.staged_at + self.len == next.staged_at
            && self.address + self.len == next.address
            && self.buffer == next.buffer
    }

    /// Whether the kernel copies it faster than the driver does.
    fn is_small(&self) -> bool {
        let in_step = (self.address.0 ^ self.staged_at).is_multiple_of(16);
        self.len < if in_step { KERNEL_BELOW } else { KERNEL_BELOW_MISALIGNED }
    }

    fn row(&self) -> Row {
        Row {
            address: self.address.0 as u64,
            staged_at: self.staged_at as u32,
            len: self.len as u32,
        }
    }
}

/// A list of segments, with neighbours joined.
#[derive(Debug, Default)]
pub(crate) struct Segments(SmallVec<[Segment; 1]>);

impl Segments {
    #[inline]
    pub(crate) fn with_capacity(count: usize) -> Self {
        Self(SmallVec::with_capacity(count))
    }

    #[inline]
    pub(crate) fn push(&mut self, next: Segment) {
        match self.0.last_mut() {
            _ if next.len == 0 => {}
            Some(last) if last.is_followed_by(&next) => last.len += next.len,
            _ => self.0.push(next),
        }
    }

    pub(crate) fn join(mut lists: impl Iterator<Item = Self>) -> Self {
        let mut joined = lists.next().unwrap_or_default();
        lists.flat_map(|list| list.0).for_each(|segment| joined.push(segment));
        joined
    }

    pub(crate) fn is_empty(&self) -> bool {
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
    let kernel = gpu.driver().kernel(Kernel::Copy)?;
    let is_trusted = !gpu.driver().identity().quirks.copy_kernel_needs_test;
    let passes = || SelfTest::of(gpu, kernel).and_then(|test| test.run(gpu)).unwrap_or(false);
    (is_trusted || passes()).then_some(kernel)
}

/// Loads the kernel into `cell`. A load may wait for other streams, so no other thread waits for it.
fn load_into(cell: &OnceLock<Option<RawFunction>>, gpu: &Arc<Gpu>) -> Option<RawFunction> {
    let kernel = cell.get().copied().unwrap_or_else(|| load(gpu));
    *cell.get_or_init(|| kernel)
}

#[derive(Debug)]
pub(crate) struct Copier {
    gpu: Arc<Gpu>,
    /// It is set once the kernel is known to work, or not to.
    kernel: Arc<OnceLock<Option<RawFunction>>>,
    /// The kernel's test, if movable copies have been allowed before it had ended.
    test: OnceLock<&'static SelfTest>,
    /// Small copies that went to the driver for want of the kernel.
    missed: AtomicUsize,
}

impl Copier {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        let (kernel, test, missed) = Default::default();
        Self { gpu: Arc::clone(gpu), kernel, test, missed }
    }

    /// Loads the kernel now, and says whether there is one.
    pub(crate) fn load_kernel(&self) -> bool {
        load_into(&self.kernel, &self.gpu).is_some()
    }

    /// The same, but it does not wait for a test that other streams hold up. Such a test is
    /// [pending](Self::pending_test).
    pub(crate) fn load_kernel_for_movable(&self) -> bool {
        let driver = self.gpu.driver();
        if self.kernel.get().is_none()
            && driver.identity().quirks.copy_kernel_needs_test
            && let Some(kernel) = driver.kernel(Kernel::Copy)
            && let Ok(test) = SelfTest::of(&self.gpu, kernel)
            && let Ok(None) = test.run_briefly(&self.gpu)
        {
            self.test.get_or_init(|| test);
            return true;
        }
        self.load_kernel()
    }

    /// The test that must pass before a movable copy is given any bytes to move.
    pub(crate) fn pending_test(&self) -> Option<&'static SelfTest> {
        self.test.get().copied().filter(|_| !matches!(self.kernel.get(), Some(Some(_))))
    }

    /// The kernel, for `count` copies. Loading may wait for every stream, so it is done on a thread
    /// of its own, while the driver goes on with the copies.
    fn kernel(&self, count: usize) -> Option<RawFunction> {
        if let Some(kernel) = self.kernel.get() {
            return *kernel;
        }
        let before = self.missed.fetch_add(count, Relaxed);
        if before < WORTH_LOADING && before + count >= WORTH_LOADING {
            let gpu = Arc::clone(&self.gpu);
            let kernel = Arc::clone(&self.kernel);
            let work = move || Ok(load_into(&kernel, &gpu));
            let _ = thread::spawn("load", || _ = process::unless_exiting(work));
        }
        None
    }

    /// Queues the copies of `segments`, each by the driver or the kernel, whichever is faster.
    ///
    /// # Safety
    /// Both ends of each segment stay valid until the stream has run the copies.
    pub(crate) unsafe fn enqueue(
        &self,
        stream: LiveStream<'_>,
        way: Way,
        staging: &Staging,
        segments: &Segments,
    ) -> Result<()> {
        let small = || segments.0.iter().filter(|segment| segment.is_small());
        let count = small().count();
        let view = staging.view().filter(|_| count >= FEW);
        let launcher = view.and_then(|view| Some(Launcher::new(self.kernel(count)?, way, view)));
        for segment in segments.0.iter().filter(|segment| launcher.is_none() || !segment.is_small())
        {
            let staged = staging.region().address() + segment.staged_at;
            let copy = RawCopy { ends: way.between(staged, segment.address), len: segment.len };
            // SAFETY: the stream is live, and the caller keeps both ends.
            unsafe { stream.driver().copy(stream.raw(), copy) }?;
        }
        // SAFETY: the caller keeps both ends of each segment.
        launcher.map_or(Ok(()), |launcher| unsafe { launcher.launch(stream, small(), count) })
    }

    /// Queues copies whose device addresses are only known when they run. The kernel then reads two
    /// words at `words`: what to add to each address, and the address, before that, at which to stop.
    ///
    /// # Safety
    /// The words, the staging memory, and whatever memory the words will lead to stay valid until
    /// the stream has run the copies.
    pub(crate) unsafe fn enqueue_movable(
        &self,
        stream: LiveStream<'_>,
        way: Way,
        staging: &Staging,
        segments: &Segments,
        words: DeviceAddress,
    ) -> Result<()> {
        let untested = || self.test.get().map(|test| test.kernel);
        let kernel = self.kernel.get().copied().flatten().or_else(untested);
        let (Some(kernel), Some(view)) = (kernel, staging.view()) else {
            return Err(Error::Internal("movable copies need the copy kernel".into()));
        };
        let launcher = Launcher { words: Some(words), ..Launcher::new(kernel, way, view) };
        // SAFETY: the caller keeps the words and both ends.
        unsafe { launcher.launch(stream, segments.0.iter(), segments.0.len()) }
    }
}

/// What the launches for one list of segments have in common.
#[derive(Clone, Copy)]
struct Launcher {
    kernel: RawFunction,
    way: Way,
    /// Where the device sees the staging memory.
    view: DeviceAddress,
    words: Option<DeviceAddress>,
}

impl Launcher {
    fn new(kernel: RawFunction, way: Way, view: DeviceAddress) -> Self {
        Self { kernel, way, view, words: None }
    }

    /// Copies the `count` segments in as few launches as hold them, all of about one size.
    ///
    /// # Safety
    /// Both ends of each segment stay valid until the stream has run the launches.
    unsafe fn launch<'a>(
        self,
        stream: LiveStream<'_>,
        mut segments: impl Iterator<Item = &'a Segment>,
        count: usize,
    ) -> Result<()> {
        let mut table = Table {
            block: self.view.0 as u64,
            late: self.words.map_or(0, |words| words.0 as u64),
            to_device: u64::from(self.way == Way::ToDevice),
            ..Zeroable::zeroed()
        };
        let launches = count.div_ceil(Table::ROWS);
        for _ in 0..launches {
            let mut used = 0;
            for segment in segments.by_ref().take(count.div_ceil(launches)) {
                table.rows[used] = segment.row();
                used += 1;
            }
            let shape = shape_for(&table.rows[..used]);
            // SAFETY: the kernel takes a table, and the caller vouches for the ranges in it.
            unsafe {
                stream.driver().launch(stream.raw(), self.kernel, shape, bytemuck::bytes_of(&table))
            }?;
        }
        Ok(())
    }
}
