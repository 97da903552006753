//! How many parts are sent at once: as many as suit their origin's link, in memory that all uploads share.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hipfile_core::base::error::{Error, Result};
use hipfile_core::base::memory_limit;
use tokio::sync::SemaphorePermit;

use crate::origin::Origin;

/// The bytes that all uploads together may have under way. With parts of 8 MiB, 1 GiB fills 70 Gbit/s.
pub(crate) fn upload_budget() -> usize {
    (memory_limit::bytes() / 16).clamp(64 << 20, 1 << 30) as usize
}

/// One part's place among those that are being sent.
pub(super) struct Permit {
    origin: Arc<Origin>,
    len: usize,
    _memory: Option<SemaphorePermit<'static>>,
}

impl Permit {
    /// Waits until a part of `len` bytes may be sent.
    pub(super) async fn acquire(origin: &Arc<Origin>, len: usize) -> Result<Self> {
        loop {
            let mut ended = pin!(origin.part_ended.notified());
            ended.as_mut().enable();
            if origin.health.parts.lock().try_begin() {
                break;
            }
            ended.await;
        }
        // From here on, a drop gives the place back.
        let mut permit = Self { origin: Arc::clone(origin), len, _memory: None };
        let memory = origin.network.upload_budget.acquire_many(len.min(upload_budget()) as u32);
        let closed = |_| Error::Internal("the uploads' semaphore was closed".into());
        permit._memory = Some(memory.await.map_err(closed)?);
        Ok(permit)
    }

    /// Notes that the part has been sent, in this much time.
    pub(super) fn note_sent(&self, time: Duration) {
        self.origin.health.parts.lock().note_speed(self.len as f64 / time.as_secs_f64());
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.origin.health.parts.lock().running -= 1;
        self.origin.part_ended.notify_waiters();
    }
}
