//! The bytes of the served file.

use anyhow::{Result, ensure};

/// The most that one read asks of the server.
pub(crate) const LARGEST_READ: usize = 1 << 20;

/// The content repeats after this many bytes. It is odd, so that a misplaced block shows.
const PERIOD: usize = LARGEST_READ + 1;

/// Two periods, so that every read is one slice.
pub(crate) struct Content(Vec<u8>);

impl Content {
    pub(crate) fn new() -> Self {
        let byte = |index: usize| ((index as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
        Self((0..PERIOD).map(byte).collect::<Vec<_>>().repeat(2))
    }

    pub(crate) fn at(&self, offset: u64, len: usize) -> &[u8] {
        &self.0[offset as usize % PERIOD..][..len]
    }

    /// Fails unless `found` is the start of the file.
    pub(crate) fn check(&self, found: &[u8]) -> Result<()> {
        for (index, block) in found.chunks(LARGEST_READ).enumerate() {
            let offset = (index * LARGEST_READ) as u64;
            ensure!(block == self.at(offset, block.len()), "wrong bytes after offset {offset}");
        }
        Ok(())
    }
}
