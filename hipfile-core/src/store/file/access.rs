//! One request's reads or writes of one file: every byte, through the right descriptor.
//!
//! An aligned middle may go direct. Unaligned edges go buffered, so nothing is ever read, modified
//! and written back.
#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::mapped::Extension;
use super::residency::{Prober, Residency, Window};
use super::{CachePolicy, File, Scattered, Spare};
use crate::base::error::{self, Direction, Error};
use crate::base::racy;
use crate::base::region::Region;

/// Under this size, a request gains more from the cache and its readahead than it costs there.
const LARGE_REQUEST: u64 = 4 << 20;

/// Under this size, asking whether a range is cached costs over a tenth of reading it.
const LARGE_RUN: usize = 64 << 10;

/// Where the kernel will not say what is cached, a range over this size counts as cold, so that it
/// may take the direct path. What is staged goes through the cache, as a plain read would.
const PRESUMED_COLD: u64 = 256 << 10;

/// How far ahead of a large direct write its blocks are allocated. ext4 and XFS run direct writes
/// that extend a file one at a time, and those inside it together.
const RESERVE_AHEAD: u64 = 256 << 20;

/// A mapped write costs more CPU time than `pwrite`, which this many threads more than repay.
const MAPPING_THREADS: usize = 8;

/// A transfer that failed, after `done` bytes.
#[derive(Debug)]
pub(crate) struct Stopped {
    pub(crate) done: usize,
    pub(crate) cause: Error,
}

impl From<Error> for Stopped {
    fn from(cause: Error) -> Self {
        Self { done: 0, cause }
    }
}

#[derive(Debug)]
pub(crate) struct Access {
    pub(crate) file: Arc<File>,
    pub(crate) policy: CachePolicy,
    /// How many threads share the request.
    threads: usize,
    /// Covers every range of the request.
    hull: Range<u64>,
    /// The sum of their lengths.
    bytes: u64,
    window: OnceLock<Option<Window>>,
    /// It stands in where there is no window.
    prober: OnceLock<Prober>,
    extension: OnceLock<Option<Extension>>,
    reserved_to: Mutex<u64>,
}

impl Access {
    pub(crate) fn new(file: &Arc<File>, policy: CachePolicy, threads: usize) -> Self {
        Self {
            file: Arc::clone(file),
            policy,
            threads,
            hull: 0..0,
            bytes: 0,
            window: OnceLock::new(),
            prober: OnceLock::new(),
            extension: OnceLock::new(),
            reserved_to: Mutex::new(0),
        }
    }

    /// Declares that the request moves `bytes` bytes inside `range`.
    pub(crate) fn include(&mut self, range: Range<u64>, bytes: usize) {
        self.hull = match self.bytes {
            0 => range,
            _ => self.hull.start.min(range.start)..self.hull.end.max(range.end),
        };
        self.bytes += bytes as u64;
    }

    /// Whether a file of `len` bytes holds every declared range.
    pub(crate) fn fits(&self, len: u64) -> bool {
        self.hull.end <= len
    }

    /// For a request that may yet move: nothing is then allocated ahead, or mapped.
    pub(crate) fn forget_range(&mut self) {
        (self.hull, self.bytes) = (0..0, 0);
    }

    fn residency(&self, range: Range<u64>) -> Residency {
        let window = self.window.get_or_init(|| Window::new(&self.file, self.hull.clone()));
        let seen = window.as_ref().and_then(|window| window.residency(range.clone()));
        seen.unwrap_or_else(|| self.prober.get_or_init(|| Prober::new(&self.file)).residency(range))
    }

    /// Whether `range` is best treated as cached.
    pub(crate) fn is_cached(&self, range: Range<u64>) -> bool {
        match self.residency(range.clone()) {
            Residency::Cached => true,
            Residency::Cold => false,
            Residency::Unknown => range.end - range.start <= PRESUMED_COLD,
        }
    }

    /// Notes that a range goes through the cache, and so belongs there afterwards.
    fn keep_cached(&self, offset: u64, len: usize) {
        if let Some(prober) = self.prober.get() {
            prober.keep(offset..offset + len as u64);
        }
    }

    fn avoids_cache(&self, direction: Direction, offset: u64, len: usize) -> bool {
        match self.policy {
            CachePolicy::Use => false,
            CachePolicy::Bypass => true,
            CachePolicy::Auto if self.bytes < LARGE_REQUEST || len < LARGE_RUN => false,
            CachePolicy::Auto => {
                direction == Direction::Write
                    || self.residency(offset..offset + len as u64) == Residency::Cold
            }
        }
    }

    /// Moves `len` bytes between `address` and the file. Only a read that meets the end of the
    /// file gives a lower count, and it may then have changed the bytes past that count.
    ///
    /// # Safety
    /// The memory is mapped, and no Rust reference forbids the access.
    pub(crate) unsafe fn transfer(
        &self,
        spare: Option<&Spare<'_>>,
        direction: Direction,
        offset: u64,
        address: usize,
        len: usize,
    ) -> Result<usize, Stopped> {
        let mut run = Run {
            file: &self.file,
            buffered: spare.and_then(|spare| spare.of(&self.file)).unwrap_or(self.file.buffered()),
            direction,
            offset,
            address,
            done: 0,
        };
        let alignment = self.file.alignment;
        let align = if direction == Direction::Read { alignment.read } else { alignment.write };
        let head = (offset.next_multiple_of(align as u64) - offset) as usize;
        let middle_end = head + len.saturating_sub(head) / align * align;

        let direct = (middle_end > head && self.avoids_cache(direction, offset, len))
            .then(|| self.file.direct())
            .flatten();
        if direct.is_none() {
            self.keep_cached(offset, len);
        }
        if direction == Direction::Write
            && let Some(extension) = self.extension()
            && self.reserve(offset + len as u64)
        {
            // SAFETY: passed on from the caller.
            run.done = unsafe { extension.fill(offset, address, len) };
        }
        // SAFETY: the caller vouches for `len` bytes, and each step ends inside them.
        let mut steps = || unsafe {
            if let Some(direct) = direct {
                if direction == Direction::Write {
                    self.reserve(offset + len as u64);
                }
                if run.buffered(head)? {
                    run.direct(direct, middle_end, align)?;
                }
            }
            run.buffered(len)
        };
        match steps() {
            Ok(_) => Ok(run.done),
            Err(cause) => Err(Stopped { done: run.done, cause }),
        }
    }

    fn is_large_and_whole(&self) -> bool {
        self.bytes >= LARGE_REQUEST && self.bytes == self.hull.end - self.hull.start
    }

    fn extension(&self) -> Option<&Extension> {
        let suits = self.threads >= MAPPING_THREADS
            && self.policy == CachePolicy::Use
            && self.is_large_and_whole()
            && self.file.disk.allows_short_cuts();
        self.extension
            .get_or_init(|| suits.then(|| Extension::new(&self.file, self.hull.clone()))?)
            .as_ref()
    }

    /// Allocates blocks ahead of a large write with no gaps, and says whether it has. A failure
    /// here is the write's to find.
    pub(crate) fn reserve(&self, needed_to: u64) -> bool {
        const FAILED: u64 = u64::MAX;
        if !self.is_large_and_whole() {
            return false;
        }
        let mut reserved_to = self.reserved_to.lock();
        if *reserved_to < needed_to {
            let (from, to) =
                (self.hull.start.max(*reserved_to), self.hull.end.min(needed_to + RESERVE_AHEAD));
            *reserved_to =
                fallocate(self.file.buffered(), FallocateFlags::empty(), from, to - from)
                    .map_or(FAILED, |()| to);
        }
        *reserved_to != FAILED
    }

    /// Describes one small read of many, for [`read_scattered`](super::read_scattered). `cold` says that none of them
    /// seems to be cached.
    pub(crate) fn scattered(
        &self,
        offset: u64,
        address: usize,
        len: usize,
        cold: bool,
    ) -> Scattered<'_> {
        let alignment = self.file.alignment;
        let wanted = match self.policy {
            CachePolicy::Auto => cold && self.bytes >= LARGE_REQUEST,
            policy => policy == CachePolicy::Bypass,
        };
        let aligned = (offset as usize | len).is_multiple_of(alignment.read)
            && address.is_multiple_of(alignment.memory);
        let direct = (wanted && aligned).then(|| self.file.direct()).flatten();
        if direct.is_none() {
            self.keep_cached(offset, len);
        }
        let fd = direct.unwrap_or(self.file.buffered());
        Scattered { fd, offset, address, len, done: false }
    }
}

/// A contiguous transfer in progress.
struct Run<'a> {
    file: &'a File,
    buffered: BorrowedFd<'a>,
    direction: Direction,
    offset: u64,
    address: usize,
    done: usize,
}

impl Run<'_> {
    /// One system call, repeated if a signal interrupts it.
    unsafe fn call(&self, fd: BorrowedFd<'_>, address: usize, len: usize) -> Result<usize, Error> {
        let (disk, offset) = (&self.file.disk, self.offset + self.done as u64);
        loop {
            // SAFETY: the caller vouches for the memory.
            let (call, result) = unsafe {
                match self.direction {
                    Direction::Read => ("pread", disk.read(fd, address, len, offset)),
                    Direction::Write => ("pwrite", disk.write(fd, address, len, offset)),
                }
            };
            match result {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                // Trying again would spin.
                Ok(0) if self.direction == Direction::Write => {
                    return Err(error::os(call, rustix::io::Errno::NOSPC));
                }
                other => return other.map_err(|cause| error::os(call, cause)),
            }
        }
    }

    /// Goes on to `end` through the cache. Returns false at the end of the file.
    unsafe fn buffered(&mut self, end: usize) -> Result<bool, Error> {
        while self.done < end {
            // SAFETY: the caller vouches for the memory up to `end`.
            match unsafe { self.call(self.buffered, self.address + self.done, end - self.done) }? {
                0 => return Ok(false),
                count => self.done += count,
            }
        }
        Ok(true)
    }

    /// Goes on towards `end` around the cache, for as long as that is possible.
    unsafe fn direct(&mut self, fd: BorrowedFd<'_>, end: usize, align: usize) -> Result<(), Error> {
        let aligned = (self.address + self.done).is_multiple_of(self.file.alignment.memory);
        let bounce = if aligned { None } else { Some(Region::new(end - self.done)?) };
        while self.done < end {
            let (memory, len) = (self.address + self.done, end - self.done);
            let through = bounce.as_ref().map_or(memory, Region::address);
            // SAFETY: the caller vouches for the memory up to `end`, and the bounce is as long.
            let moved = unsafe {
                if through != memory && self.direction == Direction::Write {
                    racy::copy(through, memory, len);
                }
                self.call(fd, through, len).inspect(|&count| {
                    if through != memory && self.direction == Direction::Read {
                        racy::copy(memory, through, count);
                    }
                })
            };
            match moved {
                Ok(count) => {
                    self.done += count;
                    if count == 0 || !count.is_multiple_of(align) {
                        break;
                    }
                }
                // Some file systems take O_DIRECT at open and refuse it here. A write that a size
                // limit would cut to an unaligned length gets the same answer.
                Err(Error::Os { errno: libc::EINVAL, .. }) => {
                    self.file.refuse_direct();
                    break;
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}
