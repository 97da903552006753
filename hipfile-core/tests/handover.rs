//! The hand-over between a stream and the workers, under the interleavings that loom can find.
//!
//! The workers run the engine's own `Handover`, over loom's atomics and mutex, and the stream runs
//! the engine's own steps. The slots are loom's cells, so an access that the two words do not
//! order is reported, as is a wrong value.
//!
//! Loom cannot bound threads that spin. So each thread gives up after a few fruitless polls, and
//! whatever is left is then run on one thread, which shows that no state is a deadlock.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{self, Acquire, Release};

use hipfile_core::engine::ordered::handover::{Atomic, Handover, HandoverState, Lock, Words};
use hipfile_core::engine::ordered::protocol::{Flow, Protocol, Shape, Step, Values};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Arc, Mutex};
use loom::thread;

/// How often a thread polls in vain before it gives up.
const MAX_TRIES: usize = 2;

#[derive(Default)]
struct Word(AtomicU64);

impl Atomic for Word {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_max(value, order)
    }
}

struct Guarded(Mutex<HandoverState>);

impl Lock for Guarded {
    fn new(state: HandoverState) -> Self {
        Self(Mutex::new(state))
    }

    fn with<T>(&self, change: impl FnOnce(&mut HandoverState) -> T) -> T {
        change(&mut self.0.lock().unwrap())
    }
}

/// Whose bytes a place in the ring holds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Label {
    job: usize,
    piece: usize,
}

/// A step of the job with this index.
#[derive(Clone, Copy)]
struct Entry {
    job: usize,
    step: Step,
}

struct Job {
    handover: Handover<Guarded>,
    /// Stands for the outcome, which the stream's later work must be able to see.
    is_settled: UnsafeCell<bool>,
}

#[derive(Default)]
struct World {
    jobs: Vec<Job>,
    ring: Vec<UnsafeCell<Option<Label>>>,
    reached: Word,
    released: Word,
    floor: Word,
}

// SAFETY: loom checks each access to a cell, which is the point.
unsafe impl Sync for World {}

impl World {
    fn words(&self) -> Words<'_, Word> {
        Words { reached: &self.reached, released: &self.released, floor: &self.floor }
    }

    fn place(&self, label: Label) -> &UnsafeCell<Option<Label>> {
        &self.ring[self.jobs[label.job].handover.protocol.shape.place_of(label.piece)]
    }

    fn fill(&self, label: Label, content: Option<Label>) {
        // SAFETY: loom checks the access.
        self.place(label).with_mut(|cell| unsafe { *cell = content });
    }

    fn drain(&self, label: Label) {
        // SAFETY: loom checks the access.
        assert_eq!(self.place(label).with(|cell| unsafe { *cell }), Some(label));
    }

    /// Runs a stream's entry, unless it is a wait that is not over. Says whether it has.
    fn run_entry(&self, entry: Entry) -> bool {
        let job = &self.jobs[entry.job];
        let protocol = job.handover.protocol;
        let labels =
            |chunk| protocol.shape.pieces_of(chunk).map(|piece| Label { job: entry.job, piece });
        match entry.step {
            Step::Wait(value) => return self.released.load(Acquire) >= value,
            Step::Signal(value) => {
                self.reached.0.store(value, Release);
                // SAFETY: loom checks the access.
                assert!(value < protocol.end() || job.is_settled.with(|cell| unsafe { *cell }));
            }
            Step::Copy(chunk) if protocol.shape.flow == Flow::Read => {
                labels(chunk).for_each(|label| self.drain(label))
            }
            Step::Copy(chunk) => labels(chunk).for_each(|label| self.fill(label, Some(label))),
            // It writes the slot too, with something other than the file's bytes.
            Step::Prime(chunk) => labels(chunk).for_each(|label| self.fill(label, None)),
        }
        true
    }

    /// Runs the stream's next entry, if it can.
    fn advance_stream(&self, entries: &mut VecDeque<Entry>) -> bool {
        entries.pop_front_if(|entry| self.run_entry(*entry)).is_some()
    }

    /// Runs a piece of a job, if one is open, and says whether it has.
    fn run_piece(&self, index: usize, worker: usize) -> bool {
        let job = &self.jobs[index];
        let Some(assigned) = job.handover.assign(&self.words(), worker, |_| true) else {
            return false;
        };
        let label = Label { job: index, piece: assigned.piece };
        match job.handover.protocol.shape.flow {
            Flow::Read => self.fill(label, Some(label)),
            Flow::Write => self.drain(label),
        }
        // SAFETY: loom checks the access.
        let settle = || job.is_settled.with_mut(|cell| unsafe { *cell = true });
        job.handover.end_piece(&self.words(), assigned.piece, settle);
        true
    }

    fn advance_worker(&self, worker: usize) -> bool {
        (0..self.jobs.len()).any(|index| self.run_piece(index, worker))
    }
}

/// Calls `advance` until it has failed [`MAX_TRIES`] times.
fn poll(mut advance: impl FnMut() -> bool) {
    for _ in 0..MAX_TRIES {
        while advance() {}
        thread::yield_now();
    }
}

/// Runs jobs of these shapes, one after another in one ring.
fn check<const JOBS: usize>(shapes: [Shape; JOBS]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(1);
    model.check(move || {
        let mut world = World::default();
        world.ring.resize_with(shapes[0].places(), || UnsafeCell::new(None));
        let mut before = Values::default();
        let mut entries = VecDeque::new();
        for (job, shape) in shapes.into_iter().enumerate() {
            let protocol = Protocol { shape, before };
            before = protocol.after();
            entries.extend(protocol.steps().into_iter().map(|step| Entry { job, step }));
            world.jobs.push(Job {
                handover: Handover::new(protocol),
                is_settled: UnsafeCell::new(false),
            });
        }
        let world = Arc::new(world);
        let workers = [0, 1].map(|worker| {
            let world = Arc::clone(&world);
            thread::spawn(move || poll(|| world.advance_worker(worker)))
        });
        poll(|| world.advance_stream(&mut entries));
        workers.into_iter().for_each(|worker| worker.join().unwrap());

        while world.advance_stream(&mut entries) || world.advance_worker(0) {}
        assert!(entries.is_empty(), "the stream is held for ever");
        assert!(world.jobs.iter().all(|job| job.handover.has_ended(world.words().progress())));
    });
}

#[test]
fn chunks_that_end_out_of_order_never_share_a_slot() {
    for flow in [Flow::Read, Flow::Write] {
        check([Shape { flow, pieces: 3, per_chunk: 1, slots: 2 }]);
    }
}

#[test]
fn a_slot_passes_on_only_after_its_last_piece() {
    for flow in [Flow::Read, Flow::Write] {
        check([Shape { flow, pieces: 3, per_chunk: 2, slots: 1 }]);
    }
}

#[test]
fn jobs_on_one_stream_share_a_ring_and_its_words() {
    let shape = |flow, pieces| Shape { flow, pieces, per_chunk: 1, slots: 2 };
    check([shape(Flow::Read, 2), shape(Flow::Write, 1)]);
    check([shape(Flow::Write, 2), shape(Flow::Read, 1)]);
}
