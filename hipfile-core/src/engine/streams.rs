//! A device's streams: creating them, borrowing them, and waiting for them.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::ordered::{Lane, WatcherWaker};
use super::pending::Pending;
use crate::base::error::{Error, Result};
use crate::base::{cpus, process};
use crate::device::{Gpu, OpenStream, RawStream, StreamKind};
use crate::order::{self, Completion};

/// A stream that requests can be put on.
#[derive(Debug)]
pub struct Stream {
    inner: order::Stream,
    /// Held while a request's entries are queued. No worker ever needs it.
    pub(super) tail: Mutex<Tail>,
}

/// The end of a stream's unfinished requests.
#[derive(Debug, Default)]
pub(super) struct Tail {
    pub(super) lane: Weak<Lane>,
    pub(super) last_request: Weak<Completion>,
}

impl Deref for Stream {
    type Target = order::Stream;

    #[inline]
    fn deref(&self) -> &order::Stream {
        &self.inner
    }
}

/// The streams that a device knows.
#[derive(Debug)]
pub struct Streams {
    gpu: Arc<Gpu>,
    pending: Arc<Pending>,
    watcher: WatcherWaker,
    default: Arc<Stream>,
    /// By handle, so that two borrows of one stream share what is known of it.
    known: Mutex<HashMap<RawStream, Weak<Stream>>>,
}

fn wrap(open: OpenStream, pending: &Pending) -> Arc<Stream> {
    Arc::new(Stream {
        inner: order::Stream::new(open, &pending.unreported),
        tail: Mutex::default(),
    })
}

impl Streams {
    pub(super) fn new(gpu: &Arc<Gpu>, pending: &Arc<Pending>, watcher: WatcherWaker) -> Self {
        Self {
            gpu: Arc::clone(gpu),
            pending: Arc::clone(pending),
            watcher,
            default: wrap(OpenStream::default_of(gpu), pending),
            known: Mutex::default(),
        }
    }

    /// The device's default stream.
    pub fn default_stream(&self) -> &Arc<Stream> {
        &self.default
    }

    /// Creates a stream.
    pub fn create(&self, kind: StreamKind) -> Result<Arc<Stream>> {
        process::check()?;
        let open = OpenStream::create(&self.gpu, kind)?;
        // A stream that was borrowed per call may have had this handle before it was destroyed.
        self.known.lock().remove(&open.live().raw());
        Ok(self.adopt(open))
    }

    /// The stream for a borrow of this device's. It is the one that is known by that handle, if any is.
    pub fn adopt(&self, open: OpenStream) -> Arc<Stream> {
        let raw = open.live().raw();
        match raw {
            RawStream::DEFAULT => return Arc::clone(&self.default),
            // It names another stream on each thread, so no two borrows of it share anything.
            RawStream::PER_THREAD => return wrap(open, &self.pending),
            _ => {}
        }
        let mut known = self.known.lock();
        if known.len() == known.capacity() {
            known.retain(|_, stream| stream.strong_count() > 0);
        }
        known.get(&raw).and_then(Weak::upgrade).unwrap_or_else(|| {
            let stream = wrap(open, &self.pending);
            known.insert(raw, Arc::downgrade(&stream));
            stream
        })
    }

    /// Waits for a stream, and reports its first unreported failure.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        // A driver spins while it waits, on a CPU that the stream's requests may need.
        if cpus::are_scarce() {
            process::check()?;
            stream.refuse_capture()?;
            stream.ledger.wait_all();
        }
        stream.wait_for_driver()?;
        self.watcher.wake();
        stream.ledger.wait_all();
        stream.faults.report().map_or(Ok(()), Err)
    }

    /// Waits for every stream and background request. Reports one failure that nobody has been
    /// told of, and leaves any others for later calls.
    pub fn synchronize_all(&self) -> Result<()> {
        process::check()?;
        self.refuse_known_captures()?;
        self.gpu.synchronize()?;
        self.watcher.wake();
        self.pending.wait_all();
        self.pending.unreported.report().map_or(Ok(()), Err)
    }

    /// Waiting for the device would end a capture. We can only see those of streams that we know.
    fn refuse_known_captures(&self) -> Result<()> {
        let known: Vec<_> = self.known.lock().values().filter_map(Weak::upgrade).collect();
        for stream in known.iter().chain([&self.default]) {
            if stream.open.is_known_to_capture()? {
                return Err(Error::Capturing);
            }
        }
        Ok(())
    }
}
