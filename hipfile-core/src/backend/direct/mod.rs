//! The direct backend: the disk and device memory exchange bytes, with no stop in host memory.
//!
//! A refusal by the system is remembered, and what is left of the piece is handed back. Once a
//! direct transfer has worked on the device, an I/O error is the request's error, and is not tried
//! again another way.

mod ais;
mod bid;
mod cufile;
mod probe;
mod rules;
mod vendor;
mod verdicts;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use self::vendor::{Call, DirectError, Vendor, while_current};
use self::verdicts::Verdicts;
use super::carrier::Carried;
use super::{Carrier, Leftover, Piece, Work};
use crate::base::error::{self, Error};
use crate::base::{Backend, DeviceAddress, Direction, Reason, Runtime, process};
use crate::device::{Gpu, Memory};
use crate::plan::{Cut, Extent, Plan, Span};
use crate::pool::{Pool, Workers};
use crate::store::Store;
use crate::store::file::{File, FileSession};

/// Eight calls of a MiB or more in flight keep an NVMe disk busy.
const MAX_THREADS: usize = 8;

/// When a device uses the direct path between the disk and its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DirectMode {
    /// Wherever it is possible and the faster way. Everything else is staged.
    #[default]
    Auto,
    /// Never, as with `HIPFILE_FORCE_COMPAT_MODE=true`.
    Off,
    /// Always, as with `HIPFILE_ALLOW_COMPAT_MODE=false`: a transfer to or from device memory that
    /// cannot go direct fails with [`Error::NotDirect`]. Only the part of a read past the file's
    /// last whole block is still staged.
    Strict,
}

/// The direct backend's share of a device's settings, which say what each field means.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DirectSettings {
    pub(crate) mode: DirectMode,
    pub(crate) any_file_system: bool,
    pub(crate) largest_call: usize,
    pub(crate) force_cufile: bool,
    pub(crate) workers: usize,
}

#[derive(Debug)]
pub(crate) struct Direct {
    gpu: Arc<Gpu>,
    settings: DirectSettings,
    /// Direct calls go through the driver, so they have threads of their own.
    workers: Arc<Workers>,
    vendor: OnceLock<Option<Box<dyn Vendor>>>,
    verdicts: Verdicts,
    /// Whether each file system, by its device number, is of a supported kind.
    file_systems: Mutex<HashMap<u64, bool>>,
    probe_buffer: OnceLock<Memory>,
}

/// What a direct call's offset, length and address must be multiples of.
fn alignment(file: &File) -> usize {
    file.alignment.write.max(file.alignment.memory).max(rules::MIN_ALIGN)
}

impl Direct {
    pub(crate) fn new(gpu: &Arc<Gpu>, settings: DirectSettings) -> Self {
        Self {
            gpu: Arc::clone(gpu),
            settings,
            workers: Workers::new(Pool::new("direct"), settings.workers.min(MAX_THREADS)),
            vendor: OnceLock::new(),
            verdicts: Verdicts::new(),
            file_systems: Mutex::default(),
            probe_buffer: OnceLock::new(),
        }
    }

    /// The runtime's direct storage library, which is opened at its first use.
    #[inline]
    fn vendor(&self) -> Option<&dyn Vendor> {
        let open = || {
            let vendor = match self.gpu.driver().identity().runtime {
                _ if self.settings.force_cufile => cufile::open(&self.gpu),
                Runtime::Hip => ais::open(),
                Runtime::Cuda if cufile::has_kernel_module() => cufile::open(&self.gpu),
                _ => None,
            }?;
            if vendor.is_unannounced() {
                self.verdicts.note_unannounced();
            }
            Some(vendor)
        };
        self.vendor.get_or_init(open).as_deref()
    }

    fn call(&self, call: Call<'_>) -> Result<usize, DirectError> {
        let (Some(vendor), Some(fd)) = (self.vendor(), call.file.required_direct()) else {
            return Err(DirectError::FileRefused);
        };
        let transfer = || Ok(while_current(&self.gpu, || vendor.transfer(call, fd)));
        process::unless_exiting(transfer).map_err(DirectError::Failed)??
    }

    /// Tells the allocation at `address` from every other, if the driver can.
    fn allocation_of(&self, address: usize) -> Option<u64> {
        process::unless_exiting(|| self.gpu.driver().allocation_id(DeviceAddress(address))).ok()
    }

    /// Moves as much of an extent as the system allows, and adds what became of it to `carried`.
    fn carry_extent(
        &self,
        work: &Work,
        session: &FileSession,
        extent: &Extent,
        carried: &mut Carried,
    ) {
        let whole = work.locate(extent);
        if work.request.direction == Direction::Write && whole.len > 0 {
            session.reserve(whole.offset + whole.len as u64);
        }
        let mut rest = whole;
        let halt = self.advance(work, &session.file, &mut rest);
        let done = whole.len - rest.len;
        carried.bytes += done;
        match halt {
            Ok(()) => {}
            Err(Halt::Failed(cause)) => work.fail(extent, done, &cause),
            Err(Halt::Refused(reason)) => {
                let was_cut = whole.len < extent.len as usize;
                let failure = if was_cut { Error::FileShrank } else { Error::NotDirect(reason) };
                carried.leftovers.push(Leftover {
                    span: rest,
                    backend: Backend::Direct,
                    reason,
                    failure,
                });
            }
        }
    }

    /// Makes calls until `rest` is empty.
    fn advance(&self, work: &Work, file: &File, rest: &mut Span) -> Result<(), Halt> {
        let direction = work.request.direction;
        let memory = &work.request.buffer_of(rest.entry).memory;
        let allocation = self.allocation_of(work.request.entries[rest.entry as usize].address);
        while rest.len > 0 {
            let mut obstacles = self.verdicts.refusal(file);
            obstacles |= self.verdicts.buffer_refusal(allocation);
            // A failure elsewhere, or a short call, may have cut the extent inside a block.
            let is_whole_blocks = (rest.offset as usize | rest.len).is_multiple_of(alignment(file));
            if let Some(reason) =
                obstacles.iter().next().or((!is_whole_blocks).then_some(Reason::PartialBlock))
            {
                return Err(Halt::Refused(reason));
            }
            let bytes = memory.device_bytes(rest.address..rest.address + rest.len);
            let result = self.call(Call { direction, file, offset: rest.offset, bytes });
            let end = rest.offset + rest.len as u64;
            let has_shrunk =
                || direction == Direction::Read && file.current_len().is_ok_and(|len| len < end);
            match self.verdicts.learn(file, allocation, result) {
                Ok(0) if direction == Direction::Read => {
                    return Err(Halt::Failed(Error::FileShrank));
                }
                Ok(0) => {
                    return Err(Halt::Failed(error::os("direct write", rustix::io::Errno::NOSPC)));
                }
                Ok(count) => *rest = rest.part(count.min(rest.len)..rest.len),
                // This is how an early driver says that the file has been cut short.
                Err(DirectError::Failed(_)) if has_shrunk() => {
                    return Err(Halt::Failed(Error::FileShrank));
                }
                Err(DirectError::Failed(cause)) => return Err(Halt::Failed(cause)),
                Err(DirectError::BufferRefused) => {
                    return Err(Halt::Refused(self.verdicts.wording(Reason::BufferRefused)));
                }
                // These refusals have been recorded, and the next round of the loop sees them.
                Err(DirectError::FileRefused | DirectError::Unsupported) => {}
            }
        }
        Ok(())
    }
}

/// Why an extent was not moved to its end.
enum Halt {
    /// Another backend may still move the rest.
    Refused(Reason),
    Failed(Error),
}

impl Carrier for Direct {
    fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }

    fn reaches_device(&self) -> bool {
        true
    }

    fn plan(&self, spans: &[Span], _: Cut) -> Plan {
        // The bid has cut them into calls already.
        Plan::one_each(spans)
    }

    fn carry(&self, piece: &Piece<'_>) -> Carried {
        let mut carried = Carried::default();
        for extent in piece.extents {
            let session = piece.work.request.stores[extent.store as usize].session();
            let session = session.as_file().expect("this backend only bids for files");
            self.carry_extent(piece.work, session, extent, &mut carried);
        }
        carried
    }
}
