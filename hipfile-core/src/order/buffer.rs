//! Memory as requests see it: an allocation, the claims on it, and views of its bytes.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Earlier, Footprint, Ledger, Stream};
use crate::base::error::{self, Result};
use crate::base::{
    Direction, HostAddress, HostBytes, Priority, Readable, Use, Writable, cancel, next_serial,
    process,
};
use crate::device::{Gpu, Memory, Place};

/// An allocation, and the unfinished requests that use it.
#[derive(Debug)]
pub struct Buffer {
    pub(crate) memory: Memory,
    pub(crate) ledger: Arc<Ledger>,
}

impl Buffer {
    /// Takes over an allocation.
    pub fn new(memory: Memory) -> Arc<Self> {
        Arc::new(Self { memory, ledger: Arc::default() })
    }

    /// A copy of a few `bytes` in ordinary memory.
    pub fn copy_of(gpu: &Arc<Gpu>, bytes: &[u8]) -> Arc<Self> {
        Self::new(Memory::copy_of(gpu, bytes))
    }

    /// The allocation.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

/// A range of a buffer that may be read.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    buffer: &'a Arc<Buffer>,
    address: usize,
    len: usize,
}

/// A range of a buffer that may be written too.
#[derive(Clone, Copy, Debug)]
pub struct ViewMut<'a>(View<'a>);

impl<'a> View<'a> {
    /// All of `buffer`.
    #[inline]
    pub fn new(buffer: &'a Arc<Buffer>) -> Self {
        let addresses = buffer.memory.addresses();
        Self { buffer, address: addresses.start, len: addresses.len() }
    }

    /// A part of this view, in elements of `size` bytes.
    #[inline]
    pub fn slice(self, elements: Range<u128>, size: usize) -> Result<Self> {
        let Range { start, end } = elements;
        let count = self.len / size;
        if start > end || end > count as u128 {
            return Err(error::out_of_range(start, end, count));
        }
        let address = self.address + start as usize * size;
        Ok(Self { address, len: (end - start) as usize * size, ..self })
    }

    /// The bytes in `range`, which must lie inside it.
    #[inline]
    #[must_use]
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a part is out of bounds");
        Self { address: self.address + range.start, len: range.len(), ..self }
    }

    /// Its bytes, if they are in host memory.
    pub(crate) fn on_host(self) -> Option<Readable<'a>> {
        // SAFETY: the view keeps the memory, and borrows it from whoever could make a mutable reference.
        let bytes = || unsafe { Readable::new(HostAddress(self.address), self.len) };
        (self.place() == Place::Host).then(bytes)
    }

    /// The view as a writable one, if it is not of host memory. A device's bytes are never behind
    /// a reference, so anyone may write them.
    #[inline]
    pub fn on_device(self) -> Option<ViewMut<'a>> {
        (self.place() != Place::Host).then_some(ViewMut(self))
    }

    /// The view as a writable one, wherever it is.
    ///
    /// # Safety
    /// No reference to the view's bytes is alive, and none is made before a [`wait`](Self::wait)
    /// for whatever is given the result.
    #[inline]
    pub unsafe fn assume_writable(self) -> ViewMut<'a> {
        ViewMut(self)
    }

    /// The buffer that it is a part of.
    #[inline]
    pub fn buffer(&self) -> &'a Arc<Buffer> {
        self.buffer
    }

    /// Where the bytes are.
    #[inline]
    pub fn place(&self) -> Place {
        self.buffer.memory.place()
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &'a Arc<Gpu> {
        self.buffer.memory.gpu()
    }

    /// The first byte's address, on the side of the link that [`place`](Self::place) says.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The addresses covered, as ledgers and marks take them.
    #[inline]
    pub(crate) fn range(&self) -> Range<u64> {
        self.address as u64..(self.address + self.len) as u64
    }

    /// The claim that this use of the bytes would make.
    pub(crate) fn footprint(&self, kind: Use) -> Footprint {
        Footprint { ledger: Arc::clone(&self.buffer.ledger), ranges: [self.range()].into(), kind }
    }

    /// Notes that work just queued on `stream` uses these bytes.
    #[inline]
    pub fn mark(&self, stream: &Stream, kind: Use) {
        self.buffer.memory.marks.add(&stream.timeline, self.range(), kind);
    }

    /// Waits for all the work we know of that conflicts with this use of the bytes.
    pub fn wait(&self, kind: Use) -> Result<()> {
        process::check()?;
        self.buffer.ledger.wait(self.range(), kind);
        self.buffer.memory.marks.wait(self.range(), kind)
    }

    /// Waits for the work that changes the bytes. Requests inherit `priority`, and the wait for them is
    /// cancelled with [this thread's work](cancel).
    pub fn wait_to_read(&self, priority: Priority) -> Result<()> {
        process::check()?;
        let footprint = self.footprint(Use::Shared);
        let earlier = Earlier::than(next_serial());
        while let Some(blocker) = footprint.blocker(earlier) {
            blocker.precedence.raise(priority);
            blocker.wait_timeout(cancel::PERIOD);
            cancel::check()?;
        }
        self.buffer.memory.marks.wait(self.range(), Use::Shared)
    }
}

impl<'a> ViewMut<'a> {
    /// The bytes in `range`, which must lie inside it.
    #[inline]
    #[must_use]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    /// Its bytes, if they are in host memory.
    pub(crate) fn writable_on_host(self) -> Option<Writable<'a>> {
        // SAFETY: the view keeps the memory, and being writable says that no reference to it is alive.
        let bytes = || unsafe { Writable::new(HostAddress(self.address), self.len) };
        (self.place() == Place::Host).then(bytes)
    }

    /// Copies `source`, which is as long, on this thread. Both must be in host memory. Other threads
    /// may use either meanwhile, which leaves unspecified values and nothing worse.
    pub fn copy_on_host(self, source: View<'_>) {
        let ends = self.writable_on_host().zip(source.on_host());
        let (to, from) = ends.expect("both ends are in host memory");
        to.copy_from(from);
    }
}

impl<'a> Deref for ViewMut<'a> {
    type Target = View<'a>;

    #[inline]
    fn deref(&self) -> &View<'a> {
        &self.0
    }
}

/// The buffer's end of a transfer.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// A read fills it.
    Destination(ViewMut<'a>),
    /// A write takes its bytes.
    Source(View<'a>),
}

impl Operand<'_> {
    /// Which way the transfer goes.
    #[inline]
    pub fn direction(&self) -> Direction {
        match self {
            Self::Destination(_) => Direction::Read,
            Self::Source(_) => Direction::Write,
        }
    }

    /// Keeps the buffer for a request.
    #[inline]
    pub(crate) fn hold(&self) -> HeldBuffer {
        HeldBuffer { buffer: Arc::clone(self.buffer), direction: self.direction() }
    }
}

impl<'a> Deref for Operand<'a> {
    type Target = View<'a>;

    #[inline]
    fn deref(&self) -> &View<'a> {
        match self {
            Self::Destination(view) => view,
            Self::Source(view) => view,
        }
    }
}

/// A buffer that a request keeps. It remembers whether it came as a writable view.
#[derive(Debug)]
pub(crate) struct HeldBuffer {
    buffer: Arc<Buffer>,
    direction: Direction,
}

impl HeldBuffer {
    /// The bytes at these addresses, which must be inside this host memory.
    pub(crate) fn host_bytes(&self, addresses: Range<usize>) -> HostBytes<'_> {
        let memory = &self.buffer.memory;
        let all = memory.addresses();
        let is_inside = all.start <= addresses.start && addresses.end <= all.end;
        assert!(is_inside && memory.place() == Place::Host, "host bytes are out of bounds");
        let address = HostAddress(addresses.start);
        let len = addresses.len();
        match self.direction {
            // SAFETY: we keep the memory, and a writable view said that no reference to it is alive.
            Direction::Read => HostBytes::Destination(unsafe { Writable::new(address, len) }),
            // SAFETY: we keep the memory, and a mutable reference to it waits for the request.
            Direction::Write => HostBytes::Source(unsafe { Readable::new(address, len) }),
        }
    }
}

impl Deref for HeldBuffer {
    type Target = Buffer;

    #[inline]
    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}
