//! The buffers that stored tiles are decoded from. There are as many as threads have used at once.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::error::Result;
use crate::device::{Gpu, Memory, Place};
use crate::order::Buffer;

/// The size of each. It has enough tiles to give each of a large GPU's processors one.
pub const WORK_BYTES: usize = 32 << 20;

/// Buffers that are free, each with the place that it was asked for in.
#[derive(Debug)]
pub struct Workspace {
    gpu: Arc<Gpu>,
    free: Mutex<Vec<(Place, Arc<Buffer>)>>,
}

impl Workspace {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), free: Mutex::default() }
    }

    /// Gives `work` a buffer to itself. No byte of it may move once that has returned.
    pub fn with<T>(&self, place: Place, work: impl FnOnce(&Arc<Buffer>) -> Result<T>) -> Result<T> {
        let free = self.free.lock().extract_if(.., |(its, _)| *its == place).next();
        let buffer = match free {
            Some((_, buffer)) => buffer,
            None => Buffer::new(Memory::scratch(&self.gpu, WORK_BYTES, place)?),
        };
        let result = work(&buffer);
        self.free.lock().push((place, buffer));
        result
    }
}
