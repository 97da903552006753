//! The hand-over between a stream and the workers, as pure arithmetic.
//!
//! They share two words that only ever rise. The stream writes `reached`, and waits on `released`,
//! which workers write. A job is a number of chunks, each one slot's worth, that take turns in a
//! ring's slots.

use std::ops::Range;

/// What a job does with its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Workers fill a slot, and the stream drains it.
    Read,
    /// The stream fills a slot, and workers drain it. A job with no slots is one such chunk, for
    /// which the stream copies nothing.
    Write,
}

/// An entry on the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Store this in `reached`.
    Signal(u64),
    /// Wait until `released` is at least this.
    Wait(u64),
    /// Copy a chunk between its slot and the device.
    Copy(usize),
    /// Fill a read's slot with what the device now holds, for the bytes that the file may turn
    /// out not to have. Copying those back then changes nothing.
    Prime(usize),
}

/// How a job's pieces lie in its ring.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// What it does with them.
    pub flow: Flow,
    /// How many pieces it has: at least one.
    pub pieces: usize,
    /// How many of them make a chunk.
    pub per_chunk: usize,
    /// How many slots the chunks take turns in.
    pub slots: usize,
}

impl Shape {
    /// For a job with no ring.
    pub fn unstaged(pieces: usize) -> Self {
        Self { flow: Flow::Write, pieces, per_chunk: pieces, slots: 1 }
    }

    /// How many chunks there are.
    pub fn chunks(&self) -> usize {
        self.pieces.div_ceil(self.per_chunk)
    }

    /// The indexes of a chunk's pieces.
    pub fn pieces_of(&self, chunk: usize) -> Range<usize> {
        let first = chunk * self.per_chunk;
        first..self.pieces.min(first + self.per_chunk)
    }

    /// How many pieces the ring holds at once.
    pub fn places(&self) -> usize {
        self.per_chunk * self.slots
    }

    /// Which of those places a piece has.
    pub fn place_of(&self, piece: usize) -> usize {
        piece % self.places()
    }
}

/// What the two words hold.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Values {
    pub reached: u64,
    pub released: u64,
}

/// One job's share of the words' values.
#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    /// The job.
    pub shape: Shape,
    /// The words once the job before this one has ended.
    pub before: Values,
}

impl Protocol {
    /// `reached` once the stream's earlier work has ended. Only a job that then waits for another
    /// stream's ring signals this very value.
    pub fn arrival(&self) -> u64 {
        self.before.reached + 1
    }

    /// `reached` once workers may start on `chunk`.
    pub fn opens(&self, chunk: usize) -> u64 {
        let passed = match self.shape.flow {
            Flow::Read => (chunk + 1).saturating_sub(self.shape.slots),
            Flow::Write => chunk,
        };
        self.arrival() + 1 + passed as u64
    }

    /// `released` once workers have finished the first `chunks` chunks.
    pub fn released(&self, chunks: usize) -> u64 {
        self.before.released + chunks as u64
    }

    /// `reached` once the stream has run the job's last entry, and will not touch its memory again.
    pub fn end(&self) -> u64 {
        self.opens(0) + self.shape.chunks() as u64
    }

    /// The words once this job has ended.
    pub fn after(&self) -> Values {
        Values { reached: self.end(), released: self.released(self.shape.chunks()) }
    }

    /// The entries to queue, in order.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::with_capacity(4 * self.shape.chunks() + 2);
        match self.shape.flow {
            Flow::Read => self.add_read_steps(&mut steps),
            Flow::Write => self.add_write_steps(&mut steps),
        }
        steps
    }

    fn add_read_steps(&self, steps: &mut Vec<Step>) {
        let chunks = self.shape.chunks();
        steps.extend((0..self.shape.slots.min(chunks)).map(Step::Prime));
        steps.push(Step::Signal(self.opens(0)));
        for chunk in 0..chunks {
            steps.extend([Step::Wait(self.released(chunk + 1)), Step::Copy(chunk)]);
            // Only a signal that opens a chunk, and the last one, tell anyone anything.
            let next_in_slot = chunk + self.shape.slots;
            if next_in_slot < chunks {
                steps.extend([Step::Prime(next_in_slot), Step::Signal(self.opens(next_in_slot))]);
            }
        }
        steps.push(Step::Signal(self.end()));
    }

    fn add_write_steps(&self, steps: &mut Vec<Step>) {
        let chunks = self.shape.chunks();
        for chunk in 0..chunks {
            if let Some(last_in_slot) = chunk.checked_sub(self.shape.slots) {
                steps.push(Step::Wait(self.released(last_in_slot + 1)));
            }
            steps.extend([Step::Copy(chunk), Step::Signal(self.opens(chunk))]);
        }
        steps.extend([Step::Wait(self.released(chunks)), Step::Signal(self.end())]);
    }
}
