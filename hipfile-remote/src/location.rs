//! What a URL names.
//!
//! After `s3://bucket/` and its like, the key is taken letter for letter, as the clouds' own tools
//! take it. A web address is sent as it is, since its signature may depend on how it is spelt.

use std::path::{Path, PathBuf};

use ::url::Url;
use hipfile_core::base::error::{self, Error, Result};
use hipfile_core::base::url;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// What is escaped when a name is added to a web address.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

pub(crate) type Key = object_store::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    S3,
    Gcs,
    Azure,
    Web,
}

/// An object, or a prefix. It has no `Debug`, since it may hold a signature.
#[derive(Clone)]
pub(crate) struct Location {
    pub(crate) service: Service,
    /// The scheme and the bucket or host, as in `s3://weights`.
    pub(crate) origin: String,
    /// It is empty for a whole bucket. A web address with a path that no key can have has none.
    key: Option<Key>,
    /// All of a web address.
    pub(crate) address: Option<Url>,
    /// Whether it ends in a slash.
    is_prefix: bool,
}

fn refusal(reason: impl Into<String>) -> Error {
    error::invalid("URL", reason)
}

impl Location {
    pub(crate) fn parse(path: &Path) -> Result<Self> {
        let text = path.to_str().ok_or_else(|| refusal("it is not UTF-8"))?;
        let parts = text.split_once("://").filter(|_| url::is_url(path));
        let unknown = || refusal("it does not start with s3://, gs://, az:// or https://");
        let (scheme, rest) = parts.ok_or_else(unknown)?;
        let scheme = scheme.to_ascii_lowercase();
        let service = match &*scheme {
            "http" | "https" => return Self::on_the_web(text),
            "s3" | "s3a" => Service::S3,
            "gs" => Service::Gcs,
            _ => Service::Azure,
        };
        if url::redact_text(text) != text {
            return Err(refusal(
                "it seems to hold a key, which belongs in a variable or an option",
            ));
        }
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._@$".contains(letter);
        if !bucket.chars().all(is_allowed) || !bucket.contains(char::is_alphanumeric) {
            return Err(refusal(format!("{bucket:?} is not a bucket's name")));
        }
        if !key.is_empty() && !is_plain(key.strip_suffix('/').unwrap_or(key)) {
            return Err(refusal("its key has an empty part, a . or .., or a control character"));
        }
        Ok(Self {
            service,
            origin: format!("{scheme}://{bucket}"),
            key: Key::parse(key).ok(),
            address: None,
            is_prefix: key.is_empty() || key.ends_with('/'),
        })
    }

    fn on_the_web(text: &str) -> Result<Self> {
        let address = Url::parse(text).map_err(|cause| refusal(cause.to_string()))?;
        Ok(Self {
            service: Service::Web,
            origin: address.origin().ascii_serialization(),
            key: Key::from_url_path(address.path()).ok(),
            is_prefix: address.path().ends_with('/'),
            address: Some(address),
        })
    }

    /// Like [`parse`](Self::parse), for a URL that must name one object.
    pub(crate) fn of_object(path: &Path) -> Result<Self> {
        let location = Self::parse(path)?;
        // A web server may have a file at any address.
        if location.is_prefix && location.service != Service::Web {
            return Err(refusal("it names a bucket or a prefix, and not an object"));
        }
        Ok(location)
    }

    pub(crate) fn key(&self) -> Result<&Key> {
        self.key.as_ref().ok_or_else(|| refusal("its path is not an object's key"))
    }
}

/// Whether `name` leads down from a prefix, and nowhere else.
fn is_plain(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..")) && !name.contains(char::is_control)
}

/// A URL up to the end of its path, and the query that follows.
struct Parts<'a> {
    path: &'a str,
    query: &'a str,
    is_web: bool,
}

impl<'a> Parts<'a> {
    fn of(url: &'a Path) -> Result<Self> {
        let is_web = Location::parse(url)?.service == Service::Web;
        let text = url.to_str().unwrap_or_default();
        let end = text.find(['?', '#']).filter(|_| is_web);
        let (path, query) = text.split_at(end.unwrap_or(text.len()));
        Ok(Self { path, query, is_web })
    }

    /// The query stays, since one token may open a whole container.
    fn with_name(&self, name: &str) -> Result<PathBuf> {
        let name = name.trim_start_matches("./");
        if !is_plain(name) {
            return Err(error::invalid(
                "name",
                format!("{name:?} does not stay inside its prefix"),
            ));
        }
        let name = match self.is_web {
            true => utf8_percent_encode(name, ESCAPED).to_string(),
            false => name.to_owned(),
        };
        Ok(format!("{}/{name}{}", self.path.trim_end_matches('/'), self.query).into())
    }
}

/// The URL of `name` under `prefix`.
pub fn join(prefix: &Path, name: &str) -> Result<PathBuf> {
    Parts::of(prefix)?.with_name(name)
}

/// The URL of `name` under the prefix that holds `object`.
pub fn sibling(object: &Path, name: &str) -> Result<PathBuf> {
    let parts = Parts::of(object)?;
    let prefix = parts.path.rsplit_once('/').map(|(prefix, _)| prefix);
    // A host with no path has only the slashes of its scheme.
    let path = prefix.filter(|prefix| prefix.contains("://")).unwrap_or(parts.path);
    Parts { path, ..parts }.with_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_taken_letter_for_letter() {
        let location = Location::of_object("S3://Bucket/a b/%20?#+é".as_ref()).unwrap();
        assert_eq!(location.origin, "s3://Bucket");
        assert_eq!(location.key().unwrap().as_ref(), "a b/%20?#+é");
        for bad in ["s3://", "s3://b", "s3://b/k/", "s3://b//k", "s3://b/a/../k", "s3://../k"] {
            assert!(Location::of_object(bad.as_ref()).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_name_stays_inside_its_prefix() {
        let beside = |url: &str, name| sibling(url.as_ref(), name).map(PathBuf::into_os_string);
        assert_eq!(beside("s3://b/m/index", "./sub/a b").unwrap(), "s3://b/m/sub/a b");
        assert_eq!(beside("http://h", "a").unwrap(), "http://h/a");
        assert_eq!(
            beside("https://h/m/index?sig=a/b", "%2e%2e\\x?y").unwrap(),
            "https://h/m/%252e%252e%5Cx%3Fy?sig=a/b"
        );
        for name in ["", "..", "../x", "a/../../x", "/x", ".//x", "s3://other/x", "a\nb"] {
            assert!(beside("s3://b/m/index", name).is_err(), "{name}");
            assert!(beside("http://h/m/index", name).is_err(), "{name}");
        }
    }
}
