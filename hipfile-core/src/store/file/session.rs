//! One request's reads or writes of one file: every byte, through the right descriptor.
//!
//! An aligned middle may go direct. Unaligned edges go buffered, so nothing is ever read, modified
//! and written back.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::File;
use super::choice::LARGE_RUN;
use super::fill::Filler;
use super::interceptor::{Admission, Method};
use super::mapped::Extension;
use super::residency::{Prober, Residency, Window};
use super::spare::Spare;
use crate::base::error::{self, Error, Result};
use crate::base::mapping::Mapping;
use crate::base::region::Region;
use crate::base::{Direction, HostBytes};
use crate::store::{Caching, Demand, Run, Session, Stopped};

/// Where the kernel will not say what is cached, a range over this size counts as cold, so that it
/// may take the direct path. What is staged goes through the cache, as a plain read would.
const PRESUMED_COLD: u64 = 256 << 10;

/// How far ahead of a large direct write its blocks are allocated. ext4 and XFS run direct writes
/// that extend a file one at a time, and those inside it together. Each allocation waits for the
/// writes in flight and leaves the disk idle, so it is rare. One of this size takes some tens of
/// milliseconds.
const RESERVE_AHEAD: u64 = 16 << 30;

/// A mapped write costs more CPU time than `pwrite`, which this many threads more than repay.
const MAPPING_THREADS: usize = 8;

/// With this many runs in a piece, they are so small that a descriptor of the worker's own pays.
const SPARE_RUNS: usize = 64;

/// How far a large write's blocks have been allocated.
#[derive(Clone, Copy, Debug)]
enum Reserved {
    To(u64),
    Refused,
}

/// One request's use of one file.
#[derive(Debug)]
pub struct FileSession {
    pub(crate) file: Arc<File>,
    pub(crate) demand: Demand,
    /// What `Auto` has made of the file's size and of the memory, once that has mattered.
    pub(super) outlook: OnceLock<Caching>,
    pub(super) filler: OnceLock<Option<Filler>>,
    window: OnceLock<Option<Window>>,
    /// It stands in where there is no window.
    prober: OnceLock<Prober>,
    extension: OnceLock<Option<Extension>>,
    reserved: Mutex<Reserved>,
}

impl Session for FileSession {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        self.transfer_through(self.file.buffered(), run)
    }

    fn transfer_each(
        &self,
        runs: &[Run<'_>],
        ended: &mut dyn FnMut(usize, Result<usize, Stopped>),
    ) {
        if self.should_gather(runs) {
            return self.gather(runs, ended);
        }
        let wants_spare = runs.len() >= SPARE_RUNS && runs[0].bytes.direction() == Direction::Read;
        let spare = wants_spare.then(|| Spare::take(&self.file));
        let buffered = spare.as_ref().map_or(self.file.buffered(), Spare::descriptor);
        for (index, run) in runs.iter().enumerate() {
            ended(index, self.transfer_through(buffered, *run));
        }
    }

    fn as_file(&self) -> Option<&FileSession> {
        Some(self)
    }
}

impl FileSession {
    pub(super) fn new(file: Arc<File>, demand: Demand) -> Self {
        Self {
            file,
            demand,
            outlook: OnceLock::new(),
            filler: OnceLock::new(),
            window: OnceLock::new(),
            prober: OnceLock::new(),
            extension: OnceLock::new(),
            reserved: Mutex::new(Reserved::To(0)),
        }
    }

    fn transfer_through(&self, buffered: BorrowedFd<'_>, run: Run<'_>) -> Result<usize, Stopped> {
        let mut cursor = Cursor { file: &self.file, buffered, run, done: 0 };
        match self.advance(&mut cursor) {
            Ok(()) => Ok(cursor.done),
            Err(cause) => Err(Stopped { done: cursor.done, cause }),
        }
    }

    /// Takes `cursor` to the end of its run, or of the file.
    fn advance(&self, cursor: &mut Cursor<'_>) -> Result<()> {
        let run = cursor.run;
        let direction = run.bytes.direction();
        let is_write = direction == Direction::Write;
        let align = if is_write { self.file.alignment.write } else { self.file.alignment.read };
        let head = (run.offset.next_multiple_of(align as u64) - run.offset) as usize;
        let middle_end = head + run.bytes.size().saturating_sub(head) / align * align;

        let caching = self.caching(direction, run.range());
        let direct = (middle_end > head && !caching.uses_cache()).then(|| self.file.direct());
        let Some(direct) = direct.flatten() else {
            return match direction {
                Direction::Read => self.read_cached(cursor, caching),
                Direction::Write => self.write_cached(cursor, caching),
            };
        };
        if is_write {
            self.reserve(run.range().end);
        }
        cursor.through_cache(head)?;
        if cursor.done == head {
            cursor.around_cache(direct, middle_end, align)?;
        }
        cursor.through_cache(run.bytes.size())
    }

    #[inline]
    fn read_cached(&self, cursor: &mut Cursor<'_>, caching: Caching) -> Result<()> {
        let run = cursor.run;
        self.keep_cached(run.range());
        let _metered = self.fill_for(run.range(), caching);
        cursor.through_cache(run.bytes.size())
    }

    fn write_cached(&self, cursor: &mut Cursor<'_>, caching: Caching) -> Result<()> {
        let run = cursor.run;
        if matches!(caching, Caching::UseRequested | Caching::Fits) {
            cursor.done = self.write_mapped(run);
        }
        if self.file.model_bytes().is_none() || (run.bytes.size() as u64) < LARGE_RUN {
            return cursor.through_cache(run.bytes.size());
        }
        // A model is synced as soon as it has been written, so the disk starts on each run at once.
        self.reserve(run.range().end);
        cursor.through_cache(run.bytes.size())?;
        start_writeback(cursor.buffered, run.range());
        Ok(())
    }

    /// What `mincore` says of `range`, if it tells the truth here. Asking changes nothing.
    pub(super) fn seen_residency(&self, range: Range<u64>) -> Option<Residency> {
        self.window().and_then(|window| window.residency(range))
    }

    pub(super) fn window(&self) -> Option<&Window> {
        self.window.get_or_init(|| Window::new(&self.file, self.demand.hull.clone())).as_ref()
    }

    /// Has the session ask what is cached through a mapping of all its ranges, and not make its own.
    pub(super) fn look_through(&self, mapping: &Arc<Mapping>) {
        let _ = self.window.set(Window::through(&self.file, mapping));
    }

    pub(super) fn residency(&self, range: Range<u64>) -> Residency {
        let seen = self.seen_residency(range.clone());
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
    pub(super) fn keep_cached(&self, range: Range<u64>) {
        if let Some(prober) = self.prober.get() {
            prober.keep(range);
        }
    }

    fn is_large_with_no_gaps(&self) -> bool {
        let Demand { hull, bytes, .. } = &self.demand;
        self.is_large() && *bytes == hull.end - hull.start
    }

    /// Writes as much as it can through a mapping, where that is faster. Returns the bytes written.
    fn write_mapped(&self, run: Run<'_>) -> usize {
        let suits = self.demand.threads >= MAPPING_THREADS
            && self.is_large_with_no_gaps()
            && self.file.takes_short_cuts();
        let map = || Extension::new(&self.file, self.demand.hull.clone());
        let extension = suits.then(|| self.extension.get_or_init(map).as_ref()).flatten();
        let Some(extension) = extension.filter(|_| self.reserve(run.range().end)) else { return 0 };
        let written = match self.file.admit(Method::Mapped, run) {
            Ok(Admission::Make(len)) => extension.fill(run.offset, *run.bytes.slice(0..len)),
            Ok(Admission::Pretend) => run.bytes.size(),
            Err(_) => 0,
        };
        self.file.note_moved(Method::Mapped, written);
        written
    }

    /// Allocates blocks ahead of a large write with no gaps, and says whether it has. A failure
    /// here is the write's to find.
    pub(crate) fn reserve(&self, needed_to: u64) -> bool {
        if !self.is_large_with_no_gaps() {
            return false;
        }
        let hull = &self.demand.hull;
        let mut reserved = self.reserved.lock();
        if let Reserved::To(end) = *reserved
            && end < needed_to
        {
            let from = hull.start.max(end);
            let to = hull.end.min(needed_to + RESERVE_AHEAD);
            let allocated =
                fallocate(self.file.buffered(), FallocateFlags::empty(), from, to - from);
            *reserved = allocated.map_or(Reserved::Refused, |()| Reserved::To(to));
        }
        matches!(*reserved, Reserved::To(_))
    }
}

/// How far one run has come.
struct Cursor<'a> {
    file: &'a File,
    buffered: BorrowedFd<'a>,
    run: Run<'a>,
    done: usize,
}

impl Cursor<'_> {
    /// Goes on to `end` through the cache, or to the end of the file.
    fn through_cache(&mut self, end: usize) -> Result<()> {
        while self.done < end {
            match self.call(self.buffered, self.run.bytes.slice(self.done..end))? {
                0 => break,
                count => self.done += count,
            }
        }
        Ok(())
    }

    /// Goes on towards `end` around the cache, for as long as that is possible.
    fn around_cache(&mut self, direct: BorrowedFd<'_>, end: usize, align: usize) -> Result<()> {
        let first = self.run.bytes.address() + self.done;
        let is_aligned = first.0.is_multiple_of(self.file.alignment.memory);
        let bounce = if is_aligned { None } else { Some(Region::new(end - self.done)?) };
        while self.done < end {
            let bytes = self.run.bytes.slice(self.done..end);
            let moved = match &bounce {
                None => self.call(direct, bytes),
                Some(bounce) => self.call_by_way_of(bounce, direct, bytes),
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

    /// One direct call for memory that is not aligned for it.
    fn call_by_way_of(
        &self,
        bounce: &Region,
        fd: BorrowedFd<'_>,
        bytes: HostBytes<'_>,
    ) -> Result<usize> {
        let aligned = bounce.shared_bytes().slice(0..bytes.size());
        if let HostBytes::Source(source) = bytes {
            aligned.copy_from(source);
        }
        let count = self.call(fd, HostBytes::new(bytes.direction(), aligned))?;
        if let HostBytes::Destination(destination) = bytes {
            destination.slice(0..count).copy_from(*aligned.slice(0..count));
        }
        Ok(count)
    }

    /// One system call at the cursor, repeated if a signal interrupts it.
    fn call(&self, fd: BorrowedFd<'_>, bytes: HostBytes<'_>) -> Result<usize> {
        let run = Run { offset: self.run.offset + self.done as u64, bytes };
        let is_write = bytes.direction() == Direction::Write;
        let name = if is_write { "pwrite" } else { "pread" };
        loop {
            let result =
                self.file.admit(Method::Plain, run).and_then(|admission| match admission {
                    Admission::Make(len) => pread_or_pwrite(fd, run.offset, bytes.slice(0..len)),
                    Admission::Pretend => Ok(bytes.size()),
                });
            match result {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(error::os(name, cause)),
                // Trying again would spin.
                Ok(0) if is_write => return Err(error::os(name, rustix::io::Errno::NOSPC)),
                Ok(count) => {
                    self.file.note_moved(Method::Plain, count);
                    return Ok(count);
                }
            }
        }
    }
}

/// Has the kernel start writing a range to the disk, and does not wait for that. The sync that follows
/// reports any failure.
fn start_writeback(fd: BorrowedFd<'_>, range: Range<u64>) {
    let len = (range.end - range.start) as i64;
    // SAFETY: the call takes no memory.
    unsafe {
        libc::sync_file_range(fd.as_raw_fd(), range.start as i64, len, libc::SYNC_FILE_RANGE_WRITE)
    };
}

pub(super) fn pread_or_pwrite(
    fd: BorrowedFd<'_>,
    offset: u64,
    bytes: HostBytes<'_>,
) -> io::Result<usize> {
    let fd = fd.as_raw_fd();
    let memory = bytes.address().0 as *mut libc::c_void;
    let returned = match bytes {
        // SAFETY: the type proves that the range may be written.
        HostBytes::Destination(to) => unsafe { libc::pread(fd, memory, to.size(), offset as i64) },
        // SAFETY: the type proves that the range may be read.
        HostBytes::Source(from) => unsafe { libc::pwrite(fd, memory, from.size(), offset as i64) },
    };
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

#[test]
fn a_large_write_allocates_its_blocks_in_one_step() {
    const LEN: usize = 300 << 20;
    let file = Arc::new(File::from_fd(tempfile::tempfile().unwrap().into()).unwrap());
    let mut demand = Demand::new(crate::store::CachePolicy::Auto);
    demand.include(0..LEN as u64, LEN);
    assert!(FileSession::new(Arc::clone(&file), demand).reserve(4096));
    assert_eq!(crate::store::Store::current_len(&*file).unwrap(), LEN as u64);
}
