//! The server that `cargo xtask s3` has started, as curl sees it. So nothing here relies on the code
//! under test. The tool's tests use this file too.

use std::io::Write;
use std::process::Command;
use std::{env, process};

/// All that a client is given. Without keys it would ask the cloud's metadata address for some.
pub(crate) const VARIABLES: [&str; 4] =
    ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"];

pub(crate) fn variable(name: &str) -> String {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.unwrap_or_else(|| panic!("{name} is not set; run this test with `cargo xtask s3`"))
}

/// A prefix that one test has to itself.
pub(crate) struct Prefix {
    pub(crate) bucket: String,
    pub(crate) key: String,
}

impl Prefix {
    /// Panics unless the environment leads to the loopback server, and nowhere else.
    pub(crate) fn new(name: &str) -> Self {
        let [endpoint, ..] = VARIABLES.map(variable);
        let port = endpoint.strip_prefix("http://127.0.0.1:").map(str::parse::<u16>);
        assert!(matches!(port, Some(Ok(_))), "{endpoint} is not on loopback");
        for (name, _) in env::vars_os() {
            let name = name.to_string_lossy().to_uppercase();
            let is_foreign = name.starts_with("AWS_") && !VARIABLES.contains(&&*name);
            assert!(!is_foreign && !name.ends_with("_PROXY"), "{name} must not be set");
        }
        Self { bucket: variable("HIPFILE_TEST_BUCKET"), key: format!("{name}-{}", process::id()) }
    }

    pub(crate) fn url(&self, name: &str) -> String {
        format!("s3://{}/{}/{name}", self.bucket, self.key)
    }

    /// Makes a request for an object, whose name must need no escaping.
    pub(crate) fn request(&self, name: &str, arguments: &[&str]) -> Vec<u8> {
        curl(&format!("{}/{}/{name}", self.bucket, self.key), arguments)
    }

    pub(crate) fn put(&self, name: &str, bytes: &[u8]) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        let body = format!("@{}", file.path().display());
        let kind = "Content-Type: application/octet-stream";
        self.request(name, &["--request", "PUT", "--header", kind, "--data-binary", &body]);
    }

    pub(crate) fn get(&self, name: &str) -> Vec<u8> {
        self.request(name, &[])
    }

    /// The names of its objects, in order. The server may also list the folders that it keeps.
    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = self.keys(&format!("list-type=2&prefix={}%2F", self.key));
        names.retain(|name| !name.is_empty() && !name.ends_with('/'));
        names
    }

    /// The names of the multipart uploads that have been neither completed nor aborted.
    pub(crate) fn unfinished_uploads(&self) -> Vec<String> {
        self.keys("uploads=")
    }

    fn keys(&self, query: &str) -> Vec<String> {
        let page = String::from_utf8(curl(&format!("{}?{query}", self.bucket), &[])).unwrap();
        let start = format!("<Key>{}/", self.key);
        let keys = page.split(&start).skip(1).map(|rest| rest.split_once("</Key>").unwrap().0);
        let mut names: Vec<_> = keys.map(String::from).collect();
        names.sort();
        names
    }
}

fn curl(target: &str, arguments: &[&str]) -> Vec<u8> {
    let [endpoint, key, secret, region] = VARIABLES.map(variable);
    let output = Command::new("curl")
        // The first flag keeps the user's .curlrc out.
        .args(["--disable", "--silent", "--show-error", "--fail"])
        .args(["--aws-sigv4", &format!("aws:amz:{region}:s3")])
        .args(["--user", &format!("{key}:{secret}")])
        .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(arguments)
        .arg(format!("{endpoint}/{target}"))
        .output()
        .expect("these tests need curl");
    assert!(output.status.success(), "{target}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Bytes in which a misplaced range shows. They differ for each seed.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    // The period is a prime, so that no chunk or part is a multiple of it.
    let period: Vec<_> = (0..65_521u32).map(|index| (index ^ index >> 8) as u8 ^ seed).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
