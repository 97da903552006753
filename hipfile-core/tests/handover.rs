//! The hand-over between a stream and the workers, under every interleaving that loom can find.
//!
//! The real `Protocol` and `Progress` decide what may happen. The slots are loom's cells, so an
//! access that the two words do not order is reported, as are a wrong value and a deadlock.
#![allow(unsafe_code)]

use hipfile_core::engine::ordered::protocol::{Flow, Progress, Protocol, Step};
use loom::cell::UnsafeCell;
use loom::sync::{Arc, Condvar, Mutex};

struct Job {
    protocol: Protocol,
    pieces: usize,
    per_chunk: usize,
}

struct State {
    reached: u64,
    released: u64,
    /// The job whose pieces are being handed out, and its next one.
    next: (usize, usize),
    progress: Vec<Progress>,
}

struct World {
    jobs: Vec<Job>,
    ring: Vec<UnsafeCell<(usize, usize)>>,
    state: Mutex<State>,
    changed: Condvar,
}

// SAFETY: loom checks each access to a cell, which is the point.
unsafe impl Sync for World {}

impl World {
    /// Fills a piece's place in the ring with its name, or checks that it holds that.
    fn touch(&self, job: usize, piece: usize, filling: bool) {
        let Job { protocol, per_chunk, .. } = &self.jobs[job];
        // SAFETY: as above.
        self.ring[piece % (per_chunk * protocol.slots)].with_mut(|cell| unsafe {
            if filling { *cell = (job, piece) } else { assert_eq!(*cell, (job, piece)) }
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
        self.changed.notify_all();
    }

    fn wait<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        let mut state = self.state.lock().unwrap();
        loop {
            if let Some(found) = ready(&mut state) {
                return found;
            }
            state = self.changed.wait(state).unwrap();
        }
    }

    fn stream(&self) {
        for (index, job) in self.jobs.iter().enumerate() {
            let pieces =
                |chunk: usize| chunk * job.per_chunk..job.pieces.min((chunk + 1) * job.per_chunk);
            for step in job.protocol.steps() {
                match step {
                    Step::Signal(value) => self.change(|state| {
                        assert!(std::mem::replace(&mut state.reached, value) < value)
                    }),
                    Step::Wait(value) => self.wait(|state| (state.released >= value).then_some(())),
                    Step::Copy(chunk) => pieces(chunk).for_each(|piece| {
                        self.touch(index, piece, job.protocol.flow == Flow::Write)
                    }),
                    // It writes the slot too, with something other than the file's bytes.
                    Step::Prime(chunk) => pieces(chunk).for_each(|piece| {
                        self.ring[piece % self.ring.len()].with_mut(|cell| {
                            // SAFETY: as above.
                            unsafe { *cell = (9, 9) }
                        })
                    }),
                }
            }
            assert_eq!(self.state.lock().unwrap().reached, job.protocol.end());
        }
    }

    fn worker(&self) {
        let take = |state: &mut State| {
            let (index, piece) = state.next;
            let Some(job) = self.jobs.get(index) else { return Some(None) };
            job.protocol.is_open(piece / job.per_chunk, state.reached, &state.progress[index]).then(
                || {
                    state.next =
                        if piece + 1 == job.pieces { (index + 1, 0) } else { (index, piece + 1) };
                    Some((index, piece))
                },
            )
        };
        while let Some((index, piece)) = self.wait(take) {
            let job = &self.jobs[index];
            self.touch(index, piece, job.protocol.flow == Flow::Read);
            self.change(|state| {
                if let Some(whole) = state.progress[index].end_piece(piece / job.per_chunk) {
                    state.released = state.released.max(job.protocol.released(whole));
                }
            });
        }
    }
}

/// Runs jobs of these flows and counts of pieces, one after another in one ring.
fn check(slots: usize, per_chunk: usize, shapes: &'static [(Flow, usize)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let mut before = (0, 0);
        let job = |&(flow, pieces): &(Flow, usize)| {
            let chunks = pieces.div_ceil(per_chunk);
            let protocol = Protocol {
                flow,
                chunks,
                slots,
                reached_before: before.0,
                released_before: before.1,
            };
            before = (protocol.end(), protocol.released(chunks));
            Job { protocol, pieces, per_chunk }
        };
        let progress = shapes.iter().map(|(_, pieces)| Progress::new(*pieces, per_chunk)).collect();
        let world = Arc::new(World {
            jobs: shapes.iter().map(job).collect(),
            ring: (0..slots * per_chunk).map(|_| UnsafeCell::new((9, 9))).collect(),
            state: Mutex::new(State { reached: 0, released: 0, next: (0, 0), progress }),
            changed: Condvar::new(),
        });
        let workers =
            [world.clone(), world.clone()].map(|world| loom::thread::spawn(move || world.worker()));
        world.stream();
        workers.into_iter().for_each(|worker| worker.join().unwrap());
    });
}

#[test]
fn chunks_that_end_out_of_order_never_share_a_slot() {
    check(2, 1, &[(Flow::Read, 3)]);
    check(2, 1, &[(Flow::Write, 3)]);
}

#[test]
fn a_slot_passes_on_only_after_its_last_piece() {
    check(1, 2, &[(Flow::Read, 3)]);
    check(1, 2, &[(Flow::Write, 3)]);
}

#[test]
fn jobs_on_one_stream_share_a_ring_and_its_words() {
    check(2, 1, &[(Flow::Read, 2), (Flow::Write, 1)]);
    check(2, 1, &[(Flow::Write, 2), (Flow::Read, 1)]);
}
