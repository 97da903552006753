//! The asynchronous calls. They read their size and offsets when the stream reaches them, but for
//! those that the stream was registered as having fixed.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};

use hipfile::{Direction, Error, Placement, Stream, StreamTransfer};
use libc::ssize_t;
use parking_lot::Mutex;

use crate::abi::hipFileOpError_t::*;
use crate::abi::*;
use crate::arguments::{Arguments, Pointers, Values};
use crate::buffer::{Buffer, with_slice};
use crate::failure::{INVALID, Result, require, status};
use crate::stats::{Meter, Submitted};
use crate::transfer::Range;
use crate::{devices, registry};

/// The null stream, on which AMD's header makes a call synchronous.
const NULL_STREAM: usize = 0;

/// The handle that names a different stream on each thread, so that no worker could release it.
const PER_THREAD: usize = 2;

/// Each registered stream's flags.
static FLAGS: Mutex<BTreeMap<usize, c_uint>> = Mutex::new(BTreeMap::new());

fn is_default(stream: hipStream_t) -> bool {
    matches!(stream as usize, NULL_STREAM | PER_THREAD)
}

/// The null stream needs no notice, since it can always be asked whether it is busy.
fn notice(stream: hipStream_t) {
    if stream as usize != NULL_STREAM {
        devices::note_stream();
    }
}

pub(crate) fn is_any_registered() -> bool {
    FLAGS.lock().keys().any(|stream| *stream != NULL_STREAM)
}

/// One asynchronous call.
///
/// Whoever makes one vouches that the stream is live, and that the buffer outlives the transfer.
struct Call {
    direction: Direction,
    file: hipFileHandle_t,
    base: *mut c_void,
    arguments: Arguments,
    stream: hipStream_t,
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
        let range = self.range(self.arguments.first());
        let meter = Meter::begin(self.direction, Submitted::Alone, range.as_ref().ok());
        let range = range?;
        let gpu = range.buffer.stream_gpu();
        let device = range.buffer.open(gpu.unwrap_or(range.buffer.home()))?;
        self.arguments.set_result(Ok(0));
        if gpu.is_none() {
            self.run_now(meter);
            return Ok(());
        }
        // SAFETY: the stream is live during this call, after which its borrow is only dropped. The
        // per-thread one is only synchronized.
        let stream = unsafe { device.borrow_stream_per_call(self.stream.cast()) }?;
        if is_default(self.stream) {
            wait_for(&stream)?;
            self.run_now(meter);
            return Ok(());
        }
        // A failure that has ended has been reported, in its result.
        let _ = stream.take_error();
        self.enqueue(&range, &stream, meter)
    }

    /// Makes the transfer as a blocking call would.
    fn run_now(&self, meter: Meter) {
        // SAFETY: the call's maker vouches for the buffer.
        let run = |range: Range| unsafe { range.run(self.direction) };
        self.arguments.set_result(meter.end(self.current_range().and_then(run)));
    }

    /// Queues the range that the call was made with. Arguments that are not fixed may move it.
    fn enqueue(&self, range: &Range, stream: &Stream, meter: Meter) -> Result<()> {
        let arguments = self.arguments;
        // A range that can move may come to lie anywhere in the allocation.
        let buffer =
            if arguments.are_fixed() { range.buffer } else { Buffer::whole(range.buffer.base)? };
        // SAFETY: only the range that the arguments name is used, and the call's maker vouches for
        // that until the transfer has ended.
        let mut borrowed = unsafe { buffer.borrow(stream.device()) }?;
        let first = Placement::new(range.file_offset, range.part.start, range.part.len());
        let mut transfer = with_slice!(borrowed.whole()?, |bytes| match self.direction {
            Direction::Read => StreamTransfer::read(&range.file, bytes, first),
            Direction::Write => StreamTransfer::write(&range.file, bytes, first),
        });
        if !arguments.are_fixed() {
            transfer = transfer.place_at_turn(move || placement(&buffer, arguments.current()));
        }
        let report = move |result: hipfile::Result<usize>| {
            arguments.set_result(meter.end(result.map_err(Into::into)))
        };
        match transfer.on_result(report).enqueue(stream) {
            Ok(_completion) => {}
            Err(error) if belongs_in_result(&error) => arguments.set_result(Err(error.into())),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

/// Where `values` put a transfer, unless that is outside the buffer or before the file's start.
fn placement(buffer: &Buffer, values: Values) -> Option<Placement> {
    let file_offset = u64::try_from(values.file_offset).ok()?;
    let part = buffer.part(values.buffer_offset, values.size).ok()?;
    Some(Placement::new(file_offset, part.start, part.len()))
}

/// Whether a refusal is about the range or the file. The ABI gives those as the transfer's result,
/// and the rest as the call's own status.
fn belongs_in_result(error: &Error) -> bool {
    matches!(
        error.root_cause(),
        Error::ReadOnly
            | Error::WriteOnly
            | Error::Append
            | Error::OffsetOverflow
            | Error::OutOfRange { .. }
            | Error::Invalid { .. }
    )
}

fn wait_for(stream: &Stream) -> Result<()> {
    match stream.synchronize() {
        // An earlier transfer's failure has been reported, in its own result.
        Ok(()) | Err(Error::Transfer { .. }) => Ok(()),
        Err(error) => Err(error.into()),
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
        notice(stream);
        let flags = FLAGS.lock().get(&(stream as usize)).copied().unwrap_or(0);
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
        require(flags & !HIPFILE_STREAM_FLAGS_MASK == 0, hipFileInvalidValue)?;
        notice(stream);
        let mut registered = FLAGS.lock();
        let is_known = registered.contains_key(&(stream as usize));
        require(!is_known || is_default(stream), hipFileInvalidValue)?;
        registered.insert(stream as usize, flags);
        Ok(())
    })
}

/// Deregisters a stream. Its transfers go on to their end. The null stream and the per-thread one can
/// always be registered and deregistered.
#[unsafe(no_mangle)]
pub extern "C" fn hipFileStreamDeregister(stream: hipStream_t) -> hipFileError_t {
    status(|| {
        let was_known = FLAGS.lock().remove(&(stream as usize)).is_some();
        require(was_known || is_default(stream), hipFileInvalidValue)
    })
}
