//! Jobs that the workers take one after another, while more are still being planned.
//!
//! The scheduler sees a series as one job. So its pieces start in order, and its request gets no
//! more of the workers than any other.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::order::{Completion, Precedence};
use crate::pool::{Job, Offer, Workers};

#[derive(Default)]
struct Line {
    /// Those that have not given their last piece, oldest first.
    jobs: VecDeque<Arc<dyn Job>>,
    /// No job will be added.
    is_closed: bool,
    /// No worker will ask for another piece.
    is_abandoned: bool,
}

struct Series {
    workers: Arc<Workers>,
    completion: Arc<Completion>,
    line: Mutex<Line>,
}

impl Job for Series {
    fn request(&self) -> &Precedence {
        &self.completion.precedence
    }

    fn offer(self: Arc<Self>, worker: usize) -> Offer {
        let mut line = self.line.lock();
        let Some(first) = line.jobs.front() else {
            // Only a last piece takes a job off the scheduler's queue.
            return if line.is_closed { Offer::Last(Box::new(|| {})) } else { Offer::Later };
        };
        match Arc::clone(first).offer(worker) {
            Offer::Last(task) => {
                // Dropping a job can end its request, which must not happen under the scheduler's lock.
                let job = line.jobs.pop_front();
                Offer::Piece(Box::new(move || {
                    task();
                    drop(job);
                }))
            }
            other => other,
        }
    }

    fn abandon(&self) {
        let mut line = self.line.lock();
        line.is_abandoned = true;
        let jobs = mem::take(&mut line.jobs);
        drop(line);
        jobs.into_iter().for_each(|job| job.abandon());
    }
}

/// Adds jobs to a series, which ends once this has been dropped and they have run.
pub(super) struct OpenSeries(Arc<Series>);

impl OpenSeries {
    /// Gives `workers`, which must have been started, an empty series for a request.
    pub(super) fn submit(workers: &Arc<Workers>, completion: &Arc<Completion>) -> Self {
        let series = Arc::new(Series {
            workers: Arc::clone(workers),
            completion: Arc::clone(completion),
            line: Mutex::default(),
        });
        workers.submit(Arc::clone(&series) as _);
        Self(series)
    }

    pub(super) fn add(&self, job: Arc<dyn Job>) {
        let mut line = self.0.line.lock();
        if line.is_abandoned {
            drop(line);
            return job.abandon();
        }
        line.jobs.push_back(job);
        drop(line);
        self.0.workers.wake();
    }
}

impl Drop for OpenSeries {
    fn drop(&mut self) {
        self.0.line.lock().is_closed = true;
        self.0.workers.wake();
    }
}
