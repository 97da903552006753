//! Checksums as a store: it keeps only the CRC of each block that is written to it. So the workers
//! can sum any memory, with any way of waiting.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::{Demand, Run, Session, Stopped, Store, StoreId};
use crate::base::crc::{self, BLOCK};
use crate::base::error::{Error, Result};
use crate::base::{Direction, Readable};

#[derive(Debug)]
struct Block {
    len: u32,
    crc: AtomicU32,
}

/// The CRCs of the blocks of several sequences of bytes, such as tensors. A byte's *position* counts
/// as if each sequence began a new block. Each byte must be added once, in any order.
#[derive(Debug)]
pub struct Sums {
    id: StoreId,
    blocks: Vec<Block>,
}

impl Default for Sums {
    fn default() -> Self {
        Self { id: StoreId::unique(), blocks: Vec::new() }
    }
}

impl Sums {
    /// Makes room for a sequence of `len` bytes, and gives the position of its first.
    pub fn push(&mut self, len: usize) -> u64 {
        let position = self.blocks.len() as u64 * BLOCK as u64;
        let block = |start| Block { len: BLOCK.min(len - start) as u32, crc: 0.into() };
        self.blocks.extend((0..len).step_by(BLOCK).map(block));
        position
    }

    /// The same for a sequence whose blocks are known to have these CRCs.
    pub fn push_summed(&mut self, len: usize, crcs: &[u32]) -> u64 {
        let position = self.push(len);
        let blocks = &self.blocks[position as usize / BLOCK..];
        blocks.iter().zip(crcs).for_each(|(block, crc)| block.crc.store(*crc, Relaxed));
        position
    }

    /// The CRCs of the blocks that hold these bytes, of which the first starts a block.
    pub fn of(&self, position: u64, len: usize) -> impl Iterator<Item = u32> {
        let blocks = &self.blocks[position as usize / BLOCK..][..len.div_ceil(BLOCK)];
        blocks.iter().map(|block| block.crc.load(Relaxed))
    }

    /// Adds `len` bytes by their CRC. They lie in one block.
    pub(crate) fn add_crc(&self, position: u64, len: usize, crc: u32) {
        let block = &self.blocks[position as usize / BLOCK];
        let following = block.len as usize - (position as usize % BLOCK + len);
        block.crc.fetch_xor(crc::shifted(crc, following as u64), Relaxed);
    }

    /// Adds bytes of one sequence, on this thread.
    pub fn add(&self, position: u64, bytes: Readable<'_>) {
        let mut done = 0;
        while done < bytes.size() {
            let position = position + done as u64;
            let len = (BLOCK - position as usize % BLOCK).min(bytes.size() - done);
            self.add_crc(position, len, bytes.slice(done..done + len).crc());
            done += len;
        }
    }
}

impl Store for Sums {
    fn name(&self) -> Option<&Arc<Path>> {
        None
    }

    fn id(&self) -> StoreId {
        self.id
    }

    fn check(&self, direction: Direction, _: u64, _: u128) -> Result<()> {
        if direction == Direction::Write { Ok(()) } else { Err(Error::WriteOnly) }
    }

    fn current_len(&self) -> Result<u64> {
        Ok(0)
    }

    fn alignment(&self) -> usize {
        1
    }

    fn open_session(self: Arc<Self>, _: Demand) -> Box<dyn Session> {
        Box::new(self)
    }
}

impl Session for Arc<Sums> {
    fn transfer(&self, run: Run<'_>) -> Result<usize, Stopped> {
        self.add(run.offset, *run.bytes);
        Ok(run.bytes.size())
    }
}
