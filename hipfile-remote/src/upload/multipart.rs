//! The parts of one upload on their way to the server, many at once and in bounded memory.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{self, Either};
use hipfile_core::base::cancel;
use hipfile_core::base::error::{Error, Result};
use object_store::multipart::{MultipartStore, PartId};
use object_store::{MultipartId, MultipartUpload, ObjectStoreExt, PutPayload};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::client::Client;
use crate::concurrency::MovingAverage;
use crate::failure::{Failure, reword};
use crate::location::Key;
use crate::network::Pending;
use crate::origin::Origin;
use crate::retry::{Attempts, within};

/// The bytes that all uploads together may have under way.
pub(crate) const UPLOAD_BUDGET: usize = 256 << 20;

/// How many parts are sent at once to begin with. Each quick one allows another.
const FIRST_WINDOW: usize = 8;

/// A part that takes longer shares a full link, and more of them would only time out together.
const QUICK: Duration = Duration::from_secs(3);

const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping an upload blocks until its abort has ended, so the abort must be brief.
const LONGEST_ABORT: Duration = Duration::from_secs(10);

/// Why an upload takes no more bytes, once it does not. The first cause stays.
#[derive(Clone, Default)]
pub(super) struct Stop(watch::Sender<Option<Error>>);

impl Stop {
    pub(super) fn set(&self, cause: Error) {
        self.0.send_modify(|known| _ = known.get_or_insert(cause));
    }

    pub(super) fn check(&self) -> Result<()> {
        self.0.borrow().clone().map_or(Ok(()), Err)
    }

    /// Runs `task` until the upload is stopped. Its failure stops the upload.
    async fn guard<T>(&self, task: impl Future<Output = Result<T>>) -> Result<T> {
        let mut changes = self.0.subscribe();
        let stopped = pin!(changes.wait_for(Option::is_some).map(drop));
        match future::select(stopped, pin!(task)).await {
            Either::Left(_) => Err(self.check().err().unwrap_or(Error::Cancelled)),
            Either::Right((result, _)) => result.inspect_err(|cause| self.set(cause.clone())),
        }
    }
}

/// The upload as its server knows it.
#[derive(Clone)]
enum Remote {
    /// Each of its requests can be made again.
    Cloud { store: Arc<dyn MultipartStore>, id: MultipartId },
    /// A user's store numbers the parts itself, so only it can send one again.
    Custom(Arc<tokio::sync::Mutex<Box<dyn MultipartUpload>>>),
}

struct Shared {
    origin: Arc<Origin>,
    key: Key,
    remote: Remote,
    stop: Stop,
    /// A permit for each part that may be under way.
    window: Semaphore,
    part_time: Mutex<MovingAverage>,
}

pub(super) struct Multipart {
    shared: Arc<Shared>,
    parts: Vec<Pending<Option<PartId>>>,
}

impl Multipart {
    pub(super) fn start(origin: &Arc<Origin>, key: &Key, stop: &Stop) -> Result<Self> {
        let (origin, key, stop) = (Arc::clone(origin), key.clone(), stop.clone());
        let network = origin.network;
        let stopped = stop.clone();
        let start = async move {
            let attempts = Attempts::new(&origin);
            let timeout = origin.settings.deadline / 2;
            let remote = if let Client::Cloud { multipart: store, .. } = &origin.client {
                let attempt = |timeout| within(timeout, store.create_multipart(&key));
                Remote::Cloud {
                    id: attempts.run(timeout, attempt).await?,
                    store: Arc::clone(store),
                }
            } else {
                let store = origin.client.store()?;
                let attempt = |timeout| within(timeout, store.put_multipart(&key));
                Remote::Custom(Arc::new(attempts.run(timeout, attempt).await?.into()))
            };
            let window = Semaphore::new(FIRST_WINDOW);
            let shared = Shared { origin, key, remote, stop, window, part_time: Mutex::default() };
            Ok(Self { shared: Arc::new(shared), parts: Vec::new() })
        };
        // A stop waits a little for the answer, without which nobody could abort the upload.
        let give_up = async move {
            let stopped = stopped.guard(future::pending()).await;
            tokio::time::sleep(cancel::CLEAN_UP_TIME).await;
            stopped
        };
        network.run(async { future::select(pin!(start), pin!(give_up)).await.factor_first().0 })
    }

    pub(super) fn part_count(&self) -> usize {
        self.parts.len()
    }

    /// Starts to send the next part, once there is room for it.
    pub(super) fn send(&mut self, bytes: Bytes) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let network = shared.origin.network;
        let index = self.parts.len();
        let part = network.run(async move {
            let permit = shared.stop.guard(shared.acquire(bytes.len())).await?;
            // A user's store must be given its parts in order, so that is done before this returns.
            let sent = match shared.remote.clone() {
                Remote::Cloud { store, id } => {
                    Arc::clone(&shared).put_part(store, id, index, bytes.into()).boxed()
                }
                Remote::Custom(upload) => {
                    let sent = upload.lock().await.put_part(bytes.into());
                    let sent = within(shared.origin.settings.deadline, sent);
                    sent.map(|result| result.map(|()| None).map_err(|it| it.error)).boxed()
                }
            };
            Ok(network.spawn(async move {
                let started_at = Instant::now();
                let sent = sent.map(|result| result.map_err(|error| naming_part(error, index)));
                let result = shared.stop.guard(sent).await;
                shared.window.add_permits(if started_at.elapsed() < QUICK { 2 } else { 1 });
                drop(permit);
                result
            }))
        })?;
        self.parts.push(part);
        Ok(())
    }

    /// Waits for the parts, and has the server join them.
    pub(super) fn complete(&mut self) -> Result<()> {
        let sent: Vec<_> = self.parts.drain(..).map(Pending::wait).collect();
        self.shared.stop.check()?;
        let ids: Vec<_> = sent.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        let shared = Arc::clone(&self.shared);
        self.shared.origin.network.run(async move {
            let Shared { origin, key, remote, .. } = &*shared;
            // Joining takes a server long, and a second attempt would find the upload gone.
            let timeout = origin.settings.deadline;
            match remote {
                Remote::Cloud { store, id } => {
                    let attempt =
                        |timeout| within(timeout, store.complete_multipart(key, id, ids.clone()));
                    Attempts::new(origin).run(timeout, attempt).await.map(drop)
                }
                Remote::Custom(upload) => {
                    let joined = within(timeout, upload.lock().await.complete()).await;
                    joined.map(drop).map_err(|failure| failure.error)
                }
            }
        })
    }

    /// Has the server forget the parts. The upload must have been stopped.
    pub(super) fn abort(self) {
        let Self { shared, parts } = self;
        // A part that is still being sent could outlive the abort.
        parts.into_iter().for_each(|part| _ = part.wait());
        let network = shared.origin.network;
        let aborted = network.run(async move {
            let Shared { origin, key, remote, .. } = &*shared;
            let mut attempts = Attempts::new(origin);
            attempts.deadline = attempts.deadline.min(LONGEST_ABORT);
            let attempt = |timeout| async move {
                match remote {
                    Remote::Cloud { store, id } => {
                        within(timeout, store.abort_multipart(key, id)).await
                    }
                    Remote::Custom(upload) => within(timeout, upload.lock().await.abort()).await,
                }
            };
            attempts.run(origin.metadata_timeout(), attempt).await
        });
        if let Err(error) = aborted {
            tracing::warn!(%error, "an upload could not be aborted, and its parts stay on the server");
        }
    }
}

impl Shared {
    /// Takes one of this upload's permits, which the part gives back, and `len` bytes of the budget.
    async fn acquire(&self, len: usize) -> Result<SemaphorePermit<'static>> {
        let closed = |_| Error::Internal("an upload's semaphore was closed".into());
        self.window.acquire().await.map_err(closed)?.forget();
        let network = self.origin.network;
        network.upload_budget.acquire_many(len.min(UPLOAD_BUDGET) as u32).await.map_err(closed)
    }

    async fn put_part(
        self: Arc<Self>,
        store: Arc<dyn MultipartStore>,
        id: MultipartId,
        index: usize,
        payload: PutPayload,
    ) -> Result<Option<PartId>> {
        let longest = self.origin.settings.deadline / 2;
        let usual = self.part_time.lock().bound();
        let timeout = usual.map_or(longest, |usual| (2 * usual).max(MIN_TIMEOUT).min(longest));
        let attempt = |timeout| {
            let sent = within(timeout, store.put_part(&self.key, &id, index, payload.clone()));
            let part_time = &self.part_time;
            async move {
                let started_at = Instant::now();
                let part = sent.await?;
                part_time.lock().note(started_at.elapsed().as_secs_f64());
                Ok::<_, Failure>(Some(part))
            }
        };
        Attempts::new(&self.origin).run(timeout, attempt).await
    }
}

fn naming_part(error: Error, index: usize) -> Error {
    reword(error, |reason| format!("part {} of the upload failed: {reason}", index + 1))
}
