//! The workers' side of the [protocol](super::protocol): which piece may start, and when the stream
//! is released.
//!
//! It is generic over its lock and its atomics, so that loom can run this very code.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire};

use super::assigner::Assigner;
use super::protocol::{Flow, Protocol};

/// An atomic `u64`.
#[allow(missing_docs)]
pub trait Atomic {
    fn load(&self, order: Ordering) -> u64;
    fn fetch_max(&self, value: u64, order: Ordering) -> u64;
}

impl Atomic for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_max(value, order)
    }
}

/// A mutex around a job's [`HandoverState`].
#[allow(missing_docs)]
pub trait Lock {
    fn new(state: HandoverState) -> Self;
    fn with<T>(&self, change: impl FnOnce(&mut HandoverState) -> T) -> T;
}

impl Lock for parking_lot::Mutex<HandoverState> {
    fn new(state: HandoverState) -> Self {
        Self::new(state)
    }

    fn with<T>(&self, change: impl FnOnce(&mut HandoverState) -> T) -> T {
        change(&mut self.lock())
    }
}

/// A lane's words.
#[derive(Debug)]
pub struct Words<'a, A> {
    /// The stream writes it.
    pub reached: &'a A,
    /// The stream waits on it.
    pub released: &'a A,
    /// Stands in for signals that a failed stream will never give.
    pub floor: &'a A,
}

impl<A: Atomic> Words<'_, A> {
    /// How far the stream has come. What it copied before that is visible to the caller.
    pub fn progress(&self) -> u64 {
        self.reached.load(Acquire).max(self.floor.load(Acquire))
    }

    /// Acts as if the stream had reached `value`. It must have no entry left before that.
    pub fn skip_to(&self, value: u64) {
        self.floor.fetch_max(value, AcqRel);
    }
}

/// Which of a job's pieces have been assigned, and which have ended.
#[derive(Debug)]
pub struct HandoverState {
    assigner: Assigner,
    /// For each chunk, its pieces that have not ended.
    unended: Vec<u32>,
    /// How many chunks, from the first on, have ended whole.
    whole_chunks: usize,
    is_settled: bool,
}

/// A piece that a worker may run.
#[derive(Clone, Copy, Debug)]
pub struct Assigned {
    /// Its index.
    pub piece: usize,
    /// Whether the job has no more to assign.
    pub is_last: bool,
}

/// One job's hand-over.
#[derive(Debug)]
pub struct Handover<L> {
    /// The values that the job's words take.
    pub protocol: Protocol,
    state: L,
}

impl<L: Lock> Handover<L> {
    /// For a job none of whose pieces has started.
    pub fn new(protocol: Protocol) -> Self {
        let shape = protocol.shape;
        // A file is written best from its start to its end.
        let places = if shape.flow == Flow::Read { shape.places() } else { 1 };
        let state = HandoverState {
            assigner: Assigner::new(shape.pieces, places),
            unended: (0..shape.chunks()).map(|chunk| shape.pieces_of(chunk).len() as u32).collect(),
            whole_chunks: 0,
            is_settled: false,
        };
        Self { protocol, state: L::new(state) }
    }

    /// A piece for `worker`, if the stream has opened one that is ready to run.
    pub fn assign(
        &self,
        words: &Words<'_, impl Atomic>,
        worker: usize,
        is_ready: impl Fn(usize) -> bool,
    ) -> Option<Assigned> {
        let shape = self.protocol.shape;
        let reached = words.progress();
        self.state.with(|state| {
            // This limit only matters once a failed stream's signals have been skipped.
            let chunks_with_a_slot = state.whole_chunks + shape.slots;
            let is_open = |piece| {
                let chunk = piece / shape.per_chunk;
                reached >= self.protocol.opens(chunk) && chunk < chunks_with_a_slot
            };
            let piece = state.assigner.assign(worker, is_open, is_ready)?;
            Some(Assigned { piece, is_last: state.assigner.is_done() })
        })
    }

    /// Ends a piece, and says whether that has released the stream further. After the last piece,
    /// `settle` is called before the stream is released.
    ///
    /// Chunks are released in order, and only whole: a straggler must never land in a slot that
    /// has passed to another chunk.
    pub fn end_piece(
        &self,
        words: &Words<'_, impl Atomic>,
        piece: usize,
        settle: impl FnOnce(),
    ) -> bool {
        let shape = self.protocol.shape;
        let risen_to = self.state.with(|state| {
            state.unended[piece / shape.per_chunk] -= 1;
            let more =
                state.unended[state.whole_chunks..].iter().take_while(|left| **left == 0).count();
            state.whole_chunks += more;
            (more > 0).then_some(state.whole_chunks)
        });
        let Some(whole_chunks) = risen_to else { return false };
        if whole_chunks == shape.chunks() {
            settle();
            self.state.with(|state| state.is_settled = true);
        }
        words.released.fetch_max(self.protocol.released(whole_chunks), AcqRel);
        true
    }

    /// Whether the stream, which has come to `reached`, has opened a piece that no worker has been
    /// given. The workers then go on without a wake-up.
    pub fn has_open_piece(&self, reached: u64) -> bool {
        let shape = self.protocol.shape;
        let next = self.state.with(|state| state.assigner.oldest());
        next < shape.pieces && reached >= self.protocol.opens(next / shape.per_chunk)
    }

    /// Whether the workers and the stream, which has come to `reached`, have both finished.
    pub fn has_ended(&self, reached: u64) -> bool {
        reached >= self.protocol.end() && self.state.with(|state| state.is_settled)
    }
}
