//! S3, GCS and Azure, through `object_store`. It signs and spells their requests, and our transport
//! sends them.

use std::collections::BTreeMap;
use std::env;
use std::io::ErrorKind::PermissionDenied;
use std::str::FromStr;
use std::sync::Arc;

use hipfile_core::base::error::{self, Result};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use url::Url;

use super::keys::{HOW_TO_GIVE_AWS_KEYS, HOW_TO_GIVE_KEYS, Keys, OfProfile};
use crate::failure::{Failure, RetryAction, scrub};
use crate::location::{Location, Service};
use crate::settings::{Settings, lacks_aws_keys};
use crate::transport::{Transport, is_true};
use crate::watchdog;

/// Whether it is the one option that is ours, and not `object_store`'s.
fn is_ca_bundle(name: &str) -> bool {
    matches!(name, "aws_ca_bundle" | "ca_bundle")
}

type Options = BTreeMap<String, String>;

pub(crate) fn has_option(service: Service, name: &str) -> bool {
    match service {
        Service::S3 => is_ca_bundle(name) || AmazonS3ConfigKey::from_str(name).is_ok(),
        Service::Gcs => GoogleConfigKey::from_str(name).is_ok(),
        Service::Azure => AzureConfigKey::from_str(name).is_ok(),
        Service::Web => false,
    }
}

pub(crate) trait CloudStore: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> CloudStore for T {}

#[derive(Clone)]
struct Located {
    store: Arc<dyn CloudStore>,
    /// The region that S3 has named, once it has.
    region: Option<String>,
}

pub(crate) struct Cloud {
    located: Mutex<Located>,
    /// Makes an S3 store again, for another region.
    s3: Option<AmazonS3Builder>,
}

impl Cloud {
    pub(super) fn new(location: &Location, settings: &Settings) -> Result<Self> {
        let options = &settings.options;
        let http = client_options(options)?;
        let ca_bundle = options.iter().find(|(name, _)| is_ca_bundle(name));
        let transport = Transport::new(&http, ca_bundle.map(|(_, path)| path.as_str()))?;
        let is_metadata_off = env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|it| is_true(&it));
        let has_no_keys = location.service == Service::S3
            && settings.profile.is_none()
            && lacks_aws_keys(options);
        if has_no_keys && is_metadata_off {
            let reason = format!("there are no keys; {HOW_TO_GIVE_AWS_KEYS}");
            return Err(error::remote(PermissionDenied, None, reason));
        }
        let remedy = if has_no_keys { HOW_TO_GIVE_AWS_KEYS } else { HOW_TO_GIVE_KEYS };
        Self::build(location, settings, http, transport, remedy).map_err(|cause| {
            let is_secret =
                |name: &str| ["key", "secret", "token"].iter().any(|it| name.contains(it));
            let secrets =
                options.iter().filter(|(name, value)| is_secret(name) && !value.is_empty());
            let message =
                secrets.fold(cause.to_string(), |text, (_, value)| text.replace(value, "..."));
            error::invalid("settings", scrub(&message))
        })
    }

    fn build(
        location: &Location,
        settings: &Settings,
        http: ClientOptions,
        transport: Transport,
        remedy: &'static str,
    ) -> object_store::Result<Self> {
        // The three builders have the same methods, and no trait in common.
        macro_rules! configure {
            ($builder:expr) => {{
                let no_retries = RetryConfig { max_retries: 0, ..RetryConfig::default() };
                let mut builder = $builder.with_client_options(http).with_retry(no_retries);
                for (name, value) in settings.options.iter().filter(|(name, _)| !is_ca_bundle(name))
                {
                    builder = builder.with_config(name.parse()?, value);
                }
                let builder = builder.with_http_connector(transport).with_url(&location.origin);
                // Only a finished store shows where its keys come from.
                let provider = Arc::clone(builder.clone().build()?.credentials());
                builder.with_credentials(Arc::new(Keys::around(
                    provider,
                    settings.deadline,
                    remedy,
                )))
            }};
        }
        let mut s3 = None;
        let store: Arc<dyn CloudStore> = match location.service {
            Service::Gcs => Arc::new(configure!(GoogleCloudStorageBuilder::new()).build()?),
            Service::Azure => Arc::new(configure!(MicrosoftAzureBuilder::new()).build()?),
            Service::S3 | Service::Web => {
                // A batch hides each refusal inside a 200, and not every store takes one.
                let single_deletes = AmazonS3ConfigKey::DisableBulkDelete;
                let mut builder = AmazonS3Builder::new().with_config(single_deletes, "true");
                if let Some(profile) = settings.profile.clone() {
                    builder = builder.with_credentials(Arc::new(OfProfile(profile)));
                }
                Arc::new(s3.insert(configure!(builder)).clone().build()?)
            }
        };
        Ok(Self { located: Mutex::new(Located { store, region: None }), s3 })
    }

    /// Makes one call of the store. If S3 says that the bucket is in another region, the next goes there.
    pub(crate) async fn call<T, E, F>(
        &self,
        call: impl FnOnce(Arc<dyn CloudStore>) -> F,
    ) -> Result<T, Failure>
    where
        E: Into<Failure>,
        F: Future<Output = Result<T, E>>,
    {
        let Located { store, region } = self.located.lock().clone();
        let failure = match call(store).await {
            Ok(value) => return Ok(value),
            Err(cause) => cause.into(),
        };
        let named = watchdog::outcome().and_then(|outcome| outcome.ok()?.region());
        let (Some(builder), Some(named)) = (&self.s3, named) else { return Err(failure) };
        if region.as_ref() == Some(&named) {
            return Err(failure);
        }
        let store = Arc::new(builder.clone().with_region(&named).build()?);
        *self.located.lock() = Located { store, region: Some(named) };
        Err(Failure { action: RetryAction::Retry, ..failure })
    }
}

/// The options that concern connections. It refuses those on which the client would panic.
fn client_options(options: &Options) -> Result<ClientOptions> {
    let mut http = ClientOptions::new();
    for (name, value) in options {
        if breaks_a_header(name, value) {
            let reason =
                format!("{} has a space, a line break or the like in it", name.to_uppercase());
            return Err(error::invalid("settings", reason));
        }
        let is_endpoint = name.contains("endpoint") && !name.contains("use_");
        if (is_endpoint || name.ends_with("base_url")) && is_plain_http(name, value)? {
            http = http.with_allow_http(true);
        }
    }
    for (name, value) in options {
        let bare = ["aws_", "azure_", "google_"].iter().find_map(|start| name.strip_prefix(start));
        if let Ok(key) = ClientConfigKey::from_str(bare.unwrap_or(name)) {
            http = http.with_config(key, value);
        }
    }
    Ok(http)
}

fn is_plain_http(name: &str, endpoint: &str) -> Result<bool> {
    let parsed = Url::parse(endpoint).ok().filter(|_| !endpoint.contains(' '));
    match parsed.as_ref().map(Url::scheme) {
        Some("http") => Ok(true),
        Some("https") => Ok(false),
        _ => {
            let reason = format!("{} is not an http:// or https:// URL", name.to_uppercase());
            Err(error::invalid("endpoint", reason))
        }
    }
}

/// Whether a value goes into a header as it is, and cannot.
fn breaks_a_header(name: &str, value: &str) -> bool {
    let is_sent = ["access_key_id", "token", "region"].iter().any(|end| name.ends_with(end));
    is_sent && !value.bytes().all(|byte| byte.is_ascii_graphic())
}
