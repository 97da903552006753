//! Queues the copies between staging memory and device memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::error::Result;
use crate::gpu::{Gpu, Staging};
use crate::plan::Extent;
use crate::runtime::{RawCopy, RawStream, Way};

/// Bytes that are contiguous both in a block of staging memory and on the device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    /// From the start of the block.
    pub(super) staged_at: usize,
    pub(super) address: usize,
    pub(super) len: usize,
}

/// A list of segments, with neighbours joined.
#[derive(Debug, Default)]
pub(super) struct Segments(Vec<Segment>);

impl Segments {
    /// Adds the first `len` bytes of an extent whose piece is staged at `base` in its block.
    pub(super) fn push(&mut self, base: usize, extent: &Extent, len: usize) {
        let next =
            Segment { staged_at: base + extent.staged_at as usize, address: extent.address, len };
        match self.0.last_mut() {
            _ if len == 0 => {}
            Some(last)
                if (last.staged_at + last.len, last.address + last.len)
                    == (next.staged_at, next.address) =>
            {
                last.len += len;
            }
            _ => self.0.push(next),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Debug)]
pub(super) struct Copier {
    gpu: Arc<Gpu>,
}

impl Copier {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu) }
    }

    /// # Safety
    /// The stream is live, and both ends of each segment stay valid until it has run the copies.
    pub(super) unsafe fn enqueue(
        &self,
        stream: RawStream,
        way: Way,
        block: &Staging,
        segments: &Segments,
    ) -> Result<()> {
        segments.0.iter().try_for_each(|&Segment { staged_at, address, len }| {
            let staged = block.address() + staged_at;
            let (to, from) =
                if way == Way::ToDevice { (address, staged) } else { (staged, address) };
            // SAFETY: passed on from the caller.
            unsafe { self.gpu.driver().copy(stream, RawCopy { way, to, from, len }) }
        })
    }
}
