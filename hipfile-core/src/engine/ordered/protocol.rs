//! The hand-over between a stream and the workers, as pure arithmetic.
//!
//! They share two words that only ever rise. The stream writes `reached`, and waits on `released`,
//! which workers write. A job is a number of chunks, each one slot's worth, that take turns in a
//! ring's slots.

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

/// One job's share of the words' values.
#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    /// What it does.
    pub flow: Flow,
    /// How many chunks it has: at least one.
    pub chunks: usize,
    /// How many slots they take turns in.
    pub slots: usize,
    /// The value of `reached` once the job before this one has ended.
    pub reached_before: u64,
    /// The same for `released`.
    pub released_before: u64,
}

impl Protocol {
    /// `reached` once the stream's earlier work has ended. Only a job that then waits for another
    /// stream's ring signals this very value.
    pub fn arrival(&self) -> u64 {
        self.reached_before + 1
    }

    /// `reached` once workers may start on `chunk`.
    pub fn opens(&self, chunk: usize) -> u64 {
        let passed = match self.flow {
            Flow::Read => (chunk + 1).saturating_sub(self.slots),
            Flow::Write => chunk,
        };
        self.arrival() + 1 + passed as u64
    }

    /// Whether workers may start on `chunk`. The second test only matters once a failed stream's
    /// signals have been skipped.
    pub fn is_open(&self, chunk: usize, reached: u64, progress: &Progress) -> bool {
        reached >= self.opens(chunk) && chunk < progress.whole + self.slots
    }

    /// `released` once workers have finished the first `chunks` chunks.
    pub fn released(&self, chunks: usize) -> u64 {
        self.released_before + chunks as u64
    }

    /// `reached` once the stream has run the job's last entry, and will not touch its memory again.
    pub fn end(&self) -> u64 {
        self.opens(0) + self.chunks as u64
    }

    /// The entries to queue, in order.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::with_capacity(4 * self.chunks + 2);
        match self.flow {
            Flow::Read => {
                steps.extend((0..self.slots.min(self.chunks)).map(Step::Prime));
                steps.push(Step::Signal(self.opens(0)));
                for chunk in 0..self.chunks {
                    let next = chunk + self.slots;
                    steps.extend([Step::Wait(self.released(chunk + 1)), Step::Copy(chunk)]);
                    steps.extend((next < self.chunks).then_some(Step::Prime(next)));
                    // Only the last signal, and one that opens a chunk, tell anyone anything.
                    steps.extend(
                        (next < self.chunks || chunk + 1 == self.chunks)
                            .then_some(Step::Signal(self.opens(next))),
                    );
                }
            }
            Flow::Write => {
                for chunk in 0..self.chunks {
                    steps.extend(
                        chunk
                            .checked_sub(self.slots)
                            .map(|last| Step::Wait(self.released(last + 1))),
                    );
                    steps.extend([Step::Copy(chunk), Step::Signal(self.opens(chunk))]);
                }
                steps.extend([Step::Wait(self.released(self.chunks)), Step::Signal(self.end())]);
            }
        }
        steps
    }
}

/// Which of a job's pieces have ended. Chunks are released in order, and only whole: a straggler
/// must never land in a slot that has passed to another chunk.
#[derive(Debug)]
pub struct Progress {
    /// For each chunk, its pieces that have not ended.
    left: Vec<u32>,
    whole: usize,
}

impl Progress {
    /// For `pieces` pieces, `per_chunk` to a chunk.
    pub fn new(pieces: usize, per_chunk: usize) -> Self {
        let left = (0..pieces).step_by(per_chunk).map(|first| per_chunk.min(pieces - first) as u32);
        Self { left: left.collect(), whole: 0 }
    }

    /// Ends a piece of `chunk`. Returns how many chunks can now be released, if that has risen.
    pub fn end_piece(&mut self, chunk: usize) -> Option<usize> {
        self.left[chunk] -= 1;
        let more = self.left[self.whole..].iter().take_while(|left| **left == 0).count();
        self.whole += more;
        (more > 0).then_some(self.whole)
    }
}
