//! What a URL on the command line stands for: one object, or all that are under a prefix.

use std::io::ErrorKind::{NotFound, PermissionDenied, Unsupported};
use std::path::Path;

use anyhow::bail;
use hipfile::internals::{Listing, list_with_folders};
use hipfile::{RegisteredFile, remote};
use percent_encoding::percent_decode_str;

/// A URL in parts. Two spellings of one place have equal parts.
#[derive(PartialEq, Eq)]
pub(crate) struct Url {
    scheme: String,
    /// Or the host.
    bucket: String,
    /// It has no slash at its end.
    key: String,
}

impl Url {
    /// Gives `None` for a local path.
    pub(crate) fn parse(path: &Path) -> Option<Self> {
        let text = without_secrets(path)?;
        let (scheme, rest) = text.split_once("://")?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let scheme = match &*scheme.to_ascii_lowercase() {
            "s3a" => "s3".into(),
            "azure" | "abfs" | "abfss" => "az".into(),
            other => other.into(),
        };
        Some(Self { scheme, bucket: bucket.into(), key: key.trim_end_matches('/').into() })
    }

    /// Whether this lies under `prefix`, at any depth.
    pub(crate) fn is_under(&self, prefix: &Self) -> bool {
        let is_same_bucket = self.scheme == prefix.scheme && self.bucket == prefix.bucket;
        let rest = self.key.strip_prefix(&prefix.key);
        is_same_bucket && (prefix.key.is_empty() || rest.is_some_and(|rest| rest.starts_with('/')))
    }

    /// The last part of the key, if a file can have that name.
    pub(crate) fn name(&self) -> Option<String> {
        let last = self.key.rsplit('/').next()?;
        let name = match &*self.scheme {
            "http" | "https" => percent_decode_str(last).decode_utf8().ok()?,
            _ => last.into(),
        };
        let is_usable = !matches!(&*name, "" | "." | "..") && !name.contains(['/', '\0']);
        is_usable.then(|| name.into())
    }
}

/// The scheme of anything that is spelt like a URL, whether or not we know it.
fn scheme_of(path: &Path) -> Option<String> {
    let text = path.to_string_lossy();
    let (scheme, _) = text.split_once("://")?;
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "+-.".contains(letter);
    let is_scheme = scheme.starts_with(char::is_alphabetic) && scheme.chars().all(is_allowed);
    is_scheme.then(|| scheme.to_owned())
}

/// Refuses a URL of a kind that we do not know. The message has only its scheme, since the rest may
/// hold a key.
pub(crate) fn check_scheme(path: &Path) -> anyhow::Result<()> {
    match scheme_of(path).filter(|_| !remote::is_url(path)) {
        Some(scheme) => bail!(
            "{scheme}:// is not a kind of URL that hipfile knows; use s3://, gs://, az:// or https://, \
             or put ./ before a local path"
        ),
        None => Ok(()),
    }
}

/// Refuses any URL.
pub(crate) fn check_local(path: &Path) -> anyhow::Result<()> {
    match scheme_of(path) {
        Some(scheme) => bail!("this command takes only local paths, and {scheme}:// begins a URL"),
        None => Ok(()),
    }
}

fn without_secrets(path: &Path) -> Option<String> {
    remote::is_url(path).then(|| remote::redact(path).to_string_lossy().into())
}

/// Whether `path` can only be a prefix: it is a bucket's URL, or one that ends in a slash.
pub(crate) fn is_prefix(path: &Path) -> bool {
    let is_bucket = Url::parse(path).is_some_and(|url| url.key.is_empty());
    is_bucket || without_secrets(path).is_some_and(|text| text.ends_with('/'))
}

pub(crate) enum Found {
    Object(RegisteredFile),
    /// It has at least one object or folder.
    Prefix(Listing),
}

/// Looks for the object at `url`, and failing that for objects under it.
pub(crate) fn find(url: &Path) -> hipfile::Result<Found> {
    let opened = RegisteredFile::open(url);
    let may_be_prefix = match &opened {
        // Some services show a folder as an empty object.
        Ok(object) => object.len()? == 0,
        // S3 hides an object's absence from keys that may list only a part of the bucket.
        Err(error) => matches!(error.kind(), NotFound | PermissionDenied),
    };
    if may_be_prefix {
        match list_with_folders(url) {
            Ok(listed) if !listed.is_empty() => return Ok(Found::Prefix(listed)),
            Ok(_) => {}
            // Where nothing can be listed, the URL stands for an object.
            Err(error) if matches!(error.kind(), NotFound | PermissionDenied | Unsupported) => {}
            Err(error) => return Err(error),
        }
    }
    opened.map(Found::Object)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text.as_ref()).unwrap()
    }

    #[test]
    fn a_prefix_holds_only_whole_parts_of_its_own_bucket() {
        assert!(url("s3://b/m/x").is_under(&url("s3a://b/m/")));
        assert!(url("s3://b/m").is_under(&url("s3://b")));
        for outside in ["s3://b/m", "s3://b/m2/x", "s3://c/m/x", "gs://b/m/x"] {
            assert!(!url(outside).is_under(&url("s3://b/m")), "{outside}");
        }
    }

    #[test]
    fn a_name_has_no_query_and_leads_nowhere_else() {
        assert_eq!(url("https://h/m/a%20b?sig=x/y").name().unwrap(), "a b");
        assert_eq!(url("s3://b/m/a%20b?c").name().unwrap(), "a%20b?c");
        for nameless in ["s3://b", "https://h/?a", "https://h/%2e%2e", "https://h/..%2Fx"] {
            assert_eq!(url(nameless).name(), None, "{nameless}");
        }
    }
}
