//! The four values that an asynchronous call takes by pointer, and that stay the caller's.

use std::ffi::c_uint;

use libc::ssize_t;

use crate::abi::hipFileOpError_t::hipFileInvalidValue;
use crate::abi::*;
use crate::failure::{Failure, Result, require};

const ALL_FIXED: c_uint = HIPFILE_STREAM_FIXED_BUF_OFFSET
    | HIPFILE_STREAM_FIXED_FILE_OFFSET
    | HIPFILE_STREAM_FIXED_FILE_SIZE;

/// The pointers as the caller gives them.
#[derive(Clone, Copy)]
pub(crate) struct Pointers {
    pub(crate) size: *const usize,
    pub(crate) file_offset: *const hoff_t,
    pub(crate) buffer_offset: *const hoff_t,
    pub(crate) result: *mut ssize_t,
}

/// What the three inputs hold at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Values {
    pub(crate) size: usize,
    pub(crate) file_offset: hoff_t,
    pub(crate) buffer_offset: hoff_t,
}

/// Pointers that are known to be valid, and what they held when the call was made.
#[derive(Clone, Copy)]
pub(crate) struct Arguments {
    pointers: Pointers,
    first: Values,
    /// The flags that the stream was registered with.
    flags: c_uint,
}

// SAFETY: the C caller lends the four values to whichever thread carries out the transfer.
unsafe impl Send for Arguments {}
// SAFETY: the inputs are only read, and the result is set by one thread at a time.
unsafe impl Sync for Arguments {}

impl Arguments {
    /// # Safety
    /// Each pointer is null, or stays valid for as long as the result or a copy of it is used.
    pub(crate) unsafe fn new(pointers: Pointers, flags: c_uint) -> Result<Self> {
        let Pointers { size, file_offset, buffer_offset, result } = pointers;
        let has_null =
            size.is_null() || file_offset.is_null() || buffer_offset.is_null() || result.is_null();
        require(!has_null, hipFileInvalidValue)?;
        // SAFETY: the pointers are not null, and so are valid.
        let first = unsafe {
            Values { size: *size, file_offset: *file_offset, buffer_offset: *buffer_offset }
        };
        Ok(Self { pointers, first, flags })
    }

    /// Whether the first values are final.
    pub(crate) fn are_fixed(&self) -> bool {
        self.flags & ALL_FIXED == ALL_FIXED
    }

    /// The inputs as they were when the call was made.
    pub(crate) fn first(&self) -> Values {
        self.first
    }

    /// The inputs as they are now. Those that are fixed are not read again.
    pub(crate) fn current(&self) -> Values {
        let mut values = self.first;
        let may_change = |fixed: c_uint| self.flags & fixed == 0;
        // SAFETY: whoever made `self` vouches for the pointers.
        unsafe {
            if may_change(HIPFILE_STREAM_FIXED_FILE_SIZE) {
                values.size = self.pointers.size.read_volatile();
            }
            if may_change(HIPFILE_STREAM_FIXED_FILE_OFFSET) {
                values.file_offset = self.pointers.file_offset.read_volatile();
            }
            if may_change(HIPFILE_STREAM_FIXED_BUF_OFFSET) {
                values.buffer_offset = self.pointers.buffer_offset.read_volatile();
            }
        }
        values
    }

    /// Tells the caller the bytes moved, or the failure.
    pub(crate) fn set_result(&self, result: Result<usize>) {
        let value = result.map_or_else(Failure::negated, |count| count as ssize_t);
        // SAFETY: whoever made `self` vouches for the pointer.
        unsafe { self.pointers.result.write_volatile(value) };
    }
}
