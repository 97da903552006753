//! Why one attempt failed, and what would help.
//!
//! A server's error page repeats the request's key and signature, and a client's message repeats its
//! URL. So neither is quoted: a reason is our own words, the status and the service's code.

use std::error::Error as StdError;
use std::io::{self, ErrorKind};
use std::time::Duration;

use hipfile_core::base::error::{self, Error};
use hipfile_core::base::url;
use hyper::StatusCode;
use object_store::client::HttpError;

use crate::transport::Reply;
use crate::watchdog;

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
    /// How long the server asks us to wait.
    pub(crate) retry_after: Option<Duration>,
    /// For how long the attempt had moved bytes.
    pub(crate) moving_time: Duration,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, action: RetryAction::None, retry_after: None, moving_time: Duration::ZERO }
    }
}

impl Failure {
    fn new(kind: ErrorKind, reason: impl Into<String>, action: RetryAction) -> Self {
        Self { action, ..error::remote(kind, None, reason).into() }
    }

    pub(crate) fn busy() -> Self {
        Self::new(ErrorKind::Other, "the server is too busy", RetryAction::SlowDown)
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

    /// For an answer that refuses its request.
    pub(crate) fn of_reply(reply: &Reply) -> Self {
        Self::of_status(reply.status.as_u16(), reply)
    }

    fn of_status(status: u16, reply: &Reply) -> Self {
        let code = reply.code();
        let (kind, meaning, action) = meaning(status, code.as_deref().unwrap_or_default());
        let name = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        let name = code.as_deref().or(name).unwrap_or("unknown");
        let reason = format!("{meaning} (status {status}, {name})");
        let error = error::remote(kind, Some(status), reason);
        Self { action, retry_after: reply.retry_after(), ..error.into() }
    }

    /// For a connection that could not be opened.
    pub(crate) fn unreachable(error: &(dyn StdError + 'static)) -> Self {
        let is_certificate =
            |cause: &rustls::Error| matches!(cause, rustls::Error::InvalidCertificate(_));
        let detail = first_cause(error);
        if causes(error).filter_map(|cause| cause.downcast_ref()).any(is_certificate) {
            return Self::wrong_answer(format!(
                "the server's certificate is not trusted: {detail}"
            ));
        }
        let reason = format!("the server cannot be reached: {detail}");
        Self::new(ErrorKind::ConnectionRefused, reason, RetryAction::Reconnect)
    }

    /// For a request that got no answer, or only a part of one.
    pub(crate) fn cut(error: &(dyn StdError + 'static)) -> Self {
        let reason = format!("the connection was cut: {}", first_cause(error));
        Self::new(ErrorKind::ConnectionAborted, reason, RetryAction::Retry)
    }
}

/// It goes by the answer that the transport has noted, so it must run in the attempt that failed.
impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error as Theirs;
        match watchdog::outcome() {
            Some(Err(failure)) => return failure,
            Some(Ok(reply)) if !reply.status.is_success() => return Self::of_reply(&reply),
            Some(Ok(reply)) if let Some(status) = reply.status_in_batch() => {
                return Self::of_status(status, &reply);
            }
            // S3 answers a completion with 200 before it knows the result.
            Some(Ok(reply)) if reply.code().is_some() => return Self::of_reply(&reply),
            _ => {}
        }
        if causes(&error).any(|cause| cause.is::<HttpError>()) {
            return Self::cut(&error);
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
                Self::unsupported(&scrub(&error.to_string()))
            }
            Theirs::InvalidPath { source } => {
                let detail = source.to_string().replace(char::is_control, "?");
                Self::wrong_answer(format!("a key under it cannot be used: {detail}"))
            }
            _ => Self::new(ErrorKind::Other, scrub(&error.to_string()), RetryAction::None),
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

/// The message of the error that led to all the others.
fn first_cause(error: &(dyn StdError + 'static)) -> String {
    scrub(&causes(error).last().unwrap_or(error).to_string())
}

fn meaning(status: u16, code: &str) -> (ErrorKind, &'static str, RetryAction) {
    use ErrorKind::{AlreadyExists, NotFound, Other, PermissionDenied, Unsupported};
    let denied = |meaning| (PermissionDenied, meaning, RetryAction::None);
    match (status, code) {
        (_, "NoSuchBucket" | "ContainerNotFound") => {
            (NotFound, "there is no such bucket", RetryAction::None)
        }
        (_, "NoSuchUpload") => (Other, "the server no longer knows the upload", RetryAction::None),
        (_, "InvalidAccessKeyId") => denied("the server does not know the access key"),
        (_, "SignatureDoesNotMatch" | "AuthenticationFailed") => {
            denied("the secret key or the URL's signature is wrong")
        }
        (_, "ExpiredToken" | "InvalidToken") => denied("the session token is wrong or has expired"),
        (_, "RequestTimeTooSkewed") => denied("this machine's clock is wrong"),
        (301, _) | (_, "AuthorizationHeaderMalformed") => {
            (Other, "the bucket is elsewhere; check its region", RetryAction::None)
        }
        (401 | 403, _) | (_, "AccessDenied") => {
            denied("access is denied; check the keys, or whether the URL has expired")
        }
        (404 | 410, _) => (NotFound, "there is no such object", RetryAction::None),
        (409, "BlobAlreadyExists" | "") => (AlreadyExists, "it exists already", RetryAction::None),
        // AWS's token service throttles with a 400.
        (429 | 503, _) | (_, "SlowDown" | "Throttling" | "ThrottlingException") => {
            (Other, "the server is too busy", RetryAction::SlowDown)
        }
        (501, _) => (Unsupported, "the server cannot do this", RetryAction::None),
        (408 | 500..=599, _)
        | (_, "InternalError" | "RequestTimeout" | "ConditionalRequestConflict")
        | (_, "IDPCommunicationError") => (Other, "the server failed", RetryAction::Retry),
        _ => (Other, "the server refused the request", RetryAction::None),
    }
}

/// Somebody else's message, up to any page that it quotes, and with its URLs redacted.
pub(crate) fn scrub(message: &str) -> String {
    let own = message.split(['<', '{']).next().unwrap_or_default();
    let words: Vec<_> = own.split_whitespace().map(url::redact_text).collect();
    words.join(" ")
}

#[test]
fn a_clients_message_is_neither_searched_for_a_status_nor_quoted_with_its_secrets() {
    let message = "odd https://host/key?sig=secret status code: 503 <Id>secret</Id>";
    let failure =
        Failure::from(object_store::Error::Generic { store: "S3", source: message.into() });
    assert_eq!((failure.status(), failure.action), (None, RetryAction::None));
    assert_eq!(
        failure.error.to_string(),
        "Generic S3 error: odd https://host/key status code: 503"
    );
}
