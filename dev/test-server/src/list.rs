//! Answers ListObjectsV2. The continuation token is the last name of the page before.

use std::collections::BTreeMap;

use chrono::SecondsFormat;

use crate::objects::{Object, Objects};
use crate::response::Response;
use crate::{Request, xml};

/// As in S3.
const PAGE_NAMES: usize = 1000;

pub(crate) fn answer(objects: &Objects, bucket: &str, request: &Request) -> Response {
    let prefix = request.parameter("prefix").unwrap_or_default();
    let delimiter = request.parameter("delimiter").filter(|delimiter| !delimiter.is_empty());
    let after = request.parameter("continuation-token").or(request.parameter("start-after"));
    let limit = request.parameter("max-keys").and_then(|limit| limit.parse().ok());
    let limit = limit.unwrap_or(PAGE_NAMES).min(PAGE_NAMES);

    let mut entries = BTreeMap::new();
    for (path, object) in objects.under(&format!("{bucket}/{prefix}")) {
        let key = &path[bucket.len() + 1..];
        let folder = delimiter.as_ref().and_then(|delimiter| {
            let position = key[prefix.len()..].find(delimiter)?;
            Some(&key[..prefix.len() + position + delimiter.len()])
        });
        match folder {
            Some(folder) => entries.insert(folder, common_prefix(folder)),
            None => entries.insert(key, contents(key, object)),
        };
    }
    entries.retain(|name, _| after.as_deref().is_none_or(|after| *name > after));

    let truncated = entries.len() > limit;
    let page: Vec<_> = entries.into_iter().take(limit).collect();
    let mut markup = xml::fields(&[
        ("Name", bucket),
        ("Prefix", &prefix),
        ("KeyCount", &page.len().to_string()),
        ("IsTruncated", &truncated.to_string()),
    ]);
    if truncated && let Some((last, _)) = page.last() {
        markup += &xml::fields(&[("NextContinuationToken", last)]);
    }
    // Clients expect the elements of one kind to stand together.
    let (folders, files): (Vec<_>, Vec<_>) =
        page.into_iter().map(|(_, entry)| entry).partition(|entry| entry.starts_with("<Common"));
    markup.extend(files);
    markup.extend(folders);
    Response::xml(200, "ListBucketResult", &markup)
}

fn common_prefix(folder: &str) -> String {
    xml::element("CommonPrefixes", &xml::fields(&[("Prefix", folder)]))
}

fn contents(key: &str, object: &Object) -> String {
    let fields = xml::fields(&[
        ("Key", key),
        ("LastModified", &object.modified.to_rfc3339_opts(SecondsFormat::Millis, true)),
        ("ETag", &object.etag),
        ("Size", &object.content.len().to_string()),
    ]);
    xml::element("Contents", &fields)
}
