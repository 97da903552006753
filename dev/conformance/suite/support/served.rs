//! A bucket on a server of the case's own, which misbehaves on demand.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hipfile::RegisteredFile;
use hipfile::remote::Bucket;
use hipfile_test_server::{Fault, Request, Server};

use super::Result;

const ACCESS_KEY: &str = "CONFIDENTIALID";
pub(crate) const SECRET_KEY: &str = "CONFIDENTIALKEY";

/// A stall that outlasts any case.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(3600);

/// For a case that waits a deadline out.
pub(crate) const SHORT_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) const DENIED: Fault = Fault::Status { status: 403, code: "AccessDenied" };

/// Whether `request` sends a part of an upload.
pub(crate) fn is_part(request: &Request) -> bool {
    request.parameter("partNumber").is_some()
}

/// Whether `request` completes an upload in parts.
pub(crate) fn is_completion(request: &Request) -> bool {
    request.method == "POST" && request.parameter("uploadId").is_some()
}

/// The two clients.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Protocol {
    S3,
    Web,
}

pub(crate) const PROTOCOLS: [Protocol; 2] = [Protocol::S3, Protocol::Web];

pub(crate) struct Served {
    pub(crate) server: Server,
    bucket: String,
}

impl Served {
    /// A case that waits for this one's deadline hangs, and so fails.
    pub(crate) fn new() -> Result<Self> {
        Self::on(Server::start(), FOR_EVER)
    }

    /// The keys and the endpoint are always given, so no client looks for them elsewhere.
    pub(crate) fn on(server: Server, deadline: Duration) -> Result<Self> {
        static BUCKETS: AtomicUsize = AtomicUsize::new(0);
        let bucket = format!("bucket-{}", BUCKETS.fetch_add(1, SeqCst));
        server.create_bucket(&bucket);
        register(&bucket, &server.url(), deadline)?;
        Bucket::new(server.url()).deadline(deadline).register()?;
        Ok(Self { server, bucket })
    }

    /// The object's name on the server.
    pub(crate) fn path(&self, key: &str) -> String {
        format!("{}/{key}", self.bucket)
    }

    pub(crate) fn url(&self, protocol: Protocol, key: &str) -> String {
        match protocol {
            Protocol::S3 => format!("s3://{}", self.path(key)),
            Protocol::Web => format!("{}/{}", self.server.url(), self.path(key)),
        }
    }

    pub(crate) fn put(&self, key: &str, bytes: &[u8]) {
        self.server.put(&self.path(key), bytes);
    }

    pub(crate) fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.server.get(&self.path(key))
    }

    /// Makes the object `data`, and opens it while the server behaves.
    pub(crate) fn open(&self, protocol: Protocol, bytes: &[u8]) -> Result<RegisteredFile> {
        self.behave();
        self.put("data", bytes);
        let file = RegisteredFile::open(self.url(protocol, "data"))?;
        self.server.clear_requests();
        Ok(file)
    }

    pub(crate) fn behave(&self) {
        self.server.set_faults(|_| None);
    }

    pub(crate) fn always(&self, fault: Fault) {
        self.server.set_faults(move |_| Some(fault.clone()));
    }

    /// Spoils the first attempt at each request. A further attempt at a short read ends where the first did.
    pub(crate) fn at_first(&self, fault: Fault) {
        let seen = Mutex::new(HashSet::new());
        self.server.set_faults(move |request| {
            let Request { method, path, query, range, .. } = request;
            let identity = format!("{method} {path} {query} {:?}", range.as_ref().map(|it| it.end));
            seen.lock().unwrap().insert(identity).then(|| fault.clone())
        });
    }

    /// Keeps back the answers to the requests that `picks` says, until the result is dropped.
    pub(crate) fn hold(&self, picks: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Hold {
        let is_over = Arc::new(AtomicBool::new(false));
        let hold = Hold(Arc::clone(&is_over));
        self.server.set_faults(move |request| {
            while picks(request) && !is_over.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(5));
            }
            None
        });
        hold
    }

    /// How many of each object's bytes have been asked for. One that was asked for again, as after a
    /// stall on a busy machine, counts once.
    pub(crate) fn bytes_asked_for(&self) -> usize {
        let requests = self.server.requests().into_iter();
        let mut ranges: Vec<_> = requests.filter_map(|it| Some((it.path, it.range?))).collect();
        ranges.sort_by_key(|(path, range)| (path.clone(), range.start));
        let count = |of_one_object: &[(String, std::ops::Range<u64>)]| {
            let mut end = 0;
            let mut total = 0;
            for (_, range) in of_one_object {
                total += range.end.saturating_sub(range.start.max(end));
                end = end.max(range.end);
            }
            total as usize
        };
        ranges.chunk_by(|first, second| first.0 == second.0).map(count).sum()
    }
}

pub(crate) fn register(bucket: &str, endpoint: &str, deadline: Duration) -> hipfile::Result<()> {
    register_as(&format!("s3://{bucket}"), ACCESS_KEY, endpoint, deadline)
}

pub(crate) fn register_as(
    url: &str,
    access_key: &str,
    endpoint: &str,
    deadline: Duration,
) -> hipfile::Result<()> {
    Bucket::new(url)
        .option("aws_endpoint_url", endpoint)
        .option("aws_access_key_id", access_key)
        .option("aws_secret_access_key", SECRET_KEY)
        .deadline(deadline)
        .register()
}

pub(crate) struct Hold(Arc<AtomicBool>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
