//! One stream-ordered transfer that can be placed at its turn, and can report before its stream
//! moves on.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;

use hipfile_core::backend;
use hipfile_core::base::{error, process};
use hipfile_core::engine::{Handle, Hook};
use hipfile_core::order::{Operand, Outcome};
use hipfile_core::plan::Request;
use parking_lot::Mutex;

use crate::callback::Callback;
use crate::operand;
use crate::view::OwnedView;
use crate::{Completion, Destination, Direction, RegisteredFile, Result, Source, Stream};

/// Where a transfer's bytes are. All three numbers count bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Placement {
    /// Where they start in the file.
    pub file_offset: u64,
    /// Where they start in the buffer.
    pub buffer_offset: usize,
    /// How many there are.
    pub len: usize,
}

impl Placement {
    /// `len` bytes at these offsets.
    pub fn new(file_offset: u64, buffer_offset: usize, len: usize) -> Self {
        Self { file_offset, buffer_offset, len }
    }

    /// Refuses a placement that leaves a buffer of `size` bytes.
    fn check(self, size: usize) -> Result<Self> {
        let start = self.buffer_offset as u128;
        let end = start + self.len as u128;
        if end > size as u128 { Err(error::out_of_range(start, end, size)) } else { Ok(self) }
    }
}

/// A stream-ordered read or write of one range of a buffer. It is
/// [`RegisteredFile::read_at_async`] or [`RegisteredFile::write_at_async`] with two more options:
/// the stream's earlier work can decide the range, and its later work can see the result.
///
/// Both closures may run on a disk worker while the stream is held. So they must not block, or call
/// the GPU's runtime.
///
/// ```
/// use hipfile::{Placement, StreamTransfer};
///
/// # let mut scratch = tempfile::tempfile()?;
/// # std::io::Write::write_all(&mut scratch, b"abcdef")?;
/// # let file = hipfile::RegisteredFile::from_fd(scratch)?;
/// let gpu = hipfile::Device::auto()?;
/// let buffer = gpu.alloc_from(b"....")?;
/// let read = StreamTransfer::read(&file, &buffer, Placement::new(0, 0, 4))
///     .place_at_turn(|| Some(Placement::new(4, 1, 2)))
///     .on_result(|result| println!("{result:?}"))
///     .enqueue(&gpu.stream()?)?;
/// assert_eq!(read.wait()?, 2);
/// assert_eq!(buffer.to_vec()?, b".ef.");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a transfer does nothing until it is enqueued"]
pub struct StreamTransfer<'a> {
    direction: Direction,
    file: RegisteredFile,
    buffer: OwnedView,
    first: Placement,
    place: Option<Callback<(), Option<Placement>>>,
    report: Option<Callback<Result<usize>, ()>>,
    /// Host memory must not be looked at between being named and being claimed.
    borrow: PhantomData<&'a ()>,
}

impl<'a> StreamTransfer<'a> {
    /// A read into the part of `buffer` that `placement` names.
    pub fn read(file: &RegisteredFile, buffer: impl Destination<'a>, placement: Placement) -> Self {
        Self::new(Direction::Read, file, OwnedView::of(operand::view(&buffer)), placement)
    }

    /// A write from the part of `buffer` that `placement` names.
    pub fn write(file: &RegisteredFile, buffer: impl Source<'a>, placement: Placement) -> Self {
        Self::new(Direction::Write, file, OwnedView::of(operand::view(&buffer)), placement)
    }

    fn new(
        direction: Direction,
        file: &RegisteredFile,
        buffer: OwnedView,
        first: Placement,
    ) -> Self {
        let file = file.clone();
        Self { direction, file, buffer, first, place: None, report: None, borrow: PhantomData }
    }

    /// Lets `place` give the placement once the stream's earlier work has ended. It may be anywhere
    /// in the buffer and the file, but no longer than the first one. Any other placement, `None` or
    /// a panic fails the transfer. If the first one is empty, `place` is not called.
    ///
    /// Device memory is then staged, and placed by the [copy kernel](crate::Device::load_copy_kernel).
    /// Without that kernel, in [strict mode](crate::DirectMode::Strict), or for a draft that is
    /// written [in place](crate::DraftBuilder::in_place), [`enqueue`](Self::enqueue) waits for the
    /// stream and calls `place` itself.
    pub fn place_at_turn(self, place: impl FnOnce() -> Option<Placement> + Send + 'static) -> Self {
        Self { place: Some(Callback::new(|()| place())), ..self }
    }

    /// Gives the result to `report` before the stream's later work starts. If
    /// [`enqueue`](Self::enqueue) fails, it may not be called. A panic in it is ignored.
    pub fn on_result(self, report: impl FnOnce(Result<usize>) + Send + 'static) -> Self {
        Self { report: Some(Callback::new(report)), ..self }
    }

    /// Puts the transfer on `stream`.
    ///
    /// # Errors
    /// As for [`RegisteredFile::read_at_async`], or a placement that is known during this call
    /// cannot be used. Later failures go to the completion and to the stream.
    pub fn enqueue(mut self, stream: &Stream) -> Result<Completion> {
        process::check()?;
        let mut report = self.report.take();
        let hook: Hook = Box::new(move |outcome| {
            if let Some(report) = &mut report {
                report.call(outcome.total());
            }
        });
        let buffer = self.buffer.view();
        let engine = buffer.engine;
        let request = self.request(self.first)?;
        let placer = self.place.take().filter(|_| self.first.len > 0).map(|place| Placer {
            place: Mutex::new(place),
            longest: self.first.len,
            buffer_size: buffer.size(),
        });
        let handle = match placer {
            None => engine.ordered.enqueue(request, &stream.inner, Some(hook)),
            Some(placer) if !self.file.is_in_order && engine.ordered.takes_late(buffer.place()) => {
                self.enqueue_late(request, stream, hook, placer)
            }
            Some(placer) => {
                stream.inner.wait_for_driver()?;
                engine.ordered.enqueue(self.request(placer.ask()?)?, &stream.inner, Some(hook))
            }
        };
        Ok(Completion::new(handle?, Outcome::total))
    }

    fn request(&self, placement: Placement) -> Result<Request> {
        let start = placement.buffer_offset as u128;
        let view = self.buffer.view().slice(start..start + placement.len as u128, 1)?;
        let operand = match self.direction {
            // SAFETY: a read is only made of a `Destination`, which is borrowed for as long as we are.
            Direction::Read => Operand::Destination(unsafe { view.bytes.assume_writable() }),
            Direction::Write => Operand::Source(view.bytes),
        };
        self.file.request(self.file.item(operand, placement.file_offset))
    }

    fn enqueue_late(
        &self,
        request: Request,
        stream: &Stream,
        hook: Hook,
        placer: Placer,
    ) -> Result<Handle> {
        let buffer = self.buffer.view();
        let base = buffer.address();
        let resolver = move || {
            let Placement { file_offset, buffer_offset, len } = placer.ask()?;
            Ok(backend::Placement { offset: file_offset, address: base + buffer_offset, len })
        };
        buffer.engine.ordered.enqueue_late(request, &stream.inner, hook, Box::new(resolver))
    }
}

impl fmt::Debug for StreamTransfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamTransfer")
            .field("direction", &self.direction)
            .field("file", &self.file)
            .field("placement", &self.first)
            .finish_non_exhaustive()
    }
}

/// The user's closure, and the bounds that its answer must keep.
struct Placer {
    place: Mutex<Callback<(), Option<Placement>>>,
    longest: usize,
    buffer_size: usize,
}

impl Placer {
    fn ask(&self) -> Result<Placement> {
        let answer = self.place.lock().call(()).flatten();
        let placement = answer.ok_or_else(|| error::invalid("placement", "none was given"))?;
        if placement.len > self.longest {
            return Err(error::invalid("size", "it has grown since the request was queued"));
        }
        placement.check(self.buffer_size)
    }
}
