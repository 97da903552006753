//! One bucket or web host, with its settings and its connections. All of its objects share those.

use std::sync::Arc;
use std::time::Duration;

use hipfile_core::base::error::Result;
use hipfile_core::base::next_serial;
use object_store::ObjectStore;
use tokio::sync::Notify;

use crate::client::Client;
use crate::health::Health;
use crate::location::Location;
use crate::network::Network;
use crate::retry::Attempts;
use crate::settings::Settings;

/// Past this many origins, those with no open object are forgotten.
const MOST_KEPT: usize = 64;

pub(crate) struct Origin {
    pub(crate) serial: u64,
    pub(crate) network: &'static Network,
    settings: Settings,
    pub(crate) client: Client,
    pub(crate) health: Arc<Health>,
    /// Wakes the parts of uploads that wait for their turn.
    pub(crate) part_ended: Notify,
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
        let health = Arc::new(Health::new(location.origin.clone(), settings.deadline));
        let origin = Arc::new(Self {
            serial: next_serial(),
            network,
            client: Client::new(location, &settings, &health)?,
            settings,
            health,
            part_ended: Notify::new(),
        });
        known.insert(location.origin.clone(), Arc::clone(&origin));
        Ok(origin)
    }

    /// Repeats a call of the store until it succeeds. Its first attempt may be silent for `timeout`.
    pub(crate) async fn request<T, F>(
        &self,
        timeout: Duration,
        call: impl Fn(Arc<dyn ObjectStore>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        Attempts::new(&self.health).run(timeout, || self.client.call(&call)).await
    }
}
