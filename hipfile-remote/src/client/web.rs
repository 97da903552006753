//! Plain HTTP and HTTPS.
//!
//! `object_store`'s own client spells each address anew, which can break its signature, and hides
//! where a redirect has led. So this uses the HTTP client under it.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use hipfile_core::base::error::{self, Result};
use parking_lot::Mutex;
use reqwest::header::{self, HeaderName};
use reqwest::{Response, StatusCode, Url};

use super::lean::{Lean, Scheme};
use super::{Answer, CONNECT_TIMEOUT, Get, IDLE_TIME, USER_AGENT, Version, refuse_encoding};
use crate::failure::{Failure, RetryAction, scrub};
use crate::location::Location;

/// Where an object's address has redirected to. A hub would otherwise be asked once for each range.
#[derive(Default)]
pub(crate) struct Shortcut(Mutex<Option<Url>>);

pub(crate) struct Web {
    usual: reqwest::Client,
    lean: Option<Lean>,
}

impl Web {
    pub(super) fn new(location: &Location) -> Result<Self> {
        let scheme =
            if location.origin.starts_with("https") { Scheme::Https } else { Scheme::Http };
        let builder = || {
            reqwest::Client::builder()
                .user_agent(USER_AGENT)
                // HTTP/2 would put all requests on one connection, and it is those that servers limit.
                .http1_only()
                .https_only(scheme == Scheme::Https)
                // The referrer would hand our signature to the next host.
                .referer(false)
                .connect_timeout(CONNECT_TIMEOUT)
                .pool_idle_timeout(IDLE_TIME)
                // Another crate of the program may have turned these on.
                .no_gzip()
                .no_brotli()
                .no_zstd()
                .no_deflate()
        };
        // A bare container has no certificates, and plain HTTP needs none.
        let built = builder().build().or_else(|_| builder().tls_certs_only([]).build());
        let usual = built.map_err(|cause| error::invalid("settings", scrub(&cause.to_string())))?;
        Ok(Self { usual, lean: Lean::new(scheme) })
    }

    pub(super) async fn get(&self, get: &Get<'_>) -> Result<Answer, Failure> {
        let shortcut = get.shortcut.0.lock().clone();
        if let Some(shortcut) = shortcut {
            let result = self.get_from(&shortcut, get).await;
            if result.is_err() {
                // It may have expired, or its host may be down.
                *get.shortcut.0.lock() = None;
            }
            if !matches!(result, Err(Failure { action: RetryAction::None, .. })) {
                return result;
            }
        }
        let address = get.location.address.as_ref().expect("the web's client gets web addresses");
        self.get_from(address, get).await
    }

    async fn get_from(&self, address: &Url, get: &Get<'_>) -> Result<Answer, Failure> {
        let mut response = self.send(address, get).await?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => answer(response),
            // Only an empty object lacks a first byte.
            StatusCode::RANGE_NOT_SATISFIABLE if get.version.is_none() => answer(response),
            status => {
                let page = response.chunk().await.ok().flatten().unwrap_or_default();
                Err(Failure::of_status(status.as_u16(), &String::from_utf8_lossy(&page)))
            }
        }
    }

    /// Follows redirects, and keeps where they have led.
    async fn send(&self, address: &Url, get: &Get<'_>) -> Result<Response, Failure> {
        let transport = |cause: reqwest::Error| Failure::of_transport(&cause);
        let mut request = self
            .usual
            .get(address.clone())
            .header(header::RANGE, format!("bytes={}-{}", get.range.start, get.range.end - 1))
            .header(header::ACCEPT_ENCODING, "identity");
        if let Some(tag) = get.version.and_then(Version::strong_tag) {
            request = request.header(header::IF_MATCH, tag);
        }
        // This moves a user and a password from the address to a header.
        let request = request.build().map_err(transport)?;
        if let Some((lean, uri)) = self.lean.as_ref().zip(request.url().as_str().parse().ok()) {
            let sent = lean.get(&uri, request.headers()).await;
            if let Some(response) = sent.map_err(|cause| Failure::of_transport(&cause))? {
                return Ok(response.map(reqwest::Body::wrap).into());
            }
        }
        let has_password = request.headers().contains_key(header::AUTHORIZATION);
        let response = self.usual.execute(request).await.map_err(transport)?;
        // A password would not go along.
        if response.url() != address && !has_password {
            *get.shortcut.0.lock() = Some(response.url().clone());
        }
        Ok(response)
    }
}

fn answer(response: Response) -> Result<Answer, Failure> {
    let text = |name: HeaderName| {
        let value = response.headers().get(name)?;
        Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
    };
    let version =
        |len| Version { len, tag: text(header::ETAG), modified: text(header::LAST_MODIFIED) };
    if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
        return Ok(Answer { version: version(0), range: 0..0, body: stream::empty().boxed() });
    }
    refuse_encoding(text(header::CONTENT_ENCODING).as_deref())?;
    let body_len = response.content_length();
    let Part { range, whole_len } = match (text(header::CONTENT_RANGE), response.status()) {
        (None, StatusCode::OK) => {
            let len = body_len.ok_or_else(Failure::ignores_range)?;
            Part { range: 0..len, whole_len: len }
        }
        (claim, _) => claim
            .and_then(|claim| Part::parse(&claim))
            .filter(|part| body_len.is_none_or(|len| len == part.range.end - part.range.start))
            .ok_or_else(|| {
                Failure::wrong_answer("the answer's Content-Range does not fit its body")
            })?,
    };
    let version = version(whole_len);
    let body = response.bytes_stream().map_err(|cause| Failure::of_transport(&cause)).boxed();
    Ok(Answer { version, range, body })
}

/// What a body is of its object.
#[derive(Debug, PartialEq)]
struct Part {
    range: Range<u64>,
    whole_len: u64,
}

impl Part {
    /// Reads `bytes 0-99/1000`.
    fn parse(text: &str) -> Option<Self> {
        let (range, whole_len) = text.trim().strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
        let whole_len = whole_len.parse().ok()?;
        (!range.is_empty() && range.end <= whole_len).then_some(Self { range, whole_len })
    }
}

#[test]
fn only_a_range_inside_a_known_length_is_believed() {
    assert_eq!(Part::parse("bytes 5-9/10"), Some(Part { range: 5..10, whole_len: 10 }));
    for text in ["bytes 5-10/10", "bytes 9-5/10", "bytes 0-9/*", "bytes */10", "items 0-1/2", ""] {
        assert_eq!(Part::parse(text), None, "{text}");
    }
}
