//! One checked range of a file and a buffer, and the blocking calls.

use std::ffi::c_void;
use std::ops;

use hipfile::{CachePolicy, Direction, Priority, RegisteredFile};
use libc::ssize_t;

use crate::abi::hipFileBoolConfigParameter_t::*;
use crate::abi::hipFileOpError_t::*;
use crate::abi::hipFileSizeTConfigParameter_t::hipFileParamPollthresholdSizeKB;
use crate::abi::*;
use crate::buffer::{Buffer, Slice, with_slice};
use crate::failure::{Failure, Result, guard};
use crate::registry::{self, Inode};
use crate::stats::{Meter, Submitted};

/// One checked range of a file and a buffer.
pub(crate) struct Range {
    pub(crate) file: RegisteredFile,
    pub(crate) inode: Inode,
    pub(crate) file_offset: u64,
    pub(crate) buffer: Buffer,
    /// Its bytes in the buffer, counted from the base.
    pub(crate) part: ops::Range<usize>,
}

impl Range {
    pub(crate) fn new(
        fh: hipFileHandle_t,
        base: *const c_void,
        size: usize,
        file_offset: hoff_t,
        buffer_offset: hoff_t,
    ) -> Result<Self> {
        let state = registry::read()?;
        if state.use_count == 0 {
            return Err(Failure::Errno(libc::EINVAL));
        }
        let registered =
            state.files.get(&(fh as usize)).ok_or(Failure::Code(hipFileHandleNotRegistered))?;
        let inode = registered.inode;
        let file = if state.settings.flag(hipFileParamForceOdirectMode) {
            registered.file.with_cache_policy(CachePolicy::Bypass)
        } else {
            registered.file.clone()
        };
        drop(state);

        let start = usize::try_from(buffer_offset).unwrap_or(0);
        let buffer = Buffer::at(base as usize, start..start.saturating_add(size.max(1)))?;
        let file_offset = u64::try_from(file_offset).map_err(|_| Failure::Errno(libc::EINVAL))?;
        let part = buffer.part(buffer_offset, size)?;
        Ok(Self { file, inode, file_offset, buffer, part })
    }

    /// Makes the transfer, and gives its count of bytes.
    ///
    /// # Safety
    /// The C caller leaves the range's memory to us during the call.
    pub(crate) unsafe fn run(&self, direction: Direction) -> Result<usize> {
        let polls = self.polls()?;
        let device = self.buffer.open(self.buffer.home())?;
        // SAFETY: only this range is used, and both ways of running it wait for its end.
        let mut borrowed = unsafe { self.buffer.borrow(&device) }?;
        let slice = borrowed.whole()?.slice(self.part.clone())?;
        Ok(if polls { self.spin(direction, slice) } else { self.block(direction, slice) }?)
    }

    /// Whether the parameters ask a call of this size to spin instead of sleeping.
    fn polls(&self) -> Result<bool> {
        let settings = &registry::read()?.settings;
        let is_small = self.part.len() >> 10 <= settings.number(hipFileParamPollthresholdSizeKB);
        Ok(is_small && settings.flag(hipFileParamPropertiesUsePollMode))
    }

    fn block(&self, direction: Direction, slice: Slice<'_>) -> hipfile::Result<usize> {
        with_slice!(slice, |bytes| match direction {
            Direction::Read => self.file.read_at(bytes, self.file_offset),
            Direction::Write => self.file.write_at(bytes, self.file_offset),
        })
    }

    fn spin(&self, direction: Direction, slice: Slice<'_>) -> hipfile::Result<usize> {
        let file = self.file.with_priority(Priority::High);
        let completion = with_slice!(slice, |bytes| match direction {
            Direction::Read => file.read_at_background(bytes, self.file_offset),
            Direction::Write => file.write_at_background(bytes, self.file_offset),
        })?;
        while !completion.is_finished() {
            std::thread::yield_now();
        }
        completion.wait()
    }
}

fn blocking(direction: Direction, range: impl FnOnce() -> Result<Range>) -> ssize_t {
    let transfer = || {
        let range = range();
        let meter = Meter::begin(direction, Submitted::Alone, range.as_ref().ok());
        // SAFETY: the C caller keeps its buffer during its call.
        meter.end(unsafe { range?.run(direction) })
    };
    match guard(transfer) {
        Ok(count) => count as ssize_t,
        Err(failure) => {
            if let Failure::Errno(errno) = failure {
                // SAFETY: the address is this thread's own.
                unsafe { *libc::__errno_location() = errno };
            }
            failure.negated()
        }
    }
}

/// Reads into device or host memory. Returns the bytes read, which are fewer only at the end of
/// the file; or -1 with `errno` set; or a negated `hipFileOpError_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileRead(
    fh: hipFileHandle_t,
    buffer_base: *mut c_void,
    size: usize,
    file_offset: hoff_t,
    buffer_offset: hoff_t,
) -> ssize_t {
    blocking(Direction::Read, || Range::new(fh, buffer_base, size, file_offset, buffer_offset))
}

/// Writes from device or host memory. Returns `size`, or an error as `hipFileRead` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileWrite(
    fh: hipFileHandle_t,
    buffer_base: *const c_void,
    size: usize,
    file_offset: hoff_t,
    buffer_offset: hoff_t,
) -> ssize_t {
    blocking(Direction::Write, || Range::new(fh, buffer_base, size, file_offset, buffer_offset))
}
