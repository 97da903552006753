//! The asynchronous calls. They read their size and offsets when the stream reaches them, but for
//! those that the stream was registered as having fixed.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use hipfile_core::engine::ordered::late::Placement;
use hipfile_core::engine::{Engine, Hook};
use hipfile_core::error::{self, Direction};

use hipfile_core::runtime::RawStream;
use hipfile_core::stream::Stream;
use libc::ssize_t;
use parking_lot::Mutex;

use crate::abi::hipFileOpError_t::*;
use crate::abi::*;
use crate::failure::{Failure, INVALID, Result, require, status};
use crate::registry;
use crate::transfer::Range;

const ALL_FIXED: c_uint = HIPFILE_STREAM_FIXED_BUF_OFFSET
    | HIPFILE_STREAM_FIXED_FILE_OFFSET
    | HIPFILE_STREAM_FIXED_FILE_SIZE;

/// The handle that names a different stream on each thread.
const PER_THREAD: usize = 2;

/// Each registered stream's flags.
static FLAGS: Mutex<BTreeMap<usize, c_uint>> = Mutex::new(BTreeMap::new());

/// The streams that may have unfinished transfers. Later ones on them share their rings.
static BUSY: Mutex<Vec<(Arc<Engine>, Arc<Stream>)>> = Mutex::new(Vec::new());

/// One call's pointers, as addresses, and what they held when it was made.
#[derive(Clone, Copy)]
struct Arguments {
    size: (usize, usize),
    file_offset: (usize, hoff_t),
    buffer_offset: (usize, hoff_t),
    result: usize,
    flags: c_uint,
}

impl Arguments {
    /// # Safety
    /// The pointers are still valid.
    unsafe fn now(&self) -> (usize, hoff_t, hoff_t) {
        unsafe fn read<T>((address, first): (usize, T), fixed: c_uint) -> T {
            // SAFETY: passed on from the caller.
            if fixed != 0 { first } else { unsafe { (address as *const T).read_volatile() } }
        }
        // SAFETY: passed on from the caller.
        unsafe {
            (
                read(self.size, self.flags & HIPFILE_STREAM_FIXED_FILE_SIZE),
                read(self.file_offset, self.flags & HIPFILE_STREAM_FIXED_FILE_OFFSET),
                read(self.buffer_offset, self.flags & HIPFILE_STREAM_FIXED_BUF_OFFSET),
            )
        }
    }

    /// # Safety
    /// As for [`now`](Self::now).
    unsafe fn finish(&self, result: Result<usize>) {
        // SAFETY: passed on from the caller.
        unsafe {
            (self.result as *mut ssize_t)
                .write_volatile(result.map_or_else(Failure::negated, |count| count as ssize_t))
        }
    }
}

/// # Safety
/// The handle is a live stream.
unsafe fn borrow(engine: &Arc<Engine>, raw: usize) -> Result<Arc<Stream>> {
    // SAFETY: passed on from the caller. We mark nothing on it, so dropping it does not use it.
    let stream = unsafe { engine.borrow_stream(RawStream(raw)) }?;
    let mut busy = BUSY.lock();
    busy.retain(|(_, known)| known.has_requests() || Arc::strong_count(known) > 1);
    if !busy.iter().any(|(_, known)| Arc::ptr_eq(known, &stream)) {
        busy.push((Arc::clone(engine), Arc::clone(&stream)));
    }
    // A failure that has ended has been reported, in its result.
    let _ = stream.take_error();
    Ok(stream)
}

/// # Safety
/// The stream is live, and the buffer and the four pointers outlive the transfer.
unsafe fn submit(
    direction: Direction,
    fh: hipFileHandle_t,
    base: *mut c_void,
    arguments: Arguments,
    raw: usize,
) -> Result<()> {
    let range_of =
        |(size, file_offset, buffer_offset)| Range::new(fh, base, size, file_offset, buffer_offset);
    let range = range_of((arguments.size.1, arguments.file_offset.1, arguments.buffer_offset.1))?;
    let engine = range.buffer.engine(true)?;
    let has_stream = range.buffer.has_gpu() && raw != PER_THREAD;
    let is_late = arguments.flags & ALL_FIXED != ALL_FIXED;
    // Once the stream has drained, its turn is now.
    let range_at_turn = || {
        // SAFETY: passed on from the caller.
        let now = unsafe { arguments.now() };
        require(now.0 <= arguments.size.1, hipFileInvalidValue).and_then(|()| range_of(now))
    };
    // SAFETY: passed on from the caller, for this block.
    unsafe {
        arguments.finish(Ok(0));
        let stream = has_stream.then(|| borrow(&engine, raw)).transpose()?;
        let Some(stream) = stream else {
            if range.buffer.has_gpu() {
                require(
                    !engine.gpu().driver().is_capturing(RawStream(raw))?,
                    hipFileAsyncNotSupported,
                )?;
                engine.gpu().driver().synchronize_stream(RawStream(raw))?;
            }
            arguments.finish(range_at_turn().and_then(|range| range.run(direction)));
            return Ok(());
        };
        let report: Hook =
            Box::new(move |outcome| arguments.finish(outcome.total().map_err(Into::into)));
        let can_be_late = is_late && engine.takes_late(range.buffer.place);
        let request = match is_late && !can_be_late {
            // With no kernel to place the bytes, wait for the stream: slower, but right.
            true => stream
                .wait_for_driver()
                .map(|()| range_at_turn())?
                .and_then(|range| range.request(&engine, direction)),
            false => range.request(&engine, direction),
        };
        match request {
            Err(failure) => arguments.finish(Err(failure)),
            Ok(request) if can_be_late => {
                let place = move || {
                    let (len, file_offset, buffer_offset) = arguments.now();
                    let (offset, address) = (
                        u64::try_from(file_offset).ok(),
                        range.buffer.address(buffer_offset, len).ok(),
                    );
                    let (offset, address) = offset
                        .zip(address)
                        .ok_or_else(|| error::invalid("range", "it has moved out of bounds"))?;
                    Ok(Placement { offset, address, len })
                };
                engine.enqueue_late(request, &stream, report, Box::new(place))?;
            }
            Ok(request) => _ = engine.enqueue(request, &stream, Some(report))?,
        }
    }
    Ok(())
}

/// # Safety
/// As for [`submit`], but that any pointer may be null.
unsafe fn start(
    direction: Direction,
    fh: hipFileHandle_t,
    base: *mut c_void,
    pointers: (*mut usize, *mut hoff_t, *mut hoff_t, *mut ssize_t),
    stream: hipStream_t,
) -> hipFileError_t {
    let (size, file_offset, buffer_offset, result) = pointers;
    status(|| {
        if registry::read()?.use_count == 0 {
            return registry::opened().and(Err(INVALID));
        }
        require(
            !(size.is_null()
                || file_offset.is_null()
                || buffer_offset.is_null()
                || result.is_null()),
            hipFileInvalidValue,
        )?;
        let flags = FLAGS.lock().get(&(stream as usize)).copied().unwrap_or(0);
        // SAFETY: passed on from the caller.
        unsafe {
            let (file_offset, buffer_offset) =
                ((file_offset as usize, *file_offset), (buffer_offset as usize, *buffer_offset));
            let arguments = Arguments {
                size: (size as usize, *size),
                file_offset,
                buffer_offset,
                result: result as usize,
                flags,
            };
            submit(direction, fh, base, arguments, stream as usize)
        }
    })
}

/// Reads in order on a stream. The four pointers must stay valid until then. The size may shrink
/// meanwhile, but not grow. `*bytes_read_p` is 0 until it is set as `hipFileRead` would return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileReadAsync(
    fh: hipFileHandle_t,
    buffer_base: *mut c_void,
    size_p: *mut usize,
    file_offset_p: *mut hoff_t,
    buffer_offset_p: *mut hoff_t,
    bytes_read_p: *mut ssize_t,
    stream: hipStream_t,
) -> hipFileError_t {
    // SAFETY: passed on from the caller.
    unsafe {
        start(
            Direction::Read,
            fh,
            buffer_base,
            (size_p, file_offset_p, buffer_offset_p, bytes_read_p),
            stream,
        )
    }
}

/// Writes in order on a stream, as `hipFileReadAsync` reads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipFileWriteAsync(
    fh: hipFileHandle_t,
    buffer_base: *mut c_void,
    size_p: *mut usize,
    file_offset_p: *mut hoff_t,
    buffer_offset_p: *mut hoff_t,
    bytes_written_p: *mut ssize_t,
    stream: hipStream_t,
) -> hipFileError_t {
    // SAFETY: passed on from the caller.
    unsafe {
        start(
            Direction::Write,
            fh,
            buffer_base,
            (size_p, file_offset_p, buffer_offset_p, bytes_written_p),
            stream,
        )
    }
}

/// Says which arguments of a stream's transfers are fixed when the call is made. With all three
/// fixed, transfers are fastest, and can go direct.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileStreamRegister(stream: hipStream_t, flags: c_uint) -> hipFileError_t {
    status(|| {
        let mut registered = FLAGS.lock();
        require(
            flags & !HIPFILE_STREAM_FLAGS_MASK == 0 && !registered.contains_key(&(stream as usize)),
            hipFileInvalidValue,
        )?;
        registered.insert(stream as usize, flags);
        Ok(())
    })
}

/// Deregisters a stream. Its transfers go on to their end.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileStreamDeregister(stream: hipStream_t) -> hipFileError_t {
    status(|| FLAGS.lock().remove(&(stream as usize)).map(drop).ok_or(INVALID))
}
