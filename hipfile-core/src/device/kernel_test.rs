//! Tries the copy kernel on a device before any user's bytes are trusted to it.
//!
//! The test copies between pinned blocks. The CPU can check those directly, and no driver copy is
//! needed, which could be stuck behind a held stream. Every run writes the same bytes, so it may be
//! queued on several streams, and the first to end gives the verdict.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::copier::shape_for;
use super::reaper::Resource;
use super::table::{Row, Table};
use super::{Gpu, Identity, LiveStream, OpenStream, RawFunction, Staging, Way};
use crate::base::error::{Error, Result};
use crate::base::region::Region;
use crate::base::{DeviceAddress, Runtime, backoff};

/// A run that takes longer than this shares a hardware queue with a stream that is busy or held.
const BRIEF_WAIT: Duration = Duration::from_millis(50);

const BLOCK_BYTES: usize = 64 << 10;

/// What a destination holds before the copy. No source byte has this value.
const UNTOUCHED: u8 = 0xff;

/// One range to copy, by its offsets in the two blocks.
#[derive(Clone, Copy)]
struct Sample {
    device_at: usize,
    staged_at: usize,
    len: usize,
}

/// They use each width of load, with a head and a tail. The first spans several thread blocks.
const SAMPLES: [Sample; 4] = [
    Sample { device_at: 3, staged_at: 19, len: 20_001 },
    Sample { device_at: 24_001, staged_at: 24_005, len: 5_002 },
    Sample { device_at: 30_000, staged_at: 30_001, len: 1 },
    Sample { device_at: 32_002, staged_at: 32_001, len: 5_003 },
];

/// The late arguments that are tried: a shift, and an end inside the last sample.
const LATE_SHIFT: usize = 48;
const LATE_END: usize = 33_000;

/// The late words' place in the staged block, past every sample.
const LATE_WORDS_AT: usize = BLOCK_BYTES - 16;

#[derive(Clone, Copy)]
struct Trial {
    way: Way,
    is_late: bool,
}

const TRIALS: [Trial; 3] = [
    Trial { way: Way::ToDevice, is_late: false },
    Trial { way: Way::ToHost, is_late: false },
    Trial { way: Way::ToDevice, is_late: true },
];

/// One device's test. It is never dropped, since unpinning its memory would wait for every stream.
#[derive(Debug)]
pub(crate) struct SelfTest {
    device: (Runtime, usize),
    pub(super) kernel: RawFunction,
    /// Two blocks for each trial. The first stands for device memory, and the second is the staged one.
    memory: Region,
    view: DeviceAddress,
    verdict: OnceLock<bool>,
    has_run_briefly: AtomicBool,
}

impl SelfTest {
    /// The test of `kernel`, which is the copy kernel of `gpu`.
    pub(super) fn of(gpu: &Arc<Gpu>, kernel: RawFunction) -> Result<&'static Self> {
        static TESTS: Mutex<Vec<&'static SelfTest>> = Mutex::new(Vec::new());
        let Identity { runtime, index, .. } = *gpu.driver().identity();
        let device = (runtime, index);
        let mut tests = TESTS.lock();
        if let Some(test) = tests.iter().find(|test| test.device == device) {
            return Ok(test);
        }
        let pinned = Staging::pinned(gpu, TRIALS.len() * 2 * BLOCK_BYTES, 1)?.take_resource();
        let Some(Resource::PinnedMemory { region: mut memory, view }) = pinned else {
            return Err(Error::Internal("a pinned block has no device address".into()));
        };
        let pairs = memory.bytes_mut().chunks_exact_mut(2 * BLOCK_BYTES);
        for (number, (trial, pair)) in TRIALS.into_iter().zip(pairs).enumerate() {
            trial.prepare(pair, view.0 + number * 2 * BLOCK_BYTES);
        }
        let (verdict, has_run_briefly) = Default::default();
        let test = Self { device, kernel, memory, view, verdict, has_run_briefly };
        let test = Box::leak(Box::new(test));
        tests.push(test);
        Ok(test)
    }

    /// Queues a run.
    pub(crate) fn enqueue(&self, stream: LiveStream<'_>) -> Result<()> {
        for (number, trial) in TRIALS.into_iter().enumerate() {
            let device_view = self.view.0 + number * 2 * BLOCK_BYTES;
            let table = trial.table(device_view, device_view + BLOCK_BYTES);
            let shape = shape_for(&table.rows[..SAMPLES.len()]);
            let arguments = bytemuck::bytes_of(&table);
            // SAFETY: the kernel takes a table. Its ranges are inside our memory, which stays pinned.
            unsafe { stream.driver().launch(stream.raw(), self.kernel, shape, arguments) }?;
        }
        Ok(())
    }

    /// Whether the kernel copies rightly. A run must have ended. This calls no driver.
    pub(crate) fn conclude(&self) -> bool {
        let has_passed = |(number, trial): (usize, Trial)| {
            let block = 2 * number + usize::from(trial.way == Way::ToHost);
            let offsets =
                (block * BLOCK_BYTES..(block + 1) * BLOCK_BYTES).step_by(size_of::<u64>());
            // Another run may be writing the block.
            let words = offsets.map(|offset| self.memory.word(offset).load(Acquire));
            words.flat_map(u64::to_ne_bytes).eq(trial.expected())
        };
        *self.verdict.get_or_init(|| TRIALS.into_iter().enumerate().all(has_passed))
    }

    /// Gives the verdict, however long a run must wait for other streams.
    pub(super) fn run(&self, gpu: &Arc<Gpu>) -> Result<bool> {
        if self.verdict.get().is_none() {
            OpenStream::for_own_copies(gpu)?.run(|stream| self.enqueue(stream))?;
        }
        Ok(self.conclude())
    }

    /// Gives the verdict, unless a run would have to wait for other streams.
    pub(super) fn run_briefly(&self, gpu: &Arc<Gpu>) -> Result<Option<bool>> {
        if self.verdict.get().is_some() || self.has_run_briefly.swap(true, Relaxed) {
            return Ok(self.verdict.get().copied());
        }
        let stream = OpenStream::for_own_copies(gpu)?;
        let has_ended = self.enqueue(stream.live()).and_then(|()| {
            let start = Instant::now();
            let is_running = || matches!(stream.live().is_idle(), Ok(false));
            backoff::poll(|| !is_running() || start.elapsed() > BRIEF_WAIT);
            stream.live().is_idle()
        });
        stream.drop_when_idle();
        Ok(has_ended?.then(|| self.conclude()))
    }
}

fn source_byte(index: usize) -> u8 {
    (index % 251) as u8
}

impl Trial {
    /// Fills its two blocks, which the device sees at `device_view`.
    fn prepare(self, pair: &mut [u8], device_view: usize) {
        let (device, staged) = pair.split_at_mut(BLOCK_BYTES);
        let (from, to) = match self.way {
            Way::ToDevice => (staged, device),
            Way::ToHost => (device, staged),
        };
        from.iter_mut().enumerate().for_each(|(index, byte)| *byte = source_byte(index));
        to.fill(UNTOUCHED);
        if self.is_late {
            let words = [LATE_SHIFT as u64, (device_view + LATE_END) as u64];
            from[LATE_WORDS_AT..].copy_from_slice(bytemuck::bytes_of(&words));
        }
    }

    fn table(self, device_view: usize, staged_view: usize) -> Table {
        let mut table = Table {
            block: staged_view as u64,
            to_device: u64::from(self.way == Way::ToDevice),
            late: if self.is_late { (staged_view + LATE_WORDS_AT) as u64 } else { 0 },
            ..Zeroable::zeroed()
        };
        for (row, sample) in table.rows.iter_mut().zip(SAMPLES) {
            *row = Row {
                address: (device_view + sample.device_at) as u64,
                staged_at: sample.staged_at as u32,
                len: sample.len as u32,
            };
        }
        table
    }

    /// What the destination must hold afterwards.
    fn expected(self) -> Vec<u8> {
        let mut bytes = vec![UNTOUCHED; BLOCK_BYTES];
        for Sample { mut device_at, staged_at, mut len } in SAMPLES {
            if self.is_late {
                len = len.min(LATE_END - device_at);
                device_at += LATE_SHIFT;
            }
            let (from, to) = match self.way {
                Way::ToDevice => (staged_at, device_at),
                Way::ToHost => (device_at, staged_at),
            };
            bytes.splice(to..to + len, (from..from + len).map(source_byte));
        }
        bytes
    }
}
