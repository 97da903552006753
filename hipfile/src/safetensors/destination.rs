//! Memory that a plan fills, kept without a borrow so that other threads can go on with it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use hipfile_core::device::Memory;
use hipfile_core::engine::Engine;
use hipfile_core::order::{self, Buffer, ViewMut};

use crate::view::{OwnedView, View};
use crate::{Destination, operand};

/// It must not be used once the plan's claim on the memory, or its borrow, has ended.
#[derive(Debug)]
pub(super) struct OwnedDestination(OwnedView);

impl OwnedDestination {
    pub(super) fn of<'a>(destination: &impl Destination<'a>) -> Self {
        Self(OwnedView::of(operand::view(destination)))
    }

    /// All of `memory`, which belongs to `engine`'s device.
    pub(super) fn whole(engine: &Arc<Engine>, memory: Memory) -> Self {
        Self(OwnedView::whole(engine, memory))
    }

    /// The same for a buffer that the engine has lent to us.
    pub(super) fn of_buffer(engine: &Arc<Engine>, buffer: &Arc<Buffer>) -> Self {
        Self(OwnedView::of(View { engine, bytes: order::View::new(buffer) }))
    }

    /// The same bytes, to be read.
    pub(super) fn as_source(&self) -> OwnedView {
        OwnedView::of(self.0.view())
    }

    /// The bytes in `range`, which must lie inside it.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        Self(OwnedView::of(View { bytes: *self.bytes().part(range), ..self.0.view() }))
    }

    pub(super) fn bytes(&self) -> ViewMut<'_> {
        // SAFETY: it is our own or was given as a destination, and no reference to it is made while
        // the plan has it.
        unsafe { self.0.view().bytes.assume_writable() }
    }
}
