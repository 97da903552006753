//! One bucket or web host: its connections, and what has been learned about it. All of its objects
//! share those.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hipfile_core::base::error::Result;
use hipfile_core::base::{descriptors, next_serial};
use parking_lot::Mutex;

use crate::client::Client;
use crate::concurrency::ConcurrencyLimit;
use crate::location::Location;
use crate::network::Network;
use crate::settings::Settings;

/// Past this many origins, those with no open object are forgotten.
const MOST_KEPT: usize = 64;

/// An origin's connections take at most one in this many of the descriptors that the process may have.
const DESCRIPTOR_SHARE: usize = 4;

/// A metadata request may have to fetch credentials first, or make the server search.
const MIN_METADATA_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Origin {
    pub(crate) serial: u64,
    /// As in `s3://weights`.
    pub(crate) name: String,
    pub(crate) network: &'static Network,
    pub(crate) settings: Settings,
    pub(crate) client: Client,
    pub(crate) limit: Mutex<ConcurrencyLimit>,
    has_answered: AtomicBool,
    /// When attempts began to fail, unless one has got anywhere since.
    failing_since: Mutex<Option<Instant>>,
}

impl Origin {
    /// The origin of `location`, with the settings that hold for it now.
    pub(crate) fn of(location: &Location) -> Result<Arc<Self>> {
        let network = Network::get()?;
        let settings = Settings::of(location)?;
        let mut known = network.origins.lock();
        if let Some(origin) = known.get(&location.origin).filter(|it| it.settings == settings) {
            return Ok(Arc::clone(origin));
        }
        if known.len() >= MOST_KEPT {
            known.retain(|_, origin| Arc::strong_count(origin) > 1);
        }
        let origin = Arc::new(Self {
            serial: next_serial(),
            name: location.origin.clone(),
            network,
            client: Client::new(location, &settings)?,
            settings,
            limit: Mutex::new(ConcurrencyLimit::new(descriptors::limit() / DESCRIPTOR_SHARE)),
            has_answered: AtomicBool::new(false),
            failing_since: Mutex::default(),
        });
        known.insert(location.origin.clone(), Arc::clone(&origin));
        Ok(origin)
    }

    pub(crate) fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    /// Notes that an attempt has got somewhere.
    pub(crate) fn note_answer(&self) {
        self.has_answered.store(true, Relaxed);
        *self.failing_since.lock() = None;
    }

    pub(crate) fn note_failure(&self) {
        self.failing_since.lock().get_or_insert_with(Instant::now);
    }

    pub(crate) fn failing_since(&self) -> Option<Instant> {
        *self.failing_since.lock()
    }

    /// The first timeout of a metadata request: an open, a listing or a deletion.
    pub(crate) fn metadata_timeout(&self) -> Duration {
        self.limit.lock().timeout().max(MIN_METADATA_TIMEOUT).min(self.settings.deadline / 2)
    }
}
