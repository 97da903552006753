//! Lets the waits of one blocking call be cancelled, however deep in it they are.
//!
//! A save waits for locks, memory and servers, through calls that have no handle of their own. So the
//! way to ask whether it has been cancelled belongs to its thread. With none, the waits simply block.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::error::{Error, Result};

/// How long a cancellation may go unnoticed.
pub const PERIOD: Duration = Duration::from_millis(20);

/// How long cancelled work still waits for a server, so that it can delete what it has written.
pub const CLEAN_UP_TIME: Duration = Duration::from_secs(1);

struct Scope {
    is_cancelled: Box<dyn FnMut() -> bool>,
    cancelled_at: Option<Instant>,
}

thread_local! {
    static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) };
}

/// Runs `work`, whose waits end once `is_cancelled` has said so.
pub fn during<T>(is_cancelled: impl FnMut() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Outer(Option<Scope>);
    impl Drop for Outer {
        fn drop(&mut self) {
            SCOPE.set(self.0.take());
        }
    }
    let scope = Scope { is_cancelled: Box::new(is_cancelled), cancelled_at: None };
    let _outer = Outer(SCOPE.replace(Some(scope)));
    work()
}

/// How long ago this thread's work was first found cancelled, if it has been.
fn time_since_cancelled() -> Option<Duration> {
    // It is taken out meanwhile, since asking may run a signal's handler, which may call us.
    let mut scope = SCOPE.try_with(Cell::take).ok()??;
    if scope.cancelled_at.is_none() && (scope.is_cancelled)() {
        scope.cancelled_at = Some(Instant::now());
    }
    let elapsed = scope.cancelled_at.map(|time| time.elapsed());
    SCOPE.set(Some(scope));
    elapsed
}

/// Fails if this thread's work has been cancelled.
pub fn check() -> Result<()> {
    time_since_cancelled().map_or(Ok(()), |_| Err(Error::Cancelled))
}

/// Repeats `attempt` until it gives a value.
pub fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        check()?;
        thread::sleep(pause);
        pause = PERIOD.min(2 * pause);
    }
}

/// Waits for a message, but no longer than `delay` after a cancellation. Gives `None` if the sender
/// is gone.
pub fn receive<T>(receiver: &Receiver<T>, delay: Duration) -> Result<Option<T>> {
    loop {
        match receiver.recv_timeout(PERIOD) {
            Err(RecvTimeoutError::Timeout) => {}
            received => return Ok(received.ok()),
        }
        if time_since_cancelled().is_some_and(|elapsed| elapsed >= delay) {
            return Err(Error::Cancelled);
        }
    }
}
