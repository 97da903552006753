//! The keys and options for a bucket: those that the program has registered, or the variables'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use hipfile_core::base::error::{self, Result};
use hipfile_core::base::url;
use object_store::ObjectStore;
use parking_lot::Mutex;

use crate::client;
use crate::location::{Location, Service};
use crate::profile::{self, Profile};

const DEADLINE_VARIABLE: &str = "HIPFILE_REMOTE_DEADLINE";

/// Long enough to outlast a server's restart, and short enough for a person to wait out.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);

/// A longer deadline counts as this one, which a clock can still add.
const LONGEST_DEADLINE: Duration = Duration::from_secs(365 * 24 * 3600);

/// By their origins.
static REGISTERED: Mutex<BTreeMap<String, Bucket>> = Mutex::new(BTreeMap::new());

/// Settings for one bucket or web host. Once they are registered, they hold for its URLs in the whole
/// process. Objects that are open keep the settings that they were opened with.
#[derive(Clone)]
#[must_use = "the settings do nothing until they are registered"]
pub struct Bucket {
    url: String,
    options: BTreeMap<String, String>,
    deadline: Option<Duration>,
    store: Option<Arc<dyn ObjectStore>>,
}

impl Bucket {
    /// No settings yet, for a URL with no key, such as `s3://weights`. Registering just that puts
    /// the variables back in force.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), options: BTreeMap::new(), deadline: None, store: None }
    }

    /// Sets one of [`object_store`]'s options, which are named as their variables are:
    /// `aws_endpoint_url`, `aws_access_key_id` and so on. `aws_ca_bundle` is one too. With any option,
    /// the cloud's variables are not read.
    pub fn option(mut self, name: &str, value: impl Into<String>) -> Self {
        self.options.insert(name.to_ascii_lowercase(), value.into());
        self
    }

    /// How long a request is tried again while it makes no progress. The default is
    /// `HIPFILE_REMOTE_DEADLINE`, or else 60 seconds.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Has `store` serve the bucket, whatever its scheme. It is called on our own tokio runtime, and
    /// a URL's key is its path.
    pub fn store(self, store: Arc<dyn ObjectStore>) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Puts the settings in the place of the bucket's earlier ones.
    ///
    /// # Errors
    /// The URL is not a bucket's, an option is unknown or is given beside a store, or the deadline
    /// is zero.
    pub fn register(self) -> Result<()> {
        let location = Location::parse(self.url.as_ref())?;
        if !location.key()?.is_root() {
            return Err(error::invalid("bucket", "its URL goes on past the bucket or host"));
        }
        if self.deadline == Some(Duration::ZERO) {
            return Err(error::invalid("deadline", "it is zero"));
        }
        let applies =
            |name: &str| self.store.is_none() && client::has_option(location.service, name);
        if let Some(name) = self.options.keys().find(|name| !applies(name)) {
            return Err(error::invalid("option", format!("this bucket has none called {name:?}")));
        }
        let earlier = REGISTERED.lock().insert(location.origin, self);
        // A user's store may do anything when it is dropped, so the lock has been released.
        drop(earlier);
        Ok(())
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bucket")
            .field("url", &url::redact_text(&self.url))
            .field("options", &self.options.keys())
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}

/// What holds for one origin now.
#[derive(Clone)]
pub(crate) struct Settings {
    /// Their names are in lower case.
    pub(crate) options: BTreeMap<String, String>,
    pub(crate) deadline: Duration,
    pub(crate) store: Option<Arc<dyn ObjectStore>>,
    /// Where the keys come from, if the options have none.
    pub(crate) profile: Option<Arc<Profile>>,
}

impl Settings {
    pub(crate) fn of(location: &Location) -> Result<Self> {
        let registered = REGISTERED.lock().get(&location.origin).cloned();
        let Bucket { mut options, deadline, store, .. } = registered.unwrap_or(Bucket::new(""));
        let mut profile = None;
        if options.is_empty() && store.is_none() {
            options = variables(location.service);
            if location.service == Service::S3 && lacks_aws_keys(&options) {
                profile = profile::current()?;
            }
        }
        profile.iter().for_each(|profile| profile.complete(&mut options));
        let deadline = deadline.map_or_else(default_deadline, Ok)?.min(LONGEST_DEADLINE);
        Ok(Self { options, deadline, store, profile })
    }
}

/// Whether these options leave `object_store` only the machine's metadata service to ask for keys.
pub(crate) fn lacks_aws_keys(options: &BTreeMap<String, String>) -> bool {
    let has = |ending: &str| options.keys().any(|name| name.ends_with(ending));
    let is_public = |(name, value): (&String, &String)| {
        name.ends_with("skip_signature") && crate::transport::is_true(value)
    };
    let has_role = has("web_identity_token_file") && has("role_arn");
    let has_container = has("credentials_relative_uri") || has("authorization_token_file");
    let has_static_keys = has("access_key_id") || has("secret_access_key");
    !(has_static_keys || has_role || has_container || options.iter().any(is_public))
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        let store =
            |settings: &Self| settings.store.as_ref().map(|store| Arc::as_ptr(store).addr());
        self.options == other.options
            && self.deadline == other.deadline
            && store(self) == store(other)
            && self.profile.as_ref().map(Arc::as_ptr) == other.profile.as_ref().map(Arc::as_ptr)
    }
}

/// The variables that are options of `service`. An empty one counts as unset.
fn variables(service: Service) -> BTreeMap<String, String> {
    let prefixes: &[&str] = match service {
        Service::S3 => &["AWS_"],
        Service::Gcs => &["GOOGLE_", "SERVICE_ACCOUNT"],
        Service::Azure => &["AZURE_", "IDENTITY_ENDPOINT"],
        Service::Web => &[],
    };
    env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        .map(|(name, value)| (name.to_ascii_lowercase(), value))
        .filter(|(name, value)| !value.is_empty() && client::has_option(service, name))
        .collect()
}

fn default_deadline() -> Result<Duration> {
    let Some(text) = env::var_os(DEADLINE_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_DEADLINE);
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    let deadline = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    deadline.filter(|deadline| !deadline.is_zero()).ok_or_else(|| {
        error::invalid(DEADLINE_VARIABLE, format!("{text:?} is not a number of seconds above 0"))
    })
}
