//! Reads one page of a listing, as S3 and GCS or as Azure spell it.
//!
//! `object_store` has read it too. But it fails at any key that its paths cannot hold, drops the slash of
//! a folder's marker, and takes a page that is cut short for the last.

use serde::Deserialize;

use super::Listed;
use crate::failure::Failure;

pub(super) struct Page {
    /// Their names are whole keys. That of a folder's marker ends in a slash.
    pub(super) objects: Vec<Listed>,
    /// What to ask for the next page with, unless this is the last.
    pub(super) next: Option<String>,
}

#[derive(Deserialize)]
enum Document {
    ListBucketResult(Bucket),
    EnumerationResults(Container),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Bucket {
    #[serde(default)]
    contents: Vec<Object>,
    #[serde(default)]
    common_prefixes: Vec<Folder>,
    #[serde(default)]
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
    size: u64,
}

/// Stands for all the keys that go on past a delimiter.
#[derive(Deserialize)]
struct Folder {
    #[serde(rename = "Prefix", alias = "Name")]
    prefix: String,
}

impl Folder {
    fn marker(self) -> Listed {
        Listed { name: self.prefix, len: 0 }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(default, rename = "Blob")]
    all: Vec<Blob>,
    #[serde(default, rename = "BlobPrefix")]
    folders: Vec<Folder>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    properties: Properties,
}

#[derive(Deserialize)]
struct Properties {
    #[serde(rename = "Content-Length")]
    len: u64,
    #[serde(rename = "ResourceType")]
    kind: Option<String>,
}

impl Page {
    pub(super) fn parse(body: &[u8]) -> Result<Self, Failure> {
        let document = quick_xml::de::from_reader(body)
            .map_err(|_| Failure::wrong_answer("the server's answer is not a whole listing"))?;
        let given = |token: Option<String>| token.filter(|token| !token.is_empty());
        match document {
            Document::ListBucketResult(bucket) => {
                let next = given(bucket.next_continuation_token);
                if bucket.is_truncated && next.is_none() {
                    let reason = "the listing is cut short, and names no page to go on with";
                    return Err(Failure::wrong_answer(reason));
                }
                let listed = |Object { key, size }| Listed { name: key, len: size };
                let folders = bucket.common_prefixes.into_iter().map(Folder::marker);
                let objects = bucket.contents.into_iter().map(listed).chain(folders).collect();
                Ok(Self { objects, next })
            }
            Document::EnumerationResults(Container { blobs, next_marker }) => {
                let listed = |Blob { name, properties: Properties { len, kind } }| {
                    let is_folder = kind.as_deref() == Some("directory");
                    Listed { name: if is_folder { name + "/" } else { name }, len }
                };
                let folders = blobs.folders.into_iter().map(Folder::marker);
                let objects = blobs.all.into_iter().map(listed).chain(folders).collect();
                Ok(Self { objects, next: given(next_marker) })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(body: &str) -> Option<Vec<String>> {
        let page = Page::parse(body.as_bytes()).ok()?;
        Some(page.objects.into_iter().map(|object| object.name).collect())
    }

    #[test]
    fn keys_are_kept_letter_for_letter() {
        let keys = [" a ", "b//c", "d/", "e&#x1;&amp;"];
        let objects =
            keys.map(|key| format!("<Contents><Key>{key}</Key><Size>0</Size></Contents>"));
        let body = format!("<ListBucketResult>{}</ListBucketResult>", objects.concat());
        assert_eq!(names(&body).unwrap(), [" a ", "b//c", "d/", "e\x01&"]);
    }

    #[test]
    fn a_directory_of_azure_is_a_marker() {
        let body = "<EnumerationResults><Blobs><Blob><Name>a</Name><Properties>\
            <Content-Length>0</Content-Length><ResourceType>directory</ResourceType>\
            </Properties></Blob></Blobs><NextMarker/></EnumerationResults>";
        assert_eq!(names(body).unwrap(), ["a/"]);
    }

    #[test]
    fn what_is_no_whole_listing_is_not_taken_for_an_empty_one() {
        let truncated = "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>";
        for body in ["", "<html></html>", "<ListBucketResult><Name>b</Name>", truncated] {
            assert_eq!(names(body), None, "{body}");
        }
    }
}
