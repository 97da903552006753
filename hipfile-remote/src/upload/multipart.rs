//! The parts of one upload on their way to the server, many at once and in bounded memory.

use std::collections::BTreeMap;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{self, Either};
use hipfile_core::base::cancel;
use hipfile_core::base::error::{Error, Result};
use object_store::multipart::PartId;
use object_store::{MultipartId, MultipartUpload, ObjectStore, ObjectStoreExt, PutPayload};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::window::Permit;
use crate::client::{Client, CloudStore};
use crate::failure::{Failure, reword};
use crate::latency::MovingAverage;
use crate::location::Key;
use crate::network::Pending;
use crate::origin::Origin;
use crate::retry::Attempts;
use crate::watchdog::{self, within};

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
    Cloud { store: Arc<dyn CloudStore>, id: MultipartId },
    /// A user's store numbers the parts itself, so only it can send one again.
    Custom(Arc<tokio::sync::Mutex<Box<dyn MultipartUpload>>>),
}

impl Remote {
    async fn start(origin: &Origin, key: &Key) -> Result<Self> {
        let timeout = origin.health.deadline / 2;
        let Client::Cloud(cloud) = &origin.client else {
            let start = |store: Arc<dyn ObjectStore>| async move { store.put_multipart(key).await };
            return Ok(Self::Custom(Arc::new(origin.request(timeout, start).await?.into())));
        };
        let start = |store: Arc<dyn CloudStore>| async move {
            store.create_multipart(key).await.map(|id| Self::Cloud { store, id })
        };
        Attempts::new(&origin.health).run(timeout, || cloud.call(start)).await
    }
}

struct Shared {
    origin: Arc<Origin>,
    key: Key,
    remote: Remote,
    stop: Stop,
    part_time: Mutex<MovingAverage>,
}

pub(super) struct Multipart {
    shared: Arc<Shared>,
    /// By their indexes.
    parts: BTreeMap<usize, Pending<Option<PartId>>>,
}

impl Multipart {
    pub(super) fn start(origin: &Arc<Origin>, key: &Key, stop: &Stop) -> Result<Self> {
        let (origin, key, stop) = (Arc::clone(origin), key.clone(), stop.clone());
        let network = origin.network;
        let stopped = stop.clone();
        let start = async move {
            let remote = Remote::start(&origin, &key).await?;
            let shared = Shared { origin, key, remote, stop, part_time: Mutex::default() };
            Ok(Self { shared: Arc::new(shared), parts: BTreeMap::new() })
        };
        // A stop waits a little for the answer, without which nobody could abort the upload.
        let give_up = async move {
            let stopped = stopped.guard(future::pending()).await;
            tokio::time::sleep(cancel::CLEAN_UP_TIME).await;
            stopped
        };
        network.run(async { future::select(pin!(start), pin!(give_up)).await.factor_first().0 })
    }

    /// Starts to send a part, once there is room for it.
    pub(super) fn send(&mut self, index: usize, bytes: Bytes) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let network = shared.origin.network;
        let part = network.run(async move {
            let permit = shared.stop.guard(Permit::acquire(&shared.origin, bytes.len())).await?;
            // A user's store must be given its parts in order, so that is done before this returns.
            let sent = match shared.remote.clone() {
                Remote::Cloud { store, id } => {
                    Arc::clone(&shared).put_part(store, id, index, bytes.into()).boxed()
                }
                Remote::Custom(upload) => {
                    let sent = upload.lock().await.put_part(bytes.into());
                    let sent = within(shared.origin.health.deadline, sent);
                    sent.map(|result| result.map(|()| None).map_err(|it| it.error)).boxed()
                }
            };
            Ok(network.spawn(async move {
                let started_at = Instant::now();
                let sent = sent.map(|result| result.map_err(|error| naming_part(error, index)));
                shared.stop.guard(sent).await.inspect(|_| permit.note_sent(started_at.elapsed()))
            }))
        })?;
        self.parts.insert(index, part);
        Ok(())
    }

    /// Waits for the parts, and has the server join them.
    pub(super) fn complete(&mut self) -> Result<()> {
        let sent: Vec<_> = mem::take(&mut self.parts).into_values().map(Pending::wait).collect();
        self.shared.stop.check()?;
        let ids: Vec<_> = sent.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        let shared = Arc::clone(&self.shared);
        self.shared.origin.network.run(async move {
            let Shared { origin, key, remote, .. } = &*shared;
            // Not every server sends white space while it joins the parts, and a second attempt would
            // find the upload gone.
            let timeout = origin.health.deadline;
            match remote {
                Remote::Cloud { store, id } => {
                    let attempt = || store.complete_multipart(key, id, ids.clone());
                    Attempts::new(&origin.health).run(timeout, attempt).await.map(drop)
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
        parts.into_values().for_each(|part| _ = part.wait());
        let network = shared.origin.network;
        let aborted = network.run(async move {
            let Shared { origin, key, remote, .. } = &*shared;
            let mut attempts = Attempts::new(&origin.health);
            attempts.deadline = attempts.deadline.min(LONGEST_ABORT);
            let attempt = || async move {
                match remote {
                    Remote::Cloud { store, id } => store.abort_multipart(key, id).await,
                    Remote::Custom(upload) => upload.lock().await.abort().await,
                }
            };
            let aborted = attempts.run(origin.health.metadata_timeout(), attempt);
            // The deadline does not count a wait that the server asks for.
            let timed = tokio::time::timeout(2 * LONGEST_ABORT, aborted).await;
            timed.unwrap_or_else(|_| Err(Failure::stalled(LONGEST_ABORT).error))
        });
        if let Err(error) = aborted {
            tracing::warn!(%error, "an upload could not be aborted, and its parts stay on the server");
        }
    }
}

impl Shared {
    async fn put_part(
        self: Arc<Self>,
        store: Arc<dyn CloudStore>,
        id: MultipartId,
        index: usize,
        payload: PutPayload,
    ) -> Result<Option<PartId>> {
        let health = &self.origin.health;
        let longest = health.deadline / 2;
        let usual = self.part_time.lock().bound();
        let timeout = usual.map_or(longest, |usual| (2 * usual).max(MIN_TIMEOUT).min(longest));
        let attempt = || async {
            let part = store.put_part(&self.key, &id, index, payload.clone()).await?;
            self.part_time.lock().note(watchdog::elapsed().as_secs_f64());
            Ok::<_, Failure>(Some(part))
        };
        Attempts::new(health).run(timeout, attempt).await
    }
}

fn naming_part(error: Error, index: usize) -> Error {
    reword(error, |reason| format!("part {} of the upload failed: {reason}", index + 1))
}
