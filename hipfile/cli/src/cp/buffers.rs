//! The device buffers of a copy. Files share them, so one large file has as many bytes in flight
//! as many small ones.
//!
//! Only a file that holds no buffer waits for one, so some file can always go on.

use anyhow::{Result, ensure};
use hipfile::{Device, DeviceBuffer};
use parking_lot::{Condvar, Mutex};

use super::plan::Plan;
use crate::DIRECT_BLOCK;

/// One is being read while another is written, and the third covers the gap between them.
const LOCAL_BUFFERS: usize = 3;
const LOCAL_CHUNK: usize = 64 << 20;

/// Where a request waits 30 ms and then gets 90 MB/s, this many chunks in flight carry 3 GB/s.
pub(super) const REMOTE_BUFFERS: usize = 64;
pub(super) const REMOTE_CHUNK: usize = 4 << 20;

pub(super) struct Buffers {
    /// The size of each.
    pub(super) chunk: usize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    free: Vec<DeviceBuffer<u8>>,
    is_closed: bool,
}

impl Buffers {
    /// Allocates no more than the plan can use.
    pub(super) fn new(gpu: &Device, plan: &Plan, chunk: Option<usize>) -> Result<Self> {
        let lengths = || plan.files().map(|file| file.len);
        let largest = chunk.unwrap_or(if plan.is_remote { REMOTE_CHUNK } else { LOCAL_CHUNK });
        let longest = lengths().max().unwrap_or(0).clamp(1, largest as u64) as usize;
        let chunk = longest.checked_next_multiple_of(DIRECT_BLOCK).unwrap_or(longest).min(largest);
        let count = if plan.is_remote {
            let chunks = lengths().map(|len| len.div_ceil(chunk as u64));
            let useful = chunks.fold(0, u64::saturating_add).min(REMOTE_BUFFERS as u64) as usize;
            useful.min(REMOTE_BUFFERS * REMOTE_CHUNK / chunk).max(LOCAL_BUFFERS)
        } else {
            LOCAL_BUFFERS
        };
        let free = (0..count).map(|_| gpu.alloc(chunk)).collect::<Result<_, _>>()?;
        let state = Mutex::new(State { free, is_closed: false });
        Ok(Self { chunk, state, changed: Condvar::new() })
    }

    /// Takes a buffer if one is free.
    pub(super) fn try_take(&self) -> Result<Option<DeviceBuffer<u8>>> {
        self.state.lock().take()
    }

    /// Waits for a buffer. The caller must hold none.
    pub(super) fn take(&self) -> Result<DeviceBuffer<u8>> {
        let mut state = self.state.lock();
        loop {
            match state.take()? {
                Some(buffer) => return Ok(buffer),
                None => self.changed.wait(&mut state),
            }
        }
    }

    pub(super) fn give_back(&self, buffer: DeviceBuffer<u8>) {
        self.state.lock().free.push(buffer);
        self.changed.notify_one();
    }

    /// Makes every taking fail. A file that has failed never gives its buffers back.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }
}

impl State {
    fn take(&mut self) -> Result<Option<DeviceBuffer<u8>>> {
        ensure!(!self.is_closed, "the copy of another file has failed");
        Ok(self.free.pop())
    }
}
