//! A buffer's bytes together with the engine that serves them. The core's own views have none.

use std::ops::{Deref, Range};
use std::sync::Arc;

use hipfile_core::base::heap;
use hipfile_core::device::Memory;
use hipfile_core::engine::Engine;
use hipfile_core::order::{self, Buffer, ViewMut};

use crate::Result;

#[derive(Clone, Copy, Debug)]
pub(crate) struct View<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) bytes: order::View<'a>,
}

impl<'a> View<'a> {
    /// A part of this view, in elements of `size` bytes.
    #[inline]
    pub(crate) fn slice(self, elements: Range<u128>, size: usize) -> Result<Self> {
        Ok(Self { bytes: self.bytes.slice(elements, size)?, ..self })
    }

    /// The bytes of a device buffer or slice, which anyone may write.
    #[inline]
    pub(crate) fn device_bytes(self) -> ViewMut<'a> {
        self.bytes.on_device().expect("a device buffer is not host memory")
    }
}

impl<'a> Deref for View<'a> {
    type Target = order::View<'a>;

    #[inline]
    fn deref(&self) -> &order::View<'a> {
        &self.bytes
    }
}

/// A [`View`] that owns its handles.
#[derive(Debug)]
pub(crate) struct OwnedView {
    engine: Arc<Engine>,
    buffer: Arc<Buffer>,
    /// Counted from the allocation's start.
    bytes: Range<usize>,
}

impl OwnedView {
    /// All of `memory`, which belongs to `engine`'s device.
    pub(crate) fn whole(engine: &Arc<Engine>, memory: Memory) -> Self {
        let size = memory.addresses().len();
        Self { engine: Arc::clone(engine), buffer: Buffer::new(memory), bytes: 0..size }
    }

    pub(crate) fn of(view: View<'_>) -> Self {
        let start = view.address() - view.buffer().memory().addresses().start;
        Self {
            engine: Arc::clone(view.engine),
            buffer: Arc::clone(view.buffer()),
            bytes: start..start + view.size(),
        }
    }

    /// Cuts the view into parts of `size` bytes, which is not 0, and gives each to `wrap`. The parts
    /// do not overlap, and the last may be shorter.
    pub(crate) fn into_parts<P>(self, size: usize, wrap: impl Fn(Self) -> P) -> Result<Vec<P>> {
        let Self { engine, buffer, bytes } = self;
        let mut parts = heap::vec_for(bytes.len().div_ceil(size), "list a buffer's blocks")?;
        for start in bytes.clone().step_by(size) {
            let bytes = start..bytes.end.min(start.saturating_add(size));
            parts.push(wrap(Self {
                engine: Arc::clone(&engine),
                buffer: Arc::clone(&buffer),
                bytes,
            }));
        }
        Ok(parts)
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        View { engine: &self.engine, bytes: order::View::new(&self.buffer) }
            .slice(self.bytes.start as u128..self.bytes.end as u128, 1)
            .expect("the range was taken from a view of this buffer")
    }
}
