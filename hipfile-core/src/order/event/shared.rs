//! Events between processes, the same on every runtime.
//!
//! A driver's own interprocess event is undefined once its exporter has gone, so no safe API can
//! wrap it. Ours is a sealed page of shared memory. The exporter's stream writes each record's
//! number there, and the exporter holds a file lock on it, which ends with the process.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;
use rustix::fs::{self, FlockOperation, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::ProtFlags;

use crate::base::error::{self, Error, Result};
use crate::base::mapping::Mapping;
use crate::base::thread::Serial;
use crate::base::{Use, backoff, next_serial};
use crate::device::{Gpu, Memory};
use crate::order::{Buffer, Stream, View};

/// The size of a handle, as in HIP and CUDA.
pub const HANDLE_BYTES: usize = 64;

const NAME: &str = "hipfile-event";

/// Opens a handle, and names the page's layout.
const MAGIC: u64 = u64::from_le_bytes(*b"hipfev01");

/// Records on different streams are reached in any order, so each unreached one has its own word.
const RECORDS: usize = 500;

#[repr(C)]
struct Page {
    /// Tells this event from a later one with the same process and descriptor numbers.
    nonce: AtomicU64,
    /// How many records have been queued.
    latest: AtomicU64,
    reached: [AtomicU64; RECORDS],
}

impl Page {
    fn word(&self, record: u64) -> &AtomicU64 {
        &self.reached[record as usize % RECORDS]
    }

    fn has_reached(&self, record: u64) -> bool {
        self.word(record).load(Acquire) >= record
    }
}

#[derive(Debug)]
struct SharedPage {
    mapping: Mapping,
    fd: OwnedFd,
}

impl SharedPage {
    /// Maps a page, unless its file could shrink under us.
    fn new(fd: OwnedFd) -> rustix::io::Result<Self> {
        if !fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK)
            || fs::fstat(&fd)?.st_size < size_of::<Page>() as i64
        {
            return Err(rustix::io::Errno::INVAL);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let mapping = Mapping::new(fd.as_fd(), 0..size_of::<Page>() as u64, access)?;
        Ok(Self { mapping, fd })
    }

    fn page(&self) -> &Page {
        // SAFETY: it is mapped while `self` lives, and is all atomics, for which any bits will do.
        unsafe { &*(self.mapping.address() as *const Page) }
    }

    /// For an importer: whether `record` has been reached, or an error if it never will be.
    fn check(&self, record: u64) -> Result<bool> {
        let gone = || fs::flock(&self.fd, FlockOperation::NonBlockingLockShared).is_ok();
        match self.page().has_reached(record) {
            false if gone() => {
                self.page().has_reached(record).then_some(true).ok_or(Error::ExporterGone)
            }
            reached => Ok(reached),
        }
    }

    fn wait(&self, record: u64) -> Result<()> {
        backoff::poll(|| !matches!(self.check(record), Ok(false)));
        self.check(record).map(drop)
    }

    fn latest(&self) -> u64 {
        self.page().latest.load(Acquire)
    }
}

#[derive(Debug)]
pub(super) struct Exporter(Arc<SharedPage>);

impl Exporter {
    pub(super) fn new() -> Result<Self> {
        let create = || {
            let fd = fs::memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&fd, size_of::<Page>() as u64)?;
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK)?;
            fs::flock(&fd, FlockOperation::NonBlockingLockExclusive)?;
            SharedPage::new(fd)
        };
        let mapping = create().map_err(|errno| error::os("creating shared memory", errno))?;
        mapping.page().nonce.store(RandomState::new().hash_one(NAME), Relaxed);
        Ok(Self(Arc::new(mapping)))
    }

    pub(super) fn handle(&self) -> [u8; HANDLE_BYTES] {
        let nonce = self.0.page().nonce.load(Relaxed);
        bytemuck::cast([
            MAGIC,
            std::process::id().into(),
            self.0.fd.as_raw_fd() as u64,
            nonce,
            0,
            0,
            0,
            0,
        ])
    }

    /// Queues the next record. Callers take turns.
    pub(super) fn record(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture()?;
        let record = self.0.latest() + 1;
        backoff::poll(|| self.0.page().has_reached(record.saturating_sub(RECORDS as u64)));
        let shared = Arc::clone(&self.0);
        let reach = move || shared.page().word(record).store(record, Release);
        stream.live().call_host(reach)?;
        self.0.page().latest.store(record, Release);
        Ok(())
    }
}

/// One record of another process's event.
#[derive(Debug)]
pub(super) struct SharedRecord {
    mapping: Arc<SharedPage>,
    number: u64,
}

impl SharedRecord {
    pub(super) fn is_reached(&self) -> Result<bool> {
        self.mapping.check(self.number)
    }
}

/// Its streams wait on a pinned word of its own, which a thread raises when the record has been
/// reached or the exporter has gone.
#[derive(Debug)]
pub(super) struct Importer {
    mapping: Arc<SharedPage>,
    gate: Arc<Buffer>,
    holds: Mutex<u64>,
    gatekeeper: Serial,
}

impl Importer {
    pub(super) fn open(gpu: &Arc<Gpu>, handle: &[u8; HANDLE_BYTES]) -> Result<Self> {
        let [MAGIC, process, fd, nonce, ..] = bytemuck::cast::<_, [u64; 8]>(*handle) else {
            return Err(error::invalid("event handle", "hipfile did not export it"));
        };
        let path = format!("/proc/{process}/fd/{fd}");
        let open = || {
            // By now the numbers may name something else, which it might do harm to open.
            if !fs::readlink(&path, [])?.as_bytes().starts_with(format!("/memfd:{NAME}").as_bytes())
            {
                return Err(rustix::io::Errno::NOENT);
            }
            SharedPage::new(fs::open(
                &path,
                OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK,
                Mode::empty(),
            )?)
        };
        let mapping = match open() {
            Ok(mapping) if mapping.page().nonce.load(Relaxed) == nonce => Arc::new(mapping),
            Ok(_) | Err(rustix::io::Errno::NOENT) => return Err(Error::ExporterGone),
            Err(errno) => return Err(error::os("opening the exporter's event", errno)),
        };
        Ok(Self {
            mapping,
            gate: Buffer::new(Memory::pinned(gpu, size_of::<u64>(), 1)?),
            holds: Mutex::new(0),
            gatekeeper: Serial::new("event"),
        })
    }

    pub(super) fn latest_record(&self) -> SharedRecord {
        SharedRecord { mapping: Arc::clone(&self.mapping), number: self.mapping.latest() }
    }

    pub(super) fn query(&self) -> Result<bool> {
        self.mapping.check(self.mapping.latest())
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.mapping.wait(self.mapping.latest())
    }

    pub(super) fn hold(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture()?;
        let record = self.mapping.latest();
        if self.mapping.check(record)? {
            return Ok(());
        }
        // A wait that held the callback thread could keep the record itself from running.
        let word = self.gate.memory.first_word().filter(|_| !stream.gpu().uses_callbacks());
        let Some(word) = word else { return self.mapping.wait(record) };

        let mut holds = self.holds.lock();
        *holds += 1;
        let value = *holds;
        self.open_gate_after(record, value, stream);
        // SAFETY: the stream is live, and the mark keeps the word until the stream has passed it.
        let queued = unsafe { stream.gpu().driver().wait_word(stream.raw(), word.view, value) };
        View::new(&self.gate).mark(stream, Use::Shared);
        queued.or_else(|_| self.mapping.wait(record))
    }

    /// Has the gatekeeper raise the gate's word to `value` once `record` is reached or never will be.
    fn open_gate_after(&self, record: u64, value: u64, stream: &Stream) {
        let mapping = Arc::clone(&self.mapping);
        let gate = Arc::clone(&self.gate);
        let faults = Arc::clone(&stream.faults);
        // What the exporter never finished is as spoilt as a failed read.
        let serial = next_serial();
        faults.read_queued(serial);
        let keep_gate = Box::new(move || {
            faults.read_ended(serial, mapping.wait(record).err().as_ref());
            if let Some(word) = gate.memory.first_word() {
                word.atomic.store(value, Release);
            }
        });
        if let Err(keep_gate) = self.gatekeeper.run(keep_gate) {
            keep_gate();
        }
    }
}
