//! A small S3 and HTTP server on loopback, for tests and benchmarks. It misbehaves on request.
//!
//! It speaks path-style S3 and checks no signature, so `/bucket/key` is also a plain HTTP URL.
//! Each connection has a thread, and a request that is held delays no other connection.

mod connection;
mod fault;
mod get;
mod link;
mod list;
mod listener;
mod log;
mod objects;
mod request;
mod response;
mod s3;
mod tls;
mod xml;

use std::fmt;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::connection::Pace;
pub use crate::fault::Fault;
use crate::link::Link;
use crate::listener::{Listener, Stop};
use crate::log::Log;
use crate::objects::{Content, Objects};
pub use crate::request::Request;

type Faults = dyn Fn(&Request) -> Option<Fault> + Send + Sync;

/// What the connections share with the server's owner.
#[derive(Default)]
struct Shared {
    objects: Mutex<Objects>,
    log: Log,
    pace: Mutex<Pace>,
    link: Link,
    faults: Mutex<Option<Arc<Faults>>>,
    stop: Stop,
}

/// A running server. Dropping it closes its port and its connections, and ends every stall.
///
/// Objects are named `bucket/key`. A method panics if a name has no bucket, and starting panics if
/// the system refuses a socket or a thread, since a test could do nothing else about either.
pub struct Server {
    shared: Arc<Shared>,
    listener: Listener,
    /// As PEM, if it speaks TLS.
    certificate: Option<String>,
}

impl Server {
    /// Starts a plain HTTP server on a free port of 127.0.0.1.
    pub fn start() -> Self {
        let shared = Arc::default();
        let listener = Listener::start(&shared, None).expect("cannot listen on loopback");
        Self { shared, listener, certificate: None }
    }

    /// Starts an HTTPS server with a new self-signed certificate, which clients must refuse.
    pub fn start_untrusted_tls() -> Self {
        let shared = Arc::default();
        let (config, certificate) = tls::self_signed().expect("cannot make a certificate");
        let listener = Listener::start(&shared, Some(config)).expect("cannot listen on loopback");
        Self { shared, listener, certificate: Some(certificate) }
    }

    /// The endpoint, such as `http://127.0.0.1:4321`, with no slash at its end.
    pub fn url(&self) -> String {
        let scheme = if self.certificate.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.listener.address())
    }

    /// What a client must be given to trust the server, as PEM.
    pub fn certificate(&self) -> &str {
        self.certificate.as_deref().expect("the server speaks plain HTTP")
    }

    /// Makes an empty bucket, unless it exists.
    pub fn create_bucket(&self, bucket: &str) {
        self.shared.objects.lock().create_bucket(bucket);
    }

    /// Stores an object under a new ETag, and makes its bucket if need be.
    pub fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        self.put_content(path, Content::Memory(bytes.as_ref().to_vec()));
    }

    /// Like [`put`](Self::put), for a file that will not change. It is served by `sendfile`, which
    /// leaves more of the CPU to a client that is being timed.
    pub fn put_file(&self, path: &str, file: File) {
        let len = file.metadata().expect("cannot find the file's length").len();
        self.put_content(path, Content::File { file, len });
    }

    fn put_content(&self, path: &str, content: Content) {
        let (bucket, _) = path.split_once('/').expect("an object is named bucket/key");
        let mut objects = self.shared.objects.lock();
        objects.create_bucket(bucket);
        objects.put(path, content);
    }

    /// An object's bytes, if it exists.
    pub fn get(&self, path: &str) -> Option<Vec<u8>> {
        let object = self.shared.objects.lock().get(path)?;
        let bytes = object.content.read(0..object.content.len());
        Some(bytes.expect("cannot read the object's file").into_owned())
    }

    /// Removes an object, if it exists.
    pub fn delete(&self, path: &str) {
        self.shared.objects.lock().delete(path);
    }

    /// Every object's `bucket/key`, sorted.
    pub fn keys(&self) -> Vec<String> {
        self.shared.objects.lock().under("").map(|(path, _)| path.to_owned()).collect()
    }

    /// How many multipart uploads were begun, and neither completed nor aborted.
    pub fn unfinished_uploads(&self) -> usize {
        self.shared.objects.lock().unfinished_uploads()
    }

    /// The requests so far, in the order in which they arrived.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.log.requests()
    }

    /// Forgets the requests so far. Their numbers, [`bytes_sent`](Self::bytes_sent) and
    /// [`most_at_once`](Self::most_at_once) start again from 0.
    pub fn clear_requests(&self) {
        self.shared.log.clear();
    }

    /// The bytes of objects that were sent, without heads, listings and errors.
    pub fn bytes_sent(&self) -> u64 {
        self.shared.log.bytes_sent()
    }

    /// The most requests that were being answered at one time. A stalled one counts until its stall
    /// ends, even if its client has left.
    pub fn most_at_once(&self) -> usize {
        self.shared.log.most_at_once()
    }

    /// Makes each answer wait for `latency`, and limits the bodies of each connection, in either
    /// direction, to `bytes_per_second`. A rate of 0 is no limit.
    pub fn set_pace(&self, latency: Duration, bytes_per_second: u64) {
        *self.shared.pace.lock() = Pace { latency, bytes_per_second };
    }

    /// Makes the bodies of all connections, in both directions, share a link of this rate. A rate of 0 is
    /// no limit.
    pub fn set_link(&self, bytes_per_second: u64) {
        self.shared.link.set_rate(bytes_per_second);
    }

    /// Sets the function that chooses each request's fault.
    ///
    /// It is called when the request has been read and logged, and before any object is looked at.
    /// No lock is held, so it may block as a gate, or change the server's objects.
    pub fn set_faults(&self, faults: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) {
        // The old function may own things whose destructors use the server, so it outlives the lock.
        let old = self.shared.faults.lock().replace(Arc::new(faults));
        drop(old);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Server").field(&self.url()).finish()
    }
}
