//! Answers GET and HEAD for an object: conditions, ranges and the faults that bend them.

use std::ops::Range;
use std::sync::Arc;

use chrono::DateTime;

use crate::objects::Object;
use crate::response::{Body, Response};
use crate::{Fault, Request};

pub(crate) fn answer(object: Arc<Object>, request: &Request, fault: Option<&Fault>) -> Response {
    if fault != Some(&Fault::IgnoreIfMatch) && !meets_conditions(&object, request) {
        return Response::error(412, "PreconditionFailed", request);
    }
    let len = object.content.len();
    let asked = match fault {
        Some(Fault::IgnoreRange) => None,
        Some(Fault::AnswerRange(range)) => Some(range.clone()),
        _ => asked_range(request, len),
    };
    let range = asked.as_ref().map_or(0..len, |asked| asked.start..asked.end.min(len));
    if asked.is_some() && range.is_empty() {
        let response = Response::error(416, "InvalidRange", request);
        return response.header("Content-Range", format!("bytes */{len}"));
    }

    let status = if asked.is_some() { 206 } else { 200 };
    let mut response = if fault == Some(&Fault::Gzip) {
        let body = Body::Inverted { object: object.clone(), range: range.clone() };
        Response::new(status, body).header("Content-Encoding", "gzip")
    } else {
        Response::new(status, Body::Object { object: object.clone(), range: range.clone() })
    };
    if asked.is_some() {
        let last = range.end - 1;
        response = response.header("Content-Range", format!("bytes {}-{last}/{len}", range.start));
    }
    if !matches!(fault, Some(Fault::NoETag | Fault::NoValidators)) {
        response = response.header("ETag", &object.etag);
    }
    if fault != Some(&Fault::NoValidators) {
        let date = object.modified.format("%a, %d %b %Y %H:%M:%S GMT");
        response = response.header("Last-Modified", date);
    }
    response.header("Accept-Ranges", "bytes").header("Content-Type", "application/octet-stream")
}

fn meets_conditions(object: &Object, request: &Request) -> bool {
    if let Some(etags) = request.header("if-match") {
        return etags.split(',').map(str::trim).any(|etag| etag == "*" || etag == object.etag);
    }
    let since = request.header("if-unmodified-since");
    let since = since.and_then(|date| DateTime::parse_from_rfc2822(date).ok());
    since.is_none_or(|since| object.modified <= since)
}

fn asked_range(request: &Request, len: u64) -> Option<Range<u64>> {
    match request.suffix() {
        Some(suffix) => Some(len.saturating_sub(suffix)..len),
        None => request.range.clone(),
    }
}
