//! One attempt at one request. Nothing here waits with a limit or tries again.

mod cloud;
mod keys;
mod ranges;
mod web;

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use hipfile_core::base::error::{self, Error, Result};
use object_store::ObjectStore;

pub(crate) use self::cloud::{Cloud, CloudStore, has_option};
pub(crate) use self::ranges::another_range;
pub(crate) use self::web::Shortcut;
use self::web::Web;
use crate::failure::Failure;
use crate::health::Health;
use crate::location::{Location, Service};
use crate::settings::Settings;

pub(crate) enum Client {
    /// One of the clouds' stores, which we have made.
    Cloud(Box<Cloud>),
    /// A store of the user's.
    Custom(Arc<dyn ObjectStore>),
    Web(Web),
}

/// What tells one content of an object from another.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub(crate) len: u64,
    pub(crate) tag: Option<String>,
    /// A date as HTTP writes one. It counts only where there is no tag.
    pub(crate) modified: Option<String>,
}

impl Version {
    pub(crate) fn can_be_told(&self) -> bool {
        self.tag.is_some() || self.modified.is_some()
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let has_same_date = self.tag.is_some() || self.modified == other.modified;
        self.len == other.len && self.tag == other.tag && has_same_date
    }

    /// The tag to ask for. A server refuses every request that asks for a weak one.
    fn strong_tag(&self) -> Option<&String> {
        self.tag.as_ref().filter(|tag| !tag.starts_with("W/"))
    }
}

/// A request for bytes.
pub(crate) struct Get<'a> {
    pub(crate) location: &'a Location,
    /// It is not empty. It may pass the end of an object whose version is not known.
    pub(crate) range: Range<u64>,
    /// The version that must answer, once one is known.
    pub(crate) version: Option<&'a Version>,
    pub(crate) shortcut: &'a Shortcut,
}

/// The head of an answer, and its body to come.
pub(crate) struct Answer {
    pub(crate) version: Version,
    /// The bytes that the body claims to hold, which need not be those that were asked for.
    pub(crate) range: Range<u64>,
    pub(crate) body: BoxStream<'static, Result<Bytes, Failure>>,
}

impl Client {
    pub(crate) fn new(
        location: &Location,
        settings: &Settings,
        health: &Arc<Health>,
    ) -> Result<Self> {
        match (&settings.store, location.service) {
            (Some(store), _) => Ok(Self::Custom(Arc::clone(store))),
            (None, Service::Web) => Web::new(location, health).map(Self::Web),
            (None, _) => Cloud::new(location, settings).map(Box::new).map(Self::Cloud),
        }
    }

    /// Refuses a web host, which can only be read.
    pub(crate) fn check_is_store(&self) -> Result<()> {
        if matches!(self, Self::Web(_)) { Err(only_read()) } else { Ok(()) }
    }

    /// Makes one call of the store.
    pub(crate) async fn call<T, E, F>(
        &self,
        call: impl FnOnce(Arc<dyn ObjectStore>) -> F,
    ) -> Result<T, Failure>
    where
        E: Into<Failure>,
        F: Future<Output = Result<T, E>>,
    {
        match self {
            Self::Cloud(cloud) => cloud.call(|store| call(store)).await,
            Self::Custom(store) => call(Arc::clone(store)).await.map_err(Into::into),
            Self::Web(_) => Err(only_read().into()),
        }
    }

    /// Gives an answer only if it is of the version that was asked for.
    pub(crate) async fn get(&self, get: &Get<'_>) -> Result<Answer, Failure> {
        let answer = match self {
            Self::Web(web) => web.get(get).await,
            _ => self.call(|store| ranges::from_store(store, get)).await,
        };
        let Some(version) = get.version else { return answer };
        // Some servers ignore the condition, so each answer is compared too.
        let is_replaced = match &answer {
            Ok(answer) => !version.is_same_as(&answer.version),
            Err(failure) => matches!(failure.status(), Some(412 | 416)),
        };
        if is_replaced { Err(Error::Replaced.into()) } else { answer }
    }
}

fn only_read() -> Error {
    let reason = "a web address can only be read; for a bucket, use s3://, gs:// or az://";
    error::remote(ErrorKind::Unsupported, None, reason)
}
