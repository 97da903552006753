//! Reads and checks any number of tensors, of any size, in a fixed amount of host memory.

use std::collections::VecDeque;
use std::ops::Range;

use hipfile_core::base::cancel;
use hipfile_core::base::crc::BLOCK;

use super::LoadPlan;
use super::catalog::Stored;
use crate::{CachePolicy, Completion, Device, HostBuffer, Result};

/// It is whole blocks, so a tensor that is cut at its multiples is checked in full.
pub(super) const WINDOW_BYTES: usize = 128 * BLOCK;

/// This many are read at once, which keeps a disk or a network busy.
const WINDOWS: usize = 8;

/// Bytes of one tensor, and their place in a window.
#[derive(Clone, Debug)]
pub(super) struct Piece<'a> {
    pub(super) tensor: Stored<'a>,
    /// Which of the walk's tensors that is.
    pub(super) index: usize,
    pub(super) bytes: Range<usize>,
    pub(super) at: usize,
}

/// Pieces of one model, which are read together.
pub(super) struct Window<'a> {
    pub(super) pieces: Vec<Piece<'a>>,
    pub(super) buffer: HostBuffer<u8>,
}

impl Window<'_> {
    /// Starts reading some of its pieces.
    pub(super) fn start(&mut self, pieces: Range<usize>) -> Result<Completion> {
        let mut plan = LoadPlan::new(self.pieces[0].tensor.model, &self.buffer.device());
        plan.set_cache_policy(CachePolicy::NoReuse);
        let all = self.buffer.slice_mut(..)?;
        for Piece { tensor, bytes, at, .. } in &self.pieces[pieces] {
            plan.read_bytes(tensor.info, bytes.clone(), all.slice(*at..at + bytes.len())?)?;
        }
        Ok(plan.run_background()?.cancel_on_drop())
    }
}

/// Waits for a read, unless this thread's work is cancelled.
pub(super) fn wait(read: &Completion) -> Result<()> {
    loop {
        if let Some(result) = read.wait_timeout(cancel::PERIOD) {
            return result.map(drop);
        }
        cancel::check()?;
    }
}

/// Gives `visit` each window in turn, with the result of its read.
pub(super) fn walk<'a>(
    device: &Device,
    tensors: &[Stored<'a>],
    mut visit: impl FnMut(&mut Window<'a>, Result<()>) -> Result<()>,
) -> Result<()> {
    let mut groups = groups(tensors).into_iter();
    let mut started = VecDeque::new();
    let mut spare = None;
    loop {
        while started.len() < WINDOWS
            && let Some(pieces) = groups.next()
        {
            let buffer = spare.take().map_or_else(|| device.alloc_host(WINDOW_BYTES), Ok)?;
            let mut window = Window { pieces, buffer };
            started.push_back((window.start(0..window.pieces.len()), window));
        }
        let Some((read, mut window)) = started.pop_front() else { return Ok(()) };
        visit(&mut window, read.and_then(|read| wait(&read)))?;
        spare = Some(window.buffer);
    }
}

/// The pieces of each window.
fn groups<'a>(tensors: &[Stored<'a>]) -> Vec<Vec<Piece<'a>>> {
    let page = rustix::param::page_size();
    let mut groups: Vec<Vec<Piece<'_>>> = Vec::new();
    for (index, &tensor) in tensors.iter().enumerate() {
        let mut start = 0;
        while start < tensor.info.bytes() {
            let last = groups.last().and_then(|group| group.last());
            let last = last.filter(|last| std::ptr::eq(last.tensor.model, tensor.model));
            let used = last.map_or(WINDOW_BYTES, |last| last.at + last.bytes.len());
            let is_full = used + page + BLOCK > WINDOW_BYTES;
            let used = if is_full { 0 } else { used };
            if is_full {
                groups.push(Vec::new());
            }
            // Direct I/O needs the bytes to lie in their pages as they do in the file.
            let at = used + (tensor.info.offset() as usize).wrapping_sub(used) % page;
            let room = (WINDOW_BYTES - at) / BLOCK * BLOCK;
            let bytes = start..tensor.info.bytes().min(start + room);
            start = bytes.end;
            groups.last_mut().expect("there is a group").push(Piece { tensor, index, bytes, at });
        }
    }
    groups
}
