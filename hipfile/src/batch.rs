//! Many ranges as one request.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::vec;

use hipfile_core::base::error;
use hipfile_core::engine::{Engine, Handle};
use hipfile_core::order::{Outcome, Record};
use hipfile_core::plan::{Item, Request, Rows};

use crate::{
    CachePolicy, Completion, Destination, Device, Direction, Event, Priority, RegisteredFile,
    Result, Source, Stream, operand,
};

/// Any number of reads, from many files into many buffers of one device.
///
/// Neighbours are merged and small ranges packed, so the cost follows the bytes and not the count.
/// Each entry has its own result, and a bad one fails alone. Entries run in any order.
///
/// It borrows no file. If it is given its buffers by value, as from
/// [`DeviceBuffer::share`](crate::DeviceBuffer::share), it borrows nothing and can be `'static`.
///
/// ```
/// # let mut scratch = tempfile::tempfile()?;
/// # std::io::Write::write_all(&mut scratch, b"abcdef")?;
/// # let file = hipfile::RegisteredFile::from_fd(scratch)?;
/// let gpu = hipfile::Device::auto()?;
/// let buffer = gpu.alloc::<u8>(4)?;
/// let mut batch = hipfile::ReadBatch::new(&gpu);
/// batch.read_exact_at(&file, buffer.slice(..2)?, 4);
/// batch.read_exact_at(&file, buffer.slice(2..)?, 0);
/// assert_eq!(batch.run()?.total()?, 4);
/// assert_eq!(buffer.to_vec()?, b"efab");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a batch does nothing until it is run"]
pub struct ReadBatch<'a> {
    pub(crate) engine: Arc<Engine>,
    pub(crate) request: Request,
    pub(crate) after: Option<Arc<Record>>,
    /// That of the files that are named by path.
    pub(crate) policy: CachePolicy,
    /// Whether those files are checked.
    pub(crate) uses_checksums: bool,
    /// A host buffer must not be looked at between being named and being filled.
    buffers: PhantomData<&'a ()>,
}

/// Any number of writes, from many buffers of one device to many files. It works as a
/// [`ReadBatch`] does.
///
/// ```
/// # let file = hipfile::RegisteredFile::from_fd(tempfile::tempfile()?)?;
/// let gpu = hipfile::Device::auto()?;
/// let pages = gpu.alloc::<u8>(3 * 4096)?;
/// let mut batch = hipfile::WriteBatch::new(&gpu);
/// batch.write_at(&file, pages.slice(8192..)?, 0);
/// batch.write_at(&file, pages.slice(..4096)?, 4096);
/// batch.run_background()?.wait()?.total()?;
/// assert_eq!(file.len()?, 8192);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a batch does nothing until it is run"]
pub struct WriteBatch<'a> {
    pub(crate) engine: Arc<Engine>,
    pub(crate) request: Request,
    after: Option<Arc<Record>>,
    pub(crate) policy: CachePolicy,
    pub(crate) uses_checksums: bool,
    buffers: PhantomData<&'a ()>,
}

impl<'a> ReadBatch<'a> {
    /// Adds a read like [`RegisteredFile::read_at`], and returns its index.
    #[inline]
    pub fn read_at(
        &mut self,
        file: &RegisteredFile,
        buffer: impl Destination<'a>,
        offset: u64,
    ) -> usize {
        self.request.push(file.item(operand::destination(&buffer).operand, offset))
    }

    /// Adds a read like [`RegisteredFile::read_exact_at`], and returns its index.
    #[inline]
    pub fn read_exact_at(
        &mut self,
        file: &RegisteredFile,
        buffer: impl Destination<'a>,
        offset: u64,
    ) -> usize {
        self.request.push(file.exact_item(operand::destination(&buffer).operand, offset))
    }

    /// Adds a read like [`RegisteredFile::read_strided_at`], and returns its index.
    pub fn read_strided_at(
        &mut self,
        file: &RegisteredFile,
        buffer: impl Destination<'a>,
        offset: u64,
        row_bytes: usize,
        pitch: u64,
    ) -> usize {
        let rows = Some(Rows { len: row_bytes, pitch });
        self.request
            .push(Item { rows, ..file.exact_item(operand::destination(&buffer).operand, offset) })
    }

    /// Runs it in the background, and then `check`, which has its buffers to itself.
    #[cfg(feature = "safetensors")]
    pub(crate) fn spawn_checked(
        self,
        check: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Handle> {
        self.engine.unordered.spawn_checked(self.request, &[], self.after, check)
    }
}

impl<'a> WriteBatch<'a> {
    /// Adds a write like [`RegisteredFile::write_at`], and returns its index.
    #[inline]
    pub fn write_at(
        &mut self,
        file: &RegisteredFile,
        buffer: impl Source<'a>,
        offset: u64,
    ) -> usize {
        self.request.push(file.item(operand::source(&buffer).operand, offset))
    }
}

fn completion(handle: Handle) -> Completion<BatchResults> {
    Completion::new(handle, |outcome| Ok(BatchResults(outcome.clone())))
}

macro_rules! batch_methods {
    ($batch:ident, $direction:expr) => {
        impl $batch<'_> {
            /// An empty batch for `device`'s buffers.
            pub fn new(device: &Device) -> Self {
                let request = Request::new(device.engine.gpu(), $direction);
                Self {
                    engine: Arc::clone(&device.engine),
                    request,
                    after: None,
                    policy: CachePolicy::NoReuse,
                    uses_checksums: false,
                    buffers: PhantomData,
                }
            }

            /// Sets the whole batch's priority. Those of its files do not count.
            pub fn set_priority(&mut self, priority: Priority) {
                self.request.priority = priority;
            }

            /// Sets how the files that are named by path from now on treat the page cache. The
            /// default is [`CachePolicy::NoReuse`]. An open file has a policy of its own.
            pub fn set_cache_policy(&mut self, policy: CachePolicy) {
                self.policy = policy;
            }

            /// Has the batch start once `event`'s present record has been reached, in place of any
            /// record given before. No stream is held meanwhile.
            ///
            /// The event then stands for all the copies and kernels that the batch must wait for,
            /// so it waits for nothing that is queued after the event. It still waits for earlier
            /// background requests on its bytes. A write fails if the event is behind a failed read.
            ///
            /// The event may be dropped, or recorded again with [`Event::record`]. Another library
            /// that has its handle must not record it again until the batch has started or this
            /// `Event` has been dropped.
            ///
            /// # Errors
            /// The event is another device's.
            pub fn start_after(&mut self, event: &Event) -> Result<()> {
                self.after = Some(event.inner.latest_record(self.engine.gpu())?.into());
                Ok(())
            }

            /// How many entries it has.
            pub fn len(&self) -> usize {
                self.request.entry_count()
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Runs it to its end, after earlier work on the same bytes.
            ///
            /// # Errors
            /// Only what stops the whole batch before any byte moves, such as
            /// [destinations that overlap](crate::Error::Overlap). The rest is in the results.
            pub fn run(self) -> Result<BatchResults> {
                self.engine.unordered.run(self.request, self.after.as_deref()).map(BatchResults)
            }

            /// Runs it without blocking the caller or any stream.
            ///
            /// # Errors
            /// As for [`run`](Self::run).
            pub fn run_background(self) -> Result<Completion<BatchResults>> {
                self.spawn().map(completion)
            }

            pub(crate) fn spawn(self) -> Result<Handle> {
                self.engine.unordered.spawn(self.request, self.after)
            }

            /// Runs it in order on `stream`, where any entry's failure counts as one.
            ///
            /// # Errors
            /// As for [`run`](Self::run), or it cannot be queued on that stream. A batch that is to
            /// [start after](Self::start_after) an event is refused: use [`Stream::wait_event`].
            pub fn run_async(self, stream: &Stream) -> Result<Completion<BatchResults>> {
                self.enqueue(stream).map(completion)
            }

            pub(crate) fn enqueue(self, stream: &Stream) -> Result<Handle> {
                Arc::clone(&self.engine).ordered.enqueue(self.into_ordered()?, &stream.inner, None)
            }

            /// Its request, unless that cannot be put on a stream.
            pub(crate) fn into_ordered(self) -> Result<Request> {
                if self.after.is_some() {
                    let reason = "on a stream, wait for its event with Stream::wait_event";
                    return Err(error::invalid("batch", reason));
                }
                Ok(self.request)
            }
        }

        /// # For bindings
        impl $batch<'_> {
            /// Like [`run`](Self::run), but asks `is_interrupted` every 20 ms, on this thread, whether
            /// to [cancel](Completion::cancel) it. It still returns only once no byte can move.
            ///
            /// # Errors
            /// As for [`run`](Self::run).
            pub fn run_unless(self, is_interrupted: impl FnMut() -> bool) -> Result<BatchResults> {
                let unordered = &self.engine.unordered;
                unordered.run_unless(self.request, self.after, is_interrupted).map(BatchResults)
            }
        }

        impl fmt::Debug for $batch<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($batch)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

batch_methods!(ReadBatch, Direction::Read);
batch_methods!(WriteBatch, Direction::Write);

/// How each entry of a batch ended.
#[derive(Clone, Debug)]
#[must_use = "entries may have failed: call `total`, or look at each"]
pub struct BatchResults(pub(crate) Outcome);

impl BatchResults {
    /// The bytes that all entries moved.
    ///
    /// # Errors
    /// That of the first entry that failed.
    pub fn total(&self) -> Result<usize> {
        self.0.total()
    }

    /// How many entries the batch had.
    pub fn len(&self) -> usize {
        self.0.counts.len()
    }

    /// Whether it had none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One entry's count of bytes or its error, or `None` if there is no such entry.
    pub fn get(&self, index: usize) -> Option<Result<usize>> {
        let count = *self.0.counts.get(index)?;
        Some(self.0.errors.get(&index).cloned().map_or(Ok(count), Err))
    }

    /// Each entry's result, in the order that they were added.
    pub fn iter(&self) -> impl Iterator<Item = Result<usize>> {
        (0..).map_while(|index| self.get(index))
    }
}

impl IntoIterator for BatchResults {
    type Item = Result<usize>;
    type IntoIter = vec::IntoIter<Result<usize>>;

    fn into_iter(self) -> Self::IntoIter {
        (&self).into_iter()
    }
}

impl IntoIterator for &BatchResults {
    type Item = Result<usize>;
    type IntoIter = vec::IntoIter<Result<usize>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter().collect::<Vec<_>>().into_iter()
    }
}
