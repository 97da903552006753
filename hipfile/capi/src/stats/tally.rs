//! Counts the calls and the transfers of the whole process.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use hipfile::Direction;
use parking_lot::Mutex;

use super::abi::hipFileOpCounter_t;
use crate::failure::Result;
use crate::registry;
use crate::transfer::Range;

/// Direct transfers need multiples of this, and it is the first bound of the sizes' histogram.
const BLOCK: usize = 4096;

impl hipFileOpCounter_t {
    fn count(&mut self, has_worked: bool) {
        *if has_worked { &mut self.ok } else { &mut self.err } += 1;
    }
}

/// Some transfers of one direction.
#[derive(Clone, Copy, Default)]
pub(super) struct Transfers {
    pub(super) ended: hipFileOpCounter_t,
    pub(super) bytes: u64,
    pub(super) unaligned: u64,
    pub(super) by_size: [u64; 32],
    /// The sum of the times that those which worked have taken.
    pub(super) latency: Duration,
    running: usize,
    /// For how long any has been running, up to `noted_at`.
    busy_time: Duration,
    noted_at: Option<Instant>,
}

impl Transfers {
    fn pass_time(&mut self, now: Instant) {
        if let Some(before) = self.noted_at.replace(now).filter(|_| self.running > 0) {
            self.busy_time += now - before;
        }
    }

    /// An amount for each second in which any of them was running.
    pub(super) fn rate_of(&self, amount: u64) -> u64 {
        (u128::from(amount) * 1_000_000_000).checked_div(self.busy_time.as_nanos()).unwrap_or(0)
            as u64
    }
}

/// The calls on buffers in one GPU's memory.
#[derive(Clone, Copy, Default)]
pub(super) struct GpuTally {
    /// By their directions.
    pub(super) transfers: [Transfers; 2],
    pub(super) registrations: hipFileOpCounter_t,
    pub(super) deregistrations: u64,
    pub(super) registered_bytes: u64,
}

/// The calls that are counted, other than transfers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Call {
    HandleRegister,
    HandleDeregister,
    BufRegister,
    BufDeregister,
    BatchSetUp,
    BatchSubmit,
    BatchCancel,
    BatchDestroy,
}

#[derive(Clone, Default)]
pub(super) struct Tally {
    pub(super) calls: BTreeMap<Call, hipFileOpCounter_t>,
    /// Every transfer, by its direction.
    pub(super) transfers: [Transfers; 2],
    /// Those that were entries of batches.
    pub(super) batched: [Transfers; 2],
    /// By their indexes.
    pub(super) gpus: BTreeMap<usize, GpuTally>,
}

static TALLY: LazyLock<Mutex<Tally>> = LazyLock::new(Mutex::default);

pub(super) fn snapshot() -> Tally {
    TALLY.lock().clone()
}

/// The caller must not hold the registry's lock.
fn is_on() -> bool {
    registry::read().is_ok_and(|state| state.settings.keeps_stats())
}

/// Runs a call's body, and counts how it has ended.
pub(crate) fn counted(call: Call, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let result = body();
    if is_on() {
        TALLY.lock().calls.entry(call).or_default().count(result.is_ok());
    }
    result
}

fn with_gpu(gpu: Option<usize>, count: impl FnOnce(&mut GpuTally)) {
    if let Some(index) = gpu.filter(|_| is_on()) {
        count(TALLY.lock().gpus.entry(index).or_default());
    }
}

/// Counts an attempt to register `len` bytes, if they are a GPU's.
pub(crate) fn note_registration(gpu: Option<usize>, len: usize, result: &Result<()>) {
    with_gpu(gpu, |tally| {
        tally.registrations.count(result.is_ok());
        tally.registered_bytes += result.map_or(0, |()| len as u64);
    });
}

pub(crate) fn note_deregistration(gpu: Option<usize>) {
    with_gpu(gpu, |tally| tally.deregistrations += 1);
}

/// How a transfer was asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Submitted {
    Alone,
    InBatch,
}

/// Counts one transfer, from its making to its drop. That is a failure, unless it has been
/// [ended](Self::end) well.
pub(crate) struct Meter {
    direction: Direction,
    submitted: Submitted,
    gpu: Option<usize>,
    is_unaligned: bool,
    /// `None` if nothing is counted.
    began_at: Option<Instant>,
    moved: Option<usize>,
}

impl Meter {
    /// There is no `range` if the arguments have been refused.
    pub(crate) fn begin(direction: Direction, submitted: Submitted, range: Option<&Range>) -> Self {
        let is_unaligned = |range: &Range| {
            let address = range.buffer.base + range.part.start;
            let numbers = [range.file_offset as usize, address, range.part.len()];
            !numbers.iter().all(|number| number.is_multiple_of(BLOCK))
        };
        let meter = Self {
            direction,
            submitted,
            gpu: range.and_then(|range| range.buffer.gpu_index()),
            is_unaligned: range.is_some_and(is_unaligned),
            began_at: is_on().then(Instant::now),
            moved: None,
        };
        meter.count(|transfers, _| transfers.running += 1);
        meter
    }

    /// Passes on the transfer's result.
    pub(crate) fn end(mut self, result: Result<usize>) -> Result<usize> {
        self.moved = result.ok();
        result
    }

    /// Changes each tally that the transfer belongs to. `change` is also given its time so far.
    fn count(&self, change: impl Fn(&mut Transfers, Duration)) {
        let Some(began_at) = self.began_at else { return };
        let Tally { transfers, batched, gpus, .. } = &mut *TALLY.lock();
        let now = Instant::now();
        let batched = (self.submitted == Submitted::InBatch).then_some(batched);
        let of_gpu = self.gpu.map(|index| &mut gpus.entry(index).or_default().transfers);
        for by_direction in [Some(transfers), batched, of_gpu].into_iter().flatten() {
            let transfers = &mut by_direction[self.direction as usize];
            transfers.pass_time(now);
            change(transfers, now - began_at);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.count(|transfers, latency| {
            transfers.running -= 1;
            transfers.ended.count(self.moved.is_some());
            let Some(bytes) = self.moved else { return };
            transfers.bytes += bytes as u64;
            transfers.latency += latency;
            transfers.unaligned += u64::from(self.is_unaligned);
            let size = (bytes / BLOCK).checked_ilog2().map_or(0, |doublings| doublings + 1);
            transfers.by_size[size.min(31) as usize] += 1;
        });
    }
}
