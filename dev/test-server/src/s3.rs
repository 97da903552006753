//! Does what a request asks of the objects, by S3's rules.

use crate::objects::{Content, Objects, Part};
use crate::response::Response;
use crate::{Fault, Request, get, list, xml};

/// S3 refuses an upload with a smaller part anywhere but at its end.
const MIN_PART_BYTES: usize = 5 << 20;

pub(crate) fn answer(
    objects: &mut Objects,
    request: &Request,
    body: Vec<u8>,
    fault: Option<&Fault>,
) -> Response {
    let path = request.path.as_str();
    let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
    if key.is_empty() && request.method == "PUT" {
        objects.create_bucket(bucket);
        return Response::empty(200);
    }
    if !objects.has_bucket(bucket) {
        return Response::error(404, "NoSuchBucket", request);
    }
    if key.is_empty() {
        return answer_for_bucket(objects, bucket, request);
    }
    if let Some(id) = request.parameter("uploadId") {
        let response = answer_for_upload(objects, &id, request, body);
        return response.unwrap_or_else(|| Response::error(404, "NoSuchUpload", request));
    }
    match request.method.as_str() {
        "GET" | "HEAD" => match objects.get(path) {
            Some(object) => get::answer(object, request, fault),
            None => Response::error(404, "NoSuchKey", request),
        },
        "PUT" if request.header("x-amz-copy-source").is_some() => not_implemented(request),
        "PUT" if request.header("if-none-match") == Some("*") && objects.get(path).is_some() => {
            Response::error(412, "PreconditionFailed", request)
        }
        "PUT" if !matches_etag(objects, request) => {
            Response::error(412, "PreconditionFailed", request)
        }
        "PUT" => Response::empty(200).header("ETag", objects.put(path, Content::Memory(body))),
        "DELETE" => {
            objects.delete(path);
            Response::empty(204)
        }
        "POST" if request.parameter("uploads").is_some() => {
            let id = objects.begin_upload();
            let fields = xml::fields(&[("Bucket", bucket), ("Key", key), ("UploadId", &id)]);
            Response::xml(200, "InitiateMultipartUploadResult", &fields)
        }
        _ => not_implemented(request),
    }
}

/// Whether the object is the version that the request asks for, if it asks for one.
fn matches_etag(objects: &Objects, request: &Request) -> bool {
    let current = objects.get(&request.path).map(|object| object.etag.clone());
    request.header("if-match").is_none_or(|etag| Some(etag) == current.as_deref())
}

fn answer_for_bucket(objects: &Objects, bucket: &str, request: &Request) -> Response {
    match request.method.as_str() {
        "HEAD" => Response::empty(200),
        "GET" => list::answer(objects, bucket, request),
        _ => not_implemented(request),
    }
}

/// Returns `None` if there is no such upload.
fn answer_for_upload(
    objects: &mut Objects,
    id: &str,
    request: &Request,
    body: Vec<u8>,
) -> Option<Response> {
    match request.method.as_str() {
        "PUT" => {
            let Some(Ok(number)) = request.parameter("partNumber").map(|text| text.parse()) else {
                return Some(Response::error(400, "InvalidArgument", request));
            };
            let etag = objects.new_etag();
            objects.upload(id)?.insert(number, Part { bytes: body, etag: etag.clone() });
            Some(Response::empty(200).header("ETag", etag))
        }
        "POST" => complete(objects, id, request, &String::from_utf8_lossy(&body)),
        "DELETE" => objects.end_upload(id).map(|_| Response::empty(204)),
        _ => Some(not_implemented(request)),
    }
}

fn complete(objects: &mut Objects, id: &str, request: &Request, list: &str) -> Option<Response> {
    let refuse = |code| Some(Response::error(400, code, request));
    let upload = objects.upload(id)?;
    let numbers = xml::texts(list, "PartNumber");
    let numbers: Vec<u32> = numbers.iter().filter_map(|number| number.parse().ok()).collect();
    let etags = xml::texts(list, "ETag");
    if numbers.is_empty() || numbers.len() != etags.len() {
        return refuse("MalformedXML");
    }
    if !numbers.is_sorted_by(|earlier, later| earlier < later) {
        return refuse("InvalidPartOrder");
    }
    for (number, etag) in numbers.iter().zip(&etags) {
        let part = upload.get(number);
        let Some(part) = part.filter(|part| part.etag.trim_matches('"') == etag.trim_matches('"'))
        else {
            return refuse("InvalidPart");
        };
        if part.bytes.len() < MIN_PART_BYTES && Some(number) != numbers.last() {
            return refuse("EntityTooSmall");
        }
    }
    let mut upload = objects.end_upload(id)?;
    let parts = numbers.iter().filter_map(|number| upload.remove(number)).map(|part| part.bytes);
    let etag = objects.put(&request.path, Content::Parts(parts.collect()));
    Some(Response::xml(200, "CompleteMultipartUploadResult", &xml::fields(&[("ETag", &etag)])))
}

fn not_implemented(request: &Request) -> Response {
    Response::error(501, "NotImplemented", request)
}
