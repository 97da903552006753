//! The plain reader and writer, which ours are measured against: threads that take the blocks of
//! a file from one queue, and move each with one blocking call.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use hipfile::{Device, HostBuffer};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tuning {
    pub threads: usize,
    /// The bytes of one request.
    pub block: usize,
}

impl Tuning {
    /// Each count of threads with each size of block.
    pub fn grid(threads: &[usize], blocks: &[usize]) -> Vec<Self> {
        let with_block = |&block| threads.iter().map(move |&threads| Self { threads, block });
        blocks.iter().flat_map(with_block).collect()
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} KiB", self.threads, self.block >> 10)
    }
}

/// Cuts `0..len` into blocks, of which the last may be shorter.
pub fn blocks(len: usize, block: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(block).map(move |start| start..len.min(start + block))
}

/// One thread's descriptor and memory. The memory suits `O_DIRECT`, and is in huge pages where it
/// is large enough, since a disk is faster with them.
pub struct Worker {
    pub file: File,
    memory: HostBuffer<u8>,
}

impl Worker {
    pub fn new(host: &Device, file: File, len: usize) -> Result<Self> {
        let mut memory = host.alloc_host(len)?;
        memory.as_mut_slice()?.fill(0x5a);
        Ok(Self { file, memory })
    }

    /// Reads these ranges of the file into the worker's memory, end to end, and returns them.
    pub fn read(&mut self, ranges: impl IntoIterator<Item = Range<usize>>) -> Result<&[u8]> {
        let memory = self.memory.as_mut_slice()?;
        let mut end = 0;
        for range in ranges {
            self.file.read_exact_at(&mut memory[end..][..range.len()], range.start as u64)?;
            end += range.len();
        }
        Ok(&memory[..end])
    }

    /// Writes the worker's memory to this range of the file.
    pub fn write(&self, range: Range<usize>) -> Result<()> {
        Ok(self.file.write_all_at(&self.memory.as_slice()?[..range.len()], range.start as u64)?)
    }
}
