//! Keeps a store's keys current, so that no request's short timeout covers the fetching of a token.

use std::fmt;
use std::io::ErrorKind::PermissionDenied;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hipfile_core::base::error::{self, Error, Result};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;

use crate::health::Health;
use crate::network::panicked;
use crate::profile::Profile;
use crate::renewal::Renewal;
use crate::retry::Attempts;
use crate::watchdog;

/// For this long, keys are used without asking their provider again.
const FRESH: Duration = Duration::from_secs(1);

/// Providers renew keys at least four minutes before they expire. So those that one has given within
/// this time are still valid.
const VALID: Duration = Duration::from_secs(180);

/// With valid keys in hand, requests wait for new ones only this long.
const LONGEST_NEEDLESS_WAIT: Duration = Duration::from_secs(1);

pub(super) const HOW_TO_GIVE_AWS_KEYS: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
    AWS_SKIP_SIGNATURE=true for a public bucket; to export the keys of a profile or of SSO, run: \
    eval \"$(aws configure export-credentials --format env)\"";

pub(super) const HOW_TO_GIVE_KEYS: &str = "check the cloud's variables";

pub(super) type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;

/// Keys, and when their provider gave them.
struct Given<C> {
    keys: Arc<C>,
    at: Instant,
}

impl<C> Clone for Given<C> {
    fn clone(&self) -> Self {
        Self { keys: Arc::clone(&self.keys), at: self.at }
    }
}

struct State<C> {
    last: Option<Given<C>>,
    /// With the time at which it began.
    renewal: Option<(Renewal<Given<C>>, Instant)>,
}

pub(super) struct Keys<C> {
    provider: Provider<C>,
    /// Of the token service.
    health: Arc<Health>,
    /// What the user can do if there are none.
    remedy: &'static str,
    state: Mutex<State<C>>,
}

impl<C: Send + Sync + 'static> Keys<C> {
    pub(super) fn around(provider: Provider<C>, deadline: Duration, remedy: &'static str) -> Self {
        let health = Arc::new(Health::new("the token service".into(), deadline));
        Self { provider, health, remedy, state: Mutex::new(State { last: None, renewal: None }) }
    }

    fn renew(&self) -> Renewal<Given<C>> {
        let (provider, health) = (Arc::clone(&self.provider), Arc::clone(&self.health));
        Renewal::start(async move {
            let attempt = || provider.get_credential();
            let keys = Attempts::new(&health).run(health.deadline / 2, attempt).await?;
            Ok(Given { keys, at: Instant::now() })
        })
    }

    async fn get(&self) -> Result<Arc<C>> {
        let (valid, (renewal, began_at)) = {
            let state = &mut *self.state.lock();
            if let Some(result) = state.renewal.as_ref().and_then(|(renewal, _)| renewal.result()) {
                state.renewal = None;
                state.last = result.ok().or(state.last.take());
            }
            let within = |age| state.last.clone().filter(|given| given.at.elapsed() < age);
            if let Some(fresh) = within(FRESH) {
                return Ok(fresh.keys);
            }
            let start = || (self.renew(), Instant::now());
            (within(VALID), state.renewal.get_or_insert_with(start).clone())
        };
        let Some(valid) = valid else { return Ok(renewal.wait().await?.keys) };
        let until = (began_at + LONGEST_NEEDLESS_WAIT).into();
        let renewed = tokio::time::timeout_at(until, renewal.wait()).await;
        Ok(renewed.ok().and_then(Result::ok).unwrap_or(valid).keys)
    }
}

/// Has the current attempt fail with `error`, which `object_store` would only quote.
fn fail_attempt(error: Error) -> object_store::Error {
    watchdog::note_outcome(Err(error.clone().into()));
    object_store::Error::Generic { store: "hipfile", source: Box::new(error) }
}

#[async_trait::async_trait]
impl<C: Send + Sync + 'static> CredentialProvider for Keys<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        self.get().await.map_err(|cause| {
            // The token service's status would be taken for the object's.
            let reason = format!("no keys could be fetched: {cause}; {}", self.remedy);
            fail_attempt(error::remote(PermissionDenied, None, reason))
        })
    }
}

impl<C> fmt::Debug for Keys<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) struct OfProfile(pub(super) Arc<Profile>);

#[async_trait::async_trait]
impl CredentialProvider for OfProfile {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let profile = Arc::clone(&self.0);
        let given = tokio::task::spawn_blocking(move || (profile.keys)()).await;
        let refuse = |reason| fail_attempt(error::remote(PermissionDenied, None, reason));
        let keys = given.map_err(|_| fail_attempt(panicked()))?.map_err(refuse)?;
        // The client would panic on them.
        let sent = keys.key_id.bytes().chain(keys.token.iter().flat_map(|token| token.bytes()));
        if !sent.into_iter().all(|byte| byte.is_ascii_graphic()) {
            return Err(refuse("the profile's keys have a space or the like in them".into()));
        }
        Ok(Arc::new(keys))
    }
}
