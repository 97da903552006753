//! The plainest fast way to stage a cached file, against which ours is measured: each thread
//! calls `pread` into two pinned slots in turn, and queues a copy of each.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use hipfile::{Device, DeviceBuffer, PinnedBuffer, Stream};

use super::driver;
use crate::harness::{Queue, in_parallel};

const SLOT: usize = 2 << 20;

/// How much of the file a thread takes at a time.
const SHARE: usize = 4 * SLOT;

/// Each has a stream of its own, so that waiting for one's copy leaves the other's running.
struct Slot {
    memory: PinnedBuffer<u8>,
    stream: Stream,
}

pub(super) struct Probe {
    threads: Vec<[Slot; 2]>,
}

impl Probe {
    pub(super) fn new(gpu: &Device, threads: usize) -> Result<Self> {
        let slot = || anyhow::Ok(Slot { memory: gpu.alloc_pinned(SLOT)?, stream: gpu.stream()? });
        let threads = (0..threads).map(|_| Ok([slot()?, slot()?])).collect::<Result<_>>()?;
        Ok(Self { threads })
    }

    /// Fills `to` from the start of `file`.
    ///
    /// # Safety
    /// No other work is using `to`.
    pub(super) unsafe fn read(&mut self, file: &File, to: &DeviceBuffer<u8>) -> Result<()> {
        let queue = |slots: &mut [Slot; 2], shares: Queue<'_, usize>| {
            driver::make_current(&to.device())?;
            let offsets = shares.flat_map(|start| (start..start + SHARE).step_by(SLOT));
            for (turn, at) in offsets.take_while(|at| *at < to.len()).enumerate() {
                let Slot { memory, stream } = &mut slots[turn % 2];
                driver::wait(stream)?;
                let bytes = &mut memory.as_mut_slice()?[..SLOT.min(to.len() - at)];
                file.read_exact_at(bytes, at as u64)?;
                // SAFETY: this thread alone has this range, and the stream is waited for before
                // the slot is filled again and before `read` returns.
                unsafe { driver::queue_upload(to.slice(at..)?, bytes, stream) }?;
            }
            anyhow::Ok(())
        };
        in_parallel(&mut self.threads, (0..to.len()).step_by(SHARE), |slots, shares| {
            let queued = queue(slots, shares);
            queued.and(driver::wait(&slots[0].stream)).and(driver::wait(&slots[1].stream))
        })
    }
}
