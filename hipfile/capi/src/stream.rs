//! The asynchronous calls. They read their size and offsets when the stream reaches them, but for
//! those that the stream was registered as having fixed.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use hipfile_core::engine::ordered::late::Placement;
use hipfile_core::engine::{Engine, Hook};
use hipfile_core::error::{self, Direction};
use hipfile_core::request::Request;
use hipfile_core::runtime::RawStream;
use hipfile_core::stream::Stream;
use libc::ssize_t;
use parking_lot::Mutex;

use crate::abi::hipFileOpError_t::*;
use crate::abi::*;
use crate::arguments::{Arguments, Pointers, Values};
use crate::failure::{INVALID, Result, require, status};
use crate::registry;
use crate::transfer::{Buffer, Range};

/// The null stream, on which AMD's header makes a call synchronous.
const NULL_STREAM: usize = 0;

/// The handle that names a different stream on each thread, so that no worker could release it.
const PER_THREAD: usize = 2;

/// Each registered stream's flags.
static FLAGS: Mutex<BTreeMap<usize, c_uint>> = Mutex::new(BTreeMap::new());

/// The streams that may have unfinished transfers. Later ones on them share their rings.
static BUSY: Mutex<Vec<(Arc<Engine>, Arc<Stream>)>> = Mutex::new(Vec::new());

/// # Safety
/// The handle is a live stream.
unsafe fn borrow(engine: &Arc<Engine>, raw: RawStream) -> Result<Arc<Stream>> {
    // SAFETY: the caller vouches for the handle during this call, which is all that this needs.
    let stream = unsafe { engine.borrow_stream_per_call(raw) }?;
    let mut busy = BUSY.lock();
    busy.retain(|(_, known)| known.has_requests() || Arc::strong_count(known) > 1);
    if !busy.iter().any(|(_, known)| Arc::ptr_eq(known, &stream)) {
        busy.push((Arc::clone(engine), Arc::clone(&stream)));
    }
    // A failure that has ended has been reported, in its result.
    let _ = stream.take_error();
    Ok(stream)
}

/// One asynchronous call.
///
/// Whoever makes one vouches that the stream is live, and that the buffer outlives the transfer.
struct Call {
    direction: Direction,
    file: hipFileHandle_t,
    base: *mut c_void,
    arguments: Arguments,
    stream: RawStream,
}

impl Call {
    fn range(&self, values: Values) -> Result<Range> {
        Range::new(self.file, self.base, values.size, values.file_offset, values.buffer_offset)
    }

    /// The range that the arguments name now. Its size may not have grown.
    fn current_range(&self) -> Result<Range> {
        let values = self.arguments.current();
        require(values.size <= self.arguments.first().size, hipFileInvalidValue)?;
        self.range(values)
    }

    fn submit(&self) -> Result<()> {
        let range = self.range(self.arguments.first())?;
        let engine = range.buffer.engine(true)?;
        self.arguments.set_result(Ok(0));
        if !range.buffer.has_gpu() {
            self.run_now();
            return Ok(());
        }
        if matches!(self.stream.0, NULL_STREAM | PER_THREAD) {
            self.wait_for_stream(&engine)?;
            self.run_now();
            return Ok(());
        }
        // SAFETY: the call's maker vouches for the stream.
        let stream = unsafe { borrow(&engine, self.stream) }?;
        if self.arguments.are_fixed() {
            self.enqueue(&engine, &stream, Ok(range))
        } else if engine.takes_late(range.buffer.place) {
            self.enqueue_late(&engine, &stream, range)
        } else {
            // With no kernel to place the bytes, wait until the stream's turn is now.
            stream.wait_for_driver()?;
            self.enqueue(&engine, &stream, self.current_range())
        }
    }

    fn wait_for_stream(&self, engine: &Engine) -> Result<()> {
        let driver = engine.gpu().driver();
        // SAFETY: the call's maker vouches for the stream.
        let is_capturing = unsafe { driver.is_capturing(self.stream) }?;
        require(!is_capturing, hipFileAsyncNotSupported)?;
        // SAFETY: the call's maker vouches for the stream.
        Ok(unsafe { driver.synchronize_stream(self.stream) }?)
    }

    /// Makes the transfer as a blocking call would.
    fn run_now(&self) {
        // SAFETY: the call's maker vouches for the buffer.
        let run = |range: Range| unsafe { range.run(self.direction) };
        self.arguments.set_result(self.current_range().and_then(run));
    }

    /// The request for `range`. If there is none, the call's result says why.
    fn request(&self, engine: &Arc<Engine>, range: Result<&Range>) -> Option<Request> {
        // SAFETY: the call's maker vouches for the buffer.
        let request = range.and_then(|range| unsafe { range.request(engine, self.direction) });
        request.inspect_err(|failure| self.arguments.set_result(Err(*failure))).ok()
    }

    fn result_hook(&self) -> Hook {
        let arguments = self.arguments;
        Box::new(move |outcome| arguments.set_result(outcome.total().map_err(Into::into)))
    }

    /// Queues a range that is final.
    fn enqueue(&self, engine: &Arc<Engine>, stream: &Stream, range: Result<Range>) -> Result<()> {
        if let Some(request) = self.request(engine, range.as_ref().map_err(|failure| *failure)) {
            engine.enqueue(request, stream, Some(self.result_hook()))?;
        }
        Ok(())
    }

    /// Queues the largest range that the call may come to, to be placed at its turn.
    fn enqueue_late(&self, engine: &Arc<Engine>, stream: &Stream, largest: Range) -> Result<()> {
        let Some(request) = self.request(engine, Ok(&largest)) else { return Ok(()) };
        let arguments = self.arguments;
        // The range may move to anywhere in the buffer.
        let buffer = Buffer::at(largest.buffer.base, usize::MAX)?;
        let place = move || {
            let Values { size, file_offset, buffer_offset } = arguments.current();
            let outside = || error::invalid("range", "it has moved out of bounds");
            let offset = u64::try_from(file_offset).map_err(|_| outside())?;
            let address = buffer.address(buffer_offset, size).map_err(|_| outside())?;
            Ok(Placement { offset, address, len: size })
        };
        // SAFETY: each placement is inside the buffer, for which the call's maker vouches.
        unsafe { engine.enqueue_late(request, stream, self.result_hook(), Box::new(place)) }?;
        Ok(())
    }
}

/// # Safety
/// The stream is live. The buffer, and each pointer that is not null, outlives the transfer.
unsafe fn start(
    direction: Direction,
    file: hipFileHandle_t,
    base: *mut c_void,
    pointers: Pointers,
    stream: hipStream_t,
) -> hipFileError_t {
    status(|| {
        if registry::read()?.use_count == 0 {
            return registry::opened().and(Err(INVALID));
        }
        let stream = RawStream(stream as usize);
        let flags = FLAGS.lock().get(&stream.0).copied().unwrap_or(0);
        // SAFETY: the pointers outlive the transfer, whose result is the last use of them.
        let arguments = unsafe { Arguments::new(pointers, flags) }?;
        Call { direction, file, base, arguments, stream }.submit()
    })
}

/// Reads in order on a stream. The four pointers must stay valid until then. The size may shrink
/// meanwhile, but not grow. `*bytes_read_p` is 0 until it is set as `hipFileRead` would return.
/// On the null stream and the per-thread one, the call waits for the stream and for the transfer.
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
    let pointers = Pointers {
        size: size_p,
        file_offset: file_offset_p,
        buffer_offset: buffer_offset_p,
        result: bytes_read_p,
    };
    // SAFETY: the header asks the same of the C caller.
    unsafe { start(Direction::Read, fh, buffer_base, pointers, stream) }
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
    let pointers = Pointers {
        size: size_p,
        file_offset: file_offset_p,
        buffer_offset: buffer_offset_p,
        result: bytes_written_p,
    };
    // SAFETY: the header asks the same of the C caller.
    unsafe { start(Direction::Write, fh, buffer_base, pointers, stream) }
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
