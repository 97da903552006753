//! Reads objects from start to end into host memory, far enough ahead to hide a server's latency.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hipfile::{Completion, Device, HostBuffer, RegisteredFile, Result};

use super::buffers::{REMOTE_BUFFERS, REMOTE_CHUNK};

/// The downloads that run at once divide [`REMOTE_BUFFERS`] chunks between them.
pub(super) struct Downloads {
    gpu: Device,
    running: AtomicUsize,
}

impl Downloads {
    pub(super) fn new(gpu: &Device) -> Self {
        Self { gpu: gpu.clone(), running: AtomicUsize::new(0) }
    }

    pub(super) fn start(&self, object: &RegisteredFile) -> Result<Download<'_>> {
        let len = object.len()?;
        self.running.fetch_add(1, Relaxed);
        Ok(Download { all: self, object: object.clone(), len, asked: 0, ahead: VecDeque::new() })
    }
}

pub(super) struct Download<'a> {
    all: &'a Downloads,
    object: RegisteredFile,
    len: u64,
    /// The end of the last chunk that has been asked for.
    asked: u64,
    ahead: VecDeque<Chunk>,
}

struct Chunk {
    /// It is taken when the reader comes to this chunk.
    read: Option<Completion>,
    bytes: HostBuffer<u8>,
    /// How many of them the reader has had.
    given: usize,
}

impl Download<'_> {
    fn ask_ahead(&mut self) -> Result<()> {
        let share = REMOTE_BUFFERS.div_ceil(self.all.running.load(Relaxed));
        while self.ahead.len() < share && self.asked < self.len {
            let len = (self.len - self.asked).min(REMOTE_CHUNK as u64);
            let mut bytes = self.all.gpu.alloc_host(len as usize)?;
            let read = self.object.read_exact_at_background(&mut bytes, self.asked)?;
            self.ahead.push_back(Chunk { read: Some(read.cancel_on_drop()), bytes, given: 0 });
            self.asked += len;
        }
        Ok(())
    }
}

impl Read for Download<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.ask_ahead()?;
        let Some(chunk) = self.ahead.front_mut() else { return Ok(0) };
        chunk.read.take().map(Completion::wait).transpose()?;
        let count = (&chunk.bytes.as_slice()?[chunk.given..]).read(into)?;
        chunk.given += count;
        if chunk.given == chunk.bytes.len() {
            self.ahead.pop_front();
        }
        Ok(count)
    }
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        self.all.running.fetch_sub(1, Relaxed);
    }
}
