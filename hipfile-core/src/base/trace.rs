//! Tracing that cannot disturb a request. A subscriber is the user's code, and may panic in any of
//! its methods. Such a panic loses the trace, and nothing else.

use super::thread::contain;

/// A request's span.
#[derive(Debug)]
pub(crate) struct Trace(tracing::Span);

impl Trace {
    #[inline]
    pub(crate) fn new(make: impl FnOnce() -> tracing::Span) -> Self {
        Self(contain(make).unwrap_or_else(|_| tracing::Span::none()))
    }

    /// Has `emit` record an event under this span.
    pub(crate) fn event(&self, emit: impl FnOnce(&tracing::Span)) {
        let _ = contain(|| emit(&self.0));
    }

    /// Runs `work` inside the child span that `make` makes of this one.
    #[inline]
    pub(crate) fn in_child<T>(
        &self,
        make: impl FnOnce(&tracing::Span) -> tracing::Span,
        work: impl FnOnce() -> T,
    ) -> T {
        let child = Self::new(|| make(&self.0));
        let entered = contain(|| child.0.enter());
        let result = work();
        let _ = contain(|| drop(entered));
        result
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let span = std::mem::replace(&mut self.0, tracing::Span::none());
        let _ = contain(|| drop(span));
    }
}
