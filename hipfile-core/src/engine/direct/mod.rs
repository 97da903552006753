//! The direct backend: the disk and device memory exchange bytes, with no stop in host memory.
//!
//! A refusal by the system is remembered, and the staged backend finishes the piece. Once a direct
//! transfer has worked on the device, an I/O error is the request's error, and is not tried again
//! another way.
#![allow(unsafe_code)]

mod ais;
pub(crate) mod cufile;
pub mod mounts;
mod probe;
pub(crate) mod verdicts;

use std::collections::HashMap;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use self::verdicts::{Verdict, Verdicts};
use super::Engine;
use super::scheduler::Scheduler;
use super::transfer::Transfer;
use crate::base::error::{self, Direction, Error};
use crate::base::{process, thread};
use crate::device::gpu::EventHandle;
use crate::device::memory::Memory;
use crate::device::{Driver, EventKind, Runtime};
use crate::engine::config::DirectMode;
use crate::plan::pieces::{Extent, Span};
use crate::plan::request::Store;
use crate::plan::score::{Backend, MIN_DIRECT_ALIGN, Pairing, Reason, Reasons};
use crate::store::file::{CachePolicy, File};

/// Eight calls of a MiB or more in flight keep an NVMe disk busy.
const MAX_THREADS: usize = 8;

/// One aligned range of at most [`MAX_DIRECT_CALL`](crate::plan::score::MAX_DIRECT_CALL) bytes.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// Which way it moves.
    pub direction: Direction,
    /// The file, for a backend that keeps something with it.
    pub file: &'a File,
    /// Its `O_DIRECT` descriptor.
    pub fd: BorrowedFd<'a>,
    /// Where the range starts in the file.
    pub offset: u64,
    /// Where it starts in device memory.
    pub address: usize,
    /// Its size, which is not zero.
    pub len: usize,
}

/// Why a direct call moved nothing that can be relied on.
#[derive(Debug)]
pub enum Setback {
    /// This system has no direct path after all.
    Unsupported,
    /// This file and this device have none between them.
    FileRefused,
    /// It cannot take this kind of memory.
    BufferRefused,
    /// The transfer itself failed.
    Failed(Error),
}

/// A vendor's direct storage calls. Any thread may make them.
pub trait DirectIo: fmt::Debug + Send + Sync {
    /// Makes one blocking transfer, and returns the bytes moved.
    ///
    /// # Safety
    /// The range lies inside one live allocation on this device.
    unsafe fn transfer(&self, call: Call<'_>) -> Result<usize, Setback>;

    /// Whether the kernel is known to have no direct path, without trying a transfer.
    fn is_denied_by_kernel(&self) -> bool {
        false
    }

    /// Whether to try files on the file system that has this device number.
    fn takes_file_system(&self, device: u64) -> bool;

    /// Whether a transfer queues work on streams of its own. A stream must never wait for such a
    /// one, which could be queued behind that very wait.
    fn uses_streams(&self) -> bool {
        false
    }
}

fn while_current<T>(driver: &dyn Driver, work: impl FnOnce() -> T) -> Result<T, Setback> {
    let (mut work, mut result) = (Some(work), None);
    driver
        .while_current(&mut || result = work.take().map(|work| work()))
        .map_err(Setback::Failed)?;
    result.ok_or(Setback::Unsupported)
}

/// The two ends of a call.
#[derive(Clone, Copy)]
struct Target<'a> {
    file: &'a File,
    offset: u64,
    address: usize,
    len: usize,
}

#[derive(Debug)]
pub(super) struct Direct {
    pub(super) workers: Scheduler,
    io: OnceLock<Option<Box<dyn DirectIo>>>,
    verdicts: Verdicts,
    /// Whether each file system, by its device number, is of a supported kind.
    file_systems: Mutex<HashMap<u64, bool>>,
    probe_buffer: OnceLock<Arc<Memory>>,
    /// Recorded behind ordered reads. Nothing ever waits for it.
    acquire_event: OnceLock<EventHandle>,
}

impl Direct {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            workers: Scheduler::new("direct", threads.min(MAX_THREADS)),
            io: OnceLock::new(),
            verdicts: Verdicts::new(),
            file_systems: Mutex::default(),
            probe_buffer: OnceLock::new(),
            acquire_event: OnceLock::new(),
        }
    }

    fn io(&self) -> Option<&dyn DirectIo> {
        self.io.get()?.as_deref()
    }

    /// # Safety
    /// As for [`DirectIo::transfer`].
    unsafe fn call(&self, direction: Direction, target: Target<'_>) -> Result<usize, Setback> {
        let Target { file, offset, address, len } = target;
        let (Some(io), Some(fd)) = (self.io(), file.direct()) else {
            return Err(Setback::FileRefused);
        };
        // SAFETY: passed on from the caller.
        let transfer =
            || Ok(unsafe { io.transfer(Call { direction, file, fd, offset, address, len }) });
        process::unless_exiting(transfer).map_err(Setback::Failed)?
    }
}

fn alignment(file: &File) -> usize {
    file.alignment.write.max(file.alignment.memory).max(MIN_DIRECT_ALIGN)
}

impl Engine {
    fn open_direct(&self) -> Option<Box<dyn DirectIo>> {
        let driver = self.gpu.shared_driver();
        let io = match driver.identity().runtime {
            _ if self.config.force_cufile => cufile::open(driver),
            Runtime::Hip => ais::open(driver),
            Runtime::Cuda if cufile::has_kernel_module() => cufile::open(driver),
            _ => None,
        }?;
        if io.is_denied_by_kernel() {
            self.direct.verdicts.note_unsupported();
        }
        Some(io)
    }

    #[inline]
    fn direct_obstacles(&self, file: &File) -> Reasons {
        let (direct, none) = (&self.direct, Reasons::default());
        if self.config.direct == DirectMode::Off {
            return none.with(Reason::DirectDisabled, true);
        }
        let Some(io) = direct.io.get_or_init(|| self.open_direct()) else {
            return none.with(Reason::NoDirectIo, true);
        };
        let supported = self.config.any_file_system
            || file.is_block_device
            || *direct
                .file_systems
                .lock()
                .entry(file.inode.0)
                .or_insert_with(|| io.takes_file_system(file.inode.0));
        direct
            .verdicts
            .refusal(file)
            .with(Reason::FileSystem, !supported)
            .with(Reason::NoDirectDescriptor, file.direct().is_none())
    }

    /// What scoring needs to know of `file` and this device.
    #[inline]
    pub fn pairing(&self, file: &File, policy: CachePolicy, file_len: u64) -> Pairing {
        let strict = self.config.direct == DirectMode::Strict;
        Pairing {
            obstacles: self.direct_obstacles(file),
            align: alignment(file),
            policy,
            strict,
            file_len,
        }
    }

    fn allocation_of(&self, address: usize) -> Option<u64> {
        process::unless_exiting(|| self.gpu.driver().allocation_id(address)).ok()
    }

    /// What is known to rule out direct transfers for the buffer at `address`.
    pub(super) fn buffer_obstacles(&self, address: usize) -> Reasons {
        let verdict = self.direct.verdicts.on_buffer(self.allocation_of(address));
        Reasons::default().with(Reason::BufferRefused, verdict == Verdict::Refused)
    }

    /// An event to record behind a direct read. The disk writes to device memory behind the back of
    /// the GPU's caches, and recording a default event is a system-scope acquire, which empties them.
    pub(super) fn acquire_event(&self) -> error::Result<&EventHandle> {
        let cell = &self.direct.acquire_event;
        match cell.get() {
            Some(event) => Ok(event),
            None => EventHandle::create(&self.gpu, EventKind::default())
                .map(|event| cell.get_or_init(|| event)),
        }
    }
}

/// Moves one piece, on a direct thread. This never panics, and every failure is in the tally.
pub(super) fn run_piece(transfer: &Arc<Transfer>, extents: &[Extent]) {
    let engine = transfer.engine();
    for extent in extents {
        let work = |moved: &mut usize| {
            let _span = tracing::trace_span!(parent: &transfer.span, "piece", backend = "direct", len = extent.len).entered();
            move_extent(transfer, extent, moved)
        };
        let measured = || engine.counters.measure(Backend::Direct, transfer.direction(), work);
        if let Err(panic) = thread::contain(measured) {
            transfer.fail(extent, 0, &panic);
        }
    }
}

fn move_extent(transfer: &Arc<Transfer>, extent: &Extent, done: &mut usize) {
    let (engine, direction) = (transfer.engine(), transfer.direction());
    let Store::File(access) = &transfer.request.stores[extent.store as usize] else { return };
    transfer.begin();
    if let Some(cause) = transfer.stopped() {
        return transfer.fail(extent, 0, cause);
    }
    let (file, wanted) = (&*access.file, transfer.wanted(extent));
    if direction == Direction::Write && wanted > 0 {
        access.reserve(extent.offset + wanted as u64);
    }
    let verdicts = &engine.direct.verdicts;
    let allocation = engine.allocation_of(transfer.request.entries[extent.entry as usize].address);
    let mut is_buffer_refused = verdicts.on_buffer(allocation) == Verdict::Refused;
    // Only whole blocks can go direct. A failure elsewhere may have cut this extent inside one.
    while *done < wanted
        && (*done | wanted).is_multiple_of(alignment(file))
        && verdicts.refusal(file).is_empty()
        && !is_buffer_refused
    {
        let target = Target {
            file,
            offset: extent.offset + *done as u64,
            address: extent.address + *done,
            len: wanted - *done,
        };
        // SAFETY: the range is inside a device buffer, which the request owns.
        let result = unsafe { engine.direct.call(direction, target) };
        match verdicts.learn(file, allocation, result) {
            Ok(0) if direction == Direction::Read => {
                return transfer.fail(extent, *done, &Error::FileShrank);
            }
            Ok(0) => {
                return transfer.fail(
                    extent,
                    *done,
                    &error::os("direct write", rustix::io::Errno::NOSPC),
                );
            }
            Ok(count) => *done += count.min(wanted - *done),
            // This is how an early driver says that the file has been cut short.
            Err(Setback::Failed(_))
                if direction == Direction::Read
                    && file.current_len().is_ok_and(|len| len < extent.offset + wanted as u64) =>
            {
                return transfer.fail(extent, *done, &Error::FileShrank);
            }
            Err(Setback::Failed(cause)) => return transfer.fail(extent, *done, &cause),
            Err(Setback::BufferRefused) => is_buffer_refused = true,
            Err(Setback::FileRefused | Setback::Unsupported) => {}
        }
    }
    if *done == wanted {
        return;
    }
    let refusal = verdicts.refusal(file).with(Reason::BufferRefused, is_buffer_refused);
    let reason = refusal.iter().next().unwrap_or(Reason::PartialBlock);
    if transfer.turn.is_some() || engine.config.direct == DirectMode::Strict {
        let cause = match wanted < extent.len as usize {
            true => Error::FileShrank,
            false => Error::NotDirect(reason),
        };
        return transfer.fail(extent, *done, &cause);
    }
    if !transfer.fell_back.swap(true, Relaxed) {
        tracing::debug!(parent: &transfer.span, %reason, "the staged backend takes over");
        engine.counters.fallback(direction, Reasons::default().with(reason, true));
        engine.counters.operation(Backend::Staged, direction);
    }
    let Extent { entry, store, offset, address, .. } = *extent;
    let rest = Span {
        entry,
        store,
        offset: offset + *done as u64,
        address: address + *done,
        len: wanted - *done,
    };
    engine.start_part(transfer, Backend::Staged, &[rest]);
}
