//! Host memory that is known to be mapped, and that users may race on.
//!
//! On a GPU, two streams that touch the same bytes give unspecified values. A CPU doing the same
//! would be a data race. So these bytes never become a Rust reference: either the kernel accesses
//! them, or the CPU does after locking their range.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr;

use parking_lot::{Condvar, Mutex};

use super::{Direction, HostAddress, crc};

/// Bytes that may be read for as long as `'a` lasts.
#[derive(Clone, Copy, Debug)]
pub struct Readable<'a> {
    address: HostAddress,
    len: usize,
    owner: PhantomData<&'a ()>,
}

/// Bytes that may be read and written for as long as `'a` lasts.
#[derive(Clone, Copy, Debug)]
pub struct Writable<'a>(Readable<'a>);

/// The host's end of a transfer to or from a store.
#[derive(Clone, Copy, Debug)]
pub enum HostBytes<'a> {
    /// A read fills them.
    Destination(Writable<'a>),
    /// A write takes them.
    Source(Readable<'a>),
}

impl Readable<'_> {
    /// # Safety
    /// The range stays mapped, and no mutable reference to it is alive, while the result is used.
    pub unsafe fn new(address: HostAddress, len: usize) -> Self {
        Self { address, len, owner: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn address(&self) -> HostAddress {
        self.address
    }

    /// How many bytes there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The bytes in `range`, which must lie inside these.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a slice is out of bounds");
        Self { address: self.address + range.start, len: range.len(), ..self }
    }

    /// Copies the bytes in `range`, which must lie inside these, to `target`, which is as long.
    pub fn copy_to_slice(self, range: Range<usize>, target: &mut [u8]) {
        Writable::from(target).copy_from(self.slice(range));
    }

    /// Their CRC-32C.
    pub fn crc(self) -> u32 {
        if self.len == 0 {
            return 0;
        }
        let _lock = RangeLock::new(Ranges { read: self.addresses(), written: 0..0 });
        // SAFETY: the type vouches for the range, and the lock excludes our other threads' writes.
        crc::of(unsafe { std::slice::from_raw_parts(self.address.0 as *const u8, self.len) })
    }

    fn addresses(&self) -> Range<usize> {
        self.address.0..self.address.0 + self.len
    }
}

impl<'a> From<&'a [u8]> for Readable<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes for `'a`, and rules out a mutable reference to them.
        unsafe { Self::new(HostAddress(bytes.as_ptr() as usize), bytes.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for Writable<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes for `'a`, and rules out any other reference to them.
        unsafe { Self::new(HostAddress(bytes.as_mut_ptr() as usize), bytes.len()) }
    }
}

impl<'a> Deref for Writable<'a> {
    type Target = Readable<'a>;

    fn deref(&self) -> &Readable<'a> {
        &self.0
    }
}

impl Writable<'_> {
    /// # Safety
    /// The range stays mapped, and no reference to it is alive, while the result is used.
    pub unsafe fn new(address: HostAddress, len: usize) -> Self {
        Self(Readable { address, len, owner: PhantomData })
    }

    /// The bytes in `range`, which must lie inside these.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    /// Copies `source`, which is as long as this and may overlap it.
    pub fn copy_from(self, source: Readable<'_>) {
        assert_eq!(self.len, source.len, "the two ends of a copy differ in length");
        let _lock = RangeLock::new(Ranges { read: source.addresses(), written: self.addresses() });
        // SAFETY: the two types vouch for their ranges, and the lock excludes our other threads.
        unsafe { ptr::copy(source.address.0 as *const u8, self.address.0 as *mut u8, self.len) };
    }

    /// Copies `source`, which is as long as this.
    pub fn copy_from_slice(self, source: &[u8]) {
        self.copy_from(source.into());
    }

    /// Has `fill` fill them from `source`, which lies elsewhere. It must make no other access of this kind.
    pub(crate) fn fill_from(self, source: Readable<'_>, fill: impl FnOnce(&[u8], &mut [u8])) {
        let (read, written) = (source.addresses(), self.addresses());
        assert!(
            read.end <= written.start || written.end <= read.start,
            "a source is its own target"
        );
        let _lock = RangeLock::new(Ranges { read, written });
        // SAFETY: the type vouches for the range, and the lock excludes our other threads' writes.
        let from = unsafe { std::slice::from_raw_parts(source.address.0 as *const u8, source.len) };
        // SAFETY: the same holds here, and the two ranges are apart.
        let to = unsafe { std::slice::from_raw_parts_mut(self.address.0 as *mut u8, self.len) };
        fill(from, to);
    }

    /// Repeats `pattern` over the bytes.
    pub(crate) fn fill(self, pattern: [u8; 4]) {
        /// The source of each step stays in the CPU's cache if it is no longer than this.
        const STEP: usize = 64 << 10;
        if self.len == 0 {
            return;
        }
        let _lock = RangeLock::new(Ranges { read: 0..0, written: self.addresses() });
        // SAFETY: the type vouches for the range, and the lock excludes our other threads.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.address.0 as *mut u8, self.len) };
        let mut filled = self.len.min(pattern.len());
        bytes[..filled].copy_from_slice(&pattern[..filled]);
        while filled < self.len {
            let more = filled.min(self.len - filled).min(STEP);
            bytes.copy_within(..more, filled);
            filled += more;
        }
    }
}

impl<'a> HostBytes<'a> {
    /// `bytes` as the end of a transfer that goes this way.
    #[inline]
    pub(crate) fn new(direction: Direction, bytes: Writable<'a>) -> Self {
        match direction {
            Direction::Read => Self::Destination(bytes),
            Direction::Write => Self::Source(bytes.0),
        }
    }

    /// Which way the transfer goes.
    #[inline]
    pub fn direction(&self) -> Direction {
        match self {
            Self::Destination(_) => Direction::Read,
            Self::Source(_) => Direction::Write,
        }
    }

    /// The bytes in `range`, which must lie inside these.
    #[inline]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Destination(bytes) => Self::Destination(bytes.slice(range)),
            Self::Source(bytes) => Self::Source(bytes.slice(range)),
        }
    }
}

impl<'a> Deref for HostBytes<'a> {
    type Target = Readable<'a>;

    #[inline]
    fn deref(&self) -> &Readable<'a> {
        match self {
            Self::Destination(bytes) => bytes,
            Self::Source(bytes) => bytes,
        }
    }
}

/// The addresses that one access by the CPU touches.
#[derive(Clone, PartialEq)]
struct Ranges {
    read: Range<usize>,
    written: Range<usize>,
}

impl Ranges {
    fn conflict_with(&self, other: &Self) -> bool {
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        overlap(&self.written, &other.written)
            || overlap(&self.written, &other.read)
            || overlap(&self.read, &other.written)
    }
}

static LOCKED: Mutex<Vec<Ranges>> = Mutex::new(Vec::new());
static UNLOCKED: Condvar = Condvar::new();

/// Keeps conflicting accesses waiting until it is dropped.
struct RangeLock(Ranges);

impl RangeLock {
    fn new(ranges: Ranges) -> Self {
        let mut locked = LOCKED.lock();
        UNLOCKED.wait_while(&mut locked, |all| all.iter().any(|other| ranges.conflict_with(other)));
        locked.push(ranges.clone());
        Self(ranges)
    }
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        LOCKED.lock().retain(|other| *other != self.0);
        UNLOCKED.notify_all();
    }
}
