//! A user's closure that one of our threads runs or drops. Its panic must not unwind through the
//! engine, where it would leave a stream held.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A closure that is called at most once.
pub(crate) struct Callback<In, Out>(Option<Box<dyn FnOnce(In) -> Out + Send>>);

impl<In, Out> Callback<In, Out> {
    pub(crate) fn new(closure: impl FnOnce(In) -> Out + Send + 'static) -> Self {
        Self(Some(Box::new(closure)))
    }

    /// Gives `None` if the closure panics, or has been called before.
    pub(crate) fn call(&mut self, input: In) -> Option<Out> {
        let closure = self.0.take()?;
        contain(|| closure(input))
    }
}

impl<In, Out> Drop for Callback<In, Out> {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}

fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    // A panic's payload is the user's too, and may panic as it is dropped.
    let discard = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(mem::forget);
    catch_unwind(AssertUnwindSafe(work)).map_err(discard).ok()
}
