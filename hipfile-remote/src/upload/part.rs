//! One part's bytes, and the buffers that parts reuse.

use std::sync::{Arc, Weak};

use hipfile_core::base::Readable;
use hipfile_core::base::error::Result;
use hipfile_core::base::region::Pages;
use parking_lot::Mutex;

/// The pages of an upload's parts that have been sent. Faulting new ones in takes longer than filling them.
#[derive(Default)]
pub(super) struct Spares(Arc<Mutex<Vec<Pages>>>);

/// More than this many are not needed to keep the writer busy.
const MOST_SPARES: usize = 4;

impl Spares {
    /// An empty part with room for `size` bytes, a whole number of pages.
    pub(super) fn new_part(&self, size: usize) -> Result<Part> {
        let spare = self.0.lock().pop().filter(|pages| pages.as_ref().len() == size);
        let pages = spare.map_or_else(|| Pages::new(size), Ok)?;
        Ok(Part { pages: Some(pages), len: 0, spares: Arc::downgrade(&self.0) })
    }
}

pub(super) struct Part {
    /// It is only `None` during the drop.
    pages: Option<Pages>,
    len: usize,
    spares: Weak<Mutex<Vec<Pages>>>,
}

impl Part {
    fn buffer(&self) -> &[u8] {
        self.pages.as_ref().map_or(&[], AsRef::as_ref)
    }

    pub(super) fn is_full(&self) -> bool {
        self.len == self.buffer().len()
    }

    /// Adds as many of `bytes` from `start` on as fit, and says how many that was.
    pub(super) fn fill(&mut self, bytes: Readable<'_>, start: usize) -> usize {
        let Some(pages) = &mut self.pages else { return 0 };
        let free = &mut pages.as_mut()[self.len..];
        let count = free.len().min(bytes.size() - start);
        bytes.copy_to_slice(start..start + count, &mut free[..count]);
        self.len += count;
        count
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.buffer()[..self.len]
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let Some(spares) = self.spares.upgrade() else { return };
        let mut spares = spares.lock();
        if spares.len() < MOST_SPARES {
            spares.extend(self.pages.take());
        }
    }
}
