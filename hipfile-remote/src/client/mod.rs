//! One attempt at one request. Nothing here waits with a limit or tries again.

mod cloud;
mod lean;
mod web;

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use hipfile_core::base::error::{self, Error, Result};
use object_store::ObjectStore;
use object_store::multipart::MultipartStore;

pub(crate) use self::cloud::has_option;
pub(crate) use self::web::Shortcut;
use self::web::Web;
use crate::failure::Failure;
use crate::location::{Location, Service};
use crate::settings::Settings;

/// An idle connection is closed after this long, which is before S3 would close it.
const IDLE_TIME: Duration = Duration::from_secs(15);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

const USER_AGENT: &str = concat!("hipfile/", env!("CARGO_PKG_VERSION"));

pub(crate) enum Client {
    /// One of the clouds' stores, which we have made.
    Cloud {
        store: Arc<dyn ObjectStore>,
        multipart: Arc<dyn MultipartStore>,
    },
    /// A store of the user's.
    Custom(Arc<dyn ObjectStore>),
    Web(Box<Web>),
}

/// What tells one content of an object from another.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub(crate) len: u64,
    pub(crate) tag: Option<String>,
    /// It counts only where there is no tag.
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
    pub(crate) fn new(location: &Location, settings: &Settings) -> Result<Self> {
        match (&settings.store, location.service) {
            (Some(store), _) => Ok(Self::Custom(Arc::clone(store))),
            (None, Service::Web) => Web::new(location).map(|web| Self::Web(Box::new(web))),
            (None, _) => cloud::client(location, &settings.options),
        }
    }

    /// The store, for all that is not a read.
    pub(crate) fn store(&self) -> Result<&Arc<dyn ObjectStore>> {
        match self {
            Self::Cloud { store, .. } | Self::Custom(store) => Ok(store),
            Self::Web(_) => {
                let reason =
                    "a web address can only be read; for a bucket, use s3://, gs:// or az://";
                Err(error::remote(ErrorKind::Unsupported, None, reason))
            }
        }
    }

    /// Gives an answer only if it is of the version that was asked for.
    pub(crate) async fn get(&self, get: &Get<'_>) -> Result<Answer, Failure> {
        let answer = match self {
            Self::Cloud { store, .. } | Self::Custom(store) => cloud::get(&**store, get).await,
            Self::Web(web) => web.get(get).await,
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

/// Offsets in a compressed body mean nothing, and its bytes are not the object's.
fn refuse_encoding(encoding: Option<&str>) -> Result<(), Failure> {
    // Some look-alikes of S3 keep the name of an upload's framing as the object's encoding.
    let is_plain = |name: &str| ["", "identity", "aws-chunked"].contains(&name);
    match encoding.filter(|name| !is_plain(&name.trim().to_ascii_lowercase())) {
        Some(name) => Err(Failure::wrong_answer(format!(
            "the server sent a compressed body (Content-Encoding {name:?}), which has no ranges"
        ))),
        None => Ok(()),
    }
}
