//! Counts the pieces that are running, and says whether one more may start.

use super::pace::Need;
use crate::base::{Priority, cpus};

/// Whether a pool has served urgent requests lately.
///
/// A free worker is not enough for such a request: it, the pump and the caller each need a free
/// CPU, or they wait milliseconds for the kernel's scheduler. So other work then gets fewer workers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Traffic {
    Ordinary,
    Urgent,
}

/// Work that is not urgent leaves one worker in this many alone.
fn one_kept_in(priority: Priority, traffic: Traffic) -> usize {
    match (priority, traffic) {
        (_, Traffic::Ordinary) => cpus::ONE_KEPT_IN,
        (Priority::Low, Traffic::Urgent) => 2,
        (_, Traffic::Urgent) => 4,
    }
}

/// How many workers are busy.
#[derive(Debug, Default)]
pub(super) struct WorkerLoad {
    pub(super) busy: usize,
    /// Those of them whose piece is not of high priority.
    ordinary: usize,
}

impl WorkerLoad {
    /// Whether another piece of this priority may start, if no more than `limit` may ever run.
    pub(super) fn has_room(&self, limit: usize, priority: Priority, traffic: Traffic) -> bool {
        // A lone worker cannot be kept for urgent requests.
        let ordinary_limit = (limit - limit.div_ceil(one_kept_in(priority, traffic))).max(1);
        self.busy < limit && (priority == Priority::High || self.ordinary < ordinary_limit)
    }

    fn urgent(&self) -> usize {
        self.busy - self.ordinary
    }

    pub(super) fn begin(&mut self, priority: Priority) {
        self.busy += 1;
        self.ordinary += usize::from(priority != Priority::High);
    }

    pub(super) fn end(&mut self, priority: Priority) {
        self.busy -= 1;
        self.ordinary -= usize::from(priority != Priority::High);
    }
}

/// Busy workers, by what their pieces need.
#[derive(Debug, Default)]
pub(super) struct LoadByNeed {
    on_cpus: WorkerLoad,
    on_storage: WorkerLoad,
}

impl LoadByNeed {
    /// How many pieces wait for storage.
    pub(super) fn waiting(&self) -> usize {
        self.on_storage.busy
    }

    pub(super) fn of(&mut self, need: Need) -> &mut WorkerLoad {
        match need {
            Need::Cpu => &mut self.on_cpus,
            Need::Storage { .. } => &mut self.on_storage,
        }
    }

    /// Counts a piece that was thought to need a CPU as waiting.
    pub(super) fn note_stall(&mut self, priority: Priority) {
        self.on_cpus.end(priority);
        self.on_storage.begin(priority);
    }

    /// Whether another piece may start. An urgent one never waits for others that are not.
    pub(super) fn has_room(
        &self,
        need: Need,
        cpus: usize,
        priority: Priority,
        traffic: Traffic,
    ) -> bool {
        // This rounds down: of two CPUs, one is too much to keep idle.
        let less_those_kept = |count: usize| count - count / one_kept_in(priority, traffic);
        let Self { on_cpus, on_storage } = self;
        match (need, priority, traffic) {
            (Need::Cpu, Priority::High, _) => on_cpus.busy < cpus || on_cpus.urgent() == 0,
            (Need::Cpu, ..) => on_cpus.busy < cpus && on_cpus.ordinary < less_those_kept(cpus),
            (Need::Storage { depth }, Priority::High, _) => on_storage.urgent() < depth,
            (Need::Storage { depth }, _, Traffic::Ordinary) => on_storage.busy < depth,
            (Need::Storage { depth }, ..) => on_storage.busy < less_those_kept(depth),
        }
    }
}

/// A pool's limits and present load, while it looks for one piece.
pub(super) struct Capacity<'a> {
    /// It is `None` if the pool does not ask what its pieces need.
    pub(super) load: Option<&'a LoadByNeed>,
    pub(super) cpus: usize,
    /// How many pieces the storage can serve at once.
    pub(super) depth: usize,
    pub(super) traffic: Traffic,
    /// Whether a job has been passed over for want of a CPU.
    pub(super) lacked_a_cpu: bool,
}

impl Capacity<'_> {
    /// Whether a piece may start for a device that has `device_load`, and `device_cpus` to run on.
    pub(super) fn admits(
        &mut self,
        need: Need,
        priority: Priority,
        device_load: &LoadByNeed,
        device_cpus: usize,
    ) -> bool {
        let Some(load) = self.load else { return true };
        let need = match need {
            Need::Cpu => need,
            Need::Storage { depth } => Need::Storage { depth: depth.min(self.depth) },
        };
        let has_room = load.has_room(need, self.cpus, priority, self.traffic)
            && device_load.has_room(need, device_cpus, priority, self.traffic);
        self.lacked_a_cpu |= !has_room && need == Need::Cpu;
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts as many pieces as there is room for, and says how many that was.
    fn fill(load: &mut LoadByNeed, need: Need, cpus: usize, priority: Priority) -> usize {
        let before = load.of(need).busy;
        while load.has_room(need, cpus, priority, Traffic::Ordinary) {
            load.of(need).begin(priority);
        }
        load.of(need).busy - before
    }

    #[test]
    fn other_work_leaves_more_workers_free_while_urgent_requests_come() {
        let most = |limit, traffic| {
            Priority::ALL.map(|priority| {
                let mut load = WorkerLoad::default();
                while load.has_room(limit, priority, traffic) {
                    load.begin(priority);
                }
                load.busy
            })
        };
        assert_eq!(most(16, Traffic::Ordinary), [16, 14, 14]);
        assert_eq!(most(16, Traffic::Urgent), [16, 12, 8]);
        assert_eq!(most(1, Traffic::Urgent), [1; 3]);
    }

    #[test]
    fn copies_keep_to_the_cpus_and_an_urgent_one_still_starts() {
        for (cpus, normal, urgent) in [(1, 1, 1), (2, 2, 1), (4, 4, 1), (8, 7, 1), (16, 14, 2)] {
            let load = &mut LoadByNeed::default();
            assert_eq!(fill(load, Need::Cpu, cpus, Priority::Normal), normal);
            assert_eq!(fill(load, Need::Cpu, cpus, Priority::High), urgent);
        }
    }

    #[test]
    fn pieces_that_wait_and_pieces_that_copy_leave_each_other_room() {
        let load = &mut LoadByNeed::default();
        let storage = Need::Storage { depth: 20 };
        assert_eq!(fill(load, storage, 2, Priority::Normal), 20);
        assert_eq!(fill(load, Need::Cpu, 2, Priority::Normal), 2);
        assert_eq!(fill(load, storage, 2, Priority::High), 20);
    }
}
