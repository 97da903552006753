//! Tries the direct path before a stream relies on it. A stream that waits for a direct transfer
//! has no copies queued to fall back on. A probe changes nothing of the user's.

use super::vendor::{Call, DirectError};
use super::verdicts::Verdict;
use super::{Direct, DirectMode, alignment};
use crate::base::{Direction, Reason, Reasons};
use crate::device::{DeviceBytes, Memory};
use crate::store::Store;
use crate::store::file::File;

/// The size of the probes' own buffer.
const BUFFER_BYTES: usize = 256 << 10;

impl Direct {
    /// What keeps a stream from relying on the direct path for `file`. This tries a direct transfer,
    /// unless one has been tried, or strict mode leaves nothing to decide.
    pub(super) fn prove_file(&self, file: &File) -> Reasons {
        if self.vendor().is_some_and(|vendor| vendor.uses_streams()) {
            return Reason::Ordered.into();
        }
        if self.settings.mode == DirectMode::Strict {
            return Reasons::NONE;
        }
        if self.verdicts.on_file(file) == Verdict::Unknown {
            self.probe_file(file);
        }
        let refusal = self.verdicts.refusal(file);
        let is_unproven = refusal.is_empty() && self.verdicts.on_file(file) == Verdict::Unknown;
        refusal.with(Reason::Unproven, is_unproven)
    }

    /// The same for another library's memory, which may be of a kind that the driver cannot take.
    /// This writes `block`, an aligned block of that memory, to a nameless file beside `file`.
    pub(super) fn prove_buffer(
        &self,
        file: &File,
        allocation: Option<u64>,
        block: DeviceBytes<'_>,
    ) -> Reasons {
        let is_strict = self.settings.mode == DirectMode::Strict;
        if self.verdicts.on_buffer(allocation) == Verdict::Unknown
            && !is_strict
            && let Some(sibling) = file.sibling()
        {
            let result = self.call(Call {
                direction: Direction::Write,
                file: &sibling,
                offset: 0,
                bytes: block,
            });
            let _ = self.verdicts.learn(&sibling, allocation, result);
        }
        let is_unproven = self.verdicts.on_buffer(allocation) == Verdict::Unknown && !is_strict;
        self.verdicts.buffer_refusal(allocation).with(Reason::Unproven, is_unproven)
    }

    /// Reads the file's first block. If it has none, or cannot be read, writes one to a nameless
    /// file beside it.
    fn probe_file(&self, file: &File) -> Option<()> {
        let len = Some(alignment(file)).filter(|block| 2 * block <= BUFFER_BYTES)?;
        if self.probe_buffer.get().is_none() {
            let _ = self.probe_buffer.set(Memory::device(&self.gpu, BUFFER_BYTES).ok()?);
        }
        let buffer = self.probe_buffer.get()?;
        let start = buffer.addresses().start.next_multiple_of(len);
        let bytes = buffer.device_bytes(start..start + len);
        let result = if file.is_readable() && file.current_len().ok()? >= len as u64 {
            self.call(Call { direction: Direction::Read, file, offset: 0, bytes })
        } else {
            self.call(Call {
                direction: Direction::Write,
                file: &file.sibling()?,
                offset: 0,
                bytes,
            })
        };
        // The probe's buffer is ordinary device memory, so a refusal must be about the file.
        let result = result.map_err(|failure| match failure {
            DirectError::BufferRefused => DirectError::FileRefused,
            other => other,
        });
        self.verdicts.learn(file, None, result).ok().map(drop)
    }
}
