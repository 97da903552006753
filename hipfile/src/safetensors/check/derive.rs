//! The checksums of stretches that are not whole blocks of their tensors.
//!
//! Each block that such a stretch touches is read to host memory and checked there. What the stretch
//! has of it is then summed, which says what its destination must hold.

use std::ops::Range;

use hipfile_core::base::Readable;
use hipfile_core::base::crc::{self, BLOCK};
use hipfile_core::store::Sums;

use super::{Check, Landed};
use crate::safetensors::slice::cut_at;
use crate::{CachePolicy, HostBuffer, RegisteredFile, Result, operand};

/// This many blocks are read at once, which is 32 MiB.
const WINDOW_BLOCKS: usize = 128;

/// A block of a tensor, and what stretches have of it.
struct Wanted<'a> {
    slice: &'a Landed,
    number: usize,
    /// Ranges of the block, each with its position among the sums.
    shares: Vec<(Range<usize>, u64)>,
}

impl Wanted<'_> {
    fn len(&self) -> usize {
        BLOCK.min(self.slice.info.bytes() - self.number * BLOCK)
    }
}

/// Blocks that are read together.
struct Window<'a> {
    check: &'a Check,
    sums: Sums,
    blocks: Vec<Wanted<'a>>,
    buffer: HostBuffer<u8>,
}

/// Sums that are laid out as the check's own, and are filled for the stretches that need them.
pub(super) fn sums(check: &Check) -> Result<Sums> {
    let mut stretches = check.stretches.iter().filter(|it| it.first_block.is_none()).peekable();
    if stretches.peek().is_none() {
        return Ok(Sums::default());
    }
    let buffer = check.device.alloc_host(WINDOW_BLOCKS * BLOCK)?;
    let mut window = Window { check, sums: check.new_sums(), blocks: Vec::new(), buffer };
    for stretch in stretches {
        let slice = &check.slices[stretch.slice];
        for (run, in_tensor) in slice.runs(stretch.bytes.clone()) {
            for share in cut_at(BLOCK, in_tensor.clone()) {
                let in_stretch =
                    run.in_slice + (share.start - in_tensor.start) - stretch.bytes.start;
                window.add(slice, share, stretch.position + in_stretch as u64)?;
            }
        }
    }
    window.flush()?;
    Ok(window.sums)
}

impl<'a> Window<'a> {
    /// Adds bytes of the slice's tensor that lie in one block.
    fn add(&mut self, slice: &'a Landed, bytes: Range<usize>, position: u64) -> Result<()> {
        let (number, start) = (bytes.start / BLOCK, bytes.start % BLOCK);
        let share = (start..start + bytes.len(), position);
        match self.blocks.last_mut() {
            Some(last) if std::ptr::eq(last.slice, slice) && last.number == number => {
                last.shares.push(share);
            }
            _ => {
                if self.blocks.len() == WINDOW_BLOCKS {
                    self.flush()?;
                }
                self.blocks.push(Wanted { slice, number, shares: vec![share] });
            }
        }
        Ok(())
    }

    /// Reads some of its blocks, each from the file that `file_of` gives.
    fn read(
        &mut self,
        indexes: Range<usize>,
        file_of: impl Fn(&Landed) -> RegisteredFile,
    ) -> Result<()> {
        let mut request = self.check.new_read();
        for index in indexes {
            let block = &self.blocks[index];
            let place = self.buffer.slice_mut(index * BLOCK..index * BLOCK + block.len())?;
            let offset = block.slice.info.offset() + (block.number * BLOCK) as u64;
            request.push(
                file_of(block.slice).exact_item(operand::destination(&place).operand, offset),
            );
        }
        self.check.device.engine.unordered.run_at_once(request)?.total().map(drop)
    }

    fn matches(&self, index: usize) -> Result<bool> {
        let block = &self.blocks[index];
        let bytes = &self.buffer.as_slice()?[index * BLOCK..][..block.len()];
        Ok(crc::of(bytes) == block.slice.checksums[block.number])
    }

    fn flush(&mut self) -> Result<()> {
        let checks = &self.check.device.engine.checks;
        self.read(0..self.blocks.len(), |slice| slice.file.clone())?;
        for index in 0..self.blocks.len() {
            if !self.matches(index)? {
                checks.note_reread();
                let uncached = |slice: &Landed| slice.file.with_cache_policy(CachePolicy::Bypass);
                self.read(index..index + 1, uncached)?;
                if !self.matches(index)? {
                    checks.note_failure();
                    let Wanted { slice, number, .. } = &self.blocks[index];
                    return Err(slice.info.mismatch(*number));
                }
            }
            let block = Readable::from(&self.buffer.as_slice()?[index * BLOCK..]);
            for (share, position) in &self.blocks[index].shares {
                self.sums.add(*position, block.slice(share.clone()));
            }
        }
        self.blocks.clear();
        Ok(())
    }
}
