//! What direct calls have shown about a device, its files and its buffers.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::vendor::DirectError;
use crate::base::{Reason, Reasons, next_serial};
use crate::store::file::File;

/// Past this many, all verdicts on buffers are forgotten. Each is cheap to find again.
const MAX_BUFFERS: usize = 1 << 14;

/// Whether direct transfers work for something. A refusal outweighs any success.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    #[default]
    Unknown,
    Works,
    Refused,
}

#[derive(Debug)]
pub(super) struct Verdicts {
    /// Tells this device's verdict on a file from another's.
    serial: u64,
    /// A direct transfer has worked on this device.
    is_proven: AtomicBool,
    /// The kernel's driver has no direct path.
    is_unsupported: AtomicBool,
    /// The driver does not announce one. Some that have one do not, so this only words a refusal.
    is_unannounced: AtomicBool,
    /// By [`Driver::allocation_id`](crate::device::Driver::allocation_id).
    buffers: Mutex<HashMap<u64, Verdict>>,
}

impl Verdicts {
    pub(super) fn new() -> Self {
        Self {
            serial: next_serial(),
            is_proven: AtomicBool::new(false),
            is_unsupported: AtomicBool::new(false),
            is_unannounced: AtomicBool::new(false),
            buffers: Mutex::default(),
        }
    }

    pub(super) fn on_file(&self, file: &File) -> Verdict {
        *file.attachments.get::<Mutex<Verdict>>(self.serial).lock()
    }

    /// `allocation` is `None` for a buffer that the driver cannot tell from others.
    pub(super) fn on_buffer(&self, allocation: Option<u64>) -> Verdict {
        let found = allocation.and_then(|id| self.buffers.lock().get(&id).copied());
        found.unwrap_or(Verdict::Unknown)
    }

    /// What is known to rule out every direct transfer of `file`.
    pub(super) fn refusal(&self, file: &File) -> Reasons {
        Reasons::NONE
            .with(Reason::NoKernelSupport, self.is_unsupported.load(Relaxed))
            .with(self.wording(Reason::Refused), self.on_file(file) == Verdict::Refused)
    }

    /// What is known to rule out a buffer.
    pub(super) fn buffer_refusal(&self, allocation: Option<u64>) -> Reasons {
        let is_refused = self.on_buffer(allocation) == Verdict::Refused;
        Reasons::NONE.with(self.wording(Reason::BufferRefused), is_refused)
    }

    /// The likeliest cause of a refusal that looks like `reason`.
    pub(super) fn wording(&self, reason: Reason) -> Reason {
        let blames_kernel = self.is_unannounced.load(Relaxed) && !self.is_proven.load(Relaxed);
        if blames_kernel { Reason::NoKernelSupport } else { reason }
    }

    pub(super) fn note_unannounced(&self) {
        self.is_unannounced.store(true, Relaxed);
    }

    fn note_file(&self, file: &File, verdict: Verdict) {
        let attached = file.attachments.get::<Mutex<Verdict>>(self.serial);
        let mut known = attached.lock();
        *known = verdict.max(*known);
    }

    fn note_buffer(&self, allocation: Option<u64>, verdict: Verdict) {
        let Some(id) = allocation else { return };
        let mut buffers = self.buffers.lock();
        if buffers.len() >= MAX_BUFFERS {
            buffers.clear();
        }
        let known = buffers.entry(id).or_insert(verdict);
        *known = verdict.max(*known);
    }

    /// Remembers what one call showed, and gives its result as the caller should take it.
    ///
    /// Until a transfer has worked on the device, no failure can be told from a system that has no
    /// direct path, so each is a refusal. If the disk really has a fault, staging finds it again.
    pub(super) fn learn(
        &self,
        file: &File,
        allocation: Option<u64>,
        result: Result<usize, DirectError>,
    ) -> Result<usize, DirectError> {
        let result = match result {
            Ok(0) | Err(DirectError::Failed(_)) if !self.is_proven.load(Relaxed) => {
                Err(DirectError::FileRefused)
            }
            other => other,
        };
        match &result {
            Ok(0) | Err(DirectError::Failed(_)) => {}
            Ok(_) => {
                self.is_proven.store(true, Relaxed);
                self.note_file(file, Verdict::Works);
                self.note_buffer(allocation, Verdict::Works);
            }
            Err(DirectError::Unsupported) => self.is_unsupported.store(true, Relaxed),
            Err(DirectError::FileRefused) => self.note_file(file, Verdict::Refused),
            Err(DirectError::BufferRefused) => self.note_buffer(allocation, Verdict::Refused),
        }
        result
    }
}
