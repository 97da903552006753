//! Tells a URL from a path, and keeps its secrets out of messages.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::error::{self, Result};

const SCHEMES: [&str; 9] = ["abfs", "abfss", "az", "azure", "gs", "http", "https", "s3", "s3a"];

/// Whether `path` starts with the scheme of an object store or of the web, in either case.
pub fn is_url(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    SCHEMES.iter().any(|scheme| {
        bytes.split_at_checked(scheme.len()).is_some_and(|(start, rest)| {
            start.eq_ignore_ascii_case(scheme.as_bytes()) && rest.starts_with(b"://")
        })
    })
}

/// Refuses a URL where only a local path will do. It would otherwise name a folder called `s3:`.
pub fn refuse(path: &Path, remedy: &str) -> Result<()> {
    if is_url(path) {
        Err(error::invalid("path", format!("it is a URL; {remedy}")))
    } else {
        Ok(())
    }
}

/// The path for a message. A URL loses the parts that can hold a key or a signature.
pub fn redact(path: Arc<Path>) -> Arc<Path> {
    if is_url(&path) { Path::new(&redact_text(&path.to_string_lossy())).into() } else { path }
}

/// A URL without its query, fragment, user and password.
pub fn redact_text(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let is_port = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let has_password_start = !authority.starts_with('[')
        && authority.split_once(':').is_some_and(|(_, after)| !is_port(after));
    let secret_end = match authority.rfind('@') {
        // Azure's container stands where a user would.
        Some(at) if names_account(scheme, &authority[at..]) && !has_password_start => None,
        // A secret key may have slashes, which its owner has not escaped.
        None if has_password_start => rest.find('@'),
        found => found,
    };
    let rest = &rest[secret_end.map_or(0, |at| at + 1)..];
    // An object's key may have these signs too.
    let is_web = scheme.len() >= 4 && scheme.as_bytes()[..4].eq_ignore_ascii_case(b"http");
    let end = rest.find(['?', '#']).filter(|end| is_web || seems_signed(&rest[*end..]));
    format!("{scheme}://{}", &rest[..end.unwrap_or(rest.len())])
}

/// Whether what follows the `@` of a URL is an account of Azure's.
fn names_account(scheme: &str, host: &str) -> bool {
    scheme.starts_with("abfs") || (scheme == "az" && host.contains('.'))
}

fn seems_signed(query: &str) -> bool {
    let query = query.to_ascii_lowercase();
    query.contains('=')
        && ["credential", "key", "sig", "token"].iter().any(|word| query.contains(word))
}

/// A path that `Debug` shows redacted.
#[derive(Clone, PartialEq, Eq)]
pub struct Discreet(Arc<Path>);

impl Discreet {
    /// Keeps all of `path`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().into())
    }
}

impl std::ops::Deref for Discreet {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl fmt::Debug for Discreet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        redact(Arc::clone(&self.0)).fmt(f)
    }
}

#[test]
fn a_url_loses_its_secrets_and_a_path_loses_nothing() {
    for (given, shown) in [
        ("https://host:8/a/b?X-Amz-Signature=secret#secret", "https://host:8/a/b"),
        ("HTTP://me:secret@host/a@b?secret", "HTTP://host/a@b"),
        ("https://secret@[::1]:8", "https://[::1]:8"),
        ("http://[::1]:8/a@b", "http://[::1]:8/a@b"),
        ("s3://id:sec/ret@bucket/key", "s3://bucket/key"),
        ("s3://bucket/what? #1@2", "s3://bucket/what? #1@2"),
        ("s3://bucket/a?b=c", "s3://bucket/a?b=c"),
        ("az://container/key?sig=secret", "az://container/key"),
        ("abfss://container@account/key", "abfss://container@account/key"),
        ("az://box@me.blob.core.windows.net/key", "az://box@me.blob.core.windows.net/key"),
        ("az://secret@container/key", "az://container/key"),
        ("./s3://me:you@bucket/a?b=c", "./s3://me:you@bucket/a?b=c"),
    ] {
        assert_eq!(redact(Path::new(given).into()).to_str(), Some(shown));
    }
}
