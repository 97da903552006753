//! An answer as a value, and what its headers and its error page say.

use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use http_body_util::BodyExt;
use hyper::{HeaderMap, Response, StatusCode};
use object_store::client::HttpResponse;

use super::Incoming;
use crate::failure::Failure;

/// A page of a listing has a few megabytes at most.
const LONGEST_BODY: usize = 64 << 20;

/// An error page names its cause at its start.
const LONGEST_ERROR_PAGE: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    headers: HeaderMap,
    /// It is empty if it has an object's bytes, which are streamed.
    pub(crate) body: Bytes,
}

impl Reply {
    pub(crate) fn head_of(response: &Response<Incoming>) -> Self {
        Self { status: response.status(), headers: response.headers().clone(), body: Bytes::new() }
    }

    /// Reads an answer to its end. Of an error page, any part will do.
    pub(crate) async fn read(response: Response<Incoming>) -> Result<Self, Failure> {
        let (head, mut incoming) = response.into_parts();
        let is_success = head.status.is_success();
        let mut body = Vec::new();
        while let Some(frame) = incoming.frame().await {
            match frame {
                Ok(frame) => body.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Err(cause) if is_success => return Err(Failure::cut(&cause)),
                Err(_) => break,
            }
            if !is_success && body.len() > LONGEST_ERROR_PAGE {
                break;
            }
            if body.len() > LONGEST_BODY {
                return Err(Failure::wrong_answer("the server's answer is far too long"));
            }
        }
        Ok(Self { status: head.status, headers: head.headers, body: body.into() })
    }

    pub(super) fn to_response(&self) -> HttpResponse {
        let mut response = Response::new(self.body.clone().into());
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers.clone();
        response
    }

    pub(crate) fn header(&self, name: &str) -> Option<String> {
        self.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    }

    /// The text between two marks in the body.
    fn between(&self, start: &str, end: &str) -> Option<String> {
        let body = String::from_utf8_lossy(&self.body);
        Some(body.split_once(start)?.1.split_once(end)?.0.to_owned())
    }

    /// The word by which S3, GCS or Azure names the cause of an error.
    pub(crate) fn code(&self) -> Option<String> {
        let code = self.between("<Code>", "</Code>").or(self.header("x-ms-error-code"));
        code.filter(|code| is_word(code))
    }

    /// The status of the one request in an Azure batch.
    pub(crate) fn status_in_batch(&self) -> Option<u16> {
        self.between("\nHTTP/1.1 ", " ")?.parse().ok()
    }

    /// The region in which S3 says that the bucket is, if it has refused the request for that.
    pub(crate) fn region(&self) -> Option<String> {
        let is_refusal = self.status.is_redirection() || self.status == StatusCode::BAD_REQUEST;
        let region = self.header("x-amz-bucket-region").or(self.between("<Region>", "</Region>"));
        region.filter(|region| is_refusal && is_word(region))
    }

    /// How long the server asks us to wait. The Hugging Face Hub says so in `RateLimit` alone.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
        let Some(text) = self.header("retry-after") else {
            let limit = self.header("ratelimit").filter(|_| self.status == 429)?;
            return limit.split([';', ',']).find_map(|it| seconds(it.trim().strip_prefix("t=")?));
        };
        let date = |text: &str| Some(DateTime::parse_from_rfc2822(text).ok()?.to_utc());
        // The server's clock need not agree with ours.
        let now = self.header("date").and_then(|text| date(&text)).unwrap_or_else(Utc::now);
        seconds(&text).or_else(|| (date(&text)? - now).to_std().ok())
    }
}

/// Whether a server's text is safe to show, and to put into a host's name.
fn is_word(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[test]
fn a_wait_is_read_from_seconds_a_date_or_a_rate_limit() {
    let wait = |headers: &[(&'static str, &str)]| {
        let parse = |(name, value): &(&'static str, &str)| {
            (hyper::header::HeaderName::from_static(name), value.parse().unwrap())
        };
        let headers = headers.iter().map(parse).collect();
        let reply = Reply { status: StatusCode::TOO_MANY_REQUESTS, headers, body: Bytes::new() };
        reply.retry_after().map(|wait| wait.as_secs())
    };
    assert_eq!(wait(&[("retry-after", "7")]), Some(7));
    assert_eq!(wait(&[("ratelimit", "\"resolvers\";r=0;t=213")]), Some(213));
    let date = ("date", "Tue, 01 Dec 2026 10:00:00 GMT");
    assert_eq!(wait(&[("retry-after", "Tue, 01 Dec 2026 10:01:05 GMT"), date]), Some(65));
    assert_eq!(wait(&[("retry-after", "Tue, 01 Dec 2026 09:00:00 GMT"), date]), None);
    assert_eq!(wait(&[("retry-after", "soon")]), None);
}
