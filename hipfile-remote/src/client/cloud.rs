//! S3, GCS and Azure, and the user's own stores, through `object_store`.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use hipfile_core::base::error::{self, Result};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::multipart::MultipartStore;
use object_store::{
    Attribute, ClientConfigKey, ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    RetryConfig,
};

use super::lean::{ForReads, Lean, Scheme};
use super::{Answer, Client, Get, IDLE_TIME, Version, refuse_encoding};
use crate::failure::{Failure, RetryAction, scrub};
use crate::location::{Location, Service};

pub(crate) fn has_option(service: Service, name: &str) -> bool {
    match service {
        Service::S3 => AmazonS3ConfigKey::from_str(name).is_ok(),
        Service::Gcs => GoogleConfigKey::from_str(name).is_ok(),
        Service::Azure => AzureConfigKey::from_str(name).is_ok(),
        Service::Web => false,
    }
}

pub(super) fn client(location: &Location, options: &BTreeMap<String, String>) -> Result<Client> {
    let endpoints = options.iter().filter(|(name, _)| name.contains("endpoint"));
    let mut is_plain_http = false;
    for (name, endpoint) in endpoints.filter(|(name, _)| !name.contains("use_")) {
        // The client panics on a URL that it cannot parse.
        let parsed = reqwest::Url::parse(endpoint).ok().filter(|_| !endpoint.contains(' '));
        let scheme = parsed.as_ref().map(reqwest::Url::scheme);
        if !matches!(scheme, Some("http" | "https")) {
            let reason = format!("{} is not an http:// or https:// URL", name.to_uppercase());
            return Err(error::invalid("endpoint", reason));
        }
        is_plain_http |= scheme == Some("http");
    }
    if let Some((name, _)) = options.iter().find(|(name, value)| breaks_a_header(name, value)) {
        let reason = format!("{} has a space, a line break or the like in it", name.to_uppercase());
        return Err(error::invalid("settings", reason));
    }
    let http = ClientOptions::new()
        .with_timeout_disabled()
        .with_pool_idle_timeout(IDLE_TIME)
        .with_allow_http(is_plain_http);
    // A bare container has no certificates, and a plain endpoint needs none.
    let without_certificates = http.clone().with_no_system_certificates(true);
    let scheme = if is_plain_http { Scheme::Http } else { Scheme::Https };
    let is_usual = !options.keys().any(|name| changes_connections(name));
    let reads = ForReads(is_usual.then(|| Lean::new(scheme)).flatten().map(Arc::new));
    let built = build(location, options, http, reads.clone());
    built.or_else(|_| build(location, options, without_certificates, reads)).map_err(|cause| {
        let is_secret = |name: &str| ["key", "secret", "token"].iter().any(|it| name.contains(it));
        let secrets = options.iter().filter(|(name, value)| is_secret(name) && !value.is_empty());
        let message =
            secrets.fold(cause.to_string(), |text, (_, value)| text.replace(value, "..."));
        error::invalid("settings", scrub(&message))
    })
}

/// Whether an option is one that only `reqwest`'s connections would follow.
fn changes_connections(name: &str) -> bool {
    let bare = ["aws_", "azure_", "google_"].iter().find_map(|prefix| name.strip_prefix(prefix));
    ClientConfigKey::from_str(bare.unwrap_or(name))
        .is_ok_and(|key| key != ClientConfigKey::AllowHttp)
}

/// Whether a value goes into a header as it is, where the client would panic on it.
fn breaks_a_header(name: &str, value: &str) -> bool {
    let is_sent = ["access_key_id", "token", "region"].iter().any(|end| name.ends_with(end));
    is_sent && !value.bytes().all(|byte| byte.is_ascii_graphic())
}

fn build(
    location: &Location,
    options: &BTreeMap<String, String>,
    http: ClientOptions,
    reads: ForReads,
) -> object_store::Result<Client> {
    fn client(store: impl ObjectStore + MultipartStore) -> Client {
        let store = Arc::new(store);
        Client::Cloud { store: store.clone(), multipart: store }
    }
    // The three builders have the same methods, and no trait in common.
    macro_rules! build {
        ($builder:ty) => {{
            let no_retries = RetryConfig { max_retries: 0, ..RetryConfig::default() };
            let mut builder = <$builder>::new().with_client_options(http).with_retry(no_retries);
            for (name, value) in options {
                builder = builder.with_config(name.parse()?, value);
            }
            builder.with_http_connector(reads).with_url(&location.origin).build().map(client)
        }};
    }
    match location.service {
        Service::Gcs => build!(GoogleCloudStorageBuilder),
        Service::Azure => build!(MicrosoftAzureBuilder),
        Service::S3 | Service::Web => build!(AmazonS3Builder),
    }
}

fn version_of(meta: &ObjectMeta) -> Version {
    // A store that has no date gives the start of 1970.
    let modified = Some(meta.last_modified).filter(|date| date.timestamp() != 0);
    Version { len: meta.size, tag: meta.e_tag.clone(), modified: modified.map(|it| it.to_string()) }
}

pub(super) async fn get(store: &dyn ObjectStore, get: &Get<'_>) -> Result<Answer, Failure> {
    let key = get.location.key()?;
    let options = GetOptions {
        range: Some(get.range.clone().into()),
        if_match: get.version.and_then(Version::strong_tag).cloned(),
        ..GetOptions::default()
    };
    let result = match store.get_opts(key, options).await.map_err(Failure::from) {
        Ok(result) => result,
        // An empty object has no range to give, and each store refuses in a way of its own.
        Err(failure) if get.version.is_none() && may_mean_empty(&failure) => {
            let meta = store.head(key).await.map_err(Failure::from)?;
            let (version, body) = (version_of(&meta), stream::empty().boxed());
            return if meta.size == 0 {
                Ok(Answer { version, range: 0..0, body })
            } else {
                Err(failure)
            };
        }
        Err(failure) => return Err(failure),
    };
    refuse_encoding(result.attributes.get(&Attribute::ContentEncoding).map(AsRef::as_ref))?;
    Ok(Answer {
        version: version_of(&result.meta),
        range: result.range.clone(),
        body: result.into_stream().map_err(Failure::from).boxed(),
    })
}

fn may_mean_empty(failure: &Failure) -> bool {
    use std::io::ErrorKind::{Other, Unsupported};
    let is_from_the_client =
        failure.action == RetryAction::None && matches!(failure.error.kind(), Other | Unsupported);
    failure.status().map_or(is_from_the_client, |status| status == 416)
}
