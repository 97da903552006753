//! Why one attempt failed, and what would help.
//!
//! A server's error page repeats the request's key and signature, and a client's message repeats its
//! URL. So neither is quoted: a reason is our own words, the status and the service's code.

use std::error::Error as StdError;
use std::io::{self, ErrorKind};
use std::time::Duration;

use hipfile_core::base::error::{self, Error};
use hipfile_core::base::url;
use object_store::client::{HttpError, HttpErrorKind};
use reqwest::StatusCode;

/// What `object_store` writes before a status. It has no other way to tell one.
const BEFORE_STATUS: &str = "status code: ";

/// The paths at which the clouds' machines hand out keys.
const METADATA_PATHS: [&str; 4] =
    ["/latest/api/token", "/latest/meta-data", "/computeMetadata/", "/metadata/identity"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryAction {
    /// A retry would not help.
    None,
    /// Another attempt, after a backoff.
    Retry,
    /// The same, with fewer requests at once.
    SlowDown,
    /// The same, unless the server has never answered. Its address is then most likely wrong.
    Reconnect,
    /// Another attempt at once, with a longer timeout.
    Restart,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) action: RetryAction,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, action: RetryAction::None }
    }
}

impl Failure {
    fn new(kind: ErrorKind, reason: impl Into<String>, action: RetryAction) -> Self {
        Self { error: error::remote(kind, None, reason), action }
    }

    pub(crate) fn unsupported(reason: &str) -> Self {
        Self::new(ErrorKind::Unsupported, reason, RetryAction::None)
    }

    pub(crate) fn wrong_answer(reason: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidData, reason, RetryAction::None)
    }

    pub(crate) fn ignores_range() -> Self {
        Self::unsupported(
            "the server ignores the Range header, so the file cannot be read in parts",
        )
    }

    pub(crate) fn stalled(timeout: Duration) -> Self {
        let reason = format!("the request stalled for {timeout:.1?}");
        Self::new(ErrorKind::TimedOut, reason, RetryAction::Restart)
    }

    pub(crate) fn cut_short() -> Self {
        Self::new(ErrorKind::ConnectionAborted, "the answer ended too soon", RetryAction::Retry)
    }

    pub(crate) fn status(&self) -> Option<u16> {
        if let Error::Remote { status, .. } = self.error { status } else { None }
    }

    /// For an answer with this status and this page.
    pub(crate) fn of_status(status: u16, page: &str) -> Self {
        let code = service_code(page);
        let (kind, meaning, action) = meaning(status, code.unwrap_or_default());
        let name = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        let name = code.or(name).unwrap_or("unknown");
        let reason = format!("{meaning} (status {status}, {name})");
        Self { error: error::remote(kind, Some(status), reason), action }
    }

    /// For a request that got no answer, or only a part of one.
    pub(crate) fn of_transport(error: &(dyn StdError + 'static)) -> Self {
        let detail = scrub(&causes(error).last().unwrap_or(error).to_string());
        if detail.contains("certificate") {
            let reason = format!("the server's certificate is not trusted: {detail}");
            return Self::wrong_answer(reason);
        }
        let is_any = |holds: fn(&reqwest::Error) -> bool| {
            causes(error).filter_map(|cause| cause.downcast_ref()).any(holds)
        };
        if is_any(reqwest::Error::is_redirect) || is_any(reqwest::Error::is_builder) {
            return Self::wrong_answer(format!("the address or its redirect is refused: {detail}"));
        }
        let mut ours = causes(error).filter_map(|cause| cause.downcast_ref::<HttpError>());
        if is_any(reqwest::Error::is_connect) || ours.any(|it| it.kind() == HttpErrorKind::Connect)
        {
            let reason = format!("the server cannot be reached: {detail}");
            return Self::new(ErrorKind::ConnectionRefused, reason, RetryAction::Reconnect);
        }
        let reason = format!("the connection was cut: {detail}");
        Self::new(ErrorKind::ConnectionAborted, reason, RetryAction::Retry)
    }
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error as Theirs;
        let text = error.to_string();
        let request = text.split(BEFORE_STATUS).next().unwrap_or_default();
        if METADATA_PATHS.iter().any(|path| request.contains(path)) {
            let reason = "no keys are set, and this machine's metadata service gave none; set the \
                          cloud's variables, or AWS_SKIP_SIGNATURE=true for a public bucket";
            return Self::new(ErrorKind::PermissionDenied, reason, RetryAction::Reconnect);
        }
        if let Some((_, answer)) = text.split_once(BEFORE_STATUS)
            && let Some(status) = answer.get(..3).and_then(|digits| digits.parse().ok())
        {
            return Self::of_status(status, answer);
        }
        if causes(&error).any(|cause| cause.is::<HttpError>()) {
            return Self::of_transport(&error);
        }
        match error {
            // The rest are not from a server's status, or are from a user's store.
            Theirs::NotFound { .. } => {
                Self::new(ErrorKind::NotFound, "there is no such object", RetryAction::None)
            }
            Theirs::Precondition { .. } | Theirs::AlreadyExists { .. } => Error::Replaced.into(),
            Theirs::PermissionDenied { .. } | Theirs::Unauthenticated { .. } => {
                Self::new(ErrorKind::PermissionDenied, "access is denied", RetryAction::None)
            }
            Theirs::NotSupported { .. } | Theirs::NotImplemented { .. } => {
                Self::unsupported(&scrub(&text))
            }
            Theirs::InvalidPath { source } => {
                let detail = source.to_string().replace(char::is_control, "?");
                Self::wrong_answer(format!("a key under it cannot be used: {detail}"))
            }
            _ if text.contains("redirect without LOCATION") => Self::of_status(301, ""),
            _ if text.contains("returned error response") => Self::of_status(500, &text),
            _ if text.contains("non-partial response") => Self::ignores_range(),
            _ if text.contains(", got ") && text.contains("Requested ") => {
                let ranges = text.split("Requested ").last().unwrap_or_default();
                Self::wrong_answer(format!("the server sent another range: we asked for {ranges}"))
            }
            _ => Self::new(ErrorKind::Other, scrub(&text), RetryAction::None),
        }
    }
}

/// The same error, with its reason put in other words if it is a server's or the network's.
pub(crate) fn reword(error: Error, words: impl FnOnce(&str) -> String) -> Error {
    let Error::Remote { status, reason, .. } = &error else { return error };
    error::remote(error.kind(), *status, words(reason))
}

/// An error, and those that led to it.
fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| {
        // An I/O error gives its payload's source as its own.
        let payload = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        payload.map(|payload| payload as _).or(error.source())
    })
}

/// The word by which an error page of S3, GCS or Azure names its cause.
fn service_code(page: &str) -> Option<&str> {
    let (code, _) = page.split_once("<Code>")?.1.split_once("</Code>")?;
    let is_word = code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_word.then_some(code)
}

fn meaning(status: u16, code: &str) -> (ErrorKind, &'static str, RetryAction) {
    use ErrorKind::{NotFound, Other, PermissionDenied, Unsupported};
    let denied = |meaning| (PermissionDenied, meaning, RetryAction::None);
    match (status, code) {
        (_, "NoSuchBucket" | "ContainerNotFound") => {
            (NotFound, "there is no such bucket", RetryAction::None)
        }
        (_, "NoSuchUpload") => (Other, "the server no longer knows the upload", RetryAction::None),
        (_, "InvalidAccessKeyId") => denied("the server does not know the access key"),
        (_, "SignatureDoesNotMatch") => denied("the secret key or the URL's signature is wrong"),
        (_, "ExpiredToken" | "InvalidToken") => denied("the session token is wrong or has expired"),
        (_, "RequestTimeTooSkewed") => denied("this machine's clock is wrong"),
        (301, _) | (_, "AuthorizationHeaderMalformed") => {
            (Other, "the bucket is elsewhere; check its region", RetryAction::None)
        }
        (401 | 403, _) => {
            denied("access is denied; check the keys, or whether the URL has expired")
        }
        (404 | 410, _) => (NotFound, "there is no such object", RetryAction::None),
        (429 | 503, _) => (Other, "the server is too busy", RetryAction::SlowDown),
        (501, _) => (Unsupported, "the server cannot do this", RetryAction::None),
        (408 | 500..=599, _) | (_, "RequestTimeout" | "ConditionalRequestConflict") => {
            (Other, "the server failed", RetryAction::Retry)
        }
        _ => (Other, "the server refused the request", RetryAction::None),
    }
}

/// Somebody else's message, up to any page that it quotes, and with its URLs redacted.
pub(crate) fn scrub(message: &str) -> String {
    let own = message.split(['<', '{']).next().unwrap_or_default();
    let words: Vec<_> = own.split_whitespace().map(url::redact_text).collect();
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason_for(message: &str) -> String {
        let error = object_store::Error::Generic { store: "S3", source: message.into() };
        Failure::from(error).error.to_string()
    }

    #[test]
    fn no_message_of_the_client_is_quoted_with_its_secrets() {
        let denied = "Error performing GET https://host/key?sig=secret - Server returned non-2xx \
                      status code: 403 Forbidden: <Code>Odd secret</Code><Id>secret</Id>";
        assert!(reason_for(denied).ends_with("has expired (status 403, Forbidden)"));
        assert_eq!(
            reason_for("odd https://host/key?sig=secret <Id>secret</Id>"),
            "Generic S3 error: odd https://host/key"
        );
    }

    #[test]
    fn missing_keys_are_named_as_the_cause() {
        let reason = reason_for("Error performing PUT http://metadata/latest/api/token in 1s");
        assert!(reason.starts_with("no keys are set"), "{reason}");
    }
}
