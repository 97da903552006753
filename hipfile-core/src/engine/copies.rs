//! Copies and fills that involve no file. With no stream they block, after the work that we know
//! is pending on their buffers.
#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};

use super::ordered::Ordered;
use super::{Handle, Hook, Stream, Unordered};
use crate::base::error::{self, Error, Result};
use crate::base::{
    DeviceAddress, HostAddress, HostBytes, Priority, Readable, Use, Writable, process,
};
use crate::device::{Ends, LiveStream, Memory, Place, RawCopy, SideStreams};
use crate::order::{Buffer, Operand, SharedStore, View, ViewMut};
use crate::plan::{Item, Request};
use crate::store::{CachePolicy, Pageable};

/// A driver copies pageable memory on one thread. Past this size, our workers are faster.
const LARGE_PAGEABLE: usize = 1 << 20;

/// An element up to this size is built on the device byte by byte, which needs no source.
const SMALL_ELEMENT: usize = 16;

/// A view that a copy or fill reads or writes.
#[derive(Clone, Copy)]
struct Touched<'a> {
    view: View<'a>,
    kind: Use,
}

impl<'a> Touched<'a> {
    fn read(view: View<'a>) -> Self {
        Self { view, kind: Use::Shared }
    }

    fn written(view: ViewMut<'a>) -> Self {
        Self { view: *view, kind: Use::Exclusive }
    }
}

/// Makes one device's copies and fills.
#[derive(Debug)]
pub struct Copies {
    side_streams: Arc<SideStreams>,
    unordered: Arc<Unordered>,
    ordered: Arc<Ordered>,
}

impl Copies {
    pub(super) fn new(
        side_streams: Arc<SideStreams>,
        unordered: &Arc<Unordered>,
        ordered: &Arc<Ordered>,
    ) -> Self {
        Self { side_streams, unordered: Arc::clone(unordered), ordered: Arc::clone(ordered) }
    }

    /// Runs what `enqueue` queues, on `stream` or else at once. The `touched` views, which are all
    /// of one size, stay allocated for as long as it runs.
    #[inline]
    fn submit(
        &self,
        touched: &[Touched<'_>],
        stream: Option<&Arc<Stream>>,
        enqueue: impl FnOnce(LiveStream<'_>) -> Result<()>,
    ) -> Result<()> {
        let first = touched[0].view;
        if let Some(stream) = stream {
            stream.check_device(first.gpu(), "stream and buffer")?;
        }
        if first.size() == 0 {
            return Ok(());
        }
        let Some(stream) = stream else {
            touched.iter().try_for_each(|touched| touched.view.wait(touched.kind))?;
            return self.side_streams.get()?.run(enqueue);
        };
        let _queueing = stream.gpu().queueing();
        let queued = enqueue(stream.live());
        // They are marked even after a failure, since some of the work may have been queued.
        touched.iter().for_each(|touched| touched.view.mark(stream, touched.kind));
        queued
    }

    /// Copies between two buffers. At least one of them is device memory.
    #[inline]
    pub fn copy(
        &self,
        to: ViewMut<'_>,
        from: View<'_>,
        stream: Option<&Arc<Stream>>,
    ) -> Result<()> {
        check_sizes(to.size(), from.size())?;
        if !Arc::ptr_eq(to.gpu(), from.gpu()) {
            return Err(Error::DeviceMismatch("source and destination"));
        }
        let copy = RawCopy { ends: ends(to, from)?, len: to.size() };
        // SAFETY: the stream is live, and both ranges are inside buffers that `submit` keeps.
        let enqueue = |stream: LiveStream<'_>| unsafe { stream.driver().copy(stream.raw(), copy) };
        self.submit(&[Touched::written(to), Touched::read(from)], stream, enqueue)
    }

    /// Repeats `element` over device memory that is a whole number of them.
    pub fn fill(
        &self,
        to: ViewMut<'_>,
        element: &[u8],
        stream: Option<&Arc<Stream>>,
    ) -> Result<()> {
        let start = device_address(*to)?;
        let len = to.size();
        let touched = [Touched::written(to)];
        if let Some(pattern) = native_pattern(element, start, len) {
            // SAFETY: the stream is live, and the range is a buffer's that `submit` keeps.
            let enqueue = |stream: LiveStream<'_>| unsafe {
                stream.driver().fill(stream.raw(), start, pattern, len)
            };
            return self.submit(&touched, stream, enqueue);
        }
        let is_small = element.len() <= SMALL_ELEMENT;
        if !is_small && len > 0 {
            let first = to.slice(0..1, element.len())?.on_device().ok_or_else(not_on_device)?;
            self.upload(first, element, stream)?;
        }
        self.submit(&touched, stream, |stream| {
            for (index, byte) in element.iter().enumerate().filter(|_| is_small) {
                // SAFETY: the stream is live, and the byte is in a buffer that `submit` keeps.
                unsafe { stream.driver().fill(stream.raw(), start + index, [*byte; 4], 1) }?;
            }
            let mut filled = element.len();
            while filled < len {
                let ends = Ends::OnDevice { to: start + filled, from: start };
                let copy = RawCopy { ends, len: filled.min(len - filled) };
                // SAFETY: the stream is live, and both ranges are in a buffer that `submit` keeps.
                unsafe { stream.driver().copy(stream.raw(), copy) }?;
                filled += copy.len;
            }
            Ok(())
        })
    }

    /// Copies `bytes` to device memory. They have all been read when this returns.
    pub fn upload(
        &self,
        to: ViewMut<'_>,
        bytes: &[u8],
        stream: Option<&Arc<Stream>>,
    ) -> Result<()> {
        check_sizes(to.size(), bytes.len())?;
        process::check()?;
        if bytes.len() > LARGE_PAGEABLE {
            return self.upload_by_workers(to, bytes, stream);
        }
        if let Some(stream) = stream {
            // No driver promises to have read a queued copy's source, so it gets one of its own.
            // A graph would read that again after it had been freed.
            if !bytes.is_empty() {
                stream.refuse_capture()?;
            }
            let source = Buffer::new(Memory::copy_of(to.gpu(), bytes));
            return self.copy(to, View::new(&source), Some(stream));
        }
        let ends =
            Ends::ToDevice { to: device_address(*to)?, from: HostAddress(bytes.as_ptr() as usize) };
        let copy = RawCopy { ends, len: bytes.len() };
        // SAFETY: with no stream, `submit` waits for the copy.
        self.submit(&[Touched::written(to)], None, |stream| unsafe {
            stream.driver().copy(stream.raw(), copy)
        })
    }

    fn upload_by_workers(
        &self,
        to: ViewMut<'_>,
        bytes: &[u8],
        stream: Option<&Arc<Stream>>,
    ) -> Result<()> {
        // SAFETY: we return only once the request has settled, after which no worker reads them.
        let source = unsafe { Readable::new(HostAddress(bytes.as_ptr() as usize), bytes.len()) };
        let request = pageable_request(HostBytes::Source(source), Operand::Destination(to))?;
        let Some(stream) = stream else {
            return self.unordered.run(request, None)?.total().map(drop);
        };
        let (sender, receiver) = mpsc::channel();
        let hook: Hook = Box::new(move |outcome| _ = sender.send(outcome.total()));
        let queued = self.ordered.enqueue(request, stream, Some(hook));
        // A request that is refused drops its hook.
        let staged = receiver.recv().unwrap_or(Ok(0));
        queued.and(staged).map(drop)
    }

    /// Copies device memory to `bytes`, and blocks until that is done.
    pub fn download(&self, bytes: &mut [u8], from: View<'_>) -> Result<()> {
        check_sizes(bytes.len(), from.size())?;
        let to = HostAddress(bytes.as_mut_ptr() as usize);
        if bytes.len() > LARGE_PAGEABLE {
            // SAFETY: we hold the only reference, and do not use it before the request has ended.
            let destination = unsafe { Writable::new(to, bytes.len()) };
            let request =
                pageable_request(HostBytes::Destination(destination), Operand::Source(from))?;
            return self.unordered.run(request, None)?.total().map(drop);
        }
        let copy =
            RawCopy { ends: Ends::ToHost { to, from: device_address(from)? }, len: bytes.len() };
        // SAFETY: with no stream, `submit` waits for the copy.
        self.submit(&[Touched::read(from)], None, |stream| unsafe {
            stream.driver().copy(stream.raw(), copy)
        })
    }

    /// Queues a copy of device memory to `to`.
    ///
    /// # Safety
    /// As many bytes are writable there, and are left alone until `keeper` is called or dropped.
    pub unsafe fn download_async(
        &self,
        to: HostAddress,
        from: View<'_>,
        keeper: Hook,
        stream: &Arc<Stream>,
    ) -> Result<Handle> {
        // SAFETY: the caller keeps the bytes until the request has settled.
        let destination = unsafe { Writable::new(to, from.size()) };
        let request = pageable_request(HostBytes::Destination(destination), Operand::Source(from))?;
        self.ordered.enqueue(request, stream, Some(keeper))
    }
}

fn check_sizes(to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(error::invalid("copy", format!("the source has {from} bytes and the destination {to}")))
}

fn not_on_device() -> Error {
    error::invalid("copy", "neither end is device memory")
}

#[inline]
fn device_address(view: View<'_>) -> Result<DeviceAddress> {
    view.on_device().map(|view| DeviceAddress(view.address())).ok_or_else(not_on_device)
}

#[inline]
fn ends(to: ViewMut<'_>, from: View<'_>) -> Result<Ends> {
    if to.place() == Place::Host {
        return Ok(Ends::ToHost { to: HostAddress(to.address()), from: device_address(from)? });
    }
    if from.place() == Place::Host {
        return Ok(Ends::ToDevice { to: device_address(*to)?, from: HostAddress(from.address()) });
    }
    if to.address().abs_diff(from.address()) < to.size() {
        return Err(error::invalid("copy", "the source and the destination overlap"));
    }
    Ok(Ends::OnDevice { to: device_address(*to)?, from: device_address(from)? })
}

/// The four bytes that a driver's own fill would repeat, if it can make this fill.
fn native_pattern(element: &[u8], start: DeviceAddress, len: usize) -> Option<[u8; 4]> {
    let repeats = |period: usize| {
        element.len().is_multiple_of(period)
            && element.chunks(period).all(|part| *part == element[..period])
    };
    let is_whole_words = (start.0 | len).is_multiple_of(4);
    let is_native = repeats(1) || (is_whole_words && (repeats(2) || repeats(4)));
    is_native.then(|| std::array::from_fn(|index| element[index % element.len()]))
}

/// A request in which ordinary memory takes a file's place.
pub(super) fn pageable_request(
    memory: HostBytes<'static>,
    operand: Operand<'_>,
) -> Result<Request> {
    let store = SharedStore::new(Arc::new(Pageable(memory)));
    let item = Item {
        store: &store,
        policy: CachePolicy::Auto,
        offset: 0,
        operand,
        rows: None,
        exact: true,
    };
    Request::single(item, Priority::Normal)
}
