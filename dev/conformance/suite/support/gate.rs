//! Holding up a stream, or a file's reads and writes, until the test says so.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use hipfile::Stream;
use hipfile::internals::core::base::Use;
use hipfile::internals::core::device::{Memory, OpenStream, Ownership, RawStream};
use hipfile::internals::core::order::{Buffer, View};
use hipfile::internals::core::store::Run;
use hipfile::internals::core::store::file::interceptor::{Admission, Interceptor, Method};
use hipfile::internals::engine;

use super::Outcome;

/// A test that is itself stuck behind a gate gets through after this long, and then fails.
const PATIENCE: Duration = Duration::from_secs(10);

/// The same for a stalled disk, behind which a test may submit tens of thousands of requests.
const DISK_PATIENCE: Duration = Duration::from_secs(60);

unsafe extern "C" fn wait_for_word(word: *mut std::ffi::c_void) {
    // SAFETY: the word is aligned, and is kept until its stream has passed this.
    while unsafe { AtomicU64::from_ptr(word.cast()) }.load(SeqCst) == 0 {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Stands for a long kernel.
pub(crate) struct Gate {
    open: Sender<()>,
    keeper: JoinHandle<bool>,
}

impl Gate {
    pub(crate) fn hold(stream: &Stream) -> anyhow::Result<Self> {
        let (engine, raw) = (engine(stream.device()), RawStream(stream.as_raw() as usize));
        let word = Buffer::new(Memory::pinned(engine.gpu(), 8, 1)?);
        let address = word.memory().addresses().start;
        let _queueing = engine.gpu().queueing();
        // SAFETY: the stream is live, and the mark keeps the word until it has been passed.
        unsafe {
            let driver = engine.gpu().driver();
            if driver.wait_word(raw, word.memory().device_view().expect("it is pinned"), 1).is_err()
            {
                driver.call_host(raw, wait_for_word, address as _)?;
            }
            let stream =
                engine.streams.adopt(OpenStream::borrow(engine.gpu(), raw, Ownership::Borrowed)?);
            View::new(&word).mark(&stream, Use::Shared);
        }
        let (open, opened) = mpsc::channel();
        let keeper = std::thread::spawn(move || {
            let in_time = opened.recv_timeout(PATIENCE) != Err(RecvTimeoutError::Timeout);
            // SAFETY: the word is aligned, and this thread keeps it.
            unsafe { AtomicU64::from_ptr(address as *mut u64) }.store(1, SeqCst);
            drop(word);
            in_time
        });
        Ok(Self { open, keeper })
    }

    pub(crate) fn open(self) -> Outcome {
        drop(self.open);
        anyhow::ensure!(
            self.keeper.join().is_ok_and(|in_time| in_time),
            "something waited for the held stream"
        );
        Ok(())
    }

    /// Opens it a moment from now, for a test that is about to block.
    pub(crate) fn open_soon(self) {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(30));
            drop(self.open);
        });
    }
}

/// A disk that lets calls through one permit at a time, and fails those that touch a bad offset.
#[derive(Debug, Default)]
pub(crate) struct SlowDisk {
    permits: Mutex<usize>,
    granted: Condvar,
    pub(crate) calls: AtomicUsize,
    bad: Option<(u64, i32)>,
}

impl SlowDisk {
    pub(crate) fn stalled() -> Arc<Self> {
        Arc::default()
    }

    pub(crate) fn failing_at(offset: u64, errno: i32) -> Arc<Self> {
        Arc::new(Self {
            permits: Mutex::new(usize::MAX),
            bad: Some((offset, errno)),
            ..Self::default()
        })
    }

    pub(crate) fn allow(&self, calls: usize) {
        *self.permits.lock().unwrap() = calls;
        self.granted.notify_all();
    }

    pub(crate) fn resume(&self) {
        self.allow(usize::MAX);
    }

    /// How many bytes the call may move.
    fn permit(&self, offset: u64, len: usize) -> io::Result<usize> {
        self.calls.fetch_add(1, SeqCst);
        let (mut permits, wait) = self
            .granted
            .wait_timeout_while(self.permits.lock().unwrap(), DISK_PATIENCE, |left| *left == 0)
            .unwrap();
        if wait.timed_out() {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
        *permits -= 1;
        match self.bad {
            Some((bad, errno)) if bad == offset => Err(io::Error::from_raw_os_error(errno)),
            Some((bad, _)) if bad > offset => Ok(len.min((bad - offset) as usize)),
            _ => Ok(len),
        }
    }
}

impl Interceptor for SlowDisk {
    fn admit(&self, _: Method, run: Run<'_>) -> io::Result<Admission> {
        self.permit(run.offset, run.bytes.size()).map(Admission::Make)
    }
}
