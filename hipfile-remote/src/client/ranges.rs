//! Reads what an answer says of its bytes: their version, and their place in the object.

use std::io::ErrorKind::{Other, Unsupported};
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Body;
use hyper::{Response, StatusCode};
use object_store::{Attribute, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::{Answer, Get, Version};
use crate::failure::{Failure, RetryAction};
use crate::transport::{Incoming, Reply};
use crate::watchdog;

pub(crate) fn another_range(asked: &Range<u64>, sent: &Range<u64>) -> Failure {
    Failure::wrong_answer(format!(
        "the server sent another range: we asked for {asked:?}, got {sent:?}"
    ))
}

/// Asks a store for a range.
pub(super) async fn from_store(
    store: Arc<dyn ObjectStore>,
    get: &Get<'_>,
) -> Result<Answer, Failure> {
    let key = get.location.key()?;
    let options = GetOptions {
        range: Some(get.range.clone().into()),
        if_match: get.version.and_then(Version::strong_tag).cloned(),
        ..GetOptions::default()
    };
    let result = match store.get_opts(key, options).await.map_err(|cause| refusal(cause, get)) {
        Ok(result) => result,
        // An empty object has no range to give, and each store refuses in a way of its own.
        Err(failure) if get.version.is_none() && may_mean_empty(&failure) => {
            let meta = store.head(key).await?;
            return if meta.size == 0 { Ok(empty(version_of(&meta))) } else { Err(failure) };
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

/// A store itself refuses an answer that has other bytes than it has asked for.
fn refusal(cause: object_store::Error, get: &Get<'_>) -> Failure {
    let is_absent = matches!(cause, object_store::Error::NotFound { .. });
    let Some(Ok(reply)) = watchdog::outcome().filter(|_| !is_absent) else { return cause.into() };
    let part = reply.header("content-range").and_then(|claim| Part::parse(&claim));
    match (reply.status, part) {
        (StatusCode::OK, _) => Failure::ignores_range(),
        (StatusCode::PARTIAL_CONTENT, Some(Part { range, whole_len }))
            if range != (get.range.start..get.range.end.min(whole_len)) =>
        {
            another_range(&get.range, &range)
        }
        _ => cause.into(),
    }
}

fn may_mean_empty(failure: &Failure) -> bool {
    let is_from_the_client =
        failure.action == RetryAction::None && matches!(failure.error.kind(), Other | Unsupported);
    failure.status().map_or(is_from_the_client, |status| status == 416)
}

fn version_of(meta: &ObjectMeta) -> Version {
    // A store that has no date gives the start of 1970.
    let modified = Some(meta.last_modified).filter(|date| date.timestamp() != 0);
    Version {
        len: meta.size,
        tag: meta.e_tag.clone(),
        modified: modified.map(|it| it.to_rfc2822()),
    }
}

fn empty(version: Version) -> Answer {
    Answer { version, range: 0..0, body: stream::empty().boxed() }
}

/// Takes a web server's answer to a request for a range.
pub(super) async fn from_web(
    response: Response<Incoming>,
    get: &Get<'_>,
) -> Result<Answer, Failure> {
    let head = Reply::head_of(&response);
    let version =
        |len| Version { len, tag: head.header("etag"), modified: head.header("last-modified") };
    match head.status {
        StatusCode::OK | StatusCode::PARTIAL_CONTENT => {}
        // Only an empty object lacks a first byte.
        StatusCode::RANGE_NOT_SATISFIABLE if get.version.is_none() => return Ok(empty(version(0))),
        _ => return Err(Failure::of_reply(&Reply::read(response).await?)),
    }
    refuse_encoding(head.header("content-encoding").as_deref())?;
    let body_len = response.body().size_hint().exact();
    let Part { range, whole_len } = match (head.header("content-range"), head.status) {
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
    let body = response.into_body().into_data_stream().map_err(|cause| Failure::cut(&cause));
    Ok(Answer { version: version(whole_len), range, body: body.boxed() })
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
