//! Work that passes through scratch memory in *rounds*, each of which fits one buffer.

use std::collections::VecDeque;
use std::ops::Range;

use hipfile_core::engine::Handle;

use super::destination::OwnedDestination;
use super::reads::TENSOR_ALIGN;
use crate::{Device, Result, Stream};

/// One round is read while the other is used.
pub(super) const ROUNDS_AT_ONCE: usize = 2;

/// Parts of the work, each with its place in the buffer.
pub(super) type Round<Part> = Vec<(Part, Range<usize>)>;

/// Where the next part would start.
pub(super) fn used_bytes<Part>(round: &Round<Part>) -> usize {
    round.last().map_or(0, |(_, place)| place.end.next_multiple_of(TENSOR_ALIGN))
}

/// The size of a buffer that each of `rounds` fits in.
pub(super) fn largest_bytes<Part>(rounds: &[Round<Part>]) -> usize {
    rounds.iter().map(used_bytes).max().unwrap_or(0)
}

/// Puts `parts` in rounds of up to `capacity` bytes, in order. No part is larger, and no round is empty.
pub(super) fn cut<Part>(
    parts: impl IntoIterator<Item = Part>,
    capacity: usize,
    size: impl Fn(&Part) -> usize,
) -> Vec<Round<Part>> {
    let mut rounds: Vec<Round<Part>> = Vec::new();
    for part in parts {
        let len = size(&part);
        match rounds.last_mut().filter(|last| used_bytes(last) + len <= capacity) {
            Some(last) => last.push((part, used_bytes(last)..used_bytes(last) + len)),
            None => rounds.push(vec![(part, 0..len)]),
        }
    }
    rounds
}

/// Has `read` start each round in its share of `scratch`, and gives it to `consume` once it is there.
pub(super) fn run<Part>(
    rounds: &[Round<Part>],
    scratch: &OwnedDestination,
    read: impl Fn(&Round<Part>, &OwnedDestination) -> Result<Handle>,
    consume: impl Fn(&Round<Part>, &OwnedDestination) -> Result<()>,
) -> Result<()> {
    let len = scratch.bytes().size() / ROUNDS_AT_ONCE;
    let buffers: [_; ROUNDS_AT_ONCE] =
        std::array::from_fn(|index| scratch.part(index * len..(index + 1) * len));
    let mut to_read = rounds.iter().zip(buffers.iter().cycle());
    let to_consume = to_read.clone();
    let mut reads = Started::default();
    for (round, buffer) in to_consume {
        for (round, buffer) in to_read.by_ref().take(ROUNDS_AT_ONCE - reads.len()) {
            reads.push(read(round, buffer)?);
        }
        reads.finish_oldest()?;
        consume(round, buffer)?;
    }
    Ok(())
}

/// Requests under way, the oldest first. Once this is dropped, none of their bytes can move.
#[derive(Default)]
pub(super) struct Started(VecDeque<Handle>);

impl Started {
    pub(super) fn push(&mut self, request: Handle) {
        self.0.push_back(request);
    }

    /// One handle for them all, which are in the background or on `stream`.
    pub(super) fn join(mut self, device: &Device, stream: Option<&Stream>) -> Handle {
        let stream = stream.map(|stream| &*stream.inner);
        device.engine.unordered.join(self.0.drain(..).collect(), stream)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn finish_oldest(&mut self) -> Result<()> {
        self.0.pop_front().map_or(Ok(()), |request| request.wait().total().map(drop))
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.0.iter().for_each(Handle::cancel);
        self.0.drain(..).for_each(Handle::abandon);
    }
}
