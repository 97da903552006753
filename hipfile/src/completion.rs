//! The caller's handle on a request that runs without it.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use hipfile_core::base::process;
use hipfile_core::engine::Handle;
use hipfile_core::order::{self, Outcome};

use crate::Result;
use crate::callback::Callback;

type Extract<T> = Box<dyn Fn(&Outcome) -> Result<T> + Send + Sync>;

/// The result of a background or stream-ordered request, to be waited for, polled or `.await`ed on
/// any executor. For a read or a write, that is the count of bytes.
///
/// Dropping it lets the request run on. A failure is then reported by the stream's
/// [`synchronize`](crate::Stream::synchronize), or by the [device's](crate::Device::synchronize).
///
/// A `Vec` is handed over only once, to the first call that gives a result. To look without taking
/// it, use [`is_finished`](Self::is_finished).
///
/// ```
/// # use std::time::Duration;
/// # let mut scratch = tempfile::tempfile()?;
/// # std::io::Write::write_all(&mut scratch, &[1; 100])?;
/// # let file = hipfile::RegisteredFile::from_fd(scratch)?;
/// let buffer = hipfile::Device::auto()?.alloc::<u8>(4096)?;
/// let read = file.read_at_background(&buffer, 0)?;
/// let result = read.wait_timeout(Duration::from_secs(60)).unwrap_or_else(|| {
///     read.cancel();
///     read.wait()
/// });
/// assert_eq!(result?, 100);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Cancel safety
/// A timeout, a `select!` or an aborted task drops the completion, and the request runs on. A read
/// may then overwrite a block that your pool has given to someone else. So give the request the
/// block's lease with [`hold`](Self::hold), which keeps it until no byte can move any more.
/// [`cancel_on_drop`](Self::cancel_on_drop) makes that sooner, but is not enough alone: pieces that
/// have started still end. Awaiting `&mut completion` loses nothing if it is given up.
///
/// ```
/// # use std::sync::Arc;
/// # let file = hipfile::RegisteredFile::from_fd(tempfile::tempfile()?)?;
/// # let block = hipfile::Device::auto()?.alloc::<u8>(4096)?;
/// # struct Lease;
/// // The lease gives the block back to its pool when the last clone is dropped.
/// let lease = Arc::new(Lease);
/// let read = file.read_at_background(&block, 0)?.hold(Arc::clone(&lease)).cancel_on_drop();
/// # pollster::block_on(read)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Completion<T = usize> {
    request: Running,
    extract: Extract<T>,
}

/// The part of a completion that does not depend on its result's type.
struct Running {
    handle: Handle,
    seen: AtomicBool,
    cancels_on_drop: bool,
}

impl Completion<()> {
    /// For something that has no count of bytes.
    pub(crate) fn of_nothing(handle: Handle) -> Self {
        Self::new(handle, |outcome| outcome.total().map(drop))
    }
}

impl<T> Completion<T> {
    pub(crate) fn new(
        handle: Handle,
        extract: impl Fn(&Outcome) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let request = Running { handle, seen: AtomicBool::new(false), cancels_on_drop: false };
        Self { request, extract: Box::new(extract) }
    }

    /// The same request, with its count of bytes for a result.
    #[cfg(feature = "__internals")]
    pub(crate) fn counted(self) -> Completion {
        Completion { request: self.request, extract: Box::new(Outcome::total) }
    }

    fn look(&self, how: impl FnOnce(&order::Completion) -> Option<&Outcome>) -> Option<Result<T>> {
        if process::forked() {
            return Some(Err(crate::Error::Forked));
        }
        let outcome = how(self.request.handle.completion())?;
        self.request.seen.store(true, Relaxed);
        Some((self.extract)(outcome))
    }

    /// Blocks until the request has ended.
    ///
    /// # Errors
    /// The request's own.
    pub fn wait(self) -> Result<T> {
        loop {
            if let Some(result) = self.look(|completion| Some(completion.wait())) {
                return result;
            }
        }
    }

    /// Blocks until the request has ended, or gives `None` after `timeout`.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<T>> {
        self.look(|completion| completion.wait_timeout(timeout))
    }

    /// The result, if the request has ended.
    #[must_use]
    pub fn try_wait(&self) -> Option<Result<T>> {
        self.look(order::Completion::outcome)
    }

    /// Whether waiting would return at once. This takes nothing, and reports no failure.
    #[must_use]
    pub fn is_finished(&self) -> bool {
        process::forked() || self.request.handle.completion().outcome().is_some()
    }

    /// Calls `notify` once the request [has ended](Self::is_finished), which may be now. It may run
    /// on a disk worker, so it must not block or call the GPU's runtime. A panic in it is ignored.
    pub fn on_finish(&self, notify: impl FnOnce() + Send + 'static) {
        let mut notify = Callback::new(|()| notify());
        if self.is_finished() {
            notify.call(());
        } else {
            self.request.handle.completion().then(move || _ = notify.call(()));
        }
    }

    /// Keeps `value` until no byte of the request can move any more, whatever becomes of this
    /// completion. It is then dropped on a thread of ours that no stream or request waits for, which
    /// may be a moment after the result appears. If the request has ended, it is dropped here.
    #[must_use = "dropping it lets the request run on"]
    pub fn hold(self, value: impl Send + 'static) -> Self {
        if !process::forked() {
            self.request.handle.completion().hold(Box::new(value));
        }
        self
    }

    /// Makes dropping this [`cancel`](Self::cancel) the request.
    #[must_use = "dropping it cancels the request"]
    pub fn cancel_on_drop(mut self) -> Self {
        self.request.cancels_on_drop = true;
        self
    }

    /// Withdraws the pieces that have not started, with [`Error::Cancelled`](crate::Error::Cancelled).
    /// The request ends once those that have started return. This does not wait for them.
    ///
    /// A stream-ordered request still ends in its turn, and counts as a failure on its stream. Its
    /// copies are already queued, so a read leaves zeros where it did not read.
    pub fn cancel(&self) {
        self.request.handle.cancel();
    }
}

impl<T> Future for Completion<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.look(|completion| completion.poll(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.handle.cancel();
        }
        if !*self.seen.get_mut() {
            self.handle.detach();
        }
    }
}

impl<T> fmt::Debug for Completion<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.request.handle.fmt(f)
    }
}
