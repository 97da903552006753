//! One version of an object, as a store that can be read.

use std::fmt;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use futures_util::{TryStreamExt, future};
use hipfile_core::base::error::{Error, Result};
use hipfile_core::base::{Direction, HostBytes, url};
use hipfile_core::store::supply::Supplier;
use hipfile_core::store::{Demand, Run, Session, Stopped, Store, StoreId, check_reach};

use crate::client::{Answer, Get, Shortcut, Version, another_range};
use crate::failure::Failure;
use crate::location::Location;
use crate::origin::Origin;
use crate::read::{self, MOST_SKIPPED};
use crate::retry::Attempts;
use crate::watchdog::{self, within};

/// About as long as S3 takes for a first request, with its handshakes.
const FIRST_HEAD_START: Duration = Duration::from_millis(200);

/// Nothing is gained by aligning an object's bytes more than a copy does.
pub(crate) const ALIGNMENT: usize = 64;

/// An open object. Each read gives bytes of the version that was opened, or fails.
pub struct Object {
    /// Redacted.
    name: Arc<Path>,
    id: StoreId,
    pub(crate) location: Location,
    pub(crate) origin: Arc<Origin>,
    pub(crate) version: Version,
    pub(crate) shortcut: Shortcut,
}

/// What the first request for an object brings.
struct Opening {
    version: Version,
    start: Vec<u8>,
}

impl Object {
    /// When it was stored, if its server says.
    pub fn modified(&self) -> Option<SystemTime> {
        let date = chrono::DateTime::parse_from_rfc2822(self.version.modified.as_ref()?);
        date.ok().map(SystemTime::from)
    }

    /// Opens `url`, and gives up to `start_len` of its first bytes, which cost no further request.
    pub fn open(url: &Path, start_len: usize) -> Result<(Arc<Self>, Vec<u8>)> {
        let location = Location::of_object(url)?;
        let origin = Origin::of(&location)?;
        let name = url::redact(url.into());
        origin.network.run(async move {
            let shortcut = Shortcut::default();
            // A HEAD would not do: its errors name no cause, and a signature holds for one method.
            let range = 0..start_len.max(1) as u64;
            let get = Get { location: &location, range, version: None, shortcut: &shortcut };
            let Opening { version, start } = open_until_done(&origin, &get).await?;
            let id = StoreId::unique();
            Ok((Arc::new(Self { name, id, location, origin, version, shortcut }), start))
        })
    }

    /// Its length in bytes.
    pub(crate) fn size(&self) -> u64 {
        self.version.len
    }

    /// Fills `bytes` from `offset` on, and blocks meanwhile. The object must have them all.
    fn read_exact(self: &Arc<Self>, bytes: &mut [u8], offset: u64) -> Result<()> {
        self.origin.network.check_process()?;
        if offset.saturating_add(bytes.len() as u64) > self.size() {
            return Err(Error::UnexpectedEof);
        }
        read::read_exact(self, bytes, offset)
    }
}

async fn open_until_done(origin: &Origin, get: &Get<'_>) -> Result<Opening> {
    let health = &origin.health;
    let mut attempts = Attempts::new(health);
    loop {
        attempts.keep_quiet().await?;
        match open_soon(origin, get, attempts.timeout(health.metadata_timeout())).await {
            Ok(opening) => {
                health.note_answer();
                return Ok(opening);
            }
            Err(failure) => attempts.after(failure).await?,
        }
    }
}

/// Nothing can be read until the open has ended, and its usual time may not be known yet. So an open
/// whose answer is late is hedged with a second request, and not cancelled.
async fn open_soon(origin: &Origin, get: &Get<'_>, timeout: Duration) -> Result<Opening, Failure> {
    let head_start = origin.health.latency.lock().known_timeout().unwrap_or(FIRST_HEAD_START);
    let has_head = AtomicBool::new(false);
    let first = pin!(within(timeout, open_once(origin, get, &has_head)));
    let second = pin!(async {
        tokio::time::sleep(head_start).await;
        // On a slow link, a second body would only take half of the first one's speed.
        if has_head.load(Relaxed) {
            return future::pending().await;
        }
        within(timeout, open_once(origin, get, &has_head)).await
    });
    future::select(first, second).await.factor_first().0
}

async fn open_once(
    origin: &Origin,
    get: &Get<'_>,
    has_head: &AtomicBool,
) -> Result<Opening, Failure> {
    let Answer { version, range, mut body } = origin.client.get(get).await?;
    has_head.store(true, Relaxed);
    origin.health.latency.lock().note_wait(watchdog::elapsed());
    if range.start > 0 {
        return Err(another_range(&get.range, &range));
    }
    if range.end > get.range.end && version.len > MOST_SKIPPED {
        return Err(Failure::ignores_range());
    }
    if !version.can_be_told() && version.len > 0 {
        return Err(Failure::unsupported(
            "the server gives neither an ETag nor a Last-Modified, so a read could mix two versions",
        ));
    }
    let mut start = Vec::new();
    // Reading to the end leaves the connection fit for the next request.
    while start.len() as u64 <= range.end
        && let Some(chunk) = body.try_next().await?
    {
        watchdog::note_progress();
        start.extend_from_slice(&chunk);
    }
    if (start.len() as u64) < range.end {
        return Err(Failure::cut_short());
    }
    start.truncate(range.end.min(get.range.end) as usize);
    Ok(Opening { version, start })
}

impl Store for Object {
    fn name(&self) -> Option<&Arc<Path>> {
        Some(&self.name)
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn supplier(&self) -> Option<&'static dyn Supplier> {
        Some(&self.origin.network.dispatcher)
    }

    fn check(&self, direction: Direction, offset: u64, reach: u128) -> Result<()> {
        if direction == Direction::Write {
            return Err(Error::ReadOnly);
        }
        self.origin.network.check_process()?;
        check_reach(offset, reach)
    }

    fn current_len(&self) -> Result<u64> {
        Ok(self.size())
    }

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn open_session(self: Arc<Self>, _: Demand) -> Box<dyn Session> {
        Box::new(BlockingSession(self))
    }
}

/// Blocking reads, for the reader of a header and for a late request.
#[derive(Debug)]
struct BlockingSession(Arc<Object>);

impl Session for BlockingSession {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        let stopped = |cause| Stopped { done: 0, cause };
        let HostBytes::Destination(destination) = run.bytes else {
            return Err(stopped(Error::ReadOnly));
        };
        let mut bytes = vec![0; destination.size()];
        self.0.read_exact(&mut bytes, run.offset).map_err(stopped)?;
        destination.copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, version, .. } = self;
        f.debug_struct("Object").field("url", name).field("version", version).finish()
    }
}
