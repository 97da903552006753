//! The pinned words of a stream that has unfinished jobs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use parking_lot::Mutex;

use super::handover::Words;
use super::protocol::{Protocol, Shape, Values};
use crate::base::DeviceAddress;
use crate::base::error::Result;
use crate::device::Word;
use crate::pool::{Block, WORD_LINE};

// Where the words are in the lane's block. The stream writes the first, and the CPU the others.
const REACHED: usize = 0;
const RELEASED: usize = WORD_LINE;
const SHIFT: usize = RELEASED + size_of::<u64>();
const END: usize = SHIFT + size_of::<u64>();

/// Each job keeps its lane until the stream has run the job's last entry.
#[derive(Debug)]
pub(in crate::engine) struct Lane {
    block: Block,
    floor: AtomicU64,
    /// The values of the words once every job so far has ended.
    planned: Mutex<Values>,
}

impl Lane {
    pub(super) fn new(block: Block) -> Result<Self> {
        block.slab().pin(1)?;
        for offset in [REACHED, RELEASED] {
            block.word(offset).atomic.store(0, Release);
        }
        Ok(Self { block, floor: AtomicU64::new(0), planned: Mutex::default() })
    }

    pub(super) fn reached(&self) -> Word<'_> {
        self.block.word(REACHED)
    }

    pub(super) fn released(&self) -> Word<'_> {
        self.block.word(RELEASED)
    }

    /// The words as the CPU uses them.
    pub(super) fn words(&self) -> Words<'_, AtomicU64> {
        Words {
            reached: self.reached().atomic,
            released: self.released().atomic,
            floor: &self.floor,
        }
    }

    /// Gives the next job its values.
    pub(super) fn next_protocol(&self, shape: Shape) -> Protocol {
        let mut planned = self.planned.lock();
        let protocol = Protocol { shape, before: *planned };
        *planned = protocol.after();
        protocol
    }

    /// Where the copy kernel finds a late request's placement.
    pub(super) fn placement_view(&self) -> DeviceAddress {
        self.block.word(SHIFT).view
    }

    /// Has the copy kernel add `shift` to its addresses, and stop at `end`, which is not shifted.
    pub(super) fn set_placement(&self, shift: usize, end: usize) {
        self.block.word(SHIFT).atomic.store(shift as u64, Release);
        self.block.word(END).atomic.store(end as u64, Release);
    }
}
