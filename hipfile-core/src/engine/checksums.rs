//! Takes the checksums of bytes where they lie: by a kernel for device memory, and otherwise by the
//! workers, as a write to a store of [`Sums`].
//!
//! Until the kernel has passed its test, or if it never does, device memory is copied back for the workers.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::ordered::Ordered;
use super::{Handle, Hook, Stream, Unordered};
use crate::base::crc::BLOCK;
use crate::base::error::Result;
use crate::base::{DeviceAddress, Direction, Priority, Use, process};
use crate::device::checksum_kernel::{self, ChecksumKernel, Summed};
use crate::device::lazy_kernel::{self, LazyKernel};
use crate::device::{Gpu, LiveStream, Memory, Place};
use crate::order::{Operand, Outcome, SharedStore, View};
use crate::plan::{Item, Request};
use crate::store::{CachePolicy, Sums};

/// Many parts that are shorter than this on average are summed sooner by the workers.
const SHORTEST_FOR_KERNEL: usize = 1 << 10;

/// Up to this many parts take one launch, however short they are.
const FEW: usize = 128;

/// Bytes of one sequence, and their position among the [`Sums`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Part<'a> {
    pub bytes: View<'a>,
    pub position: u64,
}

/// The launches for some parts. Their results count once they have been collected.
#[derive(Debug)]
pub struct Launches {
    state: Arc<LazyKernel<ChecksumKernel>>,
    kernel: ChecksumKernel,
    /// Each is in one block, or starts one. It comes with its position.
    ranges: Vec<(Summed, u64)>,
    count: usize,
    results: Memory,
}

impl Launches {
    fn new(
        state: &Arc<LazyKernel<ChecksumKernel>>,
        kernel: ChecksumKernel,
        parts: &[Part<'_>],
    ) -> Result<Self> {
        let mut ranges = Vec::with_capacity(parts.len());
        for &Part { bytes, position } in parts {
            let address = DeviceAddress(bytes.address());
            let head = (position.next_multiple_of(BLOCK as u64) - position) as usize;
            let head = head.min(bytes.size());
            ranges.push((Summed { address, len: head }, position));
            let rest = Summed { address: address + head, len: bytes.size() - head };
            ranges.push((rest, position + head as u64));
        }
        let count = ranges.iter().map(|(range, _)| range.len.div_ceil(BLOCK)).sum();
        let results = state.lease(count * size_of::<u32>())?;
        Ok(Self { results, state: Arc::clone(state), kernel, ranges, count })
    }

    /// # Safety
    /// The parts and the results stay allocated until the stream has run the launches.
    unsafe fn enqueue(&self, stream: LiveStream<'_>) -> Result<()> {
        let results = lazy_kernel::device_view(&self.results)?;
        let ranges = self.ranges.iter().map(|(range, _)| *range);
        // SAFETY: the results have room for each block, and the caller keeps them and the ranges.
        unsafe { self.kernel.enqueue(stream, ranges, results) }
    }

    /// Adds the results to `sums`. Their stream must have run the launches. This calls no driver.
    pub fn collect(self, sums: &Sums) {
        let mut results = checksum_kernel::read_sums(&self.results, 0, self.count).into_iter();
        for (range, position) in self.ranges {
            for (start, crc) in (0..range.len).step_by(BLOCK).zip(&mut results) {
                sums.add_crc(position + start as u64, BLOCK.min(range.len - start), crc);
            }
        }
        self.state.give_back(self.results);
    }
}

/// Takes one device's checksums.
#[derive(Debug)]
pub struct Checksums {
    state: Arc<LazyKernel<ChecksumKernel>>,
    unordered: Arc<Unordered>,
    ordered: Arc<Ordered>,
}

impl Checksums {
    pub(super) fn new(gpu: &Arc<Gpu>, unordered: &Arc<Unordered>, ordered: &Arc<Ordered>) -> Self {
        Self {
            state: LazyKernel::new(gpu),
            unordered: Arc::clone(unordered),
            ordered: Arc::clone(ordered),
        }
    }

    /// Loads the kernel now, and says whether there is one.
    pub fn load_kernel(&self) -> bool {
        self.state.load().is_some()
    }

    /// Says that this much device memory is about to be summed. Once that makes the kernel worth
    /// having, it is loaded meanwhile.
    pub fn expect(&self, bytes: usize) {
        self.state.expect(bytes);
    }

    /// Waits for a kernel that is being loaded, for as long as the workers would need for `parts`.
    pub fn wait_for_kernel(&self, parts: &[Part<'_>]) {
        self.state.wait(parts.iter().filter(|part| is_on_device(part)).map(size).sum());
    }

    /// The launches for all of `parts`, if those are in device memory and the kernel suits them.
    fn launches(&self, parts: &[Part<'_>]) -> Option<Launches> {
        let kernel = self.state.get()?;
        let bytes: usize = parts.iter().map(size).sum();
        let are_long = parts.len() <= FEW || bytes / parts.len() >= SHORTEST_FOR_KERNEL;
        let is_ours =
            |part: &Part<'_>| is_on_device(part) && Arc::ptr_eq(part.bytes.gpu(), &self.state.gpu);
        let suits = bytes > 0 && are_long && parts.iter().all(is_ours);
        // Without pinned memory for the results, the workers can still do it.
        suits.then(|| Launches::new(&self.state, kernel, parts).ok())?
    }

    fn for_workers(&self, sums: &Arc<Sums>, parts: &[Part<'_>], priority: Priority) -> Request {
        let store = SharedStore::new(Arc::clone(sums) as _);
        let mut request = Request::new(&self.state.gpu, Direction::Write);
        request.priority = priority;
        for part in parts {
            request.push(Item {
                store: &store,
                policy: CachePolicy::Auto,
                offset: part.position,
                operand: Operand::Source(part.bytes),
                rows: None,
                exact: true,
            });
        }
        request
    }

    /// Adds `parts` to `sums`, and returns once that is done. It waits for no work on their bytes.
    pub fn add(&self, sums: &Arc<Sums>, parts: &[Part<'_>], priority: Priority) -> Result<()> {
        process::check()?;
        self.wait_for_kernel(parts);
        let (on_device, mut rest): (Vec<_>, Vec<_>) = parts.iter().partition(|it| is_on_device(it));
        match self.launches(&on_device) {
            Some(launches) => {
                // SAFETY: the views keep the parts, and `run` waits for the launches.
                self.state.run(|stream| unsafe { launches.enqueue(stream) })?;
                launches.collect(sums);
            }
            None => rest.extend(on_device),
        }
        self.unordered.run_at_once(self.for_workers(sums, &rest, priority))?.total().map(drop)
    }

    /// Queues the kernel for all of `parts` on `stream`, if it can take them now.
    pub fn launch(&self, parts: &[Part<'_>], stream: &Stream) -> Result<Option<Launches>> {
        stream.check_device(&self.state.gpu, "stream and buffer")?;
        let Some(launches) = self.launches(parts) else { return Ok(None) };
        let _queueing = self.state.gpu.queueing();
        // SAFETY: the marks keep the parts and the results.
        let queued = unsafe { launches.enqueue(stream.live()) };
        // They are marked even after a failure, since some of the launches may have been queued.
        parts.iter().for_each(|part| part.bytes.mark(stream, Use::Shared));
        launches.results.marks.add(&stream.timeline, 0..1, Use::Exclusive);
        queued.map(|()| Some(launches))
    }

    /// Puts `read` on `stream`, and behind it adds `parts` to `sums` and has a worker call `judge`,
    /// which must not block. The handle is for all of that, and a failure counts as the read's.
    pub fn enqueue_read(
        &self,
        read: Request,
        stream: &Arc<Stream>,
        sums: &Arc<Sums>,
        parts: &[Part<'_>],
        judge: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        let earlier = Arc::new(Mutex::new(Ok(())));
        let note_failure = || -> Option<Hook> {
            let earlier = Arc::clone(&earlier);
            Some(Box::new(move |outcome: &Outcome| {
                let mut earlier = earlier.lock();
                *earlier = earlier.clone().and(outcome.total().map(drop));
            }))
        };
        let priority = read.priority;
        let read = self.ordered.enqueue(read, stream, note_failure())?;
        let follow = || {
            let launches = self.launch(parts, stream)?;
            if launches.is_none() {
                let request = self.for_workers(sums, parts, priority);
                self.ordered.enqueue(request, stream, note_failure())?;
            }
            let (sums, earlier) = (Arc::clone(sums), Arc::clone(&earlier));
            self.ordered.call(stream, priority, move || {
                launches.into_iter().for_each(|launches| launches.collect(&sums));
                earlier.lock().clone().and_then(|()| judge())
            })
        };
        match follow() {
            Ok(last) => Ok(last.after(vec![read])),
            Err(cause) => {
                // The caller gets no handle, so no byte may move after this.
                read.abandon();
                Err(cause)
            }
        }
    }
}

fn is_on_device(part: &Part<'_>) -> bool {
    part.bytes.place() == Place::Device
}

fn size(part: &Part<'_>) -> usize {
    part.bytes.size()
}
