//! Routing that gives a request's first routes before it has made the others.

use super::Backends;
use crate::backend::Work;
use crate::base::error::Result;
use crate::plan::Routes;

impl Backends {
    /// Routes the bytes that still count, and gives `start` the routes of each stretch in turn.
    pub(crate) fn route_by_stretches(
        &self,
        work: &Work,
        lengths: &[Result<u64>],
        mut start: impl FnMut(&Routes) -> Result<()>,
    ) -> Result<()> {
        let store_len = |store: u32| *lengths[store as usize].as_ref().unwrap_or(&0);
        let start_and_trace = |routes: &Routes| {
            start(routes)?;
            work.trace.event(|span| tracing::trace!(parent: span, "a stretch has been started"));
            Ok(())
        };
        self.router(work, &store_len).route_by_stretches(|entry| work.limit(entry), start_and_trace)
    }
}
