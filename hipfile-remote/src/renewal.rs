//! Fetches something that many requests wait for: a token, or the address that a redirect leads to.
//!
//! It runs in a task of its own, with its own attempts. So it happens once however many wait, and no
//! waiter's short timeout can cancel it.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hipfile_core::base::error::Result;
use tokio::task::JoinHandle;

use crate::network::panicked;
use crate::watchdog;

/// Dropping its last clone ends it.
#[derive(Clone)]
pub(crate) struct Renewal<T>(Shared<BoxFuture<'static, Result<T>>>);

struct AbortOnDrop<T>(JoinHandle<T>);

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<T: Clone + Send + Sync + 'static> Renewal<T> {
    pub(crate) fn start(fetch: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        let mut task = AbortOnDrop(tokio::spawn(fetch));
        let result = async move {
            let task = &mut task;
            (&mut task.0).await.unwrap_or_else(|_| Err(panicked()))
        };
        Self(result.boxed().shared())
    }

    /// One that has ended already.
    pub(crate) fn of(value: T) -> Self {
        Self(std::future::ready(Ok(value)).boxed().shared())
    }

    /// Its result, if it has ended.
    pub(crate) fn result(&self) -> Option<Result<T>> {
        self.0.clone().now_or_never()
    }

    pub(crate) async fn wait(&self) -> Result<T> {
        watchdog::excused(self.0.clone()).await
    }
}
