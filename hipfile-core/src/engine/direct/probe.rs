//! Tries the direct path before a stream relies on it. A stream that waits for a direct transfer
//! has no copies queued to fall back on. A probe changes nothing of the user's.
#![allow(unsafe_code)]

use super::verdicts::Verdict;
use super::{Target, alignment};
use crate::base::error::Direction;
use crate::device::memory::Memory;
use crate::engine::Engine;
use crate::engine::config::DirectMode;
use crate::plan::score::{Reason, Reasons};
use crate::store::file::File;

/// The size of the probes' own buffer.
const ROOM: usize = 256 << 10;

impl Engine {
    /// What keeps a stream from relying on the direct path for `file`. This tries a direct transfer,
    /// unless one has been tried, or strict mode leaves nothing to decide.
    pub(in crate::engine) fn prove_file(&self, file: &File) -> Reasons {
        let verdicts = &self.direct.verdicts;
        let uses_streams = self.direct.io().is_some_and(|io| io.uses_streams());
        if uses_streams || self.config.direct == DirectMode::Strict {
            return Reasons::default().with(Reason::Ordered, uses_streams);
        }
        if verdicts.on_file(file) == Verdict::Unknown {
            self.probe_file(file);
        }
        let refusal = verdicts.refusal(file);
        let is_unproven = refusal.is_empty() && verdicts.on_file(file) == Verdict::Unknown;
        refusal.with(Reason::Unproven, is_unproven)
    }

    /// The same for another library's memory, which may be of a kind that the driver cannot take.
    /// This writes one of its blocks to a nameless file beside `file`.
    ///
    /// # Safety
    /// `block` is the address of a whole, aligned block of the live buffer that starts at `start`.
    pub(in crate::engine) unsafe fn prove_buffer(
        &self,
        file: &File,
        start: usize,
        block: usize,
    ) -> Reasons {
        let verdicts = &self.direct.verdicts;
        let allocation = self.allocation_of(start);
        let is_strict = self.config.direct == DirectMode::Strict;
        if verdicts.on_buffer(allocation) == Verdict::Unknown
            && !is_strict
            && let Some(sibling) = file.sibling()
        {
            let target = Target { file: &sibling, offset: 0, address: block, len: alignment(file) };
            // SAFETY: the caller vouches for the block, which is only read.
            let result = unsafe { self.direct.call(Direction::Write, target) };
            let _ = verdicts.learn(&sibling, allocation, result);
        }
        let verdict = verdicts.on_buffer(allocation);
        Reasons::default()
            .with(Reason::BufferRefused, verdict == Verdict::Refused)
            .with(Reason::Unproven, verdict == Verdict::Unknown && !is_strict)
    }

    /// Reads the file's first block. If it has none, or cannot be read, writes one to a nameless
    /// file beside it.
    fn probe_file(&self, file: &File) -> Option<()> {
        let len = Some(alignment(file)).filter(|block| 2 * block <= ROOM)?;
        if self.direct.probe_buffer.get().is_none() {
            let _ = self.direct.probe_buffer.set(Memory::device(&self.gpu, ROOM).ok()?);
        }
        let address = self.direct.probe_buffer.get()?.address().next_multiple_of(len);
        let can_read = file.is_readable() && file.current_len().ok()? >= len as u64;
        let sibling = if can_read { None } else { Some(file.sibling()?) };
        let direction = if can_read { Direction::Read } else { Direction::Write };
        let target = Target { file: sibling.as_ref().unwrap_or(file), offset: 0, address, len };
        // SAFETY: the block lies inside the probe's buffer, which the engine keeps.
        let result = match unsafe { self.direct.call(direction, target) } {
            // No memory is plainer than the probe's own.
            Err(super::Setback::BufferRefused) => Err(super::Setback::FileRefused),
            other => other,
        };
        self.direct.verdicts.learn(file, None, result).ok().map(drop)
    }
}
