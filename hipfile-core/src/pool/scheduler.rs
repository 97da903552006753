//! A pool of workers, and who gets them. It hands out pieces, never whole requests, so that an
//! urgent request overtakes a huge one and a cancelled one stops soon.
//!
//! Several devices share a pool. Each has a cap, and the one with the fewest workers goes first.
//! A pool of disk workers also asks what a piece [needs](super::pace): those that keep a CPU busy
//! get a worker for each CPU, and those that wait get as many as the
//! [storage can use](super::depth).

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::depth::MOST_DEPTH;
use super::queue::{Home, Job, Queue, Quota};
use super::roster::{Roster, Sizing, change};
use super::threads;
use crate::base::error::Result;
use crate::base::numa::Node;
use crate::base::{cpus, next_serial, process, thread};
use crate::order::{Precedence, Runner};

/// Threads, which start when a device first needs them and end with the last device.
pub(crate) struct Pool {
    roster: Arc<Mutex<Roster>>,
}

impl Pool {
    /// A pool that runs as many pieces as its devices' caps allow, whatever the pieces do.
    pub(crate) fn new(name: &'static str) -> Arc<Self> {
        Self::with(name, Sizing::Fixed)
    }

    /// A pool of disk workers.
    pub(crate) fn for_disks() -> Arc<Self> {
        Self::with("disk", Sizing::ByNeed { cpus: cpus::available() })
    }

    fn with(name: &'static str, sizing: Sizing) -> Arc<Self> {
        Arc::new(Self { roster: Arc::new(Mutex::new(Roster::new(name, sizing))) })
    }

    /// The disk workers of every device that a user opens.
    pub(crate) fn of_process() -> Arc<Self> {
        static POOL: Mutex<Weak<Pool>> = Mutex::new(Weak::new());
        let mut current = POOL.lock();
        current.upgrade().unwrap_or_else(|| {
            let pool = Self::for_disks();
            *current = Arc::downgrade(&pool);
            pool
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !process::forked() {
            self.roster.lock().close();
        }
    }
}

/// One device's use of a pool.
pub(crate) struct Workers {
    pool: Arc<Pool>,
    id: u64,
    quota: Quota,
    home: Option<Home>,
}

impl Workers {
    /// At most `cap` of the pool's threads will work for this device at once.
    pub(crate) fn new(pool: Arc<Pool>, cap: usize) -> Arc<Self> {
        Arc::new(Self {
            pool,
            id: next_serial(),
            quota: Quota { usual: cap, most: cap },
            home: None,
        })
    }

    /// A device's disk workers. With no `cap`, their number follows the CPUs and the storage.
    /// They keep to `node` while they serve this device.
    pub(crate) fn for_disks(
        pool: Arc<Pool>,
        cap: Option<usize>,
        node: Option<&Arc<Node>>,
    ) -> Arc<Self> {
        let usual = cap.unwrap_or_else(thread::default_workers);
        let quota = Quota { usual, most: cap.unwrap_or(MOST_DEPTH) };
        let home = node.map(|node| Home { node: Arc::clone(node), cpus: node.allowed_cpus() });
        // A far CPU is slower than a near one, but better than none: a process that has a stray CPU
        // on the node must not lose all its others.
        let home = home.filter(|home| 2 * home.cpus >= usual.min(cpus::available()));
        Arc::new(Self { pool, id: next_serial(), quota, home })
    }

    /// How many workers to cut a request for. Unless the user has set it, more may wait for storage.
    pub(crate) fn cap(&self) -> usize {
        self.quota.usual
    }

    /// The most workers at once.
    pub(crate) fn most(&self) -> usize {
        self.quota.most
    }

    /// Starts the threads, unless that has been done. Fewer than asked for will do, but not none.
    pub(crate) fn start(&self) -> Result<()> {
        let mut roster = self.pool.roster.lock();
        if roster.queue(self.id).is_some() {
            return Ok(());
        }
        roster.add_queue(Queue::new(self.id, self.quota, self.home.clone()));
        threads::start(&self.pool.roster, &mut roster).inspect_err(|_| roster.remove_queue(self.id))
    }

    /// Adds a job. [`start`](Self::start) must have succeeded.
    pub(crate) fn submit(self: &Arc<Self>, job: Arc<dyn Job>) {
        job.request().add_runner(Arc::downgrade(self) as _);
        change(&self.pool.roster, |roster| {
            if let Some(queue) = roster.queue(self.id) {
                queue.add(Arc::clone(&job));
            }
        });
    }

    /// Says that a job which had nothing to offer may have something now.
    pub(crate) fn wake(&self) {
        change(&self.pool.roster, |_| {});
    }
}

impl Runner for Workers {
    fn promote(&self, request: &Precedence) {
        change(&self.pool.roster, |roster| {
            if let Some(queue) = roster.queue(self.id) {
                queue.remove(request).into_iter().for_each(|job| queue.add(job));
            }
        });
    }

    fn withdraw(&self, request: &Precedence) {
        let removed = self.pool.roster.lock().queue(self.id).map(|queue| queue.remove(request));
        removed.into_iter().flatten().for_each(|job| job.abandon());
        // Other jobs may have moved up in line, or may now have a slot.
        self.wake();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // Each job keeps its device's workers, so the queue is empty.
        if !process::forked() {
            self.pool.roster.lock().remove_queue(self.id);
        }
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").field("quota", &self.quota).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;
    use std::time::{Duration, Instant};

    use parking_lot::RwLock;

    use super::*;
    use crate::base::numa::tests::{affinity, node, skip};
    use crate::base::{Priority, usage};
    use crate::order::{Completion, Waiter};
    use crate::pool::Offer;
    use crate::pool::depth::FIRST_DEPTH;

    const CPUS: usize = 2;

    /// A job whose pieces all do the same, and are counted.
    struct Counted {
        piece: Box<dyn Fn() + Send + Sync>,
        completion: Arc<Completion>,
        unassigned: AtomicUsize,
        unended: AtomicUsize,
        running: AtomicUsize,
        most_running: AtomicUsize,
        sequence: Option<u64>,
    }

    impl Job for Counted {
        fn request(&self) -> &Precedence {
            &self.completion.precedence
        }

        fn sequence(&self) -> Option<u64> {
            self.sequence
        }

        fn offer(self: Arc<Self>, _: usize) -> Offer {
            let is_last = self.unassigned.fetch_sub(1, SeqCst) == 1;
            self.most_running.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
            let task = Box::new(move || {
                (self.piece)();
                self.running.fetch_sub(1, SeqCst);
                self.unended.fetch_sub(1, SeqCst);
            });
            if is_last { Offer::Last(task) } else { Offer::Piece(task) }
        }
    }

    impl Counted {
        /// Waits for the job's end, and gives the most pieces that ran at once.
        fn depth_reached(&self) -> usize {
            eventually(|| self.unended.load(SeqCst) == 0);
            self.most_running.load(SeqCst)
        }
    }

    fn submit(
        device: &Arc<Workers>,
        priority: Priority,
        pieces: usize,
        piece: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Counted> {
        submit_in(None, device, priority, pieces, piece)
    }

    fn submit_in(
        sequence: Option<u64>,
        device: &Arc<Workers>,
        priority: Priority,
        pieces: usize,
        piece: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Counted> {
        let job = Arc::new(Counted {
            sequence,
            piece: Box::new(piece),
            completion: Completion::new(priority, Waiter::NoStream),
            unassigned: pieces.into(),
            unended: pieces.into(),
            running: 0.into(),
            most_running: 0.into(),
        });
        device.start().unwrap();
        device.submit(Arc::clone(&job) as _);
        job
    }

    fn disk_workers(cap: Option<usize>) -> Arc<Workers> {
        Workers::for_disks(Pool::with("test", Sizing::ByNeed { cpus: CPUS }), cap, None)
    }

    /// A piece that sleeps until `gate` can be read.
    fn waits_for(gate: &Arc<RwLock<()>>) -> impl Fn() + Send + Sync + 'static {
        let gate = Arc::clone(gate);
        move || drop(gate.read())
    }

    /// A piece that never sleeps.
    fn computes() {
        let start = usage::cpu_time();
        while usage::cpu_time() - start < Duration::from_micros(300) {}
    }

    #[track_caller]
    fn eventually(holds: impl Fn() -> bool) {
        let start = Instant::now();
        while !holds() {
            assert!(start.elapsed() < Duration::from_secs(60), "it never came to hold");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn devices_share_the_threads_and_each_keeps_to_its_cap() {
        let pool = Pool::new("test");
        let devices = [1, 2].map(|cap| Workers::new(Arc::clone(&pool), cap));
        let gate = Arc::new(RwLock::new(()));
        let _closed = gate.write();
        let jobs =
            devices.each_ref().map(|device| submit(device, Priority::High, 40, waits_for(&gate)));
        assert_eq!(jobs.map(|job| job.running.load(SeqCst)), [1, 2]);

        let more = [(); 8].map(|()| Workers::new(Arc::clone(&pool), thread::default_workers()));
        more.iter().for_each(|device| device.start().unwrap());
        assert_eq!(pool.roster.lock().thread_count(), thread::default_workers());
    }

    #[test]
    fn a_sequence_goes_oldest_first_and_has_one_jobs_share() {
        let device = Workers::new(Pool::new("test"), 4);
        let (first_gate, gate) = (Arc::new(RwLock::new(())), Arc::new(RwLock::new(())));
        let (first_closed, _closed) = (first_gate.write(), gate.write());
        submit(&device, Priority::High, 4, waits_for(&first_gate));
        let jobs = [Some(7), Some(7), None]
            .map(|sequence| submit_in(sequence, &device, Priority::High, 40, waits_for(&gate)));
        drop(first_closed);
        let running = || jobs.each_ref().map(|job| job.running.load(SeqCst));
        eventually(|| running().iter().sum::<usize>() == 4);
        assert_eq!(running(), [2, 0, 2]);
    }

    #[test]
    fn pieces_that_compute_get_a_worker_for_each_cpu() {
        for cap in [None, Some(32)] {
            let device = disk_workers(cap);
            assert_eq!(submit(&device, Priority::Normal, 200, computes).depth_reached(), CPUS);
        }
    }

    #[test]
    fn pieces_that_wait_get_more_workers_than_there_are_cpus() {
        let device = disk_workers(None);
        let gate = Arc::new(RwLock::new(()));
        let closed = gate.write();
        let stalled = submit(&device, Priority::Normal, 200, waits_for(&gate));
        // The first pieces count as computing until they are seen asleep, which may be after the
        // others have filled the depth.
        let expected = FIRST_DEPTH..=FIRST_DEPTH + CPUS;
        eventually(|| expected.contains(&stalled.running.load(SeqCst)));

        // They hold up neither work for the CPUs nor urgent work for the same storage.
        submit(&device, Priority::Low, 50, computes).depth_reached();
        let urgent = submit(&device, Priority::High, 1, waits_for(&gate));
        eventually(|| urgent.running.load(SeqCst) == 1);
        drop(closed);
        assert!(stalled.depth_reached() <= MOST_DEPTH);
    }

    #[test]
    fn workers_keep_to_the_node_of_the_device_that_they_serve() {
        let allowed = affinity();
        let [first, .., last] = allowed[..] else { return skip("this needs two CPUs") };
        let pool = Pool::with("test", Sizing::ByNeed { cpus: CPUS });
        for (node, expected) in [
            (Some(node(0, &[first])), vec![first]),
            (Some(node(1, &[last])), vec![last]),
            (None, allowed.clone()),
            (Some(node(2, &[])), allowed),
        ] {
            let device =
                Workers::for_disks(Arc::clone(&pool), Some(2), node.map(Arc::new).as_ref());
            let seen = Arc::new(Mutex::new(Vec::new()));
            let record = Arc::clone(&seen);
            let piece = move || record.lock().push(affinity());
            submit(&device, Priority::High, 20, piece).depth_reached();
            assert_eq!(*seen.lock(), vec![expected; 20]);
        }

        let device = Workers::for_disks(pool, Some(2), Some(&Arc::new(node(0, &[first]))));
        assert_eq!(submit(&device, Priority::High, 50, computes).depth_reached(), 1);
    }

    #[test]
    fn a_cap_holds_however_long_the_pieces_wait() {
        let device = disk_workers(Some(5));
        let gate = Arc::new(RwLock::new(()));
        let closed = gate.write();
        let job = submit(&device, Priority::High, 200, waits_for(&gate));
        eventually(|| job.running.load(SeqCst) == 5);
        drop(closed);
        assert_eq!(job.depth_reached(), 5);
        assert_eq!(device.pool.roster.lock().thread_count(), 5);
    }
}
