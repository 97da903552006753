//! The server that `cargo xtask stores` has started, as curl sees it. So nothing here relies on the code
//! under test. The tool's tests use this file too.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;
use std::{env, process};

/// All that a client is given: the endpoint, who it is, and its secret. Without those it would ask the
/// cloud's metadata address for keys.
const S3_VARIABLES: [&str; 4] =
    ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"];
const AZURE_VARIABLES: [&str; 3] =
    ["AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"];

/// It is no server's secret, and it is base 64, as one of Azure's must be.
pub(crate) const WRONG_SECRET: &str = "5ecre7AA";

pub(crate) fn is_azure() -> bool {
    env::var_os(AZURE_VARIABLES[0]).is_some()
}

fn names() -> &'static [&'static str] {
    if is_azure() { &AZURE_VARIABLES } else { &S3_VARIABLES }
}

/// The name of the variable that has the secret.
pub(crate) fn secret_name() -> &'static str {
    names()[2]
}

pub(crate) fn variables() -> BTreeMap<&'static str, String> {
    names().iter().map(|name| (*name, variable(name))).collect()
}

/// The server's scheme, and another that means the same.
pub(crate) fn schemes() -> [&'static str; 2] {
    if is_azure() { ["az", "abfss"] } else { ["s3", "s3a"] }
}

pub(crate) fn variable(name: &str) -> String {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.unwrap_or_else(|| panic!("{name} is not set; run this test with `cargo xtask stores`"))
}

/// A prefix that one test has to itself.
pub(crate) struct Prefix {
    pub(crate) bucket: String,
    pub(crate) key: String,
}

impl Prefix {
    /// Panics unless the environment leads to the loopback server, and nowhere else.
    pub(crate) fn new(name: &str) -> Self {
        let endpoint = variable(names()[0]);
        assert!(endpoint.starts_with("http://127.0.0.1:"), "{endpoint} is not on loopback");
        for (name, _) in env::vars_os() {
            let name = name.to_string_lossy().to_uppercase();
            let is_of_a_cloud = name.starts_with("AWS_") || name.starts_with("AZURE_");
            let is_foreign = is_of_a_cloud && !names().contains(&&*name);
            assert!(!is_foreign && !name.ends_with("_PROXY"), "{name} must not be set");
        }
        Self { bucket: variable("HIPFILE_TEST_BUCKET"), key: format!("{name}-{}", process::id()) }
    }

    pub(crate) fn url(&self, name: &str) -> String {
        format!("{}://{}/{}/{name}", schemes()[0], self.bucket, self.key)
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
        let kind = if is_azure() { "restype=container&comp=list" } else { "list-type=2" };
        let mut names = self.keys(&format!("{kind}&prefix={}%2F", self.key));
        names.retain(|name| !name.is_empty() && !name.ends_with('/'));
        names
    }

    /// Checks which multipart uploads have been neither completed nor aborted.
    /// Azure has no abort, and drops such blocks by itself after a week.
    #[track_caller]
    pub(crate) fn assert_unfinished_uploads(&self, expected: &[&str]) {
        if !is_azure() {
            assert_eq!(self.keys("uploads="), expected);
        }
    }

    fn keys(&self, query: &str) -> Vec<String> {
        let page = String::from_utf8(curl(&format!("{}?{query}", self.bucket), &[])).unwrap();
        let start = format!("<{}>{}/", if is_azure() { "Name" } else { "Key" }, self.key);
        let keys = page.split(&start).skip(1).map(|rest| rest.split_once('<').unwrap().0);
        let mut names: Vec<_> = keys.map(String::from).collect();
        names.sort();
        names
    }
}

fn curl(target: &str, arguments: &[&str]) -> Vec<u8> {
    let mut url = format!("{}/{target}", variable(names()[0]));
    let mut curl = Command::new("curl");
    // The first flag keeps the user's .curlrc out.
    curl.args(["--disable", "--silent", "--show-error", "--fail"]);
    if is_azure() {
        url.push(if url.contains('?') { '&' } else { '?' });
        url += &variable("HIPFILE_TEST_SAS");
        curl.args(["--header", "x-ms-blob-type: BlockBlob"]);
    } else {
        let [_, key, secret, region] = S3_VARIABLES.map(variable);
        curl.args(["--aws-sigv4", &format!("aws:amz:{region}:s3")])
            .args(["--user", &format!("{key}:{secret}")])
            .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
    }
    let output = curl.args(arguments).arg(url).output().expect("these tests need curl");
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
