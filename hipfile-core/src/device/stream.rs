//! A driver's streams, owned or borrowed.
//!
//! An [`OpenStream`] is the one owner of a stream or of a borrow. Others keep its [`StreamHandle`],
//! and must ask whether that is still live. Either gives a [`LiveStream`], which is the proof that
//! makes calls on it safe.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::reaper::Resource;
use super::{Driver, Gpu, RawStream, StreamKind, Timeline, Word, status};
use crate::base::error::{self, Error, Result};
use crate::base::{Priority, backoff, process};

/// Who keeps a stream alive, and so when we may use its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// We do, and we destroy it.
    Owned,
    /// Its owner does, until our borrow ends.
    Borrowed,
    /// Its owner does, but only during each call that names it.
    PerCall,
}

/// A stream's handle. An owned one is destroyed with the last reference, by when it is idle.
#[derive(Debug)]
pub(super) struct StreamHandle {
    gpu: Arc<Gpu>,
    raw: RawStream,
    pub(super) ownership: Ownership,
    /// Whether the handle may be used outside a call that names the stream.
    is_live: RwLock<bool>,
}

impl StreamHandle {
    /// Runs `call` while the stream is certain to be live, or gives `None` if it is not.
    pub(super) fn if_live<T>(
        self: &Arc<Self>,
        call: impl FnOnce(LiveStream<'_>) -> T,
    ) -> Option<T> {
        let is_live = self.is_live.read_recursive();
        is_live.then(|| call(LiveStream(self)))
    }

    /// Whether the stream is live and under graph capture.
    pub(super) fn is_capturing(self: &Arc<Self>) -> Result<bool> {
        self.if_live(|stream| stream.is_capturing()).unwrap_or(Ok(false))
    }

    /// Whether the stream is live and has unfinished work. One under capture counts as busy, since
    /// asking would end the capture. A lost device runs nothing, so a failure counts as idle.
    pub(super) fn is_busy(self: &Arc<Self>) -> bool {
        let ask =
            |stream: LiveStream<'_>| Ok::<_, Error>(stream.is_capturing()? || !stream.is_idle()?);
        matches!(self.if_live(ask), Some(Ok(true)))
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        if self.ownership == Ownership::Owned {
            self.gpu.reap(Resource::Stream(self.raw));
        }
    }
}

/// A stream of our own, or a borrow of another library's.
#[derive(Debug)]
pub struct OpenStream(Arc<StreamHandle>);

impl OpenStream {
    fn new(gpu: &Arc<Gpu>, raw: RawStream, ownership: Ownership) -> Self {
        let is_live = RwLock::new(ownership != Ownership::PerCall);
        Self(Arc::new(StreamHandle { gpu: Arc::clone(gpu), raw, ownership, is_live }))
    }

    pub(crate) fn create(gpu: &Arc<Gpu>, kind: StreamKind) -> Result<Self> {
        Ok(Self::new(gpu, gpu.driver().create_stream(kind)?, Ownership::Owned))
    }

    /// A high-priority stream. Drivers give those their own hardware queues, where users' ordinary
    /// streams do not hold them up.
    pub(crate) fn for_own_copies(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::create(gpu, StreamKind { priority: Priority::High, ..StreamKind::default() })
    }

    pub(crate) fn default_of(gpu: &Arc<Gpu>) -> Self {
        Self::new(gpu, RawStream::DEFAULT, Ownership::Borrowed)
    }

    /// Borrows another library's stream, after checking that it is this device's.
    ///
    /// # Safety
    /// The handle is a stream of this runtime, and is kept alive as `ownership` says. That is not
    /// [`Ownership::Owned`].
    pub unsafe fn borrow(gpu: &Arc<Gpu>, raw: RawStream, ownership: Ownership) -> Result<Self> {
        process::check()?;
        match raw {
            RawStream::DEFAULT | RawStream::LEGACY => Ok(Self::default_of(gpu)),
            RawStream::PER_THREAD if ownership == Ownership::PerCall => {
                Ok(Self::new(gpu, raw, ownership))
            }
            RawStream::PER_THREAD => Err(error::invalid(
                "stream",
                "the per-thread handle names a different stream on each thread",
            )),
            // SAFETY: the caller vouches for the handle.
            _ if unsafe { gpu.driver().owns_stream(raw) }? => Ok(Self::new(gpu, raw, ownership)),
            _ => Err(Error::DeviceMismatch("stream and the device given")),
        }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.0.gpu
    }

    pub(crate) fn ownership(&self) -> Ownership {
        self.0.ownership
    }

    pub(super) fn handle(&self) -> &Arc<StreamHandle> {
        &self.0
    }

    /// The stream, for a call that was given it.
    #[inline]
    pub(crate) fn live(&self) -> LiveStream<'_> {
        LiveStream(&self.0)
    }

    /// Whether it is known to be under graph capture. This needs no call to have named it.
    pub(crate) fn is_known_to_capture(&self) -> Result<bool> {
        self.0.is_capturing()
    }

    /// Ends a stream of our own that may still have work. It is destroyed after that.
    pub(crate) fn drop_when_idle(self) {
        Timeline::new(&self).close(&self);
    }

    /// Queues work and waits for it. What was queued has ended even if this fails: `enqueue` may
    /// have failed halfway, and a wait that fails is tried again.
    pub(crate) fn run(&self, enqueue: impl FnOnce(LiveStream<'_>) -> Result<()>) -> Result<()> {
        let stream = self.live();
        let queued = enqueue(stream);
        let waited = stream.synchronize().inspect_err(|_| _ = stream.synchronize());
        queued.and(waited)
    }

    /// The same for work of a few microseconds, given a `word` that nothing else is using.
    #[inline]
    pub(crate) fn run_brief(
        &self,
        word: Word<'_>,
        enqueue: impl FnOnce(LiveStream<'_>) -> Result<()>,
    ) -> Result<()> {
        let stream = self.live();
        if !stream.driver().identity().quirks.words_tell_sooner || self.gpu().uses_callbacks() {
            return self.run(enqueue);
        }
        word.atomic.store(0, Release);
        let queued = enqueue(stream);
        // SAFETY: the stream is live, and we return only once it has run this entry.
        let signal = || unsafe { stream.driver().write_word(stream.raw(), word.view, 1) };
        if queued.is_ok() && signal().is_ok() && is_raised_soon(word) {
            return Ok(());
        }
        // Only the driver can say what has gone wrong, if anything has.
        self.run(|_| queued)
    }
}

/// Spins for a few times as long as a small copy takes, and says whether `word` has left zero.
fn is_raised_soon(word: Word<'_>) -> bool {
    const TIMEOUT: Duration = Duration::from_micros(30);
    let start = Instant::now();
    while word.atomic.load(Acquire) == 0 {
        if start.elapsed() > TIMEOUT {
            return false;
        }
        std::hint::spin_loop();
    }
    true
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        let ends_borrow =
            self.0.ownership == Ownership::Borrowed && self.0.raw != RawStream::DEFAULT;
        if ends_borrow && !process::forked() {
            // This waits for any use of the handle that is under way.
            *self.0.is_live.write() = false;
        }
    }
}

/// A stream that is live for as long as `'a` lasts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LiveStream<'a>(&'a Arc<StreamHandle>);

impl<'a> LiveStream<'a> {
    #[inline]
    pub(crate) fn raw(self) -> RawStream {
        self.0.raw
    }

    #[inline]
    pub(crate) fn driver(self) -> &'a dyn Driver {
        self.0.gpu.driver()
    }

    pub(super) fn handle(self) -> &'a Arc<StreamHandle> {
        self.0
    }

    pub(crate) fn is_capturing(self) -> Result<bool> {
        // SAFETY: this type proves that the handle is live.
        unsafe { self.driver().is_capturing(self.raw()) }
    }

    pub(crate) fn is_idle(self) -> Result<bool> {
        // SAFETY: this type proves that the handle is live.
        unsafe { self.driver().query_stream(self.raw()) }
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: this type proves that the handle is live.
        unsafe { self.driver().synchronize_stream(self.raw()) }
    }

    /// Has the stream run `work`, which must not call the driver or panic.
    pub(crate) fn call_host<F: FnOnce() + Send + 'static>(self, work: F) -> Result<()> {
        unsafe extern "C" fn run<F: FnOnce()>(data: *mut c_void) {
            // SAFETY: `call_host` boxed this for us, and a stream calls us once.
            let work = unsafe { Box::from_raw(data.cast::<F>()) };
            work();
        }
        let data = Box::into_raw(Box::new(work));
        // SAFETY: the handle is live, and the callback takes the box as it is.
        let queued = unsafe { self.driver().call_host(self.raw(), run::<F>, data.cast()) };
        // SAFETY: the callback was refused, so the box is still ours.
        queued.inspect_err(|_| drop(unsafe { Box::from_raw(data) }))
    }

    /// Queues a store of `value` to `word`, behind the stream's earlier work.
    ///
    /// # Safety
    /// The word stays pinned until the stream has run this entry.
    pub(crate) unsafe fn write_word(self, word: Word<'_>, value: u64) -> Result<()> {
        // SAFETY: the handle is live, and the caller keeps the word.
        let natively = || unsafe { self.driver().write_word(self.raw(), word.view, value) };
        // SAFETY: the caller keeps the word until the callback has run.
        let atomic = unsafe { AtomicU64::from_ptr(word.atomic.as_ptr()) };
        self.natively_or_by_callback(natively, move || atomic.store(value, Release))
    }

    /// Holds the stream until `word` is at least `value`.
    ///
    /// # Safety
    /// The word stays pinned until the stream has run this entry.
    pub(crate) unsafe fn wait_word(self, word: Word<'_>, value: u64) -> Result<()> {
        // SAFETY: the handle is live, and the caller keeps the word.
        let natively = || unsafe { self.driver().wait_word(self.raw(), word.view, value) };
        // SAFETY: the caller keeps the word until the callback has run.
        let atomic = unsafe { AtomicU64::from_ptr(word.atomic.as_ptr()) };
        let by_callback = move || backoff::poll(|| atomic.load(Acquire) >= value);
        self.natively_or_by_callback(natively, by_callback)
    }

    /// Where the runtime refuses stream memory operations, host callbacks do their job. The two
    /// can be mixed on one stream.
    fn natively_or_by_callback(
        self,
        natively: impl FnOnce() -> Result<()>,
        callback: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let gpu = &self.0.gpu;
        if !gpu.uses_callbacks() {
            match natively() {
                Err(refusal) if status::refuses_words(&refusal) => gpu.switch_to_callbacks(),
                other => return other,
            }
        }
        self.call_host(callback)
    }
}

/// The streams for copies that a user's thread makes and waits for.
#[derive(Debug)]
pub(crate) struct SideStreams {
    gpu: Arc<Gpu>,
    streams: [OnceLock<OpenStream>; Self::COUNT],
}

impl SideStreams {
    /// Threads share this many. Sharing one costs only a wait for another's small copy.
    const COUNT: usize = 8;

    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), streams: Default::default() }
    }

    /// The calling thread's stream.
    pub(crate) fn get(&self) -> Result<&OpenStream> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
        let cell = &self.streams[NUMBER.with(|number| *number) % Self::COUNT];
        match cell.get() {
            Some(stream) => Ok(stream),
            None => OpenStream::for_own_copies(&self.gpu).map(|stream| cell.get_or_init(|| stream)),
        }
    }
}
