//! The direct backend: the disk and device memory exchange bytes, with no stop in host memory.
//!
//! A refusal by the system is remembered, and the staged backend finishes the piece. An I/O error
//! is the request's error, and is never tried again another way.
#![allow(unsafe_code)]

mod ais;
pub(crate) mod cufile;
pub mod mounts;

use std::collections::HashMap;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Engine;
use super::scheduler::Scheduler;
use super::transfer::Transfer;
use crate::config::DirectMode;
use crate::disk::{CachePolicy, File};
use crate::error::{self, Direction, Error};
use crate::memory::Memory;
use crate::plan::{Extent, Span};
use crate::request::Store;
use crate::runtime::{Driver, Runtime};
use crate::score::{Backend, MIN_DIRECT_ALIGN, Pairing, Reason, Reasons};
use crate::util::{process, thread};

/// Eight calls of a MiB or more in flight keep an NVMe disk busy.
const MAX_THREADS: usize = 8;

/// One aligned range of at most [`MAX_DIRECT_CALL`](crate::score::MAX_DIRECT_CALL) bytes.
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
    Refused,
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

#[derive(Debug)]
pub(super) struct Direct {
    pub(super) workers: Scheduler,
    /// Tells this engine's verdicts on a file from another's.
    serial: u64,
    io: OnceLock<Option<Box<dyn DirectIo>>>,
    unsupported: AtomicBool,
    /// Whether each file system, by its device number, is of a supported kind.
    file_systems: Mutex<HashMap<u64, bool>>,
    probe_buffer: OnceLock<Arc<Memory>>,
}

impl Direct {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            workers: Scheduler::new("direct", threads.min(MAX_THREADS)),
            serial: crate::order::next_serial(),
            io: OnceLock::new(),
            unsupported: AtomicBool::new(false),
            file_systems: Mutex::default(),
            probe_buffer: OnceLock::new(),
        }
    }

    fn verdict(&self, file: &File) -> Option<bool> {
        file.verdicts
            .lock()
            .iter()
            .find(|(engine, _)| *engine == self.serial)
            .map(|(_, works)| *works)
    }

    /// Remembers what a call for `len` bytes showed. A refusal outweighs any success.
    fn learn(&self, file: &File, len: usize, result: &Result<usize, Setback>) {
        let works = match result {
            Ok(moved) if *moved == len => true,
            Err(Setback::Refused) => false,
            Err(Setback::Unsupported) => return self.unsupported.store(true, Relaxed),
            Ok(_) | Err(Setback::Failed(_)) => return,
        };
        let mut verdicts = file.verdicts.lock();
        match verdicts.iter_mut().find(|(engine, _)| *engine == self.serial) {
            Some((_, verdict)) => *verdict &= works,
            None => verdicts.push((self.serial, works)),
        }
    }

    fn refusal(&self, file: &File) -> Reasons {
        Reasons::default()
            .with(Reason::NoKernelSupport, self.unsupported.load(Relaxed))
            .with(Reason::Refused, self.verdict(file) == Some(false))
    }

    /// # Safety
    /// As for [`DirectIo::transfer`].
    unsafe fn call(
        &self,
        direction: Direction,
        file: &File,
        offset: u64,
        address: usize,
        len: usize,
    ) -> Result<usize, Setback> {
        let (Some(Some(io)), Some(fd)) = (self.io.get(), file.direct()) else {
            return Err(Setback::Refused);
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
        match driver.identity().runtime {
            _ if self.config.force_cufile => cufile::open(driver),
            Runtime::Hip => ais::open(driver),
            Runtime::Cuda if cufile::has_kernel_module() => cufile::open(driver),
            _ => None,
        }
    }

    #[inline]
    fn direct_obstacles(&self, file: &File) -> Reasons {
        let (direct, none) = (&self.direct, Reasons::default());
        if self.config.direct == DirectMode::Off {
            return none.with(Reason::DirectDisabled, true);
        }
        if direct.io.get_or_init(|| self.open_direct()).is_none() {
            return none.with(Reason::NoDirectIo, true);
        }
        let supported = self.config.any_file_system
            || file.is_block_device
            || *direct.file_systems.lock().entry(file.inode.0).or_insert_with(|| {
                mounts::describe(file.inode.0).is_some_and(mounts::is_supported)
            });
        direct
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

    /// What keeps a stream from relying on the direct path for `file`. This tries a direct transfer,
    /// unless one has been tried, or strict mode leaves nothing to decide.
    pub(super) fn prove_direct(&self, file: &File) -> Reasons {
        let uses_streams = matches!(self.direct.io.get(), Some(Some(io)) if io.uses_streams());
        if uses_streams || self.config.direct == DirectMode::Strict {
            return Reasons::default().with(Reason::Ordered, uses_streams);
        }
        if self.direct.verdict(file).is_none()
            && let Some(result) = self.probe(file)
        {
            self.direct.learn(file, alignment(file), &result);
        }
        let refusal = self.direct.refusal(file);
        refusal.with(Reason::Unproven, refusal.is_empty() && self.direct.verdict(file).is_none())
    }

    /// Reads the file's first block. If it has none, or cannot be read, writes one to a nameless
    /// file beside it: a probe changes nothing of the user's.
    fn probe(&self, file: &File) -> Option<Result<usize, Setback>> {
        const ROOM: usize = 256 << 10;
        let block = Some(alignment(file)).filter(|block| 2 * block <= ROOM)?;
        if self.direct.probe_buffer.get().is_none() {
            let _ = self.direct.probe_buffer.set(Memory::device(&self.gpu, ROOM).ok()?);
        }
        let address = self.direct.probe_buffer.get()?.address().next_multiple_of(block);
        let (direction, sibling) = match file.current_len().ok()? {
            len if len >= block as u64 && file.is_readable() => (Direction::Read, None),
            _ => (Direction::Write, Some(file.sibling()?)),
        };
        // SAFETY: the block lies inside the probe's buffer, which the engine keeps.
        Some(unsafe {
            self.direct.call(direction, sibling.as_ref().unwrap_or(file), 0, address, block)
        })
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
    // Only whole blocks can go direct. A failure elsewhere may have cut this extent inside one.
    while *done < wanted
        && (*done | wanted).is_multiple_of(alignment(file))
        && engine.direct.refusal(file).is_empty()
    {
        // SAFETY: the range is inside a device buffer, which the request owns.
        let result = unsafe {
            engine.direct.call(
                direction,
                file,
                extent.offset + *done as u64,
                extent.address + *done,
                wanted - *done,
            )
        };
        engine.direct.learn(file, wanted - *done, &result);
        match result {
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
            Err(Setback::Refused | Setback::Unsupported) => {}
        }
    }
    if *done == wanted {
        return;
    }
    let reason = engine.direct.refusal(file).iter().next().unwrap_or(Reason::PartialBlock);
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
