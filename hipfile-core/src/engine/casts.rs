//! Converts floats from scratch memory to where they are wanted. Scratch on the device is for the
//! kernel. Scratch on the host is for the workers, who read it as a store of converted bytes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::ordered::Ordered;
use super::{Handle, Stream, Unordered};
use crate::base::cast::Cast;
use crate::base::error::{Error, Result};
use crate::base::{DeviceAddress, Direction, HostBytes, Priority, Use};
use crate::device::cast_kernel::{CastKernel, Elements, MOST_ELEMENTS};
use crate::device::lazy_kernel::LazyKernel;
use crate::device::{Gpu, Memory, Place};
use crate::order::{HeldBuffer, Operand, SharedStore, View, ViewMut};
use crate::plan::{Item, Request};
use crate::store::{CachePolicy, Demand, Run, Session, Stopped, Store, StoreId};

/// Elements in [scratch memory](Casts::scratch), and the place for them in their new type.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Conversion<'a> {
    pub cast: Cast,
    pub source: View<'a>,
    pub destination: ViewMut<'a>,
}

/// Makes one device's conversions.
#[derive(Debug)]
pub struct Casts {
    kernel: Arc<LazyKernel<CastKernel>>,
    unordered: Arc<Unordered>,
    ordered: Arc<Ordered>,
}

impl Casts {
    pub(super) fn new(gpu: &Arc<Gpu>, unordered: &Arc<Unordered>, ordered: &Arc<Ordered>) -> Self {
        Self {
            kernel: LazyKernel::new(gpu),
            unordered: Arc::clone(unordered),
            ordered: Arc::clone(ordered),
        }
    }

    /// Loads the kernel now, and says whether there is one.
    pub fn load_kernel(&self) -> bool {
        self.kernel.load().is_some()
    }

    /// Says that this many bytes are about to be converted into device memory. Once that makes the
    /// kernel worth having, it is loaded meanwhile.
    pub fn expect(&self, bytes: usize) {
        self.kernel.expect(bytes);
    }

    /// Waits for a kernel that is being loaded, for as long as the workers would need for `bytes`.
    pub fn wait_for_kernel(&self, bytes: usize) {
        self.kernel.wait(bytes);
    }

    /// Memory for the sources of conversions whose destinations are in `place`. It is the device's if
    /// the kernel can make them, and the device has room.
    pub fn scratch(&self, len: usize, place: Place) -> Result<Memory> {
        let place = if self.kernel.get().is_some() { place } else { Place::Host };
        Memory::scratch(&self.kernel.gpu, len, place)
    }

    /// The kernel and its ranges, if it can make all of `conversions`.
    fn launches(&self, conversions: &[Conversion<'_>]) -> Option<(CastKernel, Vec<Elements>)> {
        let is_ours = |view: View<'_>| {
            view.place() == Place::Device && Arc::ptr_eq(view.gpu(), &self.kernel.gpu)
        };
        let range = |&Conversion { cast, source, destination }: &Conversion<'_>| {
            let count = source.size() / cast.from.width();
            let fits = (1..=MOST_ELEMENTS).contains(&count)
                && destination.size() == cast.converted_len(source.size());
            (fits && is_ours(source) && is_ours(*destination)).then_some(Elements {
                cast,
                source: DeviceAddress(source.address()),
                destination: DeviceAddress(destination.address()),
                count,
            })
        };
        Some((self.kernel.get()?, conversions.iter().map(range).collect::<Option<_>>()?))
    }

    fn for_workers(&self, conversions: &[Conversion<'_>], priority: Priority) -> Request {
        let mut request = Request::new(&self.kernel.gpu, Direction::Read);
        request.priority = priority;
        for &Conversion { cast, source, destination } in conversions {
            let addresses = source.address()..source.address() + source.size();
            let converted = Converted { cast, buffer: Operand::Source(source).hold(), addresses };
            request.push(Item {
                store: &SharedStore::new(Arc::new(converted)),
                policy: CachePolicy::Auto,
                offset: 0,
                operand: Operand::Destination(destination),
                rows: None,
                exact: true,
            });
        }
        request
    }

    /// Makes `conversions`, and returns once that is done. It waits for no work on their bytes.
    pub fn run(&self, conversions: &[Conversion<'_>], priority: Priority) -> Result<()> {
        let Some((kernel, ranges)) = self.launches(conversions) else {
            let request = self.for_workers(conversions, priority);
            return self.unordered.run_at_once(request)?.total().map(drop);
        };
        // SAFETY: the views keep the ranges, and `run` waits for the launches.
        self.kernel.run(|stream| unsafe { kernel.enqueue(stream, &ranges) })
    }

    /// Puts `conversions` on `stream`.
    pub fn enqueue(
        &self,
        conversions: &[Conversion<'_>],
        stream: &Arc<Stream>,
        priority: Priority,
    ) -> Result<Handle> {
        stream.check_device(&self.kernel.gpu, "stream and buffer")?;
        let Some((kernel, ranges)) = self.launches(conversions) else {
            return self.ordered.enqueue(self.for_workers(conversions, priority), stream, None);
        };
        let queueing = self.kernel.gpu.queueing();
        // SAFETY: the marks keep the ranges.
        let queued = unsafe { kernel.enqueue(stream.live(), &ranges) };
        // They are marked even after a failure, since some of the launches may have been queued.
        for conversion in conversions {
            conversion.source.mark(stream, Use::Shared);
            conversion.destination.mark(stream, Use::Exclusive);
        }
        drop(queueing);
        queued.and_then(|()| self.ordered.call(stream, priority, || Ok(())))
    }
}

/// Elements in host memory, as a store that has them in another type.
#[derive(Debug)]
struct Converted {
    cast: Cast,
    buffer: HeldBuffer,
    addresses: Range<usize>,
}

impl Store for Converted {
    fn name(&self) -> Option<&Arc<Path>> {
        None
    }

    fn id(&self) -> StoreId {
        StoreId::default()
    }

    fn check(&self, _: Direction, _: u64, _: u128) -> Result<()> {
        Ok(())
    }

    fn current_len(&self) -> Result<u64> {
        Ok(self.cast.converted_len(self.addresses.len()) as u64)
    }

    fn alignment(&self) -> usize {
        1
    }

    fn open_session(self: Arc<Self>, _: Demand) -> Box<dyn Session> {
        Box::new(self)
    }
}

impl Session for Arc<Converted> {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let HostBytes::Destination(target) = run.bytes else {
            return Err(Stopped { done: 0, cause: Error::ReadOnly });
        };
        let source = self.buffer.host_bytes(self.addresses.clone());
        target.fill_from(*source, |from, to| self.cast.apply(from, run.offset as usize, to));
        Ok(target.size())
    }
}
